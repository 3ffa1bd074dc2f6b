"""A frame's stored voxels in device memory."""

import threading
import weakref
from functools import partial
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Region, get_region_shape, intersect_regions, to_local_region
from jvs.runtime.backends.base import Device, DeviceArray
from jvs.runtime.streaming.buffers import BufferPool
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.transfers import TransferPool
from jvs.runtime.volumes.base import Volume


class FrameSource:
    """Reads a frame for upload: each of `parts` separately, as float16 if that is its stored type, else as float32.

    TensorRT has no 16-bit integer input, so the host converts integers. A type that float32 cannot hold exactly has
    `host_offset` subtracted first.
    """

    def __init__(self, job: FrameJob) -> None:
        volume = job.volume
        self._is_exact = volume.exact_dtype == np.float32
        self.parts = volume.parts if self._is_exact else (volume,)
        self.host_offset = 0.0 if self._is_exact else job.params.offset
        self.dtypes = tuple(np.dtype("f2" if part.dtype.name == "float16" else "f4") for part in self.parts)

    def read_slab(self, part: Volume, region: Region, values: Array) -> None:
        """Fill `values` with a region of one of `parts`."""
        if self._is_exact:
            part.read_into(region, values)
            return
        with np.errstate(over="ignore"):
            np.subtract(part.read(region), self.host_offset, out=values, casting="same_kind")


class Chunk:
    """One region of each part of a frame. Its buffers return to the pool when it is no longer referenced."""

    def __init__(self, source: FrameSource, region: Region, buffer_voxels: int) -> None:
        self._source, self._region, self._buffer_voxels = source, region, buffer_voxels
        self._arrays: list[DeviceArray] = []
        self._lock = threading.Lock()

    def upload_once(self, pool: BufferPool, readers: TransferPool) -> None:
        """Read and upload the chunk, or wait for the thread that is doing so."""
        with self._lock:
            if not self._arrays:
                parts = zip(self._source.parts, self._source.dtypes)
                self._arrays = [self._upload_part(pool, readers, *part) for part in parts]

    def copy_overlap(self, device: Device, targets: list[DeviceArray], target_region: Region) -> None:
        """Queue copies of the chunk's voxels within `target_region` to `targets`, one array for each part."""
        overlap = intersect_regions(self._region, target_region)
        if all(get_region_shape(overlap)):
            target_index, source_index = to_local_region(overlap, target_region), to_local_region(overlap, self._region)
            for target, array in zip(targets, self._arrays):
                device.copy_array(target[target_index], array[source_index])

    def _upload_part(self, pool: BufferPool, readers: TransferPool, part: Volume, dtype: np.dtype[Any]) -> DeviceArray:
        byte_count = self._buffer_voxels * dtype.itemsize
        buffer = pool.acquire_buffer(byte_count)
        weakref.finalize(self, pool.release_buffer, buffer, byte_count)
        array = pool.device.view_buffer(buffer, get_region_shape(self._region), dtype)
        readers.upload_region(array, self._region, dtype, partial(self._source.read_slab, part))
        return array
