"""Projection over a tilt range, noise on the projections, and weighted back-projection (JVS supplement S4)."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy import fft

from jvs.runtime.arrays import Array
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.projectors import IsolatedProjector, PeriodicProjector, TiltProjector

METAL_DENSITY = 5.0  # relative to protein; anything denser is metal, which absorbs electrons
_METAL_AMPLITUDE_CONTRAST = 0.8


class TiltSeries:
    """The noise-free projections of a (Z, Y, X) scene, from which any number of noisy tomograms can be made.

    `voxel_size` is in Å. With `is_periodic` the scene repeats along x and its metal absorbs; otherwise it is isolated.
    """

    def __init__(self, scene: Array, voxel_size: float, imaging: ImagingConfig, is_periodic: bool = False) -> None:
        self.imaging = imaging
        projector_class = PeriodicProjector if is_periodic else IsolatedProjector
        self.projector: TiltProjector = projector_class(scene.shape, imaging.angles)
        across = np.abs(fft.fftfreq(self.projector.width).astype(np.float32))[:, None] / self.projector.pitch
        radial = np.hypot(across, fft.rfftfreq(scene.shape[1]).astype(np.float32))
        transfer = imaging.compute_signal_transfer(radial, voxel_size)
        self.projections = _filter_projections(self.projector.forward_project(scene), transfer)
        if is_periodic and imaging.defocus and scene.max() > METAL_DENSITY:
            metal = self.projector.forward_project(np.maximum(scene - METAL_DENSITY, 0))
            absorbing = replace(imaging, amplitude_contrast=_METAL_AMPLITUDE_CONTRAST)
            excess_transfer = absorbing.compute_signal_transfer(radial, voxel_size) - transfer
            self.projections += _filter_projections(metal, excess_transfer)
        self.weights = imaging.compute_reconstruction_weights(across, radial, voxel_size)

    def draw_unit_noise(self, rng: Generator) -> Array:
        """Return white noise for the projections, with σ = 1 in a pixel of the untilted view."""
        tilt_gain = np.cos(self.imaging.angles)[:, None, None] ** -self.imaging.tilt_noise_exponent
        sigma = (tilt_gain / np.sqrt(self.projector.pitch)).astype(np.float32)
        return np.asarray(sigma * rng.standard_normal(self.projections.shape, np.float32))

    def draw_noise(self, sigma: float, rng: Generator) -> Array:
        """Return white noise for the projections, with `sigma` as a fraction of their range."""
        return np.float32(sigma * (np.ptp(self.projections) or 1)) * self.draw_unit_noise(rng)

    def reconstruct_volume(self, projections: Array, half: int | None = None) -> Array:
        """Back-project all tilts, or the even (0) or odd (1) ones. The halves average to the full volume."""
        filtered = _filter_projections(projections, self.weights)
        if half is not None:
            filtered[1 - half :: 2] = 0
            filtered *= 2
        return self.projector.back_project(filtered)


def _filter_projections(projections: Array, gain: Array) -> Array:
    return np.asarray(fft.irfft2(fft.rfft2(projections) * gain.astype(np.float32), projections.shape[1:]))
