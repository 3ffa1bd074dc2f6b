"""Runs ONNX graphs in eager PyTorch, on any device that it supports."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from functools import partial

import torch

from jvs.runtime.backends.base import WEIGHT_COPIES, Backend, BackendConfig, GraphRunner, Tensors, TextGraph
from jvs.runtime.backends.torch.device import TorchDevice, translate_memory_errors
from jvs.runtime.backends.torch.graph import Graph
from jvs.runtime.errors import UnavailableError
from jvs.runtime.models.file import ModelFile

_ALLOCATOR_OVERHEAD = 3
"""The caching allocator also holds freed blocks, so it is budgeted this multiple of the peak activation memory."""
_LIBRARY_BYTES = 300 * 2**20
"""Host memory that PyTorch occupies once it has run a convolution."""
_cudnn_flags_lock = threading.Lock()


class TorchBackend(Backend):
    """Computes in the model file's precision on a GPU, and in FP32 on the CPU.

    Only CUDA has a `device`: Apple's GPUs share the host's memory, so they take NumPy arrays as the CPU does.
    """

    device: TorchDevice | None

    def __init__(self, file: ModelFile, config: BackendConfig) -> None:
        self._torch_device = torch_device = _select_device(config)
        self._fp32 = config.fp32 or config.device == "cpu"
        self._network = Graph(file.serialise(self._fp32), torch_device)
        self._finalizer = weakref.finalize(self, _free_weights, self._network, torch_device)
        self._finalizer.atexit = False  # the driver frees a process's memory, and may be unloaded by then
        precision, value_bytes = ("fp32", 4) if self._fp32 else ("fp16", 2)
        self.thread_count = config.thread_count
        self.fixed_host_bytes = _LIBRARY_BYTES + WEIGHT_COPIES * len(file.content)
        peak_activations = file.metadata.peak_activations_per_voxel
        self.activation_bytes_per_voxel = 8 + _ALLOCATOR_OVERHEAD * peak_activations * value_bytes
        device_name = "mps" if config.device == "mps" else f"{self.thread_count} CPU cores"
        if config.device == "cuda":
            device_name = f"{torch_device} ({torch.cuda.get_device_name(torch_device)})"
            self.device = TorchDevice(torch_device)
        self.description = f"PyTorch {torch.__version__} on {device_name}, {precision}"

    def run_network(self, tensors: Tensors) -> None:
        self._run_graph(self._network, tensors)

    def compile_graph(self, graph: TextGraph) -> GraphRunner:
        return partial(self._run_graph, Graph(graph.serialise(), self._torch_device))

    def close(self) -> None:
        self._finalizer()

    def _run_graph(self, graph: Graph, tensors: Tensors) -> None:
        with translate_memory_errors(), torch.no_grad(), self._apply_settings():
            inputs = {name: torch.as_tensor(tensors[name], device=self._torch_device) for name in graph.input_names}
            for name, result in graph.compute_outputs(inputs).items():
                torch.as_tensor(tensors[name]).copy_(result)

    @contextlib.contextmanager
    def _apply_settings(self) -> Iterator[None]:
        """Set the stream, TF32 flag or thread count, and restore them on exit: the caller may also use PyTorch."""
        with contextlib.ExitStack() as scope:
            if self.device:
                scope.enter_context(torch.cuda.stream(self.device.compute_stream))
                if self._fp32:
                    scope.enter_context(_cudnn_flags_lock)
                    scope.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            elif self._torch_device.type == "cpu":
                scope.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.thread_count)
            yield


def _select_device(config: BackendConfig) -> torch.device:
    if config.device == "cuda":
        if config.device_index >= torch.cuda.device_count() or not torch.cuda.is_available():
            raise UnavailableError(f"PyTorch {torch.__version__} finds no GPU cuda:{config.device_index}")
        return torch.device("cuda", config.device_index)
    if config.device == "mps" and not torch.backends.mps.is_available():
        raise UnavailableError(f"PyTorch {torch.__version__} finds no Apple GPU")
    return torch.device(config.device)


def _free_weights(graph: Graph, device: torch.device) -> None:
    graph.constants.clear()
    if device.type != "cpu":
        with contextlib.suppress(RuntimeError):  # after a fault on the GPU, this error would hide the first
            torch.get_device_module(device).empty_cache()
