"""Fills the part of a network's input that lies outside the volume."""

import numpy as np

from jvs.runtime.arrays import Array, Region, make_full_region
from jvs.runtime.models.metadata import Padding

_PLANES_PER_COPY = 8
"""NumPy copies the source of an assignment within one array, so this bounds the temporary."""


def get_padding_indices(length: int, filled_span: slice, padding: Padding) -> Array:
    """Return int32 indices that expand the values of `filled_span` to an axis of `length`.

    With zero padding, positions outside the span get the index one past the last value.
    """
    indices = np.arange(filled_span.stop - filled_span.start, dtype=np.int32)
    widths = (filled_span.start, length - filled_span.stop)
    if padding == "zeros":
        return np.pad(indices, widths, constant_values=len(indices))
    return np.pad(indices, widths, "symmetric")


def pad_in_place(values: Array, filled_region: Region, padding: Padding) -> None:
    """Fill a 3D array around `filled_region`, with zeros or as `numpy.pad` does in its symmetric mode."""
    if filled_region == make_full_region(values.shape):
        return
    planes, rows, columns = filled_region
    for start in range(planes.start, planes.stop, _PLANES_PER_COPY):
        slab = values[start : min(start + _PLANES_PER_COPY, planes.stop)]
        _pad_first_axis(np.moveaxis(slab[:, rows], 2, 0), columns, padding)
        _pad_first_axis(np.moveaxis(slab, 1, 0), rows, padding)
    _pad_first_axis(values, planes, padding)


def _pad_first_axis(values: Array, filled_span: slice, padding: Padding) -> None:
    if padding == "zeros":
        values[: filled_span.start] = values[filled_span.stop :] = 0
        return
    length = filled_span.stop - filled_span.start
    _extend_symmetrically(values[filled_span.start :], length)
    _extend_symmetrically(values[: filled_span.stop][::-1], length)


def _extend_symmetrically(values: Array, length: int) -> None:
    """Fill `values` from its first `length` entries, mirrored as often as needed."""
    for start in range(length, len(values), length):
        target = values[start : start + length]
        target[...] = values[start - len(target) : start][::-1]
