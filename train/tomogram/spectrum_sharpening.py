"""Transfers the sharp edges of a tomogram's own spectrum to its noise estimate.

The estimate's coarse grid blurs the edge of the missing wedge. Noise drawn from it would have power where the data
have none, and a network learns to measure and subtract it there. That improves the loss and the validation score,
but degrades the image.
"""

import numpy as np
from scipy import fft, ndimage

from jvs.runtime.arrays import Array
from jvs.runtime.volumes.sampling import create_sine_window
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.noise import GRID_LENGTH, compute_amplitude, resample_spectrum
from jvs.train.tomogram.teacher import draw_valid_patches

_UPSAMPLING = (3, 1, 3)  # the wedge has no edge along the tilt axis
FINE_GRID_SHAPE = tuple(GRID_LENGTH * factor for factor in _UPSAMPLING)
_BLUR_SIGMA = 0.62
"""The blur that windowing and interpolation give the estimate, in bins of its grid."""


def compute_sharpened_amplitude(tomogram: Tomogram, power: Array, patch_count: int) -> Array:
    """Return the gain that gives white noise on FINE_GRID_SHAPE the variance and the sharpened spectrum of `power`.

    The ratio of noise power to data power then varies too slowly with frequency for a network to separate them.
    """
    data_power = np.zeros(FINE_GRID_SHAPE, np.float32)
    for patch in draw_valid_patches(tomogram, patch_count, FINE_GRID_SHAPE):
        windowed = (patch.noisy - patch.noisy.mean()) * create_sine_window(patch.noisy.shape)
        data_power += np.square(np.abs(fft.fftn(windowed, FINE_GRID_SHAPE)))
    sigmas = [_BLUR_SIGMA * factor if factor > 1 else 0 for factor in _UPSAMPLING]
    blurred = ndimage.gaussian_filter(data_power, sigmas, mode="wrap")
    detail = np.divide(data_power, blurred, out=np.ones_like(data_power), where=blurred > 0)
    sharpened = resample_spectrum(power, [fft.fftfreq(length) for length in FINE_GRID_SHAPE]) * detail
    sharpened *= power.mean() / (sharpened.mean() or 1)
    return compute_amplitude(sharpened)
