"""Camera offset estimation, hot pixel correction, and the residual between views and their PSF."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jvs.runtime import JvsError, Model
from jvs.runtime.results.saving import save_array
from jvs.runtime.tasks.lightfield.hot_pixels import find_hot_pixels
from jvs.runtime.tasks.lightfield.residual import MAX_RELATIVE_RESIDUAL
from jvs.runtime.tasks.lightfield.views import create_corrected_series
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.run_directory import RunDirectory
from jvs.train.lightfield.camera import DarkFrameStatistics, estimate_offset_from_views
from jvs.train.lightfield.networks.guided import GuidedNet
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf
from jvs.train.lightfield.simulator.views import simulate_lightfield
from jvs.train.lightfield.training import LightfieldTraining
from tests.helpers import ROOT, get_error_line, read_array

OFFSET = 100


@pytest.fixture(scope="module")
def scene(kernels):
    """A ground-truth volume and its noise-free views."""
    truth = simulate_lightfield(Psf(kernels), (96, 96), photons=60, seed=2)[0]
    return truth, FftProjector(kernels, (96, 96)).project(torch.from_numpy(truth)).numpy().clip(0)


def simulate_camera(photons, gain=1.0, seed=0):
    rng = np.random.default_rng(seed)
    return (OFFSET + gain * (rng.poisson(photons) + rng.normal(0, 1.5, photons.shape))).astype(np.float32)


@pytest.fixture(scope="module")
def model(kernels):
    calibration = LightfieldTraining(psf=Psf(kernels)).calibration.to_dict()
    with create_runtime_model(GuidedNet(kernels, width=2), offset=float(OFFSET), calibration=calibration) as model:
        yield model


@pytest.mark.parametrize("gain", [0.5, 1, 8])
def test_offset_estimate_accepts_true_dark_and_rejects_uniform_background(scene, gain):
    offset = estimate_offset_from_views([ArrayVolume(simulate_camera(scene[1], gain))], None)
    assert offset == pytest.approx(OFFSET, abs=0.2 * gain)
    for photons in (scene[1] + 5, 100 * scene[1] + 30, 0 * scene[1] + 20):
        with pytest.raises(JvsError, match=r"cannot be separated from uniform background.*--dark"):
            estimate_offset_from_views([ArrayVolume(simulate_camera(photons, gain))], None)


def test_offset_estimate_with_dark_frame_in_any_stack_uses_it(scene):
    with_background = simulate_camera(scene[1] + 20)
    stacks = [ArrayVolume(with_background), ArrayVolume(np.stack([simulate_camera(0 * scene[1]), with_background]))]
    assert estimate_offset_from_views(stacks, None) == pytest.approx(OFFSET, abs=0.2)


def test_dark_frame_above_views_is_rejected(scene):
    with pytest.raises(JvsError, match="below the dark frame's mean of 150"):
        estimate_offset_from_views([ArrayVolume(simulate_camera(scene[1]))], DarkFrameStatistics(150, 2))


def test_training_with_ambiguous_offset_requires_dark_frame_and_stores_its_mean(cli, kernels, scene, fast_training):
    save_array(Path("psf.tif"), kernels)
    save_array(Path("in/background.tif"), simulate_camera(scene[1] + 20)[[1, 0, 4, 3, 2]])
    dark = simulate_camera(np.zeros((2, 96, 96)))
    dark[:, 5, 5] = 60000
    save_array(Path("in/dark.tif"), dark), save_array(Path("other.tif"), dark - 9)
    args = ("lightfield", "--psf", "psf.tif", "-o", "run", "--steps", 1, "--width", 2, "--simulated", 0)
    assert "--dark" in get_error_line(cli("jvs-train", *args, "in/background.tif", status=1))
    assert not Path("run").exists()
    assert "do not fit the PSF" in cli("jvs-train", *args, "in", "--dark", "in/dark.tif").err
    assert RunDirectory(Path("run")).read_config().settings["offset"] == pytest.approx(OFFSET, abs=0.1)
    assert "different --dark" in get_error_line(cli("jvs-train", *args, "--resume", "--dark", "other.tif", status=1))


def test_inference_with_background_increase_preserves_it(model, scene):
    before, after = model.run(np.stack([simulate_camera(scene[1] + 10), simulate_camera(scene[1] + 14)]))
    assert after.mean() - before.mean() == pytest.approx(4, rel=0.1)


def test_model_without_stored_offset_warns_and_reports_estimate(scene):
    stored_model = Model.load(ROOT / "tests/stored/format1/unrolled.onnx")
    views = ArrayVolume(read_array(ROOT / "tests/stored/format1/views.tif"))
    summary = stored_model.stream_volume(views, ArrayVolume(np.empty(stored_model.task.get_output_shape(views))))
    assert "pass --offset" in summary.warnings[0] and "offset" in summary.estimates


def test_hot_pixels_are_replaced_with_warning(model, scene, caplog):
    views = simulate_camera(scene[1])
    defective = views.copy()
    defective[3, 40, 50] = defective[0, 0, 95] = 4000
    expected = model.run(views)
    assert not caplog.text
    assert np.abs(model.run(defective) - expected).max() < 0.02 * expected.max() and "hot pixels" in caplog.text


@given(st.integers(0, 19), st.integers(0, 29), st.integers(0, 19), st.integers(0, 29))
def test_hot_pixel_correction_of_any_region_matches_full_read(row, column, top, left):
    series = simulate_camera(np.full((2, 3, 20, 30), 5.0))
    series[1, 2, row, column] = 900
    corrected = create_corrected_series(ArrayVolume(series), OFFSET)
    full, region = corrected.read(), (slice(2, 6), slice(top, 20), slice(left, 30))
    assert (full != series.reshape(6, 20, 30)).sum() == 1 and full.max() < 130
    assert np.array_equal(corrected.read(region), full[region])


def test_hot_pixel_detection_ignores_single_photons_and_bright_beads(kernels):
    rng = np.random.default_rng(0)
    for photon_rate, read_noise in ((0.0005, 0), (0.02, 0), (0.02, 0.01)):
        counts = 50 * (rng.poisson(photon_rate, (128, 128)) + rng.normal(0, read_noise, (128, 128)))
        assert not find_hot_pixels(counts, 0).replacements.size
    assert not find_hot_pixels(simulate_camera(1e6 * kernels[1, 3]), OFFSET).replacements.size


def test_relative_residual_of_permuted_or_misregistered_views_exceeds_limit(model, scene):
    views, psf = simulate_camera(scene[1]), model.task.calibration.psf
    shifted = views.copy()
    shifted[[1, 2]] = np.roll(views[[1, 2]], (2, -2), (1, 2))
    stacks = (views, views[[1, 0, 4, 3, 2]], shifted)
    matched, *mismatched = (psf.measure_residual(ArrayVolume(stack), OFFSET) for stack in stacks)
    assert matched < MAX_RELATIVE_RESIDUAL < min(mismatched)
    assert psf.measure_residual(ArrayVolume(simulate_camera(0 * scene[1])), OFFSET) is None


def test_model_with_invalid_calibration_is_rejected(model):
    with pytest.raises(JvsError, match="metadata is invalid"):
        Model(replace(model.metadata, calibration={"psf": {"kernels": "AAAA", "cell": 2}}), model.backend)


def test_evaluate_with_views_scores_reprojection(cli, kernels, scene):
    truth, photons = scene
    arrays = {"psf": kernels, "views": simulate_camera(photons), "true": truth, "flipped": truth[::-1]}
    for name, array in arrays.items():
        save_array(Path(f"{name}.tif"), array)
    save_array(Path("truncated.tif"), truth[:5])
    args = ("--views", "views.tif", "--psf", "psf.tif")
    scores = json.loads(cli("jvs-evaluate", "true.tif", *args, "--json").out)
    assert scores["misfit"] < 0.03 and scores["offset"] == pytest.approx(OFFSET, abs=0.1)
    assert "unexplained" in cli("jvs-evaluate", "flipped.tif", *args).err
    assert "give 7×96×96" in get_error_line(cli("jvs-evaluate", "truncated.tif", *args, status=1))
    assert "--psf" in get_error_line(cli("jvs-evaluate", "true.tif", *args[:2], status=2))
