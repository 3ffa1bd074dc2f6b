"""Fourier shell correlation and radial power (JVS supplement S5). Shells are spherical for any volume shape."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import fft

from jvs.runtime.arrays import Array, Shape, format_shape
from jvs.runtime.errors import JvsError
from jvs.runtime.settings import resolve_thread_count
from jvs.train.evaluate.metrics import check_same_shape, standardise_volume

MIN_FSC_EDGE_LENGTH = 4
"""In voxels. It gives two shells in addition to the DC term."""
_NYQUIST = 0.5
_POWER_SHELL_COUNT = 48
_MIN_FSC = -0.5
"""Clamps the FSC in the denominator of FSC e/o, which has a pole at -1."""


@dataclass(frozen=True)
class ShellCurve:
    """One value per shell."""

    frequency: Array
    """In cycles per voxel."""
    values: Array

    def extrapolate_full_dose(self) -> "ShellCurve":
        """Return FSC e/o (equation S11): the FSC expected of two full-dose volumes, given that of two halves."""
        return ShellCurve(self.frequency, 2 * self.values / (1 + self.values.clip(_MIN_FSC)))

    def find_resolution(self, threshold: float, voxel_size: float) -> float | None:
        """Return the period, in `voxel_size` units, of the first crossing below `threshold`; None if never above."""
        above = self.values >= threshold
        above[0] = False  # ignore the DC term
        if not above.any():
            return None
        crossings = np.flatnonzero(above[:-1] & ~above[1:])
        if not crossings.size:
            return voxel_size / _NYQUIST
        bracket = [crossings[0] + 1, crossings[0]]
        return voxel_size / float(np.interp(threshold, self.values[bracket], self.frequency[bracket]))


@dataclass(frozen=True)
class Spectrum:
    """A volume's rFFT, and its power in each shell."""

    coefficients: Array
    power: Array


class FourierShells:
    """The Fourier shells of a (Z, Y, X) shape. Their width is the frequency spacing of the shortest axis.

    Each coefficient is split between its two nearest shells by linear interpolation.
    """

    def __init__(self, shape: Shape) -> None:
        if min(shape) < MIN_FSC_EDGE_LENGTH:
            raise JvsError(
                f"FSC needs at least {MIN_FSC_EDGE_LENGTH} voxels along each axis, got {format_shape(shape)}"
            )
        self._frequency = fft.rfftfreq(min(shape))
        along_z, along_y, along_x = (fft.rfftfreq(length) * min(shape) for length in shape)
        in_plane = (along_y[:, None] ** 2 + along_x**2).ravel()
        self._shell_weights = []
        """For each |kz|: the index of the inner shell of each (|ky|, kx), and the weight of the outer shell."""
        for frequency_z in along_z:
            outer_weight, inner_index = np.modf(np.sqrt(in_plane + frequency_z**2))
            self._shell_weights.append((inner_index.astype(np.intp), outer_weight.astype(np.float32)))

    def compute_spectrum(self, volume: Array) -> Spectrum:
        """Transform a volume once, for any number of correlations."""
        volume = standardise_volume(volume)  # rebinding frees the argument if the caller holds no reference
        coefficients = fft.rfftn(volume, workers=resolve_thread_count())
        return Spectrum(coefficients, self._sum_cross_power(coefficients, coefficients))

    def compute_fsc(self, first: Spectrum, second: Spectrum) -> ShellCurve:
        """Equation S10."""
        cross = self._sum_cross_power(first.coefficients, second.coefficients)
        scale = np.sqrt(first.power * second.power)
        correlation = np.divide(cross, scale, out=np.zeros_like(cross), where=scale > 0)
        correlation[0] = 1  # by convention
        return ShellCurve(self._frequency, correlation)

    def _sum_cross_power(self, first: Array, second: Array) -> Array:
        """Sum Re(first · conj(second)) per shell. Coefficients at ±kz and ±ky have one radius, and are added first."""
        depth, height, _ = first.shape
        sums = np.zeros(len(self._frequency))
        for z, (inner_index, outer_weight) in enumerate(self._shell_weights):
            plane = np.sum([(first[each] * second[each].conj()).real for each in {z, -z % depth}], axis=0)
            folded = plane[: height // 2 + 1]
            folded[1 : (height + 1) // 2] += plane[: height // 2 : -1]
            outer = _sum_by_shell(inner_index, folded.ravel() * outer_weight, len(sums))
            sums += _sum_by_shell(inner_index, folded.ravel(), len(sums)) - outer
            sums[1:] += outer[:-1]
        return sums


def compute_fsc(first: Array, second: Array) -> ShellCurve:
    """Return the Fourier shell correlation of two (Z, Y, X) volumes."""
    check_same_shape(first, second)
    shells = FourierShells(first.shape)
    return shells.compute_fsc(shells.compute_spectrum(first), shells.compute_spectrum(second))


def compute_radial_power(volume: Array) -> ShellCurve:
    """Return the mean power of a (Z, Y, X) volume in each non-empty shell, excluding the DC term."""
    counts, sums = np.zeros((2, _POWER_SHELL_COUNT + 1))
    for radius, plane in zip(_iterate_radii(volume.shape), fft.rfftn(volume - volume.mean(), norm="ortho")):
        shell_index = np.rint(radius.ravel() / _NYQUIST * _POWER_SHELL_COUNT).astype(int)
        counts += _sum_by_shell(shell_index, None, len(counts))
        sums += _sum_by_shell(shell_index, np.abs(plane.ravel()).astype(np.float64) ** 2, len(sums))
    non_empty = np.flatnonzero(counts[1:]) + 1
    return ShellCurve(non_empty * _NYQUIST / _POWER_SHELL_COUNT, sums[non_empty] / counts[non_empty])


def _iterate_radii(shape: Shape) -> Iterator[Array]:
    """Yield the radial frequency of the rFFT grid in cycles per voxel, one plane at a time to save memory."""
    in_plane = fft.fftfreq(shape[1])[:, None] ** 2 + fft.rfftfreq(shape[2]) ** 2
    for along_z in fft.fftfreq(shape[0]):
        yield np.sqrt(in_plane + along_z**2)


def _sum_by_shell(shell_index: Array, values: Array | None, shell_count: int) -> Array:
    """Sum `values`, or count if it is None, in the first `shell_count` shells. The grid's corners lie beyond them."""
    return np.bincount(shell_index, values, shell_count)[:shell_count]
