"""Deserialised engines and their execution contexts, which share one workspace and one stream."""

from types import ModuleType
from typing import Any

from jvs.runtime.arrays import format_shape
from jvs.runtime.backends.base import Tensors
from jvs.runtime.backends.cuda import CudaDevice
from jvs.runtime.backends.tensorrt.library import RTX, create_instance, create_logged_error
from jvs.runtime.models.file import Engine


class Workspace:
    """Device memory for activations. It grows to the largest size that any engine has requested."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self.address = self.byte_count = 0

    def reserve_bytes(self, byte_count: int) -> None:
        if byte_count > self.byte_count:
            self.free_buffer()
            self.address, self.byte_count = self._device.allocate_buffer(byte_count), byte_count

    def free_buffer(self) -> None:
        """Wait for the compute stream, and free the buffer."""
        if self.byte_count:
            self._device.synchronize_compute()
            address, self.address, self.byte_count = self.address, 0, 0
            self._device.free_buffer(address)


class EngineRunner:
    """Runs one engine at a time. It does not refer to the backend, so the backend's finalizer can hold it."""

    def __init__(self, trt: ModuleType, device: CudaDevice, workspace: Workspace) -> None:
        self._trt, self._device, self._workspace = trt, device, workspace
        self._runtime = create_instance(trt, "Runtime")
        self._engine: Any = None
        self._config: Any = None
        self._kernel_cache: Any = None
        self._context: Any = None

    def load_engine(self, engine: Engine, kernels: bytes) -> None:
        """Replace any earlier engine. `kernels` is an earlier result of `serialise_kernels`, or empty."""
        self.unload_engine()  # first, so that two engines are never in memory together
        self._device.context.make_current()
        self._engine = self._runtime.deserialize_cuda_engine(engine.plan)
        if self._engine is None:
            raise create_logged_error(self._trt, f"load an engine built by {engine.tensorrt_package} {engine.version}")
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._trt.__name__ == RTX:
            self._config = self._engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(strategy)
            self._kernel_cache = self._config.create_runtime_cache()
            if kernels:
                self._kernel_cache.deserialize(kernels)  # it ignores kernels that are corrupt or from another driver
            self._config.set_runtime_cache(self._kernel_cache)
            self._context = self._engine.create_execution_context(self._config)
        else:
            self._context = self._engine.create_execution_context(strategy)
        if self._context is None:
            raise create_logged_error(self._trt, "create an execution context")

    def run_engine(self, tensors: Tensors) -> None:
        """Queue one execution on the compute stream."""
        context, workspace = self._context, self._workspace
        self._device.context.make_current()
        for name, array in tensors.items():
            is_input = self._engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT
            if is_input and array.shape and not context.set_input_shape(name, array.shape):
                raise create_logged_error(self._trt, f"set the shape of {name} to {format_shape(array.shape)}")
            if not context.set_tensor_address(name, array.address):
                raise create_logged_error(self._trt, f"bind {name}")
        workspace.reserve_bytes(context.update_device_memory_size_for_shapes() or self._engine.device_memory_size_v2)
        context.set_device_memory(workspace.address, workspace.byte_count)
        if not context.execute_async_v3(self._device.compute_stream_handle):
            raise create_logged_error(self._trt, "run a tile")

    def serialise_kernels(self) -> bytes:
        """Return what TensorRT-RTX has compiled so far. Standard TensorRT compiles nothing at run time."""
        if self._kernel_cache is None:
            return b""
        self._device.context.make_current()
        return bytes(self._kernel_cache.serialize() or b"")

    def unload_engine(self) -> None:
        """Release each object before the one that created it. No execution may be queued."""
        self._context = self._kernel_cache = self._config = self._engine = None
