"""Needs an NVIDIA GPU: pytest -m gpu"""

from pathlib import Path

import numpy as np
import pytest

from jvs.export.diagnostics.timing import create_probe
from jvs.runtime import JvsError, Model, denoise_file
from jvs.runtime.backends import has_gpu_driver
from jvs.runtime.backends.tensorrt.library import TENSORRT_PACKAGES
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.volumes import verify_digest
from tests.helpers import STORED_MODELS, assert_valid_mrc, compute_max_error, read_array

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu_driver(), reason="no NVIDIA GPU")]


@pytest.fixture(scope="module", params=["tensorrt", "onnxruntime", "torch"])
def backend(request):
    from importlib.util import find_spec

    if request.param == "tensorrt" and not any(map(find_spec, TENSORRT_PACKAGES)):
        pytest.skip("TensorRT is not installed")
    if (
        request.param == "onnxruntime"
        and "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers()
    ):
        pytest.skip("onnxruntime-gpu is not installed")
    if request.param == "torch" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    return request.param


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-3), ("auto", 0.05)])
def test_tiled_gpu_result_matches_cpu(model, sample, backend, precision, tolerance):
    with Model.load(backend=backend, device="cuda", precision=precision, tile=(64, 80, 96)) as gpu:
        assert compute_max_error(gpu.run(sample[1]), model.run(sample[1])) < tolerance


@pytest.fixture(scope="module")
def gpu_model(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("JVS_CACHE", str(tmp_path_factory.mktemp("cache")))
        with Model.load(backend=backend, device="cuda", tile=(56, 64, 72)) as model:
            yield model


@pytest.fixture(scope="module")
def volume(sample):
    """Its odd edge lengths give unaligned rows."""
    return sample[1][:61, :91, :103].copy()


def measure_rms_error(actual, expected):
    return float((actual - expected).std() / expected.std())


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_transposed_volume_with_large_offset_matches_cpu(model, gpu_model, volume, axes):
    volume = volume.transpose(axes) + 1e4
    axis_options = {"beam_axis": "zyx"[axes.index(0)], "tilt_axis": "zyx"[axes.index(1)]}
    assert measure_rms_error(gpu_model.run(volume, **axis_options), model.run(volume, **axis_options)) < 0.01


def test_outliers_and_fill_value_match_cpu(model, gpu_model, volume):
    volume = np.pad(volume + 100, [(0, 0), (0, 0), (0, 20)])
    volume[5:9, 5:9, 5:9] = 1e9
    actual, expected = gpu_model.run(volume), model.run(volume)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=0.05 * expected[20:, :, :100].std())


def test_float16_halves_with_strength_give_valid_float16_file(model, gpu_model, write, sample, volume):
    clean = sample[0][:61, :91, :103]
    even, odd = write("e.mrc", volume.astype("f2")), write("o.mrc", (clean + (volume - clean)[::-1]).astype("f2"))
    for name, each in (("gpu.mrc", gpu_model), ("cpu.mrc", model)):
        denoise_file(even, name, odd=odd, model=each, strength=0.8, float16=True)
    assert measure_rms_error(read_array("gpu.mrc"), read_array("cpu.mrc")) < 0.01 and verify_digest(Path("gpu.mrc"))
    assert_valid_mrc("gpu.mrc")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_voxel_outside_the_sampled_blocks_is_rejected(gpu_model, value):
    volume = np.random.default_rng(0).random((8, 300, 500), np.float32)
    volume[3, 40, 40] = value
    with pytest.raises(JvsError, match="NaN or infinite") as error:
        gpu_model.run(volume)
    assert "model returned" not in str(error.value)


@pytest.mark.parametrize("path", STORED_MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_stored_model_matches_cpu(backend, path):
    with (
        Model.load(path, device="cpu", precision="fp32") as cpu,
        Model.load(path, backend=backend, device="cuda") as gpu,
    ):
        values, auxiliary_inputs = (
            create_probe(cpu.task, cpu.task.apply_fixed_axes((21, 45, 67))),
            cpu.task.generate_auxiliary_inputs(),
        )
        assert measure_rms_error(*(each.run_normalised(values, auxiliary_inputs) for each in (gpu, cpu))) < 0.03


@pytest.mark.parametrize("backend", ["tensorrt"], indirect=True)
def test_exported_engine_file_matches_cpu(cli, write, model, sample, backend):
    cli("jvs-export", "engine", BUNDLED_DENOISING_MODEL, "-o", "m.engine", "--tile", 64, 96, 96)
    cli("jvs-infer", write("a.mrc", sample[1]), "--model", "m.engine")
    assert compute_max_error(read_array("a_denoised.mrc"), model.run(sample[1])) < 0.05


def test_model_trained_on_cuda_denoises(cli, write, sample):
    cli("jvs-train", "tomogram", write("a.mrc", sample[1]), "-o", "run", "--steps", 20, "--device", "cuda")
    cli("jvs-export", "onnx", "run", "-o", "m.onnx")
    cli("jvs-infer", "a.mrc", "--model", "m.onnx", "--device", "cuda")
    assert np.corrcoef(read_array("a_denoised.mrc").ravel(), sample[0].ravel())[0, 1] > 0.7
