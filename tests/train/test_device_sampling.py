"""Noise and flips are sampled on the batch's device. The `meta` device, which computes nothing, replaces a GPU."""

import numpy as np
import pytest
import torch

from jvs.runtime.tasks.lightfield.offset import estimate_view_params
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.lightfield import phantoms
from jvs.train.lightfield.data import ExposureParams
from jvs.train.lightfield.psf import Psf
from jvs.train.tomogram import patches
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.networks.fast import FastNet
from jvs.train.tomogram.noise import GRID_SHAPE, NoiseEstimate
from jvs.train.tomogram.recorruption import ALPHA, RecorruptionObjective


def to_tensors(arrays, device="cpu"):
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


@pytest.fixture
def objective(noisy):
    network = FastNet(8, 8, 1, 8)
    tomogram = Tomogram(ArrayVolume(noisy), None, network, 1)
    return RecorruptionObjective(
        [tomogram], network, 12, [NoiseEstimate(np.full(GRID_SHAPE, 0.25, np.float32), "white", 1)]
    )


def test_batch_seed_determines_noise_and_flips(objective):
    batch = to_tensors(objective.sample_batch(np.random.default_rng(0)))
    first, repeated = objective.prepare_batch(batch), objective.prepare_batch(batch)
    other = objective.prepare_batch(batch | {"seed": batch["seed"] + 1})
    assert torch.equal(first["input"], repeated["input"]) and not torch.equal(first["input"], other["input"])

    plus, minus = first["input"].chunk(2)
    mean, z = (plus + minus) / 2, (plus - minus) / (2 * ALPHA)
    assert float(z.std()) == pytest.approx(0.5, rel=0.02)
    assert torch.allclose(first["target"].chunk(2)[0], mean - z / ALPHA, atol=1e-4)
    all_flips = [[axis for axis in (1, 2, 3) if bits >> axis - 1 & 1] for bits in range(8)]
    observed_flips = set()
    for flipped, original, weight, original_weight in zip(mean, batch["noisy"], first["weight"], batch["weight"]):
        (axes,) = [axes for axes in all_flips if torch.allclose(flipped, original.flip(axes), atol=1e-5)]
        assert torch.equal(weight, original_weight.flip(axes))
        observed_flips.add(tuple(axes))
    assert len(observed_flips) > 3


def test_patch_preparation_stays_on_batch_device(objective, monkeypatch):
    monkeypatch.setattr(patches, "create_device_generator", lambda _: None)
    objective.input_context = 8
    prepared = objective.prepare_batch(to_tensors(objective.sample_batch(np.random.default_rng(0)), "meta"))
    assert all(tensor.is_meta for tensor in prepared.values())
    assert prepared["input"].shape == (24, 1, 24 + 16, 40 + 16, 40 + 16)


def test_noise_in_mirrored_input_context_is_mirrored(objective):
    """Otherwise the mirrored input context would leak the target's noise to the network."""
    objective.input_context, objective.batch_size = 8, 1
    z = objective.draw_noise(to_tensors(objective.sample_batch(np.random.default_rng(0))), torch.randn)[0, 0]
    assert z.any() and torch.equal(z[:8], z[8:16].flip(0))


def test_phantom_exposure_stays_on_device_and_matches_runtime_scale(kernels, monkeypatch):
    arrays = phantoms.PhantomSampler(Psf(kernels, None), 0).sample_batch(
        ExposureParams(2.0, 0.0, 0.04), np.random.default_rng(0)
    )
    views, scene = phantoms.apply_exposure(to_tensors(arrays))
    assert torch.equal(views, phantoms.apply_exposure(to_tensors(arrays))[0])
    assert estimate_view_params(ArrayVolume(views[0].numpy()), 0).scale == pytest.approx(1, rel=1e-4)
    brightness = arrays["exposure"][0, 0]
    scale = brightness * float(arrays["scene"][0].max()) / float(scene[0].max())
    assert (views[0].numpy() * scale - brightness * arrays["clean"][0]).std() == pytest.approx(0.2, rel=0.02)
    monkeypatch.setattr(phantoms, "create_device_generator", lambda _: None)
    assert all(tensor.is_meta for tensor in phantoms.apply_exposure(to_tensors(arrays, "meta")))
