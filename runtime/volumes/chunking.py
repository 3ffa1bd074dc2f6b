"""Splits a shape into regions, for passes over a whole volume in constant memory."""

import math
from collections.abc import Iterator

from jvs.runtime.arrays import Region, Shape

SLAB_VOXELS = 2**20
"""Small enough for a slab's memory to be negligible, and large enough to amortise the calls per slab."""


def split_regions(shape: Shape, region_shape: Shape) -> Iterator[Region]:
    """Yield regions of `region_shape` that cover `shape`, in C order. The last along each axis may be smaller."""
    if not shape:
        yield ()
        return
    for start in range(0, shape[0], region_shape[0]):
        span = slice(start, min(start + region_shape[0], shape[0]))
        for inner_spans in split_regions(shape[1:], region_shape[1:]):
            yield (span, *inner_spans)


def split_slabs(shape: Shape) -> Iterator[Region]:
    """Yield regions of full rows and about `SLAB_VOXELS` that cover a (Z, Y, X) shape, at any plane size."""
    _, height, width = shape
    row_count = math.ceil(SLAB_VOXELS / width)
    return split_regions(shape, (max(1, row_count // height), row_count, width))


def to_global_region(region: Region, outer: Region) -> Region:
    """Convert `region` from coordinates relative to `outer` to those of the volume. Inverts `to_local_region`."""
    return tuple(slice(base.start + span.start, base.start + span.stop) for span, base in zip(region, outer))
