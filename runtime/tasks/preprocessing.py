"""Per-frame preprocessing parameters, and the normalisation of voxels with them."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from jvs.runtime.arrays import (
    STORED_ORDER,
    Array,
    Axes,
    Region,
    Shape,
    intersect_regions,
    make_full_region,
    to_local_region,
)
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.base import DerivedVolume, Volume
from jvs.runtime.volumes.sampling import compute_finite_range

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class ClipResidual:
    """The normalised values that bypass the network: the clipped part of outliers, and fill voxels."""

    shape: Shape
    outlier_indices: Array  # flat
    outlier_residuals: Array
    packed_fill_mask: Array | None
    normalised_fill_value: float

    def add_to_output(self, output: Array, region: Region) -> None:
        """Modify `output` in place. `region` locates the clipped array in it, and may extend beyond it."""
        indices = np.array(np.unravel_index(self.outlier_indices, self.shape))
        indices += np.array([[span.start] for span in region])
        is_inside = ((indices >= 0) & (indices < np.array(output.shape)[:, None])).all(axis=0)
        output[tuple(indices[:, is_inside])] += self.outlier_residuals[is_inside]
        intersection = intersect_regions(region, make_full_region(output.shape))
        if self.packed_fill_mask is not None and output[intersection].size:
            fill_mask = np.unpackbits(self.packed_fill_mask, count=math.prod(self.shape)).view(bool).reshape(self.shape)
            output[intersection][fill_mask[to_local_region(intersection, region)]] = self.normalised_fill_value


@dataclass(frozen=True)
class PreprocessingParams:
    """The network's input is `((volume - offset) / scale).transpose(axes)`. A `scale` of 0 marks a constant volume."""

    offset: float = 0.0
    scale: float = 1.0
    clip_limit: float = math.inf
    """The maximum magnitude of the normalised input. The residual bypasses the network."""
    fill_value: float | None = None
    """The value of padding voxels, which the network receives as 0, the normalised mean."""
    auxiliary_inputs: dict[str, Array] = field(default_factory=dict)
    """By ONNX input name, each with the graph's full shape and in the network's axis order."""
    axes: Axes = STORED_ORDER
    estimates: dict[str, Any] = field(default_factory=dict)
    """JSON-serialisable properties of the volume, to report to the user."""
    warnings: tuple[str, ...] = ()
    transform: "HostTransform | None" = None
    """If set, these parameters only normalise the volume, and the transform holds those of the network."""

    def __post_init__(self) -> None:
        if max(abs(self.offset), abs(self.scale)) > FLOAT32_MAX or 0 < abs(self.scale) < 1 / FLOAT32_MAX:
            raise JvsError(
                f"values with an offset of {self.offset:.3g} and a scale of {abs(self.scale):.3g} are outside "
                "float32's range of 1e-38 to 3e38; rescale the input"
            )

    def normalise_into(self, voxels: Array, out: Array) -> ClipResidual | None:
        """Write the normalised, clipped values to `out`, which may alias `voxels`. Return the residual, if any."""
        min_value, max_value = compute_finite_range(voxels)
        fill_mask = None
        if self.fill_value is not None and min_value <= self.fill_value <= max_value:
            fill_mask = voxels == self.fill_value
        with np.errstate(over="ignore"):
            np.subtract(voxels, self.offset, out=out, casting="same_kind")
            out *= np.float32(1 / self.scale)
        max_deviation = max(max_value - self.offset, self.offset - min_value)
        if fill_mask is None and max_deviation <= self.clip_limit * abs(self.scale):
            return None
        return self._extract_residual(out, fill_mask)

    def _extract_residual(self, normalised: Array, fill_mask: Array | None) -> ClipResidual:
        packed_mask, normalised_fill = None, 0.0
        if fill_mask is not None and self.fill_value is not None:
            normalised[fill_mask] = 0
            packed_mask, normalised_fill = np.packbits(fill_mask), (self.fill_value - self.offset) / self.scale
        flat_indices = np.flatnonzero(np.abs(normalised) > self.clip_limit).astype(np.int32)
        indices = np.unravel_index(flat_indices, normalised.shape)
        outliers = np.nan_to_num(normalised[indices])
        normalised[indices] = outliers.clip(-self.clip_limit, self.clip_limit)
        residuals = outliers - normalised[indices]
        return ClipResidual(normalised.shape, flat_indices, residuals, packed_mask, normalised_fill)

    def normalise(self, voxels: Array) -> Array:
        """Return the normalised, clipped values as a new float32 array, without transposing them."""
        out = np.empty(voxels.shape, np.float32)
        self.normalise_into(voxels, out)
        return out


class OffsetEstimator(Protocol):
    """Estimates a per-voxel offset that is subtracted from the network's input and added to its output."""

    context_radius: ClassVar[int]

    def estimate_offset(self, values: Array) -> Array:
        """Return the offset of a (Z, Y, X) array. It is exact beyond `context_radius` voxels from a cropped face."""


@dataclass(frozen=True)
class HostTransform:
    """Downsampling and offset subtraction, applied before the network's preprocessing and inverted afterwards."""

    input_params: PreprocessingParams
    """The parameters that normalise the volume before the transform. They may leave the fill value unchanged."""
    shape: Shape
    """The shape of the downsampled grid, which may equal the volume's."""
    offset_estimator: OffsetEstimator | None
    network_params: PreprocessingParams
    """Estimated on the downsampled grid."""


class NormalisedVolume(DerivedVolume):
    """A lazy view of one frame, normalised and clipped by `params`, with fill voxels set to 0."""

    def __init__(self, source: Volume, params: PreprocessingParams) -> None:
        super().__init__(source)
        self.dtype, self.params = np.dtype(np.float32), params
        self.has_residual = False
        """Whether any read so far has clipped a voxel or replaced the fill value."""

    def read_into(self, region: Region, out: Array) -> None:
        if self.params.normalise_into(self.source.read(region), out):
            self.has_residual = True
