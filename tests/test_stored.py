"""Stored models and runs must load in every later release. Add files to tests/stored; never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from jvs.runtime import JvsError, Model
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.run_directory import RunDirectory
from jvs.train.registry import load_run, load_training_task
from jvs.train.tomogram.networks import registry
from tests.helpers import ROOT, STORED_MODEL, compute_max_error, read_array

FORMAT_1_DIR = ROOT / "tests/stored/format1"
WHITENED_MODELS = ["whitened", "restoring", "factored", "factored-restoring", "local", "local-restoring"]


@pytest.mark.parametrize("name", ["fast", "blindspot", "unrolled"])
def test_format_1_model_and_run_reproduce_stored_output(name):
    input_volume = read_array(FORMAT_1_DIR / ("views.tif" if name == "unrolled" else "tomogram.mrc"))
    expected = np.load(FORMAT_1_DIR / f"{name}.npy").astype("f4")
    assert (
        compute_max_error(Model.load(FORMAT_1_DIR / f"{name}.onnx", precision="fp32").run(input_volume), expected)
        < 0.02
    )
    with create_runtime_model(load_run(FORMAT_1_DIR / name)) as model:
        assert compute_max_error(model.run(input_volume), expected) < 0.02


def test_bundled_model_of_release_0_1_0_reproduces_stored_output():
    """The stored output is subsampled by 2 along each axis."""
    result = Model.load(STORED_MODEL, precision="fp32").run(read_array(FORMAT_1_DIR / "tomogram.mrc"))
    assert compute_max_error(result[::2, ::2, ::2], np.load(STORED_MODEL.with_suffix(".npy"))) < 1e-3


@pytest.mark.parametrize("name", ["tomogram", "lightfield", *WHITENED_MODELS])
def test_format_2_model_reproduces_stored_output(name):
    """The whitened models also pin parameter estimation, which computes their auxiliary inputs."""
    input_volume = read_array(FORMAT_1_DIR / ("views.tif" if name == "lightfield" else "tomogram.mrc"))
    path = ROOT / f"tests/stored/format2/{name}.onnx"
    result = Model.load(path, precision="fp32").run(input_volume)
    assert compute_max_error(result[::2, ::2, ::2], np.load(path.with_suffix(".npy"))) < 1e-3


@pytest.mark.parametrize("name", WHITENED_MODELS)
def test_network_rebuilt_from_whitened_model_reproduces_stored_output(name):
    """`--init` loads a network this way. The tolerance allows for the file's constants, which were rounded to FP16."""
    path = ROOT / f"tests/stored/format2/{name}.onnx"
    with create_runtime_model(registry.load_network(path)) as model:
        result = model.run(read_array(FORMAT_1_DIR / "tomogram.mrc"))
    assert compute_max_error(result[::2, ::2, ::2], np.load(path.with_suffix(".npy"))) < 0.02


def test_network_rebuilt_from_lightfield_run_reproduces_stored_output():
    run = ROOT / "tests/stored/format2/clear"
    with create_runtime_model(load_run(run)) as model:
        result = model.run(read_array(FORMAT_1_DIR / "views.tif"), offset=0.1)
    assert compute_max_error(result[::2, ::2, ::2], np.load(run.with_suffix(".npy"))) < 1e-3


def test_format_1_run_with_resume_continues_training(cli, no_ending):
    shutil.copytree(FORMAT_1_DIR / "fast", "run")
    cli("jvs-train", "tomogram", FORMAT_1_DIR / "tomogram.mrc", "-o", "run", "--resume", "--steps", 22)
    assert [row["step"] for row in RunDirectory(Path("run")).load_checkpoint("last")[1]["history"]][-2:] == [20, 22]


def test_load_run_with_newer_format_raises():
    Path("run.json").write_text('{"format": 3}')
    with pytest.raises(JvsError, match="upgrade"):
        load_run(Path())


@pytest.mark.parametrize("backend", ["openvino", "torch", None])
@pytest.mark.parametrize("name", ["lenslets", "subdivided"])
def test_lenslet_run_on_raw_frame_reproduces_stored_output(name, backend):
    """If `backend` is None, the network is rebuilt from the run's weights, PSF and calibration."""
    run = RunDirectory(ROOT / "tests/stored/format2" / name)
    if backend:
        model = Model.load(run.path, backend=backend, device="cpu", precision="fp32")
    else:
        model = create_runtime_model(
            load_run(run.path), **load_training_task(run).get_metadata_fields(run.read_config())
        )
    result = model.run(read_array(run.path.with_name("lenslets.png"))[0])
    assert compute_max_error(result, np.load(run.path.with_suffix(".npy"))) < 0.02
