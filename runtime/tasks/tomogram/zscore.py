"""Parameter estimation for networks that take a z-scored tomogram and, optionally, its power in a few bands.

It is used by stored models and runs, exported modules, and the trainable networks that do not whiten. Stored
models were trained with these estimates, so changing any constant here changes their outputs.
"""

from dataclasses import replace

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.settings import Options
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.tomogram.sample import TomogramSample, sample_tomogram
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.sampling import SAMPLE_BLOCK_LENGTH, bin_and_centre_blocks, compute_mean_power_spectrum

_BAND_EDGES = (0, 2, 5, 10)  # the lowest frequency of each band along an axis, in cycles per block
SPECTRUM_INPUT = "spectrum"  # the ONNX input for the log power in bands of |kz|, |ky| and |kx|
SPECTRUM_SHAPE = (len(_BAND_EDGES),) * 3
_POWER_FLOOR = 0.003  # keeps rounding errors out of the logarithm of an empty band, such as the missing wedge


def estimate_zscore_params(volume: Volume, options: Options) -> PreprocessingParams:
    return _create_zscore_params(sample_tomogram(volume))


def estimate_signed_zscore_params(volume: Volume, options: Options) -> PreprocessingParams:
    """Return a z-score whose scale is negative for dark density, so that the network receives positive density."""
    sample = sample_tomogram(volume)
    params, contrast = _create_zscore_params(sample), options.contrast
    if contrast == "auto":  # density is sparse, so it determines the sign of the skewness
        contrast = "dark" if np.mean(bin_and_centre_blocks(sample.blocks) ** 3) < 0 else "bright"
    scale = -params.scale if contrast == "dark" else params.scale
    return replace(params, scale=scale, estimates={"contrast": contrast})


def create_identity_params(volume: Volume, options: Options) -> PreprocessingParams:
    return PreprocessingParams(auxiliary_inputs=_create_white_spectrum())


def _create_zscore_params(sample: TomogramSample) -> PreprocessingParams:
    if not sample.blocks.any():
        return replace(sample.zscore_params, auxiliary_inputs=_create_white_spectrum())
    return replace(sample.zscore_params, auxiliary_inputs={SPECTRUM_INPUT: _compute_log_band_powers(sample)[None]})


def _create_white_spectrum() -> dict[str, Array]:
    return {SPECTRUM_INPUT: np.zeros((1, *SPECTRUM_SHAPE), np.float32)}


def _compute_log_band_powers(sample: TomogramSample) -> Array:
    valid_fraction = 1.0 if sample.valid_mask is None else float(sample.valid_mask.mean())
    power = compute_mean_power_spectrum(sample.blocks) / valid_fraction
    frequencies = np.abs(np.fft.fftfreq(SAMPLE_BLOCK_LENGTH, 1 / SAMPLE_BLOCK_LENGTH))
    is_in_band = np.digitize(frequencies, _BAND_EDGES) == np.arange(1, len(_BAND_EDGES) + 1)[:, None]
    for length in power.shape:  # each pass averages the first axis into bands, and moves it last
        band_masks = is_in_band[:, :length]
        power = np.einsum("ijk,ai->jka", power, band_masks / band_masks.sum(1, keepdims=True))
    log_power: Array = np.log10(power + _POWER_FLOOR).astype(np.float32)
    return log_power
