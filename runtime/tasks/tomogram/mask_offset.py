"""Estimates the step in the mean at a mask's edge, which would degrade the network's output far from the edge."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.masks import MASK_CONTEXT_RADIUS, MaskDetector

_BLUR_PASS_COUNT = 4  # passes of the kernel (1, 2, 1), which give a σ of 1.4 voxels
# These thresholds are in standard deviations of the data.
_GARROTE_THRESHOLD = 0.5  # exceeds the blurred noise and most of the blurred signal
_MIN_MEAN_OFFSET = 0.2  # for the voxels in and adjacent to the mask that do not have the fill value
_MIN_FILL_DISTANCE = 2.0  # closer to the mean, many valid voxels are within the tolerance of the fill value


@dataclass(frozen=True)
class MaskOffsetEstimator:
    """All fields are in the units of the volume that it was fitted to."""

    detector: MaskDetector
    mean: float
    std: float
    fill_value: float  # approximate
    is_hard_edge: bool = False

    context_radius: ClassVar[int] = MASK_CONTEXT_RADIUS + _BLUR_PASS_COUNT

    @classmethod
    def fit_blocks(
        cls, blocks: Array, detector: MaskDetector, mean: float, std: float, exact_fill_value: float | None
    ) -> Self | None:
        """Return None if (N, Z, Y, X) blocks have no step once `exact_fill_value` is replaced by `mean`."""
        is_masked = ~detector.find_unmasked_voxels(blocks)

        def has_step(is_fill: Array) -> bool:
            values = blocks[is_masked & ~is_fill]
            return values.size > 0 and bool(abs(values.mean() - mean) > _MIN_MEAN_OFFSET * std)

        if not has_step(blocks == exact_fill_value):
            return None
        fill_value = float(np.median(blocks[~MaskDetector(detector.max_level, 0).find_unmasked_voxels(blocks)]))
        estimator = cls(detector, mean, std, fill_value)
        is_fill_distant = abs(fill_value - mean) > _MIN_FILL_DISTANCE * std
        return replace(estimator, is_hard_edge=is_fill_distant and not has_step(estimator._find_fill_voxels(blocks)))

    def estimate_offset(self, values: Array) -> Array:
        """Return the offset from `mean` of a (Z, Y, X) array in and adjacent to its mask, and 0 elsewhere."""
        is_masked = ~self.detector.find_unmasked_voxels(values[None])[0]
        if self.is_hard_edge:
            return np.where(is_masked & self._find_fill_voxels(values), values - self.mean, 0)
        scale = math.copysign(self.std, self.fill_value - self.mean)
        offset = _compute_local_mean(np.where(is_masked, (values - self.mean) / scale, 0))
        offset *= scale
        return offset

    def _find_fill_voxels(self, values: Array) -> Array:
        is_fill: Array = np.abs(values - self.fill_value) <= 2 * self.detector.max_level
        return is_fill


def _compute_local_mean(values: Array) -> Array:
    """Blur z-scored (..., Z, Y, X) values in place, and apply the non-negative garrote to the positive ones."""
    for axis in (-3, -2, -1):
        planes = np.moveaxis(values, axis, 0)
        for _ in range(_BLUR_PASS_COUNT):
            flux = planes[1:] - planes[:-1]
            flux *= 0.25
            planes[:-1] += flux
            planes[1:] -= flux
    values.clip(min=0, out=values)
    values *= 1 - _GARROTE_THRESHOLD**2 / np.square(values).clip(min=_GARROTE_THRESHOLD**2)
    return values
