"""Fits a whitening kernel that removes the reconstruction filter from the input, and an inverse for the output.

Axes are (beam, tilt axis, third axis), and frequencies are in cycles per voxel.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.kernels import compute_frequency_response, fit_kernel
from jvs.runtime.tasks.tomogram.spectrum import FREQUENCIES, KX, KZ, RADIAL_FREQUENCY

_INPUT_CUTOFF = 0.12  # above it there is little signal, and the whitened amplitude falls as 1 / frequency
_OUTPUT_CUTOFF = 0.25  # the same for the network's denoised output; it sets the weight of fine detail in training
_PASSBAND_AMPLITUDE = 4.2  # gives a whitened tomogram a std near 1
_MAX_SAMPLED_SLOPE = 0.81  # kz / kx: within ±39° of the untilted view, which every tilt series covers
_RELATIVE_POWER_FLOOR = 2e-3  # of the peak power; it bounds the amplification of rounding errors
_FIT_WEIGHTS = 1 / (1 + (RADIAL_FREQUENCY / 0.08) ** 2) ** 2
"""The weight of the two kernels' round-trip error at each frequency: approximately a typical output's power."""
_FIT_ITERATION_COUNT = 3
MOLECULE_BAND = (0.04, 0.12)  # the frequencies that hold most of the contrast of molecules


def _compute_low_pass_gain(frequency: Array, cutoff: float = _INPUT_CUTOFF) -> Array:
    gain: Array = 1 / np.sqrt(1 + (frequency / cutoff) ** 2)
    return gain


def compute_output_gain(frequency: Array) -> Array:
    """Return the gain of the network's denoised output, relative to the signal in its whitened input."""
    return _compute_low_pass_gain(frequency, _OUTPUT_CUTOFF) / _compute_low_pass_gain(frequency)


@dataclass(frozen=True)
class WhiteningFilter:
    kernel: Array
    """Maps the input to a fixed spectrum, which is flat up to `_INPUT_CUTOFF`."""
    inverse_kernel: Array
    """Maps the network's denoised output back to the input's spectrum and units."""
    contrast_gain: float
    """Maps a whitened volume back to the input's contrast in `MOLECULE_BAND`."""

    @classmethod
    def from_power_spectrum(cls, power: Array, is_low_rank: bool = True) -> Self:
        """`power` is from `estimate_power_spectrum`, on blocks with std 1."""
        gain = _PASSBAND_AMPLITUDE * _compute_low_pass_gain(RADIAL_FREQUENCY) / np.sqrt(_average_about_tilt_axis(power))
        # A strong signal gives a narrow low-frequency peak, which one small kernel can flatten but another cannot
        # restore. Alternately fitting each kernel as the other's inverse leaves part of that peak in the input.
        for _ in range(_FIT_ITERATION_COUNT):
            _, inverse_gain = _fit_inverse_kernel(gain, is_low_rank)
            kernel, gain = _fit_inverse_kernel(inverse_gain, is_low_rank)
        inverse_kernel, _ = _fit_inverse_kernel(gain, is_low_rank)
        low, high = MOLECULE_BAND
        return cls(kernel, inverse_kernel, float(1 / gain[(low < RADIAL_FREQUENCY) & (high > RADIAL_FREQUENCY)].mean()))


def _average_about_tilt_axis(power: Array) -> Array:
    """Return the power as a smooth function of |k_y| and |k_xz| only, so that the missing wedge is not amplified."""
    max_index = len(FREQUENCIES) - 1
    radii = np.hypot(KZ, KX)[:, 0] / FREQUENCIES[1]
    is_sampled = (KZ <= _MAX_SAMPLED_SLOPE * KX)[:, 0]
    planes = power.transpose(0, 2, 1)
    table = np.stack([planes[is_sampled & (np.rint(radii) == index)].mean(axis=0) for index in range(max_index + 1)])
    table[0, 0] = table[:2, :2].mean()  # the blocks have no DC component
    table = np.pad(table, 1, mode="reflect")
    table = (table[:-2] + 2 * table[1:-1] + table[2:]) / 4
    table = (table[:, :-2] + 2 * table[:, 1:-1] + table[:, 2:]) / 4
    table = table + _RELATIVE_POWER_FLOOR * max(table.max(), 1)
    indices = np.minimum(radii.astype(int), max_index)
    fractions = (radii - indices).clip(0, 1)[..., None]
    interpolated: Array = table[indices] * (1 - fractions) + table[np.minimum(indices + 1, max_index)] * fractions
    return interpolated.transpose(0, 2, 1)


def _fit_inverse_kernel(gain: Array, is_low_rank: bool) -> tuple[Array, Array]:
    """Return the kernel that best inverts `gain` times the network's output gain, and its frequency response."""
    target_gain = 1 / (gain * compute_output_gain(RADIAL_FREQUENCY))
    kernel = fit_kernel(target_gain, _FIT_WEIGHTS / target_gain**2, is_low_rank)
    actual_gain = compute_frequency_response(kernel, FREQUENCIES, FREQUENCIES, FREQUENCIES)
    return kernel, np.maximum(actual_gain, target_gain / 4)  # the floor keeps the next fit from inverting a poor one
