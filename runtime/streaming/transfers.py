"""Reader and writer threads, which move bytes between files and device memory through small pinned buffers."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Region, get_region_shape
from jvs.runtime.backends.base import Device, DeviceArray
from jvs.runtime.streaming.timer import StageTimer
from jvs.runtime.volumes.chunking import SLAB_VOXELS, split_slabs, to_global_region

STAGING_BYTES = 2 * SLAB_VOXELS * 4
"""The largest float32 slab. It fits the last-level cache, and takes milliseconds to pin."""
SlabFunction = Callable[[Region, Array], None]
"""Fills or consumes the values of one region."""


def select_transfer_thread_count(thread_count: int) -> int:
    """Return the size of each of the two pools: half of `--threads`, from 2 to 8.

    With 2, one thread's file access overlaps the other's copy. Beyond 8, the file system is the limit.
    """
    return min(max(thread_count // 2, 2), 8)


class TransferPool:
    """Threads that each own one pinned buffer, and transfer a region one slab at a time."""

    def __init__(self, device: Device, timer: StageTimer, thread_count: int, name: str) -> None:
        self._device, self._timer = device, timer
        self._threads = ThreadPoolExecutor(thread_count, name)
        self._idle_buffers: deque[Array] = deque()

    def upload_region(self, target: DeviceArray, region: Region, dtype: np.dtype[Any], read_slab: SlabFunction) -> None:
        """Fill `target`, which holds `region`, with the values from `read_slab`."""

        def upload_slab(slab: Region, values: Array) -> None:
            with self._timer.measure_stage("read"):
                read_slab(to_global_region(slab, region), values)
            with self._timer.measure_stage("upload"):
                self._device.upload_array(target[slab], values)

        self._map_slabs(upload_slab, region, dtype)

    def download_region(
        self, source: DeviceArray, region: Region, dtype: np.dtype[Any], write_slab: SlabFunction
    ) -> None:
        """Pass the values of `source`, which holds `region`, to `write_slab`."""

        def download_slab(slab: Region, values: Array) -> None:
            with self._timer.measure_stage("download"):
                self._device.download_array(values, source[slab])
            with self._timer.measure_stage("write"):
                write_slab(to_global_region(slab, region), values)

        self._map_slabs(download_slab, region, dtype)

    def close(self) -> None:
        self._threads.shutdown()

    def _map_slabs(self, transfer_slab: SlabFunction, region: Region, dtype: np.dtype[Any]) -> None:
        """Return or raise only when no thread uses the device array or the file any more."""
        futures = [
            self._threads.submit(self._transfer_with_buffer, transfer_slab, slab, dtype)
            for slab in split_slabs(get_region_shape(region))
        ]
        wait(futures, return_when=FIRST_EXCEPTION)
        started = [future for future in futures if not future.cancel()]
        wait(started)
        for future in started:
            future.result()

    def _transfer_with_buffer(self, transfer_slab: SlabFunction, slab: Region, dtype: np.dtype[Any]) -> None:
        try:
            buffer = self._idle_buffers.pop()
        except IndexError:
            buffer = self._device.allocate_pinned(STAGING_BYTES)
        try:
            shape = get_region_shape(slab)
            transfer_slab(slab, buffer.view(dtype)[: math.prod(shape)].reshape(shape))
        finally:
            self._idle_buffers.append(buffer)
