"""Following the lenslet grid when it moves on the sensor."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from benchmarks.lenslet_drift import move_frame
from benchmarks.lenslets import render_point_image
from jvs.runtime import JvsError, Model
from jvs.runtime.tasks.lightfield.drift import DriftEstimator, GridMotion
from jvs.runtime.tasks.lightfield.lenslets import LensletGrid
from jvs.runtime.tasks.lightfield.raw_frames import create_lenslet_series
from jvs.runtime.tasks.lightfield.sensor import IntegralImage
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.evaluate.metrics import compute_correlation
from jvs.train.lightfield.lenslets.calibration import calibrate_from_flat
from jvs.train.lightfield.lenslets.optics import read_optics
from tests.helpers import ROOT, read_array
from tests.train.lenslet_frames import OFFSET, OPTICS, PITCH, make_flat_frame, make_specimen_frame

FRAME = OFFSET + make_specimen_frame()


@pytest.fixture(scope="module")
def extract_views(tmp_path_factory):
    path = tmp_path_factory.mktemp("flat") / "flat.tif"
    tifffile.imwrite(path, make_flat_frame())
    lenslets = calibrate_from_flat(path, OPTICS).lenslets
    return lambda *frames: create_lenslet_series(ArrayVolume(np.stack(frames)), lenslets, OFFSET, OFFSET)


def add_noise(frame, seed=0):
    return np.random.default_rng(seed).poisson(frame.clip(0)).astype(np.float32)


@settings(max_examples=15)
@given(st.floats(-0.45, 0.45), st.floats(-0.45, 0.45), st.floats(-1.5, 1.5))
def test_moved_frame_gives_its_motion_and_same_views(extract_views, y, x, degrees):
    stack = extract_views(add_noise(move_frame(FRAME, (PITCH * y, PITCH * x), degrees))).get_frame(0)
    measured = [stack.estimates.get(name, 0) for name in ("grid_shift_y", "grid_shift_x", "grid_rotation")]
    assert measured == pytest.approx([PITCH * y, PITCH * x, degrees], abs=0.3)
    views, expected = stack.read(), extract_views(FRAME).read()
    assert compute_correlation(views[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2]) > 0.98
    assert compute_correlation(views, expected) > 0.94  # The outer lenslets have partly left the sensor.


@pytest.mark.parametrize("point_count, seed", [(3, 1), (3, 11), (10, 0), (40, 1)])
@pytest.mark.parametrize("shift", [0, 3])
def test_sparse_points_on_large_sensor_give_true_motion(point_count, seed, shift):
    coefficients, length, rng = np.zeros((10, 2)), 130, np.random.default_rng(seed)
    coefficients[[0, 1, 4]] = (4.5, 4.5), (0, PITCH), (PITCH, 0)
    estimator = DriftEstimator(LensletGrid((PITCH * length,) * 2, (length, length), coefficients))
    photons, size = np.zeros((PITCH * length,) * 2), PITCH * 17
    for _ in range(point_count):
        image = render_point_image(OPTICS, 8 * (rng.integers(7) - 3), PITCH, 17)
        top, left = PITCH * rng.integers(0, length - 17, 2)
        photons[top + shift :, left:][:size, :size] += 1e5 * rng.lognormal() * image / image.sum()
    signal = IntegralImage(rng.poisson(photons) + rng.normal(0, 2, photons.shape))
    motion = estimator.estimate_motion(signal, 2, GridMotion())
    assert estimator.measure_displacement(motion + GridMotion(-shift)) < 0.04


def test_unmoved_frame_keeps_calibrated_grid(extract_views):
    assert extract_views(add_noise(FRAME)).get_frame(0).estimates == {}


def test_drift_beyond_one_lenslet_is_followed_across_dark_frames_in_any_order(extract_views):
    shifts = np.linspace(0, 1.3 * PITCH, 100)
    frames = [add_noise(move_frame(FRAME, (0, shift)), seed) for seed, shift in enumerate(shifts)]
    frames[31:33] = add_noise(0 * FRAME + OFFSET + 2), 0 * FRAME
    series = extract_views(*frames)
    last = series.get_frame(99).estimates
    assert last["grid_shift_x"] == pytest.approx(shifts[-1], abs=0.2)
    series = extract_views(*frames)
    estimates = [series.get_frame(index).estimates for index in range(100)]
    assert estimates[-1] == last and estimates[31] == estimates[32] == estimates[16]


@pytest.mark.parametrize(
    "make_frame",
    [
        lambda: ndimage.gaussian_filter(FRAME, PITCH / 2),
        lambda: 0 * FRAME + 5000,
        lambda: OFFSET + ndimage.gaussian_filter(FRAME, PITCH / 2) ** 2 / 2e5,
        lambda: ndimage.zoom(FRAME, 1.1)[:200, :200],
        lambda: move_frame(FRAME, (0, 0), 8),
    ],
)
def test_illuminated_frame_without_calibrated_grid_is_rejected(extract_views, make_frame):
    with pytest.raises(JvsError, match=r"frame 1: no grid of lenslets with the calibrated pitch of 10\.00"):
        extract_views(FRAME, add_noise(make_frame())).read()


def test_stored_model_follows_drift_and_reports_it():
    model = Model.load(ROOT / "tests/stored/format2/lenslets", precision="fp32")
    result = model.run_inference(move_frame(FRAME, (3, -2)))
    assert (result.estimates["grid_shift_y"], result.estimates["grid_shift_x"]) == pytest.approx((3, -2), abs=0.2)
    assert compute_correlation(result.array, model.run(FRAME)) > 0.98


@pytest.mark.parametrize("name", ["vesicle", "antleg"])
def test_real_frame_is_unmoved_until_it_is_shifted(data, name):
    directory = data / "lightfield/lenslet" / name
    lenslets = calibrate_from_flat(next(directory.glob("flat.*")), read_optics(directory / "optics.toml")).lenslets
    frame = read_array(next(directory.glob("raw.*")))[0]
    series = create_lenslet_series(ArrayVolume(np.stack([frame, move_frame(frame, (4, -6), 0.2)])), lenslets, 50, 50)
    unmoved, moved = series.get_frame(0), series.get_frame(1)
    assert unmoved.estimates == {} and moved.estimates["grid_rotation"] == pytest.approx(0.2, abs=0.03)
    assert compute_correlation(moved.read(), unmoved.read()) > 0.99
