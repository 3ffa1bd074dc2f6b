"""The calibration of a lenslet array. A view is the same sub-aperture under every lenslet."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from jvs.runtime.arrays import Array, Shape, format_shape
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.array_encoding import decode_array, encode_array

_MIN_FLAT_FRACTION = 0.1
"""A lenslet below this fraction of its view's median in the flat frame is blocked, and gets a gain of 0."""
_ROUNDING_TOLERANCE = 1e-4


def compute_cubic_terms(rows: Array, columns: Array) -> Array:
    """Return the monomials of `rows` and `columns` up to degree 3, as (..., 10)."""
    rows, columns = np.broadcast_arrays(rows.astype(float), columns.astype(float))
    return np.stack([rows**i * columns**j for i in range(4) for j in range(4 - i)], -1)


@dataclass(frozen=True)
class LensletGrid:
    frame_shape: Shape
    """The sensor's (Y, X), in pixels."""
    shape: Shape
    """The row and column counts of the complete lenslets."""
    coefficients: Array
    """(10, 2): maps the cubic terms of a lenslet's row and column to its centre (y, x), in pixels."""

    def to_points(self, offsets: Array) -> Array:
        """Map `offsets` (points, 2), in lenslets from each centre, to y + ix in pixels, as (points, rows, columns)."""
        rows, columns = np.ogrid[: self.shape[0], : self.shape[1]]
        coefficients = self.coefficients @ np.array([1, 1j])
        return np.stack([compute_cubic_terms(rows + dy, columns + dx) @ coefficients for dy, dx in offsets])

    def contains_points(self, points: Array) -> Array:
        """Return whether each of `points`, as y + ix, lies on the sensor."""
        y, x, (height, width) = points.real + 0.5, points.imag + 0.5, self.frame_shape
        return np.asarray((y >= 0) & (y <= height) & (x >= 0) & (x <= width))

    @cached_property
    def centres(self) -> Array:
        """(rows, columns): each lenslet's centre as y + ix, in pixels."""
        centres: Array = self.to_points(np.zeros((1, 2)))[0]
        return centres

    @cached_property
    def steps(self) -> Array:
        """(2, rows, columns): the displacements from `centres` to the next row and to the next column."""
        return np.asarray(self.to_points(np.eye(2)) - self.centres)

    @cached_property
    def centre(self) -> complex:
        return complex(self.centres.mean())

    @cached_property
    def pitch(self) -> float:
        """In pixels."""
        return float(np.abs(self.steps).mean())


@dataclass(frozen=True)
class LensletArray:
    grid: LensletGrid
    angles: Array
    """(views, 2): the centre (y, x) of each view's square, in lenslets from a lenslet's centre."""
    width: float
    """The edge length of those squares, in lenslets."""
    flat_views: Array
    """(views, rows, columns): the views of the flat frame, including the camera offset."""
    subdivisions: int = 1
    """The result's voxels per lenslet along each axis. Each value of a view is repeated over as many pixels."""

    def validate_frame_shape(self, shape: Shape) -> None:
        if shape != self.grid.frame_shape:
            raise JvsError(
                f"the frames are {format_shape(shape)} pixels, but the lenslets were calibrated on "
                f"{format_shape(self.grid.frame_shape)}; the flat frame must have the same crop and binning"
            )

    @cached_property
    def view_points(self) -> Array:
        """(views, rows, columns): the centres of the views' squares, as y + ix in pixels."""
        return self.grid.to_points(self.angles)

    @property
    def stack_shape(self) -> Shape:
        """(views, Y, X) of the network's input."""
        return (len(self.angles), *(self.subdivisions * length for length in self.grid.shape))

    def subdivide_views(self, views: Array) -> Array:
        """Map (views, rows, columns) to `stack_shape`."""
        return views.repeat(self.subdivisions, 1).repeat(self.subdivisions, 2)

    def compute_flat_field_gains(self, flat_offset: float) -> Array:
        """Return the gains that make `flat_views` minus `flat_offset` uniform, and preserve their mean."""
        signal = self.flat_views - np.float32(flat_offset)
        valid_mask = signal > _MIN_FLAT_FRACTION * np.median(signal, axis=(1, 2), keepdims=True).clip(0)
        gains: Array = np.divide(signal.mean(), signal, out=np.zeros_like(signal), where=valid_mask)
        return gains

    def is_close_to(self, other: "LensletArray") -> bool:
        """Return whether two calibrations differ only by rounding."""
        return (
            self.stack_shape == other.stack_shape
            and np.allclose(self.view_points, other.view_points, rtol=0, atol=_ROUNDING_TOLERANCE)
            and np.allclose(self.flat_views, other.flat_views, rtol=_ROUNDING_TOLERANCE)
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "frame": list(self.grid.frame_shape),
            "cubic": self.grid.coefficients.tolist(),
            "angles": self.angles.tolist(),
            "width": self.width,
            "flat": encode_array(self.flat_views),
        } | ({"subdivisions": self.subdivisions} if self.subdivisions > 1 else {})  # Stored runs hash this dictionary.

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Raises KeyError, TypeError or ValueError if `fields` is malformed."""
        flat_views = decode_array(fields["flat"])
        grid = LensletGrid(tuple(fields["frame"]), flat_views.shape[1:], np.array(fields["cubic"]))
        return cls(grid, np.array(fields["angles"]), fields["width"], flat_views, fields.get("subdivisions", 1))
