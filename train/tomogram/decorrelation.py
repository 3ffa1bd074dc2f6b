"""Whitens a tomogram's noise, which a blind-spot network requires. Spectra are on the grid of GRID_SHAPE.

No filter can restore the missing wedge, and a small kernel cannot flatten every slope. Synthetic noise with the
complementary spectrum supplies the remaining power.
"""

import numpy as np
from scipy import fft

from jvs.runtime.arrays import Array
from jvs.train.tomogram.noise import GRID_LENGTH, GRID_SHAPE, RADIAL_FREQUENCY

_SIGNAL_POWER = 1 / (1 + (RADIAL_FREQUENCY / 0.1) ** 2) ** 2
"""Approximates a typical specimen's spectrum, and weights each frequency in the fit."""
_ITERATION_COUNT, _MAX_WHITENED_POWER, _OVERSHOOT_PENALTY = 12, 1.1, 2
"""The target power is 1. Each iteration multiplies the weight of a frequency above the maximum by the penalty."""
_WHITE_LEVEL_QUANTILE = 0.99
"""Noise is added up to this quantile of the whitened power. Higher values are mostly estimation error."""
_OUTPUT_ERROR_POWER = 3e-3
"""On the scale of `_SIGNAL_POWER`. The inverse filter rolls off where the signal is weaker than this."""
_RIDGE = 1e-6


def fit_whitening_kernels(power: Array, radius: int) -> tuple[Array, Array]:
    """Return the kernel that whitens noise with the spectrum `power`, and its approximate inverse."""
    target_gain = 1 / np.sqrt(power + _RIDGE * power.mean())
    weight = _SIGNAL_POWER / target_gain**2
    for _ in range(_ITERATION_COUNT):
        kernel = _fit_kernel(target_gain, weight, radius)
        gain = _compute_gain(kernel)
        weight = np.where(gain**2 * power > _MAX_WHITENED_POWER, _OVERSHOOT_PENALTY * weight, weight)
    # A Wiener filter, for a signal that the reconstruction filtered in the same way as the noise.
    output_power = _SIGNAL_POWER * gain**2 * power + _OUTPUT_ERROR_POWER
    return kernel, _fit_kernel(_SIGNAL_POWER * gain * power / output_power, output_power, radius)


def compute_complementary_power(power: Array, whitening_kernel: Array) -> Array:
    """Return the spectrum of the noise to add after `whitening_kernel`, so that the total noise is white."""
    whitened = _compute_gain(whitening_kernel) ** 2 * power
    return np.asarray((np.quantile(whitened, _WHITE_LEVEL_QUANTILE) - whitened).clip(0))


def _compute_gain(kernel: Array) -> Array:
    padded, offsets = np.zeros(GRID_SHAPE), np.arange(len(kernel)) - len(kernel) // 2
    padded[np.ix_(offsets, offsets, offsets)] = kernel
    return np.asarray(fft.fftn(padded).real)


def _fit_kernel(gain: Array, weight: Array, radius: int) -> Array:
    """Return the cubic kernel whose frequency response is nearest to `gain` in weighted least squares."""
    length = 2 * radius + 1
    offsets = np.indices((length,) * 3).reshape(3, -1) - radius
    normal_matrix = fft.ifftn(weight).real[*((offsets[:, :, None] - offsets[:, None]) % GRID_LENGTH)]
    normal_matrix += _RIDGE * normal_matrix[0, 0] * np.eye(length**3)
    return np.linalg.solve(normal_matrix, fft.ifftn(weight * gain).real[*offsets]).reshape((length,) * 3)
