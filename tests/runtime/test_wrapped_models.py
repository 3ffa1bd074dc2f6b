"""Real models between the wrapper graphs: built by TensorRT-RTX, and run by ONNX Runtime and torch on the CPU."""

import numpy as np
import pytest

trt = pytest.importorskip("tensorrt_rtx")

from jvs.export.diagnostics.timing import create_probe  # noqa: E402
from jvs.runtime import Model  # noqa: E402
from jvs.runtime.backends.tensorrt import sizes  # noqa: E402
from jvs.runtime.backends.tensorrt.build import build_engine, build_graph_engine  # noqa: E402
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL, ModelFile  # noqa: E402
from jvs.runtime.streaming.wrapper import WrapperSpec, create_postprocess_graph, create_preprocess_graph  # noqa: E402
from tests.helpers import ROOT, STORED_MODELS, compute_max_error  # noqa: E402
from tests.runtime.fake_gpu import install_fake_gpu  # noqa: E402
from tests.runtime.fake_torch_cuda import install_fake_torch_cuda  # noqa: E402

LIGHTFIELD_MODEL = ROOT / "tests/stored/format2/lightfield.onnx"
FLOAT32_SPEC = WrapperSpec(("float32",), "float32")


@pytest.fixture(params=["onnxruntime", "torch"])
def load_device_model(request, monkeypatch):
    def load_device_model(path, **options):
        install_fake_gpu(monkeypatch, ModelFile.read(path))
        install_fake_torch_cuda(monkeypatch)
        model = Model.load(path, backend=request.param, device="cuda", precision="fp32", **options)
        assert model.backend.device
        return model

    return load_device_model


def load_host_model(path, **options):
    return Model.load(path, device="cpu", precision="fp32", **options)


@pytest.mark.parametrize("path", [BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL], ids=lambda path: path.stem)
def test_bundled_model_matches_numpy_on_edge_case_shapes(load_device_model, sample, path):
    device_model, host_model = load_device_model(path, tile=(64, 64, 64)), load_host_model(path)
    for shape in ((1, 1, 1), (1, 2, 77), (3, 70, 5), (23, 67, 69)):
        volume = sample[1][*map(slice, shape)] + 1000
        assert np.abs(device_model.run(volume) - host_model.run(volume)).max() < 1e-3 * sample[1].std()


def test_transposed_float16_halves_with_strength_match_numpy(load_device_model, sample):
    clean, noisy = (volume[:21, :33, :45].transpose(1, 2, 0) for volume in sample)
    halves = [half.astype(np.float16) for half in (noisy, clean + (noisy - clean)[::-1])]
    options = {"strength": 0.7, "beam_axis": "x", "tilt_axis": "z"}
    actual, expected = (
        load(BUNDLED_DENOISING_MODEL).run(*halves, **options) for load in (load_device_model, load_host_model)
    )
    assert compute_max_error(actual, expected) < 1e-3


def test_lightfield_series_matches_numpy_with_partial_tiles(load_device_model):
    device_model, host_model = (load(LIGHTFIELD_MODEL, tile=(1, 8, 8)) for load in (load_device_model, load_host_model))
    shape = (2, host_model.metadata.min_tile_shape[0], 19, 4 * host_model.metadata.halo[2] + 3)
    series = np.random.default_rng(0).poisson(150, shape).astype(np.uint16)
    assert compute_max_error(device_model.run(series), host_model.run(series)) < 1e-3


@pytest.mark.parametrize("path", STORED_MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_stored_model_matches_numpy(load_device_model, path):
    host_model = load_host_model(path)
    task = host_model.task
    inputs = create_probe(task, task.apply_fixed_axes((5, 13, 22))), task.generate_auxiliary_inputs()
    assert compute_max_error(load_device_model(path).run_normalised(*inputs), host_model.run_normalised(*inputs)) < 1e-3


@pytest.mark.parametrize(
    "path, spec",
    [
        (BUNDLED_DENOISING_MODEL, FLOAT32_SPEC),
        (BUNDLED_DENOISING_MODEL, WrapperSpec(("float16", "float32"), "float16", (2, 0, 1), has_fill_value=True)),
        (BUNDLED_RESTORATION_MODEL, WrapperSpec(("float16",), "float16", (1, 0, 2))),
        (LIGHTFIELD_MODEL, FLOAT32_SPEC),
    ],
)
def test_tensorrt_rtx_builds_wrapper_engines(path, spec):
    metadata = ModelFile.read(path).metadata
    tile = sizes.select_engine_tile(metadata, "fp16", 24 * 2**30)
    for create_graph in (create_preprocess_graph, create_postprocess_graph):
        assert len(build_graph_engine(trt, create_graph(spec, metadata, tile)).plan) > 1000


def test_tensorrt_rtx_builds_lightfield_engine():
    file = ModelFile.read(LIGHTFIELD_MODEL)
    assert len(build_engine(trt, file, sizes.select_engine_tile(file.metadata, "fp16", 24 * 2**30), False).plan) > 1000
