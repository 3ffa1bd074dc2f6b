"""Pre- and post-processing in NumPy, for backends that compute in host memory.

It works on chunks that fit a core's cache, so it needs no tile-sized temporaries. Regions are in the volume's stored
axis order, so files are read and written in whole rows whatever axis order the network takes.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from jvs.runtime.arrays import (
    STORED_ORDER,
    Array,
    AuxiliaryInputs,
    Region,
    Shape,
    get_region_shape,
    permute_axes,
    shift_region,
    to_local_region,
    unpermute_axes,
)
from jvs.runtime.models.file import INPUT, OUTPUT
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.executor import MemoryEstimate, TileExecutor, WorkItem
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.padding import pad_in_place
from jvs.runtime.streaming.tiles import Tile
from jvs.runtime.streaming.variance import get_sample_indices
from jvs.runtime.tasks.preprocessing import ClipResidual
from jvs.runtime.volumes.chunking import SLAB_VOXELS, split_regions, to_global_region
from jvs.runtime.volumes.raw import MAX_READ_GAP_BYTES

_CHUNK_VOXELS = 2**18
"""1 MiB of float32."""
_CACHE_LINE_VOXELS = 16
"""The minimum plane count of a chunk when stored planes become the network's columns."""
_INPUT_BYTES_PER_VOXEL = 4.5
"""float32, and an allowance for the `ClipResidual`."""
_OUTPUT_BYTES_PER_VOXEL = 4

# Nanoseconds per voxel, measured on files in the page cache.
_NETWORK_NS = 30.0
_READ_NS = 0.35  # also for a voxel that only lies between two partial rows
_NORMALISE_NS = 0.8
_COALESCE_NS = 2.5  # where tiles split the result's rows


@dataclass(frozen=True)
class _Slot:
    """The float32 buffers of one tile in flight, in the network's axis order."""

    input: Array
    output: Array


class HostExecutor(TileExecutor):
    """One worker reads or writes while the other computes."""

    worker_count = 2

    def estimate_memory(
        self, metadata: ModelMetadata, tile_shape: Shape, frame_shape: Shape, part_count: int
    ) -> MemoryEstimate:
        slot_bytes = _INPUT_BYTES_PER_VOXEL * math.prod(metadata.get_input_shape(tile_shape))
        slot_bytes += _OUTPUT_BYTES_PER_VOXEL * math.prod(metadata.get_result_shape(tile_shape))
        activation_bytes = self.backend.activation_bytes_per_voxel * metadata.count_effective_voxels(tile_shape)
        return MemoryEstimate(self.backend.fixed_host_bytes + self.worker_count * slot_bytes + activation_bytes)

    def estimate_io_cost(self, metadata: ModelMetadata, tile_shape: Shape, frame_shape: Shape) -> float:
        depth, height, width = map(min, metadata.get_input_shape(tile_shape), frame_shape)
        skipped_width = min(frame_shape[2] - width, MAX_READ_GAP_BYTES // _OUTPUT_BYTES_PER_VOXEL)
        nanoseconds = depth * height * (_READ_NS * (width + skipped_width) + _NORMALISE_NS * width)
        if tile_shape[2] < frame_shape[2]:
            nanoseconds += _COALESCE_NS * math.prod(metadata.get_result_shape(tile_shape))
        return nanoseconds / _NETWORK_NS

    def get_layout(self, job: FrameJob) -> Hashable:
        return job.network_tile_shape

    def allocate_buffers(self, job: FrameJob) -> None:
        tile_shape = job.network_tile_shape
        shapes = job.metadata.get_input_shape(tile_shape), job.metadata.get_result_shape(tile_shape)
        slots = (_Slot(*(np.empty(shape, np.float32) for shape in shapes)) for _ in range(self.worker_count))
        self._idle_slots = deque(slots)

    def free_buffers(self) -> None:
        self._idle_slots = deque()

    def generate_work_items(self, job: FrameJob) -> Iterator[WorkItem]:
        auxiliary_inputs = job.select_auxiliary_inputs()
        return (partial(self._process_tile, job, tile, auxiliary_inputs) for tile in job.generate_tiles())

    def _process_tile(self, job: FrameJob, tile: Tile, auxiliary_inputs: AuxiliaryInputs) -> int:
        slot = self._idle_slots.pop()
        try:
            self.check_cancelled(job)
            with self.timer.measure_stage("read"):
                residuals = _preprocess_tile(job, tile, slot)
            input_tensor, output_tensor = (
                array.reshape(job.metadata.get_tensor_shape(array.shape)) for array in (slot.input, slot.output)
            )
            with self._compute_lock, self.timer.measure_stage("compute"):
                self.check_cancelled(job)
                self.backend.run_network({INPUT: input_tensor, **auxiliary_inputs, OUTPUT: output_tensor})
            with self.timer.measure_stage("write"):
                _postprocess_tile(job, tile, slot, residuals)
        finally:
            self._idle_slots.append(slot)
        return tile.valid_voxel_count


def _preprocess_tile(job: FrameJob, tile: Tile, slot: _Slot) -> dict[Region, ClipResidual]:
    """Fill `slot.input`, and return the residual of each chunk that has one."""
    target, source_region = _to_stored_order(job, slot.input), job.get_source_region(tile)
    residuals = {}
    for region in _split_region(job, source_region):
        if residual := _read_normalised_region(job, region, target[to_local_region(region, tile.input_region)]):
            residuals[region] = residual
    filled_region = permute_axes(to_local_region(source_region, tile.input_region), job.params.axes)
    pad_in_place(slot.input, filled_region, job.metadata.padding)
    return residuals


def _postprocess_tile(job: FrameJob, tile: Tile, slot: _Slot, residuals: dict[Region, ClipResidual]) -> None:
    """Write the valid region of `slot.output` in the volume's units."""
    output = _to_stored_order(job, slot.output)
    output_region, valid_region = job.to_result_region(tile.output_region), job.to_result_region(tile.valid_region)
    if job.variance_check:
        indices = np.unravel_index(get_sample_indices(tile.valid_voxel_count), get_region_shape(valid_region))
        valid_input = _to_stored_order(job, slot.input)[to_local_region(valid_region, tile.input_region)]
        valid_output = output[to_local_region(valid_region, output_region)]
        with np.errstate(invalid="ignore"):  # non-finite output is reported below
            job.accumulate_variance(tile, valid_input[indices], valid_output[indices])
    for region, residual in residuals.items():
        residual.add_to_output(output, to_local_region(region, output_region))
    for region in _split_region(job, valid_region):
        values = job.denormalise_output(output[to_local_region(region, output_region)], region)
        job.writer.write(shift_region(region, job.first_plane), values)


def _to_stored_order(job: FrameJob, values: Array) -> Array:
    return values.transpose(unpermute_axes(STORED_ORDER, job.params.axes))


def _split_region(job: FrameJob, region: Region) -> Iterator[Region]:
    """Yield chunks of several small planes, one plane, or some rows of a very large plane.

    Tiles that are adjacent along X are split at the same rows, as a `VolumeWriter` requires.
    """
    shape = _, height, width = get_region_shape(region)
    min_plane_count = _CACHE_LINE_VOXELS if job.params.axes[-1] == 0 else 1
    row_count = min(height, max(1, SLAB_VOXELS // (min_plane_count * job.volume.shape[2])))
    plane_count = max(min_plane_count, _CHUNK_VOXELS // (row_count * width))
    return (to_global_region(chunk, region) for chunk in split_regions(shape, (plane_count, row_count, width)))


def _read_normalised_region(job: FrameJob, region: Region, target: Array) -> ClipResidual | None:
    """NumPy is fastest on contiguous rows, so a strided `target` is filled only after normalising."""
    is_exact = job.volume.exact_dtype == target.dtype
    if is_exact and target[0].flags.c_contiguous:
        job.volume.read_into(region, target)
        return job.params.normalise_into(target, target)
    voxels = normalised = job.volume.read(region)
    if not is_exact:
        normalised = np.empty(voxels.shape, target.dtype)
    residual = job.params.normalise_into(voxels, normalised)
    target[...] = normalised
    return residual
