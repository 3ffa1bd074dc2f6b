"""Estimates a tomogram's noise spectrum from that single volume. Frequencies are in cycles per voxel.

Back-projected noise is nearly separable about the tilt axis y: N = A(kz, kx)·B(ky). Both factors can be measured
where the signal is weak, and their product gives the noise at all frequencies. Non-separable data use a teacher
network instead: for a least-squares denoiser f, the cross-spectrum of y and y - f(y) equals N.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from jvs.runtime.arrays import Array, Axes
from jvs.runtime.volumes.sampling import create_sine_window

GRID_LENGTH = 40
"""The edge length of the FFT grid of all spectra, and of most training patches."""
GRID_SHAPE = (GRID_LENGTH,) * 3
_FREQUENCIES = np.meshgrid(*[np.abs(fft.fftfreq(GRID_LENGTH))] * 3, indexing="ij", sparse=True)
RADIAL_FREQUENCY = np.sqrt(sum(frequency**2 for frequency in _FREQUENCIES))
_LAPLACIAN_GAIN = sum(4 * np.sin(np.pi * frequency) ** 2 for frequency in _FREQUENCIES)

SIGNAL_CUTOFF_ACROSS, _SIGNAL_CUTOFF_ALONG = 0.25, 0.22
"""Frequencies across and along the tilt axis. Above either, a tomogram is mostly noise."""
_MIN_PLANE_POWER = 0.02
"""Relative to the strongest plane along the tilt axis. A weaker one was filtered out, and does not constrain A."""
_MAX_LOW_FREQUENCY_EXCESS = 1.1
"""Relative to the median. A plane with more low-frequency power contains signal, such as a filament's layer line."""
POWER_FLOOR = 1e-3
"""Relative to the mean power. It keeps the missing wedge from dominating a ratio."""
_MAX_FIT_ERROR = 0.25
"""An RMS log ratio. Above it, as with two tilt axes or dose weighting, the noise is not separable."""
_MAX_CROSS_POWER_RATIO = 1.5
"""Relative to the power of the teacher's residual. A teacher that attenuates a strong signal by 5% adds 5% of it to
the cross-spectrum, but far less to that power."""
_NOISE_BAND_START, _MIN_NOISE_BAND_FRACTION = 0.27, 0.01
"""A volume with a smaller fraction of its power above this frequency has no noise-only band."""
_MIN_VARIANCE_FRACTION = 0.1  # every raw tomogram has more noise than this
_LOCAL_GAIN_RANGE = (0.4, 2.5)


@dataclass(frozen=True)
class NoiseEstimate:
    """An estimate of a tomogram's noise, in normalised units."""

    power: Array
    """On the full FFT grid of GRID_SHAPE. Its mean is the noise variance."""
    method: str
    """A description of the estimator, for the log."""
    variance_fraction: float
    reliability_warning: str | None = None
    """The reason that the estimate is unreliable, if it is."""

    def measure_local_gain(self, patch: Array) -> float:
        """Return a (Z, Y, X) patch's noise amplitude relative to `power`, from its Laplacian, which noise dominates."""
        valid_mask = ndimage.minimum_filter(patch != 0, 3, mode="constant")  # excludes fill values and the faces
        expected = float(np.mean(self.power * _LAPLACIAN_GAIN**2))
        if not (valid_mask.any() and expected):
            return 1.0
        measured = np.square(ndimage.laplace(patch)[valid_mask]).mean()
        return float(np.clip(np.sqrt(measured / expected), *_LOCAL_GAIN_RANGE))


def compute_amplitude(power: Array) -> Array:
    """Return the float32 gain that gives white noise the spectrum `power`, on the real FFT grid."""
    return np.sqrt(power[..., : power.shape[-1] // 2 + 1], dtype=np.float32)


def resample_spectrum(spectrum: Array, frequencies: Sequence[Array]) -> Array:
    """Interpolate from GRID_SHAPE to the grid with these `frequencies` along each axis."""
    coordinates = GRID_LENGTH * np.array(np.meshgrid(*frequencies, indexing="ij"))
    return np.asarray(ndimage.map_coordinates(spectrum, coordinates, order=1, mode="grid-wrap"))


def smooth_spectrum(spectrum: Array) -> Array:
    return np.asarray(ndimage.uniform_filter(spectrum, 3, mode="wrap"))


def compute_cross_power(first: Array, second: Array) -> Array:
    """Return the mean cross-spectrum of two (N, Z, Y, X) stacks on GRID_SHAPE, from a window at each patch corner."""
    shape = tuple(min(GRID_LENGTH, length) for length in first.shape[1:])
    window = create_sine_window(shape)
    corners = list(itertools.product(*({0, length - size} for length, size in zip(first.shape[1:], shape))))

    def compute_fft(values: Array) -> Array:
        return np.asarray(fft.fftn((values - values.mean()) * window, GRID_SHAPE))

    total = np.zeros(GRID_SHAPE)
    for index, corner in itertools.product(range(len(first)), corners):
        region = (index, *(slice(start, start + size) for start, size in zip(corner, shape)))
        first_fft = compute_fft(first[region])
        second_fft = first_fft if second is first else compute_fft(second[region])
        total += (first_fft * second_fft.conj()).real
    return total / (len(first) * len(corners))


def _fit_separable_model(power: Array, tilt_axis: int) -> tuple[Array, float]:
    """Return A·B, and its RMS log ratio to `power` where the signal is weak."""
    other_axes = tuple(axis for axis in range(3) if axis != tilt_axis)
    weak_along = _FREQUENCIES[tilt_axis] > _SIGNAL_CUTOFF_ALONG
    weak_across = np.sqrt(sum(_FREQUENCIES[axis] ** 2 for axis in other_axes)) > SIGNAL_CUTOFF_ACROSS

    along_factor = (power * weak_across).sum(other_axes, keepdims=True) + 1e-12
    plane_mask = weak_along & (along_factor > _MIN_PLANE_POWER * along_factor.max())
    if not plane_mask.any():
        return power, np.inf
    excess = (power * ~weak_across).sum(other_axes, keepdims=True) / along_factor
    plane_mask &= excess <= _MAX_LOW_FREQUENCY_EXCESS * np.median(excess[plane_mask])
    across_factor = (power / along_factor * plane_mask).sum(tilt_axis, keepdims=True) / plane_mask.sum()
    model = along_factor * across_factor

    observed, fitted = (smooth_spectrum(each) + POWER_FLOOR * power.mean() for each in (power, model))
    weight = np.sqrt(observed) * (weak_along | weak_across)
    return model, float(np.sqrt((weight * np.log(observed / fitted) ** 2).sum() / weight.sum()))


def estimate_noise(patches: Array, denoise: Callable[[Array], Array], axes: Axes) -> NoiseEstimate:
    """`patches` is normalised, (N, Z, Y, X). `axes` gives the stored axis of each of its spatial axes."""
    total_power = compute_cross_power(patches, patches)
    fits = {"zyx"[stored]: _fit_separable_model(total_power, axis) for axis, stored in enumerate(axes)}
    tilt_axis = min(fits, key=lambda name: fits[name][1])
    (power, fit_error), method = fits[tilt_axis], f"separable about {tilt_axis}"
    if not fit_error < _MAX_FIT_ERROR:
        power, method = estimate_residual_power(patches, denoise(patches), total_power), "the bundled model's residual"
    fraction = float(power.mean() / total_power.mean())
    return NoiseEstimate(power.astype(np.float32), method, fraction, _get_reliability_warning(total_power, fraction))


def estimate_residual_power(noisy: Array, denoised: Array, total_power: Array) -> Array:
    """Return the noise spectrum, assuming that `denoised` is optimal. `total_power` is the spectrum of `noisy`."""
    residual = noisy - denoised
    max_power = np.minimum(total_power, _MAX_CROSS_POWER_RATIO * compute_cross_power(residual, residual))
    return compute_cross_power(noisy, residual).clip(0, max_power)


def _get_reliability_warning(total_power: Array, variance_fraction: float) -> str | None:
    if total_power[RADIAL_FREQUENCY > _NOISE_BAND_START].sum() < _MIN_NOISE_BAND_FRACTION * total_power.sum():
        return f"the volume is low-pass filtered below {_NOISE_BAND_START} cycles per voxel; use halves, or bin it"
    if variance_fraction < _MIN_VARIANCE_FRACTION:
        return f"noise is under {_MIN_VARIANCE_FRACTION:.0%} of the variance, so the volume may already be denoised"
    return None
