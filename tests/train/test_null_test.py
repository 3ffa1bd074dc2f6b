"""jvs-evaluate's null test and agreement map, with the bundled models."""

import json
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from tests.helpers import assert_valid_mrc, get_error_line, read_array, write_context_model

CENTRES = (np.array([16, 16]), np.array([14, 14]), np.array([12, 34]))


@pytest.fixture(autouse=True)
def _input_volumes(write):
    impulses = np.zeros((32, 56, 47), np.float32)
    impulses[CENTRES] = 1
    particles = gaussian_filter(impulses, 3)
    even, odd = (
        np.random.default_rng(0).standard_normal((2, *impulses.shape), np.float32) - 3 * particles / particles.max()
    )
    for name, volume in {"a": even, "t_even": even, "t_odd": odd}.items():
        write(f"{name}.mrc", volume)


@pytest.mark.parametrize("options", [(), ("--restore",)])
def test_result_alone_is_tested_with_its_bundled_model(cli, options):
    cli("jvs-infer", "a.mrc", "-o", "r.mrc", *options)
    summary = json.loads(cli("jvs-evaluate", "r.mrc", "--json", "--report", "r.png").out)["null_test"]
    assert summary["feature_count"] == 2 and summary["median_feature_contrast"] > summary["max_null_contrast"] > 0
    with Image.open("r.png") as image:
        assert (np.asarray(image) == (255, 140, 0)).all(axis=-1).any()  # the outline's colour


def test_null_test_needs_model_and_input_that_reproduce_result(cli):
    cli("jvs-infer", "a.mrc", "-o", "r.mrc", "--model", write_context_model(), "--strength", 0.2)
    assert "--model" in get_error_line(cli("jvs-evaluate", "r.mrc", status=2))
    arguments = ("jvs-evaluate", "r.mrc", "--model", "margin.onnx", "--strength", 0.2)
    assert "significant features: 2" in cli(*arguments).out
    assert "differs by" in cli(*arguments, "--noisy", "t_odd.mrc").err
    get_error_line(cli(*arguments, "--no-null-test", status=2))


def test_untagged_result_omits_null_test_with_reason(cli, write):
    write("r.mrc", gaussian_filter(read_array("a.mrc"), 2))
    metrics = json.loads(cli("jvs-evaluate", "r.mrc", "--noisy", "a.mrc", "--report", "r.png", "--json").out)
    assert "null_test" not in metrics and "no provenance tag" in metrics["withheld"]["null_test"]


def test_agreement_map_is_high_only_at_particles_and_replaces_no_file(cli):
    cli("jvs-infer", "t_even.mrc", "-o", "r.mrc")
    arguments = ("jvs-evaluate", "r.mrc", "--no-null-test", "--agreement")
    cli(*arguments, "map.mrc")
    assert_valid_mrc("map.mrc")
    with mrcfile.open("map.mrc") as file:
        assert file.data.shape == (32, 56, 47) and file.voxel_size.x == 10
        assert abs(file.data[:, 40:].mean()) < 0.2
        assert file.data[CENTRES].min() > 0.9 and file.data[:, 40:].max() < 0.8
    assert not list(Path().glob(".jvs-*"))
    assert "--overwrite" in get_error_line(cli(*arguments, "a.mrc", status=1))
    assert "never overwritten" in get_error_line(cli(*arguments, "t_odd.mrc", "--overwrite", status=1))
    assert "suffix" in get_error_line(cli(*arguments, "map.png", status=2))


def test_default_agreement_map_is_reused_excluded_from_batches_and_kept_if_edited(cli):
    cli("jvs-infer", "t_even.mrc", "-o", "r.mrc")
    arguments, path = ("jvs-evaluate", "r.mrc", "--no-null-test", "--json"), Path("r_agreement.mrc")
    assert "agreement_map" not in json.loads(cli(*arguments, "--no-agreement").out) and not path.exists()
    assert json.loads(cli(*arguments).out)["agreement_map"] == str(path)
    assert read_array(path)[CENTRES].min() > 0.9
    modification_time = path.stat().st_mtime_ns
    cli(*arguments)
    assert path.stat().st_mtime_ns == modification_time
    cli("jvs-infer", ".", "-o", "batch")
    assert sorted(each.name for each in Path("batch").iterdir()) == ["a.mrc", "t.mrc"]
    shutil.copy("a.mrc", path)
    assert "--overwrite" in json.loads(cli(*arguments).out)["withheld"]["agreement_map"]
    assert path.read_bytes() == Path("a.mrc").read_bytes()
    cli(*arguments, "--overwrite")
    assert read_array(path)[CENTRES].min() > 0.9


def test_agreement_map_needs_independent_halves(cli):
    arguments = ("jvs-evaluate", "t_odd.mrc", "--agreement", "map.mrc")
    assert "--even" in get_error_line(cli(*arguments, status=2))
    shutil.copy("a.mrc", "b.mrc")
    metrics = json.loads(cli(*arguments, "--even", "a.mrc", "--odd", "b.mrc", "--json").out)
    assert "correlate at every" in metrics["withheld"]["agreement_map"] and not Path("map.mrc").exists()
