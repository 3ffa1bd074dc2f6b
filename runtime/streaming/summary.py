"""What inference on one volume returns: the estimates and warnings, with the tile shape or the result's array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jvs.runtime.arrays import Array, Region, Shape
from jvs.runtime.tasks.preprocessing import PreprocessingParams


@dataclass(frozen=True)
class InferenceSummary:
    tile_shape: Shape
    """In the volume's stored axis order."""
    estimates: dict[str, Any]
    """JSON-serialisable estimates. Those that all frames share, and if any differ, `frames` lists those of each."""
    warnings: tuple[str, ...]
    """Warnings for the user, without duplicates."""

    @classmethod
    def from_params(cls, tile_shape: Shape, frame_params: Sequence[PreprocessingParams]) -> Self:
        """Merge the estimates and warnings of a volume's frames."""
        estimates = frame_params[0].estimates
        if any(params.estimates != estimates for params in frame_params):
            frames = [params.estimates for params in frame_params]
            shared = {
                name: value for name, value in estimates.items() if all(each.get(name) == value for each in frames)
            }
            estimates = shared | {"frames": frames}
        warnings = dict.fromkeys(warning for params in frame_params for warning in params.warnings)
        return cls(tile_shape, estimates, tuple(warnings))


@dataclass(frozen=True, eq=False)
class InferenceResult:
    """The return value of `Model.run_inference`."""

    array: Array
    """float32 (Z, Y, X), with the input's time axis if it has one."""
    region: Region
    """The (Z, Y, X) part of the full result that `array` holds."""
    voxel_size: tuple[float, ...] | None
    """The result's (Z, Y, X) voxel size in Å, if the input or a light-field model gives one."""
    estimates: dict[str, Any]
    warnings: tuple[str, ...]
