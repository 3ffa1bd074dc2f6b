"""Validation that prevents a wrong or lost result with exit status 0."""

import json
import os
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin
from scipy import ndimage

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.volumes import open_volume
from tests.helpers import ROOT, create_function_model, get_error_line, list_relative_paths, read_array

TABLE = "data_global\nloop_\n_rlnTomoName\n_rlnTomoReconstructedTomogram\nTS T/rec.mrc\n"


def create_noise(seed, shape=(12, 24, 24)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


EVEN, ODD = create_noise(0), create_noise(1)
INVALID_HALVES = {
    "even half is constant": (0 * EVEN, 0 * ODD),
    "odd half is constant": (EVEN, 0 * ODD + 3),
    "differ in scale": (EVEN, 1000 * ODD),
    "share their noise": (EVEN, (EVEN + ODD) / 2),
    "the whole tomogram": (EVEN + ODD, ODD),
}


@pytest.mark.parametrize("message", INVALID_HALVES)
def test_invalid_halves_are_rejected_by_command_python_and_training(cli, write, message):
    even, odd = INVALID_HALVES[message]
    write("d/t.mrc", EVEN + ODD), write("d/even/t.mrc", even), write("d/odd/t.mrc", odd)
    assert message in cli("jvs-infer", "d", "-o", "out", status=1).err and not list_relative_paths("out")
    with pytest.raises(JvsError, match=message):
        create_function_model().run(even, odd)
    halves = ["--even", "d/even/t.mrc", "--odd", "d/odd/t.mrc"]
    assert message in get_error_line(cli("jvs-train", "tomogram", *halves, "-o", "run", "--steps", 1, status=1))


@pytest.mark.parametrize("noise_std", [0.02, 0.3, 3])
def test_independent_halves_are_accepted_at_any_noise_level(sample, noise_std):
    even, odd = (sample[0] + noise_std * sample[0].std() * create_noise(seed, sample[0].shape) for seed in (2, 3))
    np.testing.assert_allclose(create_function_model().run(even, odd), (even + odd) / 2, atol=1e-6)


def test_denoise_file_never_overwrites_full_volume_of_pair(write):
    write("t.mrc", EVEN + ODD), write("t_even.mrc", EVEN), write("t_odd.mrc", ODD)
    with pytest.raises(JvsError, match="never overwritten"):
        denoise_file("t_even.mrc", "t.mrc", odd="t_odd.mrc", model=create_function_model(), overwrite=True)
    assert np.array_equal(read_array("t.mrc"), EVEN + ODD)


@pytest.mark.parametrize("arguments", ["--even even/t.mrc --odd odd/t.mrc -o t.mrc", ". -o ."])
def test_pair_output_at_full_volume_path_is_recomputed_when_halves_change(cli, write, arguments):
    results = []
    for scale in (1, 5):
        write("even/t.mrc", scale * EVEN), write("odd/t.mrc", scale * ODD)
        cli("jvs-infer", *arguments.split())
        results.append(read_array("t.mrc"))
    assert results[1].std() == pytest.approx(5 * results[0].std(), rel=0.05)
    assert json.loads(cli("jvs-infer", *arguments.split(), "--json").out)["status"] == "skipped"


@pytest.mark.parametrize("suffix", ["mrc", "tif", "ome.tif", "zarr"])
def test_output_of_other_mode_requires_overwrite(cli, write, suffix):
    command = ["jvs-infer", write("a.mrc", EVEN), "-o", f"r.{suffix}"]
    cli(*command)
    denoised = read_array(f"r.{suffix}")
    assert "is a denoised result" in cli(*command, "--restore", status=1).err
    assert np.array_equal(read_array(f"r.{suffix}"), denoised)
    cli(*command, "--restore", "--overwrite")
    cli(*command, "--restore", "--strength", 0.5)
    assert "is a restored result" in cli(*command, status=1).err


def test_other_input_with_same_fingerprint_is_recomputed_and_moved_input_is_not():
    model = create_function_model()
    for seed, name in enumerate(("a.tif", "b.tif")):
        volume = create_noise(seed, (8, 130, 130))
        volume[0] = 0
        tifffile.imwrite(name, volume, imagej=True, metadata={"axes": "ZYX"})
        os.utime(name, (1e9, 1e9))
        assert denoise_file(name, "r.tif", model=model).status == "done"
    assert np.array_equal(read_array("r.tif"), volume)
    assert denoise_file(Path("b.tif").rename("c.tif"), "r.tif", model=model).status == "skipped"


def test_zarr_result_with_truncated_chunk_is_not_current(write):
    denoise_file(write("a.mrc", EVEN), "r.zarr", model=create_function_model())
    chunk = Path("r.zarr/0/0/0/0")
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(JvsError, match="lost parts"):
        denoise_file("a.mrc", "r.zarr", model=create_function_model())


def test_evaluation_report_preserves_edited_preview(cli, write):
    cli("jvs-infer", write("a.mrc", EVEN), "--preview")
    preview_path = Path("a_denoised.mrc.png")
    with Image.open(preview_path) as image:
        metadata = PngImagePlugin.PngInfo()
        for key, value in image.text.items():
            metadata.add_text(key, value)
        image.rotate(180).save(preview_path, pnginfo=metadata)
    edited = preview_path.read_bytes()
    assert "--overwrite" in get_error_line(cli("jvs-evaluate", "a_denoised.mrc", "--report", preview_path, status=1))
    assert preview_path.read_bytes() == edited


def test_explicit_output_of_another_input_is_excluded_in_any_mode(cli, write):
    cli("jvs-infer", write("a.mrc", EVEN))
    cli("jvs-infer", "a.mrc", "a_denoised.mrc", "--restore")
    assert list_relative_paths() == ["a.mrc", "a_denoised.mrc", "a_restored.mrc"]


@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_directory_scan_excludes_segmentation_but_not_sparse_counts(cli, write, dtype):
    labels = np.digitize(ndimage.gaussian_filter(create_noise(0, (24, 48, 48)), 3), [0.02, 0.05])
    write("d/labels.mrc", labels.astype(dtype))
    write("d/counts.mrc", np.random.default_rng(0).poisson(0.1, labels.shape).astype(dtype))
    assert "labels.mrc: excluded (a segmentation" in cli("jvs-infer", "d", "-o", "out").err
    assert list_relative_paths("out") == ["counts.mrc"]


@pytest.mark.parametrize("is_relion_project", [False, True])
def test_star_file_never_reads_tomogram_of_current_project(cli, write, monkeypatch, is_relion_project):
    for project, value in (("A", 1), ("B", 2)):
        write(f"{project}/T/rec.mrc", np.full((4, 6, 6), value, np.float32))
    Path("B/T/tomograms.star").write_text(TABLE)
    if is_relion_project:
        Path("B/default_pipeline.star").touch()
    monkeypatch.chdir("A")
    printed = cli("jvs-infer", "../B/T/tomograms.star", "-o", "../B/out", status=0 if is_relion_project else 1)
    if is_relion_project:
        assert (read_array("../B/out/tomograms/rec_TS.mrc") == 2).all()
    else:
        assert "exists in both . and" in get_error_line(printed)


def test_star_result_path_resolves_from_project_behind_symlink(cli, write):
    write("project/T/rec.mrc", np.ones((4, 6, 6), np.float32))
    Path("project/T/tomograms.star").write_text(TABLE)
    Path("home/user").mkdir(parents=True)
    Path("home/user/link").symlink_to(Path("project").resolve())
    cli("jvs-infer", "home/user/link/T/tomograms.star", "-o", "out")
    assert Path("project", Path("out/tomograms.star").read_text().split()[-1]).is_file()


@pytest.mark.parametrize("option", ["--contrast dark", "--beam-axis x", "--tilt-axis z"])
def test_lightfield_model_rejects_tomogram_option(cli, option):
    views, model = ROOT / "tests/stored/format1/views.tif", ROOT / "tests/stored/format2/lightfield.onnx"
    printed = cli("jvs-infer", views, "--model", model, "-o", "r.tif", *option.split(), status=2)
    assert "for tomogram models" in get_error_line(printed)


@pytest.mark.parametrize("scale", [1e60, 1e-42])
def test_values_outside_float32_range_are_rejected(model, scale):
    with pytest.raises(JvsError, match="float32's range"):
        model.run(scale * EVEN.astype(np.float64))


def test_halves_with_different_frame_counts_are_rejected():
    with pytest.raises(JvsError, match="number of frames"):
        create_function_model().run(EVEN.reshape(2, 6, 24, 24), ODD)


@pytest.mark.parametrize("suffix", ["tif", "ome.tif"])
def test_miniswhite_tiff_keeps_its_displayed_polarity(suffix):
    volume = (128 + 20 * EVEN).astype(np.uint8)
    tifffile.imwrite("a.tif", volume, photometric="miniswhite")
    with tifffile.TiffFile(denoise_file("a.tif", f"r.{suffix}", model=create_function_model()).output) as result:
        assert result.pages.first.photometric.name == "MINISWHITE" and np.array_equal(result.asarray(), volume)


def test_negative_imagej_spacing_gives_its_magnitude():
    metadata = {"axes": "ZYX", "spacing": -3.0, "unit": "um"}
    tifffile.imwrite("a.tif", EVEN, imagej=True, resolution=(2, 2), metadata=metadata)
    with open_volume(Path("a.tif")) as volume:
        assert volume.geometry.voxel_size == pytest.approx((3e4, 5e3, 5e3))


def test_mrc_without_cell_depth_takes_voxel_size_of_x(write):
    with mrcfile.open(write("a.mrc", EVEN, voxel_size=13.5), "r+") as file:
        file.header.cella.z = 0
    with open_volume(Path("a.mrc")) as volume:
        assert volume.geometry.voxel_size == pytest.approx((13.5,) * 3)


def test_inspect_reads_model_of_run_directory(cli):
    assert json.loads(cli("jvs-export", "inspect", ROOT / "tests/stored/format2/lenslets").out)["task"] == "lightfield"
