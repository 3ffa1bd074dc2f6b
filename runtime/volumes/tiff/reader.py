"""Reads TIFF stacks and time series: directly if contiguous and in TZYX order, otherwise through a scratch file."""

import contextlib
import functools
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from tifffile import PHOTOMETRIC

from jvs.runtime.arrays import Array, Region, get_region_shape
from jvs.runtime.volumes.axes import AxisMapping, map_axes
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.disk import create_scratch_file
from jvs.runtime.volumes.output_spec import Geometry
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.staging import StagedVolume, copy_transposed, select_block_shape
from jvs.runtime.volumes.tiff.file import open_tiff, wrap_tifffile_errors
from jvs.runtime.volumes.tiff.imagej import CalibratedVolume, read_imagej_geometry, read_intensity_calibration
from jvs.runtime.volumes.tiff.ome_xml import parse_ome_geometry
from jvs.runtime.volumes.tiff.pages import decode_page
from jvs.runtime.volumes.tiff.stack import TiffStack, find_stack

_MIN_TRANSPOSE_BLOCK_LENGTH = 32
"""Transposing in blocks of at least this edge length avoids reads and writes of single voxels."""


def open_volume(path: Path, scratch_directory: Path | None) -> Volume:
    """Parse the tags. If the voxels need decoding into `scratch_directory`, the first read does that."""
    with contextlib.ExitStack() as files, wrap_tifffile_errors():
        tiff = files.enter_context(open_tiff(path))
        stack = find_stack(tiff)
        mapping = map_axes(stack.shape, stack.axis_names)
        geometry = parse_ome_geometry(tiff.ome_metadata) if tiff.is_ome else read_imagej_geometry(tiff)
        geometry = replace(geometry, is_min_white=tiff.pages.first.photometric == PHOTOMETRIC.MINISWHITE)
        calibration = read_intensity_calibration(tiff)
        volume: Volume
        if stack.data_start is not None and not mapping.needs_transpose:
            volume = _open_raw_volume(tiff, stack.data_start, stack.dtype, mapping, geometry)
        else:
            volume = StagedTiffVolume(tiff, stack, mapping, geometry, scratch_directory)
            files.pop_all()
    return volume if calibration is None else CalibratedVolume(volume, calibration)


def _open_raw_volume(tiff: Any, offset: int, dtype: np.dtype[Any], mapping: AxisMapping, geometry: Geometry) -> Volume:
    """Duplicate the file descriptor, so that the volume outlives `tiff`."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(os.fdopen(os.dup(tiff.filehandle.fileno()), "rb"))
        stored_dtype = dtype.newbyteorder(tiff.byteorder)
        volume = RawVolume(file, offset, mapping.shape, stored_dtype, geometry, mapping.frame_count)
        volume.axes = mapping.axis_names
        on_failure.pop_all()
    return volume


class StagedTiffVolume(StagedVolume):
    """A TIFF whose pages are compressed or non-contiguous, or whose axes need transposing. It owns `tiff`."""

    def __init__(
        self, tiff: Any, stack: TiffStack, mapping: AxisMapping, geometry: Geometry, scratch_directory: Path | None
    ) -> None:
        super().__init__(mapping, stack.dtype, geometry, scratch_directory)
        self._tiff, self._stack, self.reader_bytes = tiff, stack, stack.decoder_bytes
        min_block_shape = tuple(min(length, _MIN_TRANSPOSE_BLOCK_LENGTH) for length in stack.shape)
        self._block_shape = select_block_shape(mapping, min_block_shape)
        if mapping.needs_transpose:
            self.reader_bytes += math.prod(self._block_shape) * self.dtype.itemsize

    def decode_to_scratch(self, target: RawVolume) -> None:
        if self._stack.data_start is not None:
            stored_dtype = self.dtype.newbyteorder(self._tiff.byteorder)
            self._transpose_file(self._tiff.filehandle, self._stack.data_start, stored_dtype, target)
        elif self.axis_mapping.needs_transpose:
            with create_scratch_file(self.scratch_directory) as decoded_file:
                self._decode_pages(decoded_file)
                self._transpose_file(decoded_file, 0, self.dtype, target)
        else:
            self._decode_pages(target.file)
        self._tiff.close()  # training keeps hundreds of volumes open, and file descriptors are limited

    def _decode_pages(self, file: IO[bytes]) -> None:
        with wrap_tifffile_errors(f"a page of {self._tiff.filename} is corrupt"):
            for index, page in enumerate(self._stack.load_pages()):
                decode_page(page, file, index * page.nbytes)

    def _transpose_file(self, file: IO[bytes], offset: int, dtype: np.dtype[Any], target: RawVolume) -> None:
        mapping = self.axis_mapping
        axes = sorted(mapping.mapped_axes)
        *outer_shape, height, width = (mapping.stored_shape[axis] for axis in axes)
        shape = (math.prod(outer_shape), height, width)
        source = RawVolume(file, offset, shape, dtype, frame_count=math.prod(outer_shape[:-1]))
        copy_transposed(functools.partial(_read_block, source, axes), self._block_shape, mapping, target)

    def close(self) -> None:
        super().close()
        self._tiff.close()


def _read_block(source: RawVolume, axes: list[int], region: Region) -> Array:
    """Return `region`, which spans all of the file's axes. `source` has only the two to four in `axes`."""
    spans = [slice(0, 1)] * (4 - len(axes)) + [region[axis] for axis in axes]
    values = np.empty(get_region_shape(tuple(spans)), source.dtype)
    for frame_index, stack in enumerate(values, spans[0].start):
        source.get_frame(frame_index).read_into(tuple(spans[1:]), stack)
    return values.reshape(get_region_shape(region))
