"""Validates a requested region of a result, and reads or writes only that region."""

import contextlib
from collections.abc import Sequence

from jvs.runtime.arrays import (
    Array,
    Region,
    Shape,
    count_voxels,
    format_shape,
    get_region_shape,
    intersect_regions,
    make_full_region,
    shift_region,
    to_local_region,
)
from jvs.runtime.errors import UsageError
from jvs.runtime.volumes.base import DerivedVolume, Volume, VolumeWriter
from jvs.runtime.volumes.chunking import to_global_region


def parse_region(slices: Sequence[slice] | None, shape: Shape) -> Region:
    """Return `slices` with explicit bounds within `shape`, as NumPy interprets them. None selects everything."""
    if slices is None:
        return make_full_region(shape)
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        ranges = [range(*span.indices(length)) for span, length in zip(slices, shape, strict=True)]
        if all(indices.step == 1 for indices in ranges):
            if not all(ranges):
                raise UsageError(f"the region contains no voxel of the result, whose shape is {format_shape(shape)}")
            return tuple(slice(indices.start, indices.stop) for indices in ranges)
    raise UsageError(f"region takes three slices, (Z, Y, X), with a step of 1, not {slices!r}")


class CroppedVolume(DerivedVolume):
    """A lazy view of `region` of one frame."""

    def __init__(self, source: Volume, region: Region) -> None:
        super().__init__(source)
        self.shape, self._region = get_region_shape(region), region

    def read_into(self, region: Region, out: Array) -> None:
        self.source.read_into(to_global_region(region, self._region), out)


class CroppingWriter(VolumeWriter):
    """Stores `region` of each frame, of `frame_depth` planes, in a (T, Z, Y, X) `array`, and discards the rest."""

    def __init__(self, array: Array, region: Region, frame_depth: int) -> None:
        self._array, self._region, self._frame_depth = array, region, frame_depth

    def write(self, region: Region, values: Array) -> None:
        """`region` must lie within one frame."""
        frame_index = region[0].start // self._frame_depth
        region = shift_region(region, -frame_index * self._frame_depth)
        overlap = intersect_regions(region, self._region)
        if count_voxels(overlap):
            self._array[frame_index][to_local_region(overlap, self._region)] = values[to_local_region(overlap, region)]
