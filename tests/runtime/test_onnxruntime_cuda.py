"""ONNX Runtime's CUDA backend on the fake GPU: its provider options, its errors and its use of the stream."""

from dataclasses import replace

import pytest

pytest.importorskip("tensorrt_rtx")

from jvs.runtime import Model
from jvs.runtime.errors import UnavailableError
from jvs.runtime.models.file import ModelFile
from tests.helpers import STORED_MODEL, compute_max_error
from tests.runtime import fake_gpu


@pytest.fixture
def gpu_environment(monkeypatch):
    return fake_gpu.install_fake_gpu(monkeypatch, ModelFile.read(STORED_MODEL))


def load_model(**options):
    return Model.load(STORED_MODEL, backend="onnxruntime", device="cuda", **options)


def test_many_tiles_match_cpu_and_leak_nothing(gpu_environment, sample):
    volume, driver = sample[1][:23, :101, :99], gpu_environment.driver
    expected = Model.load(STORED_MODEL, device="cpu", precision="fp32").run(volume)
    with load_model(tile=(24, 64, 64)) as model:
        assert compute_max_error(model.run(volume), expected) < 1e-3
    assert not (driver.device_buffers or driver.pinned_buffers or driver.streams or driver.events)


def test_tf32_is_disabled_only_for_fp32(gpu_environment):
    assert "use_tf32" not in load_model().backend._provider_options
    assert load_model(precision="fp32").backend._provider_options["use_tf32"] == 0


def test_library_output_goes_to_error_and_not_to_stdout(gpu_environment, monkeypatch, capsys):
    gpu_environment.ort.preload_dlls = lambda: print("Failed to load libcudnn.so.9")
    monkeypatch.setattr(fake_gpu.InferenceSession, "get_providers", lambda _: ["CPUExecutionProvider"])
    with pytest.raises(UnavailableError, match=r"libcudnn\.so\.9.*'\.\[gpu\]'"):
        load_model()
    assert not capsys.readouterr().out


def test_old_driver_error_names_cuda_12_extra(gpu_environment):
    gpu_environment.hardware = replace(gpu_environment.hardware, driver=(12, 2))
    with pytest.raises(UnavailableError, match=r"supports only up to CUDA 12\.2.*gpu-cu12"):
        load_model()
