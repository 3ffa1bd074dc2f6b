"""Selects the tile shape that covers a volume in the least time, within the memory of the host and of the device."""

import bisect
import itertools
import math
from collections.abc import Callable
from functools import partial

from jvs.runtime.arrays import STORED_ORDER, Axes, Region, Shape, format_shape, unpermute_axes
from jvs.runtime.errors import JvsError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.executor import TileExecutor
from jvs.runtime.streaming.tiles import get_tiled_shape
from jvs.runtime.tasks.base import Task

RESERVED_HOST_BYTES = 200 * 2**20
"""The part of `--memory` for the interpreter, the libraries and parameter estimation."""

# Overheads, in units of the network's time per voxel.
_COST_PER_TILE = 20_000
_COST_PER_CONTEXT_VOXEL = 0.1  # it is read and filtered, but cropped before the network's backbone
_STARTUP_COST_PER_VOXEL = 0.7  # of one tile: page faults, and filling the pipeline
_MEMORY_PENALTY = 1e-9  # prefers the smaller tile at equal speed, so a larger volume alone never takes more memory

_CANDIDATE_WIDTH_COUNT = 3
"""The number of widest fitting tiles that are candidates for each depth and height. Narrower ones only add overlap."""
_MAX_EXHAUSTIVE_TILE_COUNT = 12
"""Along an axis, every tile count up to this is a candidate. Beyond it, counts are about 8% apart."""


class TilePlanner:
    """For one model on one executor. Shapes are in the volume's stored axis order."""

    def __init__(self, task: Task, executor: TileExecutor, host_bytes: int, requested: Shape | None = None) -> None:
        self._task, self._executor, self.host_bytes, self._requested = task, executor, host_bytes, requested
        self._max_tile_voxels = self._max_device_bytes = math.inf
        """Limits that only an out-of-memory error sets. They also apply to a requested tile."""

    def select_tile_shape(
        self,
        frame_shape: Shape,
        axes: Axes = STORED_ORDER,
        reader_bytes: int = 0,
        part_count: int = 1,
        region: Region | None = None,
    ) -> Shape:
        """Return the tile for a frame, or a `region` of it, that the network takes transposed by `axes`.

        The frame is read from `part_count` files, whose reader needs `reader_bytes` of host memory.
        """
        metadata, executor = self._task.metadata.to_stored_order(axes), self._executor
        tiled_shape = get_tiled_shape(frame_shape, metadata, region)
        max_shape = metadata.get_padded_shape(tiled_shape)
        if executor.backend.max_tile_shape:
            max_shape = tuple(map(min, max_shape, unpermute_axes(executor.backend.max_tile_shape, axes)))
        if self._requested:  # it overrides the memory budget
            requested_shape = round_tile_shape(self._task.apply_fixed_axes(self._requested), metadata)
            max_shape = tuple(map(min, max_shape, requested_shape))

        estimate_memory = partial(executor.estimate_memory, metadata, frame_shape=frame_shape, part_count=part_count)

        def is_runnable(tile: Shape) -> bool:
            is_within_limits = math.prod(tile) <= self._max_tile_voxels and metadata.is_indexable(tile)
            return is_within_limits and estimate_memory(tile).device_bytes <= self._max_device_bytes

        def estimate_host_bytes(tile: Shape) -> float:
            return RESERVED_HOST_BYTES + reader_bytes + estimate_memory(tile).host_bytes

        def fits_memory(tile: Shape) -> bool:
            fits_device = estimate_memory(tile).device_bytes <= executor.max_device_bytes
            return fits_device and estimate_host_bytes(tile) <= self.host_bytes and is_runnable(tile)

        if self._requested and is_runnable(max_shape):
            return max_shape
        estimate_io_cost = partial(executor.estimate_io_cost, metadata, frame_shape=frame_shape)
        fits = is_runnable if self._requested else fits_memory
        if tile := find_fastest_tile(tiled_shape, metadata, fits, max_shape, estimate_io_cost):
            return tile
        min_shape = tuple(map(min, metadata.get_padded_shape(frame_shape), get_min_tile_shape(metadata)))
        required_bytes = estimate_host_bytes(min_shape)
        if required_bytes > self.host_bytes and not self._requested:
            raise JvsError(f"this volume and model need --memory {math.ceil(required_bytes / 2**20)}M or more")
        raise JvsError(
            f"this model needs a tile of at least {format_shape(min_shape)}, more than the device or engine supports"
        )

    def halve_tile_limit(self, tile: Shape, frame_shape: Shape, axes: Axes, part_count: int) -> bool:
        """Limit later tiles to half the voxels and device memory of `tile`. Return False if no tile is that small."""
        metadata = self._task.metadata.to_stored_order(axes)
        min_shape = tuple(map(min, tile, get_min_tile_shape(metadata)))
        if math.prod(tile) // 2 < math.prod(min_shape):
            return False
        device_bytes, min_device_bytes = (
            self._executor.estimate_memory(metadata, each, frame_shape, part_count).device_bytes
            for each in (tile, min_shape)
        )
        self._max_tile_voxels = min(self._max_tile_voxels, math.prod(tile) // 2)
        self._max_device_bytes = min(self._max_device_bytes, max(device_bytes / 2, min_device_bytes))
        return True


def get_min_tile_shape(metadata: ModelMetadata) -> Shape:
    """Return the smallest tile that has a valid region inside its halo."""
    return metadata.get_padded_shape(tuple(2 * halo + step for halo, step in zip(metadata.halo, metadata.step)))


def round_tile_shape(tile: Shape, metadata: ModelMetadata) -> Shape:
    """Round a requested tile down to the model's step. An edge below the minimum becomes at least 3 halos long."""
    three_halos = metadata.get_padded_shape(tuple(3 * halo for halo in metadata.halo))
    edges = zip(tile, metadata.step, get_min_tile_shape(metadata), three_halos)
    return tuple(
        length - length % step if length >= min_length else max(min_length, fallback)
        for length, step, min_length, fallback in edges
    )


def find_fastest_tile(
    frame_shape: Shape,
    metadata: ModelMetadata,
    fits: Callable[[Shape], bool],
    max_shape: Shape | None = None,
    estimate_io_cost: Callable[[Shape], float] = lambda tile: 0.0,
) -> Shape | None:
    """Return the fastest tile within `max_shape` that `fits`, if any. If a tile fits, a narrower one must too."""
    padded_shape = metadata.get_padded_shape(frame_shape)
    depths, heights, widths = map(
        _list_axis_splits,
        padded_shape,
        metadata.halo,
        metadata.step,
        metadata.min_tile_shape,
        max_shape or padded_shape,
    )
    descending_widths = list(widths)
    candidates = []
    for depth, height in itertools.product(depths, heights):
        first_index = _find_first_fitting_index(depth, height, descending_widths, fits)
        for width in descending_widths[first_index : first_index + _CANDIDATE_WIDTH_COUNT]:
            tile = (depth, height, width)
            tile_count = depths[depth] * heights[height] * widths[width]
            candidates.append((_estimate_cost(tile, tile_count, estimate_io_cost(tile), metadata), tile))
    return min(candidates)[1] if candidates else None


def _find_first_fitting_index(
    depth: int, height: int, descending_widths: list[int], fits: Callable[[Shape], bool]
) -> int:
    return bisect.bisect_left(descending_widths, True, key=lambda width: fits((depth, height, width)))


def _estimate_cost(tile: Shape, tile_count: int, io_cost: float, metadata: ModelMetadata) -> float:
    """Return the time for `tile_count` tiles, in units of the network's time per voxel."""
    voxel_count = math.prod(tile)
    context_cost = _COST_PER_CONTEXT_VOXEL * (math.prod(metadata.get_input_shape(tile)) - voxel_count)
    cost = tile_count * (voxel_count + io_cost + _COST_PER_TILE + context_cost) * (1 + voxel_count * _MEMORY_PENALTY)
    if any(metadata.halo) or any(metadata.input_context):  # the startup cost only trades off against overlap
        cost += _STARTUP_COST_PER_VOXEL * voxel_count
    return cost


def _list_axis_splits(length: int, halo: int, step: int, min_length: int, max_length: int) -> dict[int, int]:
    """Return the number of tiles that cover an axis, for each candidate tile length in descending order."""
    overlap = math.ceil(2 * halo / step) * step
    tile_counts = {length: 1}
    tile_count, tile_length = 1, length
    while tile_length > max(min_length, overlap + step):
        tile_count += 1 + tile_count // _MAX_EXHAUSTIVE_TILE_COUNT
        stride = math.ceil((length - overlap) / (tile_count * step)) * step
        tile_length = max(min_length, overlap + stride)
        tile_counts.setdefault(tile_length, math.ceil((length - overlap) / (tile_length - overlap)))
    return {tile_length: count for tile_length, count in tile_counts.items() if tile_length <= max_length}
