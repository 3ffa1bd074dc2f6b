"""Parses and builds OME-Zarr `multiscales` metadata: axis names, units and coordinate transformations."""

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from jvs.runtime.errors import JvsError
from jvs.runtime.volumes import units
from jvs.runtime.volumes.axes import UNNAMED_AXIS, AxisMapping
from jvs.runtime.volumes.output_spec import Geometry, OutputSpec

_AXIS_NAMES = {"x": "x", "y": "y", "z": "z", "t": "t", "time": "t", "c": "c", "channel": "c"}
"""One-letter names, by an axis's `type` or `name`."""
_SUPPORTED_VERSIONS = re.compile(r"0\.[1-6](?!\d).*")
_IMPLICIT_AXES = "tczyx"
"""Before version 0.3, every image has these five axes and does not list them."""


@dataclass(frozen=True)
class ZarrAxis:
    """One stored axis. The coordinate of index `n` is `translation + n * scale`, in `unit`."""

    name: str = UNNAMED_AXIS
    unit: str | None = None
    scale: float = 1.0
    translation: float = 0.0


def parse_array_axes(array: Any) -> list[ZarrAxis]:
    """Return the axes of a plain array, named by the convention of Zarr 3 or of xarray."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [ZarrAxis(_get_axis_name(name)) for name in names or [None] * array.ndim]


def parse_image_axes(multiscale: dict[str, Any], version: str | None, ndim: int) -> list[ZarrAxis]:
    """Return the axes of the full-resolution level. Raises JvsError for an unknown version or transformation."""
    version = multiscale.get("version", version)
    if version is not None and not _SUPPORTED_VERSIONS.fullmatch(str(version)):
        raise JvsError(f"OME-Zarr version {version} is not supported; expected 0.1 to 0.6")
    dataset = multiscale["datasets"][0]
    transforms = [each for parent in (dataset, multiscale) for each in parent.get("coordinateTransformations") or []]
    entries = multiscale.get("axes") or _IMPLICIT_AXES[-ndim:]
    if "coordinateSystems" in multiscale:  # from version 0.6
        transforms = dataset["coordinateTransformations"]  # those of `multiscale` target other systems, e.g. an atlas
        output = transforms[-1]["output"]
        system_name = output if isinstance(output, str) else output["name"]
        entries = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}[system_name]
    return functools.reduce(_apply_transform, transforms, list(map(_parse_axis, entries)))


def _parse_axis(entry: str | dict[str, Any]) -> ZarrAxis:
    if isinstance(entry, str):
        return ZarrAxis(_get_axis_name(entry))
    return ZarrAxis(_get_axis_name(entry.get("type"), entry["name"]), entry.get("unit"))


def _get_axis_name(*candidates: object) -> str:
    return next(filter(None, (_AXIS_NAMES.get(str(candidate).lower()) for candidate in candidates)), UNNAMED_AXIS)


def _apply_transform(axes: list[ZarrAxis], transform: dict[str, Any]) -> list[ZarrAxis]:
    kind = transform["type"]
    if kind == "sequence":
        return functools.reduce(_apply_transform, transform["transformations"], axes)
    if kind == "identity":
        return axes
    if kind not in ("scale", "translation") or kind not in transform:
        raise JvsError(f"OME-Zarr transformation {kind!r} is not supported; expected an inline scale or translation")
    scales, shifts = transform.get("scale", [1.0] * len(axes)), transform.get("translation", [0.0] * len(axes))
    return [
        replace(axis, scale=axis.scale * scale, translation=axis.translation * scale + shift)
        for axis, scale, shift in zip(axes, scales, shifts, strict=True)
    ]


def make_zarr_geometry(axes: list[ZarrAxis], mapping: AxisMapping) -> Geometry:
    t, z, y, x = mapping.stored_indices
    assert y is not None and x is not None
    if z is None or axes[z].name not in ("z", UNNAMED_AXIS):  # a stack of views has only a pixel size
        return _make_spatial_geometry([replace(axes[y], translation=0.0), axes[y], axes[x]])
    order = "".join(name for _, name in sorted(zip((z, y, x), "zyx")))
    frame_seconds = None if t is None else units.to_seconds(axes[t].scale, axes[t].unit, "the time axis")
    return replace(_make_spatial_geometry([axes[z], axes[y], axes[x]]), zarr_order=order, frame_seconds=frame_seconds)


def _make_spatial_geometry(axes: list[ZarrAxis]) -> Geometry:
    if not all(0 < axis.scale < math.inf and math.isfinite(axis.translation) for axis in axes):
        return Geometry()
    unit_sizes = [size for axis in axes if (size := units.to_angstroms(1, axis.unit, "a spatial axis"))]
    has_units = len(unit_sizes) == len(axes)
    factors = unit_sizes if has_units else [1.0] * len(axes)
    voxel_size = tuple(axis.scale * factor for axis, factor in zip(axes, factors))
    origin = tuple(axis.translation * factor for axis, factor in zip(axes, factors))
    return Geometry(voxel_size, origin) if has_units else Geometry(unitless=Geometry(voxel_size, origin))


def make_multiscale(spec: OutputSpec, bin_sizes: tuple[int, ...]) -> dict[str, Any]:
    """Return version 0.4 metadata for an output whose arrays 0, 1, … are binned by `bin_sizes`."""
    axes = _make_output_axes(spec)
    datasets = []
    for level, bin_size in enumerate(bin_sizes):
        level_axes = [axis if axis.name == "t" else _bin_axis(axis, bin_size) for axis in axes]
        transforms = [
            {"type": "scale", "scale": [axis.scale for axis in level_axes]},
            {"type": "translation", "translation": [axis.translation for axis in level_axes]},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transforms})
    return {"version": "0.4", "name": "denoised", "axes": list(map(_serialise_axis, axes)), "datasets": datasets}


def _make_output_axes(spec: OutputSpec) -> list[ZarrAxis]:
    geometry = spec.geometry
    axes = []
    if spec.frame_count > 1:
        axes.append(ZarrAxis("t", "second", geometry.frame_seconds) if geometry.frame_seconds else ZarrAxis("t"))
    unit = "angstrom" if geometry.voxel_size else None
    spatial_geometry = geometry.unitless or geometry
    sizes = spatial_geometry.voxel_size or (1.0, 1.0, 1.0)
    for name in geometry.zarr_order:
        index = "zyx".index(name)
        axes.append(ZarrAxis(name, unit, float(sizes[index]), float(spatial_geometry.origin[index])))
    return axes


def _bin_axis(axis: ZarrAxis, bin_size: int) -> ZarrAxis:
    """The coordinate of a bin is the centre of its voxels."""
    return replace(axis, scale=axis.scale * bin_size, translation=axis.translation + axis.scale * (bin_size - 1) / 2)


def _serialise_axis(axis: ZarrAxis) -> dict[str, str]:
    entry = {"name": axis.name, "type": "time" if axis.name == "t" else "space"}
    return entry | {"unit": axis.unit} if axis.unit else entry
