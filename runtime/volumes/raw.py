"""Reads and writes regions of an uncompressed, C-ordered array in a file.

It uses pread and pwrite instead of mmap, so that a truncated input or a full disk raises an error for that file and
not a SIGBUS that ends the whole batch.
"""

import math
import os
from typing import IO, Any

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape, get_region_shape
from jvs.runtime.errors import TruncatedFileError
from jvs.runtime.volumes.base import Volume, VolumeWriter, validate_array_spec
from jvs.runtime.volumes.casts import cast_into
from jvs.runtime.volumes.disk import preallocate_file
from jvs.runtime.volumes.output_spec import Geometry

MAX_READ_GAP_BYTES = 16_000
"""A gap between rows of up to this size is faster to read and discard than to skip with another system call."""
_BUFFER_BYTES = 2**20
"""Rows that need cropping or casting are read into a buffer of at most this size, but of at least one row."""


def make_truncation_error(expected_bytes: int, actual_bytes: int) -> TruncatedFileError:
    return TruncatedFileError(f"the file is truncated: expected {expected_bytes:,} bytes, found {actual_bytes:,}")


def view_bytes(values: Array) -> memoryview:
    """Return the buffer of a contiguous array, without copying."""
    return values.reshape(-1).view(np.uint8).data


class RawVolume(Volume, VolumeWriter):
    """A (Z, Y, X) array at the offsets from `data_start` to `data_end` of `file`. `close` closes `file`."""

    def __init__(
        self,
        file: IO[bytes],
        data_start: int,
        shape: Shape,
        dtype: np.dtype[Any],
        geometry: Geometry | None = None,
        frame_count: int = 1,
    ) -> None:
        validate_array_spec(shape, dtype)
        self.file, self.data_start, self.data_end = file, data_start, data_start + math.prod(shape) * dtype.itemsize
        self.shape, self.dtype, self.geometry, self.frame_count = shape, dtype, geometry or Geometry(), frame_count
        self._row_bytes = shape[2] * dtype.itemsize

    def get_voxel_offset(self, z: int, y: int, x: int) -> int:
        return self.data_start + (z * self.shape[1] + y) * self._row_bytes + x * self.dtype.itemsize

    def _make_truncation_error(self) -> TruncatedFileError:
        return make_truncation_error(self.data_end, os.fstat(self.file.fileno()).st_size)

    def read_into(self, region: Region, out: Array) -> None:
        gap_bytes = (self.shape[2] - get_region_shape(region)[2]) * self.dtype.itemsize
        if gap_bytes > MAX_READ_GAP_BYTES:
            self._read_row_by_row(region, out)
        elif gap_bytes == 0 and out.dtype == self.dtype and out[0].flags.c_contiguous:
            for z, plane in enumerate(out, region[0].start):
                self.read_bytes(view_bytes(plane), self.get_voxel_offset(z, region[1].start, 0))
        else:
            self._read_through_buffer(region, out)

    def read_stored(self, region: Region) -> Array:
        """Return the voxels of `region` in the stored dtype."""
        out = np.empty(get_region_shape(region), self.dtype)
        self.read_into(region, out)
        return out

    def _read_row_by_row(self, region: Region, out: Array) -> None:
        _, row_count, column_count = get_region_shape(region)
        descriptor, read_size = self.file.fileno(), column_count * self.dtype.itemsize
        for z, plane in enumerate(out, region[0].start):
            first_offset = self.get_voxel_offset(z, region[1].start, region[2].start)
            offsets = range(first_offset, first_offset + row_count * self._row_bytes, self._row_bytes)
            content = b"".join([os.pread(descriptor, read_size, offset) for offset in offsets])
            if len(content) < row_count * read_size:
                raise self._make_truncation_error()
            cast_into(np.frombuffer(content, self.dtype).reshape(row_count, column_count), plane)

    def _read_through_buffer(self, region: Region, out: Array) -> None:
        row_count = get_region_shape(region)[1]
        rows_per_read = max(1, min(row_count, _BUFFER_BYTES // self._row_bytes))
        buffer = np.empty((rows_per_read, self.shape[2]), self.dtype)
        for z, plane in enumerate(out, region[0].start):
            for first_row in range(0, row_count, rows_per_read):
                rows = buffer[: row_count - first_row]
                self.read_bytes(view_bytes(rows), self.get_voxel_offset(z, region[1].start + first_row, 0))
                cast_into(rows[:, region[2]], plane[first_row : first_row + rows_per_read])

    def read_bytes(self, buffer: memoryview, offset: int) -> None:
        """Fill all of `buffer` from the file at `offset`."""
        while buffer:
            byte_count = os.preadv(self.file.fileno(), [buffer], offset)
            if not byte_count:
                raise self._make_truncation_error()
            buffer, offset = buffer[byte_count:], offset + byte_count

    def write(self, region: Region, values: Array) -> None:
        content = view_bytes(np.ascontiguousarray(values, self.dtype))
        descriptor, offsets = self.file.fileno(), self._get_run_offsets(region)
        run_bytes = len(content) // len(offsets)
        for index, offset in enumerate(offsets):
            run = content[index * run_bytes : (index + 1) * run_bytes]
            byte_count = os.pwrite(descriptor, run, offset)
            if byte_count < run_bytes:
                self.write_bytes(run[byte_count:], offset + byte_count)

    def _get_run_offsets(self, region: Region) -> list[int]:
        """Return the file offset of each contiguous run of `region`. Adjacent full rows or planes form one run."""
        plane_count, row_count, column_count = get_region_shape(region)
        if column_count == self.shape[2]:
            plane_count, row_count = (1 if row_count == self.shape[1] else plane_count), 1
        first_offset = self.get_voxel_offset(region[0].start, region[1].start, region[2].start)
        row_indices = np.arange(plane_count)[:, None] * self.shape[1] + np.arange(row_count)
        offsets: list[int] = (first_offset + row_indices * self._row_bytes).ravel().tolist()
        return offsets

    def write_bytes(self, content: bytes | memoryview, offset: int) -> None:
        """Write all of `content` to the file at `offset`."""
        while content:
            byte_count = os.pwrite(self.file.fileno(), content, offset)
            content, offset = content[byte_count:], offset + byte_count

    def preallocate_space(self) -> None:
        """Allocate the disk space now, so that a full disk raises OSError before any computation."""
        preallocate_file(self.file, self.data_end)

    def close(self) -> None:
        self.file.close()
