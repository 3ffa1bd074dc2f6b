"""View-to-view training: a volume reconstructed from some views must predict the others, whose noise is independent."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.runtime.results.preview import compute_max_projections
from jvs.runtime.tasks.lightfield.offset import NORMALISED_MEAN
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.devices import DistributedContext
from jvs.train.core.network import Network
from jvs.train.core.objective import Batch
from jvs.train.lightfield.data import TrainingFrame, select_spaced_indices
from jvs.train.lightfield.networks.guided import GuidedNet
from jvs.train.lightfield.networks.solver import RichardsonLucy
from jvs.train.lightfield.networks.v2v3d import V2v3dNet
from jvs.train.lightfield.phantoms import PhantomSampler, apply_exposure
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf
from jvs.train.lightfield.stencils import select_solver_bin_size

_PAPER_CROP_SIZE = 128
_BATCH_SIZE = 2
"""For the fast preset. On a CPU, torch selects a much slower 3D convolution for a single small crop."""
_VALIDATION_CROP_COUNT, _VALIDATION_PHANTOM_COUNT = 4, 6
_CANDIDATES_PER_VALIDATION_CROP = 3
"""The brightest candidate is used, so that a sparse specimen is not validated on empty crops."""
_MAX_EXPOSURE_FRAME_COUNT = 16
_VIEWS_PER_HELD_OUT_VIEW = 5
_VIEW_LOSS_WEIGHT = 4
"""The view error is mostly noise, so this weight equalises the gradients of the view loss and the phantom loss."""
_ERROR_FLOOR = 1e-4
"""Keeps the logarithm finite on a dark crop."""
_BASELINE_LOSS_WEIGHT = 0.003
"""For the distance from the Richardson-Lucy volume. It is negligible wherever the views constrain the volume."""
_RELATIVE_LOSS_WEIGHT, _WINDOW_SHAPE, _LOCAL_MEAN_FLOOR = 0.3, (1, 8, 8), NORMALISED_MEAN / 2
"""The relative loss divides the squared error by the volume's mean in each window, plus the floor."""
_TRACE_LOSS_WEIGHT, _TRACE_REGION_SHAPE = 12, (4, 16, 16)
"""The shape, in voxels, is about that of a cell body."""
_TRACE_FLOOR = NORMALISED_MEAN / 8
"""Added to both terms of a region's gain, so that regions too dim to measure contribute little."""
_BACKGROUND_HISTOGRAM_BINS = 64


class ViewObjective(ABC):
    """Samples crops of the user's frames, and computes the reprojection residual of a volume."""

    def __init__(
        self, frames: list[TrainingFrame], psf: Psf, network: Network, device: torch.device, size: int, border: int
    ) -> None:
        self.frames, self.gain, self.view_count, self.device = frames, network.gain, len(psf.kernels), device
        min_shape = np.min([frame.volume.shape[1:] for frame in frames], axis=0)
        self.crop_shape = tuple(int(length) for length in np.minimum(size, min_shape) // network.step * network.step)
        self.projector, self.view_bin_size = FftProjector.from_psf(psf, self.crop_shape, device), psf.view_bin_size
        # The loss excludes the border, up to half of each axis, because it receives signal from outside the crop.
        borders = [min(border, length // 4) for length in self.crop_shape]
        rows, columns = (slice(width, length - width) for width, length in zip(borders, self.crop_shape))
        self.valid_region = (..., rows, columns)
        rng = np.random.default_rng(0)
        self.validation_crops = [self._sample_bright_crop(rng) for _ in range(_VALIDATION_CROP_COUNT)]

    def sample_crop(self, rng: Generator) -> Array:
        """Return a normalised (views, Y, X) crop at a random position in a random frame."""
        frame = self.frames[rng.integers(len(self.frames))]
        step = self.view_bin_size
        top, left = step * rng.integers(np.subtract(frame.volume.shape[1:], self.crop_shape) // step + 1)
        return frame.read_crop(int(top), int(left), *self.crop_shape)

    def _sample_bright_crop(self, rng: Generator) -> Array:
        return max((self.sample_crop(rng) for _ in range(_CANDIDATES_PER_VALIDATION_CROP)), key=np.mean)

    def compute_residual(self, volume: Tensor, views: Tensor, view_indices: list[int]) -> Tensor:
        """Return the projection of `volume` (N, Z, Y, X) minus `views` (N, views, Y, X), within `valid_region`."""
        with torch.autocast(views.device.type, enabled=False):
            projected = self.projector.project(volume.float(), view_indices) * self.gain
        return (projected - views[:, view_indices])[self.valid_region]

    @abstractmethod
    def compute_validation_loss(self, network: Callable[..., Tensor]) -> float:
        """The validation data is the same at every checkpoint."""

    def validate(self, network: Network) -> tuple[float, dict[str, Array]]:
        views = self.validation_crops[0]
        with create_runtime_model(network, mixed_precision=True) as model:
            volume = model.run_normalised(views)
        images = {f"volume {name}": image for name, image in compute_max_projections(ArrayVolume(volume)).items()}
        return self.compute_validation_loss(network), {"first view": views[0], **images}


class FastObjective(ViewObjective):
    """View-to-view loss on the user's frames, with a few random views held out per step.

    That loss cannot constrain the projection's null space, so `phantom_fraction` of the steps are supervised on
    phantoms with the same PSF and noise level. If it is 0, the null space is regularised towards Richardson-Lucy.
    """

    def __init__(
        self,
        frames: list[TrainingFrame],
        psf: Psf,
        network: Network,
        device: torch.device,
        phantoms: PhantomSampler,
        phantom_fraction: float,
    ) -> None:
        self.is_solver_shared = isinstance(network, GuidedNet)
        solver = (
            network.solver
            if isinstance(network, GuidedNet)
            else RichardsonLucy(psf.kernels, select_solver_bin_size(psf))
        )
        self.solver = solver.to(device)
        super().__init__(frames, psf, network, device, phantoms.frame_size, border=self.solver.bin_size)
        self.phantoms, self.phantom_fraction = phantoms, phantom_fraction
        indices = select_spaced_indices(len(frames), _MAX_EXPOSURE_FRAME_COUNT)
        self.exposures = [frames[index].measure_exposure(psf.view_bin_size) for index in indices]
        rng, crops = np.random.default_rng(1), self.validation_crops
        self.validation_batches = [self._make_view_batch(crops[i::_BATCH_SIZE], rng) for i in range(_BATCH_SIZE)]
        for _ in range(_VALIDATION_PHANTOM_COUNT if phantom_fraction > 0 else 0):
            self.validation_batches.append(self._sample_phantom_batch(rng, is_held_out=True))

    def _make_view_batch(self, crops: list[Array], rng: Generator) -> dict[str, Array]:
        """Held-out views get weight 0, and the others are scaled so that the mean weight is 1."""
        held_out = rng.choice(self.view_count, max(1, self.view_count // _VIEWS_PER_HELD_OUT_VIEW), replace=False)
        view_weights = np.full(self.view_count, self.view_count / (self.view_count - len(held_out)), np.float32)
        view_weights[held_out] = 0
        return {"views": np.stack(crops), "weights": view_weights}

    def _sample_phantom_batch(self, rng: Generator, is_held_out: bool = False) -> dict[str, Array]:
        return self.phantoms.sample_batch(self.exposures[rng.integers(len(self.exposures))], rng, is_held_out)

    def sample_batch(self, rng: Generator) -> dict[str, Array]:
        if rng.random() < self.phantom_fraction:
            return self._sample_phantom_batch(rng)
        return self._make_view_batch([self.sample_crop(rng) for _ in range(_BATCH_SIZE)], rng)

    def compute_loss(self, network: Callable[..., Tensor], batch: Batch) -> Tensor:
        """The loss is the logarithm of the error, so that scenes with small and large errors have equal weight."""
        if "scene" in batch:
            views, target = apply_exposure(batch)
            volume = network(views).float() * self.gain
            volume_loss = _compute_volume_loss(volume, target)
            return volume_loss + _TRACE_LOSS_WEIGHT * _compute_trace_loss(volume, target, batch["active"])
        views, weights = batch["views"], batch["weights"]
        baseline, stray_light = solution = self.solver(self.solver.bin_views(views), weights)
        volume = (network(views, weights, solution) if self.is_solver_shared else network(views, weights)).float()
        target = views - functional.interpolate(stray_light, scale_factor=self.solver.bin_size, mode="bilinear")
        held_out = (weights == 0).nonzero().flatten().tolist()
        error = _average_per_sample(self.compute_residual(volume, target, held_out).square())
        if not self.phantom_fraction:
            deviation = volume * self.gain - self.solver.upsample_volume(baseline, self.solver.bin_size)
            error = error + _BASELINE_LOSS_WEIGHT * _average_per_sample(deviation.square())
        return _VIEW_LOSS_WEIGHT * torch.log(error + _ERROR_FLOOR).mean()

    def compute_validation_loss(self, network: Callable[..., Tensor]) -> float:
        losses = []
        with DistributedContext(self.device).autocast():
            for arrays in self.validation_batches:
                batch = {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}
                losses.append(float(self.compute_loss(network, batch)))
        return float(np.mean(losses))


def _compute_volume_loss(volume: Tensor, target: Tensor) -> Tensor:
    """Blend the absolute and the relative squared error of (N, Z, Y, X). The latter gives weight to dim regions."""
    error = (volume - target).square()
    local_mean = functional.avg_pool3d(volume.detach(), _WINDOW_SHAPE, ceil_mode=True)  # `target` would add bias
    relative_error = functional.avg_pool3d(error, _WINDOW_SHAPE, ceil_mode=True) / (local_mean + _LOCAL_MEAN_FLOOR)
    absolute, relative = (torch.log(_average_per_sample(x) + _ERROR_FLOOR).mean() for x in (error, relative_error))
    return torch.lerp(absolute, relative, _RELATIVE_LOSS_WEIGHT)


def _compute_trace_loss(volumes: Tensor, targets: Tensor, active: Tensor) -> Tensor:
    """Penalise a change in the gain from `targets` to `volumes` as the objects in `active` (Z, Y, X) brighten.

    The minimum-MSE estimate attenuates dim objects, and therefore overstates an increase in brightness.
    """

    def pool_regions(values: Tensor) -> Tensor:
        region_shape = list(map(min, _TRACE_REGION_SHAPE, values.shape[1:]))
        return functional.avg_pool3d(values[:, None], region_shape, ceil_mode=True)[:, 0]

    mean, mean_square = pool_regions(torch.stack([active, active.square()])) + _ERROR_FLOOR**2
    actual, expected = (pool_regions(x.clamp_min(0) * active) / mean + _TRACE_FLOOR for x in (volumes, targets))
    log_gain_before, log_gain_after = (actual / expected).log()
    occupancy = mean.square() / mean_square
    loss: Tensor = (occupancy * (log_gain_after - log_gain_before).square()).sum() / (occupancy.sum() + 1)
    return loss


def _average_per_sample(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)


@dataclass(frozen=True)
class LossWeights:
    """The weights of V2V3D's loss terms, relative to the MSE. The defaults are the published ones."""

    fft: float = 0.5
    negative: float = 1e-3
    crosstalk: float = 0.01
    smooth: float = 1e-3


def _estimate_background(views: Array) -> float:
    """Return the mode of the view-averaged image's values below its mean."""
    image = views.mean(axis=0)
    counts, bin_edges = np.histogram(image[image <= image.mean()], _BACKGROUND_HISTOGRAM_BINS)
    mode_index = counts.argmax()
    return float(bin_edges[mode_index : mode_index + 2].mean())


class PaperObjective(ViewObjective):
    """Compares each branch's volume with the other branch's views."""

    def __init__(
        self, frames: list[TrainingFrame], psf: Psf, network: V2v3dNet, device: torch.device, weights: LossWeights
    ) -> None:
        super().__init__(frames, psf, network, device, _PAPER_CROP_SIZE, psf.kernels.shape[-1] // 2)
        self.weights, self.has_learned_fusion = weights, network.fusion == "learned"
        self.opposite_views = network.view_subsets[::-1]
        self.target_views = self.opposite_views if network.architecture["view_to_view"] else network.input_views

    def sample_batch(self, rng: Generator) -> dict[str, Array]:
        views = self.sample_crop(rng)
        return {"views": views[None], "background": np.array(_estimate_background(views), np.float32)}

    def compute_loss(self, network: Callable[..., Tensor], batch: Batch) -> Tensor:
        views, weights = batch["views"], self.weights
        *branch_volumes, fused = network(views, return_branches=True).float()
        terms = []
        if self.has_learned_fusion:
            terms.append(self.compute_residual(fused, views, list(range(self.view_count))).square().mean())
        for volume, view_indices in zip(branch_volumes, self.target_views):
            residual, scaled_volume = self.compute_residual(volume, views, view_indices), volume * self.gain
            terms += [
                residual.square().mean(),
                # The published FFT and sum are unnormalised. These terms have their scale at any crop size.
                weights.fft * _PAPER_CROP_SIZE * torch.fft.fft2(residual, norm="ortho").abs().mean(),
                weights.negative * _PAPER_CROP_SIZE**2 * torch.relu(-volume).sum(1).mean(),
                weights.crosstalk * torch.relu(batch["background"] - scaled_volume).mean(),
                weights.smooth * scaled_volume.diff(2, dim=1).abs().sum() / scaled_volume.numel(),
            ]
        return torch.stack(terms).sum()

    def compute_validation_loss(self, network: Callable[..., Tensor]) -> float:
        errors = []
        for crop in self.validation_crops:
            views = torch.from_numpy(crop).to(self.device)[None]
            for volume, view_indices in zip(network(views, return_branches=True), self.opposite_views):
                errors.append(self.compute_residual(volume, views, view_indices).square().mean())
        return float(torch.stack(errors).mean())
