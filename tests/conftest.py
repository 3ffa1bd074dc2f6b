import os
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import jvs.runtime  # noqa: F401  (disables telemetry before a backend is imported)

os.environ.setdefault("OMP_NUM_THREADS", "1")

import mrcfile
import numpy as np
import pytest
from hypothesis import settings

from jvs.runtime import Model
from jvs.runtime.sample import make_sample

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JVS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def data():
    """The directory of real test data."""
    if not os.environ.get("JVS_TEST_DATA"):
        pytest.skip("JVS_TEST_DATA is not set")
    return Path(os.environ["JVS_TEST_DATA"])


@pytest.fixture(scope="session")
def model():
    with Model.load(precision="fp32", device="cpu") as bundled_model:
        yield bundled_model


@pytest.fixture(scope="session")
def sample():
    return make_sample()


@pytest.fixture(scope="session")
def noisy(sample):
    return sample[1][16:40, 4:44, 30:78].copy()


@pytest.fixture
def write():
    def write_mrc(path, array, voxel_size=10.0):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        mrcfile.write(path, array, overwrite=True, voxel_size=voxel_size)
        return Path(path)

    return write_mrc


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a console script in this process, assert its exit `status`, and return the captured output."""

    def run_command(command, *arguments, status=0):
        (entry_point,) = entry_points(group="console_scripts", name=command)
        monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
        capsys.readouterr()
        previous_handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as exit_info:
            entry_point.load()()
        signal.signal(signal.SIGTERM, previous_handler)
        output = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, output.err
        return output

    return run_command


@pytest.fixture
def no_ending(monkeypatch):
    """Skip the export at the end of jvs-train: tracing takes far longer than a test's few training steps."""
    monkeypatch.setattr("jvs.train.cli.train.finalise_run", lambda *_: None)


@pytest.fixture
def spawn():
    """Start a console script in a subprocess, which is killed at teardown."""
    processes = []

    def start_process(command, *arguments, **options):
        executable = Path(sys.executable).with_name(command)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([executable, *map(str, arguments)], **pipes | options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def kernels():
    """A (5, 7, 25, 25) PSF: for each view, a Gaussian whose centre shifts linearly with depth."""
    from jvs.train.lightfield.psf import centre_kernels

    z, y, x = np.ogrid[-3:4, -12:13, -12:13]
    slopes = [(0, 0), (2, 0), (0, 2), (-2, 0), (0, -2)]
    return centre_kernels(
        np.stack([np.exp(-((y - a * z) ** 2 + (x - b * z) ** 2) / 5) for a, b in slopes]).astype("f4")
    )
