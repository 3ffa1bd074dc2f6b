import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from jvs.runtime import JvsError, Model, backends
from jvs.runtime.backends.parity import measure_parity_error
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, ModelFile
from jvs.runtime.settings import count_usable_cores
from tests.helpers import STORED_MODEL, compute_max_error, get_error_line, list_relative_paths, write_context_model

THREAD_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")
requires_no_gpu = pytest.mark.skipif(backends.has_gpu_driver(), reason="needs a machine with no GPU")


def test_backends_and_precisions_agree(model, noisy):
    pytest.importorskip("onnxruntime")
    expected = model.run(noisy)
    assert compute_max_error(Model.load(backend="onnxruntime", device="cpu").run(noisy), expected) < 1e-3
    assert (Model.load().run(noisy) - expected).std() < 0.02 * expected.std()


@pytest.mark.parametrize("missing_modules", [["openvino"], ["openvino", "onnxruntime"]])
def test_parity_check_works_without_openvino(monkeypatch, missing_modules):
    for name in missing_modules:
        monkeypatch.setitem(sys.modules, name, None)
    file = ModelFile.read(BUNDLED_DENOISING_MODEL)
    backend = backends.open_backend(file, "torch", "cpu")
    assert measure_parity_error(file, backend, (8, 8, 16)) < 1e-4


def test_openvino_thread_count_follows_cpu_affinity(monkeypatch, noisy):
    for variable in THREAD_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    all_cores = os.sched_getaffinity(0)
    for cores in ({min(all_cores)}, all_cores):
        os.sched_setaffinity(0, cores)
        model = Model.load(backend="openvino")
        assert model.backend.config["INFERENCE_NUM_THREADS"] == count_usable_cores() <= len(cores)
    model.run(noisy)
    assert (
        model.backend.infer_request.get_compiled_model().get_property("INFERENCE_NUM_THREADS") == count_usable_cores()
    )


@pytest.mark.parametrize("variable", THREAD_VARIABLES)
def test_thread_limit_variable_applies_unless_threads_is_set(monkeypatch, variable):
    monkeypatch.setattr("jvs.runtime.settings.count_usable_cores", lambda: 8)
    for each in THREAD_VARIABLES:
        monkeypatch.delenv(each, raising=False)
    for value, threads, expected in (("3", None, 3), ("3,1", None, 3), ("99", None, 8), ("", None, 8), ("3", 5, 5)):
        monkeypatch.setenv(variable, value)
        assert Model.load(backend="openvino", threads=threads).backend.config["INFERENCE_NUM_THREADS"] == expected
    pytest.importorskip("onnxruntime")
    session = Model.load(backend="onnxruntime", device="cpu").backend.session
    assert session.get_session_options().intra_op_num_threads == 3


def test_openvino_rewrites_only_shuffle_with_many_channels():
    graph = Model.load(STORED_MODEL, backend="openvino").backend.specialise_graph((1, 1, 16, 20, 24))
    op_types = [node.get_type_name() for node in graph.get_ordered_ops()]
    assert (op_types.count("DepthToSpace"), op_types.count("Transpose")) == (1, 1)


@requires_no_gpu
@pytest.mark.parametrize(
    "arguments", ["--device cuda", "--backend tensorrt", "--backend onnxruntime --device cuda:0", "--device mps"]
)
def test_requested_gpu_unavailable_fails_without_cpu_fallback(cli, write, noisy, arguments):
    assert "cannot use" in get_error_line(cli("jvs-infer", write("a.mrc", noisy), *arguments.split(), status=1))
    assert list_relative_paths() == ["a.mrc"]


@requires_no_gpu
def test_auto_backend_with_broken_gpu_warns_and_uses_cpu(cli, monkeypatch, write, noisy):
    monkeypatch.setattr(backends, "has_gpu_driver", lambda: True)
    output = cli("jvs-infer", write("a.mrc", noisy))
    assert "not using tensorrt on cuda" in output.err and "OpenVINO" in output.err


@requires_no_gpu
def test_doctor_without_gpu_reports_each_backend(cli):
    output = cli("jvs-infer", "--doctor").out
    assert "torch on cpu: works" in output and "a tile differs from the CPU's FP32 by 0.00%" in output
    assert "openvino on cpu: works" in output and "tensorrt on cuda: not usable: " in output


def edit_metadata(**changes):
    graph = onnx.load(STORED_MODEL)
    graph.metadata_props[0].value = json.dumps(json.loads(graph.metadata_props[0].value) | changes)
    return graph.SerializeToString()


def flip_one_bit():
    content = bytearray(BUNDLED_DENOISING_MODEL.read_bytes())
    content[len(content) // 2] ^= 1
    return content


@pytest.mark.parametrize(
    "create_content, message",
    [
        (lambda: BUNDLED_DENOISING_MODEL.read_bytes()[:5000], "damaged"),
        (flip_one_bit, "checksum"),
        (lambda: b"", "no jvs.card metadata"),
        (lambda: b"PK\x03\x04 a torch checkpoint", "neither"),
        (lambda: edit_metadata(format=3, novelty=1), "newer"),
        (lambda: edit_metadata(step=[0, 0, 0]), "damaged"),
        (lambda: edit_metadata(margin=[1, 1, 1]), "damaged"),
        (lambda: edit_metadata(task="holography"), "upgrade"),
        (lambda: edit_metadata(normalisation="novel"), "upgrade"),
    ],
)
def test_invalid_model_file_gives_one_line_error(cli, write, noisy, create_content, message):
    Path("m.onnx").write_bytes(create_content())
    assert message in get_error_line(cli("jvs-infer", write("a.mrc", noisy), "--model", "m.onnx", status=1))
    assert list_relative_paths() == ["a.mrc", "m.onnx"]


def test_format_2_checksum_detects_bit_flips_that_change_model():
    path = write_context_model()
    original, content = ModelFile.read(path), path.read_bytes()
    assert all(part in content for part in (struct.pack("<f", 0.75), struct.pack("<f", 1.125), b'"gain": 1.25'))
    for index in range(len(content)):
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        path.write_bytes(damaged)
        try:
            file = ModelFile.read(path)
        except JvsError:
            continue
        before, after = onnx.load_from_string(content), onnx.load_from_string(file.content)
        assert (file.metadata, after.graph, after.opset_import) == (
            original.metadata,
            before.graph,
            before.opset_import,
        )


def test_format_2_model_resaved_by_onnx_gives_same_result(noisy):
    model = onnx.load(write_context_model())
    model.doc_string = "annotated"
    onnx.save(model, "resaved.onnx")
    assert np.array_equal(Model.load("resaved.onnx").run(noisy), Model.load("margin.onnx").run(noisy))


AUDITED_INFERENCE_SCRIPT = """
import os, sys
def audit_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request", "os.fork"):
        os.write(2, event.encode())
        os._exit(9)  # before anything is sent
    if event == "import" and arguments[0] in ("openvino", "onnxruntime"):
        assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
sys.addaudithook(audit_event)
import numpy, jvs.runtime
for backend in ("openvino", "onnxruntime"):
    jvs.runtime.Model.load(backend=backend, device="cpu").run(numpy.random.rand(8, 8, 8))
"""


def test_cpu_backends_send_no_telemetry():
    """Either library's telemetry starts by writing an identifier under the home directory."""
    pytest.importorskip("onnxruntime")
    Path("home").mkdir()
    environment = {"HOME": str(Path("home").absolute()), "PATH": os.environ["PATH"]}
    process = subprocess.run(
        [sys.executable, "-c", AUDITED_INFERENCE_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert list_relative_paths("home") == []
