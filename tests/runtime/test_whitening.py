import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from jvs.runtime.settings import Options
from jvs.runtime.tasks.tomogram.kernels import compute_frequency_response, factorise_kernel
from jvs.runtime.tasks.tomogram.spectrum import FREQUENCIES, RADIAL_FREQUENCY
from jvs.runtime.tasks.tomogram.whitened_params import estimate_whitened_params
from jvs.runtime.tasks.tomogram.whitening import WhiteningFilter, compute_output_gain
from jvs.runtime.volumes.base import ArrayVolume
from tests.helpers import read_array


def estimate_params(volume):
    return estimate_whitened_params(ArrayVolume(volume), Options())


def compute_gain(kernel):
    return compute_frequency_response(kernel, FREQUENCIES, FREQUENCIES, FREQUENCIES)


def create_amplitude_spectrum(smoothing, boost):
    return np.exp(-2 * (np.pi * smoothing * RADIAL_FREQUENCY) ** 2) * (1 + boost / (1 + 50 * RADIAL_FREQUENCY**2))


def test_frequency_response_matches_convolution():
    kernel = WhiteningFilter.from_power_spectrum(1 / (0.05 + RADIAL_FREQUENCY)).kernel
    z, y, x = np.indices((32, 32, 32)) * 2 * np.pi / 32
    wave = np.cos(3 * z + y + 5 * x)
    expected = compute_gain(kernel)[3, 1, 5] * wave
    np.testing.assert_allclose(ndimage.convolve(wave, kernel, mode="wrap"), expected, atol=1e-5)


@given(st.floats(0, 0.7), st.floats(0, 3), st.floats(0.1, 2))
def test_whitening_kernel_removes_filter_and_inverse_kernel_restores_it(smoothing, boost, log_scale):
    amplitude = 10**log_scale * create_amplitude_spectrum(smoothing, boost)
    filters, white_filters = (
        WhiteningFilter.from_power_spectrum(amplitude**2),
        WhiteningFilter.from_power_spectrum(np.ones_like(RADIAL_FREQUENCY)),
    )
    band_mask = RADIAL_FREQUENCY < 0.25
    whitening_gain = compute_gain(filters.kernel)
    assert np.abs(whitening_gain * amplitude / compute_gain(white_filters.kernel) - 1)[band_mask].max() < 0.3
    round_trip_gain = whitening_gain * compute_output_gain(RADIAL_FREQUENCY) * compute_gain(filters.inverse_kernel)
    assert np.abs(round_trip_gain - 1)[band_mask].max() < 0.2


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_axis_detection_recovers_every_permutation(sample, order):
    assert estimate_params(sample[1].transpose(order)).axes == tuple(np.argsort(order))


def test_axis_detection_on_thin_volume_keeps_stored_order(sample):
    assert estimate_params(sample[1][8:11]).axes == (0, 1, 2)


@given(st.tuples(*[st.integers(1, 40)] * 3), st.sampled_from(["noise", "mask", "ramp", "spike"]), st.integers(0, 9))
def test_whitened_params_for_any_volume_are_finite(shape, kind, seed):
    noise = np.random.default_rng(seed).standard_normal(shape)
    volume = {"noise": noise, "mask": noise > 1, "ramp": np.indices(shape).sum(0), "spike": noise == noise.max()}[kind]
    params = estimate_params(volume.astype("f4"))
    assert np.isfinite([params.offset, params.scale]).all()
    assert all(np.abs(values).max() < 1e4 for values in params.auxiliary_inputs.values())


def test_whitened_params_for_real_volumes_match_known_contrast_and_axes(data):
    expected_contrasts = {
        "microtubule_13pf": "bright",
        "ribosome1_even": "bright",
        "ribosome2_even": "bright",
        "bead_odd": "dark",
    }
    for name, contrast in expected_contrasts.items():
        estimates = estimate_params(read_array(data / f"tomograms/{name}.mrc")).estimates
        assert (estimates["contrast"], estimates["beam_axis"], estimates["tilt_axis"]) == (contrast, "z", "y")
    assert estimate_params(read_array(data / "tomograms/pytom_subtomo_particle0.mrc")).estimates["specimen"] < 0.2


@given(st.floats(0, 0.7), st.floats(0, 3))
def test_low_rank_factors_reconstruct_kernel(smoothing, boost):
    kernel = WhiteningFilter.from_power_spectrum(create_amplitude_spectrum(smoothing, boost) ** 2).kernel
    factors = factorise_kernel(kernel)
    np.testing.assert_allclose(np.einsum("rzx,ry->zyx", factors[:, :-1], factors[:, -1]), kernel, atol=1e-5)
