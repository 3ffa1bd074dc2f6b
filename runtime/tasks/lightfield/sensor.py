"""Averages a raw frame over small squares at subpixel positions. A position is the complex number y + ix, in pixels."""

from itertools import pairwise

import numpy as np

from jvs.runtime.arrays import Array


class IntegralImage:
    """The summed-area table of a (Y, X) image."""

    def __init__(self, image: Array) -> None:
        self._height, self._width = image.shape
        self._sums = np.zeros((self._height + 1, self._width + 1))
        np.cumsum(image, axis=1, dtype=float, out=self._sums[1:, 1:])
        for previous_row, row in pairwise(self._sums):  # several times faster than cumsum along axis 0
            row += previous_row

    def average_squares(self, centres: Array, edge_length: float) -> Array:
        """Return float32 means around `centres`. A partly covered pixel is weighted by its covered area."""
        offsets = (-edge_length / 2, edge_length / 2)
        top, bottom = (_split_edge(centres.real + offset, self._height) for offset in offsets)
        left, right = (_split_edge(centres.imag + offset, self._width) for offset in offsets)
        sums = self._interpolate_sum(bottom, right) - self._interpolate_sum(top, right)
        sums += self._interpolate_sum(top, left) - self._interpolate_sum(bottom, left)
        means: Array = (sums / edge_length**2).astype(np.float32)
        return means

    def _interpolate_sum(self, y_edge: tuple[Array, Array], x_edge: tuple[Array, Array]) -> Array:
        (rows, dy), (columns, dx), stride = y_edge, x_edge, self._width + 1
        index = rows * stride + columns
        upper, lower = (self._sums.take(i) * (1 - dx) + self._sums.take(i + 1) * dx for i in (index, index + stride))
        return np.asarray(upper + dy * (lower - upper))


def _split_edge(positions: Array, length: int) -> tuple[Array, Array]:
    """Return the table index before each position, and the remaining fraction. Beyond the frame it extrapolates."""
    positions = positions + 0.5  # The origin moves from the first pixel's centre to the frame's corner.
    indices = positions.astype(np.intp).clip(0, length - 1)
    return indices, positions - indices
