"""Projection of a (Z, Y, X) scene about y to (tilts, detector columns, Y), and back-projection."""

from typing import Protocol

import numpy as np
from scipy import fft, sparse

from jvs.runtime.arrays import Array, Shape


class TiltProjector(Protocol):
    width: int
    pitch: Array
    """The spacing of the detector's `width` columns, in voxels: (tilts or 1, 1, 1)."""

    def forward_project(self, scene: Array) -> Array: ...

    def back_project(self, projections: Array) -> Array: ...


class IsolatedProjector:
    """For a scene surrounded by empty space, on a detector that covers all of it at every tilt."""

    def __init__(self, shape: Shape, angles: Array) -> None:
        self.shape, self.tilt_count = shape, len(angles)
        depth, _, width = shape
        self.width: int = fft.next_fast_len(int(np.hypot(depth, width)) + 8, real=True)
        self.pitch = np.ones((1, 1, 1), np.float32)
        self.matrix = self._build_matrix(angles)

    def forward_project(self, scene: Array) -> Array:
        height = self.shape[1]
        slices = np.ascontiguousarray(scene.transpose(0, 2, 1)).reshape(-1, height)
        return np.asarray((self.matrix.T @ slices).reshape(self.tilt_count, self.width, height))

    def back_project(self, projections: Array) -> Array:
        depth, height, width = self.shape
        slices = (self.matrix @ projections.reshape(-1, height)).reshape(depth, width, height)
        return np.ascontiguousarray(slices.transpose(0, 2, 1))

    def _build_matrix(self, angles: Array) -> sparse.csr_array:
        """Return the linear interpolation from (tilt, detector column) to (z, x)."""
        z, x = (np.arange(length) - (length - 1) / 2 for length in self.shape[::2])
        point_count = len(z) * len(x)
        column = (z[:, None, None] * np.sin(angles) + x[:, None] * np.cos(angles) + self.width / 2).ravel()
        left = column.astype(np.int32)
        fraction = (column - left).astype(np.float32)
        left += np.tile(np.arange(self.tilt_count, dtype=np.int32) * self.width, point_count)
        values = np.stack([1 - fraction, fraction], 1).ravel()
        indices = np.stack([left, left + 1], 1).ravel()
        row_starts = np.arange(0, len(values) + 1, 2 * self.tilt_count)
        return sparse.csr_array((values, indices, row_starts), (point_count, self.tilt_count * self.width))


class PeriodicProjector:
    """For a scene that is periodic along x, so that every ray crosses its whole thickness, as in a real specimen.

    A tilt is then a shear, which is a phase factor for each depth and frequency along x. Tilts must be well under 90°.
    """

    def __init__(self, shape: Shape, angles: Array) -> None:
        depth, _, self.width = shape
        self.pitch = np.cos(angles).astype(np.float32)[:, None, None]
        frequency = fft.rfftfreq(self.width).astype(np.float32)
        shift = np.outer(np.tan(angles), np.arange(depth) - (depth - 1) / 2).astype(np.float32)
        phase = -2 * np.pi * frequency[:, None, None] * shift
        self.shears = np.empty(phase.shape, np.complex64)  # (frequency, tilt, z)
        self.shears.real, self.shears.imag = np.cos(phase), np.sin(phase)
        # Reconstruction programs interpolate linearly between detector pixels, up to their Nyquist frequency.
        detector_frequency = frequency[:, None] / self.pitch
        self.interpolation = np.sinc(detector_frequency) ** 2 * (detector_frequency <= 0.5)

    def forward_project(self, scene: Array) -> Array:
        spectrum = np.ascontiguousarray(fft.rfft(scene, axis=2).transpose(2, 0, 1))
        projected = (self.shears @ spectrum).transpose(1, 0, 2)
        return np.asarray(fft.irfft(projected, self.width, axis=1) / self.pitch)

    def back_project(self, projections: Array) -> Array:
        spectrum = np.ascontiguousarray((fft.rfft(projections, axis=1) * self.interpolation).transpose(1, 0, 2))
        back_projected = (self.shears.transpose(0, 2, 1) @ spectrum.conj()).conj()
        return np.asarray(fft.irfft(back_projected.transpose(1, 2, 0), self.width, axis=2))
