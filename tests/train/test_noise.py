import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks import noise as benchmark
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.devices import DistributedContext
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.networks.fast import FastNet
from jvs.train.tomogram.noise import compute_amplitude, compute_cross_power, resample_spectrum
from jvs.train.tomogram.ops import apply_filter
from jvs.train.tomogram.spectrum_sharpening import FINE_GRID_SHAPE, compute_sharpened_amplitude
from jvs.train.tomogram.teacher import draw_valid_patches, estimate_noise_spectra


def evaluate_estimate(noisy, noise):
    tomogram = Tomogram(ArrayVolume(noisy), None, FastNet(), 0)
    (estimate,) = estimate_noise_spectra([tomogram], DistributedContext(torch.device("cpu")))
    return estimate, benchmark.compare_spectra(
        estimate.power, benchmark.compute_true_power(noise, tomogram.params.scale)
    )


def test_noise_estimate_on_simulated_cases_is_accurate_or_warns():
    for name, pair in benchmark.generate_simulated_cases():
        estimate, errors = evaluate_estimate(*pair)
        assert bool(estimate.reliability_warning) == ("low-passed" in name), name
        assert estimate.reliability_warning or (
            errors["spectrum error, dB"] < 1.2 and abs(errors["variance ratio"] - 1) < 0.2
        ), name


def test_noise_estimate_on_real_tomograms_matches_half_difference(data):
    for name, pair in benchmark.generate_real_cases():
        assert evaluate_estimate(*pair)[1]["variance ratio"] == pytest.approx(1, abs=0.15), name


def test_synthetic_noise_matches_true_covariances():
    """Compares the variance, and the lag-1 covariance along each axis, which white noise would not match."""

    def measure_covariances(noise):
        return [np.mean(noise * noise), *(np.mean(noise * np.roll(noise, 1, axis)) for axis in range(3))]

    rng = np.random.default_rng(0)
    noise = ndimage.gaussian_filter(rng.standard_normal((56, 64, 64), "f4"), (0.7, 0, 0.5), mode="wrap")
    noise /= noise.std()
    signal = ndimage.gaussian_filter(rng.standard_normal(noise.shape, "f4"), 3)
    tomogram = Tomogram(ArrayVolume(noise + signal / signal.std()), None, FastNet(), 0)
    (estimate,) = estimate_noise_spectra([tomogram], DistributedContext(torch.device("cpu")))
    white = torch.from_numpy(rng.standard_normal(FINE_GRID_SHAPE, np.float32))
    amplitude = torch.from_numpy(compute_sharpened_amplitude(tomogram, estimate.power, 4))
    synthetic = apply_filter(white, amplitude).numpy() * tomogram.params.scale
    assert measure_covariances(noise)[1] > 0.5
    np.testing.assert_allclose(measure_covariances(synthetic), measure_covariances(noise), atol=0.1)


@pytest.mark.parametrize("max_tilt", [45, 60])
def test_sharpened_amplitude_has_little_power_in_missing_wedge(max_tilt):
    """A network could measure synthetic noise in the wedge, and the loss would reward subtracting it."""

    def compute_polar_grid(shape):
        kz, kx = np.abs(np.fft.fftfreq(shape[0]))[:, None, None], np.fft.rfftfreq(shape[2])
        return np.degrees(np.arctan2(kz, kx)), np.hypot(kz, kx)

    def measure_wedge_fraction(amplitude):
        tilt, frequency = compute_polar_grid(FINE_GRID_SHAPE)
        power = np.square(amplitude).mean(axis=1, keepdims=True) * (frequency < 0.08)
        return power[tilt > max_tilt + 10].sum() / power.sum()

    white = torch.randn(160, 48, 160, generator=torch.Generator().manual_seed(max_tilt))
    tilt, frequency = compute_polar_grid(white.shape)
    noise = apply_filter(white, torch.from_numpy((tilt < max_tilt) * np.sqrt(frequency)).float()).numpy()
    tomogram = Tomogram(ArrayVolume(noise), None, FastNet(), 0)
    patches = np.stack([patch.noisy for patch in draw_valid_patches(tomogram, 8)])
    power = compute_cross_power(patches, patches)
    blurred = compute_amplitude(resample_spectrum(power, [np.fft.fftfreq(length) for length in FINE_GRID_SHAPE]))
    sharpened = compute_sharpened_amplitude(tomogram, power, 8)
    assert measure_wedge_fraction(sharpened) < measure_wedge_fraction(blurred) / 10
