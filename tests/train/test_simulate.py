from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, spatial

from jvs.train.evaluate.metrics import compute_correlation
from jvs.train.lightfield.psf import read_psf
from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.library import make_synthetic_molecules
from jvs.train.tomogram.simulator.packing import pack_copies
from jvs.train.tomogram.simulator.tilt_series import TiltSeries
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram
from tests.helpers import assert_valid_mrc, get_error_line, read_array


def test_simulate_command_writes_consistent_volumes(cli):
    cli("jvs-simulate", "tomogram", "-o", "s", "--shape", 32, 48, 56, "--random", "--seed", 3)
    truth, noisy, even, odd = (read_array(f"s/{name}.mrc") for name in ("truth", "noisy", "even", "odd"))
    assert_valid_mrc("s/noisy.mrc")
    np.testing.assert_allclose((even + odd) / 2, noisy, atol=1e-5)
    assert abs(compute_correlation(even - truth, odd - truth)) < 0.1 < compute_correlation(noisy, truth) < 1
    cli("jvs-simulate", "tomogram", "-o", "s", status=1)
    cli("jvs-simulate", "tomogram", "-o", "big", "--shape", 9999, 9999, 9999, status=2)


def test_reconstruction_with_full_tilt_range_matches_scene():
    scene = np.pad(ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((20, 20, 20), "f4"), 1.5), 10)
    series = TiltSeries(scene, 10, ImagingConfig(90, 89, "ramp"))
    result = series.reconstruct_volume(series.projections)
    assert compute_correlation(result, scene) > 0.98 and result.std() == pytest.approx(scene.std(), rel=0.15)


def test_random_imaging_covers_range_of_real_noise_correlations():
    rng, lags = np.random.default_rng(0), []
    for _ in range(40):
        series = TiltSeries(np.zeros((24, 24, 32), "f4"), 10, ImagingConfig.draw_random(rng))
        noise = series.reconstruct_volume(series.draw_noise(1, rng))
        lags.append([compute_correlation(noise, np.roll(noise, 1, axis)) for axis in range(3)])
    assert (np.min(lags, 0) < (0.55, 0.17, 0)).all() and (np.max(lags, 0) > (0.74, 0.65, 0.39)).all()


def test_simulation_uses_density_maps_and_dark_negates_truth(data):
    config = SimulationConfig((40, 64, 64), densities=data / "densities")
    bright, dark = (simulate_tomogram(replace(config, dark=dark), 1)["truth"] for dark in (False, True))
    assert np.allclose(bright, -dark) and bright.max() > -bright.min()
    assert not np.allclose(bright, simulate_tomogram(replace(config, densities=None), 1)["truth"])


def test_simulate_command_for_cell_writes_crowded_object(cli, data):
    options = ("-o", "s", "--specimen", "cell", "--shape", 64, 48, 64, "--beads", 0, "--contamination", 0)
    cli("jvs-simulate", "tomogram", *options, "--molecules", data / "molecules.npz", "--defocus", 3, "--dark")
    density, truth, noisy = (read_array(f"s/{name}.mrc") for name in ("object", "truth", "noisy"))
    assert 0.05 < -density.mean() < 0.3 and np.abs(density[:2]).mean() < 0.01
    assert 0.1 < compute_correlation(noisy, truth) < 0.8 and compute_correlation(truth, density) > 0.3


@pytest.mark.parametrize(
    "options, status, expected_message",
    [
        ("--crowding 0.1", 2, "--specimen cell"),
        ("--specimen cell --max-tilt 85", 2, "75°"),
        ("--specimen cell --molecules bad.npz", 1, "not an .npz"),
        ("--specimen cell --molecules flat.npz", 1, "a row of"),
    ],
)
def test_simulate_command_with_invalid_cell_options_fails(cli, options, status, expected_message):
    Path("bad.npz").write_text("molecules")
    np.savez("flat.npz", one=np.ones((5, 3)))
    assert expected_message in get_error_line(
        cli("jvs-simulate", "tomogram", "-o", "s", *options.split(), status=status)
    )


@given(st.tuples(*[st.integers(8, 24)] * 3), st.floats(2, 40), st.integers(0, 99))
def test_simulation_of_any_small_cell_is_finite(shape, voxel_size, seed):
    rng = np.random.default_rng(seed)
    config = SimulationConfig(
        shape, voxel_size, contents=CytoplasmConfig.draw_random(rng), imaging=ImagingConfig.draw_random(rng)
    )
    volumes = simulate_tomogram(config, seed)
    assert all(volume.shape == shape and np.isfinite(volume).all() for volume in volumes.values())


def test_pack_copies_keeps_molecules_separated():
    rng, free_bins = np.random.default_rng(0), np.ones((40, 40, 40), bool)
    molecule = make_synthetic_molecules(rng)[15]
    centres = np.concatenate([pack_copies(molecule, 150, free_bins, rng) for _ in range(3)]).reshape(
        -1, *molecule.blobs.shape
    )
    centres = centres[..., :3].mean(axis=1)
    nearest = spatial.cKDTree(centres).query(centres, 2)[0][:, 1]
    assert len(centres) > 200 and np.quantile(nearest, 0.05) > molecule.radius


def test_periodic_projector_on_single_object_matches_isolated_projector():
    scene = np.pad(ndimage.gaussian_filter(np.random.default_rng(0).random((12, 12, 12), "f4") - 0.5, 1), 18)
    tilt_series = [TiltSeries(scene, 10, ImagingConfig(defocus=3, pretilt=8), periodic) for periodic in (False, True)]
    isolated, periodic = (series.reconstruct_volume(series.projections) for series in tilt_series)
    assert compute_correlation(isolated, periodic) > 0.95 and periodic.std() == pytest.approx(isolated.std(), rel=0.2)
    isolated, periodic = (
        series.reconstruct_volume(series.draw_unit_noise(np.random.default_rng(0))) for series in tilt_series
    )
    assert periodic.std() == pytest.approx(isolated.std(), rel=0.1)


def test_simulated_psf_matches_published_psf(cli, data):
    cli("jvs-simulate", "psf", "-o", ".")
    for view, kernel in enumerate(tifffile.imread("psf.tif"), 1):
        published = tifffile.imread(data / f"lightfield/psf/psf_{view}.tif")
        assert compute_correlation(ndimage.shift(published, (0, 0.43, 0.43), order=1), kernel) > 0.99
    assert read_psf(data / "lightfield/psf").kernels.shape[:2] == (13, 39)
