"""Locates crowded specimen by the skewness of the input's contrast, and bounds its fraction of the variance.

Cytoplasm and Gaussian noise can have the same power spectrum, but only density is skewed towards one sign.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.blur import blur_array, build_gaussian_matrix

WINDOW_SIGMA = 16
"""In bins of the contrast. The window must contain many ribosomes, so that no single feature determines the score."""
_CELL_LENGTH = 8  # in bins; cells of this size are nearly independent
_MIN_Z_SCORE = 3.5
_CLIP_STDS = 2.5
_LINEAR_COEFFICIENT = 2.73
"""Subtracting this multiple of the clipped value from its cube cancels the response to a shift of the mean."""
_KURTOSIS_MARGIN = 0.1  # approximately the standard error in one block
_MAX_SPECIMEN_FRACTION = 0.5
_FACE_BINS = 4  # the variance is higher within this distance of a face, which would add to the kurtosis


@dataclass(frozen=True)
class SpecimenDetector:
    """All contrast arrays are those of an input, with density positive."""

    cell_std: float
    """The standard deviation of a cell's skewness sum in pure noise."""

    @classmethod
    def from_null_contrasts(cls, contrasts: list[Array]) -> Self:
        sums = [_sum_cell_skewness(contrast) for contrast in contrasts]
        variance = sum(np.square(blur_array(each, 1.0) / _compute_window_norm(each, 1.0)).mean() for each in sums)
        return cls(max(math.sqrt(variance / len(sums)), 1.0))

    def create_mask(self, contrast: Array) -> Array:
        """Return whether the window around each bin is significantly skewed."""
        sums, sigma = _sum_cell_skewness(contrast), WINDOW_SIGMA / _CELL_LENGTH
        mask: Array = blur_array(sums, sigma) > _MIN_Z_SCORE * self.cell_std * _compute_window_norm(sums, sigma)
        return _expand_cells(mask, contrast.shape)

    def is_specimen_block(self, contrast: Array) -> bool:
        sums = _sum_cell_skewness(contrast)
        return bool(sums.sum() > _MIN_Z_SCORE * self.cell_std * math.sqrt(sums.size))


def compute_max_noise_fraction(contrast: Array) -> float:
    """Return an upper bound on the fraction of the variance of `contrast` that is Gaussian.

    The cumulants of randomly placed objects satisfy κ₂ ≥ κ₃² / κ₄, and Gaussian noise adds only to κ₂.
    """
    margins = [min(_FACE_BINS, length // 4) for length in contrast.shape]
    interior = contrast[tuple(slice(margin, length - margin) for margin, length in zip(margins, contrast.shape))]
    values = (interior - interior.mean()) / interior.std()
    squares = np.square(values)
    skewness, kurtosis = float(np.mean(squares * values)), float(np.mean(squares * squares)) - 3
    return 1 - min(_MAX_SPECIMEN_FRACTION, skewness**2 / (max(kurtosis, 0) + _KURTOSIS_MARGIN))


def _sum_cells(values: Array) -> Array:
    for axis, length in enumerate(values.shape):
        values = np.add.reduceat(values, np.arange(0, length, _CELL_LENGTH), axis)
    return values


def _expand_cells(cells: Array, shape: Shape) -> Array:
    for axis in (2, 1, 0):
        cells = cells.take(np.arange(shape[axis]) // _CELL_LENGTH, axis)
    return cells


def _sum_cell_skewness(contrast: Array) -> Array:
    """Sum a clipped third Hermite polynomial of the locally normalised `contrast` over each cell."""
    sigma = WINDOW_SIGMA / _CELL_LENGTH
    powers, counts = (blur_array(_sum_cells(each), sigma) for each in (np.square(contrast), np.ones_like(contrast)))
    stds = np.sqrt(np.maximum(powers / counts, np.finfo(np.float32).tiny))
    values = contrast / _expand_cells(stds, contrast.shape)
    values.clip(-_CLIP_STDS, _CLIP_STDS, out=values)
    return _sum_cells(values * (np.square(values) - np.float32(_LINEAR_COEFFICIENT)))


def _compute_window_norm(cells: Array, sigma: float) -> Array:
    """Return the std that `blur_array` leaves of independent values of std 1. It is higher near the faces."""
    z, y, x = (np.sqrt(np.square(build_gaussian_matrix(length, sigma)).sum(axis=1)) for length in cells.shape)
    norm: Array = z[:, None, None] * y[:, None] * x
    return norm
