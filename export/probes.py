"""Probes: the synthetic inputs for tracing and validating a module. The task generates their values."""

import math

import numpy as np
import torch
from torch import Tensor

from jvs.runtime.arrays import Shape
from jvs.runtime.tasks.base import Task

_SATURATION_QUANTILE = 0.85  # selects the centres of the probe's blobs
_RMS_FLOOR = 1e-3
"""In normalised units. Added to the reference's RMS, so that rounding error does not fail a near-zero output."""


def select_probe_tile(task: Task, variant: int = 0) -> Shape:
    """Return a small valid tile shape with distinct lengths, so that the exporter infers no equality between axes."""
    lengths = []
    for axis, (step, min_length) in enumerate(zip(task.metadata.step, task.metadata.min_tile_shape)):
        step_count = max(2, math.ceil(task.probe_edge_length / step))  # the exporter treats a dimension of 1 as static
        lengths.append(max(min_length, step * step_count) + step * ((axis + variant) % 3))
    return task.apply_fixed_axes(tuple(lengths))


def create_probe_inputs(task: Task, tile: Shape, saturate: bool = False) -> list[Tensor]:
    """Return a module's arguments for `tile`. With `saturate`, some regions are at the runtime's input limit."""
    shape = task.metadata.get_input_shape(tile)
    image = task.generate_probe(shape)
    if saturate:
        image[image > np.quantile(image, _SATURATION_QUANTILE)] = task.max_input_value
        first_third = image[..., : task.metadata.input_context[2] + tile[2] // 3]
        limits = [-task.max_input_value, task.max_input_value]
        first_third[...] = np.random.default_rng(0).choice(limits, first_third.shape)
    arrays = [image.reshape(task.metadata.get_tensor_shape(shape)), *task.generate_auxiliary_inputs().values()]
    return [torch.from_numpy(array) for array in arrays]


def compute_relative_error(result: Tensor, reference: Tensor) -> float:
    """Return the RMS difference divided by the RMS of `reference`."""
    norm_floor = _RMS_FLOOR * math.sqrt(reference.numel())
    return float((result - reference).norm() / (reference.norm() + norm_floor))
