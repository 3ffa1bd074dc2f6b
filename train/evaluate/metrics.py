"""Correlation, PSNR and SSIM of volumes (JVS supplement S5)."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jvs.runtime.arrays import Array, Region, format_shape
from jvs.runtime.errors import JvsError
from jvs.train.evaluate.rescaling import rescale_to_truth, sum_over_blocks, sum_products

_MAX_PSNR = 200.0
"""In dB. Reported for zero error, because JSON cannot represent infinity."""
_SSIM_WINDOWS = (7, 5, 3)
"""Edge lengths in voxels. The first is scikit-image's default; the others are for thin volumes."""
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2  # for a data range of 1


def check_same_shape(first: Array, second: Array) -> None:
    if first.shape != second.shape:
        raise JvsError(f"the volumes differ in shape: {format_shape(first.shape)} and {format_shape(second.shape)}")


def standardise_volume(volume: Array) -> Array:
    """Return `volume` as float32 with mean 0 and standard deviation 1, or zeros if it is constant."""
    centred = volume - volume.dtype.type(volume.mean(dtype=np.float64))
    centred /= max(centred.max(), -centred.min()) or 1  # so that the squares neither overflow nor underflow
    centred /= math.sqrt(_compute_mean_product(centred, centred)) or 1
    standardised: Array = centred.astype(np.float32, copy=False)
    return standardised


def _compute_mean_product(first: Array, second: Array) -> float:
    return sum_products(first, second) / first.size


def compute_correlation(first: Array, second: Array) -> float:
    """Return the Pearson correlation over all voxels."""
    check_same_shape(first, second)
    return _compute_mean_product(standardise_volume(first), standardise_volume(second))


class TruthComparison:
    """A result and its truth, scaled so that the truth spans [0, 1]. `fit` applies a least-squares gain and offset."""

    def __init__(self, result: Array, truth: Array, fit: bool = True) -> None:
        check_same_shape(result, truth)
        self._result, self._truth = rescale_to_truth(result.squeeze(), truth.squeeze(), fit)
        self._shape = self._truth.volume.shape

    def compute_psnr(self) -> float:
        """Return the PSNR in dB, with the truth's range as the peak."""

        def sum_squared_error(region: Region) -> float:
            with np.errstate(over="ignore"):
                error = self._result.read_block(region) - self._truth.read_block(region)
                return sum_products(error, error)

        mean_square = sum_over_blocks(sum_squared_error, self._shape) / math.prod(self._shape)
        with np.errstate(divide="ignore"):
            return min(_MAX_PSNR, float(-10 * np.log10(mean_square)))

    def compute_ssim(self) -> float:
        """Return the SSIM as scikit-image defines it, with a 7³ window or the largest that fits."""
        window = next((size for size in _SSIM_WINDOWS if size <= min(self._shape)), None)
        if window is None:
            raise JvsError(f"SSIM needs at least 3 voxels along each axis, got {format_shape(self._shape)}")

        def sum_ssim(window_origins: Region) -> float:
            region = tuple(slice(span.start, span.stop + window - 1) for span in window_origins)
            ssim_map = _compute_ssim_map(self._result.read_block(region), self._truth.read_block(region), window)
            return float(ssim_map.sum(dtype=np.float64))

        window_counts = tuple(length - window + 1 for length in self._shape)
        return float(sum_over_blocks(sum_ssim, window_counts)) / math.prod(window_counts)


def compute_psnr(result: Array, truth: Array, fit: bool = True) -> float:
    return TruthComparison(result, truth, fit).compute_psnr()


def compute_ssim(result: Array, truth: Array, fit: bool = True) -> float:
    return TruthComparison(result, truth, fit).compute_ssim()


def _compute_ssim_map(first: Array, second: Array, window: int) -> Array:
    """Return the SSIM of every window that lies entirely inside the blocks."""
    voxel_count = window**first.ndim
    bessel_factor = voxel_count / (voxel_count - 1)
    first_mean, second_mean = _compute_window_means(first, window), _compute_window_means(second, window)
    product, squares = first_mean * second_mean, first_mean**2 + second_mean**2
    covariance = bessel_factor * (_compute_window_means(first * second, window) - product)
    variances = bessel_factor * (_compute_window_means(first**2 + second**2, window) - squares)
    luminance = (2 * product + _SSIM_C1) / (squares + _SSIM_C1)
    ssim_map: Array = luminance * (2 * covariance + _SSIM_C2) / (variances + _SSIM_C2)
    return ssim_map


def _compute_window_means(values: Array, window: int) -> Array:
    """Sum along the flattened block, which is twice as fast, then discard windows that wrap around an edge."""
    values = np.ascontiguousarray(values)
    sums = values.ravel()
    for axis in range(values.ndim):
        stride = math.prod(values.shape[axis + 1 :])
        length = len(sums) - (window - 1) * stride
        first, second, *rest = (sums[start : start + length] for start in range(0, window * stride, stride))
        sums = first + second
        for shifted in rest:
            sums += shifted
    valid_sums = as_strided(sums, [size - window + 1 for size in values.shape], values.strides)
    means: Array = valid_sums / window**values.ndim
    return means
