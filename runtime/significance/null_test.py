"""Calibrates a threshold on a model's features, from sampled blocks and their phase-randomised surrogates."""

import math

import numpy as np
from numpy.random import Generator

from jvs.runtime.arrays import (
    Array,
    Region,
    count_voxels,
    format_shape,
    get_region_shape,
    intersect_regions,
    make_full_region,
    to_local_region,
)
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.model import Model
from jvs.runtime.settings import Options
from jvs.runtime.significance.clusters import SAFETY_FACTOR, Clusters, select_min_mass
from jvs.runtime.significance.contrast import BIN_SIZE, compute_contrast, resize_nearest
from jvs.runtime.significance.specimen import WINDOW_SIGMA, SpecimenDetector, compute_max_noise_fraction
from jvs.runtime.significance.surrogates import generate_surrogate, limit_contrast_std
from jvs.runtime.tasks.preprocessing import NormalisedVolume
from jvs.runtime.tasks.tomogram.task import TomogramTask
from jvs.runtime.tasks.tomogram.whitened_params import TomogramStatistics
from jvs.runtime.volumes.base import ArrayVolume, Volume
from jvs.runtime.volumes.cropping import CroppedVolume
from jvs.runtime.volumes.resampling import DownsampledVolume
from jvs.runtime.volumes.sampling import select_sample_regions

_BLOCK_LENGTH, _MAX_BLOCK_COUNT = 96, 16
"""A volume with fewer blocks gets several surrogates of each, up to `_MAX_SURROGATE_COUNT`."""
_MAX_SURROGATE_COUNT = 4
_CLUSTER_LEVEL_STDS = 4.5  # of the null contrast; at a lower level, neighbouring ribosomes merge
_FACE_WEIGHT, _FACE_TAPER_BINS = 0.5, 6
"""Mirror padding doubles the noise variance at a face, so the contrast there is multiplied by a lower weight."""
_SPECIMEN_CONTEXT = 2 * WINDOW_SIGMA * BIN_SIZE  # in voxels of the network's grid, on each side of a region
_MIN_NULL_STD = 1e-6  # normalised; the contrast of a noise-free surrogate consists of rounding errors


class NullTest:
    """The significance thresholds for one model, input and options. Their cost does not depend on the input's size.

    Surrogates have the input's whole spectrum. A crowded specimen supplies much of that power itself, so where the
    input is skewed a lower threshold applies, from surrogates without the power that the skewness proves is not noise.

    Surrogates run with the real input's preprocessing parameters: with their own, no specimen would be detected, and
    they would only be blurred. "Network values" are normalised, and are on the grid on which the network runs.
    """

    def __init__(self, model: Model, volume: Volume, options: Options | None = None) -> None:
        if not isinstance(model.task, TomogramTask):
            raise UsageError(f"the null test needs a tomogram model, and {model.name} is not one")
        if volume.frame_count != 1:
            raise UsageError(f"the null test needs a single volume, not a series of {volume.frame_count} frames")
        self._model, self._options = model, options or Options()
        model.task.validate_options(self._options)
        params = next(model.task.estimate_frame_params(volume, self._options))
        if params.scale == 0:
            raise JvsError("the null test needs an input with noise, but the input is constant")
        self._transform = params.transform
        self._params = self._transform.network_params if self._transform else params
        self.shape = self._transform.shape if self._transform else volume.shape
        """The shape of the grid on which the network runs."""
        self._input_shape = volume.shape
        self.downsampling = float((math.prod(volume.shape) / math.prod(self.shape)) ** (1 / 3))
        self._source = self._apply_transform(volume)
        statistics = TomogramStatistics(self._source)
        contrast = params.estimates.get("contrast")
        is_bright = contrast == "bright" if contrast else statistics.skewness_test.is_bright
        self.scale = self._params.scale * (params.scale if self._transform else 1)
        """Converts a difference of network values to the input's units."""
        self._density_sign = 1 if is_bright == (self.scale > 0) else -1
        self._regions = self._select_regions(statistics.sample.content_region)
        inputs = [self._read_input(region) for region in self._regions]
        self._contrasts = [self._compute_contrast(self._run_model(values) + offset) for values, offset in inputs]

        rng, blocks = np.random.default_rng(0), [values for values, _ in inputs]
        null_inputs, null_contrasts = [], []
        for surrogate in (generate_surrogate(block, rng) for block in blocks * _count_surrogates(len(blocks))):
            null_inputs.append(self._compute_input_contrast(ArrayVolume(surrogate)))
            null_contrasts.append(self._compute_contrast(self._run_model(surrogate)))
        self._null_std = max(_MIN_NULL_STD, math.sqrt(np.mean([np.mean(each**2) for each in null_contrasts])))
        self._detector = SpecimenDetector.from_null_contrasts(null_inputs)
        self.min_mass = self._select_min_mass(self._contrasts, null_contrasts, SAFETY_FACTOR)
        """Of a significant cluster: its contrast above `outline_contrast`, in null stds, summed over its bins."""
        self.specimen_min_mass = min(self.min_mass, self._select_specimen_min_mass(blocks, rng))
        """The same where the input is significantly skewed."""
        self.outline_contrast = _CLUSTER_LEVEL_STDS * self._null_std * abs(self.scale)
        """The contrast at the boundary of a cluster, in the input's units."""
        self.max_null_contrast = max(float(each.max()) for each in null_contrasts) * abs(self.scale)
        """The highest contrast in the surrogates' results, in the input's units."""

    def find_features(self, result: Array, region: Region | None = None) -> tuple[Clusters, Array]:
        """Return the significant clusters of a result or of its `region`, and its binned contrast in input units."""
        region = region or make_full_region(self._input_shape)
        if result.shape != get_region_shape(region):
            expected = format_shape(get_region_shape(region))
            raise UsageError(f"result must have the region's shape, {expected}, not {format_shape(result.shape)}")
        volume: Volume = ArrayVolume(result)
        if self._transform:
            volume = NormalisedVolume(volume, self._transform.input_params)
            contrast = compute_contrast(volume, self.downsampling) / np.float32(self._params.scale)
        else:
            contrast = compute_contrast(NormalisedVolume(volume, self._params))
        contrast = self._weight_contrast(contrast)
        features = self._select_features(contrast, tuple(map(_scale_span, region, self._input_shape, self.shape)))
        return features, contrast * np.float32(abs(self.scale))

    def outline_features(self, result: Array, region: Region | None = None) -> Array:
        """Return the boolean mask of the significant clusters of a result, or of its `region`."""
        return resize_nearest(self.find_features(result, region)[0].create_mask(), result.shape)

    def outline_network_values(self, values: Array, region: Region | None) -> Array:
        """The same for network values: those of `region` of the network's grid or, if it is None, of a null result."""
        return resize_nearest(self._select_features(self._compute_contrast(values), region).create_mask(), values.shape)

    def read_network_values(self, result: Volume, region: Region) -> Array:
        """Return `region` of the network's grid from a whole `result`."""
        return self._params.normalise(self._apply_transform(result).read(region))

    def compute_null_result(self, region: Region, rng: Generator) -> Array:
        """Return the model's result, as network values, for a surrogate of `region` of the network's grid."""
        return self._run_model(generate_surrogate(self._read_input(region)[0], rng))

    def measure_reproduction_error(self, result: Volume) -> float:
        """Return the median relative RMS difference in contrast between a whole `result` and the recomputed blocks."""
        errors = []
        for region, expected in zip(self._regions, self._contrasts):
            actual = self._compute_contrast(self.read_network_values(result, region))
            centre = tuple(slice(length // 4, length - length // 4) for length in actual.shape)
            norm = max(self._null_std, math.sqrt(np.mean(expected[centre] ** 2)))
            errors.append(math.sqrt(np.mean((actual - expected)[centre] ** 2)) / norm)
        return float(np.median(errors))

    def _apply_transform(self, volume: Volume) -> Volume:
        if not self._transform:
            return volume
        normalised = NormalisedVolume(volume, self._transform.input_params)
        return normalised if self.shape == volume.shape else DownsampledVolume(normalised, self.shape)

    def _select_regions(self, content_region: Region) -> list[Region]:
        """Align the blocks to the model's `step`, like tiles, so that their results match the whole volume's."""
        shape, origin = get_region_shape(content_region), [span.start for span in content_region]
        steps = self._model.metadata.to_stored_order(self._params.axes).step
        regions = select_sample_regions(shape, _MAX_BLOCK_COUNT, origin, _BLOCK_LENGTH)
        return [tuple(map(_align_span, region, steps)) for region in regions]

    def _read_input(self, region: Region) -> tuple[Array, Array | float]:
        """Return the network's input, and the offset of a soft mask that was subtracted from it, as network values."""
        voxels = self._source.read(region)
        if not (self._transform and self._transform.offset_estimator):
            return self._params.normalise(voxels), 0.0
        offset = self._transform.offset_estimator.estimate_offset(voxels)
        return self._params.normalise(voxels - offset), offset / np.float32(self._params.scale)

    def _select_min_mass(self, contrasts: list[Array], null_contrasts: list[Array], safety_factor: float) -> float:
        masses, null_masses = (
            np.concatenate([self._find_clusters(each).masses for each in group])
            for group in (contrasts, null_contrasts)
        )
        volume_ratio = math.prod(self.shape) / (len(contrasts) * count_voxels(self._regions[0]))
        return select_min_mass(masses, null_masses, len(null_contrasts) / len(contrasts), volume_ratio, safety_factor)

    def _select_specimen_min_mass(self, blocks: list[Array], rng: Generator) -> float:
        """Calibrate on the `blocks` that are skewed. Return infinity if there are none."""
        contrasts, specimen_blocks = [], []
        for block, contrast in zip(blocks, self._contrasts):
            if self._detector.is_specimen_block(input_contrast := self._compute_input_contrast(ArrayVolume(block))):
                contrasts.append(contrast)
                specimen_blocks.append(
                    (block, input_contrast.std() * math.sqrt(compute_max_noise_fraction(input_contrast)))
                )
        if not contrasts:
            return math.inf
        surrogates = (
            limit_contrast_std(generate_surrogate(block, rng), max_std)
            for block, max_std in specimen_blocks * _count_surrogates(len(contrasts))
        )
        null_contrasts = [self._compute_contrast(self._run_model(surrogate)) for surrogate in surrogates]
        return self._select_min_mass(contrasts, null_contrasts, 1)  # `max_std` is already an overestimate

    def _select_features(self, contrast: Array, region: Region | None) -> Clusters:
        """`contrast` covers `region` of the network's grid, or is that of a null result if `region` is None."""
        clusters = self._find_clusters(contrast)
        is_significant = clusters.masses >= self.min_mass
        is_candidate = ~is_significant & (clusters.masses >= self.specimen_min_mass)
        if region and is_candidate.any():
            is_significant |= is_candidate & (clusters.compute_means(self._locate_specimen(region, contrast)) > 0.5)
        return clusters.select_components(is_significant)

    def _locate_specimen(self, region: Region, contrast: Array) -> Array:
        """Return the specimen mask on the bins of `contrast`, which covers `region` of the network's grid."""
        padded = tuple(slice(span.start - _SPECIMEN_CONTEXT, span.stop + _SPECIMEN_CONTEXT) for span in region)
        context = intersect_regions(padded, make_full_region(self.shape))
        volume = NormalisedVolume(CroppedVolume(self._source, context), self._params)
        mask = self._detector.create_mask(self._compute_input_contrast(volume))
        bins = tuple(map(_scale_span, to_local_region(region, context), volume.shape, mask.shape))
        return resize_nearest(mask[bins], contrast.shape)

    def _compute_input_contrast(self, volume: Volume) -> Array:
        """Return the contrast of network values with density positive, and without the taper."""
        return compute_contrast(volume) * np.float32(self._density_sign)

    def _run_model(self, values: Array) -> Array:
        axes, strength = self._params.axes, np.float32(self._options.strength)
        output = self._model.run_normalised(values.transpose(axes), self._params.auxiliary_inputs)
        return strength * output.transpose(np.argsort(axes)) + (1 - strength) * values

    def _compute_contrast(self, values: Array) -> Array:
        return self._weight_contrast(compute_contrast(ArrayVolume(values)))

    def _weight_contrast(self, contrast: Array) -> Array:
        """Make density positive, and taper the faces, in place."""
        contrast *= self._density_sign
        grids: tuple[Array, ...] = np.indices(contrast.shape, np.float32, sparse=True)
        for indices in grids:
            distances = np.minimum(indices, indices.size - 1 - indices)
            contrast *= np.minimum(1, _FACE_WEIGHT + (1 - _FACE_WEIGHT) * distances / _FACE_TAPER_BINS)
        return contrast

    def _find_clusters(self, contrast: Array) -> Clusters:
        return Clusters.from_excess(contrast / self._null_std - _CLUSTER_LEVEL_STDS)


def _align_span(span: slice, step: int) -> slice:
    return slice(span.start - span.start % step, span.stop - span.start % step)


def _count_surrogates(block_count: int) -> int:
    """Return the number of surrogates of each block."""
    return min(_MAX_SURROGATE_COUNT, _MAX_BLOCK_COUNT // block_count)


def _scale_span(span: slice, length: int, new_length: int) -> slice:
    """Return the span that covers `span` after its axis is resampled from `length` to `new_length`."""
    return slice(span.start * new_length // length, -(-span.stop * new_length // length))
