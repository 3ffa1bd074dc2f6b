"""Runs an ONNX graph on the CPU in FP32, with a library that is independent of the GPU backends' kernels."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from jvs.runtime.arrays import Array
from jvs.runtime.settings import resolve_thread_count


def run_reference(content: bytes, inputs: Mapping[str, Array], output_names: list[str]) -> list[Array]:
    """Return the named outputs of a graph, from the fastest library that is installed.

    GPU environments often lack OpenVINO. ONNX's own evaluator is slow, but the runtime depends on that package.
    """
    if importlib.util.find_spec("openvino"):
        import openvino

        core = openvino.Core()
        model = core.read_model(content)
        model.reshape({name: list(array.shape) for name, array in inputs.items() if array.ndim})
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": resolve_thread_count()}
        outputs = core.compile_model(model, "CPU", config)(inputs)
        return [outputs[name] for name in output_names]
    session: Any
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        from jvs.runtime.backends.onnxruntime import create_session_options

        options = create_session_options(onnxruntime, resolve_thread_count())
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    else:
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator(content)
    return list(session.run(output_names, dict(inputs)))
