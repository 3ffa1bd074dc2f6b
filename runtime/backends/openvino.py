"""OpenVINO on the CPU, in bfloat16 if the CPU supports it."""

from typing import Any

import openvino as ov

from jvs.runtime.arrays import Shape
from jvs.runtime.backends.base import WEIGHT_COPIES, Backend, BackendConfig, Tensors
from jvs.runtime.backends.openvino_rewrites import rewrite_shuffles
from jvs.runtime.models.file import INPUT, ModelFile

_LAYOUT_OVERHEAD = 1.05
"""OpenVINO pads channels to its block size."""


class OpenVinoBackend(Backend):
    """The graph is compiled for one tile shape at a time, which runs much faster than with dynamic shapes."""

    def __init__(self, file: ModelFile, config: BackendConfig) -> None:
        self.core = ov.Core()
        self.graph = self.core.read_model(file.serialise(fp32=True))
        precision, hint, value_bytes = "fp32", "f32", 4
        allows_bf16 = not config.fp32 and file.metadata.bf16
        if allows_bf16 and "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            precision, hint, value_bytes = "bf16", "bf16", 2
        self.config = {
            "INFERENCE_PRECISION_HINT": hint,
            "INFERENCE_NUM_THREADS": config.thread_count,
            "NUM_STREAMS": 1,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        self.description = f"OpenVINO on {config.thread_count} CPU cores, {precision}"
        self.fixed_host_bytes = WEIGHT_COPIES * len(file.content)
        # The 4 bytes are a float32 copy of the tile.
        self.activation_bytes_per_voxel = 4 + _LAYOUT_OVERHEAD * file.metadata.peak_activations_per_voxel * value_bytes
        self.infer_request: Any = None
        self._input_shape: Shape | None = None

    def specialise_graph(self, input_shape: Shape) -> Any:
        """Return the graph as it is compiled for an input tensor of this shape."""
        graph = self.graph.clone()
        graph.reshape({INPUT: list(input_shape)})
        rewrite_shuffles(graph, self.config["INFERENCE_PRECISION_HINT"] == "f32")
        return graph

    def prepare_network(self, input_shape: Shape) -> None:
        if input_shape != self._input_shape:
            self.infer_request = self._input_shape = None  # first, so that two sets of buffers never exist together
            compiled = self.core.compile_model(self.specialise_graph(input_shape), "CPU", self.config)
            self.infer_request, self._input_shape = compiled.create_infer_request(), input_shape

    def run_network(self, tensors: Tensors) -> None:
        for name, array in tensors.items():
            self.infer_request.set_tensor(name, ov.Tensor(array, shared_memory=True))
        self.infer_request.infer(share_outputs=True)

    def close(self) -> None:
        self.infer_request = self.graph = self._input_shape = None


create_backend = OpenVinoBackend
