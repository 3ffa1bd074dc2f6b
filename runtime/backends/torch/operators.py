"""The ONNX operators that the torch backend runs: all that this package's networks use, and the common layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from jvs.runtime.backends.torch import indexing, layers

Operator = Callable[..., Any]
"""Takes a node's inputs in order and its attributes by name. Returns a tensor, or a sequence of them."""
_DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


def _run_div(left: Tensor, right: Tensor) -> Tensor:
    return torch.div(left, right, rounding_mode=None if left.is_floating_point() else "trunc")


def _run_constant(*, value: Tensor | None = None, **attributes: Any) -> Tensor:
    """Takes `value`, or one of `value_int`, `value_ints`, `value_float` and `value_floats`."""
    if value is not None:
        return value
    (numbers,) = attributes.values()
    return torch.tensor(numbers)


def _run_constant_of_shape(sizes: Tensor, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(1) if value is None else value).reshape(()).expand(sizes.tolist())


def _run_clip(values: Tensor, min_value: Tensor | None = None, max_value: Tensor | None = None) -> Tensor:
    return values if min_value is None and max_value is None else torch.clamp(values, min_value, max_value)


def _create_reduction(reduce_axes: Operator) -> Operator:
    def run_reduction(
        values: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        axis_list = [] if axes is None else axes.tolist()
        if not axis_list and noop_with_empty_axes:
            return values
        return reduce_axes(values, axis_list or list(range(values.ndim)), bool(keepdims))

    return run_reduction


OPERATORS: dict[str, Operator] = {
    # Arithmetic
    "Abs": torch.abs,
    "Add": torch.add,
    "Cast": lambda values, *, to: values.to(_DTYPES[to]),
    "Clip": _run_clip,
    "Div": _run_div,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Greater": torch.gt,
    "Less": torch.lt,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *values: functools.reduce(torch.maximum, values),
    "Min": lambda *values: functools.reduce(torch.minimum, values),
    "Mod": lambda left, right, *, fmod=0: torch.fmod(left, right) if fmod else torch.remainder(left, right),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "ReduceMax": _create_reduction(torch.amax),
    "ReduceMean": _create_reduction(torch.mean),
    "ReduceMin": _create_reduction(torch.amin),
    "ReduceSum": _create_reduction(torch.sum),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Where": lambda condition, if_true, if_false: torch.where(condition.to(if_true.device), if_true, if_false),
    # Activations
    "Elu": lambda values, *, alpha=1.0: functional.elu(values, alpha),
    "LeakyRelu": lambda values, *, alpha=0.01: functional.leaky_relu(values, alpha),
    "PRelu": lambda values, slope: torch.where(values < 0, slope * values, values),
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softmax": lambda values, *, axis=-1: torch.softmax(values, axis),
    "Softplus": functional.softplus,
    "Tanh": torch.tanh,
    # Layers
    "AveragePool": layers.run_average_pool,
    "BatchNormalization": layers.run_batch_norm,
    "Conv": layers.run_conv,
    "ConvTranspose": layers.run_conv_transpose,
    "Gemm": layers.run_gemm,
    "LayerNormalization": layers.run_layer_norm,
    "MaxPool": layers.run_max_pool,
    "Pad": layers.run_pad,
    "Resize": layers.run_resize,
    # Shapes and indices
    "Concat": lambda *values, axis: torch.cat(values, axis),
    "Constant": _run_constant,
    "ConstantOfShape": _run_constant_of_shape,
    "Expand": indexing.run_expand,
    "Gather": indexing.run_gather,
    "GatherND": indexing.run_gather_nd,
    "Identity": lambda values: values,
    "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item(), dtype=start.dtype),
    "Reshape": indexing.run_reshape,
    "Shape": indexing.run_shape,
    "Slice": indexing.run_slice,
    "Split": indexing.run_split,
    "Squeeze": indexing.run_squeeze,
    "Tile": lambda values, repeats: values.repeat(repeats.tolist()),
    "Transpose": lambda values, *, perm: values.permute(perm),
    "Unsqueeze": indexing.run_unsqueeze,
}
