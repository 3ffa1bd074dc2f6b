"""The smooth background that the bundled models subtract from their input and add to their output.

It is held at 1/4 resolution. The finer steps are convolutions, since a CPU pools one channel several times slower.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.train.core.shuffle import depth_to_space
from jvs.train.tomogram.ops import crop_border

# 1D filter taps, with one row for each of a block's two positions.
_PAIR_MEAN_TAPS = [[1, 1, 0, 0], [0, 0, 1, 1]]
_ANTIALIAS_TAPS = [[1, 4, 3], [3, 4, 1]]  # over three blocks of pair means; noise is strongest at high frequencies
_UPSAMPLING_TAPS = [[1, 3, 0], [0, 3, 1]]  # linear interpolation at ±1/4 sample
_MIDPOINT_TAPS = [[1, 6, 1], [0, 4, 4]]  # the means of adjacent upsampled values
_POOLING_WINDOWS, _POOLING_RADIUS = [(5, 1, 1), (1, 5, 1), (1, 1, 5), (3, 3, 3)], 3
"""The radius is their total. As convolution weights, 1/5 and 1/3 would round in bfloat16 and change the mean."""


class Background(nn.Module):
    """For a tile with 24 voxels of input context. Its samples cover the tile, plus two on each side."""

    pair_mean_kernel: Tensor
    antialias_kernel: Tensor
    upsampling_kernel: Tensor
    midpoint_kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        kernels = {
            "pair_mean_kernel": _make_separable_kernels(_PAIR_MEAN_TAPS),
            "antialias_kernel": _make_separable_kernels(_ANTIALIAS_TAPS).transpose(0, 1),
            "upsampling_kernel": _make_separable_kernels(_UPSAMPLING_TAPS),
            "midpoint_kernel": _make_separable_kernels(_MIDPOINT_TAPS),
        }
        for name, kernel in kernels.items():
            self.register_buffer(name, (kernel / kernel[0].sum()).contiguous(), persistent=False)

    def forward(self, volume: Tensor) -> tuple[Tensor, Tensor]:
        """Return samples of two blurs, with σ of about 3 and 7 voxels once upsampled. The second is the background."""
        blur = functional.conv3d(functional.conv3d(volume, self.pair_mean_kernel, stride=4), self.antialias_kernel)
        return crop_border(blur, _POOLING_RADIUS), smooth_samples(blur)

    def upsample_to_blocks(self, samples: Tensor) -> Tensor:
        """Return the tile in block layout. OpenVINO's Resize would allocate 70 bytes of tables per voxel."""
        half_resolution = depth_to_space(functional.conv3d(samples, self.upsampling_kernel, padding=1), 2)
        return functional.conv3d(crop_border(half_resolution, 3), self.upsampling_kernel)

    def upsample_to_offset_grid(self, samples: Tensor) -> Tensor:
        """Return one value per block of a grid that extends five voxels beyond the tile on each side."""
        return depth_to_space(functional.conv3d(samples, self.midpoint_kernel, padding=1), 2)[:, :, 1:-2, 1:-2, 1:-2]


def smooth_samples(samples: Tensor) -> Tensor:
    """Return the moving average of (N, C, Z, Y, X) samples, which is `_POOLING_RADIUS` shorter at each end."""
    for window in _POOLING_WINDOWS:
        samples = functional.avg_pool3d(samples, window, 1)
    return samples


def _make_separable_kernels(rows: list[list[int]]) -> Tensor:
    """Return (8, 1, taps, taps, taps): for each voxel of a block, the outer product of one row per axis."""
    taps = torch.tensor(rows)
    return torch.einsum("ai,bj,ck->abcijk", taps, taps, taps).flatten(0, 2)[:, None]


def compute_background_response(frequency: Array) -> Array:
    """Return the 1D gain of the background's pooling and interpolation, at `frequency` in cycles per voxel."""

    def compute_gain(count: int, spacing: int) -> Array:  # of the mean of `count` samples, `spacing` voxels apart
        return np.asarray(np.sinc(count * spacing * frequency) / np.sinc(spacing * frequency))

    downsampling = compute_gain(2, 1) * compute_gain(2, 2) ** 2 * compute_gain(4, 2)
    pooling = downsampling * compute_gain(5, 4) * compute_gain(3, 4)
    interpolation = compute_gain(2, 2) ** 3 * compute_gain(2, 1) ** 3
    return np.asarray(pooling * interpolation, np.float32)
