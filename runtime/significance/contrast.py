"""Band-pass contrast at the scale of a ribosome. It is sampled on a binned grid, to save time and memory."""

import math

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.blur import blur_array
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.resampling import DownsampledVolume, compute_nearest_indices

BIN_SIZE = 2
"""In voxels of the grid on which the network runs."""
_FEATURE_SIGMA, _BACKGROUND_SIGMA = 1.5, 6.0  # in bins


def compute_contrast(volume: Volume, downsampling: float = 1.0) -> Array:
    """Return a difference of Gaussians of `volume`, in bins of `BIN_SIZE * downsampling` voxels."""
    shape = tuple(math.ceil(length / (BIN_SIZE * downsampling)) for length in volume.shape)
    binned = DownsampledVolume(volume, shape).read()
    binned -= binned.mean()
    contrast = blur_array(binned, _FEATURE_SIGMA)
    contrast -= blur_array(binned, _BACKGROUND_SIGMA)
    return contrast


def resize_nearest(values: Array, shape: Shape) -> Array:
    """Resample a (Z, Y, X) array to `shape` by nearest-neighbour interpolation."""
    for axis in (2, 1, 0):
        values = values.take(compute_nearest_indices(values.shape[axis], shape[axis], slice(0, shape[axis])), axis)
    return values
