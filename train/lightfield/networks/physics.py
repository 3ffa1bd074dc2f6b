"""Fixed operators that are derived from the PSF: the stencil projector and a coarse least-squares solver."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.train.lightfield.stencils import Stencils, fit_preconditioner, trim_kernels

_CHANNEL_MULTIPLE = 8
"""Grouped convolutions are fastest at multiples of this channel count, so the view axis is padded to one."""
_SOLVER_FILTER_SIZE = 5
_SOLVER_STEP_SIZE = 1.1
"""Slightly above 1, the step size that is stable at every frequency."""


def make_preconditioner_taps(kernels: Array, size: int) -> Tensor:
    """Return the depthwise convolution weight (views, 1, `size`, `size`) for `precondition_residual`."""
    return torch.from_numpy(fit_preconditioner(kernels, size)).repeat(len(kernels), 1, 1, 1)


def precondition_residual(residual: Tensor, taps: Tensor, view_weights: Tensor | None) -> Tensor:
    """Multiply `residual` (N, views, Y, X) by any `view_weights`, and filter it with `taps`."""
    if view_weights is not None:
        residual = residual * view_weights[:, None, None]
    return functional.conv2d(residual, taps, padding=taps.shape[-1] // 2, groups=len(taps))


def resize_depth(volume: Tensor, depth_count: int) -> Tensor:
    """Crop or zero-pad Z of (N, Z, Y, X) to `depth_count`."""
    if volume.shape[1] >= depth_count:
        return volume[:, :depth_count]
    return functional.pad(volume, [0] * 4 + [0, depth_count - volume.shape[1]])


class _FixedConvolutions(nn.Module):
    """A sequence of constant 2D convolutions. Each of `layers` is (weight, (y, x) padding, group count)."""

    def __init__(self, *layers: tuple[Tensor, tuple[int, int], int]) -> None:
        super().__init__()
        self.layer_settings = [(padding, group_count) for _, padding, group_count in layers]
        for index, (weight, _, _) in enumerate(layers):
            self.register_buffer(f"weight{index}", weight.contiguous(memory_format=torch.channels_last), False)

    def forward(self, images: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        for weight, (padding, group_count) in zip(self.buffers(), self.layer_settings):
            images = functional.conv2d(images, weight, padding=padding, groups=group_count)
        return images


class StencilProjector(nn.Module):
    """`project` maps (N, `depth_count`, Y, X) to (N, views, Y, X), and `back_project` is its adjoint.

    The depths are padded to complete groups. Each shift is a single-tap convolution per axis, so that the whole
    projection keeps one memory layout.
    """

    def __init__(self, stencils: Stencils) -> None:
        super().__init__()
        group_count, view_count, group_size, size, _ = stencils.kernels.shape
        self.depth_count = group_count * group_size
        view_padding, radius = -view_count % _CHANNEL_MULTIPLE, size // 2
        blur = functional.pad(torch.from_numpy(stencils.kernels), [0] * 6 + [0, view_padding])
        shifts = functional.pad(torch.from_numpy(stencils.shifts), [0, 0, 0, view_padding]).flatten(0, 1)
        channel_count, max_shift = len(shifts), max(radius, int(shifts.abs().max()))
        taps = functional.one_hot(max_shift - shifts, 2 * max_shift + 1).float()
        y_shift, x_shift = taps[:, None, 0, :, None], taps[:, None, 1, None, :]
        group_sum = torch.eye(view_count, view_count + view_padding).repeat(1, group_count)[..., None, None]
        self.project = _FixedConvolutions(
            (blur.flip(3, 4).flatten(0, 1), (2 * radius, 2 * radius), group_count),
            (y_shift, (max_shift - radius, 0), channel_count),
            (x_shift, (0, max_shift - radius), channel_count),
            (group_sum, (0, 0), 1),
        )
        self.back_project = _FixedConvolutions(
            (group_sum.transpose(0, 1), (0, 0), 1),
            (x_shift.flip(3), (0, max_shift + radius), channel_count),
            (y_shift.flip(2), (max_shift + radius, 0), channel_count),
            (blur.transpose(1, 2).flatten(0, 1), (0, 0), group_count),
        )


class CoarseSolver(nn.Module):
    """Non-negative least squares by Nesterov-accelerated gradient descent, for stored `UnrolledNet` runs.

    Broad structures converge slowest in depth. They fit on a coarse grid, where many iterations are cheap.
    """

    forward_weight: Tensor
    adjoint_weight: Tensor
    taps: Tensor

    def __init__(self, kernels: Array, iteration_count: int) -> None:
        super().__init__()
        self.iteration_count, weight = iteration_count, torch.from_numpy(trim_kernels(kernels))
        self.register_buffer("forward_weight", weight.flip(2, 3).contiguous(), persistent=False)
        self.register_buffer("adjoint_weight", weight.transpose(0, 1).contiguous(), persistent=False)
        self.register_buffer("taps", _SOLVER_STEP_SIZE * make_preconditioner_taps(kernels, _SOLVER_FILTER_SIZE), False)

    def forward(self, views: Tensor, view_weights: Tensor | None) -> Tensor:
        """Map (N, views, Y, X) to (N, Z, Y, X)."""
        radius = self.forward_weight.shape[-1] // 2

        def compute_update(residual: Tensor) -> Tensor:
            residual = precondition_residual(residual, self.taps, view_weights)
            return functional.conv2d(residual, self.adjoint_weight, padding=radius)

        volume = lookahead = torch.relu(compute_update(views))
        for iteration in range(1, self.iteration_count):
            projected = functional.conv2d(lookahead, self.forward_weight, padding=radius)
            previous, volume = volume, torch.relu(lookahead + compute_update(views - projected))
            lookahead = volume + iteration / (iteration + 3) * (volume - previous)
        return volume
