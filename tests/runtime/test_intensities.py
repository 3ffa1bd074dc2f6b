import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from jvs.runtime import JvsError, Model
from jvs.runtime.tasks.lightfield.offset import estimate_offset
from jvs.runtime.volumes.base import ArrayVolume
from jvs.runtime.volumes.moments import Moments
from jvs.train.evaluate.metrics import compute_psnr
from tests.helpers import compute_max_error


def test_bundled_model_with_either_sign_outperforms_best_gaussian(sample):
    clean, noisy = sample
    best_psnr = max(compute_psnr(ndimage.gaussian_filter(noisy, sigma), clean) for sigma in (0.5, 0.8, 1.1, 1.5, 2))
    model = Model.load()
    assert min(compute_psnr(sign * model.run(sign * noisy), clean) for sign in (1, -1)) > best_psnr + 1


@given(st.integers(-25, 25), st.floats(-100, 100), st.sampled_from([1, -1]))
def test_model_is_equivariant_to_scale_and_offset(model, noisy, exponent, offset, sign):
    scale = sign * 10.0**exponent
    result = model.run(((noisy.astype(float) + offset) * scale).astype(np.float32)).astype(float)
    assert compute_max_error(result / scale - offset, model.run(noisy)) < 0.01


@pytest.mark.parametrize("value", [1e4, -1e9, 1e30])
def test_outliers_are_preserved_and_do_not_affect_distant_voxels(model, sample, value):
    noisy = sample[1][:, :96, :96]
    with_outliers = noisy.copy()
    with_outliers[30, 8, 8] = with_outliers[4:10, 4:10, 4:10] = value
    result, reference = model.run(with_outliers), model.run(noisy)
    assert np.isfinite(result).all()
    assert (result - reference)[:, 32:].std() < 0.05 * reference.std()
    assert result[30, 8, 8] == pytest.approx(value, rel=0.01)


@pytest.mark.parametrize("offset", [0, 1000])
def test_constant_padding_is_excluded_from_statistics(model, sample, offset):
    noisy = sample[1][:, :64, :96] + offset
    padded = model.run(np.pad(noisy, [(32, 32), (0, 64), (0, 0)]))
    reference = model.run(noisy)
    assert (padded[32:-32, :64] - reference).std() < 0.2 * reference.std()
    assert np.abs(padded[:8]).max() < 0.3 * noisy.std()


def test_constant_volume_is_returned_unchanged(model):
    assert (model.run(np.full((9, 20, 20), 7, np.int16)) == 7).all()


def test_mostly_padded_volume_matches_unpadded_output(model, noisy):
    result = model.run(np.pad(noisy, [(8, 8), (36, 324), (36, 316)]))[8:32, 36:76, 36:84]
    assert np.corrcoef(result.ravel(), model.run(noisy).ravel())[0, 1] > 0.95


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_single_non_finite_voxel_is_rejected(model, value):
    volume = np.random.default_rng(0).random((8, 500, 500), np.float32)
    volume[3, 40, 40] = value
    with pytest.raises(JvsError, match="NaN or infinite"):
        model.run(volume)


def test_strength_interpolates_between_input_and_output(model, noisy):
    np.testing.assert_allclose(model.run(noisy, strength=0.3), 0.3 * model.run(noisy) + 0.7 * noisy, atol=1e-5)
    assert np.array_equal(model.run(noisy, strength=0), noisy)


def test_pure_noise_output_has_low_std_and_no_grid_artefact(model):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((64, 96, 96)), (0.9, 0.6, 0.4))
    result = model.run(noise) / noise.std()
    assert result.std() < 0.1
    assert result.reshape(16, 4, 24, 4, 24, 4).mean((0, 2, 4)).std() < 0.005


@pytest.mark.parametrize("array", [np.zeros((4, 4)), np.zeros((0, 4, 4)), np.zeros((4, 4, 4), complex)])
def test_array_with_invalid_shape_or_dtype_is_rejected(model, array):
    with pytest.raises(JvsError):
        model.run(array)


@given(st.integers(-20, 20), st.floats(-1e3, 1e3), st.integers(1, 9))
def test_streamed_moments_match_numpy(exponent, offset, chunk_count):
    values = ((np.random.default_rng(0).standard_normal(5000) + offset) * 10.0**exponent).astype(np.float32)
    moments = Moments()
    for chunk in np.array_split(values, chunk_count):
        moments.add_values(chunk)
    float64_values = values.astype(float)
    assert moments.std == pytest.approx(float64_values.std(), rel=1e-4, abs=0)
    assert abs(moments.mean - float64_values.mean()) < 1e-5 * float64_values.std()


def test_camera_offset_estimate_with_bright_scene_is_accurate():
    rng = np.random.default_rng(0)
    intensity = np.zeros((5, 128, 128))
    intensity[:, 20:] = 50 * rng.random((108, 1))
    views = ArrayVolume(rng.poisson(intensity) + rng.normal(100, 2, intensity.shape))
    assert estimate_offset(views) == pytest.approx(100, abs=0.15)
