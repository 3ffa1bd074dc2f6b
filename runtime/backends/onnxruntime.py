"""ONNX Runtime, on CUDA or the CPU."""

import contextlib
import io
import weakref
from functools import partial
from typing import Any

from jvs.runtime.backends.base import WEIGHT_COPIES, Backend, BackendConfig, GraphRunner, Tensors, TextGraph
from jvs.runtime.backends.cuda import CudaContext, CudaDevice
from jvs.runtime.backends.nvidia import query_device_properties
from jvs.runtime.errors import DeviceMemoryError, format_error, import_optional
from jvs.runtime.models.file import ModelFile

_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_FATAL_ONLY = 4
"""Errors are raised as exceptions, and would otherwise be printed as well."""
_IM2COL_FACTOR = 27
"""On the CPU, a 3D convolution expands each input value into this many."""
_ARENA_OVERHEAD = 3
"""The CUDA arena also holds freed blocks, so it is budgeted this multiple of the peak activation memory."""
_MAX_REASON_LENGTH = 300
"""Characters of ONNX Runtime's output in an error: enough for the first library that failed to load."""
_OUT_OF_MEMORY_MESSAGES = ("Failed to allocate", "out of memory", "ALLOC_FAILED")
"""ONNX Runtime has no exception type for an allocation failure."""


class OnnxRuntimeCpu(Backend):
    """One session, which takes tiles of any shape."""

    def __init__(self, file: ModelFile, config: BackendConfig) -> None:
        ort = import_optional("onnxruntime", "onnxruntime")
        options = create_session_options(ort, config.thread_count)
        self.session = ort.InferenceSession(file.serialise(fp32=True), options, ["CPUExecutionProvider"])
        self.description = f"ONNX Runtime on {config.thread_count} CPU cores, fp32"
        self.fixed_host_bytes = WEIGHT_COPIES * len(file.content)
        self.activation_bytes_per_voxel = 4 * (
            file.metadata.peak_activations_per_voxel + _IM2COL_FACTOR * file.metadata.max_tensor_elements_per_voxel
        )

    def run_network(self, tensors: Tensors) -> None:
        _run_session(self.session, tensors, {name: array.ctypes.data for name, array in tensors.items()}, "cpu", 0)

    def close(self) -> None:
        self.session = None


class OnnxRuntimeCuda(Backend):
    """One session for each graph. All queue their kernels on the device's compute stream."""

    device: CudaDevice

    def __init__(self, file: ModelFile, config: BackendConfig) -> None:
        properties = query_device_properties(config.device_index)
        self._ort = ort = properties.import_library("onnxruntime")
        if _CUDA_PROVIDER not in ort.get_available_providers():
            raise properties.create_error("onnxruntime-gpu is not installed")
        if ort.cuda_version:
            properties.check_cuda_version("onnxruntime-gpu", int(ort.cuda_version.split(".")[0]))
        self.device = CudaDevice(CudaContext(properties))
        self._sessions: list[Any] = []
        self._finalizer = weakref.finalize(self, self.device.close, self._sessions.clear)
        self._finalizer.atexit = False  # the driver frees a process's memory, and may be unloaded by then
        self._provider_options: dict[str, Any] = {
            "device_id": properties.index,
            "arena_extend_strategy": "kSameAsRequested",
            "user_compute_stream": str(self.device.compute_stream_handle),
        }
        if config.fp32:  # in FP16, use_tf32=0 would also disable the tensor cores
            self._provider_options["use_tf32"] = 0
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._create_network_session(file.serialise(config.fp32))
        precision, value_bytes = ("fp32", 4) if config.fp32 else ("fp16", 2)
        self.description = f"ONNX Runtime on {self.device.context.description}, {precision}"
        self.thread_count = config.thread_count
        self.fixed_host_bytes = WEIGHT_COPIES * len(file.content)
        self.activation_bytes_per_voxel = _ARENA_OVERHEAD * file.metadata.peak_activations_per_voxel * value_bytes

    def run_network(self, tensors: Tensors) -> None:
        self._run_graph(0, tensors)

    def compile_graph(self, graph: TextGraph) -> GraphRunner:
        self._add_session(graph.serialise())
        return partial(self._run_graph, len(self._sessions) - 1)

    def close(self) -> None:
        self._finalizer()

    def _create_network_session(self, content: bytes) -> None:
        properties = self.device.context.properties
        # ONNX Runtime prints its errors on stdout, which is reserved for --json.
        with contextlib.redirect_stdout(io.StringIO()) as captured_stdout:
            self._ort.preload_dlls()
            try:
                self._add_session(content)
            except Exception as error:
                raise properties.create_error(f"ONNX Runtime could not start CUDA ({format_error(error)})") from error
        if _CUDA_PROVIDER not in self._sessions[0].get_providers():
            reason = captured_stdout.getvalue().strip()[:_MAX_REASON_LENGTH] or "CUDA or cuDNN does not load"
            raise properties.create_error(f"ONNX Runtime could not start CUDA ({reason})")

    def _add_session(self, content: bytes) -> None:
        options = create_session_options(self._ort, thread_count=1)
        session = self._ort.InferenceSession(content, options, [(_CUDA_PROVIDER, self._provider_options)])
        session.disable_fallback()
        self._sessions.append(session)

    def _run_graph(self, session_index: int, tensors: Tensors) -> None:
        addresses = {name: array.address for name, array in tensors.items()}
        device_index = self.device.context.properties.index
        _run_session(self._sessions[session_index], tensors, addresses, "cuda", device_index, self._run_options)


def create_backend(file: ModelFile, config: BackendConfig) -> Backend:
    return (OnnxRuntimeCuda if config.device == "cuda" else OnnxRuntimeCpu)(file, config)


def create_session_options(ort: Any, thread_count: int) -> Any:
    """Return options for a session that logs nothing and retains no host memory between runs."""
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.intra_op_num_threads = thread_count
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return options


def _run_session(
    session: Any, tensors: Tensors, addresses: dict[str, int], device_type: str, device_index: int, options: Any = None
) -> None:
    binding, output_names = session.io_binding(), {output.name for output in session.get_outputs()}
    for name, array in tensors.items():
        bind_tensor = binding.bind_output if name in output_names else binding.bind_input
        bind_tensor(name, device_type, device_index, array.dtype.type, array.shape, addresses[name])
    try:
        session.run_with_iobinding(binding, options)
    except Exception as error:
        if any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
            raise DeviceMemoryError("ONNX Runtime ran out of memory") from error
        raise
