"""JVS for correlated noise: a blind-spot network between a whitening filter and its inverse."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.train.core.network import Network
from jvs.train.core.shuffle import depth_to_space, space_to_depth

FILTER_RADIUS, STEM_RADIUS = 4, 2
_LATTICE_STRIDE = STEM_RADIUS + 1  # so the stem excludes a voxel's neighbours on its own sub-lattice


class JvsNet(Network):
    """The paper's masked stem and volume shuffles, with dense convolutions, which CPUs train far faster.

    Sub-lattices are independent after the stem, so no whitened voxel's output depends on its own sub-lattice.
    The kernel `whiten` and its inverse, `colour`, are fitted to the training noise and stored with the weights.
    """

    input_context = FILTER_RADIUS + STEM_RADIUS
    step = 2 * _LATTICE_STRIDE
    whiten: Tensor
    colour: Tensor
    mask: Tensor

    def __init__(self, width: int = 16, deep: int = 48, depth: int = 2, head: int = 8) -> None:
        super().__init__()
        self.architecture = {"name": "jvs", "width": width, "deep": deep, "depth": depth, "head": head}
        self.halo = _LATTICE_STRIDE * (2 * depth + 2) + FILTER_RADIUS
        self.register_buffer("whiten", _make_identity_kernel(FILTER_RADIUS))
        self.register_buffer("colour", _make_identity_kernel(FILTER_RADIUS))
        self.register_buffer("mask", 1 - _make_identity_kernel(STEM_RADIUS), persistent=False)
        self.stem = nn.Conv3d(1, width, 2 * STEM_RADIUS + 1)
        self.down = nn.Conv3d(width, deep, 2, 2)
        self.body = nn.ModuleList(nn.Conv3d(deep, deep, 3, padding=1) for _ in range(depth))
        self.up = nn.Conv3d(deep, 2**3 * width, 1)
        self.mix = nn.Conv3d(width, head, 3, padding=1)
        self.out = nn.Conv3d(head, 1, 1)

    def forward(self, x: Tensor, is_whitened: bool = False) -> Tensor:
        """With `is_whitened`, as in training, both filters are skipped and `x` has only the stem's input context."""
        if is_whitened:
            return self._run_blind_spot(x)
        output = self._run_blind_spot(functional.conv3d(x, self.whiten))
        return functional.conv3d(output, self.colour, padding=FILTER_RADIUS)

    def _run_blind_spot(self, x: Tensor) -> Tensor:
        features = space_to_depth(functional.conv3d(x, self.stem.weight * self.mask, self.stem.bias), _LATTICE_STRIDE)
        spatial_shape = features.shape[2:]
        fine = features.reshape(-1, self.stem.out_channels, *spatial_shape)
        if not torch.compiler.is_exporting():
            fine = fine.contiguous(memory_format=torch.channels_last_3d)
        fine = torch.relu(fine)
        coarse = torch.relu_(self.down(fine))
        for conv in self.body:
            coarse = torch.relu_(conv(coarse) + coarse)
        fine = torch.relu_(depth_to_space(self.up(coarse), 2) + fine)
        output = self.out(torch.relu_(self.mix(fine)))
        return depth_to_space(output.reshape(-1, _LATTICE_STRIDE**3, *spatial_shape), _LATTICE_STRIDE)


def _make_identity_kernel(radius: int) -> Tensor:
    return functional.pad(torch.ones(1, 1, 1, 1, 1), [radius] * 6)
