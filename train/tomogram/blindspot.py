"""The objectives of --method blindspot, which predict each voxel from its neighbours to exclude its own noise."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jvs.runtime.arrays import Array, Region
from jvs.train.core.network import Network
from jvs.train.core.objective import Batch
from jvs.train.tomogram.choices import EdgeLoss
from jvs.train.tomogram.data import Patch, Tomogram
from jvs.train.tomogram.decorrelation import compute_complementary_power, fit_whitening_kernels
from jvs.train.tomogram.edges import apply_bilateral, apply_gaussian, compute_total_variation, detect_edges
from jvs.train.tomogram.networks.jvs import FILTER_RADIUS, STEM_RADIUS, JvsNet
from jvs.train.tomogram.noise import GRID_LENGTH, GRID_SHAPE, NoiseEstimate, compute_amplitude
from jvs.train.tomogram.ops import apply_filter, crop_border
from jvs.train.tomogram.patches import NoiseSampler, PatchObjective, compute_masked_mean

# The JVS paper's loss weights and batch size. With --size paper, 4 * network.step is its patch length of 108.
_NOISY_WEIGHT, _GUIDANCE_WEIGHT, _EDGE_WEIGHT, _VARIATION_WEIGHT = 0.8, 0.5, 0.05, 0.01
_PUBLISHED_PATCH_MULTIPLES, _PUBLISHED_BATCH_SIZE = 4, 2


class PublishedBlindSpotObjective(PatchObjective):
    """The JVS loss: MSE against the noisy patch and against its Gaussian blur, an edge loss, and total variation."""

    def __init__(self, tomograms: list[Tomogram], network: Network, edge_loss: EdgeLoss, edge_threshold: float) -> None:
        super().__init__(tomograms, network, _PUBLISHED_PATCH_MULTIPLES * network.step, _PUBLISHED_BATCH_SIZE)
        self._edge_settings = edge_loss, edge_threshold

    def make_pairs(self, batch: Batch, draw_white_noise: NoiseSampler) -> list[tuple[Tensor, Tensor]]:
        return [(batch["noisy"], crop_border(batch["noisy"], self.input_context))]

    def compute_error(self, output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        error = _NOISY_WEIGHT * (output - target).square()
        error = error + _GUIDANCE_WEIGHT * (output - apply_gaussian(target)).square()
        error = error + _compute_edge_error(output, target, *self._edge_settings)
        return compute_masked_mean(error, weight) + _VARIATION_WEIGHT * compute_total_variation(output)


class WhitenedBlindSpotObjective(PatchObjective):
    """Predicts voxels whose noise has been whitened. The constructor fits the network's filters to `noises`."""

    validation_length = GRID_LENGTH - 2 * STEM_RADIUS
    """Also the patch length. With the stem's context, a patch then fits one noise sample of GRID_SHAPE."""

    def __init__(
        self,
        tomograms: list[Tomogram],
        network: JvsNet,
        batch_size: int,
        noises: list[NoiseEstimate],
        edge_loss: EdgeLoss,
        edge_threshold: float,
    ) -> None:
        super().__init__(tomograms, network, self.validation_length, batch_size)
        self.padding = "zeros"  # mirror padding would leak a voxel into its own receptive field
        self._network, self._noises, self._edge_settings = network, noises, (edge_loss, edge_threshold)
        kernel, inverse = fit_whitening_kernels(np.mean([noise.power for noise in noises], axis=0), FILTER_RADIUS)
        network.whiten.copy_(torch.from_numpy(kernel))
        network.colour.copy_(torch.from_numpy(inverse))
        self._amplitudes = [compute_amplitude(compute_complementary_power(noise.power, kernel)) for noise in noises]

    def draw_region(self, tomogram: Tomogram, rng: Generator) -> Region:
        """Keep the input context inside the volume where it fits, since the filter does not whiten next to a face."""
        region = tomogram.draw_patch(tuple(length + 2 * self.input_context for length in self.patch_shape), rng)[0]
        return tomogram.resize_region(region, self.patch_shape)

    def make_extra_arrays(self, index: int, patch: Patch) -> dict[str, Array]:
        return {"amplitude": self._amplitudes[index] * self._noises[index].measure_local_gain(patch.noisy)}

    def make_pairs(self, batch: Batch, draw_white_noise: NoiseSampler) -> list[tuple[Tensor, Tensor]]:
        # The network's whitening convolution by FFT, which is several times faster. The wrapped part is cropped.
        gain = torch.fft.rfftn(self._network.whiten, batch["noisy"].shape[2:])
        valid = slice(2 * FILTER_RADIUS, None)
        whitened = apply_filter(batch["noisy"], gain)[..., valid, valid, valid]
        complement = apply_filter(draw_white_noise((len(whitened), 1, *GRID_SHAPE)), batch["amplitude"])
        depth, height, width = whitened.shape[2:]
        inputs = whitened + complement[..., :depth, :height, :width]
        return [(inputs, crop_border(inputs, STEM_RADIUS))]

    def run_network(self, network: Callable[..., Tensor], inputs: Tensor, batch: Batch) -> Tensor:
        return network(inputs, is_whitened=True)

    def compute_error(self, output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        error = (output - target).square() + _compute_edge_error(output, target, *self._edge_settings)
        return compute_masked_mean(error, weight)


def _compute_edge_error(output: Tensor, target: Tensor, edge_loss: EdgeLoss, threshold: float) -> Tensor | float:
    if edge_loss == "none":
        return 0.0
    target_edges = detect_edges(apply_bilateral(target), edge_loss, threshold)
    return _EDGE_WEIGHT * (detect_edges(output, edge_loss, threshold) - target_edges).square()
