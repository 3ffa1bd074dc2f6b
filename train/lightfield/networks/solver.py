"""Accelerated Richardson-Lucy on a coarse grid, in exportable operators. It has no trainable parameters."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.lightfield.offset import NORMALISED_MEAN
from jvs.train.lightfield.networks.physics import StencilProjector, resize_depth
from jvs.train.lightfield.stencils import coarsen_kernels, make_stencils, subdivide_kernels

# Stored networks are rebuilt from these constants, so changing any of them changes their output.
_PEDESTAL = NORMALISED_MEAN / 6
"""Added to the views and to their projection. Noise then needs no clipping at 0, which would bias the signal up."""
_UPDATE_FACTOR_RANGE, _MAX_LOG_STEP = (0.1, 10.0), 2.0
"""The limits of one iteration's update, before and after momentum is added."""
_STEP_SIZE = 1.2
"""Nesterov's method is stable up to 4/3."""
_PADDING, _PADDING_INITIAL_FRACTION = 4, 0.2
"""The volume extends this many bins beyond the frame, where it starts at this fraction of the interior value."""
_MIN_SENSITIVITY = 0.01
"""Relative to an average voxel's. It damps the update of voxels that contribute little to the views."""
MIN_VOXEL_VALUE = 1e-4
"""A multiplicative update can still increase this value in FP16."""
_GROUP_SIZES = {1: 8, 2: 5}
"""Depths per stencil group, by slices per depth."""
ENERGY_FRACTION, _MAX_STENCIL_RADIUS = 0.985, 5
"""The radius is in bins. It truncates the faint tails of a lenslet PSF, which would dominate the run time."""
DEFAULT_ITERATION_COUNT = 14
_FINE_ITERATIONS, _FINE_GROUP_SIZE = range(6, 18), 8
"""The range gives each iteration's momentum. The group size counts each voxel of a bin as one depth."""


def compute_ratio_residual(measured: Tensor, projected: Tensor) -> Tensor:
    """Return the Richardson-Lucy ratio minus 1."""
    return (measured - projected) / (projected + _PEDESTAL)


def compute_log_step(relative_update: Tensor) -> Tensor:
    """`relative_update` is the back-projected ratio residual, divided by the sensitivity."""
    return (1 + relative_update).clamp(*_UPDATE_FACTOR_RANGE).log()


def expand_view_weights(measured: Tensor, view_weights: Tensor | None) -> Tensor:
    """Return the weight of each value of `measured`, (N, views, Y, X)."""
    weights = torch.ones_like(measured)
    return weights if view_weights is None else weights * view_weights[:, None, None]


def apply_log_step(volume: Tensor, log_step: Tensor) -> Tensor:
    return (volume * log_step.clamp(-_MAX_LOG_STEP, _MAX_LOG_STEP).exp()).clamp_min(MIN_VOXEL_VALUE)


def _run_accelerated_iterations(
    volume: Tensor, compute_update: Callable[[Tensor], Tensor], iterations: range
) -> Tensor:
    velocity = torch.zeros_like(volume)
    for iteration in iterations:
        log_step = _STEP_SIZE * compute_log_step(compute_update(volume))
        momentum = iteration / (iteration + 3)  # Nesterov's schedule
        velocity = momentum * velocity + log_step
        volume = apply_log_step(volume, log_step + momentum * velocity)
    return volume


class RichardsonLucy(nn.Module):
    """Solves on views that are binned by `bin_size` pixels. A uniform volume projects to its own value."""

    def __init__(self, kernels: Array, bin_size: int, iteration_count: int = DEFAULT_ITERATION_COUNT) -> None:
        super().__init__()
        self.bin_size, self.iteration_count, self.slice_count = bin_size, iteration_count, kernels.shape[1]
        coarse, self.slices_per_depth = coarsen_kernels(kernels, bin_size)
        stencils = make_stencils(coarse, _GROUP_SIZES[self.slices_per_depth], ENERGY_FRACTION, _MAX_STENCIL_RADIUS)
        self.projector, self.depth_count = StencilProjector(stencils), coarse.shape[1]
        self.min_sensitivity = _MIN_SENSITIVITY * len(kernels) / self.depth_count

    def bin_views(self, views: Tensor) -> Tensor:
        return functional.avg_pool2d(views, self.bin_size).clamp_min(-_PEDESTAL)

    def forward(self, measured: Tensor, view_weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the volume (N, depths, Y, X), and the stray light in `measured` that originates outside the frame.

        `measured` (N, views, Y, X) is the output of `bin_views`. `view_weights` (views,) is 0 for held-out views.
        """
        with torch.autocast(measured.device.type, enabled=False):  # Momentum would accumulate bfloat16 errors.
            return self._run_iterations(measured, view_weights)

    def _run_iterations(self, measured: Tensor, view_weights: Tensor | None) -> tuple[Tensor, Tensor]:
        frame_mask = functional.pad(torch.ones_like(measured), [_PADDING] * 4)
        weights = frame_mask if view_weights is None else frame_mask * view_weights[:, None, None]
        frame_mask, measured = frame_mask[:, :1], functional.pad(measured, [_PADDING] * 4)
        sensitivity = self.projector.back_project(weights) + self.min_sensitivity

        def compute_update(volume: Tensor) -> Tensor:
            residual = compute_ratio_residual(measured, self.projector.project(volume)) * weights
            relative_update: Tensor = self.projector.back_project(residual) / sensitivity
            return relative_update

        initial_value = NORMALISED_MEAN * (_PADDING_INITIAL_FRACTION + (1 - _PADDING_INITIAL_FRACTION) * frame_mask)
        volume = torch.ones_like(sensitivity) * initial_value
        volume = (volume * (1 + compute_update(volume))).clamp_min(MIN_VOXEL_VALUE)
        volume = _run_accelerated_iterations(volume, compute_update, range(1, self.iteration_count))
        stray_light = self.projector.project(volume * (1 - frame_mask))
        crop = (..., slice(_PADDING, -_PADDING), slice(_PADDING, -_PADDING))
        return volume[:, : self.depth_count][crop], stray_light[crop]

    def upsample_volume(self, volume: Tensor, factor: int) -> Tensor:
        """Interpolate (N, depths, Y, X) linearly to (N, slices, `factor` · Y, `factor` · X)."""
        upsampled = functional.interpolate(volume[:, None], None, (self.slices_per_depth, factor, factor), "trilinear")
        return upsampled[:, 0, : self.slice_count]


class SubdividedRichardsonLucy(RichardsonLucy):
    """Continues on 2 × 2 voxels per bin. A lenslet's views are aliased, and together they resolve those voxels."""

    def __init__(self, kernels: Array, bin_size: int, iteration_count: int = DEFAULT_ITERATION_COUNT) -> None:
        super().__init__(kernels, bin_size, iteration_count)
        fine_kernels = subdivide_kernels(kernels, bin_size, 2)
        stencils = make_stencils(fine_kernels, _FINE_GROUP_SIZE, ENERGY_FRACTION, _MAX_STENCIL_RADIUS)
        self.fine_projector = StencilProjector(stencils)

    def _run_iterations(self, measured: Tensor, view_weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the volume as (N, slices, 2 · Y, 2 · X)."""
        coarse, stray_light = super()._run_iterations(measured, view_weights)
        projector, weights = self.fine_projector, expand_view_weights(measured, view_weights)
        sensitivity = projector.back_project(weights) + self.min_sensitivity / 4

        def compute_update(volume: Tensor) -> Tensor:
            residual = compute_ratio_residual(measured, projector.project(volume) + stray_light) * weights
            relative_update: Tensor = projector.back_project(residual) / sensitivity
            return relative_update

        planes = resize_depth(functional.pixel_unshuffle(super().upsample_volume(coarse, 2), 2), projector.depth_count)
        planes = _run_accelerated_iterations(planes, compute_update, _FINE_ITERATIONS)
        return functional.pixel_shuffle(planes, 2)[:, : self.slice_count], stray_light

    def upsample_volume(self, volume: Tensor, factor: int) -> Tensor:
        assert factor == 2
        return volume
