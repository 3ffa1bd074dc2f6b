"""Traces a torch module to an ONNX graph with FP32 inputs and output, dynamic shapes, and no shuffle operators."""

import contextlib
import copy
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from jvs.export.shuffles import rewrite_shuffles
from jvs.runtime.errors import JvsError
from jvs.runtime.models.file import INPUT, OUTPUT
from jvs.runtime.tasks.base import Task
from jvs.train.core.weights import WEIGHT_PREFIX

_OPSET_VERSION = 18  # native to torch's exporter, and supported by every backend
_MAX_TENSORRT_RANK = 8
_UNSUPPORTED_OPERATORS = {"DFT", "STFT", "If", "Loop", "Scan"}


class _Float32IoWrapper(nn.Module):
    """Runs a copy of `network` in `dtype`. The attribute name `network` is the prefix of the stored weight keys."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = copy.deepcopy(network).to(dtype), dtype

    def forward(self, image: Tensor, auxiliary_inputs: list[Tensor]) -> Tensor:
        result: Tensor = self.network(*(tensor.to(self.dtype) for tensor in (image, *auxiliary_inputs)))
        return result.float()


@contextlib.contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)


def trace_module(module: nn.Module, task: Task, example_inputs: list[Tensor]) -> onnx.ModelProto:
    """Return the graph in the metadata's precision. `example_inputs` is an input tile, then the auxiliary inputs."""
    image, *auxiliary_inputs = example_inputs
    wrapper = _Float32IoWrapper(module, torch.float16 if task.metadata.precision == "fp16" else torch.float32).eval()
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                wrapper,
                (image, auxiliary_inputs),
                input_names=[INPUT, *task.metadata.auxiliary_inputs],
                output_names=[OUTPUT],
                dynamic_shapes=(_create_dynamic_dims(task, image.ndim), [None] * len(auxiliary_inputs)),
                opset_version=_OPSET_VERSION,
                external_data=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        if isinstance(cause, JvsError):
            raise cause from None
        raise JvsError(f"torch.onnx.export failed on the module: {cause}") from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    _check_operators(model)
    rewrite_shuffles(model)
    _restore_named_weights(model, wrapper.network)
    _strip_debug_info(model)
    onnx.checker.check_model(model, full_check=True)
    return model


def _create_dynamic_dims(task: Task, rank: int) -> dict[int, Any]:
    """Map the tensor dimension of each tiled axis to its valid lengths: multiples of the step, above a minimum."""
    metadata = task.metadata
    min_shape = metadata.get_input_shape(metadata.min_tile_shape)
    dynamic_dims = {}
    for axis in task.tiled_axes:
        step_count = torch.export.Dim("zyx"[axis], min=math.ceil(min_shape[axis] / metadata.step[axis]))
        dynamic_dims[rank - 3 + axis] = metadata.step[axis] * step_count
    return dynamic_dims


def _check_operators(model: onnx.ModelProto) -> None:
    if unsupported := _UNSUPPORTED_OPERATORS & {node.op_type for node in model.graph.node}:
        raise JvsError(f"the module uses ONNX operators that engines do not support: {', '.join(sorted(unsupported))}")
    rank = max((len(value.type.tensor_type.shape.dim) for value in model.graph.value_info), default=0)
    if rank > _MAX_TENSORRT_RANK:
        raise JvsError(f"the module creates a tensor of rank {rank}; TensorRT's maximum is {_MAX_TENSORRT_RANK}")


def _restore_named_weights(model: onnx.ModelProto, network: nn.Module) -> None:
    """Add the weights that the ONNX optimiser folded or merged, so that training can initialise from the file."""
    if hasattr(network, "architecture"):
        initializer_names = {tensor.name for tensor in model.graph.initializer}
        for name, weight in network.state_dict(prefix=WEIGHT_PREFIX).items():
            if name not in initializer_names:
                model.graph.initializer.append(numpy_helper.from_array(weight.numpy(), name))


def _strip_debug_info(model: onnx.ModelProto) -> None:
    """Remove the exporter's annotations, whose stack traces contain local paths."""
    graph = model.graph
    del graph.value_info[:]
    protos: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for proto in protos:
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")
