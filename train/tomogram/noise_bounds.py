"""A tomogram's noise spectrum for fine-tuning, and two alternative noise models that validation also tests.

The baseline network's residual implies a second spectrum. One alternative is biased towards it, so a network that only
passes more or less of its input must reduce the error by more than the estimate's uncertainty. The other omits
undersampling artifacts, so removing power that was assumed and not measured does not improve the score.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from jvs.runtime.arrays import Array
from jvs.train.core.network import Network
from jvs.train.tomogram import noise, teacher
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.half_detection import has_alternate_tilt_halves
from jvs.train.tomogram.noise import NoiseEstimate, compute_cross_power, smooth_spectrum
from jvs.train.tomogram.undersampling import estimate_artifact_weight

_FRAME_METHOD, _TILT_METHOD = "the difference of frame halves", "bounded by halves of alternate tilts"
_MAX_BIAS_FACTOR = 1.25
"""Limits the ratio between the biased alternative and the estimate, at every frequency."""
_MAX_COVERAGE = 4
"""Patches that cover a small volume more than this many times add no information."""


@dataclass(frozen=True)
class NoiseBounds:
    estimate: NoiseEstimate
    alternative_ratios: tuple[Array, Array]
    """Each alternative model's power divided by the estimate's, on the same grid."""
    is_half_difference: bool
    """Whether (even - odd) / 2 is a sample of the estimated noise."""


def estimate_noise_bounds(tomograms: list[Tomogram], baseline: Network, use_halves: bool) -> list[NoiseBounds]:
    """Estimate and log each tomogram's bounds, for fine-tuning `baseline`."""
    bounds = []
    for tomogram in tqdm(tomograms, "estimating noise", disable=None, delay=2):
        max_count = math.ceil(_MAX_COVERAGE * math.prod(tomogram.shape) / math.prod(teacher.PATCH_SHAPE))
        patch_count = min(max_count, teacher.get_patch_count(tomograms))
        bounds.append(_estimate_bounds(tomogram, baseline, use_halves, patch_count))
        teacher.log_noise_estimate(tomogram, bounds[-1].estimate)
    return bounds


def _estimate_bounds(tomogram: Tomogram, baseline: Network, use_halves: bool, patch_count: int) -> NoiseBounds:
    patches = teacher.draw_valid_patches(tomogram, patch_count)
    noisy = np.stack([patch.noisy for patch in patches])
    denoised = teacher.denoise_patches(baseline, tomogram, noisy)
    total_power = compute_cross_power(noisy, noisy)
    residual_power = noise.estimate_residual_power(noisy, denoised, total_power)

    estimate = noise.estimate_noise(noisy, lambda _: denoised, tomogram.params.axes)
    # Where the signal is weak, an error of a few percent would train the network to pass that much raw noise.
    is_weak = noise.RADIAL_FREQUENCY > noise.SIGNAL_CUTOFF_ACROSS
    power = np.where(is_weak, estimate.power.clip(residual_power, total_power), estimate.power)
    if use_halves:
        differences = np.stack([np.asarray(patch.difference) for patch in patches])
        difference_power = compute_cross_power(differences, differences)
        if has_alternate_tilt_halves(tomogram):  # at high frequencies they differ by all of a thick specimen's signal
            power = np.where(smooth_spectrum(difference_power) < smooth_spectrum(power), difference_power, power)
            estimate = replace(estimate, method=_TILT_METHOD, reliability_warning=None)
        else:
            power, estimate = difference_power, replace(estimate, method=_FRAME_METHOD, reliability_warning=None)
    # No estimate includes undersampling artifacts. The bundled model removes them, so thick volumes use its residual.
    smooth_residual = smooth_spectrum(residual_power)
    artifact_power = estimate_artifact_weight(tomogram.shape[0]) * (smooth_residual - smooth_spectrum(power)).clip(0)
    power = (power + artifact_power).astype(np.float32)

    floor = noise.POWER_FLOOR * total_power.mean()
    biased = ((smooth_residual + floor) / (smooth_spectrum(power) + floor)).clip(1 / _MAX_BIAS_FACTOR, _MAX_BIAS_FACTOR)
    ratios = biased, 1 - artifact_power / (power + floor)
    estimate = replace(estimate, power=power, variance_fraction=float(power.mean() / total_power.mean()))
    return NoiseBounds(estimate, ratios, estimate.method == _FRAME_METHOD and not artifact_power.any())
