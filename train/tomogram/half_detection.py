"""Distinguishes halves reconstructed from alternate tilts from those made from alternate frames of every tilt.

Each tilt fills one plane of Fourier space. Frame halves have the same planes, so their difference is pure noise.
Halves of alternate tilts have interleaved planes, so their difference also contains the specimen's streaks.
"""

import numpy as np
from scipy import fft

from jvs.runtime.arrays import Array
from jvs.runtime.volumes.sampling import create_sine_window
from jvs.train.tomogram.data import Tomogram

_PATCH_SHAPE = (128, 64, 128)  # across the tilt axis, this resolves planes that are 1° apart
_MIN_FREQUENCY = 0.15  # in cycles per voxel; below it, neighbouring planes overlap
_MIN_CORRELATION = 0.3  # uncorrelated parts give under 0.15 in a 40³ volume, and less in a larger one


def has_alternate_tilt_halves(tomogram: Tomogram) -> bool:
    """Split a patch in two along the tilt axis, which is axis 1, and correlate the parts' even/odd power imbalance."""
    patch = tomogram.draw_patch(_PATCH_SHAPE, np.random.default_rng(0))[1]
    assert patch.difference is not None
    parts = zip(np.array_split(patch.noisy, 2, axis=1), np.array_split(patch.difference, 2, axis=1))
    first, second = (_measure_power_imbalance(mean, difference) for mean, difference in parts)
    return bool(np.sum(first * second) > _MIN_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


def _measure_power_imbalance(mean: Array, difference: Array) -> Array:
    """Return the even half's relative excess power at each high frequency across the tilt axis, with zero mean."""
    depth, _, width = mean.shape
    window = create_sine_window((depth, 1, width))
    even, odd = (
        np.square(np.abs(fft.rfft2((half - half.mean()) * window, axes=(0, 2)))).sum(axis=1)
        for half in (mean + difference, mean - difference)
    )
    total = even + odd
    is_resolved = np.hypot(fft.fftfreq(depth)[:, None], fft.rfftfreq(width)) > _MIN_FREQUENCY
    imbalance = ((even - odd) / (total + np.median(total) + np.finfo(np.float32).tiny))[is_resolved]
    return np.asarray(imbalance - imbalance.mean())
