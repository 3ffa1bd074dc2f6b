"""Selects the grid on which the network runs: the native one, or a coarser one near the training voxel size.

A header's voxel size is often unset, or that of the unbinned tilt series, so it is validated against the data. Skewness
is highest in the band that matches the size of molecules, and far lower if the voxels are several times too small.
"""

import math
from dataclasses import replace

from jvs.runtime.settings import MODEL_VOXEL_SIZE, Options
from jvs.runtime.tasks.base import format_voxel_size_warning
from jvs.runtime.tasks.preprocessing import HostTransform, NormalisedVolume, PreprocessingParams
from jvs.runtime.tasks.tomogram.whitened_params import TomogramStatistics, compute_params
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.resampling import DownsampledVolume

# Sizes are voxel sizes in Å, and factors are downsampling factors.
_MAX_DOWNSAMPLED_SIZE = 8.5
_MIN_FACTOR = 1.4  # below it, downsampling takes more time than it saves
_MIN_HEADER_SIZE = 1.01  # many programs write 1 for an unknown size
_MAX_UNBINNED_SIZE = 4.0
_MAX_SKEWNESS_RATIO, _MAX_UNBINNED_SKEWNESS_RATIO = 0.7, 0.3
"""Finer-grid over coarse-grid skewness. The second is for the native grid, if the header size may be unbinned."""
_MAX_COMPARED_RATIO = 2.5  # between the voxel sizes of two compared grids; beyond it, skewness passes its maximum
_MIN_TRAINED_SIZE, _MAX_TRAINED_SIZE = 5, 22
_MAX_COARSE_BLOCK_COUNT = 24  # for the skewness test, where each coarse block reads many times its voxel count
_MIN_COARSE_LENGTH = 16
_MAX_INPUT_WEIGHT = 0.5  # a volume with less noise has detail that downsampling would remove


def estimate_params_at_model_scale(volume: Volume, options: Options, is_restoring: bool = False) -> PreprocessingParams:
    """Return the parameters of one frame, with a `transform` if its voxels are too small or its mask leaves a step."""
    native = TomogramStatistics(volume)
    if native.sample.zscore_params.scale == 0:
        return native.sample.zscore_params
    header_size = max(volume.geometry.voxel_size or [0])
    if options.voxel_size:
        coarse = _measure_coarse_grid(native, _get_downsampling_factor(options.voxel_size))
    else:
        coarse = _confirm_header_size(native, header_size)
    size_warnings = [] if coarse else _get_voxel_size_warnings(header_size, options.voxel_size)
    statistics = coarse or native
    if not coarse and native.sample.offset_estimator:
        statistics = TomogramStatistics(_normalise_volume(native))
    params = compute_params(statistics, options, is_restoring)
    params = replace(params, warnings=(*size_warnings, *params.warnings))
    if statistics is native:
        return params
    shape, sample, estimates = statistics.volume.shape, statistics.sample, params.estimates
    if coarse:
        estimates = estimates | {"downsampling": round((math.prod(volume.shape) / math.prod(shape)) ** (1 / 3), 2)}
    network_params = replace(params, fill_value=None) if sample.offset_estimator else params
    transform = HostTransform(_normalise_volume(native).params, shape, sample.offset_estimator, network_params)
    return replace(native.sample.zscore_params, estimates=estimates, warnings=params.warnings, transform=transform)


def _normalise_volume(native: TomogramStatistics) -> NormalisedVolume:
    """Keep the fill value if the mask leaves a step: replacing it next to a soft edge would create a second edge."""
    params, has_step = native.sample.zscore_params, native.sample.offset_estimator is not None
    return NormalisedVolume(native.volume, replace(params, fill_value=None) if has_step else params)


def _get_downsampling_factor(voxel_size: float) -> float:
    return 1.0 if voxel_size > _MAX_DOWNSAMPLED_SIZE else max(_MIN_FACTOR, MODEL_VOXEL_SIZE / voxel_size)


def _confirm_header_size(native: TomogramStatistics, header_size: float) -> TomogramStatistics | None:
    """Return the coarse grid for `header_size`, if its skewness is clearly above that of finer grids.

    With no size in the header, nothing is downsampled: a noisy specimen has the same skewness as small voxels.
    """
    if header_size < _MIN_HEADER_SIZE or native.input_weight > _MAX_INPUT_WEIGHT:
        return None
    factor = _get_downsampling_factor(header_size)
    if not (coarse := _measure_coarse_grid(native, factor)):
        return None
    skewness = coarse.skewness_test.skewness
    max_ratio = _MAX_UNBINNED_SKEWNESS_RATIO if header_size < _MAX_UNBINNED_SIZE else _MAX_SKEWNESS_RATIO
    if native.skewness_test.skewness >= max_ratio * skewness:
        return None
    finer = _measure_coarse_grid(native, max(1, factor / _MAX_COMPARED_RATIO))
    return None if finer and finer.skewness_test.skewness >= _MAX_SKEWNESS_RATIO * skewness else coarse


def _measure_coarse_grid(native: TomogramStatistics, factor: float) -> TomogramStatistics | None:
    """Return None if `factor` is 1, or if the coarse grid is constant or has under `_MIN_COARSE_LENGTH`³ voxels."""
    shape = tuple(math.ceil(length / factor) for length in native.volume.shape)
    if factor == 1 or math.prod(shape) < _MIN_COARSE_LENGTH**3:
        return None
    volume = DownsampledVolume(_normalise_volume(native), shape)
    statistics = TomogramStatistics(volume, max_block_count=_MAX_COARSE_BLOCK_COUNT)
    return statistics if statistics.sample.zscore_params.scale else None


def _get_voxel_size_warnings(header_size: float, user_size: float | None) -> list[str]:
    """Return a warning for a volume that runs on its native grid, if its voxel size is outside the training range."""
    size = user_size or header_size
    if size > _MAX_TRAINED_SIZE:
        return [format_voxel_size_warning(size, MODEL_VOXEL_SIZE)]
    if not user_size and _MIN_HEADER_SIZE > size > 0:
        advice = f"if the true one is {_MAX_DOWNSAMPLED_SIZE} Å or less, pass --voxel-size"
        return [f"the header's voxel size of {size:.4g} Å is ignored; {advice}"]
    if not user_size and 0 < size < _MIN_TRAINED_SIZE:
        return [f"the data do not confirm the header's voxel size of {size:.4g} Å; if it is correct, pass --voxel-size"]
    return []
