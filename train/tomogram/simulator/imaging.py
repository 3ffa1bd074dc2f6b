"""The acquisition and filtering of a tilt series: its angles, and the frequency response of each stage.

Frequencies are in cycles per pixel: `across` is perpendicular to the tilt axis, and `radial` is the magnitude.
`voxel_size` is in Å.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np
from numpy.random import Generator

from jvs.runtime.arrays import Array

ReconstructionFilter = Literal["ramp", "hamming", "sirt", "imod"]
_WAVELENGTH = 0.0197  # of 300 kV electrons, in Å
_ANGSTROMS_PER_MICRON = 1e4
_IMOD_CUTOFF, _FALLOFF_SIGMA = 0.35, 0.035
"""IMOD's default radial filter has a gain of 1 up to the cutoff, and then falls as a Gaussian of this σ."""
_REFERENCE_NOISE_STD = 8.0  # at 10 Å per pixel and 2.5 µm of defocus
_MAX_SAMPLED_FREQUENCY = 0.35  # streaks above this frequency are negligible
_DECONVOLUTION_KNEE = 0.06  # a deconvolution filter amplifies lower frequencies, which the CTF has attenuated


@dataclass(frozen=True)
class ImagingConfig:
    """A tilt series about y. The defaults leave the noise white along y."""

    tilts: int = 41
    max_tilt: float = 60.0
    """Degrees to each side of `pretilt`."""
    filter: ReconstructionFilter = "hamming"
    defocus: float = 0.0
    """In µm; 0 for no CTF."""
    dose: float = 0.0
    """Total, in e/Å², over a dose-symmetric scheme. It damages the signal."""
    smoothing: float = 0.0
    """σ, in pixels, of a Gaussian over the noisy projections. It correlates the noise along y."""
    cutoff: float = 1.0
    """The frequency of a sharp low-pass filter on the noisy projections."""
    sharpening: float = 0.0
    """Log gain at Nyquist. About 1 undoes the interpolation's blur, as Fourier reconstruction does."""
    pretilt: float = 0.0
    """The centre of the tilt range, in degrees."""
    missing_tilts: tuple[int, ...] = ()
    """The indices of discarded tilts."""
    phase_flipped: bool = True
    amplitude_contrast: float = 0.1
    """The CTF's phase at zero frequency, in radians."""
    misalignment: float = 0.0
    """σ, in pixels, of the blur that imperfect alignment and the detector give the signal."""
    tilt_noise_exponent: float = 0.0
    """Noise grows as 1 / cos(tilt) to this power, since fewer electrons cross a tilted slab."""
    dose_weighted: bool = True
    sirt_knee: float = 0.06
    """The frequency at which SIRT's filter departs from the ramp. The default corresponds to about 12 iterations."""
    deconvolution: float = 0.0
    """Extra gain at low frequencies, as from the deconvolution filters of Warp and IsoNet."""

    @classmethod
    def draw_random(cls, rng: Generator) -> Self:
        """Draw from the settings that microscopes and reconstruction programs commonly use."""

        def draw_or_zero(probability: float, low: float, high: float) -> float:
            value = float(rng.uniform(low, high))
            return value if rng.random() < probability else 0.0

        max_tilt = float(rng.triangular(42, 60, 66))
        step = rng.choice([2, 3, 4, 5], p=(0.27, 0.63, 0.06, 0.04))
        tilts = 2 * round(max_tilt / step) + 1
        missing_indices = rng.choice(tilts, int(draw_or_zero(0.25, 1, 4)), replace=False)
        return cls(
            tilts=tilts,
            max_tilt=max_tilt,
            filter=get_args(ReconstructionFilter)[rng.choice(4, p=(0.35, 0.2, 0.2, 0.25))],
            defocus=draw_or_zero(0.85, 1.1, 2.5) ** 2,
            dose=draw_or_zero(0.85, 70, 160),
            smoothing=draw_or_zero(0.3, 0.2, 1.1),
            cutoff=draw_or_zero(0.15, 0.15, 0.5) or 1.0,
            sharpening=draw_or_zero(0.3, 0, 1.8),
            pretilt=draw_or_zero(0.3, -10, 10),
            missing_tilts=tuple(missing_indices.tolist()),
            phase_flipped=bool(rng.random() < 0.5),
            amplitude_contrast=float(rng.uniform(0.06, 0.22)),
            misalignment=draw_or_zero(0.75, 0.2, 1.0),
            tilt_noise_exponent=draw_or_zero(0.8, 0.2, 1.0),
            dose_weighted=bool(rng.random() < 0.4),
            sirt_knee=float(rng.uniform(0.02, 0.1)),
            deconvolution=draw_or_zero(0.08, 1, 5),
        )

    def densify_tilts(self, depth: int) -> Self:
        """Return the same tilt range, sampled so densely that a specimen `depth` voxels thick has no streaks."""
        step = np.degrees(1 / (_MAX_SAMPLED_FREQUENCY * depth))
        half_range = self.max_tilt + min(self.max_tilt / (self.tilts - 1), 3)  # each tilt covers ± half a step
        tilts = max(self.tilts, int(np.ceil(2 * half_range / step)))
        return replace(self, tilts=tilts, max_tilt=half_range * (tilts - 1) / tilts, missing_tilts=())

    @property
    def angles(self) -> Array:
        """In radians, missing tilts included."""
        return np.radians(self.pretilt + np.linspace(-self.max_tilt, self.max_tilt, self.tilts))

    def compute_noise_std(self, voxel_size: float) -> float:
        """Return the typical noise σ in a pixel of the untilted view, in units of one voxel of protein.

        Small pixels receive fewer electrons. Users choose a high defocus for the specimens with the least contrast,
        and without a CTF the signal would be three times too strong.
        """
        defocus_factor = (self.defocus / 2.5) ** 0.4 if self.defocus else 3.0
        return float(_REFERENCE_NOISE_STD * (10 / voxel_size) ** 1.7 * defocus_factor)

    def compute_signal_transfer(self, radial: Array, voxel_size: float) -> Array:
        """Return the microscope's signal gain for each tilt, as (tilts, ...). `radial` has three axes."""
        attenuation = self._compute_dose_attenuation(radial / voxel_size)
        envelope = attenuation * compute_gaussian_response(radial, self.misalignment)
        if not self.defocus:
            return envelope
        phase = np.pi * _WAVELENGTH * self.defocus * _ANGSTROMS_PER_MICRON * (radial / voxel_size) ** 2
        ctf = np.sin(phase + self.amplitude_contrast)
        return np.asarray(envelope * (np.abs(ctf) if self.phase_flipped else ctf))

    def compute_reconstruction_weights(self, across: Array, radial: Array, voxel_size: float) -> Array:
        """Return the gain applied to each noisy tilt before back-projection, as (tilts, ...)."""
        steps = np.full((self.tilts, 1, 1), self.angles[1] - self.angles[0], np.float32)
        steps[list(self.missing_tilts)] = 0
        weights = steps * self._compute_ramp(across) * np.exp(4 * self.sharpening * np.minimum(across, 0.5) ** 2)
        weights = weights * compute_gaussian_response(radial, self.smoothing)
        weights = weights * _compute_low_pass_response(radial, self.cutoff)
        if self.deconvolution:
            weights *= 1 + self.deconvolution / (1 + (radial / _DECONVOLUTION_KNEE) ** 2)
        if self.dose_weighted:
            weights *= self._compute_dose_attenuation(radial / voxel_size)
        return np.asarray(weights)

    def _compute_ramp(self, across: Array) -> Array:
        min_frequency = across[..., 1:2, :]
        ramp: Array = np.maximum(across, min_frequency / 4)  # the mean of the ramp over the bin at zero
        if self.filter == "hamming":
            ramp = ramp * (0.54 + 0.46 * np.cos(2 * np.pi * across))
        elif self.filter == "sirt":
            ramp = ramp * (1 - np.exp(-self.sirt_knee / ramp))
        elif self.filter == "imod":
            ramp = ramp * _compute_low_pass_response(across, _IMOD_CUTOFF)
        return ramp

    def _compute_dose_attenuation(self, frequency: Array) -> Array:
        """Return each tilt's gain after radiation damage (Grant and Grigorieff), at `frequency` in 1/Å."""
        abs_angles = np.abs(np.linspace(-self.max_tilt, self.max_tilt, self.tilts))
        order = np.argsort(np.argsort(abs_angles, kind="stable"))
        exposure = (self.dose * order / self.tilts).astype(np.float32)[:, None, None]
        critical_exposure = 0.245 * np.maximum(frequency, 1e-6) ** -1.665 + 2.81
        return np.asarray(np.exp(-exposure / (2 * critical_exposure)))


def compute_gaussian_response(frequency: Array, sigma: float) -> Array:
    """`sigma` is in pixels."""
    return np.asarray(np.exp(-2 * (np.pi * sigma * frequency) ** 2))


def _compute_low_pass_response(frequency: Array, cutoff: float) -> Array:
    return np.asarray(np.exp(-0.5 * (np.maximum(frequency - cutoff, 0) / _FALLOFF_SIGMA) ** 2))
