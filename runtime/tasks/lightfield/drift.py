"""Measures how far the lenslet grid has moved on the sensor since its calibration, from a frame of any specimen.

Points and displacements are complex numbers, as in `sensor`. A lenslet's index is row + i·column.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.lenslets import LensletGrid
from jvs.runtime.tasks.lightfield.sensor import IntegralImage

_SAMPLE_COUNT = 6  # along each axis of a lenslet
_MAX_LENSLET_COUNT = 1024  # a larger grid is subsampled
_SAMPLE_OFFSETS = (np.indices((_SAMPLE_COUNT,) * 2).reshape(2, -1).T + 0.5) / _SAMPLE_COUNT - 0.5
_HARMONICS = np.array([(1, 0), (0, 1), (1, 1), (1, -1)])
"""In cycles per lenslet. The diagonal pair responds to the gaps' corners, and hardly to the specimen."""
_CARRIERS = np.exp(-2j * np.pi * _HARMONICS @ _SAMPLE_OFFSETS.T).astype(np.complex64)
_MAX_DEFORMATION = 0.035
"""The search limit of the rotation in radians, and of the relative change of pitch."""
_SEARCH_STEP = 0.04  # as an RMS displacement, in lenslets
_MIN_RELATIVE_SCORE = 0.8
_SHIFT_MODE_COUNT, _RIGID_MODE_COUNT, _SIMILARITY_MODE_COUNT = 2, 3, 4
"""A fit uses this many of the modes: shift along y, shift along x, rotation, and change of pitch."""
_MIN_EXTENT = 5
"""The RMS radius of the illuminated lenslets, in lenslets, below which only a shift is measurable and matters."""
_MAX_ITERATIONS, _TOLERANCE = 8, 0.01  # the tolerance is in lenslets
_MIN_SIGNIFICANCE = 25
"""The power of the grid's fundamental frequencies, over that of noise."""
_NOISE_QUANTILE = 0.25  # of the lenslets' power; about half of the selected lenslets may be bright
_MIN_ILLUMINATED_STDS = 5  # an illuminated lenslet's mean signal, in noise stds of a pixel
_MAX_GAP_FRACTION = 0.5
"""The signal in the gaps, over the mean of their lenslets. Real captures have up to 0.15, and other images 1."""
_MAX_RESCALED_GAP_RATIO, _MIN_RESCALED_LENSLET_COUNT = 0.9, 200
"""Defocused points mimic a change of pitch, so one must reduce that fraction, and be seen in many lenslets."""
_DEAD_BAND = (0.02, 0.03)
"""In lenslets. A specimen biases the estimate by up to the first value, so smaller motions are attenuated to 0."""


@dataclass(frozen=True)
class GridMotion:
    """A similarity transform of the calibrated grid about its centre."""

    shift: complex = 0
    """In pixels."""
    deformation: complex = 0
    """The relative change of pitch, plus i times the rotation in radians."""

    def __add__(self, other: "GridMotion") -> "GridMotion":
        """Compose two small motions, to first order."""
        return GridMotion(self.shift + other.shift, self.deformation + other.deformation)

    def move_points(self, points: Array, centre: complex) -> Array:
        return points + self.shift + self.deformation * (points - centre)


class DriftEstimator:
    def __init__(self, grid: LensletGrid) -> None:
        self.grid = grid
        self._radius = math.hypot(*grid.shape) / math.sqrt(12)  # RMS, in lenslets
        self.row_step = complex(grid.steps[0].mean())

    def estimate_motion(self, signal: IntegralImage, noise_std: float, previous: GridMotion) -> GridMotion:
        """Return the motion that is nearest to `previous`, since shifts by a whole lenslet are indistinguishable.

        `signal` has no camera offset. If it is too dark to show a grid, return `previous`. Raise JvsError if it is
        illuminated, but has no such grid.
        """
        frame = _FrameFit(self, signal, noise_std, previous)
        fit = frame.initial_fit
        if frame.measure_extent() <= _MIN_EXTENT:
            fit = frame.fit_motion(0, _SHIFT_MODE_COUNT) or fit
        else:
            rotation, similarity = frame.search_deformations(_SEARCH_STEP / self._radius)
            fit = frame.fit_motion(rotation, _RIGID_MODE_COUNT) or fit
            may_rescale = similarity.real and frame.count_effective_lenslets() > _MIN_RESCALED_LENSLET_COUNT
            rescaled = frame.fit_motion(similarity, _SIMILARITY_MODE_COUNT) if may_rescale else None
            if rescaled and rescaled.gap_fraction < _MAX_RESCALED_GAP_RATIO * fit.gap_fraction:
                fit = rescaled
        if fit.gap_fraction > _MAX_GAP_FRACTION:
            raise JvsError(
                f"no grid of lenslets with the calibrated pitch of {self.grid.pitch:.2f} pixels was found within "
                f"{math.degrees(_MAX_DEFORMATION):.0f}° of its orientation: the gaps have {fit.gap_fraction:.0%} of "
                "the mean signal. Check the camera offset, or train again if the optics have changed"
            )
        return fit.motion

    def apply_dead_band(self, motion: GridMotion) -> GridMotion:
        weight = float(np.interp(self.measure_displacement(motion), _DEAD_BAND, (0, 1)))
        return GridMotion(weight * motion.shift, weight * motion.deformation)

    def measure_displacement(self, motion: GridMotion) -> float:
        """Return the RMS displacement of the lenslets, in lenslets."""
        return math.hypot(abs(motion.shift) / self.grid.pitch, abs(motion.deformation) * self._radius)


@dataclass(frozen=True)
class _GridFit:
    motion: GridMotion
    coefficients: Array
    """(harmonics, lenslets): the Fourier coefficients under each lenslet."""
    gap_fraction: float


class _FrameFit:
    """Fits motions to one frame, at a selection of its lenslets."""

    def __init__(
        self, estimator: DriftEstimator, signal: IntegralImage, noise_std: float, previous: GridMotion
    ) -> None:
        self._estimator, self._signal, self._noise_std, grid = estimator, signal, noise_std, estimator.grid
        centres = grid.centres.ravel()
        means = signal.average_squares(previous.move_points(centres, grid.centre), grid.pitch)
        self._selection = _select_lenslets(means.clip(min=0))
        self._means = means[self._selection]
        self._rows, self._columns = (np.arange(length) - (length - 1) / 2 for length in grid.shape)
        self._indices = (self._rows[:, None] + 1j * self._columns).ravel()[self._selection]
        offsets = np.vstack([_SAMPLE_OFFSETS, (0.5, 0.5)]) @ np.array([1, 1j])  # the last is the gap
        self._points = centres[self._selection] + estimator.row_step * offsets[:, None]
        self.initial_fit = self._sample_grid(previous)

    def measure_extent(self) -> float:
        """Return the RMS radius of the signal in the illuminated lenslets, or infinity if a dim frame has none."""
        weights = self._means * (self._means > _MIN_ILLUMINATED_STDS * self._noise_std)
        if not weights.any():
            return math.inf
        offsets = self._indices - np.average(self._indices, weights=weights)
        return math.sqrt(np.average(np.abs(offsets) ** 2, weights=weights))

    def count_effective_lenslets(self) -> float:
        """Return the number of equally bright lenslets that would spread the signal as widely."""
        return float(self._means.sum() ** 2 / (np.square(self._means).sum() or 1))

    def search_deformations(self, step: float) -> tuple[complex, complex]:
        """Return the rotation, and the deformation, at which the fundamental coefficients add most coherently."""
        count = math.ceil(_MAX_DEFORMATION / step)
        values = step * np.arange(-count, count + 1)
        fundamentals = np.zeros((2, len(self._rows), len(self._columns)), complex)
        fundamentals.reshape(2, -1)[:, self._selection] = self.initial_fit.coefficients[:2]
        rows, columns = (np.exp(2j * np.pi * np.outer(values, indices)) for indices in (self._rows, self._columns))
        scores = np.abs(rows @ fundamentals[0] @ columns.conj().T) ** 2  # (scales, angles)
        scores += np.abs(columns @ fundamentals[1].T @ rows.T) ** 2
        deformations = values[:, None] + 1j * values
        return _select_deformation(deformations[count], scores[count]), _select_deformation(deformations, scores)

    def fit_motion(self, deformation: complex, mode_count: int) -> _GridFit | None:
        """Start at `deformation` from the initial grid. Return None if no grid exceeds noise, or the fit diverges."""
        displacements = deformation * self._indices
        ramps = np.exp(2j * np.pi * np.stack([displacements.real, displacements.imag]))
        fundamentals = self.initial_fit.coefficients[:2] * ramps
        sums = fundamentals.sum(axis=1)
        noise_power = np.quantile(np.abs(fundamentals) ** 2, _NOISE_QUANTILE) / -math.log(1 - _NOISE_QUANTILE)
        if not (np.abs(sums) ** 2 > _MIN_SIGNIFICANCE * noise_power * len(self._indices)).all():
            return None
        shift = complex(*-np.angle(sums)) / (2 * np.pi) * self._estimator.row_step
        motion = self.initial_fit.motion + GridMotion(shift, deformation)
        for _ in range(_MAX_ITERATIONS):
            fit = self._sample_grid(motion)
            motion += (update := self._fit_phases(fit.coefficients, mode_count))
            if self._estimator.measure_displacement(update) < _TOLERANCE:
                return replace(fit, motion=motion) if abs(motion.deformation.real) < _MAX_DEFORMATION else None
        return None

    def _sample_grid(self, motion: GridMotion) -> _GridFit:
        grid = self._estimator.grid
        points = motion.move_points(self._points, grid.centre)
        samples = self._signal.average_squares(points, grid.pitch / _SAMPLE_COUNT)
        is_inside = grid.contains_points(points).all(axis=0)
        pupils, means = samples[:-1], samples[:-1].mean(axis=0)
        clipped = np.minimum(pupils, means)  # This removes most of the specimen, and keeps the gaps.
        gap_fraction = _measure_gap_fraction(means[is_inside], samples[-1, is_inside], self._noise_std)
        return _GridFit(motion, np.einsum("hs,sl->hl", _CARRIERS, clipped) * is_inside, gap_fraction)

    def _fit_phases(self, coefficients: Array, mode_count: int) -> GridMotion:
        """Fit a small motion to the phases of all harmonics, by weighted least squares."""
        weighted = coefficients * coefficients.real.sum(axis=1, keepdims=True)
        modes = np.stack(np.broadcast_arrays(1, 1j, 1j * self._indices, self._indices)[:mode_count])
        slopes = -2 * np.pi * np.einsum("hd,dml->mhl", _HARMONICS, np.stack([modes.real, modes.imag]))
        matrix = np.einsum("mhl,nhl->mn", slopes * weighted.real.clip(min=0), slopes)
        solution = np.linalg.lstsq(matrix, np.einsum("mhl,hl->m", slopes, weighted.imag))[0]
        y, x, angle, scale = np.pad(solution, (0, _SIMILARITY_MODE_COUNT - mode_count))
        return GridMotion(complex(y, x) * self._estimator.row_step, complex(scale, angle))


def _select_deformation(deformations: Array, scores: Array) -> complex:
    """Return the smallest one with a high score. A few isolated objects give many maxima of similar height."""
    candidates = deformations[scores >= _MIN_RELATIVE_SCORE * scores.max()]
    return complex(candidates[np.abs(candidates).argmin()])


def _select_lenslets(means: Array) -> Array:
    """Return flat indices, sampled by brightness. A regular subgrid would alias the pattern of a defocused point."""
    priorities = np.random.default_rng(0).random(len(means)) / (means + means.mean() + np.finfo(np.float32).tiny)
    return np.sort(np.argsort(priorities)[:_MAX_LENSLET_COUNT])


def _measure_gap_fraction(means: Array, gaps: Array, noise_std: float) -> float:
    """Return the gaps' signal relative to that of their lenslets, or 0 if the frame is dark."""
    if (is_illuminated := means > _MIN_ILLUMINATED_STDS * noise_std).any():
        return float(gaps[is_illuminated].sum() / means[is_illuminated].sum())
    # An error in the camera offset would matter in a dim frame, so compare its brighter lenslets with the others.
    weights = np.sign(means - np.median(means))
    weights -= weights.mean()
    contrast = float(weights @ means)
    return float(weights @ gaps) / contrast if contrast > noise_std * len(means) / 2 else 0.0
