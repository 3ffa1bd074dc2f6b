"""The format-independent interfaces: `Volume` reads regions of voxels, and `VolumeWriter` writes them."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape, format_shape, get_region_shape, make_full_region, shift_region
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.axes import validate_volume_axes
from jvs.runtime.volumes.chunking import split_slabs, to_global_region
from jvs.runtime.volumes.output_spec import Geometry as Geometry
from jvs.runtime.volumes.output_spec import OutputSpec as OutputSpec

SUPPORTED_FORMATS_HINT = "supported formats are MRC (.mrc, .rec, .map), TIFF (.tif), OME-Zarr (.zarr) and PNG (.png)"
_MAX_AXIS_LENGTH, _MAX_VOXELS = 2**20, 2**40
"""Both far exceed any real volume, so they mostly detect corrupt headers."""


def validate_array_spec(shape: Shape, dtype: np.dtype[Any]) -> None:
    """Raise JvsError for a shape or dtype that no model accepts."""
    if dtype.kind == "c":
        raise JvsError("complex data are not supported")
    if dtype.kind not in "biuf":
        raise JvsError(f"dtype {dtype} is not numeric")
    if len(shape) != 3 or min(shape) < 1:
        raise JvsError(f"expected a 3D volume, not shape {format_shape(shape) or '()'}")
    if max(shape) > _MAX_AXIS_LENGTH or math.prod(shape) > _MAX_VOXELS:
        raise JvsError(f"shape {format_shape(shape)} exceeds {_MAX_AXIS_LENGTH} voxels per axis or 2^40 in total")


class Volume(ABC):
    """A (Z, Y, X) array with thread-safe reads of regions.

    A time series is `frame_count` stacks of equal shape, concatenated along the first axis.
    """

    shape: Shape
    dtype: np.dtype[Any]
    geometry = Geometry()
    frame_count = 1
    axes = "zyx"
    """The file's axis names, in the order that they are read. Light-field views may be stacked along any of them."""
    reader_bytes = 0
    """The working memory of a read, beyond its output array, as for a large Zarr chunk. Opening allocates none."""

    @abstractmethod
    def read_into(self, region: Region, out: Array) -> None:
        """Fill `out` with the voxels of `region`, cast to `out.dtype`."""

    @property
    def exact_dtype(self) -> np.dtype[Any]:
        """The smallest native float dtype, at least float32, that represents every value."""
        return np.result_type(self.dtype, np.float32).newbyteorder("=")

    @property
    def parts(self) -> tuple["Volume", ...]:
        """One volume per file: this volume, or its even and odd halves."""
        return (self,)

    def validate_depth_axis(self) -> None:
        """Raise JvsError if the planes are channels, colours, time points or a single image, and not Z slices."""
        validate_volume_axes(self.axes)

    def check_content(self) -> None:  # noqa: B027  (optional hook)
        """Raise JvsError for invalid voxel values. It reads voxels, so first check that `reader_bytes` fits."""

    def read(self, region: Region | None = None) -> Array:
        """Return the voxels of `region`, by default all, as `exact_dtype`."""
        region = region or make_full_region(self.shape)
        out = np.empty(get_region_shape(region), self.exact_dtype)
        self.read_into(region, out)
        return out

    def read_plane(self, index: int) -> Array:
        """Return one (Y, X) plane. For a pass over the whole volume in constant memory, use `split_slabs`."""
        image: Array = self.read((slice(index, index + 1), *make_full_region(self.shape[1:])))[0]
        return image

    def get_frame(self, index: int) -> "Volume":
        """Return a view of one stack of a time series. The view needs no closing."""
        return self if self.frame_count == 1 else _FrameView(self, index)

    def close(self) -> None:  # noqa: B027  (optional hook)
        """Close the underlying file, if any."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class VolumeWriter(ABC):
    """An output with thread-safe writes of regions. Each voxel is written exactly once.

    Regions that share a row must have the same row range in that plane, as in any regular grid. A caller that casts
    the values and reduces their statistics itself uses `write_stored` and the `merge_` methods instead of `write`.
    """

    stored_dtype: np.dtype[Any] = np.dtype(np.float32)

    @abstractmethod
    def write(self, region: Region, values: Array) -> None:
        """Write the (Z, Y, X) `values` of `region`."""

    def write_stored(self, region: Region, values: Array) -> None:
        """Write contiguous `values` that already have `stored_dtype`."""
        self.write(region, values)

    def merge_range(self, minimum: float, maximum: float) -> None:  # noqa: B027
        """Accumulate the range of some values, measured before their cast to `stored_dtype`."""

    def merge_row_statistics(self, row_length: int, row_means: Array, row_stds: Array) -> None:  # noqa: B027
        """Accumulate the mean and standard deviation of rows of `row_length` values, measured after their cast."""

    def reset_state(self) -> None:  # noqa: B027
        """Discard the accumulated state, before every voxel is written again."""

    def finalise_output(self) -> None:  # noqa: B027
        """Complete the output, after every region is written."""

    def close(self) -> None:  # noqa: B027
        """Close the file, whether or not the output is complete."""


class ArrayVolume(Volume, VolumeWriter):
    """An in-memory volume: (Z, Y, X), or (T, Z, Y, X) for a time series."""

    def __init__(self, array: Array) -> None:
        if array.ndim == 4 and array.size:
            self.frame_count = len(array)
            array = array.reshape(-1, *array.shape[2:])
        validate_array_spec(array.shape, array.dtype)
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = self.array[region]

    def write(self, region: Region, values: Array) -> None:
        self.array[region] = values


class DerivedVolume(Volume):
    """A volume that reads from `source`, and copies its attributes as defaults."""

    def __init__(self, source: Volume) -> None:
        self.source, self.shape, self.dtype, self.geometry = source, source.shape, source.dtype, source.geometry
        self.frame_count, self.axes, self.reader_bytes = source.frame_count, source.axes, source.reader_bytes


class MeanVolume(DerivedVolume):
    """The mean of the `even` and `odd` half-dose reconstructions, which is equivalent to the full dose."""

    def __init__(self, even: Volume, odd: Volume) -> None:
        if even.shape != odd.shape:
            raise JvsError(f"the halves differ in shape: {format_shape(even.shape)} and {format_shape(odd.shape)}")
        if even.frame_count != odd.frame_count:
            raise JvsError(f"the halves differ in their number of frames: {even.frame_count} and {odd.frame_count}")
        super().__init__(even)
        self.even, self.odd = even, odd
        self.dtype = np.result_type(even.exact_dtype, odd.exact_dtype)
        self.reader_bytes = max(even.reader_bytes, odd.reader_bytes)  # the halves are decoded sequentially

    @property
    def parts(self) -> tuple[Volume, ...]:
        return self.even, self.odd

    def validate_depth_axis(self) -> None:
        self.even.validate_depth_axis()
        self.odd.validate_depth_axis()

    def read_into(self, region: Region, out: Array) -> None:
        self.even.read_into(region, out)
        for slab in split_slabs(out.shape):
            out[slab] += self.odd.read(to_global_region(slab, region))
        out *= 0.5

    def close(self) -> None:
        self.even.close()
        self.odd.close()


class _FrameView(DerivedVolume):
    def __init__(self, series: Volume, index: int) -> None:
        super().__init__(series)
        self.shape, self.frame_count = (series.shape[0] // series.frame_count, *series.shape[1:]), 1
        self._first_plane = index * self.shape[0]

    def read_into(self, region: Region, out: Array) -> None:
        self.source.read_into(shift_region(region, self._first_plane), out)
