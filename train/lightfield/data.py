"""Training frames from the user's views, and estimation of their brightness and noise."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from jvs.runtime.arrays import Array, format_shape
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.offset import estimate_view_params
from jvs.runtime.tasks.lightfield.residual import estimate_noise_power, get_central_region
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import Volume
from jvs.train.lightfield.psf import Psf

_MAX_FRAMES_PER_SERIES = 256
"""Each is read in full once, to estimate its normalisation."""
_MIN_VIEW_SIZE = 16
EXPOSURE_CROP_SIZE = 512
"""The maximum edge length of the crops in which noise is measured, in pixels."""
PEAK_QUANTILE = 0.999
"""Defines the peak signal robustly against hot pixels."""
_SIGNAL_WINDOW_SHAPE = (1, 5, 5)
_SIGNAL_LEVEL_COUNT = 40
_VARIANCE_FLOOR = 0.1
"""Relative to the mean variance. Stops the darkest levels, whose variance may be near 0, from dominating the fit."""


@dataclass(frozen=True)
class TrainingFrame:
    """The views (views, Y, X) of one time point. Crops are read from disk on demand, and normalised."""

    volume: Volume
    params: PreprocessingParams

    def read_crop(self, top: int, left: int, height: int, width: int) -> Array:
        region = (slice(0, self.volume.shape[0]), slice(top, top + height), slice(left, left + width))
        return self.params.normalise(self.volume.read(region))

    def measure_exposure(self, view_bin_size: int) -> "ExposureParams":
        """Return the exposure at which independent pixels would have this frame's noise after binning."""
        views = self.params.normalise(self.volume.read(get_central_region(self.volume, EXPOSURE_CROP_SIZE)))
        exposure, pixel_count = measure_exposure(views[:, ::view_bin_size, ::view_bin_size]), view_bin_size**2
        return ExposureParams(exposure.peak, pixel_count * exposure.shot_gain, pixel_count * exposure.read_variance)


def select_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices from 0 to `length` - 1."""
    return sorted(set(np.linspace(0, length - 1, max_count).astype(int).tolist()))


def validate_views(stack: Volume, psf: Psf, min_edge_length: int) -> None:
    psf_view_count = len(psf.kernels)
    view_count, min_size = stack.shape[0] // stack.frame_count, max(_MIN_VIEW_SIZE * psf.view_bin_size, min_edge_length)
    if view_count == 1:
        raise JvsError(f"found 1 image, but the PSF has {psf_view_count} views; a raw frame needs --optics")
    if view_count != psf_view_count:
        raise JvsError(f"the stack has {view_count} views, but the PSF has {psf_view_count}")
    if min(stack.shape[1:]) < min_size:
        raise JvsError(f"the views are {format_shape(stack.shape[1:])} pixels; the minimum edge length is {min_size}")


def list_training_frames(stack: Volume, offset: float) -> list[TrainingFrame]:
    """Return evenly spaced frames of `stack`, except those without signal."""
    volumes = map(stack.get_frame, select_spaced_indices(stack.frame_count, _MAX_FRAMES_PER_SERIES))
    frames = [
        TrainingFrame(volume, params) for volume in volumes if (params := estimate_view_params(volume, offset)).scale
    ]
    if not frames:
        raise JvsError(f"the views have no signal: every sampled pixel equals the camera offset, {offset:.4g}")
    return frames


@dataclass(frozen=True)
class ExposureParams:
    """A frame's brightness and noise, in normalised units: variance = `shot_gain` · mean + `read_variance`."""

    peak: float
    shot_gain: float
    read_variance: float


def measure_exposure(views: Array) -> ExposureParams:
    """Fit the high-frequency variance of `views` (views, Y, X) as a linear function of the local mean."""
    local_mean = ndimage.uniform_filter(views, _SIGNAL_WINDOW_SHAPE)
    signal, noise_power = local_mean[:, 1:-1, 1:-1].ravel(), estimate_noise_power(views).ravel()
    groups = np.array_split(np.argsort(signal), _SIGNAL_LEVEL_COUNT)
    means = np.array([signal[group].clip(0).mean() for group in groups])
    variances = np.array([noise_power[group].mean() for group in groups])
    weights = 1 / (variances + _VARIANCE_FLOOR * variances.mean() + 1e-12)
    slope, intercept = np.linalg.lstsq(np.stack([means * weights, weights], 1), variances * weights)[0]
    return ExposureParams(float(np.quantile(local_mean, PEAK_QUANTILE)), max(float(slope), 0), max(float(intercept), 0))
