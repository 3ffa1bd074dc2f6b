"""Reads and validates a lenslet microscope's optics.toml."""

import math
import tomllib
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from jvs.runtime.errors import JvsError
from jvs.train.lightfield.choices import ANGSTROMS_PER_MICRON

DEFAULT_VOXELS_PER_LENSLET = 2
_MAX_FILE_BYTES = 2**16
_MIN_WAVELENGTH_UM, _MAX_WAVELENGTH_UM = 0.2, 2.0
_MIN_PUPIL_RADIUS, _MAX_PUPIL_RADIUS = 0.2, 0.6
"""In lenslets. A smaller pupil image leaves most of the sensor unused, and a larger one overlaps its neighbours."""
_MAX_SLICE_COUNT = 128
_MAX_DEFOCUS_RADIUS = 32
"""In lenslets. The cost of computing the PSF grows with its cube."""


@dataclass(frozen=True)
class Optics:
    """The field names are the keys of the TOML file."""

    magnification: float
    numerical_aperture: float
    medium_index: float
    wavelength_um: float
    lenslet_pitch_um: float
    lenslet_focal_length_um: float
    sensor_distance_um: float
    pixel_um: float
    depth_step_um: float
    slices: int
    depth_centre_um: float = 0.0
    """The middle slice's distance from the focal plane, positive away from the objective."""
    voxels_per_lenslet: int | None = None
    """Along each lateral axis. None selects that of a stored network, or else `DEFAULT_VOXELS_PER_LENSLET`."""

    @property
    def pitch_pixels(self) -> float:
        return self.lenslet_pitch_um / self.pixel_um

    @property
    def pupil_radius(self) -> float:
        """The radius of the pupil image under a lenslet, in lenslets."""
        return self.sensor_distance_um * self.numerical_aperture / self.magnification / self.lenslet_pitch_um

    @property
    def spot_width(self) -> float:
        """The width of a lenslet's diffraction spot on the sensor, in lenslets."""
        return self.wavelength_um * self.sensor_distance_um / self.lenslet_pitch_um**2

    @property
    def lenslet_um(self) -> float:
        """The lenslet pitch in object space."""
        return self.lenslet_pitch_um / self.magnification

    @property
    def subdivisions(self) -> int:
        return self.voxels_per_lenslet or DEFAULT_VOXELS_PER_LENSLET

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """(Z, Y, X) in ångström, the unit of file headers."""
        pixel_um = self.lenslet_um / self.subdivisions
        return tuple(ANGSTROMS_PER_MICRON * size for size in (self.depth_step_um, pixel_um, pixel_um))

    @property
    def depths_um(self) -> list[float]:
        """Each slice's distance from the focal plane, positive away from the objective."""
        return [
            self.depth_centre_um + (index - (self.slices - 1) / 2) * self.depth_step_um for index in range(self.slices)
        ]

    def compute_defocus_radius(self, depth_um: float) -> float:
        """Return the lateral offset at the focal plane of the marginal ray from `depth_um`, in lenslets."""
        return abs(depth_um) * math.tan(math.asin(self.numerical_aperture / self.medium_index)) / self.lenslet_um


def read_optics(path: Path) -> Optics:
    """The file must have every field of `Optics` that has no default, and no other key."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise JvsError(f"{path} exceeds the limit of {_MAX_FILE_BYTES} bytes for an optics file")
    try:
        optics = _parse_table(tomllib.loads(path.read_text("utf-8-sig")))
        _validate_optics(optics)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise JvsError(f"{path} is not TOML in UTF-8: {error}") from None
    except JvsError as error:
        raise JvsError(f"{path}: {error}") from None
    return optics


def _parse_table(table: dict[str, Any]) -> Optics:
    valid_keys = [field.name for field in fields(Optics)]
    if unknown_keys := [key for key in table if key not in valid_keys]:
        raise JvsError(f"unknown key {unknown_keys[0]!r}; the valid keys are {', '.join(valid_keys)}")
    if missing_keys := [each.name for each in fields(Optics) if each.default is MISSING and each.name not in table]:
        raise JvsError(f"missing keys: {', '.join(missing_keys)}")
    for key, value in table.items():
        kind, minimum = ("finite", -math.inf) if key == "depth_centre_um" else ("positive", 0)
        if type(value) not in (int, float) or not minimum < value < math.inf:
            raise JvsError(f"{key} must be a {kind} number, not {value!r}")
    if table["slices"] not in range(1, _MAX_SLICE_COUNT + 1):
        raise JvsError(f"slices must be an integer from 1 to {_MAX_SLICE_COUNT}, not {table['slices']}")
    if table.get("voxels_per_lenslet", 1) not in (1, 2):
        raise JvsError(f"voxels_per_lenslet must be 1 or 2, not {table['voxels_per_lenslet']}")
    integers: dict[str, Any] = {key: int(table[key]) for key in ("slices", "voxels_per_lenslet") if key in table}
    return Optics(**table | integers)


def _validate_optics(optics: Optics) -> None:
    if (aperture := optics.numerical_aperture) >= optics.medium_index:
        raise JvsError(f"numerical_aperture ({aperture}) must be below medium_index ({optics.medium_index})")
    if not _MIN_WAVELENGTH_UM <= (value := optics.wavelength_um) <= _MAX_WAVELENGTH_UM:
        raise JvsError(f"wavelength_um must be in µm, from {_MIN_WAVELENGTH_UM} to {_MAX_WAVELENGTH_UM}, not {value}")
    if not _MIN_PUPIL_RADIUS <= optics.pupil_radius <= _MAX_PUPIL_RADIUS:
        raise JvsError(
            f"the pupil image would be {2 * optics.pupil_radius:.3g} lenslets wide, but should be about 1; "
            "check sensor_distance_um, numerical_aperture, magnification and lenslet_pitch_um"
        )
    if (radius := max(map(optics.compute_defocus_radius, optics.depths_um))) > _MAX_DEFOCUS_RADIUS:
        raise JvsError(
            f"the defocus radius of the outermost slices, {radius:.0f} lenslets, exceeds the limit of "
            f"{_MAX_DEFOCUS_RADIUS}; lower slices or depth_step_um, or move depth_centre_um towards 0"
        )
