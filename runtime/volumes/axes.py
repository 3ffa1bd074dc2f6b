"""Maps the named axes of a TIFF or Zarr array to (T, Z, Y, X).

An axis name is one letter: x, y, z, t (time), c (channel), s (colour sample) or `UNNAMED_AXIS`.
"""

from dataclasses import dataclass

from jvs.runtime.arrays import Shape, format_shape
from jvs.runtime.errors import JvsError

UNNAMED_AXIS = "q"
_AXIS_DESCRIPTIONS = {"t": "time points", "c": "channels", "s": "colours"}


@dataclass(frozen=True)
class AxisMapping:
    """The transposition from a stored array to (T, Z, Y, X)."""

    stored_shape: Shape
    stored_indices: tuple[int | None, ...]
    """The stored axis for each of T, Z, Y and X, or None where the array has no such axis."""
    axis_names: str
    """The names of `mapped_axes`."""

    @property
    def mapped_axes(self) -> list[int]:
        """`stored_indices` without None. All other stored axes have length 1."""
        return [index for index in self.stored_indices if index is not None]

    @property
    def needs_transpose(self) -> bool:
        return self.mapped_axes != sorted(self.mapped_axes)

    @property
    def series_shape(self) -> Shape:
        """(T, Z, Y, X)."""
        return tuple(1 if index is None else self.stored_shape[index] for index in self.stored_indices)

    @property
    def frame_count(self) -> int:
        return self.series_shape[0]

    @property
    def shape(self) -> Shape:
        """(T × Z, Y, X), as in `Volume.shape`."""
        frame_count, depth, height, width = self.series_shape
        return (frame_count * depth, height, width)


def map_axes(shape: Shape, names: str) -> AxisMapping:
    """Find the Y, X, stack and series axes of an array, or raise JvsError. Axes of length 1 are ignored.

    Unnamed axes are assigned, starting from the last, to whichever of X, Y, Z and T are missing.
    """
    error = JvsError(f"axes {names.upper()} of {format_shape(shape)} are neither a stack nor a time series of stacks")
    is_unnamed_3d = names == UNNAMED_AXIS * 3  # a length of 1 then belongs to a thin volume, and is not ignored
    unassigned = [axis for axis, name in enumerate(names) if shape[axis] != 1 or name in "yx" or is_unnamed_3d]
    x = _pop_axis(unassigned, names, "x")
    y = _pop_axis(unassigned, names, "y")
    outer_axes = [axis for axis in unassigned if shape[axis] != 1]
    if x is None or y is None or len(outer_axes) > 2:
        raise error
    if len(outer_axes) == 2 and names[outer_axes[1]] == "t" and names[outer_axes[0]] != UNNAMED_AXIS:
        outer_axes.reverse()
    defaults = "tz"[2 - len(outer_axes) :]
    mapped_names = "".join(names[axis].replace(UNNAMED_AXIS, name) for axis, name in zip(outer_axes, defaults)) + "yx"
    if len(set(mapped_names)) < len(mapped_names) or (len(outer_axes) == 2 and mapped_names[0] == "z"):
        raise error
    missing_axes = [None] * (2 - len(outer_axes))
    return AxisMapping(shape, (*missing_axes, *outer_axes, y, x), mapped_names)


def _pop_axis(axes: list[int], names: str, target_name: str) -> int | None:
    """Remove from `axes` and return the last one named `target_name`, or else the last unnamed one."""
    for name in (target_name, UNNAMED_AXIS):
        for axis in reversed(axes):
            if names[axis] == name:
                axes.remove(axis)
                return axis
    return None


def validate_volume_axes(names: str) -> None:
    """Raise JvsError unless `names`, from `AxisMapping.axis_names`, are ZYX or TZYX."""
    if names in ("zyx", "tzyx"):
        return
    if names == "yx":
        raise JvsError(
            "the file contains a single image; merge separate slices into one stack, "
            "or pass a light-field model as --model for a raw lenslet frame"
        )
    if "z" in names:
        description = _AXIS_DESCRIPTIONS.get(names[0], "volumes")
        raise JvsError(f"axes {names.upper()} contain several {description}; save each as a separate file")
    raise JvsError(
        f"axes {names.upper()} declare the planes as {_AXIS_DESCRIPTIONS.get(names[-3], 'other images')}, not Z "
        "slices; if they are Z slices, save the file as greyscale with axes ZYX"
    )
