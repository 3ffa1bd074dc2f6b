"""Detects low-noise volumes by their heterogeneous local variance. Blocks are (N, Z, Y, X), each with zero mean."""

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.noise_level import split_cells
from jvs.runtime.tasks.tomogram.spectrum import estimate_robust_std

_CELL_LENGTH = 8
_NOISE_QUANTILE = 0.1  # cells at this quantile are assumed to contain only noise
_VARIANCE_RATIO_RANGE = (0.25, 0.42)
"""Those cells' variance over the blocks', at a heterogeneity of 1 and 0. A noisy tomogram has 0.6 or more."""
_NOISE_CURVATURE_GAIN = 3.0  # the mean square second difference of typical noise, divided by its variance
_SIGNAL_DETAIL_VARIANCE = 0.02  # the part of the measured noise variance that may be fine signal detail
_NETWORK_ERROR_VARIANCE = 0.14  # on noise-free data with variance 1


def measure_variance_heterogeneity(blocks: Array) -> float:
    """Return a score from 0, for the stationary noise of an ordinary tomogram, to 1."""
    std = estimate_robust_std(blocks)
    if min(blocks.shape[1:]) < _CELL_LENGTH or not std:
        return 0.0
    variance_ratio = np.quantile(_extract_full_cells(blocks).var(axis=(1, 2, 3)), _NOISE_QUANTILE) / std**2
    return float(np.interp(variance_ratio, _VARIANCE_RATIO_RANGE, (1, 0)))


def estimate_passthrough_weight(blocks: Array, specimen_confidence: float) -> float:
    """Return the input's weight in the output, above 0 if the network's error would exceed the noise.

    For stored models and runs that have no local gain; others use `estimate_input_weight`. `blocks` have std 1.
    """
    if not (heterogeneity := measure_variance_heterogeneity(blocks)):
        return 0.0
    cells = _extract_full_cells(blocks)
    curvatures = np.mean([np.square(np.diff(cells, 2, axis)).mean(axis=(1, 2, 3)) for axis in (1, 2, 3)], axis=0)
    noise_variance = max(0, np.quantile(curvatures, _NOISE_QUANTILE) / _NOISE_CURVATURE_GAIN - _SIGNAL_DETAIL_VARIANCE)
    # A low confidence increases the weight of the input instead of that of the blur.
    network_weight = specimen_confidence * noise_variance / (noise_variance + _NETWORK_ERROR_VARIANCE)
    return float(heterogeneity * (1 - network_weight))


def _extract_full_cells(blocks: Array) -> Array:
    region = (slice(length - length % _CELL_LENGTH) for length in blocks.shape[1:])
    return split_cells(blocks[:, *region], _CELL_LENGTH).reshape(-1, _CELL_LENGTH, _CELL_LENGTH, _CELL_LENGTH)
