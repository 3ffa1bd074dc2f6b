"""Converts between napari's layers and the arrays, regions and voxel sizes of the Python API."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from napari.layers import Image, Labels, Shapes

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.errors import UsageError
from jvs.runtime.streaming.summary import InferenceResult
from jvs.runtime.volumes.units import make_voxel_size

METADATA_KEY = "jvs"
"""The key in a result layer's `metadata` that holds its estimates and warnings."""
_COORDINATE_TOLERANCE = 0.01
"""In voxels. Shapes store their vertices as float32."""
_OUTLINE_COLOURS = {None: "transparent", 1: "orange"}

Bounds = tuple[tuple[float, float] | None, ...]
"""The minimum and maximum data coordinate on each of an image's last three axes. None selects a whole axis."""


@dataclass(frozen=True)
class LayerSnapshot:
    """An image layer's state at the start of a run. The layer may then be edited or removed."""

    name: str
    array: Any
    """The full-resolution level, which may be lazy."""
    geometry: dict[str, Any]
    """Keyword arguments that give a new layer the same coordinates."""
    colormap: Any

    @classmethod
    def from_layer(cls, layer: Image) -> Self:
        if layer.rgb:
            raise UsageError(f"the layer {layer.name!r} is RGB; split it into channels, and select one")
        geometry = {name: np.array(getattr(layer, name)) for name in ("scale", "translate", "rotate", "shear")}
        geometry |= {
            "affine": np.array(layer.affine.affine_matrix),
            "units": layer.units,
            "axis_labels": layer.axis_labels,
        }
        return cls(layer.name, layer.data[0] if layer.multiscale else layer.data, geometry, layer.colormap.name)

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """(Z, Y, X) in Å, or None unless the units of Y and X are lengths."""
        axes = zip(self.geometry["scale"], self.geometry["units"])
        sizes = [_convert_length(abs(scale), unit, "angstrom") for scale, unit in axes]
        return make_voxel_size(*[None, *sizes][-3:])


def _convert_length(length: float, unit: Any, target_unit: Any) -> float | None:
    """Return None unless both pint units are lengths. Rounding removes the conversion's floating-point error."""
    if not (unit.is_compatible_with("metre") and unit.is_compatible_with(target_unit)):
        return None
    return float(f"{(length * unit).m_as(target_unit):.12g}")


def get_shape_bounds(shapes: Shapes, image: Image) -> Bounds:
    """Return the bounding box of all shapes. An axis on which it has no extent, as for one rectangle, is unbounded."""
    if not shapes.data:
        raise UsageError(f"the region layer {shapes.name!r} is empty; draw a rectangle in it")
    axis_count = min(3, shapes.ndim, image.ndim)
    unit_pairs = zip(shapes.units[-axis_count:], image.units[-axis_count:])
    unit_factors = np.ones(shapes.ndim)
    unit_factors[-axis_count:] = [_convert_length(1, *units) or 1 for units in unit_pairs]
    vertices = [image.world_to_data(unit_factors * shapes.data_to_world(each)) for each in np.concatenate(shapes.data)]
    bounds = [
        (float(values.min()), float(values.max())) if np.ptp(values) > _COORDINATE_TOLERANCE else None
        for values in np.transpose(vertices)[-axis_count:]
    ]
    return (*[None] * (3 - axis_count), *bounds)


def to_result_slices(bounds: Bounds, input_shape: Shape, result_shape: Shape, has_input_depth: bool) -> list[slice]:
    """Return the result's voxels whose centres are within `bounds`. Without `has_input_depth`, Z is unbounded."""
    slices = []
    for axis, limits in enumerate(bounds, -3):
        if limits is None or (axis == -3 and not has_input_depth):
            slices.append(slice(None))
            continue
        minimum, maximum = ((limit + 0.5) * result_shape[axis] / input_shape[axis] - 0.5 for limit in limits)
        start, stop = math.ceil(minimum - _COORDINATE_TOLERANCE), math.floor(maximum + _COORDINATE_TOLERANCE) + 1
        slices.append(slice(max(0, start), max(0, stop)))
    return slices


def get_reconstruction_geometry(source: LayerSnapshot, result: InferenceResult, result_shape: Shape) -> dict[str, Any]:
    """Return the coordinates of a light-field result of `result_shape`, whose Z axis the input does not have.

    A layer with a length unit gives a result with the model's voxel size, in that unit. Otherwise the result covers
    the layer in Y and X, and has the aspect ratio of the model's voxels.
    """
    scale, translate, units = (source.geometry[name] for name in ("scale", "translate", "units"))
    pixel_size = scale[-2:] * source.array.shape[-2:] / result_shape[-2:]
    sizes = np.array(result.voxel_size or (1.0, 1.0, 1.0))
    if result.voxel_size and (angstroms_per_unit := _convert_length(1, units[-1], "angstrom")):
        spatial_scale, spatial_units = sizes / angstroms_per_unit * np.sign([1, *pixel_size]), [units[-1]] * 3
    else:
        spatial_scale, spatial_units = [abs(pixel_size[0]) * sizes[0] / sizes[1], *pixel_size], [units[-2], *units[-2:]]
    time_axes = slice(result.array.ndim - 3)
    geometry = {
        "scale": [*scale[time_axes], *spatial_scale],
        "translate": [*translate[time_axes], 0, *translate[-2:]],
        "units": [*units[time_axes], *spatial_units],
    }
    if result.array.ndim == len(scale):  # views, whose pixel grid is the result's
        geometry |= {name: source.geometry[name] for name in ("rotate", "shear", "affine")}
    return geometry


def create_result_layer(name: str, result: InferenceResult, geometry: dict[str, Any], colormap: Any) -> Image:
    """`geometry` holds the coordinates of the full result, of which `result` may be a region."""
    metadata = {METADATA_KEY: {"estimates": result.estimates, "warnings": result.warnings, "region": result.region}}
    return _create_layer(
        Image, result.array, result, geometry, name=name, rgb=False, colormap=colormap, metadata=metadata
    )


def create_outline_layer(name: str, mask: Array, result: InferenceResult, geometry: dict[str, Any]) -> Labels:
    layer = _create_layer(Labels, mask.view(np.uint8), result, geometry, name=name, colormap=_OUTLINE_COLOURS)
    layer.contour, layer.opacity = 1, 1
    return layer


def _create_layer(
    layer_type: Any, array: Array, result: InferenceResult, geometry: dict[str, Any], **options: Any
) -> Any:
    """Translate the layer to its region. napari applies `translate` before `affine`, so `affine` is set last."""
    layer = layer_type(array, **geometry | {"affine": None}, **options)
    layer.translate = layer.data_to_world([0] * (array.ndim - 3) + [span.start for span in result.region])
    if "affine" in geometry:
        layer.affine = geometry["affine"]
    return layer
