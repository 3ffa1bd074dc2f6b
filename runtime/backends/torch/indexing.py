"""ONNX shape and indexing operators in PyTorch. Keyword arguments are the attributes and defaults of opset 18."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jvs.runtime.errors import UnavailableError


def run_shape(values: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(values.shape[start:end], dtype=torch.int64)


def run_reshape(values: Tensor, sizes: Tensor, *, allowzero: int = 0) -> Tensor:
    """Unless `allowzero` is set, a size of 0 copies the input's size."""
    target_shape = sizes.tolist()
    if not allowzero:
        target_shape = [size or values.shape[axis] for axis, size in enumerate(target_shape)]
    return values.reshape(target_shape)


def run_squeeze(values: Tensor, axes: Tensor | None = None) -> Tensor:
    return values.squeeze() if axes is None else values.squeeze(axes.flatten().tolist())


def run_unsqueeze(values: Tensor, axes: Tensor) -> Tensor:
    """`axes` are indices into the output's shape."""
    rank = values.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in axes.flatten().tolist()):
        values = values.unsqueeze(axis)
    return values


def run_expand(values: Tensor, sizes: Tensor) -> Tensor:
    """Unlike `Tensor.expand`, ONNX broadcasts bidirectionally."""
    return values.expand(torch.broadcast_shapes(values.shape, sizes.tolist()))


def run_split(values: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 1) -> Sequence[Tensor]:
    if sizes is None:
        return torch.split(values, math.ceil(values.shape[axis] / num_outputs), axis)
    return torch.split(values, sizes.tolist(), axis)


def run_slice(
    values: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    axis_list = range(len(starts)) if axes is None else axes.tolist()
    step_list = [1] * len(starts) if steps is None else steps.tolist()
    for axis, start, end, step in zip(axis_list, starts.tolist(), ends.tolist(), step_list):
        span = slice(start, end, step).indices(values.shape[axis])
        if step > 0:
            values = values[(slice(None),) * (axis % values.ndim) + (slice(*span),)]
        else:  # PyTorch does not support negative steps
            values = values.index_select(axis, torch.arange(*span, device=values.device))
    return values


def run_gather(values: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= values.ndim
    wrapped_indices = indices.flatten() % values.shape[axis]
    selected = values.index_select(axis, wrapped_indices.to(values.device))
    return selected.reshape((*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :]))


def run_gather_nd(values: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise UnavailableError(f"the torch backend does not support GatherND with batch_dims={batch_dims}")
    return values[indices.to(values.device).unbind(-1)]
