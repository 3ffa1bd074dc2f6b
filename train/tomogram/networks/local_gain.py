"""The local noise amplitude. The backbone's input is divided by it, and its output is multiplied by it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.tasks.tomogram.noise_level import FILTER_LENGTH, NOISE_FILTERS
from jvs.train.tomogram.networks.background import smooth_samples

_MIN_GAIN, _MAX_GAIN = 0.1, 4.0
"""Relative to the volume's noise level. The upper bound limits the influence of gold."""
_FULL_WEIGHT_LEVEL = 0.5
"""Lower levels get proportionally less weight, so that padding does not lower the gain of the data beside it."""
_EPSILON = 1e-3


class LocalGain(nn.Module):
    """Maps a tile with 24 voxels of input context to samples on `Background`'s grid, with the same σ of 7 voxels."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", torch.from_numpy(NOISE_FILTERS)[:, None], persistent=False)

    def forward(self, volume: Tensor, noise_level: Tensor) -> Tensor:
        """`noise_level` is (N, 1), from `measure_noise_level`."""
        amplitude = functional.conv3d(volume, self.filters, stride=FILTER_LENGTH).abs().mean(1, keepdim=True)
        level = (amplitude / noise_level[:, :, None, None, None]).clamp(max=_MAX_GAIN)
        weight = level.clamp(max=_FULL_WEIGHT_LEVEL)
        moments = functional.avg_pool3d(torch.cat([weight * level, weight], dim=1), 3, 1)
        weighted_level, total_weight = smooth_samples(moments).split(1, dim=1)
        return torch.clamp(weighted_level / (total_weight + _EPSILON), min=_MIN_GAIN)
