"""Converts the length and time units of ImageJ, OME-XML and OME-Zarr."""

import math

from jvs.runtime.errors import JvsError

ANGSTROMS_PER_MICROMETRE = 1e4
_ANGSTROMS_PER_NANOMETRE, _ANGSTROMS_PER_METRE = 10.0, 1e10
_MIN_MICROMETRE_DISPLAY_ANGSTROMS = 100.0
"""Smaller voxels, as in electron tomograms, are displayed in nanometres."""
_PREFIXES_BY_DIVISOR = {
    1: ("",),
    10**2: ("c", "centi"),
    10**3: ("m", "milli"),
    10**6: ("u", "μ", "\\u00b5", "\\u03bc", "micro"),  # ImageJ escapes non-ASCII characters
    10**9: ("n", "nano"),
    10**12: ("p", "pico"),
}


def _expand_prefixes(names: tuple[str, ...], size: float) -> dict[str, float]:
    table = _PREFIXES_BY_DIVISOR.items()
    return {prefix + name: size / divisor for divisor, prefixes in table for prefix in prefixes for name in names}


_ANGSTROMS_PER_UNIT = {
    **_expand_prefixes(("m", "meter", "metre"), _ANGSTROMS_PER_METRE),
    **dict.fromkeys(("å", "a", "angstrom", "ångström", "\\u00c5", "\\u212b"), 1.0),
    **dict.fromkeys(("inch", "inches", "in"), 0.0254 * _ANGSTROMS_PER_METRE),
    "micron": ANGSTROMS_PER_MICROMETRE,
}
_SECONDS_PER_UNIT = {
    **_expand_prefixes(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    "day": 86400.0,
}
_UNCALIBRATED_UNITS = ("", "pixel", "px", "voxel", "frame", "reference frame")


def parse_number(value: object, field: str) -> float:
    """Raises JvsError, naming the metadata `field`, unless `value` is a number or its text."""
    try:
        return float(str(value))
    except ValueError:
        raise JvsError(f"{field} is {value!r}; expected a number") from None


def to_angstroms(length: object, unit: object, field: str) -> float | None:
    """Return None if `length` is unset or not positive, or `unit` is uncalibrated. Errors name the metadata `field`."""
    return _convert_quantity(length, unit, field, _ANGSTROMS_PER_UNIT)


def to_seconds(duration: object, unit: object, field: str) -> float | None:
    """The equivalent of `to_angstroms` for a duration."""
    return _convert_quantity(duration, unit, field, _SECONDS_PER_UNIT)


def _convert_quantity(value: object, unit: object, field: str, factors: dict[str, float]) -> float | None:
    if value in (None, "") or unit is None:
        return None
    name = str(unit).strip().casefold()  # also maps the micro sign to mu, and the ångström sign to å
    if factor := factors.get(name) or factors.get(name.removesuffix("s")):
        result = parse_number(value, field) * factor
        return result if 0 < result < math.inf else None
    if name.removesuffix("s") in _UNCALIBRATED_UNITS:
        return None
    raise JvsError(f"{field} has the unknown unit {unit!r}; correct or remove the unit in the file's metadata")


def make_voxel_size(z: float | None, y: float | None, x: float | None) -> tuple[float, ...] | None:
    """Return (z, y, x), or None without a pixel size. `z` defaults to `y`."""
    return None if y is None or x is None else (z or y, y, x)


def to_display_units(voxel_size: tuple[float, ...]) -> tuple[list[float], str]:
    """Convert `voxel_size` from Å to nm or µm, and return it with that unit."""
    if min(voxel_size) < _MIN_MICROMETRE_DISPLAY_ANGSTROMS:
        return [float(size) / _ANGSTROMS_PER_NANOMETRE for size in voxel_size], "nm"
    return [float(size) / ANGSTROMS_PER_MICROMETRE for size in voxel_size], "µm"
