"""Detects a specimen in a tomogram, and its contrast sign, from the skewness of band-pass filtered blocks.

Filtered noise is symmetric about its mean, whereas density is sparse and skews the values towards its own sign.
One patch of crowded cytoplasm is indistinguishable from noise, so the test is applied to the whole volume.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.blur import blur_array
from jvs.runtime.tasks.tomogram.spectrum import remove_linear_trend

SKEWNESS_BLOCK_LENGTH = 64  # voxels; a block must be several ribosomes wide
_NULL_SKEW_STDS = np.array([13.0, 42.0])
"""The standard deviation of pure noise's skewness, times √(voxel count), in the fine and the coarse band."""
_MIN_SKEW_Z_SCORE, _MAX_SKEW_Z_SCORE = 2.5, 4.5
"""`specimen_confidence` rises linearly from 0 to 1 between these z-scores of the mean skewness."""
_SKEWNESS_RANGE = (0.02, 0.06)
"""The same for the mean skewness itself: in a large sample even rounding is significant. Crowded cytoplasm has 0.12."""
_OCTANT_Z_SCORE_RANGE = (7.0, 10.0)
"""The same for one octant, which may contain the only particle. It is higher to allow for multiple comparisons."""
_REFERENCE_STD_QUANTILE = 0.25  # of the octants; it is below the median because a grid bar may cross half of them
_MAX_STD_RATIO = 2.0
"""An octant above this multiple of the reference std may contain gold, a bubble or a grid bar, of either sign."""
_CLIP_STDS = 7.0  # limits the influence of single voxels
_MAX_UNSPLIT_LENGTH = 40  # longer axes of a block are halved, so that a bubble affects few voxels' statistics
_MIN_VALID_FRACTION = 0.25  # of an octant; the octants that pass are rescaled to their unmasked std
_MIN_BLOCK_COUNT = 12  # before the first check for an early exit


@dataclass(frozen=True)
class SkewnessTest:
    specimen_confidence: float
    """From 0, if the volume is consistent with pure noise, to 1."""
    is_bright: bool
    """Whether density has higher values than the background."""
    skewness: float = 0.0
    """The absolute coarse-band skewness of the low-variance octants, or 0 if it is not significant."""


@dataclass(frozen=True)
class _SkewScores:
    mean_skew_score: float
    max_skew_score: float
    is_bright: bool
    coarse_band_agrees: bool
    """Whether the coarse band confirms the sign. Gold fringes have the opposite sign, but only in the fine band."""
    skewness: float


def measure_skewness(blocks: Iterable[tuple[Array, Array | None]], volume_voxel_count: int) -> SkewnessTest:
    """Test equally shaped (Z, Y, X) blocks, each with an optional valid mask. Stop reading at a conclusive result."""
    bands: list[tuple[Array, Array]] = []
    voxel_count, next_check_count = 0, _MIN_BLOCK_COUNT
    for block, valid_mask in blocks:
        split_counts = [2 if length > _MAX_UNSPLIT_LENGTH else 1 for length in block.shape]
        fine_band, coarse_band = (_centre_rows(_split_octants(band, split_counts)) for band in _filter_bands(block))
        valid_count = block.size
        if valid_mask is not None:
            fractions = _split_octants(valid_mask, split_counts).mean(axis=1, keepdims=True, dtype=np.float32)
            is_valid = fractions[:, 0] >= _MIN_VALID_FRACTION
            if not is_valid.any():
                continue
            scales = np.sqrt(fractions[is_valid])
            fine_band, coarse_band = fine_band[is_valid] / scales, coarse_band[is_valid] / scales
            valid_count = round(block.size * fractions[is_valid].sum() / len(fractions))
        bands.append((fine_band, coarse_band))
        voxel_count = min(volume_voxel_count, voxel_count + valid_count)
        if len(bands) == next_check_count:
            next_check_count *= 2
            inliers, _ = _score_bands(bands, voxel_count)
            if inliers.mean_skew_score == 1 and inliers.coarse_band_agrees:
                return SkewnessTest(1.0, inliers.is_bright, inliers.skewness)
    if not bands:
        return SkewnessTest(0.0, is_bright=False)
    inliers, overall = _score_bands(bands, voxel_count)
    overall_score = max(overall.mean_skew_score, overall.max_skew_score)
    sign_source = inliers if inliers.coarse_band_agrees or inliers.mean_skew_score > overall_score else overall
    return SkewnessTest(max(inliers.mean_skew_score, overall_score), sign_source.is_bright, inliers.skewness)


def _score_bands(bands: list[tuple[Array, Array]], voxel_count: int) -> tuple[_SkewScores, _SkewScores]:
    """Return the scores of the low-variance octants, and of all octants."""
    fine_band, coarse_band = (np.concatenate(band) for band in zip(*bands))
    skews = np.stack([_compute_row_skewness(fine_band), _compute_row_skewness(coarse_band)], axis=1)
    stds = np.sqrt(np.square(coarse_band).mean(axis=1))
    is_inlier = stds <= _MAX_STD_RATIO * np.quantile(stds, _REFERENCE_STD_QUANTILE)
    return _score_skews(skews[is_inlier], voxel_count / len(skews)), _score_skews(skews, voxel_count / len(skews))


def _score_skews(skews: Array, voxels_per_octant: float) -> _SkewScores:
    """Convert (octants, bands) skewness values to scores from 0 to 1."""
    z_scores = skews * math.sqrt(voxels_per_octant) / _NULL_SKEW_STDS
    pooled_z_scores = z_scores.sum(axis=0) / math.sqrt(len(z_scores))
    significance = np.interp(np.abs(pooled_z_scores), (_MIN_SKEW_Z_SCORE, _MAX_SKEW_Z_SCORE), (0, 1))
    effect_size = np.interp(np.abs(skews.mean(axis=0)), _SKEWNESS_RANGE, (0, 1))
    mean_score = float(np.minimum(significance, effect_size).max())
    octant_scores = np.interp(np.abs(z_scores), _OCTANT_Z_SCORE_RANGE, (0, 1))
    signed_sum = pooled_z_scores.sum() if mean_score >= octant_scores.max() else np.sum(z_scores * octant_scores)
    coarse_band_agrees = bool(pooled_z_scores[1] * np.sign(signed_sum) > _MIN_SKEW_Z_SCORE)
    skewness = abs(float(skews[:, 1].mean())) if abs(pooled_z_scores[1]) > _MIN_SKEW_Z_SCORE else 0.0
    return _SkewScores(mean_score, float(octant_scores.max()), bool(signed_sum > 0), coarse_band_agrees, skewness)


def _compute_row_skewness(rows: Array) -> Array:
    """Divide each row by the larger of its own std and the reference std, so that no high-variance row dominates."""
    stds = np.sqrt(np.square(rows).mean(axis=1))
    scales = np.maximum(stds, np.quantile(stds, _REFERENCE_STD_QUANTILE))
    normalised = (rows / np.where(scales > 0, scales, 1)[:, None]).clip(-_CLIP_STDS, _CLIP_STDS)
    skews: Array = (normalised * normalised * normalised).mean(axis=1)
    return skews


def _filter_bands(block: Array) -> tuple[Array, Array]:
    """Return the fine band (σ of 1.5 to 5 voxels, for membranes) and the coarse band (3 to 12, for ribosomes)."""
    half_size = blur_array(remove_linear_trend(_halve_resolution(block)), 0.6)
    quarter_size = _halve_resolution(blur_array(half_size, 1.0))
    return half_size - blur_array(half_size, 2.5), quarter_size - blur_array(quarter_size, 3.0)


def _split_octants(values: Array, counts: list[int]) -> Array:
    """Split each axis into `counts[axis]` parts, and return one flattened part per row."""
    z, y, x = (length // count for length, count in zip(values.shape, counts))
    parts = values[: counts[0] * z, : counts[1] * y, : counts[2] * x].reshape(counts[0], z, counts[1], y, counts[2], x)
    return parts.transpose(0, 2, 4, 1, 3, 5).reshape(math.prod(counts), -1)


def _centre_rows(rows: Array) -> Array:
    rows -= rows.mean(axis=1, keepdims=True)
    return rows


def _halve_resolution(values: Array) -> Array:
    """Decimate each axis of length 4 or more. The kernel (1, 3, 3, 1) keeps noise near Nyquist from aliasing."""
    for axis in range(3):
        planes = np.moveaxis(values, axis, 0)
        if len(planes) >= 4:
            even, odd = planes[:-1:2], planes[1::2]
            decimated = even + odd
            decimated *= 3
            decimated[1:] += odd[:-1]
            decimated[:-1] += even[1:]
            decimated[0] += even[0]
            decimated[-1] += odd[-1]
            values = np.moveaxis(decimated, 0, axis)
    return values
