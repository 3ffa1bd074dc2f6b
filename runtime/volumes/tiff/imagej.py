"""Voxel size and intensity calibration from a TIFF's ImageJ description, or from its resolution tags."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tifffile import RESUNIT

from jvs.runtime.arrays import Array, Region
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes import units
from jvs.runtime.volumes.base import DerivedVolume, Volume
from jvs.runtime.volumes.output_spec import Geometry, OutputSpec

_STRAIGHT_LINE, _UNCALIBRATED = 0, 20
"""Values of `cf`, ImageJ's calibration function."""
_TAG_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
_MIN_PRINT_PIXEL_SIZE = 20 * units.ANGSTROMS_PER_MICROMETRE
"""Programs without a pixel size write a print resolution of 72 to 1200 dpi, so only smaller pixels are accepted."""
_ORIGIN_KEYS = ("zorigin", "yorigin", "xorigin")
_MICROMETRES_PER_CENTIMETRE = 1e4
_MAX_TIFF_RATIONAL = 2**32 - 1


@dataclass(frozen=True)
class IntensityCalibration:
    """A stored integer represents `offset + slope * integer`. Fiji saves int16 data with an offset of -32768."""

    offset: float
    slope: float


class CalibratedVolume(DerivedVolume):
    """Applies `calibration` to the stored integers, which gives the values that Fiji displays."""

    def __init__(self, source: Volume, calibration: IntensityCalibration) -> None:
        super().__init__(source)
        self.dtype, self._calibration = source.exact_dtype, calibration

    def read_into(self, region: Region, out: Array) -> None:
        self.source.read_into(region, out)
        with np.errstate(over="ignore", invalid="ignore"):  # the caller rejects non-finite values
            out *= self._calibration.slope
            out += self._calibration.offset

    def close(self) -> None:
        self.source.close()


def read_intensity_calibration(tiff: Any) -> IntensityCalibration | None:
    metadata = tiff.imagej_metadata or {}
    function = metadata.get("cf", _UNCALIBRATED)
    if function == _UNCALIBRATED or tiff.pages.first.dtype.kind != "u":
        return None
    if function != _STRAIGHT_LINE:
        raise JvsError(
            f"ImageJ calibration cf={function} is not linear; convert the file to 32-bit in Fiji to apply it"
        )
    return IntensityCalibration(float(metadata["c0"]), float(metadata["c1"]))


def read_imagej_geometry(tiff: Any) -> Geometry:
    metadata = tiff.imagej_metadata or {}
    voxel_size, coordinates = _read_voxel_size(metadata, tiff.pages.first), _parse_coordinates(metadata)
    # ImageJ's origin is the index of coordinate 0, and Geometry's is the coordinate of index 0.
    origin = tuple(0.0 - coordinates.get(key, 0) * size for key, size in zip(_ORIGIN_KEYS, voxel_size or (0, 0, 0)))
    frame_seconds = units.to_seconds(metadata.get("finterval"), metadata.get("tunit", "sec"), "the ImageJ finterval")
    return Geometry(voxel_size, origin, frame_seconds=frame_seconds, imagej_coordinates=tuple(coordinates.items()))


def _parse_coordinates(metadata: dict[str, Any]) -> dict[str, float | bool]:
    coordinates = {
        key: units.parse_number(metadata[key], f"the ImageJ {key}") for key in _ORIGIN_KEYS if key in metadata
    }
    for key, value in coordinates.items():
        if not math.isfinite(value):
            raise JvsError(f"the ImageJ {key} is {value}; expected a finite number")
    is_y_inverted = metadata.get("inverty", False)
    if not isinstance(is_y_inverted, bool):
        raise JvsError(f"the ImageJ inverty is {is_y_inverted!r}; expected true or false")
    return coordinates | {"inverty": True} if is_y_inverted else coordinates


def _read_voxel_size(metadata: dict[str, Any], page: Any) -> tuple[float, ...] | None:
    """Use the ImageJ description if it has a `unit`, and otherwise the resolution tags of `page`."""
    unit = metadata.get("unit", _TAG_UNITS.get(page.resolutionunit))
    width, height = (1 / resolution if resolution else None for resolution in page.resolution)
    if unit == "um" and page.resolutionunit == RESUNIT.CENTIMETER:  # ImageJ's FileOpener converts only this pair
        width, height = (size and size * _MICROMETRES_PER_CENTIMETRE for size in (width, height))
    x = units.to_angstroms(width, unit, "the pixel width")
    y = units.to_angstroms(height, metadata.get("yunit", unit), "the pixel height")
    if "unit" in metadata:
        spacing = units.parse_number(metadata.get("spacing", 1), "the ImageJ spacing")  # negative for descending Z
        z = units.to_angstroms(abs(spacing), metadata.get("zunit", unit), "the ImageJ spacing")
        return units.make_voxel_size(z, y, x)
    has_pixel_size = x is not None and x < _MIN_PRINT_PIXEL_SIZE and "XResolution" in page.tags
    return units.make_voxel_size(None, y, x) if has_pixel_size else None


def make_imagej_options(spec: OutputSpec) -> dict[str, Any]:
    """Return the arguments of `tifffile.imwrite` for an ImageJ hyperstack."""
    depth, height, width = spec.frame_shape
    # With fewer than six axes, tifffile interprets a width of 1 as the sample axis.
    shape = (spec.frame_count, depth, 1, height, width, 1)
    coordinates = dict(spec.geometry.imagej_coordinates)
    metadata: dict[str, Any] = {"axes": "TZCYXS", "Info": spec.description_line, **coordinates}
    resolution = None
    if spec.geometry.voxel_size:
        (z, y, x), unit = units.to_display_units(spec.geometry.voxel_size)
        if all(1 / _MAX_TIFF_RATIONAL < size < _MAX_TIFF_RATIONAL for size in (y, x)):
            resolution = (1 / x, 1 / y)
            metadata |= {"spacing": z, "unit": unit.replace("µ", "u")}  # the description is ASCII
    if spec.geometry.frame_seconds:
        metadata["finterval"] = spec.geometry.frame_seconds
    return {"shape": shape, "imagej": True, "ome": False, "metadata": metadata, "resolution": resolution}
