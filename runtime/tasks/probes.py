"""Synthetic test inputs for checking exports and engines, generated with NumPy only."""

import numpy as np

from jvs.runtime.arrays import Array, Shape


def generate_blobs(shape: Shape, sigmas: tuple[float, ...], rng: np.random.Generator) -> Array:
    """Return sparse positive blobs of height about 1 on a zero background. `sigmas` are per axis, in voxels."""
    spectrum = np.fft.fftn(rng.standard_normal(shape))
    for frequencies, sigma in zip(np.ix_(*map(np.fft.fftfreq, shape)), sigmas):
        spectrum *= np.exp(-2 * (np.pi * sigma * frequencies) ** 2)
    field = np.fft.ifftn(spectrum).real
    field -= field.mean()
    peaks: Array = (field / (field.std() or 1)).clip(0) ** 2
    return peaks
