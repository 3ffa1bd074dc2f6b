"""The wave-optics PSF of a two-photon synthetic aperture microscope."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, special

from jvs.runtime.arrays import Array
from jvs.train.lightfield.choices import ANGSTROMS_PER_MICRON

_INNER, _OUTER, _DIAGONAL = 0.35483, 0.6593, 0.5282
_PUPIL_POSITIONS = (
    (0, 0), (_INNER, 0), (_OUTER, 0),
    (_DIAGONAL, -_DIAGONAL), (0, -_OUTER), (-_DIAGONAL, -_DIAGONAL), (-_OUTER, 0),
    (-_DIAGONAL, _DIAGONAL), (0, _OUTER), (_DIAGONAL, _DIAGONAL),
    (0, _INNER), (-_INNER, 0), (0, -_INNER),
)  # fmt: skip
"""The (y, x) of each view's beam, in pupil radii."""
_MIN_FFT_SIZE = 256


@dataclass(frozen=True)
class Microscope:
    """Lengths are in µm. `jvs-simulate psf` passes its options as these fields."""

    wavelength: float = 0.92
    aperture: float = 1.05  # numerical aperture of the objective
    index: float = 1.33  # refractive index of the medium
    pixel: float = 0.336
    spacing: float = 1.0  # between slices
    beam: float = 0.09109  # each beam's aperture, as a fraction of the objective's
    pinhole: float = 1.961  # the radius at which each beam's focus is truncated

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """(Z, Y, X) in ångström, the unit of file headers."""
        return tuple(ANGSTROMS_PER_MICRON * microns for microns in (self.spacing, self.pixel, self.pixel))

    @property
    def cutoff_frequency(self) -> float:
        """The pupil radius, in cycles per µm."""
        return self.aperture / self.wavelength


def compute_wave_psf(microscope: Microscope, depth_count: int = 39, size: int = 128) -> Array:
    """Return (13, `depth_count`, `size`, `size`), with the optical axis at `size` // 2."""
    fft_size = fft.next_fast_len(max(_MIN_FFT_SIZE, 3 * size // 2))  # The padding prevents wrap-around into the crop.
    positions = fft.fftfreq(fft_size, 1 / (fft_size * microscope.pixel))
    y, x = positions[:, None], positions
    focal_field = _compute_focal_field(microscope, np.hypot(y, x))
    propagator = _compute_propagator(microscope, depth_count, fft_size)
    crop = (np.arange(size) - size // 2) % fft_size
    views = []
    for pupil_y, pupil_x in _PUPIL_POSITIONS:
        tilt = np.exp(2j * np.pi * microscope.cutoff_frequency * (pupil_y * y + pupil_x * x))
        spectrum = fft.fft2(focal_field * tilt).astype(np.complex64)
        field = fft.ifft2(spectrum * propagator)[:, crop][:, :, crop]
        views.append(np.abs(field) ** 4)  # Two-photon excitation is the square of the intensity.
    psf: Array = np.stack(views) / np.sum(views, dtype=np.float64) * len(views)
    return psf.astype(np.float32)


def _compute_focal_field(microscope: Microscope, radius: Array) -> Array:
    """Return one beam's field at each `radius` in µm: an Airy pattern, truncated by the pinhole."""
    phase = np.maximum(2 * np.pi * microscope.beam * microscope.cutoff_frequency * radius, 1e-9)
    pinhole_mask = ((microscope.pinhole - radius) / microscope.pixel + 0.5).clip(0, 1)
    return np.asarray(2 * special.j1(phase) / phase * pinhole_mask)


def _compute_propagator(microscope: Microscope, depth_count: int, fft_size: int) -> Array:
    """Return the angular-spectrum propagator (`depth_count`, `fft_size`, `fft_size`). It is 0 outside the pupil."""
    frequencies = fft.fftfreq(fft_size, microscope.pixel)
    lateral = np.hypot(frequencies[:, None], frequencies)
    axial = np.sqrt(np.maximum((microscope.index / microscope.wavelength) ** 2 - lateral**2, 0))
    z = (np.arange(depth_count) - (depth_count - 1) / 2) * microscope.spacing
    pupil_mask = lateral <= microscope.cutoff_frequency
    return np.asarray(np.exp(2j * np.pi * z[:, None, None] * axial) * pupil_mask, np.complex64)
