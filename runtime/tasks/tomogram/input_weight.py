"""Estimates the weight of the input in a denoised output, which is above 0 if the network's error exceeds the noise.

Noise is stationary over a few dozen voxels, and structure is not. The low-variance cells of each block therefore bound
the noise from above, for any noise spectrum and any variation of its amplitude between blocks.
"""

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.noise_level import FILTER_LENGTH, measure_cell_levels, split_cells

_CELL_LENGTH = 8
_NOISE_QUANTILE = 0.1
_LEVEL_RATIO_RANGE = (0.19, 0.245)
"""The squared noise level at that quantile over its mean, at weights of 1 and 0. Pure noise has about 0.75."""
_VARIANCE_RATIO_RANGE = (0.03, 0.09)
"""The same for the variance. The network's error on noise-free data is 0.02 to 0.06 of their variance."""
_BLUR_ERROR_FACTOR = 3.0  # the error of the blur that is used at low specimen confidence, relative to the network's
_MAX_VARIANCE_FACTOR = 4.0  # caps a block's variance relative to the median, so that a grid bar does not dominate


def estimate_input_weight(blocks: Array, valid_mask: Array, network_weight: float) -> float:
    """Return 0 to 1, from zero-mean (N, Z, Y, X) blocks and the network's weight against the blur."""
    cell_masks = split_cells(valid_mask, _CELL_LENGTH).all(axis=-1)
    if not cell_masks.any():
        return 0.0
    levels = split_cells(measure_cell_levels(blocks), _CELL_LENGTH // FILTER_LENGTH).mean(axis=-1)
    cells = split_cells(blocks, _CELL_LENGTH)
    mean_squares = np.square(cells).mean(axis=-1)
    statistics = np.stack([levels**2, mean_squares - cells.mean(axis=-1) ** 2, mean_squares], axis=-1)
    per_block = [values[mask] for values, mask in zip(statistics, cell_masks) if mask.any()]
    noise_level, noise_variance, _ = np.sum([np.quantile(values, _NOISE_QUANTILE, axis=0) for values in per_block], 0)
    mean_levels, _, variances = np.transpose([values.mean(axis=0) for values in per_block])
    total_variance = np.minimum(variances, _MAX_VARIANCE_FACTOR * np.median(variances)).sum()
    if not mean_levels.any() or not total_variance:
        return 1.0
    error_factor = network_weight + _BLUR_ERROR_FACTOR * (1 - network_weight)
    level_weight = np.interp(noise_level / mean_levels.sum(), _LEVEL_RATIO_RANGE, (1, 0))
    variance_weight = np.interp(noise_variance / total_variance / error_factor, _VARIANCE_RATIO_RANGE, (1, 0))
    return float(max(level_weight, variance_weight))
