"""Volumes without efficient random access: compressed, chunked, or stored in another axis order.

Tiles overlap and are not aligned with chunks, so such a volume is decoded once, into a scratch file.
"""

import contextlib
import errno
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape, get_region_shape, shift_region
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.axes import AxisMapping
from jvs.runtime.volumes.base import Volume, validate_array_spec
from jvs.runtime.volumes.chunking import SLAB_VOXELS, split_regions, to_global_region
from jvs.runtime.volumes.disk import create_scratch_file
from jvs.runtime.volumes.output_spec import Geometry
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.write_coalescing import WriteCoalescer

_MAX_BLOCK_VOXELS = 2**22
"""Small chunks are read together in blocks of up to this size, for long rows and few calls."""
_MAX_CHUNKS_PER_BLOCK = 256
"""A library allocates several kilobytes for each chunk in flight, at any chunk size."""
_INVALID_OFFSET_ERRNOS = (errno.EINVAL, errno.EOVERFLOW)


@contextlib.contextmanager
def wrap_decoder_errors(message: str) -> Iterator[None]:
    """Convert any exception of a parser or codec to a JvsError with `message`. An I/O failure remains an OSError."""
    try:
        yield
    except JvsError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno and error.errno not in _INVALID_OFFSET_ERRNOS:
            raise
        raise JvsError(f"{message} ({error})") from None


class StagedVolume(Volume):
    """Decodes on the first read, so that a caller can check `reader_bytes` before that memory is allocated."""

    def __init__(self, mapping: AxisMapping, dtype: np.dtype[Any], geometry: Geometry, scratch_directory: Path | None):
        validate_array_spec(mapping.shape, dtype)
        self.shape, self.frame_count, self.axes = mapping.shape, mapping.frame_count, mapping.axis_names
        self.axis_mapping, self.dtype, self.geometry = mapping, dtype, geometry
        self.scratch_directory = scratch_directory
        self._scratch_volume: RawVolume | None = None
        self._lock = threading.Lock()

    @abstractmethod
    def decode_to_scratch(self, target: RawVolume) -> None:
        """Write every voxel to `target`, which has this volume's shape and dtype."""

    def read_into(self, region: Region, out: Array) -> None:
        with self._lock:
            if self._scratch_volume is None:
                with contextlib.ExitStack() as on_failure:
                    file = on_failure.enter_context(create_scratch_file(self.scratch_directory))
                    target = RawVolume(file, 0, self.shape, self.dtype)
                    self.decode_to_scratch(target)
                    on_failure.pop_all()
                self._scratch_volume = target
        self._scratch_volume.read_into(region, out)

    def close(self) -> None:
        if self._scratch_volume is not None:
            self._scratch_volume.close()


def select_block_shape(mapping: AxisMapping, chunk_shape: Shape) -> Shape:
    """Return the shape of one read: whole chunks, grouped along X first. Both shapes are in the stored axis order."""
    block_shape = list(chunk_shape)
    for axis in reversed(mapping.mapped_axes):
        limit_by_chunks = _MAX_CHUNKS_PER_BLOCK * math.prod(chunk_shape) // math.prod(block_shape)
        limit_by_voxels = _MAX_BLOCK_VOXELS // math.prod(block_shape)
        axis_chunk_count = math.ceil(mapping.stored_shape[axis] / chunk_shape[axis])
        block_shape[axis] *= max(1, min(limit_by_chunks, limit_by_voxels, axis_chunk_count))
    return tuple(block_shape)


def copy_transposed(
    read_block: Callable[[Region], Array], block_shape: Shape, mapping: AxisMapping, target: RawVolume
) -> None:
    """Copy an array to `target` in (T, Z, Y, X) order. `read_block` returns a region in the stored axis order."""
    coalescer = WriteCoalescer(target)
    for stored_region in split_regions(mapping.stored_shape, block_shape):
        _write_transposed(read_block(stored_region), stored_region, mapping, coalescer)
    coalescer.check_complete()


def _write_transposed(values: Array, stored_region: Region, mapping: AxisMapping, target: WriteCoalescer) -> None:
    series_region = tuple(slice(0, 1) if index is None else stored_region[index] for index in mapping.stored_indices)
    axes = mapping.mapped_axes
    series = np.moveaxis(values, axes, range(len(axes))).reshape(get_region_shape(series_region))
    height, width = series.shape[2:]
    # Transposition copies a few planes at a time. Planes are not split, so adjacent blocks have the same row ranges.
    slab_shape = (max(1, SLAB_VOXELS // (height * width)), height, width)
    for frame_index, stack in enumerate(series, series_region[0].start):
        region = shift_region(series_region[1:], frame_index * mapping.series_shape[1])
        for slab in split_regions(stack.shape, slab_shape):
            target.write(to_global_region(slab, region), stack[slab])
