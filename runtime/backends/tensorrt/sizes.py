"""An engine's maximum tile. It depends only on the model and the GPU, so one engine serves volumes of any shape."""

import math
import operator
from collections.abc import Callable

from jvs.runtime.arrays import Shape
from jvs.runtime.models.metadata import ModelMetadata, Precision

_DEFAULT_VOLUME_TILE = (320, 320, 1536)
"""Its overlap is under a third of its voxels, and its width covers the rows of a binned tomogram."""
_DEFAULT_IMAGE_TILE = (2048, 2048)
"""For a network whose first axis is not tiled."""
_WORKSPACE_OVERHEAD = 2
"""The workspace is budgeted this multiple of the peak activation memory, for TensorRT's layout conversions."""
_VALUE_BYTES = {"fp16": 2, "fp32": 4}
_BUFFER_BYTES_PER_VOXEL = 16
"""Device memory outside the workspace, for each input voxel and each output voxel."""
_MAX_MEMORY_FRACTION = 0.75
"""A fraction of the GPU's total memory, which unlike its free memory is the same for every process."""
_SHRINK_FACTOR = 0.75
"""Applied to the longest edge until the tile fits."""


def estimate_activation_bytes(metadata: ModelMetadata, precision: Precision) -> float:
    """Return the workspace size per effective voxel of a tile."""
    return _WORKSPACE_OVERHEAD * metadata.peak_activations_per_voxel * _VALUE_BYTES[precision]


def select_engine_tile(
    metadata: ModelMetadata, precision: Precision, total_bytes: int, requested: Shape | None = None
) -> Shape:
    """Return the maximum tile for a GPU with `total_bytes`: the default one, unless `requested` exceeds it."""
    min_tile_shape = metadata.min_tile_shape
    outputs_per_input = math.prod(metadata.get_result_shape(min_tile_shape)) / math.prod(min_tile_shape)
    bytes_per_voxel = estimate_activation_bytes(metadata, precision) + _BUFFER_BYTES_PER_VOXEL * (1 + outputs_per_input)
    max_voxels = _MAX_MEMORY_FRACTION * total_bytes / bytes_per_voxel

    def fits_gpu(tile: Shape) -> bool:
        return metadata.is_indexable(tile) and metadata.count_effective_voxels(tile) <= max_voxels

    def fit_tile(tile: Shape) -> Shape:
        return _shrink_until(metadata.get_padded_shape(tile), metadata, fits_gpu)

    fixed_axes = () if metadata.slice_count is None else min_tile_shape[:1]
    default = fit_tile((*fixed_axes, *_DEFAULT_IMAGE_TILE) if fixed_axes else _DEFAULT_VOLUME_TILE)
    if requested is None:
        return default
    requested = (*fixed_axes, *requested[len(fixed_axes) :])
    return default if all(map(operator.le, requested, default)) else fit_tile(requested)


def shrink_tile(tile: Shape, metadata: ModelMetadata, max_voxels: float) -> Shape:
    """Return a valid tile within `tile` of at most `max_voxels`, or else the smallest valid one."""
    return _shrink_until(tile, metadata, lambda each: math.prod(each) <= max_voxels)


def _shrink_until(tile: Shape, metadata: ModelMetadata, fits: Callable[[Shape], bool]) -> Shape:
    lengths = list(tile)
    while not fits(tuple(lengths)):
        shrinkable_axes = [axis for axis, length in enumerate(lengths) if length > metadata.min_tile_shape[axis]]
        if not shrinkable_axes:
            break
        axis = max(shrinkable_axes, key=lambda axis: lengths[axis])
        step_count = int(_SHRINK_FACTOR * lengths[axis] / metadata.step[axis])
        lengths[axis] = max(metadata.min_tile_shape[axis], step_count * metadata.step[axis])
    return tuple(lengths)
