"""Estimates the camera offset and the normalisation scale of light-field views."""

import math

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.chunking import split_regions, split_slabs
from jvs.runtime.volumes.sampling import compute_finite_range

NORMALISED_MEAN, MAX_NORMALISED_VALUE = 0.2, 40.0
"""Each frame is scaled to this mean, as in V2V3D, or to a lower one if a pixel would exceed the maximum."""
_BIN_SIZE = 8
"""In pixels. Binning divides the noise std by this."""
_BIN_ROWS_PER_READ = 32
"""Bounds the memory for a large view."""
_SAMPLED_FRAME_COUNT = 4
"""A series has one offset for all frames."""
_DARK_QUANTILE, _MAX_MEAN_SHIFT = 0.01, 2.4
"""Bins below this quantile are assumed dark. If all bins are dark, it is this many standard errors below the mean."""
_MEAN_SHIFT_RADIUS, _MEAN_SHIFT_ITERATIONS = 1.5, 8
"""The radius is in standard errors. A few iterations converge."""


def estimate_offset(stack: Volume) -> float:
    """Return the level of the darkest regions of a few frames: the camera offset plus any uniform background."""
    return measure_darkest_level(stack)[0]


def measure_darkest_level(stack: Volume) -> tuple[float, float]:
    """Return the level of the darkest regions, and the fraction of the area that is within noise of it or below."""
    indices = np.unique(np.linspace(0, stack.frame_count - 1, _SAMPLED_FRAME_COUNT).astype(int))
    means, standard_errors = np.concatenate([_compute_bin_statistics(stack.get_frame(int(i))) for i in indices], axis=1)
    has_noise = standard_errors > 0
    if has_noise.mean() > 0.5:  # Constant bins among noisy ones are padding.
        means, standard_errors = means[has_noise], standard_errors[has_noise]
    level = quantile = float(np.quantile(means, _DARK_QUANTILE))
    standard_error = float(np.median(standard_errors[means <= quantile]))
    for _ in range(_MEAN_SHIFT_ITERATIONS):  # Noise biases the quantile low, so shift it to the mode of the dark bins.
        window = means[np.abs(means - level) <= _MEAN_SHIFT_RADIUS * standard_error]
        if window.size:
            level = min(float(window.mean()), quantile + _MAX_MEAN_SHIFT * standard_error)
    return level, float(np.mean(means <= level + _MEAN_SHIFT_RADIUS * standard_error))


def _compute_bin_statistics(frame: Volume) -> Array:
    """Return (2, bins): the mean and the standard error of each bin of each view."""
    view_count, height, width = frame.shape
    bin_size = min(_BIN_SIZE, height, width)
    height, width = height - height % bin_size, width - width % bin_size
    statistics = []
    for region in split_regions((view_count, height, width), (1, _BIN_ROWS_PER_READ * bin_size, width)):
        values = frame.read(region)
        compute_finite_range(values)  # raises for NaN or infinity
        bins = values.reshape(-1, bin_size, width // bin_size, bin_size).astype(np.float64)
        statistics.append([bins.mean(axis=(1, 3)).ravel(), bins.std(axis=(1, 3)).ravel() / bin_size])
    return np.concatenate(statistics, axis=1)


def estimate_view_params(frame: Volume, offset: float) -> PreprocessingParams:
    """Return the parameters that subtract `offset` from `frame` (views, Y, X) and scale it to `NORMALISED_MEAN`."""
    total = peak = 0.0
    for region in split_slabs(frame.shape):
        values = frame.read(region)
        minimum, maximum = compute_finite_range(values)
        total += float(values.sum(dtype=np.float64))
        peak = max(peak, maximum - offset, offset - minimum)
    mean_signal = total / math.prod(frame.shape) - offset
    return PreprocessingParams(offset, max(mean_signal / NORMALISED_MEAN, peak / MAX_NORMALISED_VALUE))
