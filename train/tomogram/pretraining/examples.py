"""Converts a simulated tomogram into the backbone's input and its two targets.

A model's graph subtracts the background, divides by the local gain and whitens. This module does the same once per
volume, so training computes only the backbone. The DCT's symmetric boundaries match the runtime's padding.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from scipy import fft
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.kernels import compute_frequency_response
from jvs.runtime.tasks.tomogram.noise_level import measure_noise_level
from jvs.runtime.tasks.tomogram.sample import sample_tomogram
from jvs.runtime.tasks.tomogram.spectrum import estimate_power_spectrum
from jvs.runtime.tasks.tomogram.whitened_params import estimate_block_normalisation
from jvs.runtime.tasks.tomogram.whitening import WhiteningFilter, compute_output_gain
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.shuffle import depth_to_space
from jvs.train.tomogram.networks.background import Background, compute_background_response
from jvs.train.tomogram.networks.local_gain import LocalGain
from jvs.train.tomogram.networks.whitened import WhitenedNet
from jvs.train.tomogram.pretraining.tomograms import SimulatedTomogram
from jvs.train.tomogram.simulator.imaging import compute_gaussian_response
from jvs.train.tomogram.simulator.tilt_series import METAL_DENSITY

_OBJECT_SIGMA = 0.6  # the blur of the restored target, in voxels
_HIGH_PASS_SIGMA = 16.0
"""In voxels. Wider features exceed the backbone's receptive field, so the targets leave them as in the input."""
_ROUND_TRIP_GAIN_RANGE = (0.8, 1.25)
"""The whitening kernel's inverse is approximate. The denoised target compensates for gains within this range."""
_SIGN_FLIP_PROBABILITY = 0.015  # gives an example dark density, since contrast detection can fail
_METAL_WEIGHT = 0.15  # for errors inside gold, which are large and unimportant
POOLING_SIZES = (4, 8)
"""The denoised output also has a loss after average pooling at these sizes. After whitening, low frequencies
contribute almost nothing to the voxelwise error, yet they make particles visible."""
_MAX_DENOISED_MSE = 0.12  # in whitened units, however strong the signal is
_MIN_MSE, _MIN_POOLED_MSE_FRACTION = 0.004, 0.01
"""These keep a nearly empty or noise-free volume from dominating the loss."""


@dataclass(frozen=True)
class Example:
    volumes: Array
    """(4, Z + 2, Y + 2, X + 2) float16: the whitened input, the denoised and restored targets, and the weights."""
    expected_errors: Array
    """The RMS errors of both outputs, then of the denoised one at each of `POOLING_SIZES`. The loss divides by them,
    so that training maximises the mean gain in dB over volumes."""


def make_example(tomogram: SimulatedTomogram, rng: Generator) -> Example:
    sample = sample_tomogram(ArrayVolume(tomogram.noisy), detect_masks=True)
    params, patches, valid_mask = estimate_block_normalisation(sample)
    params = replace(params, fill_value=None)  # the targets keep the fill value
    whitening = WhiteningFilter.from_power_spectrum(estimate_power_spectrum(patches))
    scale = np.float32(params.scale)
    noisy = params.normalise(tomogram.noisy)
    denoised = noisy + (tomogram.denoised - tomogram.noisy) / scale  # the clip residual bypasses the network
    # The object gets the contrast that it has in the input. Gold is clipped, or it would dominate the target.
    restored = (tomogram.contrast * np.minimum(tomogram.density, METAL_DENSITY) + tomogram.artifact) / scale

    axes = [np.arange(length, dtype=np.float32) / (2 * length) for length in noisy.shape]
    kz, ky, kx = np.meshgrid(*axes, indexing="ij", sparse=True)
    radius = np.sqrt(kz**2 + ky**2 + kx**2)
    whitening_gain = compute_frequency_response(whitening.kernel, *axes)
    target_gain = whitening_gain * compute_output_gain(radius)
    inverse_gain = compute_frequency_response(whitening.inverse_kernel, *axes)
    round_trip_gain = (target_gain * inverse_gain).clip(*_ROUND_TRIP_GAIN_RANGE)
    spectrum = fft.dctn(noisy)
    # The graph subtracts this from its input and adds it to its output, so the targets exclude it too.
    background = math.prod(map(compute_background_response, (kz, ky, kx)), start=spectrum)
    high_pass = 1 - compute_gaussian_response(radius, _HIGH_PASS_SIGMA)
    object_spectrum = fft.dctn(restored.astype(np.float32)) * compute_gaussian_response(radius, _OBJECT_SIGMA)
    local_gain = _compute_local_gain(noisy, measure_noise_level(patches, valid_mask))
    detail = fft.idctn(spectrum - background) / local_gain
    denoised_detail = fft.idctn((fft.dctn(denoised) - background) * high_pass) / local_gain
    volumes = np.stack(
        [
            fft.idctn(fft.dctn(detail) * whitening_gain),
            fft.idctn(fft.dctn(denoised_detail) * (target_gain / round_trip_gain)),
            fft.idctn((object_spectrum - background) * (high_pass / whitening.contrast_gain)) / local_gain,
        ]
    )

    pooled_errors = [_estimate_pooled_error(volumes[:2], size) for size in POOLING_SIZES]
    expected_errors = np.sqrt([*_estimate_voxel_errors(volumes[1:]), *pooled_errors]).astype(np.float32)
    if rng.random() < _SIGN_FLIP_PROBABILITY:
        volumes = -volumes
    weight = np.where(tomogram.density > METAL_DENSITY, np.float32(_METAL_WEIGHT), np.float32(1))
    float16_volumes = torch.from_numpy(np.concatenate([volumes, weight[None]])).half().numpy()  # faster than NumPy
    return Example(np.pad(float16_volumes, [(0, 0), (1, 1), (1, 1), (1, 1)], mode="symmetric"), expected_errors)


def _compute_local_gain(volume: Array, noise_level: float) -> Array:
    """Return the gain of each voxel, as a model's graph computes it."""
    padded = torch.from_numpy(np.pad(volume, WhitenedNet.input_context, mode="symmetric"))[None, None]
    samples = LocalGain()(padded, torch.full((1, 1), noise_level))
    return depth_to_space(Background().upsample_to_blocks(samples), 2)[0, 0].numpy()


def _estimate_voxel_errors(targets: Array) -> tuple[float, float]:
    """Return both MSEs. A weak signal's equals its variance. A strong one's saturates, except in the missing wedge."""
    sample = targets[:, ::3, ::3, ::3].reshape(2, -1)
    denoised, restored = sample.clip(*np.quantile(sample, (0.01, 0.99), axis=1, keepdims=True)).var(axis=1)
    return denoised / (1 + denoised / _MAX_DENOISED_MSE) + _MIN_MSE, restored + _MIN_MSE


def _estimate_pooled_error(pair: Array, size: int) -> float:
    """Return the MSE between the optimally scaled input and its target, after average pooling by `size`."""
    means = functional.avg_pool3d(torch.from_numpy(pair), size).flatten(1).numpy()
    (input_variance, covariance), (_, target_variance) = np.cov(means)
    return float(target_variance - covariance**2 / input_variance + _MIN_POOLED_MSE_FRACTION * input_variance)
