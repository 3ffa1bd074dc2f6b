"""Every input and flag of jvs-train is either used or rejected."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from jvs.runtime import settings
from jvs.runtime.results.saving import save_array
from jvs.train.core.devices import open_distributed_context
from jvs.train.core.run_directory import RunDirectory
from tests.helpers import ROOT, get_error_line

pytestmark = pytest.mark.usefixtures("fast_training")
FORMAT1 = ROOT / "tests/stored/format1"
ONE_STEP = ("--init", "scratch", "--steps", 1, "-o", "run")


def read_input_filenames(directory="run"):
    return [
        [Path(file.path).name for file in record.files] for record in RunDirectory(Path(directory)).read_config().inputs
    ]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("tomogram", "no input volumes"),
        ("tomogram a.mrc --even a.mrc", "--odd"),
        ("tomogram a.mrc --edge sobel", "--edge"),
        ("tomogram a.mrc --published", "--published"),
        ("tomogram a.mrc --method blindspot --edge-threshold 1", "--edge-threshold"),
        ("tomogram a.mrc --edge-threshold 0", "--edge-threshold"),
        ("tomogram a.mrc --size default --method recorrupt", "--size"),
        ("tomogram a.mrc --method blindspot --edge none --edge-threshold 1", "--edge-threshold"),
        ("tomogram a.mrc --method blindspot --edge-threshold nan", "--edge-threshold"),
        ("tomogram a.mrc --method blindspot --size paper --init STORED/blindspot", "--size"),
        ("tomogram a.mrc --method blindspot --init STORED/fast", "blind-spot network"),
        ("tomogram a.mrc --method halves", "has none"),
        ("tomogram a.mrc --mask m.mrc --mask m.mrc", "2 masks"),
        ("tomogram a.mrc --init scratch --init STORED/fast", "--init"),
        ("tomogram a.mrc --rate inf", "--rate"),
        ("tomogram a.mrc --minutes nan", "--minutes"),
        ("tomogram a.mrc --device tpu", "--device"),
        ("lightfield v.tif", "--psf"),
        ("lightfield v.tif --psf p.tif --psf p.tif", "--psf"),
        ("lightfield v.tif --psf p.tif --preset fast --init STORED/unrolled", "--preset"),
        ("lightfield v.tif --psf p.tif --width 4 --init STORED/unrolled", "--width"),
        ("lightfield v.tif --psf p.tif --split 0,1", "--split"),
        ("lightfield v.tif --psf p.tif --fusion max", "--fusion"),
        ("lightfield v.tif --psf p.tif --preset paper --width 2 --simulated 0", "--simulated"),
        ("lightfield v.tif --psf p.tif --preset paper --split 0,9", "split"),
        ("lightfield v.tif --psf p.tif --simulated nan", "--simulated"),
        ("lightfield v.tif --psf p.tif --offset 1 --dark v.tif", "--dark"),
        ("lightfield v.tif --flat v.tif", "--optics"),
        ("lightfield v.tif --psf p.tif --flat v.tif --optics o.toml", "--psf"),
        ("lightfield v.tif --psf p.tif --offset inf", "--offset"),
        ("lightfield v.tif --psf p.tif --voxel-size 1 nan 1", "--voxel-size"),
    ],
)
def test_train_with_invalid_or_unused_flag_is_usage_error(cli, write, make_noise, kernels, arguments, message):
    write("a.mrc", make_noise()), write("m.mrc", make_noise())
    save_array(Path("v.tif"), make_noise((5, 32, 32))), save_array(Path("p.tif"), kernels)
    arguments = [argument.replace("STORED", str(FORMAT1)) for argument in arguments.split()]
    assert message in get_error_line(cli("jvs-train", *arguments, "-o", "run", status=2))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("flat.mrc", "constant"),
        ("nan.mrc", "NaN"),
        ("missing.mrc", "No such file"),
        ("missing.mrc --even a.mrc --odd b.mrc", "No such file"),
        ("a.mrc --mask flat.mrc", "mask is empty"),
        ("--even a.mrc --odd a.mrc", "same volume"),
        ("a.mrc --init a.mrc", "neither an ONNX"),
    ],
)
def test_train_with_invalid_input_prints_one_line_and_creates_no_run(cli, write, make_noise, arguments, message):
    with pytest.warns(RuntimeWarning):
        for name, factor in {"a": 1, "b": 1, "flat": 0, "nan": np.nan}.items():
            write(f"{name}.mrc", factor * make_noise())
    assert message in get_error_line(cli("jvs-train", "tomogram", *arguments.split(), "-o", "run", status=1))
    assert not Path("run").exists()


def test_train_in_directory_with_conflicting_files_is_rejected(cli, write, make_noise):
    Path("run").mkdir(), Path("run/loss.png").write_text("mine")
    output = cli("jvs-train", "tomogram", write("a.mrc", make_noise()), *ONE_STEP, "--resume", status=1)
    assert "would replace" in get_error_line(output) and Path("run/loss.png").read_text() == "mine"


def test_train_with_volumes_and_pairs_uses_all(cli, write, make_noise):
    x, y, e, o, f, p = (write(f"{name}.mrc", make_noise()) for name in "xyeofp")
    output = cli("jvs-train", "tomogram", x, y, "--even", e, "--odd", o, "--even", f, "--odd", p, *ONE_STEP)
    assert read_input_filenames() == [["x.mrc"], ["y.mrc"], ["e.mrc", "o.mrc"], ["f.mrc", "p.mrc"]]
    assert "x.mrc has no halves" in output.err


def test_train_on_directory_excludes_binned_copies(cli, write, make_noise):
    for name in ("t_Vol", "t_EVN_Vol", "t_ODD_Vol"):
        write(f"d/{name}.mrc", make_noise())
    write("d/t_2ND_Vol.mrc", make_noise(), voxel_size=20)
    assert "t_2ND_Vol.mrc: excluded" in cli("jvs-train", "tomogram", "d", *ONE_STEP).err
    config = RunDirectory(Path("run")).read_config()
    assert read_input_filenames() == [["t_EVN_Vol.mrc", "t_ODD_Vol.mrc"]]
    assert (config.method, config.voxel_size) == ("halves", (10, 10, 10))


def test_lightfield_directory_excludes_psf_and_does_not_pair_views(cli, make_noise, kernels):
    (
        save_array(Path("d/fish_even.tif"), make_noise((5, 32, 32))),
        save_array(Path("d/fish_odd.tif"), make_noise((5, 32, 32))),
    )
    save_array(Path("d/optics.tif"), kernels)
    cli("jvs-train", "lightfield", "d", "--psf", "d/optics.tif", "--offset", 0, "--simulated", 0, *ONE_STEP)
    cli("jvs-train", "lightfield", "d", "-o", "run", "--resume")
    assert read_input_filenames() == [["fish_even.tif"], ["fish_odd.tif"]]


@pytest.mark.parametrize(
    "environment, requested, expected",
    [
        ({}, None, 4),
        ({"SLURM_CPUS_PER_TASK": "2"}, None, 2),
        ({"OMP_NUM_THREADS": "3"}, None, 3),
        ({"OMP_NUM_THREADS": "1"}, 6, 6),
    ],
)
def test_thread_count_follows_option_or_job_allocation(monkeypatch, request, environment, requested, expected):
    monkeypatch.setattr(settings, "count_usable_cores", lambda: 8)
    for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"):
        monkeypatch.setenv(name, environment.get(name, ""))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)  # torch's default on four cores with two hardware threads each
    with open_distributed_context("cpu", requested):
        assert torch.get_num_threads() == expected
    assert torch.get_num_threads() == 4


def test_train_logs_device_and_thread_count(cli, write, make_noise):
    output = cli("jvs-train", "tomogram", write("a.mrc", make_noise()), *ONE_STEP, "--device", "cpu", "--threads", 2)
    assert "training on cpu, 2 thread(s)" in output.err


def test_progress_line_names_validation_loss(cli, write, make_noise):
    assert "100%: step 1, validation loss " in cli("jvs-train", "tomogram", write("a.mrc", make_noise()), *ONE_STEP).err
