"""Determines the camera offset once, at the start of training, without mistaking background signal for it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np

from jvs.runtime.arrays import Array, format_shape
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.offset import measure_darkest_level
from jvs.runtime.tasks.lightfield.residual import get_central_region
from jvs.runtime.volumes import open_volume_with_error_context
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.sampling import compute_finite_range
from jvs.train.core.inputs import add_error_context
from jvs.train.lightfield.data import EXPOSURE_CROP_SIZE, measure_exposure, select_spaced_indices

log = logging.getLogger("jvs")
_MAX_AVERAGED_PLANES, _MAX_PIXELS_PER_PLANE = 64, 2**26
"""Limits for a dark or flat file. The pixel count is several times that of any scientific camera."""
_SAMPLED_FRAME_COUNT = 4
_MAX_READ_VARIANCE = 4.0
"""In photons: a read noise of two electrons. A level with no more variance may be free of signal."""
_MAX_BACKGROUND_PER_PEAK = 0.2
"""The largest background that may be attributed to read noise, relative to the peak signal."""
_NEGLIGIBLE_BACKGROUND_PER_READ_STD = 0.1
_MIN_DARK_AREA_FRACTION = 0.05
"""A true dark level covers whole regions, unlike the minimum of a varying background."""
_DEFECT_QUANTILE = 0.01
"""This fraction of a dark frame's pixels, in each tail, may be defective."""
_DARK_TOLERANCE_STDS = 2.0


def read_mean_image(path: Path) -> Array:
    """Return the mean (Y, X) of a file's planes."""
    with open_volume_with_error_context(path) as volume, add_error_context(str(path)):
        return average_planes(volume, select_spaced_indices(volume.shape[0], _MAX_AVERAGED_PLANES))


def average_planes(volume: Volume, indices: Sequence[int]) -> Array:
    """Return the float32 mean (Y, X) of the planes at `indices`. Raises JvsError for NaN or infinity."""
    if math.prod(shape := volume.shape[1:]) > _MAX_PIXELS_PER_PLANE:
        raise JvsError(f"frame shape {format_shape(shape)} exceeds the limit of {_MAX_PIXELS_PER_PLANE:,} pixels")
    image = np.asarray(sum(map(volume.read_plane, indices)) / len(indices), np.float32)
    compute_finite_range(image)
    return image


@dataclass(frozen=True)
class DarkFrameStatistics:
    """The mean and standard deviation of a dark frame's pixels, in camera counts."""

    mean: float
    std: float

    def is_above(self, level: float) -> bool:
        """Whether an input's darkest `level` is so far below `mean` that the camera settings must differ."""
        return level < self.mean - _DARK_TOLERANCE_STDS * self.std


def read_dark_statistics(path: Path) -> DarkFrameStatistics:
    """Outliers are clipped, so that hot pixels affect neither statistic."""
    image = read_mean_image(path)
    clipped = image.clip(*np.quantile(image, (_DEFECT_QUANTILE, 1 - _DEFECT_QUANTILE)))
    return DarkFrameStatistics(float(clipped.mean(dtype=float)), float(clipped.std(dtype=float)))


def estimate_offset_from_views(stacks: Sequence[Volume], dark: DarkFrameStatistics | None) -> float:
    """Return the dark frame's mean, or else the darkest level of `stacks` if its noise shows that it has no signal."""
    (level, area_fraction), stack = min(((measure_darkest_level(stack), stack) for stack in stacks), key=itemgetter(0))
    if dark is None:
        max_background = _estimate_max_background(stack, level, area_fraction)
        log.info("camera offset %.4g, from the darkest regions, whose signal is below %.2g", level, max_background)
        return level
    if dark.is_above(level):
        raise JvsError(
            f"the darkest level of the views, {level:.4g}, is below the dark frame's mean of {dark.mean:.4g}, so the "
            "camera settings differ; pass another --dark, or --offset"
        )
    return dark.mean


def _estimate_max_background(stack: Volume, level: float, area_fraction: float) -> float:
    """Return the signal whose shot noise would explain all the noise at `level`. Raises JvsError if it is large."""
    frames = map(stack.get_frame, select_spaced_indices(stack.frame_count, _SAMPLED_FRAME_COUNT))
    views = np.concatenate([frame.read(get_central_region(frame, EXPOSURE_CROP_SIZE)) for frame in frames])
    exposure = measure_exposure(views - level)
    background = max(level, 0)  # A camera offset is never negative.
    if exposure.shot_gain:
        background = min(background, exposure.read_variance / exposure.shot_gain)
    read_noise_limit = min(_MAX_READ_VARIANCE * exposure.shot_gain, _MAX_BACKGROUND_PER_PEAK * exposure.peak)
    is_true_dark = background <= read_noise_limit and area_fraction >= _MIN_DARK_AREA_FRACTION
    if is_true_dark or background <= _NEGLIGIBLE_BACKGROUND_PER_READ_STD * math.sqrt(exposure.read_variance):
        return background
    raise JvsError(
        f"the camera offset cannot be separated from uniform background: the darkest level is {level:.4g}, of which "
        f"up to {background:.3g} may be signal; pass --dark with a dark frame, or --offset"
    )


def estimate_offset_from_gaps(gap_mean: float, dark: DarkFrameStatistics | None) -> float:
    """Return the dark frame's mean, or else that of the gaps between lenslets, which receive no specimen signal."""
    if dark is None:
        log.info("camera offset %.4g, from the gaps between the lenslets", gap_mean)
        return gap_mean
    if dark.is_above(gap_mean):
        log.warning(
            f"the dark frame's mean, {dark.mean:.4g}, exceeds the level between the lenslets, {gap_mean:.4g}, so the "
            "camera settings differ; using the level between the lenslets as the offset"
        )
        return gap_mean
    return dark.mean
