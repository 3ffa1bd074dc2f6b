"""Samples blocks of a tomogram, and estimates a mean and std that are robust to padding, beads and hot voxels."""

import math
from dataclasses import dataclass, replace

import numpy as np

from jvs.runtime.arrays import Array, Region, get_region_shape, make_full_region
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.tomogram.mask_offset import MaskOffsetEstimator
from jvs.runtime.tasks.tomogram.masks import MaskDetector
from jvs.runtime.tasks.tomogram.noise_level import split_cells
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.chunking import split_slabs
from jvs.runtime.volumes.sampling import (
    compute_finite_range,
    find_constant_voxels,
    find_content_region,
    read_blocks,
    select_sample_regions,
)

# Stored models were trained with these estimates, so changing any constant here changes their outputs.
INPUT_CLIP_STDS = 12.0  # the clip limit of every tomogram network's input
_MIN_BLOCK_COUNT, _MAX_BLOCK_COUNT = 18, 64
_VOLUME_VOXELS_PER_BLOCK = 2**19  # samples 1/16 of the volume, within those block counts
_MIN_VALID_FRACTION = 0.2  # below it, the bounding box of the valid voxels is sampled instead
_BLOCK_CLIP_STDS = 4  # without clipping, a bead would dominate the spectrum and the skewness
_MAX_FILL_DISTANCE_STDS = 5  # from the mean; the network would treat a higher edge as structure
_MIN_CONSTANT_FRACTION = 0.002  # of the sample, for constant regions to count as padding
_FILL_SAMPLE_SIZE, _MOMENT_SAMPLE_SIZE, _QUANTILE_SAMPLE_SIZE = 20_000, 120_000, 30_000
_FENCE_FACTOR = 1.5
"""The moments are of values clipped to this many 5-95% ranges from the median: 4.9 standard deviations if Gaussian."""


@dataclass(frozen=True)
class TomogramSample:
    zscore_params: PreprocessingParams
    content_region: Region
    """The sampled region: the whole volume, unless that is mostly padding."""
    blocks: Array
    """(N, Z, Y, X), z-scored and clipped, with invalid voxels set to 0."""
    valid_mask: Array | None = None
    """For `blocks`: from `mask_detector` if that is set, and otherwise from `fill_value`. None if all are valid."""
    fill_value: float | None = None
    mask_detector: MaskDetector | None = None
    offset_estimator: MaskOffsetEstimator | None = None
    """Set if the mask leaves a step in the mean even after the fill value is replaced."""

    def find_most_valid_blocks(self) -> Array:
        """Return the indices of the blocks whose valid fraction is at least 90% of the highest."""
        if self.valid_mask is None:
            return np.arange(len(self.blocks))
        fractions = self.valid_mask.mean(axis=(1, 2, 3))
        return np.flatnonzero(fractions >= 0.9 * fractions.max())

    def compute_valid_mask(self, blocks: Array) -> Array | None:
        """Return the valid mask of other (N, Z, Y, X) blocks of the volume, which must not be normalised."""
        if self.mask_detector:
            return self.mask_detector.find_unmasked_voxels(blocks.astype(np.float64))
        return None if self.fill_value is None else blocks != self.fill_value


def sample_tomogram(volume: Volume, detect_masks: bool = False) -> TomogramSample:
    """Sample in constant time, unless the volume is mostly padding. Without `detect_masks`, padding is one value."""
    block_count = min(_MAX_BLOCK_COUNT, max(_MIN_BLOCK_COUNT, math.prod(volume.shape) // _VOLUME_VOXELS_PER_BLOCK))
    region = make_full_region(volume.shape)
    blocks = read_blocks(volume, select_sample_regions(volume.shape, block_count))
    mode, valid_mask = _detect_padding(blocks)
    if detect_masks and valid_mask is not None and _is_sparse_noise(valid_mask):
        valid_mask = None
    if valid_mask is not None and mode is not None and valid_mask.mean() < _MIN_VALID_FRACTION:
        if (bounding_box := find_content_region(volume, mode)) is None:
            return TomogramSample(PreprocessingParams(mode, 0.0), region, np.zeros(blocks.shape, np.float32))
        region, origin = bounding_box, [span.start for span in bounding_box]
        blocks = read_blocks(volume, select_sample_regions(get_region_shape(region), block_count, origin))
        valid_mask = blocks != mode

    fill_value = None if valid_mask is None else mode
    mask_detector = None
    if detect_masks:
        float64_blocks = blocks.astype(np.float64)  # a fill value of -3e38 overflows in float32
        if mask_detector := MaskDetector.fit_blocks(float64_blocks):
            valid_mask = mask_detector.find_unmasked_voxels(float64_blocks)

    mean, std = _compute_robust_moments(blocks.ravel() if valid_mask is None else blocks[valid_mask])
    if std == 0:  # a binary mask, or content too sparse to sample: any scale proportional to the values suffices
        offset = float(blocks.flat[0]) if mode is None else mode
        params = PreprocessingParams(offset, _find_max_deviation(volume, offset), INPUT_CLIP_STDS)
        return TomogramSample(params, region, np.zeros(blocks.shape, np.float32))

    normalised = PreprocessingParams(mean, std).normalise(blocks)
    normalised.clip(-_BLOCK_CLIP_STDS, _BLOCK_CLIP_STDS, out=normalised)
    is_fill_distant = mode is not None and abs(mode - mean) > _MAX_FILL_DISTANCE_STDS * std
    is_fill_unique = detect_masks and fill_value is not None and not _has_isolated_voxels(blocks == fill_value)
    params = PreprocessingParams(mean, std, INPUT_CLIP_STDS, mode if is_fill_distant or is_fill_unique else None)
    offset_estimator = None
    if mask_detector:
        offset_estimator = MaskOffsetEstimator.fit_blocks(float64_blocks, mask_detector, mean, std, params.fill_value)
        if not offset_estimator:  # without a step, the voxels adjacent to the mask are valid
            mask_detector = replace(mask_detector, radius=1)
            valid_mask = mask_detector.find_unmasked_voxels(float64_blocks)
    if valid_mask is not None:
        normalised *= valid_mask
    return TomogramSample(params, region, normalised, valid_mask, fill_value, mask_detector, offset_estimator)


def _has_isolated_voxels(fill_mask: Array) -> bool:
    """Return whether the fill value also occurs in the data, as with integers. Mask edges give very few such voxels."""
    isolated_x = fill_mask[..., 1:-1] & ~fill_mask[..., 2:] & ~fill_mask[..., :-2]
    isolated_xy = isolated_x[:, :, 1:-1] & ~isolated_x[:, :, 2:] & ~isolated_x[:, :, :-2]
    return bool(np.count_nonzero(isolated_xy) > 1e-5 * fill_mask.size)


def _detect_padding(blocks: Array) -> tuple[float | None, Array | None]:
    """Return the mode of the constant regions, if there are any, and the valid mask, if they are padding."""
    constant_values = blocks[find_constant_voxels(blocks)]
    if not (constant_count := constant_values.size):
        return None, None
    values, counts = np.unique(constant_values[:: 1 + constant_count // _FILL_SAMPLE_SIZE], return_counts=True)
    mode = float(values[counts.argmax()])
    valid_mask = blocks != mode
    # Coarsely quantised data are locally constant by chance, but then the mode mostly occurs outside those regions.
    is_mode_clustered = valid_mask.size - np.count_nonzero(valid_mask) <= 2 * constant_count
    is_padding = is_mode_clustered and constant_count > _MIN_CONSTANT_FRACTION * valid_mask.size
    return mode, valid_mask if is_padding else None


def _is_sparse_noise(valid_mask: Array) -> bool:
    """Return whether the fill value is in over 20% of the voxels but fills under 5% of the cells, as in low counts."""
    return bool(valid_mask.mean() < 0.8 and split_cells(valid_mask, 8).any(axis=-1).mean() > 0.95)


def _subsample_values(values: Array, target_size: int) -> Array:
    return values[:: 1 + 2 * (values.size // target_size)]  # an even stride would repeat the same columns


def _compute_robust_moments(values: Array) -> tuple[float, float]:
    if not values.size:
        return 0.0, 0.0
    sample = _subsample_values(values, _MOMENT_SAMPLE_SIZE).astype(np.float64)
    low, median, high = np.quantile(_subsample_values(sample, _QUANTILE_SAMPLE_SIZE), (0.05, 0.5, 0.95))
    if high > low:
        radius = _FENCE_FACTOR * (high - low)
        sample = sample.clip(median - radius, median + radius)
    return float(sample.mean()), float(sample.std()) if np.ptp(sample) else 0.0


def _find_max_deviation(volume: Volume, offset: float) -> float:
    ranges = (compute_finite_range(volume.read(region)) for region in split_slabs(volume.shape))
    return max(max(high - offset, offset - low) for low, high in ranges)
