"""Generates structure-free surrogate data: Gaussian noise with the power spectrum of a tomogram."""

import numpy as np
from numpy.random import Generator

from jvs.runtime.arrays import Array


def randomise_phases(volume: Array, rng: Generator) -> Array:
    """Return a float32 (Z, Y, X) volume with the mean and the Fourier amplitudes of `volume`, and random phases."""
    mean = volume.mean()
    spectrum = np.fft.rfftn(rng.standard_normal(volume.shape, np.float32))
    spectrum *= np.abs(np.fft.rfftn(volume - mean)) / np.maximum(np.abs(spectrum), np.finfo(np.float32).tiny)
    return (np.fft.irfftn(spectrum, volume.shape, (0, 1, 2)) + mean).astype(np.float32)
