"""Robust estimates of a tomogram's power spectrum, on a grid of (|kz|, |ky|, |kx|), and of its within-block std."""

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.volumes.sampling import SAMPLE_BLOCK_LENGTH, create_sine_window

FREQUENCIES = np.fft.rfftfreq(SAMPLE_BLOCK_LENGTH)  # along each axis of the grid, in cycles per voxel
KZ, KY, KX = np.meshgrid(FREQUENCIES, FREQUENCIES, FREQUENCIES, indexing="ij", sparse=True)
RADIAL_FREQUENCY = np.sqrt(KZ**2 + KY**2 + KX**2)
_MAX_POWER_RATIO = 4.0  # caps a block's power relative to the median, so that gold and grid bars do not dominate


def remove_linear_trend(block: Array) -> Array:
    """Return a (Z, Y, X) block minus its mean and its least-squares linear gradient."""
    residual: Array = block - block.mean()
    grids: tuple[Array, ...] = np.indices(block.shape, np.float32, sparse=True)
    for axis, positions in enumerate(grids):
        if positions.size > 1:
            ramp = positions - positions.mean()
            profile = np.einsum(residual, [0, 1, 2], [axis]).reshape(ramp.shape) * (ramp.size / block.size)
            residual -= ramp * (np.sum(profile * ramp) / np.sum(ramp * ramp))
    return residual


def estimate_robust_std(blocks: Array) -> float:
    """Return the std within zero-mean (N, Z, Y, X) blocks."""
    variances = np.square(blocks).mean(axis=(1, 2, 3))
    return float(np.sqrt(np.minimum(variances, _MAX_POWER_RATIO * np.median(variances)).mean()))


def estimate_power_spectrum(blocks: Array) -> Array:
    """Return the power of zero-mean (N, Z, Y, X) blocks of up to 32³. That of white noise equals its variance."""
    window = create_sine_window(blocks.shape[1:])
    powers = np.stack([_compute_folded_power(block, window) for block in blocks])
    power: Array = np.minimum(powers, _MAX_POWER_RATIO * np.median(powers, axis=0)).mean(axis=0)
    return power


def _compute_folded_power(block: Array, window: Array) -> Array:
    """Return the periodogram, averaged over the signs of kz and ky."""
    spectrum = np.fft.rfftn(block * window, (SAMPLE_BLOCK_LENGTH,) * 3, (0, 1, 2))
    power: Array = spectrum.real**2 + spectrum.imag**2
    indices = np.arange(len(FREQUENCIES))
    power = power[indices] + power[-indices]
    folded: Array = (power[:, indices] + power[:, -indices]) / 4
    return folded
