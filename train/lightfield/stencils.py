"""Approximates the projection by small convolutions and integer shifts on a binned grid, which export to ONNX.

Neighbouring depths shift a view by similar amounts, so a group of depths needs one shift per view, and kernels only as
wide as the blur plus the range of shifts within the group. `kernels` is (views, Z, size, size) throughout.

Stored networks rebuild their stencils from the constants below, so changing any of them changes their output.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from jvs.runtime.arrays import Array
from jvs.train.lightfield.psf import Psf, compute_centroids

_UNROLLED_POWER_FRACTION, _GUIDED_POWER_FRACTION = 0.9, 0.75
"""The power required below a binned grid's Nyquist frequency. Sub-bin voxels let `GuidedNet` model the aliased part."""
_BIN_SIZES = (4, 2)
_MAX_SHIFT_PER_SLICE = 0.5
"""In bins. Slices are merged in pairs if the views shift by less than this between adjacent slices."""
_TRIM_ENERGY_FRACTION, _WINDOW_ENERGY_FRACTION = 0.998, 0.99
"""The energy that trimmed kernels and a stencil's window must retain."""
_MAX_WINDOW_GAIN = 1.5
"""Limits the factor that restores a window to the total energy of its plane."""
_TRIM_ZERO_THRESHOLD, _WINDOW_ZERO_THRESHOLD = 1e-6, 1e-5
"""Relative to the peak. Smaller taps are zeroed, because their products would be subnormal, which is slow."""

_GROUP_SIZES = (2, 4, 8, 12, 16)
_SIMD_CHANNELS = 16
"""Convolutions process this many channels at once, so a partial vector costs as much as a full one."""
_SHIFT_COST = 4e3
"""In multiplications, per pixel and view."""

_DAMPING = 0.01
"""Relative to the largest gain. Frequencies with less gain are mostly noise, and are amplified no further."""
_MIN_FIT_WEIGHT = 0.1
"""The weight, in the preconditioner's fit, of a frequency with zero gain."""


@dataclass(frozen=True)
class Stencils:
    kernels: Array
    """(groups, views, depths per group, size, size)."""
    shifts: Array
    """(groups, views, 2), as (y, x) in pixels."""

    @property
    def cost(self) -> float:
        """Multiplications per pixel, for one projection and one back-projection."""
        group_count, view_count, depth_count, size, _ = self.kernels.shape
        channel_products = view_count * _round_up_to_simd(depth_count) + depth_count * _round_up_to_simd(view_count)
        return float(group_count * (size**2 * channel_products + _SHIFT_COST * view_count))


def _round_up_to_simd(channel_count: int) -> int:
    return _SIMD_CHANNELS * math.ceil(channel_count / _SIMD_CHANNELS)


def select_unrolled_bin_size(kernels: Array) -> int:
    return 2 if _compute_passband_fraction(kernels, 2) > _UNROLLED_POWER_FRACTION else 1


def select_bin_size(kernels: Array) -> int:
    """Return the largest bin size, in pixels, at which the views lose little power."""
    return next((size for size in _BIN_SIZES if _compute_passband_fraction(kernels, size) > _GUIDED_POWER_FRACTION), 1)


def select_solver_bin_size(psf: Psf) -> int:
    """Return the size of the views' own bins if they have any, or else that of `select_bin_size`."""
    return psf.view_bin_size if psf.view_bin_size > 1 else select_bin_size(psf.kernels)


def _compute_passband_fraction(kernels: Array, bin_size: int) -> float:
    """Return the fraction of the kernels' power below the Nyquist frequency of the binned grid."""
    power = np.square(np.abs(fft.fft2(kernels))).sum(axis=(0, 1))
    in_passband = np.abs(fft.fftfreq(len(power))) <= 1 / (2 * bin_size)
    return float(power[np.ix_(in_passband, in_passband)].sum() / power.sum())


def bin_kernels(kernels: Array, bin_size: int) -> Array:
    """Return the exact kernels from a volume that is constant within each bin to binned views."""
    triangle = np.convolve(np.ones(bin_size), np.ones(bin_size)) / bin_size
    radius = kernels.shape[-1] // 2
    padding = bin_size + -radius % bin_size  # holds the triangle, and aligns the centre pixel with the stride
    kernels = np.pad(kernels, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    for axis in (2, 3):
        kernels = ndimage.convolve1d(kernels, triangle, axis, mode="constant")
    return kernels[..., ::bin_size, ::bin_size]


def subdivide_kernels(kernels: Array, bin_size: int, subdivisions: int) -> Array:
    """Like `bin_kernels`, with `subdivisions` voxels per bin edge. Axis 1 becomes (Z, y in bin, x in bin)."""
    radius, voxel_width = kernels.shape[-1] // 2, bin_size // subdivisions
    bin_radius = math.ceil(radius / bin_size)
    bin_range, tap_range = slice(-bin_radius, bin_radius + 1), slice(-radius, radius + 1)
    voxel, bin_index, tap, pixel = np.ogrid[:subdivisions, bin_range, tap_range, :voxel_width]
    maps_to_bin = (voxel * voxel_width + pixel + tap) // bin_size == bin_index
    weights = (maps_to_bin.sum(axis=3) / bin_size).astype(np.float32)
    subdivided: Array = np.einsum("iyp,uzpq,jxq->uzijyx", weights, kernels, weights, optimize=True)
    return subdivided.reshape(len(kernels), -1, *subdivided.shape[-2:])


def coarsen_kernels(kernels: Array, bin_size: int) -> tuple[Array, int]:
    """Return the kernels from bins to bins, and the number of slices merged into each depth, 1 or 2."""
    coarse = subdivide_kernels(kernels, bin_size, 1)
    shifts_per_slice = np.abs(np.diff(compute_centroids(coarse), axis=1)).max(axis=(0, 2))
    if len(shifts_per_slice) == 0 or np.median(shifts_per_slice) >= _MAX_SHIFT_PER_SLICE:
        return coarse, 1
    padded = np.pad(coarse, [(0, 0), (0, coarse.shape[1] % 2), (0, 0), (0, 0)])
    return padded[:, ::2] + padded[:, 1::2], 2


def trim_kernels(kernels: Array) -> Array:
    """Remove the outer rings that have negligible energy."""
    total = kernels.sum()
    while kernels[..., 1:-1, 1:-1].sum() > _TRIM_ENERGY_FRACTION * total:
        kernels = kernels[..., 1:-1, 1:-1]
    return np.ascontiguousarray(kernels * (kernels > _TRIM_ZERO_THRESHOLD * kernels.max()))


def make_cheapest_stencils(kernels: Array) -> Stencils:
    depth_count = kernels.shape[1]
    group_counts = {math.ceil(depth_count / size) for size in _GROUP_SIZES}
    balanced_sizes = sorted({math.ceil(depth_count / count) for count in group_counts})
    return min((make_stencils(kernels, size) for size in balanced_sizes), key=lambda stencils: stencils.cost)


def make_stencils(
    kernels: Array, group_size: int, energy_fraction: float = _WINDOW_ENERGY_FRACTION, max_radius: int | None = None
) -> Stencils:
    """Group the depths by `group_size`, and crop each group to `energy_fraction`, or at most to `max_radius`."""
    view_count, depth_count, size, _ = kernels.shape
    kernels = np.pad(kernels, [(0, 0), (0, -depth_count % group_size), (0, 0), (0, 0)])
    groups = kernels.reshape(view_count, -1, group_size, size, size).swapaxes(0, 1)  # group, view, depth, y, x
    energy = groups.sum(axis=2)
    shifts = np.rint(compute_centroids(energy)).astype(int)
    radius = min(_find_window_radius(energy, shifts, energy_fraction), max_radius or size)
    window_size = 2 * radius + 1
    padded = np.pad(groups, [(0, 0)] * 3 + [(radius, radius)] * 2)
    windows = np.zeros((*groups.shape[:3], window_size, window_size), np.float32)
    for index in np.ndindex(*shifts.shape[:2]):
        top, left = shifts[index] + size // 2
        windows[index] = padded[index][:, top : top + window_size, left : left + window_size]
    window_energy = np.maximum(windows.sum(axis=(3, 4), keepdims=True), 1e-30)
    gains = np.minimum(groups.sum(axis=(3, 4), keepdims=True) / window_energy, _MAX_WINDOW_GAIN)
    windows *= gains * (windows > _WINDOW_ZERO_THRESHOLD * windows.max())
    return Stencils(windows, shifts)


def _find_window_radius(energy: Array, shifts: Array, energy_fraction: float) -> int:
    """Return the radius of the squares around `shifts` that hold `energy_fraction` of (groups, views, size, size)."""
    positions = np.arange(energy.shape[-1]) - energy.shape[-1] // 2
    y, x = (np.abs(positions - shifts[..., axis, None]) for axis in (0, 1))
    chebyshev_distance = np.maximum(y[..., :, None], x[..., None, :])
    cumulative_energy = np.bincount(chebyshev_distance.ravel(), energy.ravel()).cumsum()
    return int(np.searchsorted(cumulative_energy, energy_fraction * energy.sum()))


def fit_preconditioner(kernels: Array, size: int) -> Array:
    """Return a (`size`, `size`) view filter that equalises convergence across frequencies, like a ramp filter.

    It is scaled so that a gradient step of 1 is stable.
    """
    fft_size = max(kernels.shape[-1], 2 * size) // 2 * 2 + 1
    transfer = np.moveaxis(np.fft.rfft2(kernels, (fft_size, fft_size)), (0, 1), (2, 3))  # ky, kx, view, depth
    # The largest gain of back-projection followed by projection, at each frequency.
    gain = np.linalg.eigvalsh(transfer @ transfer.conj().swapaxes(2, 3))[..., -1].reshape(-1, 1)
    taps = np.arange(size) - size // 2
    y, x = (np.cos(2 * np.pi * f[:, None] * taps) for f in (np.fft.fftfreq(fft_size), np.fft.rfftfreq(fft_size)))
    response = (y[:, None, :, None] * x[None, :, None, :]).reshape(-1, size * size)  # frequency, tap
    damped_gain = gain + _DAMPING * gain.max()
    weight = (_MIN_FIT_WEIGHT + gain / gain.max()) ** 0.5
    # Mirrored taps have the same cosine response. `rcond` selects the solution in which they are equal.
    fitted = np.linalg.lstsq(response * damped_gain * weight, (gain / damped_gain) ** 0.5 * weight, rcond=1e-6)[0]
    return np.asarray(fitted.reshape(size, size) / np.abs(response @ fitted * gain).max(), np.float32)
