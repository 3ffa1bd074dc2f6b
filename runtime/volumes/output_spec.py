"""The geometry of a volume, and the specification of an output file."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jvs.runtime.arrays import Shape

MAX_TAG_PAYLOAD_BYTES = 23
"""Limited by the unused bytes of an MRC header."""


@dataclass(frozen=True)
class Geometry:
    """Physical coordinates, and the other input metadata that an output inherits. Triples are (Z, Y, X), in Å."""

    voxel_size: tuple[float, ...] | None = None
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    mrc_header: bytes | None = None
    """The header and extended header of an MRC input, for an MRC output."""
    ome_xml: str | None = None
    """The metadata of an OME-TIFF input, for a TIFF output."""
    zarr_order: str = "zyx"
    """The stored order of a Zarr input's spatial axes, for a Zarr output."""
    unitless: "Geometry | None" = None
    """The voxel size and origin of a Zarr input without a unit, for a Zarr output."""
    is_min_white: bool = False
    """Whether a TIFF input is MINISWHITE, for a TIFF output."""
    frame_seconds: float | None = None
    """The frame interval of a time series."""
    imagej_coordinates: tuple[tuple[str, float | bool], ...] = ()
    """The xorigin, yorigin, zorigin (in pixels) and inverty entries of an ImageJ input, for an ImageJ output."""


@dataclass(frozen=True)
class OutputSpec:
    """The shape, dtype and metadata of an output file. `shape` is (`frame_count` × Z, Y, X)."""

    shape: Shape
    frame_count: int
    geometry: Geometry
    float16: bool = False
    tag_payload: bytes = b""
    """Stored as `ProvenanceTag.payload`. If it is empty, the file gets no provenance tag."""
    description: str = "Written by jvs-denoise"
    """One line for the file's labels or metadata. An MRC label is limited to 80 ASCII characters."""

    def __post_init__(self) -> None:
        if len(self.tag_payload) > MAX_TAG_PAYLOAD_BYTES:
            raise ValueError(
                f"the tag payload has {len(self.tag_payload)} bytes; the maximum is {MAX_TAG_PAYLOAD_BYTES}"
            )

    @property
    def description_line(self) -> str:
        """`description` without line breaks or control characters, which a header's parser would interpret."""
        return "".join(character if character.isprintable() else " " for character in self.description).strip()

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<f2" if self.float16 else "<f4")

    @property
    def frame_shape(self) -> Shape:
        """(Z, Y, X) of one frame."""
        return (self.shape[0] // self.frame_count, *self.shape[1:])

    @property
    def series_shape(self) -> Shape:
        """(T, Z, Y, X) for a time series, and otherwise (Z, Y, X)."""
        return self.shape if self.frame_count == 1 else (self.frame_count, *self.frame_shape)
