"""Pre- and post-processing on the GPU, so that the host only moves bytes.

    reader threads ─▶ chunks ─▶ preprocess graph ─▶ network ─▶ postprocess graph ─▶ strip ─▶ writer threads

Tiles are assembled from chunks, and results into strips, by copies within device memory. Four strips are in
flight: one is read and uploaded, one computed, one downloaded and written, and one absorbs variation in their times.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from jvs.runtime.arrays import AuxiliaryInputs, Region, Shape, get_region_shape, shift_region, to_local_region
from jvs.runtime.backends.base import Backend, Device, DeviceArray, GraphRunner, TextGraph
from jvs.runtime.errors import DeviceMemoryError, JvsError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming import wrapper
from jvs.runtime.streaming.buffers import BufferPool
from jvs.runtime.streaming.chunks import Chunk, FrameSource
from jvs.runtime.streaming.device_tile import DeviceTile, GraphStage
from jvs.runtime.streaming.executor import MemoryEstimate, TileExecutor, WorkItem
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.strips import Strip, plan_strips
from jvs.runtime.streaming.transfers import STAGING_BYTES, TransferPool, select_transfer_thread_count

_TILE_MEMORY_FRACTION, _RESIDENT_MEMORY_FRACTION = 0.65, 0.25
"""Fractions of the free device memory: for the tiles in flight, and for the chunks that later strips need.
The remainder is for the driver and for cuDNN's workspaces."""
_WRAPPER_TENSOR_COUNT = 8
"""Tile-sized float32 tensors at each end of the network: the buffers, and the wrapper graphs' intermediates."""


@dataclass(frozen=True)
class _FrameState:
    """The state that the strips of one frame share."""

    job: FrameJob
    source: FrameSource
    constants: list[AuxiliaryInputs]
    """The inputs of the three graphs that are the same for every tile."""
    max_strip_voxels: int


class DeviceExecutor(TileExecutor):
    """For a backend that has a `device`."""

    worker_count = 4

    def __init__(self, backend: Backend, device: Device) -> None:
        super().__init__(backend)
        self._device, self._pool, self._scratch_pool = device, BufferPool(device), BufferPool(device)
        free_bytes = device.get_free_bytes()
        self.max_device_bytes = _TILE_MEMORY_FRACTION * free_bytes
        self._max_resident_bytes = _RESIDENT_MEMORY_FRACTION * free_bytes
        self._transfer_thread_count = select_transfer_thread_count(backend.thread_count)
        self._readers = TransferPool(device, self.timer, self._transfer_thread_count, "jvs-read")
        self._writers = TransferPool(device, self.timer, self._transfer_thread_count, "jvs-write")
        self._runners: dict[str, GraphRunner] = {}

    def estimate_memory(
        self, metadata: ModelMetadata, tile_shape: Shape, frame_shape: Shape, part_count: int
    ) -> MemoryEstimate:
        input_shape, result_shape = metadata.get_input_shape(tile_shape), metadata.get_result_shape(tile_shape)
        chunk_voxels = part_count * math.prod(map(min, input_shape[:2], frame_shape)) * frame_shape[2]
        strip_voxels = math.prod(result_shape[:2]) * frame_shape[2]
        voxel_count = self.worker_count * (chunk_voxels + strip_voxels)
        voxel_count += _WRAPPER_TENSOR_COUNT * max(math.prod(input_shape), math.prod(result_shape))
        activation_bytes = self.backend.activation_bytes_per_voxel * metadata.count_effective_voxels(tile_shape)
        host_bytes = self.backend.fixed_host_bytes + 2 * self._transfer_thread_count * STAGING_BYTES
        return MemoryEstimate(host_bytes, np.float32().itemsize * voxel_count + activation_bytes)

    def estimate_io_cost(self, metadata: ModelMetadata, tile_shape: Shape, frame_shape: Shape) -> float:
        return 0.0  # whole rows are read and written, whatever the tile

    def get_layout(self, job: FrameJob) -> Hashable:
        return job.tile_shape, job.volume.shape, _create_spec(job)

    def allocate_buffers(self, job: FrameJob) -> None:
        """Compile the wrapper graphs. The pool allocates each buffer at its first use."""
        spec = _create_spec(job)
        max_tile_shape = self.backend.max_tile_shape or job.network_tile_shape
        self._preprocess = self._get_graph_runner(wrapper.create_preprocess_graph(spec, job.metadata, max_tile_shape))
        self._postprocess = self._get_graph_runner(wrapper.create_postprocess_graph(spec, job.metadata, max_tile_shape))

    def free_buffers(self) -> None:
        pools = self._pool, self._scratch_pool
        self._pool, self._scratch_pool = BufferPool(self._device), BufferPool(self._device)
        for pool in pools:
            pool.free_buffers()

    def close(self) -> None:
        self._readers.close()
        self._writers.close()
        with contextlib.suppress(JvsError):  # after a fault on the GPU, this error would hide the first
            self.free_buffers()

    def generate_work_items(self, job: FrameJob) -> Iterator[WorkItem]:
        source = FrameSource(job)
        plan = plan_strips(job, self._max_resident_bytes / sum(dtype.itemsize for dtype in source.dtypes))
        preprocess_scalars, postprocess_scalars = wrapper.compute_scalars(job, source.host_offset)
        constants = [preprocess_scalars, job.select_auxiliary_inputs(), postprocess_scalars]
        frame = _FrameState(job, source, constants, plan.max_result_voxels)
        buffer_voxels, remaining_uses = plan.max_chunk_voxels, plan.count_chunk_uses()
        chunks: dict[Region, Chunk] = {}
        for strip in plan.strips:
            chunks |= {region: Chunk(source, region, buffer_voxels) for region in strip.chunk_regions - chunks.keys()}
            remaining_uses.subtract(strip.chunk_regions)
            strip_chunks = [
                chunks[region] if remaining_uses[region] else chunks.pop(region) for region in strip.chunk_regions
            ]
            yield partial(self._process_strip, frame, strip, strip_chunks)

    def _get_graph_runner(self, graph: TextGraph) -> GraphRunner:
        if graph.text not in self._runners:
            self._runners[graph.text] = self.backend.compile_graph(graph)
        return self._runners[graph.text]

    def _process_strip(self, frame: _FrameState, strip: Strip, chunks: list[Chunk]) -> int:
        job, writer = frame.job, frame.job.writer
        try:
            self.check_cancelled(job)
            for chunk in reversed(chunks):  # the last is new, and an earlier strip is uploading the others
                chunk.upload_once(self._pool, self._readers)
            with contextlib.ExitStack() as scope:
                shape = get_region_shape(strip.result_region)
                result = self._pool.borrow_array(shape, writer.stored_dtype, scope, frame.max_strip_voxels)
                self._compute_strip(frame, strip, chunks, result)
                chunks.clear()  # releases the buffers that no later strip needs
                self.check_cancelled(job)
                region = shift_region(strip.result_region, job.first_plane)
                self._writers.download_region(result, region, writer.stored_dtype, writer.write_stored)
        except DeviceMemoryError:
            self._max_resident_bytes = 0  # later frames read the overlap along Z again
            raise
        return sum(tile.valid_voxel_count for tile in strip.tiles)

    def _compute_strip(self, frame: _FrameState, strip: Strip, chunks: list[Chunk], result: DeviceArray) -> None:
        """Transfers of parameters and statistics happen outside the lock, while another strip computes."""
        with contextlib.ExitStack() as scope:
            runners = self._preprocess, self.backend.run_network, self._postprocess
            constants = (self._pool.upload_arrays(arrays, scope) for arrays in frame.constants)
            stages = list(map(GraphStage, runners, constants))
            tiles = [DeviceTile(frame.job, frame.source, tile, self._pool, scope) for tile in strip.tiles]
            with self._compute_lock, self.timer.measure_stage("compute"):
                self.check_cancelled(frame.job)
                try:
                    for tile in tiles:
                        target = result[to_local_region(tile.result_region, strip.result_region)]
                        tile.queue_compute(chunks, stages, self._scratch_pool, target)
                finally:
                    self._device.synchronize_compute()
            for tile in tiles:
                tile.merge_statistics()


def _create_spec(job: FrameJob) -> wrapper.WrapperSpec:
    input_dtypes = tuple(dtype.name for dtype in FrameSource(job).dtypes)
    has_fill_value = job.params.fill_value is not None
    return wrapper.WrapperSpec(input_dtypes, job.writer.stored_dtype.name, job.params.axes, has_fill_value)
