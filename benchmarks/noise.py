"""Accuracy of the single-volume noise estimate, against simulated noise in unusual geometries and real even − odd."""

import logging
from itertools import product

import numpy as np
import torch
from scipy import fft, ndimage

from benchmarks.common import read_test_data, report_table
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.devices import DistributedContext
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.networks.fast import FastNet
from jvs.train.tomogram.noise import GRID_LENGTH, compute_cross_power
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.sparse import SparseSceneConfig, make_sparse_scene
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram
from jvs.train.tomogram.teacher import estimate_noise_spectra

SHAPE = (64, 128, 128)


def simulate_pair(seed, scene=None, contents=None, sigma=0.15, **imaging_options):
    """Return the noisy volume and its noise, stacked as (2, Z, Y, X)."""
    config = SimulationConfig(
        SHAPE, sigma=sigma, contents=contents or SparseSceneConfig(), imaging=ImagingConfig(**imaging_options)
    )
    volumes = simulate_tomogram(config, seed, scene)
    return np.stack([volumes["noisy"], volumes["noisy"] - volumes["truth"]])


def generate_simulated_cases():
    base = simulate_pair(1, smoothing=0.6)
    yield "axis along y", base
    yield "axis along x", base.swapaxes(2, 3)
    yield "axis along z", base.swapaxes(1, 2)
    yield "axis 5° off", ndimage.rotate(base, 5, (2, 3), reshape=False, order=3)[..., 8:-8, 8:-8]
    scene = make_sparse_scene(SHAPE, 10, SparseSceneConfig(), np.random.default_rng(2))
    yield "dual-axis", simulate_pair(2, scene) + simulate_pair(3, scene.swapaxes(1, 2)).swapaxes(2, 3)
    yield "SIRT-like", simulate_pair(4, filter="sirt")
    yield "dose-weighted", simulate_pair(7, defocus=4, dose=120)
    yield "low-passed to 0.15", simulate_pair(5, filter="ramp", cutoff=0.15)
    yield "gold beads", simulate_pair(6, contents=SparseSceneConfig(beads=3), sigma=0.04)
    yield "blank padding", np.pad(base, [(0, 0), (20, 20), (0, 30), (0, 0)])


def generate_real_cases():
    for name in ("bead", "ribosome1", "ribosome2"):
        even, odd = (read_test_data(f"tomograms/{name}_{half}.mrc") for half in ("even", "odd"))
        yield f"real {name}", np.stack([even + odd, even - odd]) / 2


def compare_spectra(estimated_power, true_power):
    """Return the variance ratios overall and in the signal's frequency band, and the RMS spectrum error in dB."""
    radius = np.sqrt(sum(frequency**2 for frequency in np.meshgrid(*[fft.fftfreq(GRID_LENGTH)] * 3, sparse=True)))
    band = (radius > 0.02) & (radius < 0.12)
    actual, expected = (ndimage.uniform_filter(power, 3, mode="wrap") + 1e-6 for power in (estimated_power, true_power))
    return {
        "variance ratio": float(estimated_power.sum() / true_power.sum()),
        "low-frequency ratio": float(estimated_power[band].sum() / true_power[band].sum()),
        "spectrum error, dB": float(np.sqrt(np.average((10 * np.log10(actual / expected)) ** 2, weights=expected))),
    }


def compute_true_power(noise, scale):
    """Return the power spectrum of `noise / scale`, from 64³ blocks at the corners of its nonzero region."""
    crop = noise[ndimage.find_objects((noise != 0).astype(np.uint8))[0]] / scale
    corners = product(*({0, max(0, length - 64)} for length in crop.shape[1:]))
    blocks = np.stack([crop[:64, y : y + 64, x : x + 64] for y, x in corners])
    return compute_cross_power(blocks, blocks)


def main():
    logging.getLogger("jvs").setLevel(logging.ERROR)
    rows = []
    for name, (noisy, noise) in [*generate_simulated_cases(), *generate_real_cases()]:
        tomogram = Tomogram(ArrayVolume(noisy), None, FastNet(), 0)
        (estimate,) = estimate_noise_spectra([tomogram], DistributedContext(torch.device("cpu")))
        row = {"case": name, "estimator": estimate.method, "says it is unsure": bool(estimate.reliability_warning)}
        rows.append(row | compare_spectra(estimate.power, compute_true_power(noise, tomogram.params.scale)))
    report_table("noise", rows)


if __name__ == "__main__":
    main()
