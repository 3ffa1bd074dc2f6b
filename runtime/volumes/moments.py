"""Streaming statistics of an output."""

import math
import threading

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.volumes.casts import cast_into

_CHUNK_VOXELS = 2**16
"""As float64, a chunk fits in a core's cache."""
_ONES = np.ones(2**12)
"""Sets the dot product length. BLAS is fastest, but from 10,000 elements its threads compete with the backend's."""
_MIN_ONE_PASS_VARIANCE_RATIO = 1e-6
"""Below this ratio of variance to mean square, the one-pass formula suffers catastrophic cancellation."""


class Moments:
    """The thread-safe running range, mean and standard deviation of all added values."""

    def __init__(self) -> None:
        self.minimum, self.maximum = math.inf, -math.inf
        self.count, self.mean, self._squared_deviations = 0, 0.0, 0.0
        self._lock = threading.Lock()

    @property
    def std(self) -> float:
        return math.sqrt(self._squared_deviations / self.count)

    def add_values(self, values: Array) -> None:
        """Accumulate finite `values` of any shape."""
        flat = values.reshape(-1)
        for start in range(0, flat.size, _CHUNK_VOXELS):
            self._add_chunk(flat[start : start + _CHUNK_VOXELS])

    def _add_chunk(self, chunk: Array) -> None:
        if chunk.dtype == np.float16:
            float16_chunk, chunk = chunk, np.empty(chunk.size, np.float32)
            cast_into(float16_chunk, chunk)
        self.merge_range(float(chunk.min()), float(chunk.max()))
        total, sum_of_squares = _compute_sums(chunk)
        mean = total / chunk.size
        squared_deviations = sum_of_squares - chunk.size * mean**2
        if squared_deviations < _MIN_ONE_PASS_VARIANCE_RATIO * sum_of_squares:
            _, squared_deviations = _compute_sums(chunk - np.float64(mean))
        self.merge_group(chunk.size, mean, squared_deviations)

    def merge_range(self, minimum: float, maximum: float) -> None:
        with self._lock:
            self.minimum, self.maximum = min(self.minimum, minimum), max(self.maximum, maximum)

    def merge_group(self, size: int, mean: float, squared_deviations: float) -> None:
        """Accumulate `size` values, given their `mean` and their sum of `squared_deviations` from it."""
        with self._lock:
            count, mean_difference = self.count + size, mean - self.mean
            self._squared_deviations += squared_deviations + mean_difference**2 * size * self.count / count
            self.mean += mean_difference * size / count
            self.count = count


def _compute_sums(chunk: Array) -> tuple[float, float]:
    """Return the sum and the sum of squares. float64 makes the header's statistics independent of the tiling."""
    rows = np.empty((math.ceil(chunk.size / _ONES.size), _ONES.size))
    flat = rows.reshape(-1)
    flat[: chunk.size] = chunk
    flat[chunk.size :] = 0
    return float(np.vecdot(rows, _ONES).sum()), float(np.vecdot(rows, rows).sum())
