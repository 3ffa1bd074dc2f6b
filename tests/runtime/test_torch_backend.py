"""The torch backend on the CPU. The `meta` device checks tensor placement without computing values."""

import numpy as np
import onnx.parser
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from jvs.runtime import JvsError, Model, backends
from jvs.runtime.backends.parity import measure_parity_error
from jvs.runtime.backends.torch.graph import Graph
from jvs.runtime.backends.torch.operators import OPERATORS
from jvs.runtime.errors import UnavailableError
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL, ModelFile
from jvs.runtime.streaming.pipeline import Pipeline
from jvs.runtime.tasks import get_task
from tests.helpers import ROOT, STORED_MODEL, compute_max_error, read_array
from tests.runtime.fake_torch_cuda import install_fake_torch_cuda

MODELS = [
    BUNDLED_DENOISING_MODEL,
    BUNDLED_RESTORATION_MODEL,
    STORED_MODEL,
    *sorted((ROOT / "tests/stored/format1").glob("*.onnx")),
]
requires_no_gpu = pytest.mark.skipif(backends.has_gpu_driver(), reason="needs a machine with no GPU")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_stored_model_matches_openvino_and_stays_on_device(path):
    file = ModelFile.read(path)
    metadata, task = file.metadata, get_task(file.metadata)
    tile = metadata.get_padded_shape(task.apply_fixed_axes((9, 17, 40)))
    with Model.load(path, backend="torch", device="cpu") as model:
        assert measure_parity_error(file, model.backend, tile) < 1e-4
    shapes = {"input": task.metadata.get_tensor_shape(metadata.get_input_shape(tile)), **metadata.auxiliary_inputs}
    inputs = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    result = Graph(file.content, torch.device("meta")).compute_outputs(inputs)["output"]
    assert (result.is_meta, result.dtype) == (True, torch.float32)
    assert result.shape == task.metadata.get_tensor_shape(metadata.get_result_shape(tile))


def parse_test_model(body):
    header = '<ir_version: 10, opset_import: ["" : 18]> g (float[1, 2, 4, 6] input) => (float[] output)'
    return onnx.parser.parse_model(f"{header} {{ {body} }}")


def declare_ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


SCALES_NODE = "s = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>() "


@pytest.mark.parametrize(
    "body",
    [
        "output = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(input)",
        SCALES_NODE + 'output = Resize<mode = "linear">(input, , s)',
        SCALES_NODE
        + 'output = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(input, , s)',
        declare_ints("p", 0, 0, 1, 2, 0, 0, 3, 0) + 'output = Pad<mode = "reflect">(input, p)',
        declare_ints("a", -1)
        + declare_ints("b", -99)
        + declare_ints("c", 3)
        + declare_ints("d", -2)
        + "output = Slice(input, a, b, c, d)",
        declare_ints("i", -1, 0, 2) + "output = Gather<axis = -1>(input, i)",
        declare_ints("s", 2, 6, 2, 2) + "w = Reshape(input, s) output = ConvTranspose<strides = [2, 2]>(input, w)",
        declare_ints("a", 1) + "m = ReduceMean(input, a) e = Elu(input) output = Max(m, e, input)",
    ],
)
def test_operator_matches_onnx_reference(body):
    model, values = parse_test_model(body), np.random.default_rng(0).standard_normal((1, 2, 4, 6), np.float32)
    (expected,) = ReferenceEvaluator(model).run(None, {"input": values})
    actual = Graph(model.SerializeToString(), torch.device("cpu")).compute_outputs({"input": torch.from_numpy(values)})
    np.testing.assert_allclose(actual["output"], expected, atol=1e-5)


def test_unsupported_operator_is_named_in_error():
    with pytest.raises(UnavailableError, match="has no operator Cosh"):
        Graph(parse_test_model("output = Cosh(input)").SerializeToString(), torch.device("cpu"))


def test_wrong_result_is_rejected_at_load(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", torch.abs)
    with pytest.raises(JvsError, match=r"cannot use torch on cpu: .* differs from the model"):
        Model.load(STORED_MODEL, backend="torch", device="cpu")


@requires_no_gpu
def test_cli_with_torch_backend_tiles_and_restores_thread_count(cli, write, noisy):
    thread_count = torch.get_num_threads()
    arguments = ["--model", STORED_MODEL, "--backend", "torch", "--tile", 24, 40, 44, "--threads", thread_count + 1]
    output = cli("jvs-infer", write("a.mrc", noisy[:8]), *arguments)
    assert "PyTorch" in output.err and "not using" not in output.err and torch.get_num_threads() == thread_count
    assert (
        compute_max_error(read_array("a_denoised.mrc"), Model.load(STORED_MODEL, precision="fp32").run(noisy[:8]))
        < 1e-3
    )


@requires_no_gpu
def test_auto_backend_selects_torch_if_only_gpu_library(monkeypatch):
    monkeypatch.setattr(backends, "has_gpu_driver", lambda: True)
    install_fake_torch_cuda(monkeypatch)
    backend = Model.load(STORED_MODEL, precision="fp32").backend
    assert "PyTorch" in backend.description and backend.device


def test_fork_after_parity_check_is_rejected(monkeypatch):
    monkeypatch.setattr(Pipeline, "_inference_pid", None)
    model = Model.load(STORED_MODEL, backend="torch", device="cpu")
    with monkeypatch.context() as fork_patch, pytest.raises(JvsError, match="spawn"):
        fork_patch.setattr("os.getpid", lambda: 1)
        model.run(np.zeros((8, 8, 8)))
