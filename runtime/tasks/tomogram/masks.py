"""Detects masks and padding by the absence of noise, independently of their value and edge width."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.noise_level import FILTER_LENGTH, measure_cell_levels
from jvs.runtime.volumes.sampling import find_constant_voxels

_REFERENCE_QUANTILE, _MASKED_LEVEL_RATIO = 0.95, 0.02
"""A masked cell's noise level is under `_MASKED_LEVEL_RATIO` times this quantile of all levels."""
_DILATION_RADII = (4, 2, 1)
"""In cells. The first radius that leaves `_MIN_UNMASKED_FRACTION` of the noisy cells unmasked is used."""
_MIN_UNMASKED_FRACTION = 0.3
MASK_CONTEXT_RADIUS = FILTER_LENGTH * (max(_DILATION_RADII) + 2)
"""The distance in voxels over which a detector's result depends on its input."""


@dataclass(frozen=True)
class MaskDetector:
    """Masks the cells whose noise level is at most `max_level`, and those within `radius` cells of them."""

    max_level: float
    radius: int

    @classmethod
    def fit_blocks(cls, blocks: Array) -> Self | None:
        """Return None if (N, Z, Y, X) blocks have no mask, or too few noisy cells outside the dilated mask."""
        levels = measure_cell_levels(blocks)
        if not levels.any():
            return None
        max_level = _MASKED_LEVEL_RATIO * float(np.quantile(levels[levels > 0], _REFERENCE_QUANTILE))
        masked = _find_masked_cells(levels, max_level)
        if masked.any():
            for radius in _DILATION_RADII:
                if np.mean(~_dilate_cells(masked, radius)) > _MIN_UNMASKED_FRACTION * np.mean(~masked):
                    return cls(max_level, radius)
        return None

    def find_unmasked_voxels(self, blocks: Array) -> Array:
        """Return a boolean array with the shape of (N, Z, Y, X) `blocks`."""
        levels = measure_cell_levels(blocks)
        unmasked = ~_dilate_cells(_find_masked_cells(levels, self.max_level), self.radius)
        for axis in (1, 2, 3):
            unmasked = unmasked.take(np.arange(blocks.shape[axis]) // FILTER_LENGTH, axis)
        return unmasked


def _find_masked_cells(levels: Array, max_level: float) -> Array:
    """Exclude isolated cells, which in low-count data are empty by chance."""
    is_low = levels <= max_level
    masked: Array = is_low & find_constant_voxels(is_low)
    return masked


def _dilate_cells(masked: Array, radius: int) -> Array:
    dilated = masked.copy()
    for axis in (1, 2, 3):
        planes = np.moveaxis(dilated, axis, 0)
        for _ in range(radius):
            planes[1:] |= planes[:-1]
            planes[:-1] |= planes[1:]
    return dilated
