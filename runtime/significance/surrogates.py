"""Surrogates of a tomogram's blocks: noise with a block's power spectrum and its local noise amplitude."""

import numpy as np
from numpy.random import Generator

from jvs.runtime.arrays import Array
from jvs.runtime.blur import blur_array
from jvs.runtime.significance.contrast import compute_contrast, resize_nearest
from jvs.runtime.tasks.tomogram.noise_level import measure_cell_levels
from jvs.runtime.tasks.tomogram.phase_randomisation import randomise_phases
from jvs.runtime.volumes.base import ArrayVolume

_ENVELOPE_SIGMA_CELLS = 2.0
_MIN_RELATIVE_LEVEL = 0.02  # of the highest smoothed noise level; a cell below it is masked
_BACKGROUND_SIGMA = 16.0
_OUTLIER_SIGMAS = (2.0, 4.0)
"""The blur radii at which outliers are removed. Gold and ribosomes are outliers after blurring, even if no voxel is."""
_OUTLIER_STDS = 3.5
_MASK_GAIN = 4  # dilates the blurred outlier mask, so that it covers the whole feature
_STD_PER_MAD = 1.4826
_LOW_PASS_SIGMA = 2.0  # passes the band of the contrast, and leaves the noise level that the network measures


def generate_surrogate(block: Array, rng: Generator) -> Array:
    """Return float32 noise like that of a (Z, Y, X) `block`, without its outliers' power, and 0 where it is masked."""
    envelope = _estimate_envelope(block)
    if not envelope.any():
        return np.zeros(block.shape, np.float32)
    is_valid = envelope > 0
    detail = (block - np.median(block[is_valid][::7])) * is_valid
    background = blur_array(detail, _BACKGROUND_SIGMA)
    for sigma in _OUTLIER_SIGMAS:
        band = blur_array(detail, sigma) - background
        median_deviation = np.median(np.abs(band[is_valid][::7] / envelope[is_valid][::7]))
        limit = _OUTLIER_STDS * _STD_PER_MAD * median_deviation * envelope
        outlier_mask = (np.abs(band) > limit) * is_valid.astype(np.float32)
        detail -= band * (_MASK_GAIN * blur_array(outlier_mask, sigma)).clip(max=1)
    surrogate: Array = randomise_phases(detail, rng) * envelope
    return surrogate


def limit_contrast_std(surrogate: Array, max_std: float) -> Array:
    """Attenuate the low frequencies of `surrogate`, so that the std of its contrast is at most about `max_std`."""
    low_pass = blur_array(surrogate, _LOW_PASS_SIGMA)
    contrast, low_pass_contrast = (compute_contrast(ArrayVolume(each)) for each in (surrogate, low_pass))
    if (std := contrast.std()) <= max_std:
        return surrogate
    attenuated: Array = surrogate - low_pass * ((std - max_std) * std / np.mean(contrast * low_pass_contrast))
    return attenuated


def _estimate_envelope(block: Array) -> Array:
    """Return the local noise amplitude, with a mean square of 1 unless the block has no noise."""
    levels = measure_cell_levels(block[None])[0]
    is_valid = levels > _MIN_RELATIVE_LEVEL * blur_array(levels, _ENVELOPE_SIGMA_CELLS).max()
    if not is_valid.any():
        return np.zeros(block.shape, np.float32)
    weights = blur_array(is_valid.astype(np.float32), _ENVELOPE_SIGMA_CELLS)
    envelope = np.divide(blur_array(levels, _ENVELOPE_SIGMA_CELLS), weights, out=np.zeros_like(levels), where=is_valid)
    return resize_nearest(envelope / np.sqrt(np.mean(envelope**2)), block.shape)
