"""Unrolled gradient descent with a small 3D network after each step. It exists to load stored runs and models."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.normalisation import VIEWS
from jvs.train.core.network import Network
from jvs.train.core.shuffle import depth_to_space
from jvs.train.lightfield.networks import physics
from jvs.train.lightfield.stencils import bin_kernels, make_cheapest_stencils, select_unrolled_bin_size

_FILTER_SIZE = 13
_SOLVER_SCALE = 4
"""The solver's bin size, relative to that of the learned steps."""
_EXTRA_HALO = 8
"""In pixels beyond the PSF width. The receptive field grows by that width per step, but decays much sooner."""
_INITIAL_STEP_SIZE, _STEP_SIZE_GAIN = 1.5, 3
"""The gain is the effective learning-rate multiplier of the per-depth step size."""
_UPDATE_INPUT_GAIN = 6
"""Scales the update, which is small, to the magnitude of the volume at the network's input."""
_NEGATIVE_SLOPE = 0.03
"""Keeps the volume almost non-negative between steps, with a non-zero gradient."""
_MIN_DEPTH_COUNT = 6
"""Halved, it leaves 3 planes. With fewer, oneDNN's bfloat16 gradients are wrong."""


def _upsample_nearest(volume: Tensor, factor: int) -> Tensor:
    """Repeat each pixel of (N, Z, Y, X) along Y and X."""
    return depth_to_space(volume.repeat(1, factor**2, 1, 1), factor)


class _UnrolledStep(nn.Module):
    """The learned part of one step. Its parameter and layer names are stored weight keys."""

    def __init__(self, depth_count: int, width: int) -> None:
        super().__init__()
        self.depth_count, self.padded_depth = depth_count, max(_MIN_DEPTH_COUNT, depth_count + depth_count % 2)
        self.rate = nn.Parameter(torch.zeros(depth_count, 1, 1))  # step size
        self.depth_gain = nn.Parameter(torch.zeros(width * self.padded_depth // 2))
        self.read = nn.Conv3d(2, width, 4, stride=2, padding=1, bias=False)  # input layer
        self.think = nn.Conv3d(width, width, 3, padding=1, bias=False)  # hidden layer
        self.write = nn.Conv3d(width, 2**3, 1, bias=False)  # output layer
        nn.init.zeros_(self.write.weight)

    def forward(self, volume: Tensor, direction: Tensor, hidden_state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Step `volume` (N, Z, Y, X) along `direction`. Return it, and the next `hidden_state` at half resolution."""
        update = direction[:, : self.depth_count] * (_INITIAL_STEP_SIZE + _STEP_SIZE_GAIN * self.rate)
        volume = volume + update
        inputs = torch.stack([volume, _UPDATE_INPUT_GAIN * update], 1)
        inputs = functional.pad(inputs, [0] * 4 + [0, self.padded_depth - self.depth_count])
        if not torch.compiler.is_exporting():
            inputs = inputs.to(update.dtype).contiguous(memory_format=torch.channels_last_3d)
        embedding = self.read(inputs) * (1 + self.depth_gain.reshape(self.read.out_channels, -1, 1, 1))
        embedding = torch.relu(embedding if hidden_state is None else embedding + hidden_state)
        features = torch.relu(self.think(embedding) + embedding)
        correction = depth_to_space(self.write(features), 2)[:, 0, : self.depth_count]
        return functional.leaky_relu(volume + correction, _NEGATIVE_SLOPE), features


class UnrolledNet(Network):
    """`iterations` of a coarse solver, then `steps` learned steps of `width` channels, on bins of `binning` pixels.

    It has no biases, so the output scales exactly with the input's brightness.
    """

    normalisation = VIEWS
    taps: Tensor

    def __init__(
        self, kernels: Array, steps: int = 5, width: int = 16, iterations: int = 30, binning: int | None = None
    ) -> None:
        super().__init__()
        self.bin_size = binning or select_unrolled_bin_size(kernels)
        sizes = {"steps": steps, "width": width, "iterations": iterations, "binning": self.bin_size}
        self.architecture = {"name": "unrolled", **sizes}
        view_count, depth_count, kernel_size, _ = kernels.shape
        self.channel_counts = (view_count, depth_count)
        self.gain = depth_count / 2  # The output is divided by this to stay within the FP16 range.
        self.step = _SOLVER_SCALE * self.bin_size
        self.halo = 2 * (kernel_size // 2) + _EXTRA_HALO
        self.solver = physics.CoarseSolver(bin_kernels(kernels, self.step) * np.float32(self.gain), iterations)
        binned_kernels = bin_kernels(kernels, self.bin_size) * np.float32(self.gain)
        self.projector = physics.StencilProjector(make_cheapest_stencils(binned_kernels))
        self.register_buffer("taps", physics.make_preconditioner_taps(binned_kernels, _FILTER_SIZE), persistent=False)
        self.steps = nn.ModuleList(_UnrolledStep(depth_count, width) for _ in range(steps))
        self.finish = nn.Conv3d(width, 2**3 * self.bin_size**2, (1, 3, 3), padding=(0, 1, 1), bias=False)  # output head
        nn.init.zeros_(self.finish.weight)

    def forward(self, views: Tensor, view_weights: Tensor | None = None) -> Tensor:
        """Map (N, views, Y, X) to (N, Z, Y, X). `view_weights` (views,) is 0 for held-out views."""
        measured, scale = functional.avg_pool2d(views, self.bin_size), _SOLVER_SCALE
        volume = _upsample_nearest(self.solver(functional.avg_pool2d(measured, scale), view_weights), scale)
        volume = functional.avg_pool2d(volume, scale + 1, stride=1, padding=scale // 2)  # removes block edges
        hidden_state = None
        for step in self.steps:
            projected = self.projector.project(physics.resize_depth(volume, self.projector.depth_count))
            residual = physics.precondition_residual(measured - projected, self.taps, view_weights)
            volume, hidden_state = step(volume, self.projector.back_project(residual), hidden_state)
        detail = self.finish(hidden_state).unflatten(1, (2, -1))  # N, z in block, pixel in block, Z / 2, Y, X
        detail = detail.permute(0, 2, 3, 1, 4, 5).flatten(2, 3)  # N, pixel in block, Z, Y, X
        detail = depth_to_space(detail[:, :, : volume.shape[1]].flatten(1, 2), 2 * self.bin_size)
        return torch.relu(detail + _upsample_nearest(volume, self.bin_size))
