"""One tile on the GPU: assemble it from the chunks, run the three graphs, and copy the result into its strip."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape, get_region_shape, permute_axes, to_local_region
from jvs.runtime.backends.base import DeviceArray, GraphRunner, Tensors
from jvs.runtime.errors import JvsError
from jvs.runtime.models.file import INPUT, OUTPUT
from jvs.runtime.streaming.buffers import BufferPool
from jvs.runtime.streaming.chunks import Chunk, FrameSource
from jvs.runtime.streaming.job import NON_FINITE_OUTPUT, FrameJob
from jvs.runtime.streaming.padding import get_padding_indices
from jvs.runtime.streaming.tiles import Tile
from jvs.runtime.streaming.variance import get_sample_indices
from jvs.runtime.streaming.wrapper import PADDING_INDICES, ROW_STATISTIC_COUNT, get_stored_names
from jvs.runtime.volumes.chunking import split_slabs, to_global_region
from jvs.runtime.volumes.sampling import compute_finite_range

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class GraphStage:
    """A graph, and those of its inputs that are the same for every tile of a frame."""

    run_graph: GraphRunner
    constants: Tensors


class DeviceTile:
    """Creating it uploads the tile's indices. Its small buffers are released when `scope` closes."""

    def __init__(
        self, job: FrameJob, source: FrameSource, tile: Tile, pool: BufferPool, scope: contextlib.ExitStack
    ) -> None:
        self._job, self._source, self._tile, self._device = job, source, tile, pool.device
        self._source_region = job.get_source_region(tile)
        self.result_region = job.to_result_region(tile.valid_region)

        filled_region = to_local_region(self._source_region, tile.input_region)
        axes = zip(PADDING_INDICES, get_region_shape(tile.input_region), filled_region)
        indices = {name: get_padding_indices(length, span, job.metadata.padding) for name, length, span in axes}
        self._padding_indices = pool.upload_arrays(indices, scope)

        shapes: dict[str, Shape] = {"row_statistics": (*get_region_shape(self.result_region)[:2], ROW_STATISTIC_COUNT)}
        self._sample_indices: Tensors = {}
        if job.metadata.slice_count is None:
            sample_indices = get_sample_indices(tile.valid_voxel_count)
            self._sample_indices = pool.upload_arrays({"sample_indices": sample_indices}, scope)
            shapes |= dict.fromkeys(("voxel_sample", "output_sample"), sample_indices.shape)
        self._statistics = {name: pool.borrow_array(shape, _FLOAT32, scope) for name, shape in shapes.items()}

    def queue_compute(
        self, chunks: list[Chunk], stages: list[GraphStage], scratch_pool: BufferPool, target: DeviceArray
    ) -> None:
        """Queue all work from `chunks` to `target`, the view of a strip that holds `result_region`.

        Buffers of `scratch_pool` are released on return, while the work is still queued. So only the compute stream,
        which runs its work in order, may use that pool.
        """
        job, metadata, device, axes = self._job, self._job.metadata, self._device, self._job.params.axes
        preprocess, network, postprocess = stages
        input_shape = metadata.get_input_shape(job.network_tile_shape)
        output_shape = metadata.get_result_shape(job.network_tile_shape)
        result_shape = get_region_shape(self.result_region)
        with contextlib.ExitStack() as scope:

            def borrow_buffer(max_shape: Shape, dtype: np.dtype[Any] = _FLOAT32) -> Any:
                return scope.enter_context(scratch_pool.borrow_buffer(math.prod(max_shape) * dtype.itemsize))

            stored_buffers = [borrow_buffer(input_shape, dtype) for dtype in self._source.dtypes]
            input_buffer, output_buffer = borrow_buffer(input_shape), borrow_buffer(output_shape)
            stored = self._assemble_region(chunks, stored_buffers, self._source_region)
            network_input = device.view_buffer(input_buffer, input_shape, _FLOAT32)
            preprocess.run_graph({**stored, **self._padding_indices, **preprocess.constants, INPUT: network_input})

            input_tensor = device.view_buffer(input_buffer, metadata.get_tensor_shape(input_shape), _FLOAT32)
            output_tensor = device.view_buffer(output_buffer, metadata.get_tensor_shape(output_shape), _FLOAT32)
            network.run_graph({INPUT: input_tensor, **network.constants, OUTPUT: output_tensor})

            valid_output = device.view_buffer(borrow_buffer(output_shape), permute_axes(result_shape, axes), _FLOAT32)
            local_region = to_local_region(self.result_region, job.to_result_region(self._tile.output_region))
            output = device.view_buffer(output_buffer, output_shape, _FLOAT32)
            device.copy_array(valid_output, output[permute_axes(local_region, axes)])
            tensors = {OUTPUT: valid_output, **postprocess.constants, **self._sample_indices}
            if metadata.slice_count is None:
                tensors |= self._assemble_region(chunks, stored_buffers, self.result_region)
            result = device.view_buffer(output_buffer, result_shape, job.writer.stored_dtype)
            postprocess.run_graph({**tensors, "result": result, **self._statistics})
            device.copy_array(target, result)

    def merge_statistics(self) -> None:
        """Once the compute stream is idle, pass the statistics to the writer and the variance check."""
        statistics: dict[str, Array] = {}
        for name, array in self._statistics.items():
            statistics[name] = np.empty(array.shape, np.float32)
            self._device.download_array(statistics[name], array)
        job, row_statistics = self._job, statistics["row_statistics"].reshape(-1, ROW_STATISTIC_COUNT)
        row_min, row_max, row_mean, row_std = np.ascontiguousarray(row_statistics.T, np.float64)
        min_value, max_value = float(row_min.min()), float(row_max.max())
        if math.isfinite(min_value) and math.isfinite(max_value):
            job.writer.merge_range(min_value, max_value)  # first: float16 overflow also makes the means non-finite
        if not np.isfinite(row_statistics).all():
            for slab in split_slabs(get_region_shape(self._source_region)):
                # Raises a more specific error if the input is not finite.
                compute_finite_range(job.volume.read(to_global_region(slab, self._source_region)))
            raise JvsError(NON_FINITE_OUTPUT)
        job.writer.merge_row_statistics(get_region_shape(self.result_region)[2], row_mean, row_std)
        if job.variance_check:
            voxels = statistics["voxel_sample"].astype(job.volume.exact_dtype) + self._source.host_offset
            job.accumulate_variance(self._tile, job.params.normalise(voxels), statistics["output_sample"])

    def _assemble_region(self, chunks: list[Chunk], buffers: list[Any], region: Region) -> dict[str, DeviceArray]:
        """Queue copies of a region's stored voxels to `buffers`, and return the arrays by input name."""
        shape = get_region_shape(region)
        arrays = [self._device.view_buffer(buffer, shape, dtype) for buffer, dtype in zip(buffers, self._source.dtypes)]
        for chunk in chunks:
            chunk.copy_overlap(self._device, arrays, region)
        return dict(zip(get_stored_names(len(arrays)), arrays))
