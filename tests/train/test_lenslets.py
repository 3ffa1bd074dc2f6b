"""Raw lenslet frames: optics file, calibration, PSF, and end-to-end reconstruction."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.lenslet_data import load_capture
from benchmarks.lenslet_drift import move_frame
from benchmarks.lenslets import render_point_image
from jvs.runtime import JvsError
from jvs.runtime.batch.inputs import find_sources
from jvs.runtime.batch.jobs import denoise_file
from jvs.runtime.tasks.lightfield.lenslets import LensletGrid
from jvs.runtime.tasks.lightfield.sensor import IntegralImage
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.run_directory import RunDirectory
from jvs.train.evaluate.metrics import compute_correlation
from jvs.train.lightfield.lenslets.calibration import calibrate_from_flat, calibrate_from_frames
from jvs.train.lightfield.lenslets.grid import find_grid
from jvs.train.lightfield.lenslets.optics import read_optics
from jvs.train.lightfield.lenslets.wave import (
    compute_lenslet_kernels,
    compute_lenslet_responses,
    compute_midpoints,
    compute_sensor_intensity,
)
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.reprojection import score_volume
from jvs.train.lightfield.training import LightfieldTraining
from jvs.train.registry import load_run, load_training_task
from tests.helpers import ROOT, get_error_line, read_array
from tests.train.lenslet_frames import (
    HEXAGONAL_BASIS,
    OFFSET,
    OPTICS,
    PITCH,
    SQUARE_BASIS,
    make_flat_frame,
    make_point_frame,
    make_specimen_frame,
    write_optics,
)


def get_centres(grid):
    """Return (rows, columns, 2), in pixels."""
    return grid.centres[..., None].view(float)


@settings(max_examples=15)
@given(st.floats(8, 20), st.floats(-3, 3), st.floats(0, 8), st.floats(0, 8))
def test_find_grid_at_any_pitch_rotation_and_origin_locates_centres(pitch, degrees, top, left):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    basis = pitch * np.array([(cosine, sine), (-sine, cosine)])
    shading = np.linspace(0.5, 1, 300, dtype=np.float32)
    grid = find_grid(make_flat_frame(basis, (top, left), (260, 300)) * shading)
    centres = get_centres(grid)
    indices = (centres - (top, left)) @ np.linalg.inv(basis)
    assert np.abs(indices - np.rint(indices)).max() < 0.04 and grid.pitch == pytest.approx(pitch, rel=2e-3)
    assert np.array_equal(np.rint(indices - indices[0, 0]), np.moveaxis(np.indices(grid.shape), 0, -1))
    assert centres.min() > pitch / 2 - 1 and grid.shape[0] > 260 / pitch - 5


def test_integral_image_returns_mean_over_square():
    coefficients = np.zeros((10, 2))
    coefficients[[0, 1, 4]] = (4.5, 4.5), (0, 10), (10, 0)
    image = np.random.default_rng(0).random((20, 30))
    points = LensletGrid((20, 30), (2, 3), coefficients).to_points(np.array([(0.125, -0.375)]))
    views = IntegralImage(image).average_squares(points, 2.5)
    expected = image.repeat(2, 0).repeat(2, 1).reshape(2, 20, 3, 20)[:, 10:15, :, :5].mean(axis=(1, 3))
    np.testing.assert_allclose(views[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "make_frame, message",
    [
        (lambda: np.random.default_rng(0).poisson(1000, (200, 200)), "no grid"),
        (lambda: np.full((200, 200), 7), "no grid"),
        (lambda: np.ones((4, 4)), "no grid"),
        (lambda: make_flat_frame().mean(axis=0) + np.zeros((200, 1)), "no grid"),
        (lambda: make_flat_frame(PITCH * HEXAGONAL_BASIS), "hexagonal"),
        (lambda: make_flat_frame(np.diag([10, 11])), "square"),
        (lambda: make_flat_frame(np.array([(9.7, 2.4), (-2.4, 9.7)])), "rotated by 14°"),
        (lambda: make_flat_frame(12 * SQUARE_BASIS), "pitch is 12.00 pixels, but .* is 10.00"),
        (make_specimen_frame, "specimen.* omit --flat"),
    ],
)
def test_calibration_with_invalid_flat_frame_is_rejected(make_frame, message):
    tifffile.imwrite("flat.tif", make_frame().astype(np.float32), photometric="minisblack")
    with pytest.raises(JvsError, match=f"flat.tif: .*{message}"):
        calibrate_from_flat(Path("flat.tif"), OPTICS)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"slices": None}, "missing keys: slices"),
        ({"na": 1}, "unknown key 'na'"),
        ({"slices": 2.5}, "must be an integer"),
        ({"slices": 10**9}, "must be an integer"),
        ({"pixel_um": "true"}, "pixel_um must be a positive number"),
        ({"pixel_um": "nan"}, "pixel_um must be a positive number"),
        ({"pixel_um": "6,5"}, "not TOML"),
        ({"wavelength_um": 510}, "in µm"),
        ({"medium_index": 0.4}, "below medium_index"),
        ({"magnification": 10}, "1.88 lenslets wide"),
        ({"depth_step_um": 800}, "lower slices or depth_step_um"),
        ({"depth_centre_um": -900}, "move depth_centre_um"),
        ({"depth_centre_um": "inf"}, "depth_centre_um must be a finite number"),
        ({"voxels_per_lenslet": 3}, "must be 1 or 2"),
    ],
)
def test_read_optics_with_invalid_value_is_rejected(overrides, message):
    assert read_optics(write_optics()) == OPTICS
    with pytest.raises(JvsError, match=f"optics.toml.*{message}"):
        read_optics(write_optics(**overrides))


def test_off_centre_kernels_equal_same_depths_of_centred_kernels():
    angles, optics = np.array([(0, 0), (0.2, -0.2)]), replace(OPTICS, voxels_per_lenslet=1)
    centred = compute_lenslet_kernels(optics, angles, 0.2)[:, 2:]
    off_centre = compute_lenslet_kernels(replace(optics, slices=3, depth_centre_um=8), angles, 0.2)
    np.testing.assert_allclose(off_centre, centred / centred.sum(axis=(1, 2, 3), keepdims=True), atol=1e-6)


def test_subdivided_projection_matches_lenslet_responses_and_has_adjoint():
    angles = np.array([(0, 0), (0.2, -0.2)])
    responses, kernels = (
        compute(OPTICS, angles, 0.2) for compute in (compute_lenslet_responses, compute_lenslet_kernels)
    )
    projector, volume = FftProjector(kernels, (40, 40), view_bin_size=2), torch.zeros(5, 40, 40)
    volume[0, 20, 21] = 1
    views, radius = projector.project(volume), responses.shape[-1] // 4
    window = slice(2 * (10 - radius), 2 * (11 + radius), 2)
    assert compute_correlation(views.numpy()[:, window, window], responses[:, 0, 1::2, ::2]) > 0.99
    weights = torch.rand(views.shape, generator=torch.Generator().manual_seed(0))
    assert float(projector.back_project(weights)[0, 20, 21]) == pytest.approx(float((views * weights).sum()), rel=1e-3)


def test_calibration_from_specimen_matches_flat_frame():
    frame = OFFSET + move_frame(make_specimen_frame(), (2, -3), 1)
    tifffile.imwrite("series.tif", np.stack([0 * frame + OFFSET, frame]), photometric="minisblack")
    sources = find_sources(["series.tif"], is_tomogram=False, include_images=True)
    grid = calibrate_from_frames(sources, replace(OPTICS, pixel_um=6.15)).lenslets.grid
    expected = find_grid(move_frame(make_flat_frame(), (2, -3), 1))
    assert np.abs(get_centres(grid) - get_centres(expected)).max() < 0.06 * PITCH
    for pixel_um in (3, 5, 12):
        with pytest.raises(JvsError, match=r"series\.tif: the frames show no square grid"):
            calibrate_from_frames(sources, replace(OPTICS, pixel_um=pixel_um))


def test_sensor_intensity_at_any_depth_and_sensor_distance_conserves_energy():
    for optics in (OPTICS, replace(OPTICS, sensor_distance_um=1100)):
        energies = [
            compute_sensor_intensity(optics, depth, compute_midpoints(48), np.arange(-12, 13.0)).sum()
            for depth in (-16, 8, 24)
        ]
        assert np.ptp(energies) < 0.03 * np.mean(energies)


@pytest.mark.parametrize(
    "name, depth, samples_per_lenslet, pitch", [("vesicle", 8, 16, 15.40), ("antleg", 108, 15, 27.555)]
)
def test_calibration_of_real_microscopes_matches_published_pitch_and_psf(data, name, depth, samples_per_lenslet, pitch):
    directory = data / "lightfield/lenslet" / name
    optics = read_optics(directory / "optics.toml")
    assert calibrate_from_flat(next(directory.glob("flat.*")), optics).lenslets.grid.pitch == pytest.approx(
        pitch, abs=0.02
    )
    assert (
        compute_correlation(
            render_point_image(optics, depth, samples_per_lenslet, 31), read_array(directory / "point_images.tif")[0]
        )
        > 0.99
    )


@pytest.mark.usefixtures("data")
def test_misfit_of_real_frame_warns_only_for_misordered_views():
    views, psf = load_capture("vesicle")
    with create_runtime_model(LightfieldTraining(psf=psf).build_network()) as model:
        correct, misordered = (
            score_volume(model.run(stack, offset=0), stack, psf).warnings for stack in (views, np.roll(views, 1, 0))
        )
    assert not correct and "unexplained" in misordered[0]


def test_raw_frames_train_and_reconstruct_end_to_end(cli, fast_training):
    points = [(0, 6, 12), (3, 11, 8)]
    frames = np.stack([make_point_frame(OPTICS.depths_um[z], row, column) for z, row, column in points])
    frames[1, 33, 44] = 60000
    Image.fromarray(frames[0]).save("raw.png")
    tifffile.imwrite("series.tif", frames, imagej=True, metadata={"axes": "TYX", "finterval": 0.5})
    tifffile.imwrite("flat.tif", make_flat_frame(origin=(4.5, 4.5)))
    tifffile.imwrite("dark.tif", frames[0, :50, :50] + 60)
    tifffile.imwrite("small.tif", frames[0, 1:])
    args = ("--flat", "flat.tif", "--optics", write_optics(), "-o", "run", "--steps", 1, "--width", 2)
    assert "199×200 pixels" in get_error_line(cli("jvs-train", "lightfield", "small.tif", *args, status=1))
    output = cli("jvs-train", "lightfield", "raw.png", *args, "--dark", "dark.tif", "--simulated", 0)
    assert "using the level between the lenslets as the offset" in output.err and Path("run/grid.png").exists()
    cli("jvs-train", "lightfield", "-o", "run", "--resume", "--steps", 2)
    tifffile.imwrite("flat.tif", make_flat_frame(origin=(5, 4.5)))
    assert "different --flat" in get_error_line(cli("jvs-train", "lightfield", *args, "--resume", status=1))

    run = RunDirectory(Path("run"))
    fields = json.loads(json.dumps(load_training_task(run).get_metadata_fields(run.read_config())))
    with create_runtime_model(load_run(run.path), voxel_size=run.read_config().voxel_size, **fields) as model:
        single, series = denoise_file("raw.png", model=model), denoise_file("series.tif", model=model)
        assert np.array_equal(model.run(frames[0]), tifffile.imread("raw_denoised.tif"))
        volumes = tifffile.imread("series_denoised.tif")
        assert np.array_equal(model.run(frames), volumes)
        with pytest.raises(JvsError, match="calibrated on 200×200"):
            denoise_file("small.tif", model=model)
    assert single.findings["offset"] == pytest.approx(OFFSET, abs=10) and "hot pixels" in series.notes[0]
    grid = model.task.calibration.lenslets.grid
    first_index = np.rint(get_centres(grid)[0, 0] / PITCH - 0.45)
    assert volumes.shape[2:] == tuple(2 * length for length in grid.shape)
    for volume, point in zip(volumes, points):
        peak = np.unravel_index(volume.argmax(), volume.shape) // np.array([1, 2, 2])
        assert np.array_equal(peak + np.r_[0, first_index], point)
    assert "residual" in cli("jvs-evaluate", "raw_denoised.tif", "--views", "raw.png", "--psf", "run").out
    shutil.copy("optics.toml", "run/lenslets.json")
    with pytest.raises(JvsError, match="no longer the calibration"):
        load_run(run.path)


def test_raw_frames_without_flat_train_at_one_voxel_per_lenslet_and_resume(cli, fast_training):
    tifffile.imwrite("raw.tif", OFFSET + make_specimen_frame())
    arguments = ("jvs-train", "lightfield", "raw.tif", "--optics", "optics.toml", "--simulated", 0, "-o")
    write_optics(voxels_per_lenslet=1)
    assert "pitch 10.00" in cli(*arguments, "run", "--steps", 1, "--width", 2).err
    write_optics()
    cli(*arguments, "run", "--steps", 2, "--resume")
    cli(*arguments, "tuned", "--steps", 1, "--init", "run")
    assert RunDirectory(Path("tuned")).read_config().voxel_size == (80000, 30000, 30000)
    write_optics(voxels_per_lenslet=2)
    assert "voxels_per_lenslet = 1" in get_error_line(cli(*arguments, "other", "--init", "run", status=1))


def test_png_in_colour_or_truncated_is_rejected():
    Image.new("RGB", (8, 8)).save("colour.png")
    Image.fromarray(make_point_frame(0, 5, 5)).save("complete.png")
    Path("truncated.png").write_bytes(Path("complete.png").read_bytes()[:999])
    Path("empty.png").touch()
    for name, message in (("colour", "colour"), ("truncated", "corrupt"), ("empty", "corrupt")):
        with pytest.raises(JvsError, match=message):
            read_array(f"{name}.png")


def test_png_directory_input_excludes_previews(cli):
    run_directory = ROOT / "tests/stored/format2/lenslets"
    Path("frames").mkdir()
    for name in ("a.png", "b.PNG"):
        shutil.copy(run_directory.with_suffix(".png"), f"frames/{name}")
    for status in ("done", "skipped"):
        output = cli("jvs-infer", "frames", "--model", run_directory, "--preview", "--json")
        assert [json.loads(line)["status"] for line in output.out.splitlines()] == [status] * 2
    assert read_array("frames/a_denoised.tif").any()
    assert "no volumes found" in cli("jvs-infer", "frames/*.PNG", status=1).err
