"""The V2V3D network (Zhao et al., arXiv 2504.07853): a shared encoder, alignment, and two U-Net decoders."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.runtime.errors import UsageError
from jvs.runtime.tasks.normalisation import VIEWS
from jvs.train.core.network import Network
from jvs.train.lightfield.choices import Alignment, Fusion
from jvs.train.lightfield.networks.shift import ChannelShift
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import compute_centroids

# All layer sizes are the published ones.
_FEATURES_PER_VIEW = 4
_NEGATIVE_SLOPE = 0.1
_BACKBONE_WIDTHS = (4, 4, 4, 8, 8, 16, 16)
_PYRAMID_SCALES, _PYRAMID_WIDTH = (2, 4, 8), 4
_RECEPTIVE_RADIUS = 152
"""In pixels, for the encoder and one decoder, excluding the alignment shifts."""


def _make_layer(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
    nn.init.kaiming_normal_(conv.weight, _NEGATIVE_SLOPE)
    nn.init.zeros_(conv.get_parameter("bias"))
    return nn.Sequential(conv, nn.LeakyReLU(_NEGATIVE_SLOPE))


class _EncoderBlock(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_make_layer(in_channels, width), nn.Conv2d(width, width, 3, padding=1))
        self.skip = nn.Identity() if in_channels == width else nn.Conv2d(in_channels, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.body(x) + self.skip(x), _NEGATIVE_SLOPE)


class _ViewEncoder(nn.Module):
    """Maps one view (N, 1, Y, X) to (N, `_FEATURES_PER_VIEW`, Y, X), with pyramid pooling."""

    def __init__(self) -> None:
        super().__init__()
        widths = _BACKBONE_WIDTHS
        self.trunk = nn.Sequential(_make_layer(1, widths[0]), *map(_EncoderBlock, widths[:-1], widths[1:]))
        self.pyramid = nn.ModuleList(
            nn.Sequential(nn.AvgPool2d(scale), _make_layer(widths[-1], _PYRAMID_WIDTH, 1)) for scale in _PYRAMID_SCALES
        )
        total_width = widths[-1] + _PYRAMID_WIDTH * len(_PYRAMID_SCALES)
        self.fuse = nn.Sequential(_make_layer(total_width, widths[-1]), nn.Conv2d(widths[-1], _FEATURES_PER_VIEW, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.trunk(x)
        levels = [
            functional.interpolate(branch(x), scale_factor=scale, mode="bilinear")
            for branch, scale in zip(self.pyramid, _PYRAMID_SCALES)
        ]
        features: Tensor = self.fuse(torch.cat([x, *levels], 1))
        return features


class _VolumeDecoder(nn.Module):
    """A 2D U-Net from aligned features to (N, `depth_count`, Y, X). Its channel counts are multiples of `width`."""

    def __init__(self, in_channels: int, depth_count: int, width: int) -> None:
        super().__init__()

        def make_layers(*multiples: tuple[int, int]) -> list[nn.Module]:
            return [_make_layer(in_multiple * width, out_multiple * width) for in_multiple, out_multiple in multiples]

        self.stem = nn.Sequential(
            _make_layer(in_channels, 8 * width), *make_layers((8, 4), (4, 2)), _make_layer(2 * width, width, stride=2)
        )
        self.downs = nn.ModuleList(make_layers((1, 1), (1, 2), (2, 3), (3, 4)))
        self.ups = nn.ModuleList(make_layers((4, 4), (7, 3), (5, 2), (3, 1), (2, 1)))
        self.head = nn.Sequential(*make_layers((1, 2), (2, 1)), nn.Conv2d(width, depth_count, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for down in self.downs:
            skips.append(down(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up in self.ups:
            x = up(functional.interpolate(x, scale_factor=2))
            if skips:
                x = torch.cat([x, skips.pop()], 1)
        volume: Tensor = self.head(x)
        return volume


class V2v3dNet(Network):
    """`split` lists the first branch's views, and the second gets the rest. Without `view_to_view`, both get all."""

    normalisation = VIEWS
    step = 32

    def __init__(
        self,
        kernels: Array,
        width: int = 128,
        split: Sequence[int] | None = None,
        fusion: Fusion = "average",
        alignment: Alignment = "centroid",
        view_to_view: bool = True,
    ) -> None:
        super().__init__()
        view_count, depth_count = self.channel_counts = kernels.shape[:2]
        split = sorted(set(range(0, view_count, 2) if split is None else split))
        if not split or not set(split) < set(range(view_count)):
            raise UsageError(f"--split must be a non-empty proper subset of views 0 to {view_count - 1}, not {split}")
        if fusion not in get_args(Fusion) or alignment not in get_args(Alignment):
            raise UsageError(f"fusion must be one of {get_args(Fusion)}, and alignment one of {get_args(Alignment)}")
        variant = {"split": split, "fusion": fusion, "alignment": alignment, "view_to_view": view_to_view}
        self.architecture = {"name": "v2v3d", "width": width, **variant}
        self.view_subsets = [split, [index for index in range(view_count) if index not in split]]
        self.input_views = self.view_subsets if view_to_view else [list(range(view_count))] * 2
        self.fusion = fusion
        self.kernels = kernels if alignment == "psf" else None
        self.gain = depth_count / 2  # The output is divided by this to stay within the FP16 range.
        offsets = torch.from_numpy(np.rint(compute_centroids(kernels)).astype(np.int64))
        if alignment == "none":
            offsets.zero_()
        self.halo = _RECEPTIVE_RADIUS + int(offsets.abs().max())
        self.encoder = _ViewEncoder()
        self.aligners = nn.ModuleList(
            ChannelShift(torch.tensor(subset).repeat_interleave(depth_count), offsets[subset].flatten(0, 1))
            for subset in self.input_views
        )
        self.decoders = nn.ModuleList(
            _VolumeDecoder(len(subset) * _FEATURES_PER_VIEW * depth_count, depth_count, width)
            for subset in self.input_views
        )
        if fusion == "learned":
            self.chooser = nn.Sequential(  # logits of the first branch's blend weight
                _make_layer(2 * depth_count, depth_count), nn.Conv2d(depth_count, depth_count, 3, padding=1)
            )
        self._projector: FftProjector | None = None

    def _align_features(self, features: Tensor, branch_index: int) -> Tensor:
        """Map (N · features, views, Y, X) to (N · features, the branch's views · Z, Y, X)."""
        if self.kernels is None:
            aligned: Tensor = self.aligners[branch_index](features)
            return aligned
        if torch.compiler.is_exporting():
            raise UsageError("alignment 'psf' needs FFTs, so it cannot be exported; it is for ablation studies only")
        shape, indices = tuple(features.shape[2:]), self.input_views[branch_index]
        if self._projector is None or self._projector.shape != shape:
            normalised_kernels = self.kernels / np.maximum(self.kernels.sum(axis=(2, 3), keepdims=True), 1e-30)
            self._projector = FftProjector(normalised_kernels, shape, features.device)
        return torch.cat([self._projector.back_project_view(features[:, i].float(), i) for i in indices], 1)

    def forward(self, views: Tensor, return_branches: bool = False) -> Tensor:
        """Map (N, views, Y, X) to (N, Z, Y, X). With `return_branches`, stack both branches' volumes and the output."""
        batch_size, view_count, *view_shape = views.shape
        features = self.encoder(views.reshape(-1, 1, *view_shape)).unflatten(0, (batch_size, view_count))
        features = features.transpose(1, 2).flatten(0, 1)
        first, second = (
            decoder(self._align_features(features, branch_index).reshape(batch_size, -1, *view_shape))
            for branch_index, decoder in enumerate(self.decoders)
        )
        fused = self._fuse_branches(first, second)
        return torch.stack([first, second, fused]) if return_branches else fused

    def _fuse_branches(self, first: Tensor, second: Tensor) -> Tensor:
        if self.fusion == "max":
            return torch.maximum(first, second)
        if self.fusion == "average":
            return (first + second) / 2
        first, second = first.detach(), second.detach()  # The fusion loss would train the branches to fit the noise.
        return second + torch.sigmoid(self.chooser(torch.cat([first, second], 1))) * (first - second)
