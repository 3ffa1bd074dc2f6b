"""Checks that a module's tiled output equals its untiled output, given the halo and step in its metadata."""

import math

import torch
from torch import Tensor, nn

from jvs.export.probes import compute_relative_error, create_probe_inputs
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.base import Task

EXACT_TILING_TOLERANCE = 1e-3  # relative RMS error; far above FP32 rounding error
_MIN_TILE_OFFSET = 8  # voxels between the origins of the two tiles
_MIN_PROBE_WIDTH = 12  # voxels; kept small because a wide halo makes the probe long


def check_seams(module: nn.Module, task: Task, tolerance: float = EXACT_TILING_TOLERANCE) -> None:
    """Raise JvsError if the relative RMS error next to a tile seam exceeds `tolerance`."""
    for axis in task.tiled_axes:
        error = _measure_seam_error(module, task, axis)
        if not error <= tolerance:
            raise JvsError(
                f"tiled output differs from untiled output by {error:.1%} along {'ZYX'[axis]}: the module's receptive "
                f"field exceeds its halo of {task.metadata.halo[axis]}, "
                "or its output depends on the tile's size or offset"
            )


def _measure_seam_error(module: nn.Module, task: Task, axis: int) -> float:
    """Return the larger error of two tiles, one at each end of a probe, in the `step` valid planes by the seam."""
    metadata = task.metadata
    halo, step = metadata.halo[axis], metadata.step[axis]
    offset = math.ceil(_MIN_TILE_OFFSET / step) * step
    shape = list(metadata.get_padded_shape(task.make_input_shape(_MIN_PROBE_WIDTH)))
    tile_length = max(shape[axis], math.ceil(halo / step + 1) * step)
    shape[axis] = tile_length + offset
    image, *auxiliary_inputs = create_probe_inputs(task, tuple(shape))
    dim, context_length = axis - 3, 2 * metadata.input_context[axis]

    def run_slice(start: int, length: int) -> Tensor:
        with torch.no_grad():
            result: Tensor = module(image.narrow(dim, start, length + context_length).clone(), *auxiliary_inputs)
        return result

    untiled = run_slice(0, shape[axis])
    first_tile, last_tile = run_slice(0, tile_length), run_slice(offset, tile_length)
    seam_start = tile_length - halo - step
    return max(
        compute_relative_error(first_tile.narrow(dim, seam_start, step), untiled.narrow(dim, seam_start, step)),
        compute_relative_error(last_tile.narrow(dim, halo, step), untiled.narrow(dim, offset + halo, step)),
    )
