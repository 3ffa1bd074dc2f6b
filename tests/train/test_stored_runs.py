"""Stored run directories must open and resume in every later release. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from jvs.runtime.results.saving import save_array
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.run_directory import RunDirectory
from jvs.train.lightfield.psf import read_psf
from jvs.train.registry import load_run
from tests.helpers import ROOT, compute_max_error, get_error_line, read_array

pytestmark = pytest.mark.usefixtures("fast_training")
FORMAT1, FORMAT2 = ROOT / "tests/stored/format1", ROOT / "tests/stored/format2"
INPUTS = {"tomogram": FORMAT1 / "tomogram.mrc", "lightfield": FORMAT1 / "views.tif"}


@pytest.mark.parametrize("task", INPUTS)
def test_format_2_run_loads_and_resumes_from_its_config(cli, task):
    with create_runtime_model(load_run(FORMAT2 / task)) as model:
        assert (
            compute_max_error(model.run(read_array(INPUTS[task])), np.load(FORMAT2 / f"{task}_run.npy").astype("f4"))
            < 0.02
        )
    shutil.copytree(FORMAT2 / task, "stored/format2/run")
    shutil.copytree(FORMAT1, "stored/format1")  # the inputs move with the run
    run = RunDirectory(Path("stored/format2/run"))
    config, (before, metadata) = run.read_config(), run.load_checkpoint("last")
    cli("jvs-train", task, "-o", run.path, "--resume", "--steps", metadata["step"] + 1)
    after, new_metadata = run.load_checkpoint("last")
    assert new_metadata["history"][:-1] == metadata["history"] and new_metadata["step"] == metadata["step"] + 1
    assert run.read_config() == config
    assert any(not torch.equal(before[key], after[key]) for key in before if "live" in key)


@pytest.mark.parametrize("name, task, steps", [("blindspot", "tomogram", 2), ("unrolled", "lightfield", 5)])
def test_format_1_run_without_last_checkpoint_resumes_from_best(cli, name, task, steps):
    shutil.copytree(FORMAT1 / name, "run")
    run = RunDirectory(Path("run"))
    best, row = run.load_checkpoint("best")
    cli("jvs-train", task, INPUTS[task], "-o", "run", "--resume", "--steps", steps + 1, "--rate", 1e-9)
    last, metadata = run.load_checkpoint("last")
    assert metadata["history"][0] == row and metadata["step"] == steps + 1
    torch.testing.assert_close({key: last[f"live.{key}"] for key in best}, best, atol=1e-6, rtol=0)
    assert Path("run/run.json").read_bytes() == (FORMAT1 / name / "run.json").read_bytes()


def test_format_1_resume_with_changed_recorded_value_is_rejected(cli):
    shutil.copytree(FORMAT1 / "unrolled", "run")
    shutil.copy(INPUTS["lightfield"], "other.tif")
    save_array(Path("flipped.tif"), read_psf(Path("run")).kernels[:, ::-1])
    views = INPUTS["lightfield"]
    for flags in (["other.tif"], [views, "--psf", "flipped.tif"], [views, "--seed", 1], [views, "--offset", 0]):
        assert "different" in get_error_line(cli("jvs-train", "lightfield", *flags, "-o", "run", "--resume", status=1))
    assert "specify them again" in get_error_line(cli("jvs-train", "lightfield", "-o", "run", "--resume", status=2))
    assert Path("run/psf.tif").read_bytes() == (FORMAT1 / "unrolled/psf.tif").read_bytes()
