"""The relative residual (reported as `misfit`): the fraction of the views' contrast that no volume explains.

It detects permuted or misregistered views, which still reconstruct to a plausible volume.
"""

from functools import cached_property

import numpy as np

from jvs.runtime.arrays import Array, Region
from jvs.runtime.volumes.base import Volume

MAX_RELATIVE_RESIDUAL = 0.1
"""Views that match the PSF give up to half of this. A registration error of two pixels exceeds it."""
_MIN_BIN_COUNT, _MAX_BIN_COUNT = 8, 32
"""Along each edge of the fitted crop."""
_ITERATION_COUNT = 16
_PEDESTAL = 0.3
"""Relative to the mean signal. Added to both terms of the Richardson-Lucy ratio, so that noise needs no clipping."""
_MIN_UPDATE_FACTOR, _MIN_SENSITIVITY = 0.1, 0.01
_MIN_VARIANCE_RATIO = 2.0
"""The residual is undefined unless the views' variance exceeds this multiple of the noise variance."""
_SECOND_DIFFERENCE_GAIN = 36
"""Second differences along both axes multiply the variance of white noise by (1 + 4 + 1)²."""


def estimate_noise_power(views: Array) -> Array:
    """Return (views, Y - 2, X - 2), whose mean is the noise variance. Pixel-scale detail biases it upwards."""
    power: Array = np.diff(np.diff(views, 2, axis=1), 2, axis=2) ** 2 / _SECOND_DIFFERENCE_GAIN
    return power


def get_central_region(frame: Volume, max_edge_length: int, step: int = 1) -> Region:
    """Return the region of all views that is centred in Y and X, and starts at multiples of `step`."""
    view_count, *lengths = frame.shape
    starts = [max(0, length - max_edge_length) // (2 * step) * step for length in lengths]
    crop = (slice(start, min(start + max_edge_length, length)) for start, length in zip(starts, lengths))
    return (slice(0, view_count), *crop)


def bin_views(views: Array, bin_size: int) -> Array:
    """Average (views, Y, X) over squares of `bin_size` pixels. Incomplete bins are dropped."""
    rows, columns = views.shape[1] // bin_size, views.shape[2] // bin_size
    bins = views[:, : rows * bin_size, : columns * bin_size].reshape(len(views), rows, bin_size, columns, bin_size)
    return np.asarray(bins.mean((2, 4)))


def compute_relative_residual(measured: Array, projected: Array, noise_variance: float) -> float | None:
    """Return std(residual) / std(`measured`), with `noise_variance` removed from both. None if noise dominates."""
    variance = float(measured.var())
    if variance <= _MIN_VARIANCE_RATIO * noise_variance:
        return None
    residual_variance = float((measured - projected).var()) - noise_variance
    return float(np.sqrt(max(residual_variance, 0) / (variance - noise_variance)))


def list_residual_warnings(relative_residual: float | None) -> tuple[str, ...]:
    if relative_residual is None or relative_residual <= MAX_RELATIVE_RESIDUAL:
        return ()
    return (
        f"the views do not fit the PSF (misfit {relative_residual:.2f} exceeds {MAX_RELATIVE_RESIDUAL}), so the volume "
        "is unreliable; check that they are in the PSF's order, registered, and from the same microscope",
    )


class CoarsePsf:
    """`kernels` (views, depths, size, size) project a volume to views, both binned by `bin_size` in Y and X."""

    def __init__(self, kernels: Array, bin_size: int) -> None:
        self.kernels, self.bin_size = kernels, bin_size
        self._radius = kernels.shape[-1] // 2
        self._fft_shape = (_MAX_BIN_COUNT + 2 * self._radius,) * 2  # includes every voxel that contributes to the crop

    def measure_residual(self, frame: Volume, offset: float) -> float | None:
        """Return the relative residual of the best fit to the centre of `frame`. None if `frame` is too small."""
        if min(frame.shape[1:]) < _MIN_BIN_COUNT * self.bin_size:
            return None
        views = frame.read(get_central_region(frame, _MAX_BIN_COUNT * self.bin_size)) - offset
        views /= np.abs(views).mean() or 1
        measured = bin_views(views, self.bin_size).astype(np.float32)
        noise_variance = float(estimate_noise_power(views).mean()) / self.bin_size**2
        return compute_relative_residual(measured, self._fit_views(measured), noise_variance)

    def _fit_views(self, measured: Array) -> Array:
        """Return the projection of the Richardson-Lucy solution, which is accelerated by Nesterov momentum."""
        crop = (slice(None), slice(measured.shape[1]), slice(measured.shape[2]))
        forward, adjoint = self._transfer_functions
        sensitivity = self._convolve_images(adjoint, np.ones_like(measured)) + _MIN_SENSITIVITY
        volume, velocity = np.ones_like(sensitivity), np.zeros_like(sensitivity)
        for iteration in range(_ITERATION_COUNT):
            projected = self._convolve_images(forward, volume)[crop]
            update = self._convolve_images(adjoint, (measured - projected) / (projected + _PEDESTAL)) / sensitivity
            step = np.log((1 + update).clip(_MIN_UPDATE_FACTOR, 1 / _MIN_UPDATE_FACTOR))
            momentum = iteration / (iteration + 3)
            velocity = momentum * velocity + step
            volume *= np.exp(step + momentum * velocity)
        return self._convolve_images(forward, volume)[crop]

    @cached_property
    def _transfer_functions(self) -> tuple[Array, Array]:
        """The projection's and its adjoint's, each (outputs, inputs, ky, kx)."""
        padding = (0, self._fft_shape[0] - self.kernels.shape[-1])
        padded = np.pad(self.kernels.astype(np.float32), [(0, 0), (0, 0), padding, padding])
        forward = np.fft.rfft2(np.roll(padded, (-self._radius, -self._radius), (2, 3)))
        return forward, np.ascontiguousarray(forward.conj().swapaxes(0, 1))

    def _convolve_images(self, transfer_function: Array, images: Array) -> Array:
        spectra = np.fft.rfft2(images, self._fft_shape)
        return np.fft.irfft2(np.stack([(row * spectra).sum(axis=0) for row in transfer_function]), self._fft_shape)
