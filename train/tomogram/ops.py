"""Tensor operations on (..., Z, Y, X) volumes, shared by the networks and the objectives."""

import torch
from torch import Tensor

from jvs.runtime.arrays import Array


def crop_border[T: (Tensor, Array)](volumes: T, width: int) -> T:
    """Remove `width` voxels from both ends of each spatial axis."""
    inner = slice(width, -width or None)
    return volumes[..., inner, inner, inner]


def apply_filter(volumes: Tensor, gain: Tensor) -> Tensor:
    """Convolve circularly. `gain` is the frequency response on the volumes' real FFT grid."""
    shape = volumes.shape[-3:]
    result: Tensor = torch.fft.irfftn(torch.fft.rfftn(volumes, shape) * gain, shape)
    return result
