"""Samples blocks from a volume and computes their power spectrum, at a cost independent of the volume size."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape, get_region_shape
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.chunking import split_slabs

SAMPLE_BLOCK_LENGTH = 32
"""The edge length of a block, in voxels. Stored models expect spectra on this grid."""
_LATTICE_STEPS = 1.2207440846 ** -np.arange(1.0, 4.0)
"""The inverse powers of the root of x⁴ = x + 1, which generate the R3 low-discrepancy sequence."""
_MIN_OVERSHOOT_FRACTION = 0.08
"""Block positions extend beyond each face by this fraction of the axis and are clipped, so some blocks touch it."""
_BIN_SIZE = 4


def select_sample_regions(
    shape: Shape, max_count: int, origin: Sequence[int] = (0, 0, 0), length: int = SAMPLE_BLOCK_LENGTH
) -> list[Region]:
    """Return equal regions that cover a small volume, or `max_count` distributed evenly over a large one.

    Their edge length is `length`, limited to `shape` on each axis. Each region is shifted by `origin`.
    """
    counts = [math.ceil(axis_length / length) for axis_length in shape]
    sizes = np.minimum(shape, length)
    max_starts = shape - sizes
    if math.prod(counts) <= max_count:
        positions = np.array(list(itertools.product(*(np.linspace(0, 1, count) for count in counts))))
    else:
        # The overshoot samples voxels near a face as often as the others, so that padding there is detected.
        overshoot = np.maximum(_MIN_OVERSHOOT_FRACTION, sizes / 2 / np.maximum(max_starts, 1))
        lattice = (0.5 + np.arange(max_count)[:, None] * _LATTICE_STEPS) % 1
        positions = (lattice * (1 + 2 * overshoot) - overshoot).clip(0, 1)
    corners = (positions * max_starts + origin).astype(int).tolist()
    return [tuple(slice(start, start + size) for start, size in zip(corner, sizes.tolist())) for corner in corners]


def read_blocks(volume: Volume, regions: list[Region]) -> Array:
    """Return `regions` of equal shape as (blocks, Z, Y, X). Raises JvsError for NaN or infinity."""
    blocks = np.empty((len(regions), *get_region_shape(regions[0])), volume.exact_dtype)
    for region, block in zip(regions, blocks):
        volume.read_into(region, block)
    compute_finite_range(blocks)
    return blocks


def compute_finite_range(values: Array) -> tuple[float, float]:
    """Return the minimum and maximum of input `values`. Raises JvsError for NaN or infinity."""
    minimum, maximum = float(values.min()), float(values.max())
    if not (math.isfinite(minimum) and math.isfinite(maximum)):
        raise JvsError("the input contains NaN or infinite values")
    return minimum, maximum


def find_content_region(volume: Volume, fill_value: float) -> Region | None:
    """Return the bounding box of the voxels that differ from `fill_value`, or None. Reads the whole volume."""
    masks = plane_mask, row_mask, column_mask = [np.zeros(length, bool) for length in volume.shape]
    for slab in split_slabs(volume.shape):
        is_content = volume.read(slab) != fill_value
        row_has_content = is_content.any(axis=2)
        plane_mask[slab[0]] |= row_has_content.any(axis=1)
        row_mask[slab[1]] |= row_has_content.any(axis=0)
        column_mask |= is_content.any(axis=(0, 1))
    if not plane_mask.any():
        return None
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in map(np.flatnonzero, masks))


def find_constant_voxels(blocks: Array) -> Array:
    """Return a mask of the voxels of (..., Z, Y, X) that equal their four neighbours in at least one plane."""
    constant_axis_counts = np.zeros(blocks.shape, np.uint8)
    for axis in (-3, -2, -1):
        if blocks.shape[axis] > 2:  # a shorter axis has no voxel with two neighbours
            constant_axis_counts += _is_equal_to_neighbours(blocks, axis)
    return constant_axis_counts >= 2


def _is_equal_to_neighbours(blocks: Array, axis: int) -> Array:
    mask = np.ones(blocks.shape, bool)
    planes, mask_planes = np.moveaxis(blocks, axis, 0), np.moveaxis(mask, axis, 0)
    equals_next = planes[1:] == planes[:-1]
    mask_planes[1:] &= equals_next
    mask_planes[:-1] &= equals_next
    return mask


def bin_and_centre_blocks(blocks: Array) -> Array:
    """Sum (blocks, Z, Y, X) over 4×4×4 bins, which raises the SNR, and subtract each block's mean."""
    for axis in (1, 2, 3):
        bin_size = min(_BIN_SIZE, blocks.shape[axis])
        planes = np.moveaxis(blocks, axis, 0)[: blocks.shape[axis] // bin_size * bin_size]
        blocks = np.moveaxis(np.sum([planes[start::bin_size] for start in range(bin_size)], axis=0), 0, axis)
    zero_mean_blocks: Array = blocks - blocks.mean(axis=(1, 2, 3), keepdims=True)
    return zero_mean_blocks


def create_sine_window(shape: Shape) -> Array:
    """Return a (Z, Y, X) sine window of unit energy. It avoids BLAS, whose threads would compete with the backend's."""
    z, y, x = (np.sin(np.pi * (np.arange(length) + 0.5) / length) for length in shape)
    window = z[:, None, None] * y[:, None] * x
    unit_window: Array = (window / np.sqrt(np.square(window).sum())).astype(np.float32)
    return unit_window


def compute_mean_power_spectrum(blocks: Array) -> Array:
    """Average the power of (blocks, Z, Y, X) on the rFFT grid of a full block. White noise gives its variance."""
    window = create_sine_window(blocks.shape[1:])
    total = np.zeros((SAMPLE_BLOCK_LENGTH, SAMPLE_BLOCK_LENGTH, SAMPLE_BLOCK_LENGTH // 2 + 1), np.float32)
    for block in blocks:  # a single block fits in the CPU cache
        windowed_block = (block - block.mean()) * window
        spectrum = np.fft.rfftn(windowed_block, (SAMPLE_BLOCK_LENGTH,) * 3, axes=(0, 1, 2), norm="ortho")
        total += spectrum.real**2 + spectrum.imag**2
    return total * (SAMPLE_BLOCK_LENGTH**3 / len(blocks))
