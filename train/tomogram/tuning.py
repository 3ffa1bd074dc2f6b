"""Fine-tuning, with a validation score that keeps the baseline weights unless others are significantly better."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy import fft, special
from torch import Tensor

from jvs.runtime.arrays import Array
from jvs.train.core.devices import DistributedContext
from jvs.train.core.network import Network
from jvs.train.core.objective import Batch
from jvs.train.tomogram.data import Patch, Tomogram
from jvs.train.tomogram.noise import resample_spectrum
from jvs.train.tomogram.noise_bounds import estimate_noise_bounds
from jvs.train.tomogram.ops import apply_filter, crop_border
from jvs.train.tomogram.recorruption import RecorruptionObjective
from jvs.train.tomogram.undersampling import compute_frequencies, compute_sampled_fraction

_PATCH_LENGTH = 48  # as in the pretraining of the bundled models
_CUTOFF_FREQUENCY = 0.3
"""In cycles per voxel. Above it the target is the baseline's output, since noise would train only a grid pattern."""
_FINITE_DIFFERENCE_STEP = 0.1
"""The multiple of a noise sample that is added to the input to measure how much noise a network passes."""
CONFIDENCE_LEVEL = 0.999
"""For each checkpoint's gain (reduction in squared error). It is high because a run tests about ten checkpoints."""
_MIN_GAIN = 0.1
"""As a fraction of the noise power that the baseline passes, which is less than its total error."""


class FineTuningObjective(RecorruptionObjective):
    """Recorruption at each patch's local noise level, which corrects the baseline only at reliable frequencies.

    The baseline scores 0. Other weights score below 0 only if their gain is statistically significant.
    """

    validation_length = _PATCH_LENGTH

    def __init__(
        self,
        tomograms: list[Tomogram],
        baseline: Network,
        batch_size: int,
        use_halves: bool,
        context: DistributedContext,
    ) -> None:
        self._baseline = copy.deepcopy(baseline).eval()
        context.move_network(self._baseline)
        self._bounds = bounds = estimate_noise_bounds(tomograms, self._baseline, use_halves)
        noises = None if all(each.is_half_difference for each in bounds) else [each.estimate for each in bounds]
        super().__init__(tomograms, baseline, batch_size, noises, _PATCH_LENGTH)
        self._baseline_cache: dict[int, Tensor] = {}

    def get_noise_amplitude(self, index: int, patch: Patch) -> Array:
        local_gain = self._bounds[index].estimate.measure_local_gain(crop_border(patch.noisy, self.input_context))
        return super().get_noise_amplitude(index, patch) * local_gain

    def make_extra_arrays(self, index: int, patch: Patch) -> dict[str, Array]:
        depth = np.full((1, 1, 1), self.tomograms[index].shape[0], np.float32)
        return super().make_extra_arrays(index, patch) | {"depth": depth}

    def prepare_batch(self, batch: Batch) -> Batch:
        """Blend each target with the baseline's output, weighting each frequency by the reliability of the data."""
        prepared = super().prepare_batch(batch)
        with torch.no_grad():
            baseline_output = self.run_network(self._baseline, prepared["input"], prepared)
        across, along = compute_frequencies(baseline_output)
        rolloff = 1 + (torch.hypot(across, along) / _CUTOFF_FREQUENCY) ** 4
        frequency_weight = compute_sampled_fraction(across, torch.cat([batch["depth"]] * 2)) / rolloff
        correction = apply_filter((prepared["target"] - baseline_output) * prepared["weight"], frequency_weight)
        return prepared | {"target": baseline_output + correction}

    def compute_score(self, network: Network) -> float:
        """Return `_MIN_GAIN` minus the gain's lower confidence bound under the least favourable noise model."""
        if all(map(torch.equal, network.parameters(), self._baseline.parameters())):
            return 0.0
        rows = np.array(list(self._measure_octant_gains(network)))
        if len(rows) < 2 or rows[:, 0].mean() <= 0:
            return _MIN_GAIN
        passed_noise, gains = rows[:, 0], rows[:, 1:]
        t_value = special.stdtrit(len(gains) - 1, CONFIDENCE_LEVEL)
        lower_bounds = gains.mean(axis=0) - t_value * gains.std(axis=0, ddof=1) / math.sqrt(len(gains))
        return _MIN_GAIN - float(lower_bounds.min() / passed_noise.mean())

    def _measure_octant_gains(self, network: Network) -> Iterator[list[float]]:
        """Yield, per octant of a validation region, the noise that the baseline passes and each noise model's gain.

        A change d in the output reduces the squared error by 2 d·(truth - baseline) - d². By Stein's lemma,
        d·(truth - baseline) equals d·(noisy - baseline) minus the noise that d passes.
        """
        for batch_index, (index, batch, draw_white_noise) in enumerate(self.iterate_validation_batches(network)):
            if self._bounds[index].estimate.reliability_warning:
                continue
            z = self.draw_noise(batch, draw_white_noise)
            if batch_index not in self._baseline_cache:
                self._baseline_cache[batch_index] = self._compute_output_and_derivative(self._baseline, z, batch)
            baseline = self._baseline_cache[batch_index]
            change = self._compute_output_and_derivative(network, z, batch) - baseline
            # Squared, since dense objects such as gold cause disproportionately strong streaks.
            frequency_weight = compute_sampled_fraction(compute_frequencies(change)[0], batch["depth"]) ** 2
            weighted_change, weighted_derivative = apply_filter(change, frequency_weight)
            noisy, noise = (crop_border(each, self.input_context)[0] for each in (batch["noisy"], z))
            noises = torch.cat([noise, *(_rescale_noise(noise, r) for r in self._bounds[index].alternative_ratios)])
            gains = 2 * (weighted_change * (noisy - baseline[0]) - weighted_derivative * noises) - change[0].square()
            yield from _sum_octants(torch.cat([noise * baseline[1], gains]), batch["weight"][0, 0])

    def _compute_output_and_derivative(self, network: Network, z: Tensor, batch: Batch) -> Tensor:
        """Return (2, 1, Z, Y, X): the output for a batch of one, and its directional derivative along `z`."""
        inputs = torch.cat([batch["noisy"], batch["noisy"] + _FINITE_DIFFERENCE_STEP * z])
        auxiliary_inputs = {name: torch.cat([batch[name]] * 2) for name in self.auxiliary_names}
        output, perturbed = self.run_network(network, inputs, auxiliary_inputs)
        return torch.stack([output, (perturbed - output) / _FINITE_DIFFERENCE_STEP])


def _rescale_noise(noise: Tensor, power_ratio: Array) -> Tensor:
    """Filter (..., Z, Y, X) `noise` with `power_ratio`, on the grid of GRID_SHAPE, as the frequency response."""
    depth, height, width = noise.shape[-3:]
    gain = resample_spectrum(power_ratio, [fft.fftfreq(depth), fft.fftfreq(height), fft.rfftfreq(width)])
    return apply_filter(noise, torch.from_numpy(gain).to(noise))


def _sum_octants(values: Tensor, weight: Tensor) -> Iterator[list[float]]:
    """Yield the sums of (N, Z, Y, X) `values` where `weight` is positive, for each octant about their centroid."""
    coordinates = weight.nonzero()
    is_upper = (coordinates > coordinates.float().mean(dim=0)).long()
    octants = 4 * is_upper[:, 0] + 2 * is_upper[:, 1] + is_upper[:, 2]
    selected = values[:, weight > 0]
    for octant in octants.unique():
        yield selected[:, octants == octant].sum(dim=1).tolist()
