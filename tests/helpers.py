import io
import math
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import mrcfile
import numpy as np

from jvs.runtime.backends.base import Backend
from jvs.runtime.model import Model
from jvs.runtime.models.checksum import compute_model_checksum
from jvs.runtime.models.file import METADATA_KEY
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.host_executor import HostExecutor
from jvs.runtime.volumes import open_volume
from tests.runtime.numpy_device import NumpyDevice, compile_on_cpu

VERSION = version("jvs-denoise")
ROOT = Path(__file__).parents[1]
STORED_MODELS = sorted((ROOT / "tests/stored").rglob("*.onnx"))
STORED_MODEL = ROOT / "tests/stored/bundled-0.1.0/tomogram.onnx"
"""For tests that need a fixed network, independent of the currently bundled model."""


def read_array(path):
    with open_volume(Path(path)) as volume:
        return volume.read()


def assert_valid_mrc(path):
    report = io.StringIO()
    assert mrcfile.validate(path, report), report.getvalue()


def compute_max_error(result, reference):
    """Return the maximum absolute error, in standard deviations of `reference`."""
    return np.abs(result - reference).max() / reference.std()


def list_relative_paths(directory="."):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())


def get_error_line(output):
    """Assert that stderr has exactly one error line and no traceback, and return that line."""
    errors = [line for line in output.err.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1 and "Traceback" not in output.err, output.err
    return errors[0]


def wait_until(condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s"
        time.sleep(0.01)


class FunctionBackend(Backend):
    def __init__(self, function):
        self.function = function

    def run_network(self, tensors):
        tile, *auxiliary_inputs, output = tensors.values()
        output[0, 0] = self.function(tile[0, 0], *auxiliary_inputs)


class DeviceFunctionBackend(FunctionBackend):
    """Uses the device executor as a GPU backend does, with the wrapper graphs on ONNX Runtime's CPU provider."""

    def __init__(self, function):
        super().__init__(function)
        self.device = NumpyDevice()

    def compile_graph(self, graph):
        return compile_on_cpu(graph.serialise())


EXECUTORS = {"host": FunctionBackend, "device": DeviceFunctionBackend}


def create_function_model(
    function=lambda x: x,
    halo=0,
    step=1,
    normalisation="none",
    padding="reflect",
    input_context=0,
    auxiliary_inputs=None,
    executor="host",
    **options,
):
    """Return a tomogram model that calls `function` with a (Z, Y, X) input, followed by its auxiliary inputs."""
    halo, step, input_context = (tuple(np.broadcast_to(sizes, 3).tolist()) for sizes in (halo, step, input_context))
    metadata = ModelMetadata(
        "tomogram",
        halo,
        step,
        step,
        normalisation,
        padding,
        auxiliary_inputs=auxiliary_inputs or {},
        input_context=input_context,
    )
    return Model(metadata, EXECUTORS[executor](function), **options)


def count_slot_bytes(model, tile):
    """Return the bytes of float32 input and output buffers that `HostExecutor` allocates for `tile`."""
    return HostExecutor.worker_count * 4 * (math.prod(model.metadata.get_input_shape(tile)) + math.prod(tile))


def write_context_model(path=Path("margin.onnx")):
    """Write a model without torch: a 5³ mean filter with an input context of 2, a leaky ReLU and a constant factor."""
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        mean (float[1, 1, z, y, x] input) => (float[1, 1, d, h, w] output) {
            mean = AveragePool<kernel_shape = [5, 5, 5]>(input)
            activation = LeakyRelu<alpha = 0.75>(mean)
            factor = Constant<value = float {1.125}>()
            output = Mul(activation, factor)
        }""")
    metadata = ModelMetadata(
        "tomogram", (0,) * 3, (1,) * 3, (1,) * 3, precision="fp32", input_context=(2,) * 3, gain=1.25
    )
    metadata = replace(metadata, checksum=compute_model_checksum(model.SerializeToString(), metadata.to_json()))
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
    onnx.save(model, path)
    return path
