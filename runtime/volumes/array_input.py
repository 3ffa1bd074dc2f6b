"""Reads regions of a caller's array, which may be lazy: dask, Zarr, HDF5 or a memory map."""

import math
import threading
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Region, count_voxels, intersect_regions, to_local_region
from jvs.runtime.errors import JvsError, check_cancelled
from jvs.runtime.volumes.base import Geometry, Volume, validate_array_spec

_MAX_READ_AHEAD_VOXELS = 2**23
_READER_THREAD_COUNT = 3
"""For the memory estimate: parameter estimation, and the host executor's two workers."""


def to_indexable_array(values: Any) -> Any:
    """Return `values` unchanged if it has a shape, a NumPy dtype and indexing, and otherwise as a NumPy array."""
    has_numpy_dtype = isinstance(getattr(values, "dtype", None), np.dtype)
    is_indexable = has_numpy_dtype and hasattr(values, "shape") and hasattr(values, "__getitem__")
    return values if is_indexable else _convert_to_numpy(values)


def _convert_to_numpy(values: Any) -> Array:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise JvsError(f"the input cannot be read as an array of numbers ({error})") from None


class ArrayInput(Volume):
    """(Z, Y, X) or (T, Z, Y, X), or with `is_2d_allowed` one (Y, X) plane. A read raises once `cancel_event` is set.

    Tiles are read a few planes at a time, which would decode each chunk of a chunked array many times. So a read
    extends along Z to the end of its chunk, and each thread caches its latest read.
    """

    def __init__(
        self,
        array: Any,
        geometry: Geometry | None = None,
        cancel_event: threading.Event | None = None,
        is_2d_allowed: bool = False,
    ) -> None:
        self._array, self._cancel_event = to_indexable_array(array), cancel_event
        self.shape, self.dtype, self.geometry = tuple(self._array.shape), self._array.dtype, geometry or Geometry()
        if any(length is None or math.isnan(length) for length in self.shape):
            raise JvsError(f"the input's shape, {self.shape}, has an unknown length")
        self._ndim = len(self.shape)
        if self._ndim == 2 and is_2d_allowed:
            self.shape = (1, *self.shape)
        elif self._ndim == 4 and all(self.shape):
            self.frame_count, self.shape = self.shape[0], (self.shape[0] * self.shape[1], *self.shape[2:])
        validate_array_spec(self.shape, self.dtype)
        self._frame_depth = self.shape[0] // self.frame_count
        self._chunk_depth = _get_chunk_depth(self._array)
        self._thread_cache = threading.local()
        if self._chunk_depth > 1:
            cached_voxels = min(_MAX_READ_AHEAD_VOXELS, self._chunk_depth * math.prod(self.shape[1:]))
            self.reader_bytes = _READER_THREAD_COUNT * cached_voxels * self.dtype.itemsize

    def read_into(self, region: Region, out: Array) -> None:
        start, stop = region[0].start, region[0].stop
        while start < stop:
            check_cancelled(self._cancel_event)
            frame_index, first_plane = divmod(start, self._frame_depth)
            planes = slice(first_plane, min(self._frame_depth, first_plane + stop - start))
            values = self._read_frame_region(frame_index, (planes, *region[1:]))
            out[start - region[0].start :][: len(values)] = values
            start += len(values)

    def _read_frame_region(self, frame_index: int, region: Region) -> Array:
        """Return the planes of `region`, or only its leading planes if the cache contains only those."""
        if self._chunk_depth == 1:
            return self._index_array(frame_index, region)
        planes, cache = region[0], self._thread_cache
        first_plane_region = (slice(planes.start, planes.start + 1), *region[1:])
        is_same_frame = getattr(cache, "frame_index", None) == frame_index
        if not is_same_frame or intersect_regions(first_plane_region, cache.region) != first_plane_region:
            max_stop = min(self._frame_depth, planes.start + _MAX_READ_AHEAD_VOXELS // count_voxels(region[1:]))
            stop = min(max_stop, math.ceil(planes.stop / self._chunk_depth) * self._chunk_depth)
            if stop <= planes.stop:
                return self._index_array(frame_index, region)
            extended_region = (slice(planes.start, stop), *region[1:])
            cache.values = self._index_array(frame_index, extended_region)
            cache.frame_index, cache.region = frame_index, extended_region
        values: Array = cache.values[to_local_region(region, cache.region)]
        return values

    def _index_array(self, frame_index: int, region: Region) -> Array:
        values = _convert_to_numpy(self._array[(frame_index, *region)[-self._ndim :]])
        return values[None] if self._ndim == 2 else values


def _get_chunk_depth(array: Any) -> int:
    """Return a chunk's length along Z, or 1 without chunks. Dask and xarray list every chunk's length on each axis."""
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple) or len(chunks) < 3:
        return 1
    return int(np.max(chunks[-3]))
