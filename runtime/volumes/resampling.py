"""Separable Lanczos resampling between two grids that span the same volume, with symmetric padding."""

import math
from collections.abc import Iterator

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape, get_region_shape, to_local_region
from jvs.runtime.volumes.base import DerivedVolume, Volume
from jvs.runtime.volumes.chunking import split_regions, to_global_region

KERNEL_RADIUS = 4
"""The Lanczos radius, in voxels of the coarser grid."""
_BAND_LENGTH = 32
"""Output samples per matrix product. The matrix is banded, so a larger one would be mostly zeros."""
_CHUNK_VOXELS = 2**21


class AxisResampler:
    """Computes `target_span` of one axis. `source_span` is the input range that it needs."""

    def __init__(self, source_length: int, target_length: int, target_span: slice) -> None:
        ratio = source_length / target_length
        kernel_scale = max(ratio, 1)
        centres = (np.arange(target_span.start, target_span.stop) + 0.5) * ratio - 0.5
        radius = math.ceil(KERNEL_RADIUS * kernel_scale)
        indices = np.rint(centres).astype(int)[:, None] + np.arange(-radius, radius + 1)
        distances = (indices - centres[:, None]) / kernel_scale
        weights = np.sinc(distances) * np.sinc(distances / KERNEL_RADIUS) * (np.abs(distances) < KERNEL_RADIUS)
        weights /= weights.sum(axis=1, keepdims=True)
        indices %= 2 * source_length
        indices = np.minimum(indices, 2 * source_length - 1 - indices)
        self.source_span = slice(int(indices.min()), int(indices.max()) + 1)
        self._length = len(indices)
        bands = (slice(start, start + _BAND_LENGTH) for start in range(0, self._length, _BAND_LENGTH))
        self._bands = [(band, *_create_matrix(indices[band] - self.source_span.start, weights[band])) for band in bands]

    def resample_axis(self, values: Array, axis: int) -> Array:
        """Resample 3D `values`, which cover `source_span` along `axis`, and return float32."""
        result = np.empty((*values.shape[:axis], self._length, *values.shape[axis + 1 :]), np.float32)
        for target, source, matrix in self._bands:
            if axis == 2:
                np.matmul(values[..., source], matrix.T, out=result[..., target])
            else:
                np.matmul(matrix, values.swapaxes(axis, 1)[:, source], out=result.swapaxes(axis, 1)[:, target])
        return result


def _create_matrix(indices: Array, weights: Array) -> tuple[slice, Array]:
    """Return the span of (outputs, taps) `indices`, and the dense matrix from that span to the outputs."""
    span = slice(indices.min(), indices.max() + 1)
    matrix = np.zeros((len(indices), span.stop - span.start), np.float32)
    np.add.at(matrix, (np.arange(len(indices))[:, None], indices - span.start), weights)
    return span, matrix


class DownsampledVolume(DerivedVolume):
    """One frame of `source`, resampled to the smaller `shape` on each read."""

    def __init__(self, source: Volume, shape: Shape) -> None:
        super().__init__(source)
        self.shape, self.dtype = shape, np.dtype(np.float32)

    def read_into(self, region: Region, out: Array) -> None:
        z_resampler, y_resampler, x_resampler = map(AxisResampler, self.source.shape, self.shape, region)
        source_region = (z_resampler.source_span, y_resampler.source_span, x_resampler.source_span)
        planes = np.empty((get_region_shape(source_region)[0], *out.shape[1:]), np.float32)
        for chunk in split_planes(source_region):
            rows = y_resampler.resample_axis(self.source.read(chunk), 1)
            planes[to_local_region(chunk, source_region)[0]] = x_resampler.resample_axis(rows, 2)
        out[...] = z_resampler.resample_axis(planes, 0)


def compute_nearest_indices(source_length: int, target_length: int, target_span: slice) -> Array:
    """Return the source index that is nearest to each index of `target_span`."""
    return ((np.arange(target_span.start, target_span.stop) + 0.5) * source_length / target_length).astype(int)


def split_planes(region: Region) -> Iterator[Region]:
    """Split `region` along Z into chunks of at most `_CHUNK_VOXELS`, but of at least one plane."""
    shape = _, height, width = get_region_shape(region)
    plane_count = max(1, _CHUNK_VOXELS // (height * width))
    return (to_global_region(chunk, region) for chunk in split_regions(shape, (plane_count, height, width)))
