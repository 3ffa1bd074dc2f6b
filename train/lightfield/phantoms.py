"""Simulated training scenes, projected through the user's PSF, with the user's noise level."""

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.lightfield.offset import MAX_NORMALISED_VALUE, NORMALISED_MEAN
from jvs.train.core.objective import SEED_KEY, Batch, create_device_generator, draw_seed
from jvs.train.lightfield.data import PEAK_QUANTILE, ExposureParams
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf
from jvs.train.lightfield.simulator.tissue import make_tissue, sample_log_uniform
from jvs.train.lightfield.stencils import select_solver_bin_size

_LAYER_COUNT, _NEUROPIL_LAYER_COUNT = 400, 30
"""For training, and again for validation. The first layers are neuropil, which is only added to other layers."""
_FRAME_SIZES = {4: 80, 2: 56, 1: 32}
"""In pixels, by the PSF's bin size."""
_PADDING_FRACTION, _STRAY_LIGHT_PERIOD = 1 / 4, 2
"""Every n-th layer extends this fraction of the frame size beyond each border, as real specimens do."""

# Randomisation, so that the network cannot rely on one kind of specimen or exposure. A pair is a sampling range.
_KIND_PROBABILITIES = {
    "mixed": 0.2, "vessels": 0.06, "dendrites": 0.07, "beads": 0.05,
    "cells": 0.24, "somata": 0.14, "nuclei": 0.1, "tangle": 0.09, "shells": 0.05,
}  # fmt: skip
_SECOND_LAYER_PROBABILITY, _SECOND_LAYER_BRIGHTNESS = 0.4, (0.03, 1)
_NEUROPIL_PROBABILITY, _NEUROPIL_BRIGHTNESS = 0.3, (0.05, 5)
"""A layer's brightness is measured in the views, relative to the first layer."""
_ACTIVATION_GAIN = (1.4, 2.5)
_ASPECT_FACTOR = (0.3, 1.2)
_DENSITY_LOG_STD, _BRIGHTNESS_LOG_STD = 0.5, 0.4
_BLUR_PROBABILITY, _BLUR_SIGMA = 0.2, (0.5, 2.5)  # in pixels
_OFFSET_ERROR_PER_READ_STD = 0.05
"""The std of the simulated error in the camera offset."""


class PhantomSampler:
    """Samples weighted sums of layers. A layer depends only on `seed` and its index, and is cached on first use."""

    def __init__(self, psf: Psf, seed: int) -> None:
        bin_size = select_solver_bin_size(psf)
        self._oversampling = 2 if bin_size == 1 else 1  # A sharp PSF has large pixels, so render finer and then bin.
        self._aspect, self._seed, self.frame_size = psf.aspect * self._oversampling, seed, _FRAME_SIZES[bin_size]
        self._padding = int(self.frame_size * _PADDING_FRACTION)
        padded_size = self.frame_size + 2 * self._padding
        self._scene_shape = (psf.kernels.shape[1], padded_size, padded_size)
        self._projector = FftProjector(psf.kernels, self._scene_shape[1:])
        self._layer_cache: dict[int, tuple[Array, Array]] = {}

    def sample_batch(self, exposure: ExposureParams, rng: Generator, is_held_out: bool = False) -> dict[str, Array]:
        """Return two phantoms for `apply_exposure`. A held-out batch includes its noise, to be device-independent.

        If the first phantom has several layers, the second is a copy in which one layer, `active`, is brighter.
        """
        first = self._sample_layer_weights(rng, is_held_out)
        if len(first) > 1:
            index = list(first)[rng.integers(len(first))]
            second = first | {index: first[index] * sample_log_uniform(rng, _ACTIVATION_GAIN)}
            active = self._get_layer(index)[1]
        else:
            second, active = self._sample_layer_weights(rng, is_held_out), np.zeros_like(self._get_layer(*first)[1])
        clean, scene = map(np.stack, zip(self._sum_layers(first), self._sum_layers(second)))
        peak = exposure.peak * rng.lognormal(0, _BRIGHTNESS_LOG_STD)
        offset_error = rng.normal(0, _OFFSET_ERROR_PER_READ_STD * np.sqrt(exposure.read_variance))
        noise_params = (exposure.shot_gain, exposure.read_variance, offset_error)
        params = np.array([(peak / _measure_peak(views), *noise_params) for views in clean], np.float32)
        batch = {"clean": clean, "scene": scene, "exposure": params, "active": active.astype(np.float32)}
        if is_held_out:
            return batch | {"white_noise": rng.standard_normal(clean.shape[1:], np.float32)}
        return batch | {SEED_KEY: draw_seed(rng)}

    def _sample_layer_weights(self, rng: Generator, is_held_out: bool) -> dict[int, float]:
        """Return the brightness of each layer, by layer index."""
        start = _LAYER_COUNT if is_held_out else 0
        weights = {start + int(rng.integers(_NEUROPIL_LAYER_COUNT, _LAYER_COUNT)): 1.0}
        if rng.random() < _SECOND_LAYER_PROBABILITY:
            brightness = sample_log_uniform(rng, _SECOND_LAYER_BRIGHTNESS)
            weights[start + int(rng.integers(_NEUROPIL_LAYER_COUNT, _LAYER_COUNT))] = brightness
        if rng.random() < _NEUROPIL_PROBABILITY:
            weights[start + int(rng.integers(_NEUROPIL_LAYER_COUNT))] = sample_log_uniform(rng, _NEUROPIL_BRIGHTNESS)
        return weights

    def _sum_layers(self, layer_weights: dict[int, float]) -> list[Array]:
        """Return the noise-free views and their volume."""
        weights = np.array(list(layer_weights.values()), np.float32)
        stacks = map(np.stack, zip(*map(self._get_layer, layer_weights)))
        # With tensordot, BLAS threads would spin-wait against torch's threads, and double the step time.
        return [np.einsum("l,l...", weights, stack) for stack in stacks]

    def _get_layer(self, index: int) -> tuple[Array, Array]:
        """Return noise-free views with a peak of 1, and their volume. float16 halves the cache size."""
        if index not in self._layer_cache:
            is_neuropil, padding = index % _LAYER_COUNT < _NEUROPIL_LAYER_COUNT, self._padding
            scene = self._render_scene(np.random.default_rng([self._seed, index, 1]), is_neuropil)
            crop = (slice(None), slice(padding, -padding), slice(padding, -padding))
            if index % _STRAY_LIGHT_PERIOD != 0:
                scene = np.pad(scene[crop], [(0, 0), (padding, padding), (padding, padding)])
            views = self._projector.project(torch.from_numpy(scene)).numpy()[crop]
            peak = _measure_peak(views)
            self._layer_cache[index] = (views / peak).astype(np.float16), (scene[crop] / peak).astype(np.float16)
        return self._layer_cache[index]

    def _render_scene(self, rng: Generator, is_neuropil: bool) -> Array:
        kinds, probabilities = list(_KIND_PROBABILITIES), list(_KIND_PROBABILITIES.values())
        kind = "neuropil" if is_neuropil else rng.choice(kinds, p=probabilities)
        (depth, size, _), factor = self._scene_shape, self._oversampling
        aspect, density = self._aspect * rng.uniform(*_ASPECT_FACTOR), rng.lognormal(0, _DENSITY_LOG_STD)
        scene = make_tissue((depth, factor * size, factor * size), str(kind), rng, aspect, density)
        if rng.random() < _BLUR_PROBABILITY:
            scene = ndimage.gaussian_filter(scene, rng.uniform(*_BLUR_SIGMA) * np.array([1 / self._aspect, 1, 1]))
        return np.asarray(scene.reshape(depth, size, factor, size, factor).mean(axis=(2, 4)))


def _measure_peak(views: Array) -> float:
    """Return the robust peak, with a lower bound that stops an almost empty frame from overflowing float16."""
    return float(max(np.quantile(views, PEAK_QUANTILE), views.max() / MAX_NORMALISED_VALUE)) or 1


def apply_exposure(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return noisy views (2, views, Y, X) and their volumes, scaled as by `estimate_view_params`.

    Both phantoms use the same white noise, so that it cancels in the trace loss.
    """
    brightness, shot_gain, read_variance, offset_error = batch["exposure"].T[..., None, None, None]
    clean, white_noise = batch["clean"] * brightness, batch.get("white_noise")
    if white_noise is None:
        white_noise = torch.randn(clean.shape[1:], generator=create_device_generator(batch), device=clean.device)
    views = clean + (shot_gain * clean.clamp_min(0) + read_variance).sqrt() * white_noise - offset_error
    mean, peak = views.mean((1, 2, 3), keepdim=True), views.abs().amax((1, 2, 3), keepdim=True)
    scale = torch.maximum(mean / NORMALISED_MEAN, peak / MAX_NORMALISED_VALUE)
    scale = torch.where(scale > 0, scale, 1)
    return views / scale, batch["scene"] * brightness / scale
