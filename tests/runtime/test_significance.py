"""The null test: cluster labelling, the mass threshold, surrogates and `outline_features`."""

import numpy as np
import pytest
from scipy import ndimage

from jvs.runtime.errors import JvsError
from jvs.runtime.settings import Options
from jvs.runtime.significance import NullTest, outline_features
from jvs.runtime.significance.clusters import SAFETY_FACTOR, Clusters, select_min_mass
from jvs.runtime.significance.contrast import compute_contrast
from jvs.runtime.significance.specimen import SpecimenDetector, compute_max_noise_fraction
from jvs.runtime.significance.surrogates import generate_surrogate, limit_contrast_std
from jvs.runtime.tasks.tomogram.phase_randomisation import randomise_phases
from jvs.runtime.volumes.base import ArrayVolume
from tests.helpers import create_function_model

CENTRES = np.array([(24, y, x) for y in (14, 34) for x in (14, 34, 54)])


def create_particles(seed=0):
    """Return noise of std 1, with bright particles at `CENTRES`, all in the first half of the rows."""
    impulses = np.zeros((48, 96, 68), np.float32)
    impulses[tuple(CENTRES.T)] = 1
    particles = ndimage.gaussian_filter(impulses, 3)
    return 1.5 * particles / particles.max() + np.random.default_rng(seed).standard_normal(impulses.shape, np.float32)


def create_blur_model():
    return create_function_model(lambda tile: ndimage.gaussian_filter(tile, 1), halo=4, normalisation="zscore")


@pytest.mark.parametrize("shape, level", [((9, 14, 11), 0.5), ((1, 30, 1), 0), ((4, 4, 4), 9), ((6, 6, 6), -9)])
def test_cluster_masses_match_scipy(shape, level):
    excess = np.random.default_rng(0).standard_normal(shape) - level
    labels, count = ndimage.label(excess > 0)
    clusters = Clusters.from_excess(excess)
    np.testing.assert_allclose(clusters.masses, ndimage.sum_labels(excess, labels, np.arange(1, count + 1)))
    assert np.array_equal(clusters.create_mask(), excess > 0)


def test_min_mass_bounds_mean_false_discovery_rate():
    rng, rates, recalls = np.random.default_rng(0), [], []
    for _ in range(100):
        false_masses, null_masses = rng.exponential(2, (2, 200)) ** 2
        true_masses = rng.uniform(14, 40, 50) ** 2
        min_mass = select_min_mass(np.concatenate([false_masses, true_masses]), null_masses, 1, 1, SAFETY_FACTOR)
        false_count, true_count = np.sum(false_masses >= min_mass), np.sum(true_masses >= min_mass)
        rates.append(false_count / (false_count + true_count))
        recalls.append(true_count / len(true_masses))
    assert np.mean(rates) < 0.05 and np.mean(recalls) > 0.9


def test_surrogate_keeps_noise_amplitude_and_mask_but_not_gold():
    rng = np.random.default_rng(0)
    block = rng.standard_normal((48, 48, 96), np.float32)
    block[..., 32:64] *= 3
    block[..., 64:] = 0
    with_gold = block.copy()
    with_gold[20:28, 20:28, 8:16] -= 12
    surrogate, gold_surrogate = (generate_surrogate(each, rng) for each in (block, with_gold))
    assert surrogate[..., :20].std() == pytest.approx(1, rel=0.15) and not surrogate[..., 64:].any()
    assert surrogate[..., 44:64].std() == pytest.approx(3, rel=0.15)
    stds = [
        ndimage.gaussian_filter(each, 3).std() for each in (surrogate, gold_surrogate, randomise_phases(with_gold, rng))
    ]
    assert stds[1] < 1.5 * stds[0] < stds[2] / 2


def create_crowd(shape, seed):
    """Return randomly placed particles, and white noise with about the same variance in the contrast's band."""
    rng = np.random.default_rng(seed)
    particles = ndimage.gaussian_filter((rng.random(shape) < 4e-4).astype(np.float32), 3)
    return 150 * particles, rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", range(3))
def test_noise_fraction_bound_is_between_true_fraction_and_one(seed):
    particles, noise = create_crowd((96, 96, 96), seed)
    contrast = compute_contrast(ArrayVolume(particles + noise))
    assert compute_contrast(ArrayVolume(noise)).var() / contrast.var() < compute_max_noise_fraction(contrast) < 0.8
    assert compute_max_noise_fraction(compute_contrast(ArrayVolume(noise))) > 0.85


def test_specimen_mask_separates_crowd_from_noise_with_same_spectrum():
    volume = sum(create_crowd((96, 320, 96), 0))
    surrogate = randomise_phases(volume, np.random.default_rng(1))
    volume[:, 160:] = randomise_phases(volume, np.random.default_rng(2))[:, 160:]
    detector = SpecimenDetector.from_null_contrasts([compute_contrast(ArrayVolume(surrogate))])
    mask = detector.create_mask(compute_contrast(ArrayVolume(volume)))
    assert mask[:, :64].mean() > 0.9 and not mask[:, 112:].any()


def test_contrast_limit_attenuates_only_a_surrogate_above_it():
    surrogate = np.random.default_rng(0).standard_normal((48, 48, 48), np.float32)
    std = compute_contrast(ArrayVolume(surrogate)).std()
    limited = limit_contrast_std(surrogate, 0.8 * std)
    assert compute_contrast(ArrayVolume(limited)).std() == pytest.approx(0.8 * std, rel=0.02)
    assert limited.std() > 0.99 * surrogate.std() and limit_contrast_std(surrogate, 1.1 * std) is surrogate


@pytest.mark.parametrize("gain", [1, -250])
def test_particles_are_outlined_and_noise_is_not(gain):
    model, volume = create_blur_model(), gain * (create_particles() + 7)
    result = model.run(volume)
    mask = outline_features(model, ArrayVolume(volume), result)
    assert mask.dtype == bool and mask.shape == volume.shape
    assert mask[tuple(CENTRES.T)].all() and not mask[:, 48:].any()


def test_outline_of_region_uses_threshold_of_whole_volume():
    model, volume = create_blur_model(), create_particles()
    test, result = NullTest(model, ArrayVolume(volume)), model.run(volume)
    empty, tiny, occupied = np.s_[0:48, 49:96, 0:68], np.s_[0:1, 60:63, 0:2], np.s_[3:48, 0:47, 0:68]
    assert not any(test.outline_features(result[region], region).any() for region in (empty, tiny))
    assert test.outline_features(result[occupied], occupied)[tuple((CENTRES - (3, 0, 0)).T)].all()
    with pytest.raises(JvsError, match="region's shape"):
        test.outline_features(result[occupied])


def test_pure_noise_has_no_outline():
    model, volume = create_blur_model(), np.random.default_rng(1).standard_normal((48, 64, 64), np.float32)
    assert not outline_features(model, ArrayVolume(volume), model.run(volume)).any()


def test_bundled_model_is_reproduced_with_downsampling_and_permuted_axes(model):
    volume = -ndimage.zoom(create_particles()[8:40, :64, :48], 2, order=1)
    volume += np.random.default_rng(1).standard_normal(volume.shape, np.float32)
    options = {"voxel_size": 5.0, "beam_axis": "y", "tilt_axis": "x", "contrast": "dark"}
    test, result = NullTest(model, ArrayVolume(volume), Options(**options)), model.run(volume, **options)
    assert test.downsampling == pytest.approx(2) and test.measure_reproduction_error(ArrayVolume(result)) < 0.05
    mask = test.outline_features(result)
    assert mask[32, 28, 28] and not mask[:, 96:].any()


@pytest.mark.parametrize("shape, message", [((2, 8, 8, 8), "2 frames"), ((8, 8, 8), "constant")])
def test_series_and_constant_input_are_rejected(shape, message):
    volume = np.ones(shape, np.float32)
    with pytest.raises(JvsError, match=message):
        outline_features(create_blur_model(), ArrayVolume(volume), volume)
