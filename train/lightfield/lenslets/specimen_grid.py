"""Finds the lenslet grid in a frame that shows a specimen, from the dark gaps between the lenslets."""

import math

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.lenslets import LensletGrid
from jvs.train.lightfield.lenslets.grid import (
    MAX_ROTATION,
    MIN_LENSLET_COUNT,
    PITCH_TOLERANCE,
    fit_complete_grid,
    smooth_image,
    validate_basis,
)

_PEAK_OVERSAMPLING, _BACKGROUND_BINS = 16, 4
"""The search extends by this many frequency bins, so that its median amplitude is that of the background."""
_MIN_PROMINENCE = 6
"""The spectral peak exceeds this multiple of the median amplitude around it."""
_SMOOTHING_SIGMA = 1.5  # in lenslets
_AFFINE_PRIOR_WEIGHT, _BRIGHT_QUANTILE = 0.05, 0.95
"""Relative to that quantile of the grid's power. Where a raw frame is dark, its grid continues undistorted."""


def find_grid_in_specimen(frame: Array, nominal_pitch: float) -> LensletGrid:
    """Return the largest rectangle of complete lenslets in `frame` (Y, X), near `nominal_pitch` pixels."""
    if min(frame.shape) < MIN_LENSLET_COUNT * nominal_pitch:
        raise JvsError(
            f"the frame must have at least {MIN_LENSLET_COUNT} lenslets of {nominal_pitch:.2f} pixels along each edge"
        )
    darkness = np.minimum(frame - smooth_image(frame, nominal_pitch), 0)  # mostly the gaps, whatever the specimen
    scale = -smooth_image(darkness, nominal_pitch)
    modulation = (darkness + scale) / np.sqrt(scale.clip(min=np.finfo(np.float32).tiny))
    wave_vectors = np.array([_find_nominal_peak(each, nominal_pitch) for each in (modulation, modulation.T)])
    wave_vectors[1] = wave_vectors[1, ::-1]
    validate_basis(np.linalg.inv(wave_vectors).T)

    y, x = (np.arange(length) for length in frame.shape)
    points = np.stack(np.meshgrid(y[:: round(nominal_pitch)], x[:: round(nominal_pitch)], indexing="ij"), -1)
    y_windows, x_windows = (
        np.exp(-0.5 * ((centres[:, None] - positions) / (_SMOOTHING_SIGMA * nominal_pitch)) ** 2)
        for centres, positions in ((points[:, 0, 0], y), (points[0, :, 1], x))
    )
    indices, weights = [], []
    for ky, kx in _make_square(wave_vectors, modulation):
        local = (y_windows * np.exp(-2j * np.pi * ky * y)) @ modulation @ (x_windows * np.exp(-2j * np.pi * kx * x)).T
        mean = local.mean()
        local *= abs(mean) / mean / np.quantile(np.abs(local), _BRIGHT_QUANTILE)
        indices.append(
            points @ (ky, kx) + (np.angle(mean) + np.angle(local * abs(local) + _AFFINE_PRIOR_WEIGHT)) / (2 * np.pi)
        )
        weights.append(np.abs(local) ** 2 + _AFFINE_PRIOR_WEIGHT)
    return fit_complete_grid(
        np.stack(indices, -1).reshape(-1, 2), points.reshape(-1, 2), np.min(weights, 0).ravel(), frame.shape
    )


def _make_square(wave_vectors: Array, modulation: Array) -> Array:
    """Return equal, perpendicular wave vectors. A component is more precise along the axis where the grid is longer."""
    profiles = (np.power(modulation, 4).sum(axis) for axis in (1, 0))
    y_weight, x_weight = (np.cov(np.arange(len(profile)), aweights=profile) for profile in profiles)
    (row_y, row_x), (column_y, column_x) = wave_vectors
    along, across = np.average([(row_y, -column_y), (column_x, row_x)], axis=0, weights=(y_weight, x_weight))
    return np.array([(along, across), (-across, along)])


def _find_nominal_peak(image: Array, nominal_pitch: float) -> Array:
    """Return the wave vector (y, x) of the grid's rows, in cycles per pixel."""
    y, x = (np.arange(length) for length in image.shape)

    def compute_amplitudes(ky: Array, kx: Array) -> Array:
        spectrum: Array = np.exp(-2j * np.pi * np.outer(ky, y)) @ image @ np.exp(-2j * np.pi * np.outer(x, kx))
        return np.asarray(np.abs(spectrum))

    def find_maximum(centre: Array, radii: Array, oversampling: int) -> tuple[Array, Array]:
        """Return the strongest wave vector within `radii` of `centre`, and the amplitudes there."""
        ky, kx = (
            middle + np.arange(-radius, radius, 1 / (oversampling * length))
            for middle, radius, length in zip(centre, radii, image.shape)
        )
        amplitudes = compute_amplitudes(ky, kx)
        row, column = np.unravel_index(amplitudes.argmax(), amplitudes.shape)
        return np.array([ky[row], kx[column]]), amplitudes

    bin_widths = 1 / np.array(image.shape)
    radii = np.array([PITCH_TOLERANCE, math.radians(MAX_ROTATION)]) / nominal_pitch + _BACKGROUND_BINS * bin_widths
    peak, amplitudes = find_maximum(np.array([1 / nominal_pitch, 0]), radii, 2)
    peak = find_maximum(peak, bin_widths / 2, _PEAK_OVERSAMPLING)[0]
    subharmonics = compute_amplitudes(*np.outer(peak, 1 / np.arange(2, 5))).diagonal()
    is_fundamental = amplitudes.max() > max(_MIN_PROMINENCE * np.median(amplitudes), subharmonics.max())
    if not is_fundamental or abs(np.linalg.norm(peak) * nominal_pitch - 1) > PITCH_TOLERANCE:
        raise JvsError(
            f"the frames show no square grid with a pitch within {PITCH_TOLERANCE:.0%} of lenslet_pitch_um / pixel_um, "
            f"{nominal_pitch:.2f} pixels; check those values, or pass --flat if the specimen lights too few lenslets"
        )
    return peak
