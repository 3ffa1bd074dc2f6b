"""The real tensorrt-rtx and cuda-bindings, on a stub driver library that only reports a GPU's properties."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from importlib import metadata as package_metadata
from pathlib import Path

import pytest

trt = pytest.importorskip("tensorrt_rtx")

from jvs.runtime.backends import has_gpu_driver, nvidia  # noqa: E402
from jvs.runtime.backends.tensorrt import library, progress, sizes  # noqa: E402
from jvs.runtime.backends.tensorrt.build import build_engine  # noqa: E402
from jvs.runtime.errors import DeviceMemoryError, UnavailableError  # noqa: E402
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL, ModelFile  # noqa: E402
from tests.helpers import STORED_MODEL, list_relative_paths  # noqa: E402

INFER_SCRIPT = """
import sys
sys.modules["torch"] = sys.modules["tensorrt"] = None
from jvs.runtime import backends, cli
backends.has_gpu_driver = lambda: True
cli.main()
"""


@pytest.fixture(scope="module")
def stub_directory(tmp_path_factory):
    if not shutil.which("gcc") or has_gpu_driver():
        pytest.skip("needs gcc, and a machine with no GPU")
    directory, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("stub_cuda.c")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", directory / "libcuda.so.1"]
    subprocess.run(["gcc", *options, source, "-ldl"], check=True)
    return directory


@pytest.fixture
def run_infer(stub_directory, write, noisy):
    def run_infer(*arguments, driver=13020, sm=86, init_status=0):
        inputs = [write(name, noisy) for name in ("a.mrc", "b.mrc")]
        settings = {"LD_LIBRARY_PATH": stub_directory, "STUB_DRIVER": driver, "STUB_SM": sm, "STUB_INIT": init_status}
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        command = [sys.executable, "-c", INFER_SCRIPT, *inputs, "--model", STORED_MODEL, "--json", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_infer


@pytest.mark.parametrize(
    "stub_options, expected",
    [
        ({"driver": 12040}, ["supports only up to CUDA 12.4", "'.[rtx-cu12]'"]),
        ({"sm": 70}, ["Stub GPU (compute capability 7.0)", "'.[gpu-cu12]'"]),
        ({"init_status": 100}, ["no working NVIDIA driver", "error 100"]),
    ],
)
def test_unsupported_gpu_or_driver_gives_one_line_error(run_infer, stub_options, expected):
    process = run_infer("--backend", "tensorrt", **stub_options)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1 and not process.stdout and all(part in line for part in expected), line


def test_requested_backend_with_unloadable_engine_fails_once(run_infer):
    process = run_infer("--backend", "tensorrt", sm=75)
    build_message, error = process.stderr.splitlines()
    assert build_message.startswith("building an engine") and "could not load an engine" in error
    assert process.returncode == 1 and list_relative_paths() == ["a.mrc", "b.mrc"]


def test_rtx_fp32_on_turing_reports_unsupported_convolution(run_infer):
    process = run_infer("--backend", "tensorrt", "--precision", "fp32", sm=75)
    assert process.returncode == 1 and "no FP32 3D convolution" in process.stderr.splitlines()[-1]


def test_auto_backend_skips_tensorrt_once_and_logs_reason(run_infer):
    process = run_infer()
    assert process.returncode == 0, process.stderr
    assert (
        process.stderr.count("building an engine") == process.stderr.count("not using tensorrt on cuda: TensorRT") == 1
    )
    assert ["OpenVINO" in json.loads(line)["backend"] for line in process.stdout.splitlines()] == [True, True]


@pytest.mark.parametrize(
    "capability, driver, expected_advice",
    [
        ((9, 0), (12, 8), "'.[rtx-cu12]'"),
        ((7, 0), (13, 0), "'.[gpu-cu12]' 'nvidia-cudnn-cu12<9.11'"),
        ((8, 6), (11, 4), "r535"),
        ((8, 6), (12, 0), "r535"),
    ],
)
def test_install_advice_names_extra_for_gpu_and_driver(capability, driver, expected_advice):
    with pytest.raises(UnavailableError) as error:
        library.import_tensorrt("tensorrt_rtx", nvidia.DeviceProperties(0, "GPU", capability, 2**34, driver))
    assert expected_advice in str(error.value)


def test_cuda_bindings_too_new_for_driver_are_rejected(monkeypatch):
    versions = {"tensorrt_rtx-cu12-bindings": 1, "cuda-bindings": 13}
    assert package_metadata.version("tensorrt_rtx-cu13-bindings")  # the spelling that the check relies on
    monkeypatch.setattr(library, "_get_major_version", versions.get)
    library.check_gpu_support(trt, nvidia.DeviceProperties(0, "GPU", (8, 6), 2**34, (12, 8)))
    with pytest.raises(UnavailableError, match=r"cuda-bindings is built for CUDA 13.*rtx-cu12"):
        library.check_gpu_support(trt, nvidia.DeviceProperties(0, "GPU", (8, 6), 2**34, (12, 4)))


@pytest.mark.parametrize(
    "path, precision, gibibytes",
    [
        (BUNDLED_DENOISING_MODEL, "fp16", 80),
        (BUNDLED_RESTORATION_MODEL, "fp16", 8),
        (BUNDLED_DENOISING_MODEL, "fp32", 8),
    ],
)
def test_bundled_model_builds_at_default_engine_tile(path, precision, gibibytes):
    file = ModelFile.read(path)
    tile = sizes.select_engine_tile(file.metadata, precision, gibibytes * 2**30)
    engine = build_engine(trt, file, tile, precision == "fp32")
    assert len(engine.plan) > len(file.content) / 2 and min(tile) > 4 * max(file.metadata.halo)


def test_only_out_of_memory_log_gives_device_memory_error():
    logger = library.get_logger(trt)
    logger.log(trt.ILogger.WARNING, "Skipping tactic 3 due to insufficient memory on requested size of 9")
    logger.log(trt.ILogger.ERROR, "Could not find any implementation for node")
    assert isinstance(library.create_logged_error(trt, "build"), DeviceMemoryError)
    logger.log(trt.ILogger.ERROR, "CUDA driver version is insufficient for CUDA runtime version")
    assert not isinstance(library.create_logged_error(trt, "build"), DeviceMemoryError)


def test_build_logs_progress_and_stops_on_keyboard_interrupt(monkeypatch):
    config, lines, stopped_before_deadline = trt.Builder(library.get_logger(trt)).create_builder_config(), [], []
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress.log, "info", lambda _, text: lines.append(text))

    def build_until_cancelled():
        monitor, deadline = config.progress_monitor, time.monotonic() + 20
        monitor.phase_start("Timing kernels", None, 7)
        while not any("step 3" in line for line in lines) and time.monotonic() < deadline:
            monitor.step_complete("Timing kernels", 2)
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while monitor.step_complete("Timing kernels", 3) and time.monotonic() < deadline:
            time.sleep(0.01)
        stopped_before_deadline.append(time.monotonic() < deadline)

    previous_handler = signal.signal(
        signal.SIGUSR1, signal.default_int_handler
    )  # a background job ignores SIGINT itself
    try:
        with pytest.raises(KeyboardInterrupt):
            progress.run_monitored_build(trt, config, build_until_cancelled)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert stopped_before_deadline == [True] and any("Timing kernels, step 3 of 7" in line for line in lines)
