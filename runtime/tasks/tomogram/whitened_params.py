"""Parameter estimation for whitened networks: axis order, contrast sign, whitening kernels and blend weights.

It runs once per frame. The graph does the per-voxel work, and receives the estimates as auxiliary inputs.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from jvs.runtime.arrays import Array, Shape, get_region_shape
from jvs.runtime.settings import AXIS_INDEX_BY_NAME, Options
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.tomogram.axes import detect_axis_order
from jvs.runtime.tasks.tomogram.input_weight import estimate_input_weight
from jvs.runtime.tasks.tomogram.kernels import KERNEL_LENGTH, KERNEL_RANK, factorise_kernel
from jvs.runtime.tasks.tomogram.noise_level import measure_noise_level
from jvs.runtime.tasks.tomogram.sample import TomogramSample, sample_tomogram
from jvs.runtime.tasks.tomogram.skewness import SKEWNESS_BLOCK_LENGTH, SkewnessTest, measure_skewness
from jvs.runtime.tasks.tomogram.spectrum import estimate_power_spectrum, estimate_robust_std, remove_linear_trend
from jvs.runtime.tasks.tomogram.variance_heterogeneity import (
    estimate_passthrough_weight,
    measure_variance_heterogeneity,
)
from jvs.runtime.tasks.tomogram.whitening import WhiteningFilter
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.sampling import select_sample_regions

# ONNX input names.
WHITENING_KERNEL, INVERSE_WHITENING_KERNEL, CONTRAST_GAIN, BLEND_WEIGHTS = "whiten", "colour", "contrast", "shares"
WHITENING_FACTORS, INVERSE_WHITENING_FACTORS, NOISE_LEVEL = "whiten_factors", "colour_factors", "noise_level"
AUXILIARY_INPUT_SHAPES: dict[str, Shape] = {
    WHITENING_KERNEL: (1, KERNEL_LENGTH, KERNEL_LENGTH, KERNEL_LENGTH),
    INVERSE_WHITENING_KERNEL: (1, KERNEL_LENGTH, KERNEL_LENGTH, KERNEL_LENGTH),
    CONTRAST_GAIN: (1, 1),
    BLEND_WEIGHTS: (1, 2),  # the network's weight against a wide blur, then the input's weight against both
    WHITENING_FACTORS: (1, KERNEL_RANK, KERNEL_LENGTH + 1, KERNEL_LENGTH),  # see `factorise_kernel`
    INVERSE_WHITENING_FACTORS: (1, KERNEL_RANK, KERNEL_LENGTH + 1, KERNEL_LENGTH),
    NOISE_LEVEL: (1, 1),
}
_MAX_SPECTRUM_BLOCK_COUNT = 32
_MAX_BLOCK_STD_RATIO = 1.7
"""A block whose std exceeds this multiple of the lower quartile contains gold, a bubble or a grid bar's edge."""
_MIN_RELATIVE_STD = 0.02
"""The lower bound of the within-block std, relative to the volume's. It is 0 in a mask or a ramp."""
_MAX_SKEWNESS_BLOCK_COUNT = 192
"""50 million voxels. The limit is reached only if no specimen is detected earlier."""
_CLEAN_INPUT_OVERSHOOT = 0.3
"""The relative excess contrast of a restored noise-free volume, whose signal whitening amplifies to noise level."""
_MIN_WARNING_WEIGHT = 0.1


class TomogramStatistics:
    """Lazily computed statistics of one frame. Without `has_local_gain`, they are those that stored models expect."""

    def __init__(
        self, volume: Volume, has_local_gain: bool = True, max_block_count: int = _MAX_SKEWNESS_BLOCK_COUNT
    ) -> None:
        self.volume, self._has_local_gain, self._max_block_count = volume, has_local_gain, max_block_count
        self.sample = sample_tomogram(volume, detect_masks=has_local_gain)

    @cached_property
    def block_normalisation(self) -> tuple[PreprocessingParams, Array, Array]:
        """The result of `estimate_block_normalisation`. The volume must not be constant."""
        return estimate_block_normalisation(self.sample)

    @cached_property
    def skewness_test(self) -> SkewnessTest:
        return measure_skewness(self._read_skewness_blocks(), math.prod(get_region_shape(self.sample.content_region)))

    @cached_property
    def input_weight(self) -> float:
        """The weight of the input in a denoised output."""
        _, blocks, valid_mask = self.block_normalisation
        if self._has_local_gain:
            return estimate_input_weight(blocks, valid_mask, self.skewness_test.specimen_confidence)
        return estimate_passthrough_weight(blocks, self.skewness_test.specimen_confidence)

    def _read_skewness_blocks(self) -> Iterator[tuple[Array, Array | None]]:
        """Yield normalised blocks that are at least 10% valid, with their valid masks if a mask was detected."""
        sample, params = self.sample, self.block_normalisation[0]
        shape, origin = get_region_shape(sample.content_region), [span.start for span in sample.content_region]
        for region in select_sample_regions(shape, self._max_block_count, origin, SKEWNESS_BLOCK_LENGTH):
            voxels = self.volume.read(region)
            block = params.normalise(voxels)
            if (valid_mask := sample.compute_valid_mask(voxels[None])) is not None:
                if valid_mask.mean() < 0.1:
                    continue
                block[~valid_mask[0]] = block[valid_mask[0]].mean()
            yield block, valid_mask[0] if valid_mask is not None and sample.mask_detector else None


def estimate_whitened_params(
    volume: Volume, options: Options, is_restoring: bool = False, is_low_rank: bool = True, has_local_gain: bool = True
) -> PreprocessingParams:
    """Return the parameters for a network that runs on the volume's native grid."""
    return compute_params(TomogramStatistics(volume, has_local_gain), options, is_restoring, is_low_rank)


def compute_params(
    statistics: TomogramStatistics, options: Options, is_restoring: bool, is_low_rank: bool = True
) -> PreprocessingParams:
    """Return parameters that make density positive and the axis order (beam, tilt axis, third axis)."""
    if statistics.sample.zscore_params.scale == 0:
        return statistics.sample.zscore_params
    params, blocks, valid_mask = statistics.block_normalisation
    power = estimate_power_spectrum(blocks)
    beam_axis, tilt_axis = AXIS_INDEX_BY_NAME.get(options.beam_axis), AXIS_INDEX_BY_NAME.get(options.tilt_axis)
    axes = detect_axis_order(power, blocks.shape[1:], beam_axis, tilt_axis)
    filters = WhiteningFilter.from_power_spectrum(power.transpose(axes), is_low_rank)

    confidence = statistics.skewness_test.specimen_confidence
    is_bright = statistics.skewness_test.is_bright if options.contrast == "auto" else options.contrast == "bright"
    input_weight, contrast_gain = statistics.input_weight, filters.contrast_gain
    if is_restoring:  # a noise-free volume also has a missing wedge, so the input is never blended in
        input_weight, contrast_gain = 0.0, contrast_gain * (1 - _CLEAN_INPUT_OVERSHOOT * input_weight)

    inputs = {
        WHITENING_KERNEL: filters.kernel,
        INVERSE_WHITENING_KERNEL: filters.inverse_kernel,
        CONTRAST_GAIN: np.array(contrast_gain),
        BLEND_WEIGHTS: np.array([confidence, input_weight]),
        NOISE_LEVEL: np.array(measure_noise_level(blocks, valid_mask)),
    }
    if is_low_rank:
        inputs[WHITENING_FACTORS] = factorise_kernel(filters.kernel)
        inputs[INVERSE_WHITENING_FACTORS] = factorise_kernel(filters.inverse_kernel)
    axis_names = list(AXIS_INDEX_BY_NAME)
    return replace(
        params,
        scale=params.scale if is_bright else -params.scale,
        auxiliary_inputs={
            name: value.reshape(AUXILIARY_INPUT_SHAPES[name]).astype(np.float32) for name, value in inputs.items()
        },
        axes=axes,
        estimates={
            "contrast": "bright" if is_bright else "dark",
            "beam_axis": axis_names[axes[0]],
            "tilt_axis": axis_names[axes[1]],
            "specimen": round(confidence, 2),
        },
        warnings=tuple(_generate_blend_warnings((1 - input_weight) * (1 - confidence), input_weight)),
    )


def estimate_block_normalisation(sample: TomogramSample) -> tuple[PreprocessingParams, Array, Array]:
    """Return parameters scaled by the within-block std, a subset of the blocks, and their valid mask.

    Gradients and grid bars do not inflate that std. The blocks are detrended and have a robust variance of 1, with
    masked voxels counted as zeros.
    """
    indices = sample.find_most_valid_blocks()
    indices = indices[:: math.ceil(len(indices) / _MAX_SPECTRUM_BLOCK_COUNT)]
    blocks, valid_mask = sample.blocks[indices], sample.valid_mask if sample.mask_detector else None
    valid_mask = np.ones(blocks.shape, bool) if valid_mask is None else valid_mask[indices]
    mean = float(np.median(blocks.mean(axis=(1, 2, 3))))
    blocks = np.stack([remove_linear_trend(block) for block in blocks])
    block_stds = blocks.std(axis=(1, 2, 3))
    is_inlier = block_stds <= _MAX_BLOCK_STD_RATIO * np.quantile(block_stds, 1 / 4)
    # If the low-variance blocks contain stationary noise, they alone determine the scale.
    if not is_inlier.all() and blocks[is_inlier].any() and not measure_variance_heterogeneity(blocks[is_inlier]):
        blocks, valid_mask = blocks[is_inlier], valid_mask[is_inlier]
    std, params = max(estimate_robust_std(blocks), _MIN_RELATIVE_STD), sample.zscore_params
    scale = std * params.scale / math.sqrt(np.count_nonzero(valid_mask) / valid_mask.size)
    return replace(params, offset=params.offset + mean * params.scale, scale=scale), blocks / std, valid_mask


def _generate_blend_warnings(blur_weight: float, input_weight: float) -> Iterator[str]:
    if blur_weight >= _MIN_WARNING_WEIGHT:
        yield f"specimen confidence is low, so {blur_weight:.0%} of the result is a wide blur of the input"
    if input_weight >= _MIN_WARNING_WEIGHT:
        yield f"the input has little noise or is already smoothed, so {input_weight:.0%} of the result is the input"
