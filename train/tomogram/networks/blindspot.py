"""The JVS blind-spot network (Liu et al., arXiv 2411.15248)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.train.core.network import Network
from jvs.train.core.shuffle import depth_to_space, interleave_values, space_to_depth

Resampler = Callable[[Tensor, int], Tensor]
SIZE_PRESETS = {"default": {"levels": 1, "blocks": 1}, "paper": {"levels": 2, "blocks": 2}}
_NORM_EPSILON = 1e-3  # torch's default of 1e-5 is subnormal in FP16


def unshuffle_volume(x: Tensor, v: int) -> Tensor:
    """Move index i to v·⌊i/v²⌋ + i mod v, and ⌊i/v⌋ mod v to the channels. Its rank-11 tensor prevents export."""
    batch_size, channels, *spatial_shape = x.shape
    x = x.reshape(batch_size, channels, *(size for length in spatial_shape for size in (length // v**2, v, v)))
    # Each spatial axis is now split into ⌊i/v²⌋, ⌊i/v⌋ mod v and i mod v.
    high, middle, low = (2, 5, 8), (3, 6, 9), (4, 7, 10)
    x = x.permute(0, *middle, 1, *interleave_values(high, low))
    return x.reshape(batch_size, -1, *(length // v for length in spatial_shape))


def shuffle_volume(x: Tensor, v: int) -> Tensor:
    """The inverse of `unshuffle_volume`."""
    batch_size, _, *spatial_shape = x.shape
    x = x.reshape(batch_size, v, v, v, -1, *(size for length in spatial_shape for size in (length // v, v)))
    middle, channel, high, low = (1, 2, 3), 4, (5, 7, 9), (6, 8, 10)
    x = x.permute(0, channel, *(axis for digits in zip(high, middle, low) for axis in digits))
    return x.reshape(batch_size, -1, *(length * v for length in spatial_shape))


class _AttentionBlock(nn.Module):
    """Dilated channel attention. The norm is per voxel and the attention pools the convolution's own window,
    because a statistic of the whole patch would leak the masked voxel and depend on the tile."""

    window: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels, eps=_NORM_EPSILON)
        self.expand = nn.Conv3d(channels, 4 * channels, 1)
        self.spatial = nn.Conv3d(4 * channels, 4 * channels, 3, groups=4 * channels)
        self.attend = nn.Conv3d(channels, 2 * channels, 1)
        self.project = nn.Conv3d(2 * channels, channels, 1)
        self.register_buffer("window", torch.full((channels, 1, 3, 3, 3), 1 / 3**3), persistent=False)

    def forward(self, x: Tensor, dilation: int) -> Tensor:
        def convolve_depthwise(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return functional.conv3d(values, weight, bias, padding=dilation, dilation=dilation, groups=len(weight))

        normed = self.norm(x.movedim(1, -1)).movedim(-1, 1).to(x.dtype)
        first, second = convolve_depthwise(self.expand(normed), self.spatial.weight, self.spatial.bias).chunk(2, 1)
        attention = torch.sigmoid(self.attend(convolve_depthwise(normed, self.window, None)))
        result: Tensor = x + self.project(first * second * attention)
        return result


def _compute_halo(dilation: int, factor: int, levels: int, blocks: int) -> int:
    """Return the stem's radius plus the body's, which is counted in sub-lattice steps."""
    coarsest: int = factor**levels
    down_and_up: int = 2 * sum(factor**level for level in range(levels))
    body = blocks * (down_and_up + coarsest) + (coarsest - 1)
    return (dilation - 1) + dilation * body


class BlindSpotNet(Network):
    """No output voxel depends on its own input voxel, provided that `factor` is a multiple of `dilation`.

    A U-Net of `levels` volume-unshuffles by `factor`, with `blocks` attention blocks per stage, after a masked stem of
    `width` channels.
    """

    padding = "zeros"  # mirror padding would leak a voxel into its own receptive field
    mask: Tensor

    def __init__(
        self, width: int = 24, dilation: int = 3, levels: int = 1, blocks: int = 1, factor: int | None = None
    ) -> None:
        super().__init__()
        factor = factor or dilation
        self.dilation, self.factor = dilation, factor
        self.architecture = {
            "name": "blindspot",
            "width": width,
            "dilation": dilation,
            "levels": levels,
            "blocks": blocks,
            "factor": factor,
        }
        self.step = factor ** (levels + 1)
        self.halo = _compute_halo(dilation, factor, levels, blocks)
        # The mask keeps only the kernel's outer shell, which excludes every voxel of the centre's sub-lattice.
        kernel_size = 2 * dilation - 1
        self.stem = nn.Conv3d(1, width, kernel_size, padding=kernel_size // 2)
        shell = functional.pad(torch.zeros([kernel_size - 2] * 3), [1] * 6, value=1.0)
        self.register_buffer("mask", shell, persistent=False)
        widths = [width * 2**level for level in range(levels + 1)]

        def create_stage(channels: int) -> nn.ModuleList:
            return nn.ModuleList(_AttentionBlock(channels) for _ in range(blocks))

        self.encoders = nn.ModuleList(map(create_stage, widths))
        self.decoders = nn.ModuleList(map(create_stage, widths[:-1]))
        self.downs = nn.ModuleList(nn.Conv3d(c * factor**3, 2 * c, 1) for c in widths[:-1])
        self.ups = nn.ModuleList(nn.Conv3d(2 * c, c * factor**3, 1) for c in widths[:-1])
        self.joins = nn.ModuleList(nn.Conv3d(2 * c, c, 1) for c in widths[:-1])
        self.head = nn.Conv3d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        """The deployable form: an undilated network with pixel-unshuffle, on a batch of dilation³ sub-lattices."""
        if self.factor != self.dilation:
            raise ValueError(f"forward requires factor ({self.factor}) to equal dilation ({self.dilation})")
        features = space_to_depth(self._run_stem(x), self.dilation)
        spatial_shape = features.shape[2:]
        sub_lattices = features.reshape(-1, self.stem.out_channels, *spatial_shape)
        result = self._run_body(sub_lattices, 1, space_to_depth, depth_to_space)
        return depth_to_space(result.reshape(-1, self.dilation**3, *spatial_shape), self.dilation)

    def run_reference(self, x: Tensor, down: Resampler = unshuffle_volume, up: Resampler = shuffle_volume) -> Tensor:
        """Compute the same function in the paper's form, with dilated convolutions and volume shuffles."""
        return self._run_body(self._run_stem(x), self.dilation, down, up)

    def _run_stem(self, x: Tensor) -> Tensor:
        return functional.conv3d(x, self.stem.weight * self.mask, self.stem.bias, padding=self.dilation - 1)

    def _run_body(self, x: Tensor, dilation: int, down: Resampler, up: Resampler) -> Tensor:
        def run_stage(blocks: nn.Module, values: Tensor) -> Tensor:
            if not torch.compiler.is_exporting():
                values = values.contiguous(memory_format=torch.channels_last_3d)
            for block in blocks.children():
                values = block(values, dilation)
            return values

        skips = []
        for blocks, reduce in zip(self.encoders, self.downs):
            skips.append(run_stage(blocks, x))
            x = reduce(down(skips[-1], self.factor))
        x = run_stage(self.encoders[-1], x)
        for blocks, expand, join in reversed(list(zip(self.decoders, self.ups, self.joins))):
            x = run_stage(blocks, join(torch.cat([up(expand(x), self.factor), skips.pop()], 1)))
        result: Tensor = self.head(x)
        return result
