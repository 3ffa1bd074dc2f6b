"""Rescales a result and its truth block by block, so that computing metrics copies neither volume."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape
from jvs.runtime.errors import JvsError
from jvs.runtime.settings import resolve_thread_count
from jvs.runtime.volumes.chunking import split_regions

_BLOCK_SHAPE = (16, 16, 512)
"""Small enough to fit in one core's cache."""
_MMAP_THRESHOLD_BYTES = 2**24
"""Freeing an array of this size raises glibc's dynamic mmap threshold, which halves the time of a loop over blocks."""


@dataclass(frozen=True)
class RescaledVolume:
    """Lazily evaluates (volume - origin) / scale * gain + offset."""

    volume: Array
    origin: float
    scale: float
    gain: float = 1.0
    offset: float = 0.0

    def read_block(self, region: Region) -> Array:
        """Return the rescaled `region` as a new float32 array."""
        values = self.volume[region] - self.origin
        values /= self.scale
        if (self.gain, self.offset) != (1, 0):
            values *= self.gain
            values += self.offset
        return values.astype(np.float32, copy=False)


def rescale_to_truth(result: Array, truth: Array, fit: bool) -> tuple[RescaledVolume, RescaledVolume]:
    """Scale both so that `truth` spans [0, 1]. With `fit`, apply the least-squares gain and offset to `result`."""
    low, high = float(truth.min()), float(truth.max())
    if low == high:
        raise JvsError(f"the truth is constant ({low:g}), so PSNR and SSIM are undefined")
    scaled_truth = RescaledVolume(truth, low, high - low)
    if not fit:
        return replace(scaled_truth, volume=result), scaled_truth

    span = float(result.max()) - float(result.min())  # dividing by it keeps the squares within range
    centred = RescaledVolume(result, float(result.mean(dtype=np.float64)), span or 1)
    centred_truth = replace(scaled_truth, origin=float(truth.mean(dtype=np.float64)))

    def sum_power_and_cross(region: Region) -> Array:
        block = centred.read_block(region)
        return np.array([sum_products(block, block), sum_products(block, centred_truth.read_block(region))])

    power, cross = sum_over_blocks(sum_power_and_cross, truth.shape)
    gain = float(cross / power) if cross > 0 else 0.0  # inverted contrast must count as an error
    return replace(centred, gain=gain, offset=(centred_truth.origin - low) / (high - low)), scaled_truth


def sum_over_blocks(function: Callable[[Region], Array | float], shape: Shape) -> Array:
    """Apply `function` to each block of `shape` in a thread pool, and sum the results in a deterministic order."""
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
    with ThreadPoolExecutor(resolve_thread_count()) as pool:
        block_sums = list(pool.map(function, split_regions(shape, _BLOCK_SHAPE[-len(shape) :])))
    return np.asarray(np.array(block_sums).sum(axis=0))


def sum_products(first: Array, second: Array) -> float:
    """Return the dot product. Each row is summed in the arrays' dtype, and the row sums in float64."""
    return float(np.vecdot(first, second).sum(dtype=np.float64))
