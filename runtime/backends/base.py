"""The interfaces of a backend and of the device memory that it computes in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.settings import resolve_thread_count

WEIGHT_COPIES = 6
"""Host memory for a model, in multiples of its file size: the file, an FP32 copy, and the library's own copies."""
DeviceArray = Any
"""An array in a `Device`'s memory. It has `shape`, and indexing it by a `Region` gives a view."""
Tensors = Mapping[str, DeviceArray]
"""Contiguous arrays by name: a graph's inputs in order, then the preallocated outputs."""
GraphRunner = Callable[[Tensors], None]


@dataclass(frozen=True)
class BackendConfig:
    """What a backend runs on. The default is the CPU in FP32, the reference for parity checks."""

    device: str = "cpu"
    """`cpu`, `cuda` or `mps`."""
    device_index: int = 0
    fp32: bool = True
    thread_count: int = field(default_factory=resolve_thread_count)
    tile_shape: Shape | None = None
    """The user's `--tile`, which an engine's optimisation profile must include."""


@dataclass(frozen=True)
class TextGraph:
    """A small ONNX graph without weights, in ONNX's textual syntax."""

    text: str
    max_input_shapes: Mapping[str, Shape]
    """The maximum shape of each input with dynamic dimensions. The minimum of each dimension is 1."""
    probe_scalars: Mapping[str, float]
    """Parity check values for the scalar inputs where a random value would be invalid."""

    def serialise(self) -> bytes:
        """Return the graph as the bytes of an ONNX file."""
        import onnx.parser  # slow to import, and not needed if the engine is cached

        return bytes(onnx.parser.parse_model(self.text).SerializeToString())


class Device(Protocol):
    """A GPU's memory and streams. Every method may be called from any thread."""

    def get_free_bytes(self) -> int:
        """Return the device memory that no process has allocated."""

    def allocate_buffer(self, byte_count: int) -> Any:
        """Return a handle to device memory. Raises `DeviceMemoryError`."""

    def free_buffer(self, buffer: Any) -> None:
        """Free a buffer that no queued operation uses."""

    def view_buffer(self, buffer: Any, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        """Return the start of `buffer` as a contiguous array."""

    def allocate_pinned(self, byte_count: int) -> Array:
        """Return page-locked host memory as uint8. It is valid until the backend is closed."""

    def upload_array(self, target: DeviceArray, source: Array) -> None:
        """Copy a contiguous host array to the device on a separate stream, and block until the copy is complete."""

    def download_array(self, target: Array, source: DeviceArray) -> None:
        """Copy a contiguous device array to the host on a separate stream, and block until the copy is complete."""

    def copy_array(self, target: DeviceArray, source: DeviceArray) -> None:
        """Queue a copy between two 3D views on the compute stream."""

    def synchronize_compute(self) -> None:
        """Block until the compute stream is idle."""


class Backend(ABC):
    """Runs one model. It frees its resources when it is closed or garbage collected.

    Calls that run a graph must not be concurrent. With a `device` they take its arrays, and only queue work on its
    compute stream. Without one they take NumPy arrays, and block.
    """

    description = ""
    """The library, device and precision."""
    device: Device | None = None
    thread_count = 1
    fixed_host_bytes = 0
    """The host memory that does not depend on the tile size."""
    activation_bytes_per_voxel = 0.0
    """Per effective voxel of a tile: in device memory if there is a `device`, otherwise in host memory."""
    max_tile_shape: Shape | None = None
    build_seconds = 0.0
    """Time spent building engines, which is 0 if they were cached."""
    has_run_inference = False
    """Whether opening it ran a tile, which starts threads that do not survive a fork."""

    def prepare_network(self, input_shape: Shape) -> None:  # noqa: B027  (only some libraries specialise)
        """Specialise for an input tensor of this shape. It precedes `run_network`, and is cheap if repeated."""

    @abstractmethod
    def run_network(self, tensors: Tensors) -> None:
        """Fill the model's output tensor."""

    def compile_graph(self, graph: TextGraph) -> GraphRunner:
        """Return a function that runs `graph` in FP32. Required of backends that have a `device`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027  (not every library has something to free)
        """Free all resources. A second call does nothing."""
