"""Type aliases and helpers for array shapes and regions. Axes are in (Z, Y, X) order."""

import math
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Region = tuple[slice, ...]
"""One slice per axis, each with an explicit start and stop."""
Axes = tuple[int, ...]
"""A permutation, as `numpy.transpose` takes it."""
STORED_ORDER: Axes = (0, 1, 2)
AuxiliaryInputs = Mapping[str, Array]
"""The graph's inputs besides the tile, by name: float32, each with its full shape."""


def make_full_region(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)


def get_region_shape(region: Region) -> Shape:
    return tuple(span.stop - span.start for span in region)


def count_voxels(region: Region) -> int:
    return math.prod(get_region_shape(region))


def shift_region(region: Region, plane_count: int) -> Region:
    """Return `region` translated by `plane_count` along the first axis."""
    return (slice(region[0].start + plane_count, region[0].stop + plane_count), *region[1:])


def format_shape(shape: Shape) -> str:
    """Format a shape for a message, such as 96×160×160."""
    return "×".join(map(str, shape))


def permute_axes[T](values: tuple[T, ...], axes: Axes) -> tuple[T, ...]:
    """Return per-axis `values` in the axis order of `array.transpose(axes)`."""
    return tuple(values[axis] for axis in axes)


def unpermute_axes[T](values: tuple[T, ...], axes: Axes) -> tuple[T, ...]:
    return tuple(values[axes.index(axis)] for axis in range(len(axes)))


def to_local_region(region: Region, outer_region: Region) -> Region:
    """Return `region` in the coordinates of an array that holds `outer_region`."""
    return tuple(slice(span.start - outer.start, span.stop - outer.start) for span, outer in zip(region, outer_region))


def intersect_regions(first: Region, second: Region) -> Region:
    """Return the intersection, which may be empty."""
    starts = [max(one.start, other.start) for one, other in zip(first, second)]
    stops = [min(one.stop, other.stop) for one, other in zip(first, second)]
    return tuple(slice(start, max(start, stop)) for start, stop in zip(starts, stops))
