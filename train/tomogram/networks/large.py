"""The bundled models' filters around a backbone with about nine times their FLOPs, for a GPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.train.core.shuffle import depth_to_space
from jvs.train.tomogram.networks.backbone import BLOCK_VOXELS, BOTH_OUTPUTS, Backbone, select_output_weights
from jvs.train.tomogram.networks.whitened import WhitenedNet

_BRANCH_GAIN, _OUTPUT_GAIN = 0.3, 0.1
"""Initial scale of the layers that add to a skip connection, and of the output layer."""


def _create_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, gain: float = 1.0
) -> nn.Conv3d:
    """Return a Kaiming-initialised layer. An odd kernel is padded to keep the size."""
    layer = nn.Conv3d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2)
    nn.init.kaiming_normal_(layer.weight).data *= gain
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, hidden_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv1 = _create_conv(channels, hidden_channels, kernel_size)
        self.conv2 = _create_conv(hidden_channels, channels, kernel_size, gain=_BRANCH_GAIN)

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu_(self.conv2(torch.relu_(self.conv1(features))) + features)


class LargeBackbone(nn.Module):
    """A U-Net at 1/2, 1/4 and 1/8 resolution with 7 million weights, and the inputs and outputs of `Backbone`."""

    halo = 44

    def __init__(self) -> None:
        super().__init__()
        self.stem = _create_conv(BLOCK_VOXELS, 32, 2)
        self.encoder2 = _create_conv(32, 64, 3)
        self.down4 = _create_conv(64, 128, 2, stride=2)
        self.encoder4 = _ResidualBlock(128, 128, 3)
        self.down8 = _create_conv(128, 256, 2, stride=2)
        self.bottleneck = nn.Sequential(
            _ResidualBlock(256, 1024, 1), _ResidualBlock(256, 256, 3), _ResidualBlock(256, 1024, 1)
        )
        self.up4 = _create_conv(256, BLOCK_VOXELS * 128, 1, gain=_BRANCH_GAIN)
        self.decoder4 = _ResidualBlock(128, 128, 3)
        self.up2 = _create_conv(128, BLOCK_VOXELS * 64, 1, gain=_BRANCH_GAIN)
        self.decoder2 = _create_conv(64, 32, 3)
        self.out = _create_conv(32, len(BOTH_OUTPUTS) * BLOCK_VOXELS, 3, gain=_OUTPUT_GAIN)

    def forward(self, blocks: Tensor, output_range: range = BOTH_OUTPUTS) -> Tensor:
        half = torch.relu_(self.encoder2(torch.relu_(self.stem(blocks))))
        quarter = self.encoder4(torch.relu_(self.down4(half)))
        eighth = self.bottleneck(torch.relu_(self.down8(quarter)))
        quarter = self.decoder4(torch.relu_(depth_to_space(self.up4(eighth), 2) + quarter))
        half = torch.relu_(self.decoder2(torch.relu_(depth_to_space(self.up2(quarter), 2) + half)))
        return functional.conv3d(half, *select_output_weights(self.out, output_range), padding=1)


class LargeNet(WhitenedNet):
    """The bundled `WhitenedNet` with a `LargeBackbone`."""

    def __init__(self, restores: bool = False) -> None:
        super().__init__(restores, factored=True, local_gain=True)
        self.architecture = {"name": "large", "restores": restores}
        self.trunk = LargeBackbone()
        self.halo += LargeBackbone.halo - Backbone.halo
