"""The scalar wave-optics PSF of a lenslet microscope.

A point source's field is a sum of plane waves within the pupil. The array is separable, so one matrix per axis
propagates them to the sensor. Sensor `positions` and source `distances` are in lenslets from a lenslet's centre.
"""

import math

import numpy as np

from jvs.runtime.arrays import Array
from jvs.train.lightfield.lenslets.optics import Optics

_NEIGHBOUR_RADIUS = 1
"""Lenslets within this distance contribute to the sensor area under a lenslet."""
_DIFFRACTION_RADIUS = 3
"""In lenslets: how far diffraction extends beyond the marginal ray."""
_SAMPLES_PER_LENSLET, _SAMPLES_PER_VOXEL, _MIN_SAMPLES_PER_SPOT = 192, 3, 2
"""Along each axis."""
_DECONVOLUTION_ITERATIONS, _PEDESTAL = 40, 1e-9
"""The pedestal is relative to the peak. It prevents division by zero, and slow subnormal values."""


def compute_sensor_intensity(optics: Optics, depth_um: float, positions: Array, distances: Array) -> Array:
    """Return a point source's intensity as (y positions, y distances, x positions, x distances)."""
    max_radius = max(optics.compute_defocus_radius(depth_um), np.abs(distances).max())
    period = 2 * (max_radius + _DIFFRACTION_RADIUS)  # prevents wrap-around
    cutoff = optics.numerical_aperture / optics.wavelength_um * optics.lenslet_um
    max_index = math.ceil(cutoff * period)
    frequencies = np.arange(-max_index, max_index + 1) / period  # in cycles per lenslet
    radius = np.hypot(frequencies[:, None], frequencies)
    sine = np.minimum(radius, cutoff) / cutoff * optics.numerical_aperture / optics.medium_index
    cosine = np.sqrt(1 - sine**2)
    aperture = ((cutoff - radius) * period + 0.5).clip(0, 1)
    defocus = np.exp(2j * np.pi * optics.medium_index * depth_um * cosine / optics.wavelength_um)
    pupil = (aperture / np.sqrt(cosine) * defocus / period**2).astype(np.complex64)
    phase_ramps = np.exp(2j * np.pi * distances[:, None] * frequencies)
    transfer = _compute_array_transfer(optics, positions, frequencies)[:, None] * phase_ramps
    transfer = transfer.reshape(-1, len(frequencies)).astype(np.complex64)
    field = transfer @ pupil @ transfer.T
    return np.reshape(field.real**2 + field.imag**2, (len(positions), len(distances)) * 2)


def _compute_array_transfer(optics: Optics, positions: Array, frequencies: Array) -> Array:
    """Return (positions, frequencies): each plane wave's field after the lenslets and Fresnel propagation."""
    lenslet_count = 2 * _NEIGHBOUR_RADIUS + 1
    x = compute_midpoints(lenslet_count * _SAMPLES_PER_LENSLET) * lenslet_count
    phase_scale = np.pi * optics.lenslet_pitch_um**2 / optics.wavelength_um
    lens_term = -((x - np.rint(x)) ** 2) / optics.lenslet_focal_length_um
    fresnel_term = (positions[:, None] - x) ** 2 / optics.sensor_distance_um
    propagator = np.exp(1j * phase_scale * (lens_term + fresnel_term)) / _SAMPLES_PER_LENSLET
    return np.asarray(propagator @ np.exp(2j * np.pi * x[:, None] * frequencies))


def compute_midpoints(count: int) -> Array:
    """Return the midpoints of `count` equal subintervals of [-1/2, 1/2]."""
    return (np.arange(count) + 0.5) / count - 0.5


def compute_lenslet_kernels(optics: Optics, angles: Array, width: float) -> Array:
    """Return (views, slices, size, size), sampled per voxel, for squares of `width` around `angles` (views, 2).

    A view is the projection by these kernels, averaged over each lenslet. Each view's kernel sums to 1, because the
    views are flat-field corrected.
    """
    responses = compute_lenslet_responses(optics, angles, width)
    kernels = responses if optics.subdivisions == 1 else _deconvolve_lenslet_average(responses)
    return np.asarray(kernels / kernels.sum(axis=(1, 2, 3), keepdims=True))


def compute_lenslet_responses(optics: Optics, angles: Array, width: float) -> Array:
    """Return (views, slices, size, size): a lenslet's signal from each voxel, on a grid that is centred on it."""
    centres, centre_indices = np.unique(np.abs(angles), return_inverse=True)  # Opposite angles are mirror images.
    sample_count = math.ceil(_MIN_SAMPLES_PER_SPOT * width / optics.spot_width)
    positions = (centres[:, None] + width * compute_midpoints(sample_count)).ravel()
    radii = [math.ceil(optics.compute_defocus_radius(depth) + _DIFFRACTION_RADIUS) for depth in optics.depths_um]
    subdivisions, max_radius = optics.subdivisions, max(radii)
    size = subdivisions * (2 * max_radius + 1)
    kernels = np.zeros((len(angles), optics.slices, size, size), np.float32)
    samples_per_voxel = math.ceil(_SAMPLES_PER_VOXEL / subdivisions)
    for index, (depth, radius) in enumerate(zip(optics.depths_um, radii)):
        offsets = compute_midpoints(subdivisions * samples_per_voxel)
        distances = (np.arange(-radius, radius + 1)[:, None] + offsets).ravel()
        sample_depths = depth + optics.depth_step_um * compute_midpoints(_SAMPLES_PER_VOXEL)
        samples = np.sum([compute_sensor_intensity(optics, z, positions, distances) for z in sample_depths], axis=0)
        axis_shape = (len(centres), sample_count, subdivisions * (2 * radius + 1), samples_per_voxel)
        intensity = samples.reshape(axis_shape * 2).sum(axis=(1, 3, 5, 7))
        window = slice(subdivisions * (max_radius - radius), subdivisions * (max_radius + radius + 1))
        for kernel, angle, (row, column) in zip(kernels, angles, centre_indices.reshape(angles.shape)):
            kernel[index, window, window] = np.flip(intensity[row, :, column], tuple(np.flatnonzero(angle < 0)))
    return kernels


def _deconvolve_lenslet_average(responses: Array) -> Array:
    """Return non-negative kernels, one voxel smaller, whose averages over 2 × 2 voxels approximate `responses`."""

    def average_pairs(values: Array) -> Array:
        rows = values[..., 1:, :] + values[..., :-1, :]
        return np.asarray(rows[..., 1:] + rows[..., :-1]) / 4

    responses = responses + _PEDESTAL * responses.max()
    kernels = average_pairs(responses)
    for _ in range(_DECONVOLUTION_ITERATIONS):  # Richardson-Lucy
        kernels *= average_pairs(responses / average_pairs(np.pad(kernels, [(0, 0), (0, 0), (1, 1), (1, 1)])))
    return kernels
