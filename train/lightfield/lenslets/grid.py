"""Finds the lenslet grid in a flat frame, from the unwrapped phases of its two fundamental spatial frequencies."""

import numpy as np
from scipy import fft, ndimage
from skimage.restoration import unwrap_phase

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.lenslets import LensletGrid, compute_cubic_terms

MIN_LENSLET_COUNT = 8
"""Along an edge. Lower frequencies are shading."""
_MIN_PROMINENCE, _MIN_MODULATION = 12, 0.01
"""A grid's spectral peak exceeds these multiples of the median amplitude at its frequency, and of the DC term."""
_MIN_PEAK_FRACTION = 0.5
"""Of the peaks above this fraction of the highest, the lowest frequency is the fundamental. The rest are harmonics."""
_SEARCH_BAND = (0.8, 1.25)
"""Relative to the fundamental frequency."""
_MIN_PEAK_ANGLE, _HEXAGONAL_ANGLE, _MAX_SKEW, MAX_ROTATION = 30, 60, 3, 5
"""In degrees. The skew is from a right angle, and the rotation is from the sensor's rows."""
_MAX_PITCH_RATIO = 1.03
_BOX_FILTER_PASSES = 3
"""Each is one lenslet wide. Together they approximate a Gaussian, and cancel the grid's other frequencies."""
_BORDER_WIDTH = 1.5
"""In lenslets. Closer to the frame's edge, the smoothing is one-sided."""
_MIN_SHADING_FRACTION = 0.2
"""Relative to the brightest shading. Darker regions are excluded from the fit."""
_MAX_RMS_FIT_ERROR = 0.05
"""The largest accepted residual of the cubic fit, in lenslets."""
PITCH_TOLERANCE = 0.05
"""A relay lens can change the pitch by a few percent from its nominal value."""
_NO_GRID_MESSAGE = "no grid of lenslets was found; a flat frame must image a uniform field through the lenslet array"


def find_grid(flat_frame: Array) -> LensletGrid:
    """Return the largest rectangle of complete lenslets in `flat_frame` (Y, X)."""
    wave_vectors = _find_wave_vectors(flat_frame)
    pitch = float(1 / np.linalg.norm(wave_vectors, axis=1).mean())
    indices, pixels = _sample_grid_coordinates(flat_frame, wave_vectors, pitch)
    coefficients = _fit_cubic(indices, pixels)
    rms_error = np.sqrt(np.square(compute_cubic_terms(*indices.T) @ coefficients - pixels).mean())
    if rms_error > _MAX_RMS_FIT_ERROR * pitch:
        raise JvsError(
            f"the lenslet grid is irregular (RMS fit error {rms_error / pitch:.2g} lenslets, limit "
            f"{_MAX_RMS_FIT_ERROR}); a flat frame must be uniformly illuminated, with no specimen"
        )
    return fit_complete_grid(indices, pixels, np.ones(len(indices)), flat_frame.shape)


def fit_complete_grid(indices: Array, pixels: Array, weights: Array, frame_shape: Shape) -> LensletGrid:
    """Return the grid of the complete lenslets, from the lenslet `indices` (points, 2) at `pixels` (points, 2)."""
    origin, shape = _find_complete_lenslets(_fit_cubic(indices, pixels, weights), indices, frame_shape)
    return LensletGrid(frame_shape, shape, _fit_cubic(indices - origin, pixels, weights))


def _fit_cubic(indices: Array, pixels: Array, weights: Array | float = 1.0) -> Array:
    factors = np.sqrt(np.reshape(weights, (-1, 1)))
    return np.asarray(np.linalg.lstsq(compute_cubic_terms(*indices.T) * factors, pixels * factors)[0])


def smooth_image(image: Array, pitch: float) -> Array:
    for _ in range(_BOX_FILTER_PASSES):
        image = ndimage.uniform_filter(image, 2 * int(pitch / 2) + 1)
    return image


def _find_wave_vectors(flat_frame: Array) -> Array:
    """Return (2, 2): the wave vectors (y, x) of the grid's rows and columns, in cycles per pixel."""
    height, width = flat_frame.shape
    amplitude = np.abs(fft.rfft2((flat_frame - flat_frame.min()) * np.outer(np.hanning(height), np.hanning(width))))
    vectors = np.stack(np.meshgrid(fft.fftfreq(height), fft.rfftfreq(width), indexing="ij"), -1)
    frequency = np.linalg.norm(vectors, axis=-1)
    dc_amplitude, is_candidate = amplitude[0, 0], frequency >= MIN_LENSLET_COUNT / min(height, width)
    if not is_candidate.any():
        raise JvsError(_NO_GRID_MESSAGE)
    fundamental = frequency[is_candidate & (amplitude >= _MIN_PEAK_FRACTION * amplitude[is_candidate].max())].min()
    in_band = is_candidate & (frequency > _SEARCH_BAND[0] * fundamental) & (frequency < _SEARCH_BAND[1] * fundamental)
    vectors, amplitude = vectors[in_band], amplitude[in_band]
    first_vector = vectors[amplitude.argmax()]
    other_amplitudes = amplitude * (_compute_angles(vectors, first_vector) > _MIN_PEAK_ANGLE)
    if other_amplitudes.max() <= max(_MIN_PROMINENCE * np.median(amplitude), _MIN_MODULATION * dc_amplitude):
        raise JvsError(_NO_GRID_MESSAGE)
    pair = np.array([first_vector, vectors[other_amplitudes.argmax()]])
    if abs(_compute_angles(pair[1], pair[0]) - _HEXAGONAL_ANGLE) < (90 - _HEXAGONAL_ANGLE) / 2:
        raise JvsError("the lenslet grid is hexagonal; only square grids are supported")
    pair = pair[np.argsort(_compute_angles(pair, np.array([1, 0])))]
    return np.asarray(pair * np.sign(pair.diagonal())[:, None])


def _compute_angles(vectors: Array, reference: Array) -> Array:
    """Return the angles between `vectors` (..., 2) and `reference` (2,), from 0 to 90 degrees."""
    cosine = np.abs(vectors @ reference) / np.linalg.norm(vectors, axis=-1) / np.linalg.norm(reference)
    return np.asarray(np.degrees(np.arccos(cosine.clip(0, 1))))


def _sample_grid_coordinates(flat_frame: Array, wave_vectors: Array, pitch: float) -> tuple[Array, Array]:
    """Return the lenslet indices (integers at a centre) and the pixel positions of points about `pitch` apart."""
    signal = flat_frame - flat_frame.min()
    shading = smooth_image(signal, pitch)
    modulation = signal / np.maximum(shading, _MIN_SHADING_FRACTION * shading.max()) - 1
    border = round(_BORDER_WIDTH * pitch)
    points = (slice(border, -border, round(pitch)),) * 2
    pixels = np.moveaxis(np.indices(flat_frame.shape), 0, -1)
    valid_mask = shading[points] > _MIN_SHADING_FRACTION * shading.max()
    if min(valid_mask.any(axis=0).sum(), valid_mask.any(axis=1).sum()) < MIN_LENSLET_COUNT / 2:
        raise JvsError(_NO_GRID_MESSAGE)
    per_axis = []
    for wave_vector in wave_vectors:
        cycles = pixels @ wave_vector
        phase = np.angle(smooth_image(modulation * np.exp(-2j * np.pi * cycles), pitch)[points])
        per_axis.append(cycles[points] + unwrap_phase(np.ma.array(phase, mask=~valid_mask), rng=0).data / (2 * np.pi))
    indices, positions = np.stack(per_axis, -1)[valid_mask], pixels[points][valid_mask]
    validate_basis(np.linalg.lstsq(indices - indices.mean(axis=0), positions - positions.mean(axis=0))[0])
    return indices, positions


def validate_basis(basis: Array) -> None:
    """`basis` holds the displacements (y, x), in pixels, to the next row and to the next column of lenslets."""
    pitches = np.linalg.norm(basis, axis=1)
    if _compute_angles(basis[0], basis[1]) < 90 - _MAX_SKEW or pitches.max() > _MAX_PITCH_RATIO * pitches.min():
        raise JvsError("the lenslet grid is skewed or has unequal pitches; only square grids are supported")
    if (rotation := float(_compute_angles(basis[0], np.array([1, 0])))) > MAX_ROTATION:
        raise JvsError(f"the grid is rotated by {rotation:.0f}° from the sensor's rows; the limit is {MAX_ROTATION}°")


def _find_complete_lenslets(coefficients: Array, indices: Array, frame_shape: Shape) -> tuple[Array, Shape]:
    """Return the first (row, column) and the shape of a rectangle of lenslets that is entirely within the frame."""
    padding = np.ceil(_BORDER_WIDTH) + 1
    first, last = np.floor(indices.min(axis=0)) - padding, np.ceil(indices.max(axis=0)) + padding
    rows, columns = np.ogrid[int(first[0]) : int(last[0]) + 2, int(first[1]) : int(last[1]) + 2]
    corners = compute_cubic_terms(rows - 0.5, columns - 0.5) @ coefficients
    outside = np.asarray(((corners < -0.5) | (corners > np.subtract(frame_shape, 0.5))).any(axis=-1))
    while outside.any():  # Remove the edge with the largest fraction of corners outside the frame.
        edge = np.argmax([outside[0].mean(), outside[:, 0].mean(), outside[-1].mean(), outside[:, -1].mean()])
        outside = (outside[1:], outside[:, 1:], outside[:-1], outside[:, :-1])[edge]
        first += (edge == 0, edge == 1)
    return first, (outside.shape[0] - 1, outside.shape[1] - 1)
