"""Detects hot pixels: single pixels that exceed their neighbours by more than the optics allow."""

from dataclasses import dataclass

import numpy as np

from jvs.runtime.arrays import Array

_MIN_CONTRAST, _MIN_EXCESS_STEPS = 4, 15
"""A hot pixel's signal exceeds this multiple of its brightest 4-neighbour's, plus this many median pixel steps."""
_SAMPLED_ROW_COUNT = 32
_MAX_HOT_COUNT, _MAX_HOT_FRACTION = 3, 1e-3
"""Defects are rare. Candidates that exceed both limits in one image are single photons, and none is replaced."""


@dataclass(frozen=True)
class HotPixels:
    rows: Array
    columns: Array
    replacements: Array
    """The mean of each pixel's four neighbours."""
    noise_std: float
    """The median difference of adjacent pixels, by which they were detected."""

    def replace_in_place(self, crop: Array, top: int = 0, left: int = 0) -> None:
        """Replace the hot pixels within a (Y, X) `crop` of the image, whose origin is at (`top`, `left`)."""
        rows, columns = self.rows - top, self.columns - left
        in_crop = (rows >= 0) & (rows < crop.shape[0]) & (columns >= 0) & (columns < crop.shape[1])
        crop[rows[in_crop], columns[in_crop]] = self.replacements[in_crop]


def find_hot_pixels(image: Array, offset: float) -> HotPixels:
    """`image` is (Y, X), and includes the camera `offset`."""
    padded = np.pad(image, 1, "reflect")
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    threshold = np.maximum(neighbours[0], offset)
    for neighbour in neighbours[1:]:
        np.maximum(threshold, neighbour, out=threshold)
    threshold *= _MIN_CONTRAST
    noise_std = _estimate_median_step(image)
    threshold += _MIN_EXCESS_STEPS * noise_std - (_MIN_CONTRAST - 1) * offset
    indices = np.flatnonzero(image > threshold)
    if len(indices) > max(_MAX_HOT_COUNT, _MAX_HOT_FRACTION * image.size):
        indices = indices[:0]
    rows, columns = np.unravel_index(indices, image.shape)
    replacements = np.mean([neighbour[rows, columns] for neighbour in neighbours], axis=0)
    return HotPixels(rows, columns, replacements, noise_std)


def _estimate_median_step(image: Array) -> float:
    """Return the median non-zero difference of adjacent pixels: about the noise std, or one photon."""
    steps = np.abs(np.diff(image[:: max(1, len(image) // _SAMPLED_ROW_COUNT)]))
    steps = steps[steps > 0]
    return float(np.median(steps)) if steps.size else 0.0
