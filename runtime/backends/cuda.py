"""A `Device` on the CUDA driver API, which TensorRT and ONNX Runtime share. `cuda.core` has no strided copy."""

import contextlib
import ctypes
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape, get_region_shape
from jvs.runtime.backends.nvidia import DeviceProperties
from jvs.runtime.errors import DeviceMemoryError, JvsError


class CudaContext:
    """A GPU's primary context. Driver calls raise their errors instead of returning them."""

    def __init__(self, properties: DeviceProperties) -> None:
        self.properties = properties
        self.description = f"cuda:{properties.index} ({properties.name})"
        self.driver = properties.import_library("cuda.bindings.driver")
        self.call_driver("cuInit", 0)
        self._handle = self.call_driver("cuDevicePrimaryCtxRetain", self.call_driver("cuDeviceGet", properties.index))
        self.make_current()

    def call_driver(self, function_name: str, *arguments: Any) -> Any:
        """Call a driver function, and return its results without the status."""
        status, *values = getattr(self.driver, function_name)(*arguments)
        if status == self.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise DeviceMemoryError("the GPU is out of memory")
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise JvsError(f"{function_name} failed: {status.name}")
        return values[0] if len(values) == 1 else values

    def make_current(self) -> None:
        """Bind the context to the calling thread."""
        self.call_driver("cuCtxSetCurrent", self._handle)


@dataclass(frozen=True)
class CudaArray:
    """A strided view of device memory. `strides` are in bytes."""

    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, region: Region) -> Self:
        offset = sum(map(operator.mul, (span.start for span in region), self.strides))
        return replace(self, address=self.address + offset, shape=get_region_shape(region))


@dataclass(frozen=True)
class _Stream:
    handle: Any
    event: Any
    """Created with blocking synchronisation, so that waiting for the stream takes no CPU time."""


class CudaDevice:
    """Owns every buffer and stream that it creates, until `close`."""

    def __init__(self, context: CudaContext) -> None:
        self.context = context
        self._driver, self._call_driver = context.driver, context.call_driver
        self._resources = contextlib.ExitStack()
        self._buffers: set[int] = set()
        self._idle_streams: deque[_Stream] = deque()
        self._compute_stream = self._create_stream()
        self.compute_stream_handle = int(self._compute_stream.handle)

    def get_free_bytes(self) -> int:
        self.context.make_current()
        return int(self._call_driver("cuMemGetInfo")[0])

    def allocate_buffer(self, byte_count: int) -> int:
        self.context.make_current()
        address = int(self._call_driver("cuMemAlloc", max(byte_count, 1)))
        self._buffers.add(address)
        return address

    def free_buffer(self, buffer: int) -> None:
        self.context.make_current()
        self._buffers.remove(buffer)
        self._call_driver("cuMemFree", buffer)

    def view_buffer(self, buffer: int, shape: Shape, dtype: np.dtype[Any]) -> CudaArray:
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return CudaArray(buffer, shape, strides, dtype)

    def allocate_pinned(self, byte_count: int) -> Array:
        address = int(self._create_resource("cuMemHostAlloc", "cuMemFreeHost", byte_count, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * byte_count).from_address(address))

    def upload_array(self, target: CudaArray, source: Array) -> None:
        with self._use_copy_stream() as stream:
            self._call_driver("cuMemcpyHtoDAsync", target.address, source.ctypes.data, source.nbytes, stream)

    def download_array(self, target: Array, source: CudaArray) -> None:
        with self._use_copy_stream() as stream:
            self._call_driver("cuMemcpyDtoHAsync", target.ctypes.data, source.address, target.nbytes, stream)

    def copy_array(self, target: CudaArray, source: CudaArray) -> None:
        copy = self._driver.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = self._driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch, copy.srcHeight = _get_pitched_pointer(source)
        copy.dstDevice, copy.dstPitch, copy.dstHeight = _get_pitched_pointer(target)
        copy.Depth, copy.Height, width = source.shape
        copy.WidthInBytes = width * source.dtype.itemsize
        self.context.make_current()
        self._call_driver("cuMemcpy3DAsync", copy, self._compute_stream.handle)

    def synchronize_compute(self) -> None:
        self._synchronize_stream(self._compute_stream)

    def close(self, release_library: Callable[[], object]) -> None:
        """Wait for queued work, call `release_library`, and free everything.

        After a fault on the GPU every driver call fails. Those errors are suppressed, since they would hide the fault.
        """
        with contextlib.suppress(JvsError), self._resources:
            try:
                self.synchronize_compute()
            finally:
                release_library()
            for buffer in list(self._buffers):
                self.free_buffer(buffer)

    @contextlib.contextmanager
    def _use_copy_stream(self) -> Iterator[Any]:
        self.context.make_current()
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = self._create_stream()
        yield stream.handle
        self._synchronize_stream(stream)
        self._idle_streams.append(stream)

    def _synchronize_stream(self, stream: _Stream) -> None:
        self.context.make_current()
        self._call_driver("cuEventRecord", stream.event, stream.handle)
        self._call_driver("cuEventSynchronize", stream.event)

    def _create_stream(self) -> _Stream:
        stream_flags = int(self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        event_flags = int(self._driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
        handle = self._create_resource("cuStreamCreate", "cuStreamDestroy", stream_flags)
        return _Stream(handle, self._create_resource("cuEventCreate", "cuEventDestroy", event_flags))

    def _create_resource(self, constructor_name: str, destructor_name: str, *arguments: Any) -> Any:
        self.context.make_current()
        handle = self._call_driver(constructor_name, *arguments)
        self._resources.callback(self._call_driver, destructor_name, handle)
        return handle


def _get_pitched_pointer(array: CudaArray) -> tuple[int, int, int]:
    """Return the address, the bytes per row and the rows per plane of the allocation that `array` views."""
    plane_bytes, row_bytes, _ = array.strides
    return array.address, row_bytes, plane_bytes // row_bytes
