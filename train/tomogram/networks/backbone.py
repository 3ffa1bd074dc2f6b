"""The learned part of the bundled models: a U-Net at 1/2, 1/4 and 1/8 resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.train.core.shuffle import depth_to_space

BLOCK_VOXELS = 8
"""A block is 2×2×2 voxels. Block layout holds them as channels at half resolution."""
DENOISED_OUTPUT, RESTORED_OUTPUT, BOTH_OUTPUTS = range(1), range(1, 2), range(2)
_CHANNELS_2, _CHANNELS_4, _CHANNELS_8, _HEAD_CHANNELS = 32, 64, 96, 16
"""At 1/2, 1/4 and 1/8 resolution, and in each output's head."""
_BODY_DEPTH = 3


class Backbone(nn.Module):
    """Maps a whitened volume to the denoised and the restored volume, all in block layout.

    The input (N, 8, Z/2 + 1, Y/2 + 1, X/2 + 1) starts one voxel before the outputs (N, 16, Z/2, Y/2, X/2), so
    that the stem covers one voxel on each side of a block. Z, Y and X are multiples of `step`.

    The expensive layers convolve along the tilt axis y and then across it, for under half the FLOPs of a 3³ kernel.
    """

    step = 8
    halo = 16
    """Smaller than the receptive field's radius, because tile origins are multiples of `step`."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv3d(BLOCK_VOXELS, _CHANNELS_2, 2)
        self.down = nn.Conv3d(_CHANNELS_2, _CHANNELS_4, 2, 2)
        self.body = nn.ModuleList(
            nn.Sequential(_create_y_conv(_CHANNELS_4), _create_zx_conv(_CHANNELS_4, _CHANNELS_4))
            for _ in range(_BODY_DEPTH)
        )
        # This cheap branch covers a whole ribosome. It runs in parallel with two body layers, to keep the halo small.
        self.wide_down = nn.Conv3d(_CHANNELS_4, _CHANNELS_8, 2, 2)
        self.wide = nn.Conv3d(_CHANNELS_8, _CHANNELS_8, 3, padding=1)
        self.wide_up = nn.Conv3d(_CHANNELS_8, BLOCK_VOXELS * _CHANNELS_4, 1)
        self.up = nn.Conv3d(_CHANNELS_4, BLOCK_VOXELS * _CHANNELS_2, 1)
        self.gather = _create_y_conv(_CHANNELS_2)  # with `mix`, one factored convolution
        head_count = len(BOTH_OUTPUTS)
        self.mix = _create_zx_conv(_CHANNELS_2, head_count * _HEAD_CHANNELS)
        self.out = nn.Conv3d(head_count * _HEAD_CHANNELS, head_count * BLOCK_VOXELS, 3, padding=1, groups=head_count)

    def forward(self, blocks: Tensor, output_range: range = BOTH_OUTPUTS) -> Tensor:
        half = torch.relu_(self.stem(blocks))
        half = torch.relu_(depth_to_space(self._run_coarse_levels(half), 2).add_(half))
        return self.run_heads(half, output_range)

    def _run_coarse_levels(self, half: Tensor) -> Tensor:
        """Return the residual that the 1/4 and 1/8 levels add to `half`, before its shuffle."""
        quarter = torch.relu_(self.down(half))
        eighth = torch.relu_(self.wide_down(quarter))
        eighth = torch.relu_(self.wide(eighth) + eighth)
        first, second, third = self.body
        quarter = torch.relu_(first(quarter) + quarter)
        quarter = torch.relu_(second(quarter) + quarter + depth_to_space(self.wide_up(eighth), 2))
        residual: Tensor = self.up(torch.relu_(third(quarter) + quarter))
        return residual

    def run_heads(self, half: Tensor, output_range: range) -> Tensor:
        """Return the outputs in `output_range` in block layout, from the features at half resolution."""
        weight, bias = select_output_weights(self.mix, output_range)
        mixed = functional.conv3d(self.gather(half), weight, bias, padding=self.mix.padding)
        (weight, bias), group_count = select_output_weights(self.out, output_range), len(output_range)
        if half.is_cuda and output_range == BOTH_OUTPUTS:  # cuDNN runs a block-diagonal layer faster than a grouped one
            first, second = weight.chunk(2)
            zeros = torch.zeros_like(first)
            weight, group_count = torch.cat([torch.cat([first, zeros], 1), torch.cat([zeros, second], 1)]), 1
        return functional.conv3d(torch.relu_(mixed), weight, bias, padding=1, groups=group_count)


class CubicBackbone(Backbone):
    """For loading stored runs and models whose architecture is not `factored`: 3³ kernels, and one shared head."""

    def __init__(self) -> None:
        super().__init__()
        del self.gather
        self.body = nn.ModuleList(nn.Conv3d(_CHANNELS_4, _CHANNELS_4, 3, padding=1) for _ in range(_BODY_DEPTH))
        self.mix = nn.Conv3d(_CHANNELS_2, _HEAD_CHANNELS, 3, padding=1)
        self.out = nn.Conv3d(_HEAD_CHANNELS, len(BOTH_OUTPUTS) * BLOCK_VOXELS, 3, padding=1)

    def run_heads(self, half: Tensor, output_range: range) -> Tensor:
        return functional.conv3d(torch.relu_(self.mix(half)), *select_output_weights(self.out, output_range), padding=1)


def _create_y_conv(channels: int) -> nn.Conv3d:
    return nn.Conv3d(channels, channels, (1, 3, 1), padding=(0, 1, 0), bias=False)


def _create_zx_conv(in_channels: int, out_channels: int) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, (3, 1, 3), padding=(1, 0, 1))


def select_output_weights(layer: nn.Conv3d, output_range: range) -> tuple[Tensor, Tensor]:
    """Return the weight and bias rows for `output_range`. A model file keeps all rows, so that training can resume."""
    channel_count = layer.out_channels // len(BOTH_OUTPUTS)
    rows = slice(channel_count * output_range.start, channel_count * output_range.stop)
    return layer.weight[rows], layer.get_parameter("bias")[rows]
