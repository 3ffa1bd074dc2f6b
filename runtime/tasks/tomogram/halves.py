"""Validates that an even and an odd half are independent recordings of the same tomogram."""

import math

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.base import MeanVolume, Volume
from jvs.runtime.volumes.sampling import bin_and_centre_blocks, find_content_region, read_blocks, select_sample_regions

_VOXEL_SIZE_RTOL = 0.01  # programs round voxel sizes differently, but a different binning changes them far more
_BLOCK_COUNT = 24  # per half: enough to include the specimen, and read in a few milliseconds
_CLIP_QUANTILES = (0.001, 0.999)  # clipping prevents hot voxels from being detected as structure
_QUANTILE_STRIDE = 7  # subsampling for speed; it is coprime with the block's edge length
_MIN_SAMPLE_SIZE = 1000  # with fewer values, the standard error of a correlation exceeds 0.03
_MIN_STRUCTURE_SKEWNESS = 0.3
"""Noise has skewness 0. Particles and membranes, which are sparse and denser than ice, give at least this value."""
_SKEWNESS_MARGIN = 12.0
"""Divided by √count, it is about five standard errors, √(6 / count), of the skewness of Gaussian noise."""
_MIN_STRUCTURE_CORRELATION = 0.12
"""Four standard errors at `_MIN_SAMPLE_SIZE`. Valid halves with detectable structure are well above it."""
_MAX_NOISE_RATIO = 3.0  # of the halves' noise amplitudes; a ratio of 3 implies a dose split of 9 to 1
_SHARED_NOISE_CORRELATION, _SHARED_NOISE_RATIO = 0.6, 1.25
"""The noise of a half and of the full tomogram have a correlation of 0.71 and an amplitude ratio of 1.41.
Valid low-noise halves can be as correlated, but have equal amplitudes."""


class _Pair(MeanVolume):
    def check_content(self) -> None:
        """Reject a constant half, unequal scales, a half paired with the full tomogram, and different structures."""
        even, odd = _read_samples(self)
        _check_noise(even, odd)
        _check_structure(even, odd)


def check_halves_for_evaluation(pair: MeanVolume) -> None:
    """Reject a constant half and different structures. Evaluation compares and reports the noise itself."""
    _check_structure(*_read_samples(pair))


def pair_halves(even: Volume, odd: Volume) -> MeanVolume:
    """Return the lazy mean of two halves, or raise if they differ in shape or voxel size. It reads no voxels."""
    pair = _Pair(even, odd)
    even_size, odd_size = even.geometry.voxel_size, odd.geometry.voxel_size
    if even_size and odd_size and not np.allclose(even_size, odd_size, rtol=_VOXEL_SIZE_RTOL):
        raise JvsError(f"the halves differ in voxel size: {even_size[2]:.4g} and {odd_size[2]:.4g} Å")
    return pair


def _read_samples(pair: MeanVolume) -> list[Array]:
    """Return the same blocks of each half, as float64 with outliers clipped. Raise if a half is constant."""
    samples = []
    for name, half in zip(("even", "odd"), pair.parts):
        blocks = read_blocks(half, select_sample_regions(half.shape, _BLOCK_COUNT)).astype(np.float64)
        value = float(blocks.flat[0])
        if not np.ptp(blocks) and find_content_region(half, value) is None:
            raise JvsError(f"the {name} half is constant: every voxel is {value:g}; denoise the whole tomogram instead")
        samples.append(blocks.clip(*np.quantile(blocks.ravel()[::_QUANTILE_STRIDE], _CLIP_QUANTILES)))
    return samples


def _check_noise(even_blocks: Array, odd_blocks: Array) -> None:
    """Compare the halves' differences between adjacent voxels, which are mostly noise."""
    even, odd = (np.diff(blocks).ravel() for blocks in (even_blocks, odd_blocks))
    if even.size < _MIN_SAMPLE_SIZE or not (even.any() or odd.any()):
        return
    even_rms, odd_rms = (math.sqrt(np.square(values).mean()) for values in (even, odd))
    amplitudes = f"{even_rms:.3g} in the even half and {odd_rms:.3g} in the odd half"
    min_rms, max_rms = sorted((even_rms, odd_rms))
    if max_rms > _MAX_NOISE_RATIO * min_rms:
        raise JvsError(f"the halves differ in scale: the RMS difference of adjacent voxels is {amplitudes}")
    correlation = float((even * odd).mean()) / (even_rms * odd_rms)
    if correlation > _SHARED_NOISE_CORRELATION and max_rms > _SHARED_NOISE_RATIO * min_rms:
        raise JvsError(
            f"the halves share their noise (correlation {correlation:.2f}, amplitude {amplitudes}); "
            "check that neither is the whole tomogram"
        )


def _check_structure(even_blocks: Array, odd_blocks: Array) -> None:
    """Require correlated structure, unless either half is too noisy to show any."""
    if (even := _extract_structure(even_blocks)) is None or (odd := _extract_structure(odd_blocks)) is None:
        return
    if (correlation := np.mean(even * odd)) < _MIN_STRUCTURE_CORRELATION:
        raise JvsError(
            f"the halves show different structures (correlation {correlation:.2f}, minimum "
            f"{_MIN_STRUCTURE_CORRELATION}); check that they are from the same tomogram"
        )


def _extract_structure(blocks: Array) -> Array | None:
    """Return the binned voxels as a flat, z-scored array, or None if their skewness is consistent with noise."""
    binned = bin_and_centre_blocks(blocks).ravel()
    if binned.size < _MIN_SAMPLE_SIZE or not binned.std():
        return None
    values: Array = binned / binned.std()
    threshold = _MIN_STRUCTURE_SKEWNESS + _SKEWNESS_MARGIN / math.sqrt(values.size)
    return None if abs(np.mean(values**3)) <= threshold else values
