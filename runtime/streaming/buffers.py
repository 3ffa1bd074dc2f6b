"""Reusable device buffers."""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.backends.base import Device, DeviceArray


class BufferPool:
    """Keeps released buffers by size, since freeing one synchronises the whole device. Threads may share it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._allocated: list[Any] = []
        self._idle: dict[int, deque[Any]] = defaultdict(deque)

    def acquire_buffer(self, byte_count: int) -> Any:
        """Return an idle buffer of `byte_count`, or allocate one."""
        try:
            return self._idle[byte_count].pop()
        except IndexError:
            buffer = self.device.allocate_buffer(byte_count)
        self._allocated.append(buffer)
        return buffer

    def release_buffer(self, buffer: Any, byte_count: int) -> None:
        self._idle[byte_count].append(buffer)

    @contextlib.contextmanager
    def borrow_buffer(self, byte_count: int) -> Iterator[Any]:
        buffer = self.acquire_buffer(byte_count)
        try:
            yield buffer
        finally:
            self.release_buffer(buffer, byte_count)

    def borrow_array(
        self, shape: Shape, dtype: np.dtype[Any], scope: contextlib.ExitStack, capacity: int | None = None
    ) -> DeviceArray:
        """Return an array in a buffer of `capacity` elements, which is released when `scope` closes.

        The default capacity is the next power of two, so that arrays of similar sizes share buffers.
        """
        capacity = capacity or 1 << math.prod(shape).bit_length()
        buffer = scope.enter_context(self.borrow_buffer(capacity * dtype.itemsize))
        return self.device.view_buffer(buffer, shape, dtype)

    def upload_arrays(self, arrays: Mapping[str, Array], scope: contextlib.ExitStack) -> dict[str, DeviceArray]:
        """Upload small arrays to buffers that are released when `scope` closes."""
        tensors = {}
        for name, array in arrays.items():
            tensors[name] = self.borrow_array(array.shape, array.dtype, scope)
            self.device.upload_array(tensors[name], array)
        return tensors

    def free_buffers(self) -> None:
        """Free every buffer, idle or not. The pool must not be used afterwards."""
        while self._allocated:
            self.device.free_buffer(self._allocated.pop())
