"""Detects a network that amplifies a volume instead of denoising it."""

import math
import threading

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.errors import OutputVarianceError

MAX_STD_RATIO = 1.5
"""Output std over input std. An ideal denoiser stays under 1, and correct results on noise-free maps reach 1.1.
Filling a missing wedge of 60° adds 50% to the variance, which gives 1.35."""
_MIN_INPUT_STD = 0.25
"""The floor of the ratio's denominator, in normalised units. It applies to a mask or a nearly constant volume, where
the sample may miss the few input voxels that the network has blurred."""
_MIN_VOXEL_COUNT = 1000
"""With fewer voxels the standard deviation is too uncertain to reject a result."""
MAX_SAMPLE_COUNT = 20_000
"""Voxels sampled from each tile."""
_LATTICE = np.sort(np.arange(MAX_SAMPLE_COUNT) * (math.sqrt(5) - 1) / 2 % 1)
"""Multiples of the golden ratio, which do not alias with a row length or with a shuffle's period."""


def get_sample_indices(voxel_count: int) -> Array:
    """Return at most `MAX_SAMPLE_COUNT` flat int32 indices, distributed evenly over `voxel_count` elements."""
    if voxel_count <= MAX_SAMPLE_COUNT:
        return np.arange(voxel_count, dtype=np.int32)
    return (_LATTICE * voxel_count).astype(np.int32)


class OutputVarianceCheck:
    """Compares the network's input with its output, so outliers, fill values and `--strength` have no effect."""

    def __init__(self) -> None:
        self._voxel_count = 0
        self._sums, self._square_sums = np.zeros(2), np.zeros(2)
        self._lock = threading.Lock()

    def accumulate_tile(self, input_sample: Array, output_sample: Array, voxel_count: int) -> None:
        """Add the mean and mean square of both normalised samples to the running sums, weighted by `voxel_count`."""
        samples = np.stack([input_sample, output_sample], dtype=np.float64)
        with self._lock:
            self._voxel_count += voxel_count
            self._sums += voxel_count * samples.mean(axis=1)
            self._square_sums += voxel_count * np.square(samples).mean(axis=1)

    def check_ratio(self) -> None:
        """After the frame's last tile, raise if the ratio of standard deviations exceeds `MAX_STD_RATIO`."""
        if self._voxel_count < _MIN_VOXEL_COUNT:
            return
        variances = self._square_sums / self._voxel_count - (self._sums / self._voxel_count) ** 2
        input_std, output_std = np.sqrt(variances.clip(0))
        ratio = output_std / max(input_std, _MIN_INPUT_STD)
        if ratio > MAX_STD_RATIO:
            raise OutputVarianceError(
                f"the result has {ratio:.1f} times the standard deviation of the input (limit {MAX_STD_RATIO}), so the "
                "model does not suit this volume; if it was smoothed or denoised before, pass the unfiltered one"
            )
