"""A `Device` on PyTorch's CUDA API, which also serves AMD GPUs."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.errors import DeviceMemoryError

_MPS_OUT_OF_MEMORY = "out of memory"
"""MPS has no exception type for an allocation failure."""


@contextlib.contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise `DeviceMemoryError` in place of PyTorch's out-of-memory errors."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or _MPS_OUT_OF_MEMORY in str(error):
            raise DeviceMemoryError("PyTorch ran out of device memory") from None
        raise


class TorchDevice:
    """Buffers are uint8 tensors, which PyTorch frees when they are no longer referenced."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.compute_stream = torch.cuda.Stream(device)
        self._idle_streams: deque[torch.cuda.Stream] = deque()

    def get_free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self._device)[0])

    def allocate_buffer(self, byte_count: int) -> Tensor:
        with translate_memory_errors():
            return torch.empty(byte_count, dtype=torch.uint8, device=self._device)

    def free_buffer(self, buffer: Tensor) -> None:
        buffer.untyped_storage().resize_(0)  # also if a traceback still refers to the tensor

    def view_buffer(self, buffer: Tensor, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        return buffer[: math.prod(shape) * dtype.itemsize].view(getattr(torch, dtype.name)).view(shape)

    def allocate_pinned(self, byte_count: int) -> Array:
        with torch.cuda.stream(self.compute_stream):  # selects the device, so that no context is created on cuda:0
            return torch.empty(byte_count, dtype=torch.uint8, pin_memory=True).numpy()

    def upload_array(self, target: Tensor, source: Array) -> None:
        self._transfer_tensor(target, torch.from_numpy(source))

    def download_array(self, target: Array, source: Tensor) -> None:
        self._transfer_tensor(torch.from_numpy(target), source)

    def copy_array(self, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self.compute_stream):
            target.copy_(source)

    def synchronize_compute(self) -> None:
        _synchronize_stream(self.compute_stream)

    def _transfer_tensor(self, target: Tensor, source: Tensor) -> None:
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            # PyTorch assigns streams round-robin from one pool per priority, so this is never the compute stream.
            stream = torch.cuda.Stream(self._device, priority=-1)
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        _synchronize_stream(stream)
        self._idle_streams.append(stream)


def _synchronize_stream(stream: torch.cuda.Stream) -> None:
    """Wait on a blocking event, since `Stream.synchronize` spins on a CPU core."""
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
