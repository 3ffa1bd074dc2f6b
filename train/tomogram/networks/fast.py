"""The network for `--init scratch`: dense convolutions at 1/2 and 1/4 resolution, between volume shuffles."""

import math

import torch
from torch import Tensor, nn

from jvs.runtime.tasks.normalisation import SIGNED_ZSCORE
from jvs.runtime.tasks.tomogram.zscore import SPECTRUM_INPUT, SPECTRUM_SHAPE
from jvs.train.core.network import Network
from jvs.train.core.shuffle import depth_to_space, space_to_depth

_LOG_POWER_OFFSET = 0.7  # centres a typical log spectrum on zero
_MODULATION_GAIN = 0.25  # keeps scales and shifts small at the learning rate that suits the convolutions


class FastNet(Network):
    """A two-level U-Net whose channels are scaled and shifted by the volume's power spectrum.

    The strided convolutions are volume-unshuffles folded into the convolution that follows them.
    `width`, `deep` and `head` are the channel counts of the fine level, the coarse level and the output head.
    """

    normalisation = SIGNED_ZSCORE

    def __init__(self, width: int = 32, deep: int = 64, depth: int = 3, head: int = 16, factor: int = 2) -> None:
        super().__init__()
        sizes = {"width": width, "deep": deep, "depth": depth, "head": head, "factor": factor}
        self.architecture = {"name": "fast", **sizes}
        self.auxiliary_inputs = {SPECTRUM_INPUT: (1, *SPECTRUM_SHAPE)}
        self.factor, self.step = factor, 2 * factor
        self.halo = self.step * (depth + 2) + factor // 2 - 1
        self.stem = nn.Conv3d(1, width, 2 * factor, factor, factor // 2)
        self.down = nn.Conv3d(width, deep, 2, 2)
        self.body = nn.ModuleList(nn.Conv3d(deep, deep, 3, padding=1) for _ in range(depth))
        self.up = nn.Conv3d(deep, 8 * width, 1)
        self.mix = nn.Conv3d(width, head, 3, padding=1)
        self.out = nn.Conv3d(head, factor**3, 3, padding=1)
        self._modulation_sizes = [width, width, deep, deep, head, head]
        self.describe = nn.Linear(math.prod(SPECTRUM_SHAPE), 64)  # embeds the spectrum
        self.modulate = nn.Linear(64, sum(self._modulation_sizes))
        for layer in (self.modulate, self.out):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))

    def remove_checkerboard(self, output: Tensor) -> None:
        """Adjust the last layer's per-channel biases to cancel the periodic pattern in a (Z, Y, X) `output`."""
        aligned_region = tuple(slice(length - length % self.factor) for length in output.shape)
        blocks = space_to_depth(output[aligned_region][None, None], self.factor)[0]
        pattern = (blocks - blocks.mean(0)).flatten(1).median(1).values
        self.out.get_parameter("bias").data -= (pattern - pattern.mean()).to(self.out.weight.device)

    def _compute_modulation(self, spectrum: Tensor) -> tuple[Tensor, ...]:
        """Return a scale and a shift, each (N, channels, 1, 1, 1), for each of `stem`, `down` and `mix`."""
        embedding = torch.tanh(self.describe(spectrum.flatten(1) + _LOG_POWER_OFFSET))
        terms: Tensor = self.modulate(embedding) * _MODULATION_GAIN
        return tuple(terms[:, :, None, None, None].split(self._modulation_sizes, 1))

    def forward(self, x: Tensor, spectrum: Tensor) -> Tensor:
        terms = self._compute_modulation(spectrum)

        def apply_activation(features: Tensor, level: int) -> Tensor:
            return torch.relu_(features * (1 + terms[2 * level]) + terms[2 * level + 1])

        fine = apply_activation(self.stem(x), 0)
        coarse = apply_activation(self.down(fine), 1)
        for conv in self.body:
            coarse = torch.relu_(conv(coarse) + coarse)
        fine = torch.relu_(depth_to_space(self.up(coarse), 2) + fine)
        return depth_to_space(self.out(apply_activation(self.mix(fine), 2)), self.factor)
