"""Inference through a `HostTransform`: transform a large block, run the network on it, and invert the transform.

Blocks overlap by the receptive radius of the network and the transform, so the result does not depend on their size.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from jvs.runtime.arrays import (
    Array,
    Region,
    Shape,
    count_voxels,
    get_region_shape,
    intersect_regions,
    make_full_region,
    shift_region,
    to_local_region,
)
from jvs.runtime.errors import check_cancelled
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.planner import RESERVED_HOST_BYTES, find_fastest_tile, get_min_tile_shape
from jvs.runtime.streaming.tiles import generate_tiles, get_tiled_shape
from jvs.runtime.tasks.preprocessing import HostTransform, NormalisedVolume
from jvs.runtime.volumes.base import ArrayVolume
from jvs.runtime.volumes.resampling import KERNEL_RADIUS, AxisResampler, DownsampledVolume, split_planes

ReportVoxels = Callable[[float], object]
RunBlock = Callable[[FrameJob, int, ReportVoxels], None]
"""Runs a job to completion. The second argument is the host memory to reserve when selecting tiles, in bytes."""
_BLOCK_MEMORY_FRACTION = 0.4


def run_transformed_frame(job: FrameJob, host_bytes: int, run_block: RunBlock, report_voxels: ReportVoxels) -> None:
    """Write the result of a frame whose parameters have a `transform`, within a budget of `host_bytes`."""
    transform = job.params.transform
    assert transform
    normalised, shape = NormalisedVolume(job.volume, transform.input_params), transform.shape
    source = normalised if shape == normalised.shape else DownsampledVolume(normalised, shape)
    # float32: the input, the result, and the larger of the planes before resampling along Z and the offset's arrays.
    bytes_per_voxel = 4 * (2 + max(job.volume.shape[0] / shape[0], 2 if transform.offset_estimator else 0))
    max_voxels = _BLOCK_MEMORY_FRACTION * (host_bytes - RESERVED_HOST_BYTES) / bytes_per_voxel
    metadata = _create_block_metadata(job.metadata.to_stored_order(transform.network_params.axes), transform)
    coarse_region = _to_coarse_region(job.required_region, shape, job.volume.shape)
    tiled_shape = get_tiled_shape(shape, metadata, coarse_region)
    block_shape = find_fastest_tile(tiled_shape, metadata, lambda each: math.prod(each) <= max_voxels)
    block_shape = block_shape or tuple(map(min, get_min_tile_shape(metadata), metadata.get_padded_shape(shape)))

    def compute_block(region: Region, required_voxel_count: int) -> Array:
        voxels = source.read(region)
        offset = transform.offset_estimator.estimate_offset(voxels) if transform.offset_estimator else np.float32(0)
        voxels -= offset
        result = np.empty_like(voxels)
        block_job = replace(job, volume=ArrayVolume(voxels), writer=ArrayVolume(result), first_plane=0, strength=1.0)
        run_block(
            replace(block_job, params=transform.network_params, region=None),
            int(bytes_per_voxel * math.prod(block_shape)),
            lambda voxel_count: report_voxels(required_voxel_count * voxel_count / voxels.size),
        )
        result += offset
        return result

    for block in generate_tiles(shape, block_shape, metadata, coarse_region):
        region = intersect_regions(block.output_region, make_full_region(shape))
        fine_region = _to_fine_region(block.valid_region, shape, job.volume.shape)
        voxel_count = count_voxels(intersect_regions(fine_region, job.required_region))
        chunks = _upsample_block(compute_block(region, voxel_count), region, fine_region, shape, job.volume.shape)
        for chunk, values in chunks:
            check_cancelled(job.cancel_event)
            _write_chunk(job, chunk, values, normalised.has_residual or job.params.fill_value is not None)


def _create_block_metadata(metadata: ModelMetadata, transform: HostTransform) -> ModelMetadata:
    """Return metadata for which the tiling functions produce blocks."""
    radius = KERNEL_RADIUS + 1 + (transform.offset_estimator.context_radius if transform.offset_estimator else 0)
    block_halo = tuple(halo + context + radius for halo, context in zip(metadata.halo, metadata.input_context))
    return replace(metadata, halo=block_halo, input_context=(0, 0, 0))


def _to_fine_region(coarse_region: Region, coarse_shape: Shape, fine_shape: Shape) -> Region:
    return tuple(
        slice(span.start * fine // coarse, span.stop * fine // coarse)
        for span, coarse, fine in zip(coarse_region, coarse_shape, fine_shape)
    )


def _to_coarse_region(fine_region: Region, coarse_shape: Shape, fine_shape: Shape) -> Region:
    """Return a region of the coarse grid for which `_to_fine_region` contains `fine_region`."""
    return tuple(
        slice(span.start * coarse // fine, math.ceil(span.stop * coarse / fine))
        for span, coarse, fine in zip(fine_region, coarse_shape, fine_shape)
    )


def _upsample_block(
    values: Array, region: Region, fine_region: Region, coarse_shape: Shape, fine_shape: Shape
) -> Iterator[tuple[Region, Array]]:
    """Yield `fine_region` of the fine grid in chunks. `values` fill `region` of the coarse grid."""
    if coarse_shape == fine_shape:
        yield from ((chunk, values[to_local_region(chunk, region)].copy()) for chunk in split_planes(fine_region))
        return
    _, resampler_y, resampler_x = map(AxisResampler, coarse_shape, fine_shape, fine_region)
    for chunk in split_planes(fine_region):
        resampler_z = AxisResampler(coarse_shape[0], fine_shape[0], chunk[0])
        source_region = resampler_z.source_span, resampler_y.source_span, resampler_x.source_span
        source = values[to_local_region(source_region, region)]
        yield chunk, resampler_y.resample_axis(resampler_x.resample_axis(resampler_z.resample_axis(source, 0), 2), 1)


def _write_chunk(job: FrameJob, region: Region, values: Array, has_residual: bool) -> None:
    """Restore what normalisation removed, and write the chunk in the volume's units."""
    if has_residual and (residual := job.params.normalise_into(job.volume.read(region), np.empty_like(values))):
        residual.add_to_output(values, make_full_region(get_region_shape(region)))
    job.writer.write(shift_region(region, job.first_plane), job.denormalise_output(values, region))
