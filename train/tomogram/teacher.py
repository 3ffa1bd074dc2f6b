"""Estimates the noise of each training tomogram, with the bundled model as the teacher for non-separable noise."""

import logging
from functools import partial

import numpy as np
from tqdm import tqdm

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.tasks import get_task
from jvs.runtime.tasks.tomogram.whitened_params import BLEND_WEIGHTS
from jvs.train.core.backend import create_model_metadata, create_runtime_model
from jvs.train.core.devices import DistributedContext
from jvs.train.core.network import Network
from jvs.train.tomogram.data import Patch, Tomogram
from jvs.train.tomogram.networks import registry
from jvs.train.tomogram.noise import NoiseEstimate, estimate_noise

log = logging.getLogger("jvs")
PATCH_SHAPE = (56, 56, 56)  # holds eight overlapping windows of GRID_SHAPE
_PATCH_COUNT, _REDUCED_PATCH_COUNT, _LARGE_DATASET_SIZE = 24, 8, 10
"""Per tomogram. A large dataset uses fewer: its estimation errors average out, and start-up would be slow."""
_MIN_RELATIVE_VALID_FRACTION = 0.97
"""Relative to the most valid patch. The edges of fill values in other patches would distort the spectrum."""


def estimate_noise_spectra(tomograms: list[Tomogram], context: DistributedContext) -> list[NoiseEstimate]:
    """Estimate and log each tomogram's noise."""
    teacher = registry.load_network(BUNDLED_DENOISING_MODEL).eval()
    context.move_network(teacher)
    estimates = []
    for tomogram in tqdm(tomograms, "estimating noise", disable=None, delay=2):
        patches = np.stack([patch.noisy for patch in draw_valid_patches(tomogram, get_patch_count(tomograms))])
        estimates.append(estimate_noise(patches, partial(denoise_patches, teacher, tomogram), tomogram.params.axes))
        log_noise_estimate(tomogram, estimates[-1])
    return estimates


def log_noise_estimate(tomogram: Tomogram, estimate: NoiseEstimate) -> None:
    percentage = 100 * estimate.variance_fraction
    log.info("%s: noise is %.0f%% of the variance; spectrum: %s", tomogram.label, percentage, estimate.method)
    if estimate.reliability_warning:
        log.warning("%s: the noise estimate is not reliable: %s", tomogram.label, estimate.reliability_warning)


def get_patch_count(tomograms: list[Tomogram]) -> int:
    return _PATCH_COUNT if len(tomograms) < _LARGE_DATASET_SIZE else _REDUCED_PATCH_COUNT


def draw_valid_patches(tomogram: Tomogram, count: int, shape: Shape = PATCH_SHAPE) -> list[Patch]:
    """Draw `count` patches, and return those with nearly the highest fraction of valid voxels."""
    rng = np.random.default_rng(0)
    patches = [tomogram.draw_patch(shape, rng)[1] for _ in range(count)]
    min_fraction = _MIN_RELATIVE_VALID_FRACTION * max(patch.valid_mask.mean() for patch in patches)
    return [patch for patch in patches if patch.valid_mask.mean() >= min_fraction]


def denoise_patches(teacher: Network, tomogram: Tomogram, patches: Array) -> Array:
    """Run a `WhitenedNet` on each patch, converting to and from its own normalisation and axis order."""
    source, target = tomogram.params, get_task(create_model_metadata(teacher)).estimate_direct_params(tomogram.volume)
    gain, shift = source.scale / target.scale, (source.offset - target.offset) / target.scale
    order = [source.axes.index(axis) for axis in target.axes]
    # The estimate needs the network's own output, so the input's passthrough weight is set to 0.
    blend_weights = target.auxiliary_inputs[BLEND_WEIGHTS] * np.array([1, 0], np.float32)
    auxiliary_inputs = target.auxiliary_inputs | {BLEND_WEIGHTS: blend_weights}
    with create_runtime_model(teacher, mixed_precision=True) as model:
        outputs = (model.run_normalised((patch * gain + shift).transpose(order), auxiliary_inputs) for patch in patches)
        return np.stack([(output.transpose(np.argsort(order)) - shift) / gain for output in outputs])
