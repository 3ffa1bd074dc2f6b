"""The fast light-field network: Richardson-Lucy, with its last steps refined by small 3D networks.

Every update is multiplicative, and the networks' inputs are ratios. Untrained, it equals Richardson-Lucy.

The learned steps use the block layout (N, voxels per block, Z / 2, Y, X). A block is one bin of the views, with up to
2 × 2 voxels, by two slices.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.lightfield.offset import NORMALISED_MEAN
from jvs.runtime.tasks.normalisation import SUBDIVIDED_VIEWS, VIEWS
from jvs.train.core.network import Network
from jvs.train.lightfield.networks import solver
from jvs.train.lightfield.networks.physics import StencilProjector, resize_depth
from jvs.train.lightfield.networks.postprocessing import (
    MAX_DIM_THRESHOLD,
    compute_dim_threshold,
    remove_axial_banding,
    remove_checkerboard,
    restore_dim_signal,
)
from jvs.train.lightfield.stencils import make_stencils, select_bin_size, subdivide_kernels

_LOG_OFFSET = NORMALISED_MEAN / 4
"""Added to the volume before the logarithm. It suppresses contrast in much dimmer regions."""
_STEP_INPUT_GAIN = 5
"""Scales the step, which is small, to the magnitude of the volume's contrast at the network's input."""
_STEP_SIZE_GAIN, _OUTPUT_GAIN = 5, 2
"""Effective learning-rate multipliers of the step size and of the output layer."""
_DEFAULT_STEP_COUNTS = {1: 3, 2: 5, 4: 5}
"""By bin size. More steps improve quality more than more channels do, but a step is expensive at bin size 1."""
_MIN_DEPTH_COUNT = 12
"""Halved twice, it leaves 3 planes. With fewer, oneDNN's bfloat16 gradients are wrong."""
_GROUP_SIZES = {1: 8, 2: 24}
"""Depths per stencil group, by voxels per bin edge. Each voxel of a bin counts as one depth."""
_MAX_STENCIL_RADIUS = 7
"""In bins."""
_EXTRA_HALO = 8
"""In pixels beyond the PSF width. The receptive field grows by that width per iteration, but decays much sooner."""


class _RefinementBlock(nn.Module):
    """A two-level U-Net that corrects one Richardson-Lucy step. Its attribute names are stored weight keys."""

    def __init__(self, voxels_per_block: int, block_depth: int, width: int) -> None:
        super().__init__()
        self.rate = nn.Parameter(torch.zeros(()))  # step size
        self.depth_bias = nn.Parameter(torch.zeros(width * block_depth))
        self.read = nn.Conv3d(2 * voxels_per_block, width, 1, bias=False)  # input layer
        self.near = nn.Conv3d(width, width, 3, padding=1)  # full resolution
        self.down = nn.Conv3d(width, 2 * width, 2, stride=2)
        self.far = nn.Conv3d(2 * width, 2 * width, 3, padding=1)  # half resolution
        self.up = nn.ConvTranspose3d(2 * width, width, 2, stride=2, bias=False)
        self.write = nn.Conv3d(width, voxels_per_block, 1)  # output layer
        for parameter in self.write.parameters():
            nn.init.zeros_(parameter)

    def forward(self, volume: Tensor, log_step: Tensor, hidden_state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the updated volume and the next block's `hidden_state`. `log_step` is Richardson-Lucy's update."""
        log_step = log_step * (1 + _STEP_SIZE_GAIN * self.rate)
        local_mean = functional.avg_pool3d(functional.pad(volume.mean(1, keepdim=True), [1] * 6), 3, stride=1)
        log_contrast = ((volume + _LOG_OFFSET) / (local_mean + _LOG_OFFSET)).log()
        inputs = torch.cat([log_contrast + log_step, _STEP_INPUT_GAIN * log_step], 1)
        if not torch.compiler.is_exporting():
            inputs = inputs.contiguous(memory_format=torch.channels_last_3d)
        embedding = self.read(inputs) + self.depth_bias.reshape(self.read.out_channels, -1, 1, 1)
        if hidden_state is not None:
            embedding = embedding + hidden_state
        fine = torch.relu(self.near(torch.relu(embedding)) + embedding)
        coarse = torch.relu(self.far(torch.relu(self.down(fine))))
        features = torch.relu(fine + self.up(coarse))
        return solver.apply_log_step(volume, log_step + _OUTPUT_GAIN * self.write(features).contiguous()), features


class GuidedNet(Network):
    """`iterations` of Richardson-Lucy on bins of `cell` pixels, then `steps` refinement blocks of `width` channels.

    `clear` enables the local dim threshold and the checkerboard filter. It is false only in stored runs and models.
    `subdivided` is for lenslet views at two voxels per lenslet, where a bin is a lenslet.
    """

    def __init__(
        self,
        kernels: Array,
        steps: int | None = None,
        width: int = 16,
        iterations: int = solver.DEFAULT_ITERATION_COUNT,
        cell: int | None = None,
        clear: bool = False,
        subdivided: bool = False,
    ) -> None:
        super().__init__()
        bin_size = cell or select_bin_size(kernels)
        steps = steps or _DEFAULT_STEP_COUNTS[bin_size]
        sizes = {"steps": steps, "width": width, "iterations": iterations, "cell": bin_size}
        self.architecture = {"name": "guided", **sizes, "clear": clear} | ({"subdivided": True} if subdivided else {})
        self.normalisation = SUBDIVIDED_VIEWS if subdivided else VIEWS
        self.has_sharp_psf = subdivided or bin_size == 1
        self.use_artifact_filter = clear
        view_count, self.slice_count, kernel_size, _ = kernels.shape
        self.channel_counts = (view_count, self.slice_count)
        self.step = 2 * bin_size
        self.halo = 2 * (kernel_size // 2) + _EXTRA_HALO
        self.subdivisions = min(bin_size, 2)  # voxels per bin edge, in the learned steps
        self.upsampling_factor = bin_size // self.subdivisions
        self.depth_count = max(_MIN_DEPTH_COUNT, self.slice_count + -self.slice_count % 4)
        self.solver: solver.RichardsonLucy
        if subdivided:
            self.solver = solver.SubdividedRichardsonLucy(kernels, bin_size, iterations)
            self.projector = self.solver.fine_projector
        else:
            self.solver = solver.RichardsonLucy(kernels, bin_size, iterations)
            fine_kernels, group_size = (
                subdivide_kernels(kernels, bin_size, self.subdivisions),
                _GROUP_SIZES[self.subdivisions],
            )
            stencils = make_stencils(fine_kernels, group_size, solver.ENERGY_FRACTION, _MAX_STENCIL_RADIUS)
            self.projector = StencilProjector(stencils)
        voxels_per_block, block_depth = 2 * self.subdivisions**2, self.depth_count // 2
        self.guides = nn.ModuleList(_RefinementBlock(voxels_per_block, block_depth, width) for _ in range(steps))

    def forward(
        self, views: Tensor, view_weights: Tensor | None = None, solution: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Map (N, views, Y, X) to (N, Z, Y, X). `view_weights` (views,) is 0 for held-out views.

        `solution` is the output of `solver` for the same arguments, if the caller has already computed it.
        """
        measured = self.solver.bin_views(views)
        coarse, stray_light = solution or self.solver(measured, view_weights)
        upsampled = self.solver.upsample_volume(coarse, self.subdivisions)
        volume = baseline = self._to_blocks(functional.pixel_unshuffle(upsampled, self.subdivisions))
        weights = solver.expand_view_weights(measured, view_weights)
        sensitivity = self._back_project(weights) + self.solver.min_sensitivity / self.subdivisions**2
        hidden_state = None
        for block in self.guides:
            projected = self.projector.project(resize_depth(_to_planes(volume), self.projector.depth_count))
            residual = solver.compute_ratio_residual(measured, projected + stray_light)
            log_step = solver.compute_log_step(self._back_project(residual * weights) / sensitivity)
            volume, hidden_state = block(volume, log_step, hidden_state)
        threshold = compute_dim_threshold(baseline) if self.use_artifact_filter else MAX_DIM_THRESHOLD
        volume = restore_dim_signal(volume, baseline, threshold)
        output = functional.pixel_shuffle(_to_planes(volume), self.subdivisions)[:, : self.slice_count]
        if self.use_artifact_filter and not self.has_sharp_psf:
            output = remove_checkerboard(output)
        if self.has_sharp_psf and not self.training:  # Training would learn to invert the filter.
            output = remove_axial_banding(output, upsampled)
        return functional.interpolate(output, scale_factor=self.upsampling_factor, mode="bilinear")

    def _back_project(self, views: Tensor) -> Tensor:
        return self._to_blocks(self.projector.back_project(views))

    def _to_blocks(self, planes: Tensor) -> Tensor:
        planes = resize_depth(planes, self.depth_count * self.subdivisions**2)
        return torch.unflatten(planes, 1, (self.depth_count // 2, -1)).transpose(1, 2)


def _to_planes(volume: Tensor) -> Tensor:
    """Convert the block layout to the projector's, (N, Z · voxels per bin, Y, X)."""
    return volume.transpose(1, 2).flatten(1, 2)
