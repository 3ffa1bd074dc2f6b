"""Coalesces tiles that split rows into full-row writes, since one system call per partial row would dominate the time.

A *row block* is consecutive full rows of one plane. Each of its fragments is staged contiguously within the block's own
byte range of the file, which needs no extra memory or disk space. The last fragment to arrive interleaves them all.
"""

import threading

import numpy as np

from jvs.runtime.arrays import Array, Region, get_region_shape
from jvs.runtime.volumes.raw import RawVolume, view_bytes

_RowBlock = tuple[int, int, int]
"""(plane, start row, stop row)."""


class WriteCoalescer:
    """Thread-safe. Each voxel is written once. Regions that share a row must have the same row range in that plane."""

    def __init__(self, raw: RawVolume) -> None:
        self._raw, self._width = raw, raw.shape[2]
        self._staged_columns: dict[_RowBlock, list[slice]] = {}
        self._lock = threading.Lock()

    def write(self, region: Region, values: Array) -> None:
        planes, rows, columns = region
        if get_region_shape(region)[2] == self._width:
            self._raw.write(region, values)
            return
        for z, fragment in enumerate(np.ascontiguousarray(values, self._raw.dtype), planes.start):
            self._add_fragment((z, rows.start, rows.stop), columns, fragment)

    def check_complete(self) -> None:
        """Raise ValueError if a fragment is still staged. Call it after the last write."""
        if self._staged_columns:
            raise ValueError("regions that share a row must share all their rows, and cover the full width")

    def _add_fragment(self, block: _RowBlock, columns: slice, fragment: Array) -> None:
        others = self._pop_other_fragments(block, columns, is_staged=False)
        if others is None:
            self._raw.write_bytes(view_bytes(fragment), self._get_staging_offset(block, columns))
            others = self._pop_other_fragments(block, columns, is_staged=True)  # they may have arrived during the write
        if others is not None:
            self._merge_fragments(block, columns, fragment, others)

    def _pop_other_fragments(self, block: _RowBlock, columns: slice, is_staged: bool) -> list[slice] | None:
        """Return the staged column spans if `columns` completes `block`. Otherwise record `columns` if `is_staged`."""
        with self._lock:
            others = self._staged_columns.get(block, [])
            if sum(get_region_shape((columns, *others))) == self._width:
                return self._staged_columns.pop(block)
            if is_staged:
                self._staged_columns[block] = [*others, columns]
            return None

    def _merge_fragments(self, block: _RowBlock, columns: slice, fragment: Array, others: list[slice]) -> None:
        z, start_row, _ = block
        rows = np.empty((len(fragment), self._width), self._raw.dtype)
        rows[:, columns] = fragment
        for other_columns in others:
            staged = np.empty((len(fragment), other_columns.stop - other_columns.start), self._raw.dtype)
            self._raw.read_bytes(view_bytes(staged), self._get_staging_offset(block, other_columns))
            rows[:, other_columns] = staged
        self._raw.write_bytes(view_bytes(rows), self._raw.get_voxel_offset(z, start_row, 0))

    def _get_staging_offset(self, block: _RowBlock, columns: slice) -> int:
        """Return a fragment's file offset, which leaves space for all of the block's columns before it."""
        z, start_row, stop_row = block
        preceding_voxels: int = (stop_row - start_row) * columns.start
        return self._raw.get_voxel_offset(z, start_row, 0) + preceding_voxels * self._raw.dtype.itemsize
