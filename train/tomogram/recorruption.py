"""Recorrupted-to-Recorrupted training: one noisy patch gives an input and a target with uncorrelated noise."""

import numpy as np
import torch
from torch import Tensor

from jvs.runtime.arrays import Array
from jvs.train.core.network import Network
from jvs.train.core.objective import Batch
from jvs.train.tomogram.data import Patch, Tomogram
from jvs.train.tomogram.noise import GRID_LENGTH, NoiseEstimate
from jvs.train.tomogram.ops import apply_filter, crop_border
from jvs.train.tomogram.patches import NoiseSampler, PatchObjective
from jvs.train.tomogram.spectrum_sharpening import FINE_GRID_SHAPE, compute_sharpened_amplitude
from jvs.train.tomogram.teacher import get_patch_count

ALPHA = 0.3
"""The input has 9% more noise power than at inference. A smaller α would make the target far noisier."""


class RecorruptionObjective(PatchObjective):
    """Maps y + αz to y - z/α, whose noises are uncorrelated if z has the spectrum of y's noise (Pang et al., 2021).

    z is drawn from `noises` or, if that is None, is (even - odd) / 2. The latter is Noise2Noise: at α = 1 the pair is
    the two halves, and a smaller α brings the input closer to the full-dose volume used at inference.
    """

    def __init__(
        self,
        tomograms: list[Tomogram],
        network: Network,
        batch_size: int,
        noises: list[NoiseEstimate] | None,
        patch_length: int = GRID_LENGTH,
    ) -> None:
        super().__init__(tomograms, network, patch_length, batch_size)
        patch_count, pairs = get_patch_count(tomograms), zip(tomograms, noises or ())
        self._amplitudes = [compute_sharpened_amplitude(each, noise.power, patch_count) for each, noise in pairs]

    def get_noise_amplitude(self, index: int, patch: Patch) -> Array:
        return self._amplitudes[index]

    def make_extra_arrays(self, index: int, patch: Patch) -> dict[str, Array]:
        if self._amplitudes:
            indices = [each % period for each, period in zip(patch.source_indices, FINE_GRID_SHAPE)]
            return {"amplitude": self.get_noise_amplitude(index, patch), "indices": np.concatenate(indices)}
        assert patch.difference is not None
        return {"difference": patch.difference}

    def draw_noise(self, batch: Batch, draw_white_noise: NoiseSampler) -> Tensor:
        """Return z, mirrored wherever the patch is. Synthetic noise has a period longer than the receptive field."""
        if not self._amplitudes:
            return batch["difference"]
        noisy, samples = batch["noisy"], []
        noises = apply_filter(draw_white_noise((len(noisy), 1, *FINE_GRID_SHAPE)), batch["amplitude"])
        for noise, indices in zip(noises, batch["indices"]):
            planes, rows, columns = indices[0].split(noisy.shape[2:])
            samples.append(noise[..., columns][..., rows, :][:, planes])
        return torch.stack(samples) * (noisy != 0)  # fill values have no noise

    def make_pairs(self, batch: Batch, draw_white_noise: NoiseSampler) -> list[tuple[Tensor, Tensor]]:
        """Use both z and -z, which cancels most of the variance that z adds to the gradient."""
        noisy, z = batch["noisy"], self.draw_noise(batch, draw_white_noise)
        inner, inner_z = crop_border(noisy, self.input_context), crop_border(z, self.input_context)
        return [(noisy.add(z, alpha=sign * ALPHA), inner - sign * inner_z / ALPHA) for sign in (1, -1)]
