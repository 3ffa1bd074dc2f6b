"""Fixed postprocessing of the refined volume, which preserves dim cells and suppresses periodic artifacts.

Stored networks are rebuilt from the constants below, so changing any of them changes their output.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jvs.runtime.tasks.lightfield.offset import NORMALISED_MEAN
from jvs.train.lightfield.networks.solver import MIN_VOXEL_VALUE

_HAZE_FRACTION, _HAZE_RADIUS = 0.2, 8
"""The dim threshold is this fraction of the maximum, over all depths, within this radius in bins."""
_MIN_DIM_THRESHOLD, MAX_DIM_THRESHOLD = 0.75 * NORMALISED_MEAN, 3.5 * NORMALISED_MEAN
_TRANSITION_WIDTH = 3 / 14
"""The width of the sigmoid around the dim threshold, relative to that threshold."""
_NOTCH_TAPS = np.array([1, -6, 15, 44, 15, -6, 1]) / 64
"""The gain is 0 at the Nyquist frequency, and almost 1 at much lower frequencies."""
_SHARPENING_TAPS = np.array([-1, 6, -1]) / 4
"""Compensates for the blur of the notch filter and of the upsampling to pixels."""
_CHECKERBOARD_TAPS = np.convolve(_NOTCH_TAPS, _SHARPENING_TAPS).tolist()


def compute_dim_threshold(baseline: Tensor) -> Tensor:
    """Return (N, 1, 1, Y, X) for the Richardson-Lucy volume `baseline`, (N, voxels per block, Z / 2, Y, X)."""
    max_projection = baseline.mean(1).amax(1, keepdim=True)
    local_max = functional.max_pool2d(max_projection, 2 * _HAZE_RADIUS + 1, stride=1, padding=_HAZE_RADIUS)
    return (_HAZE_FRACTION * local_max[:, None]).clamp(_MIN_DIM_THRESHOLD, MAX_DIM_THRESHOLD)


def restore_dim_signal(refined: Tensor, baseline: Tensor, threshold: Tensor | float) -> Tensor:
    """In blocks below `threshold`, add back the signal that refinement removed from the Richardson-Lucy `baseline`.

    Refinement learns to remove the haze around bright objects, and cannot reliably distinguish dim objects from it.
    That acts as a threshold, which would exaggerate small changes in a cell's brightness.
    """
    baseline_mean, refined_mean = baseline.mean(1, keepdim=True), refined.mean(1, keepdim=True)
    weight = torch.sigmoid((1 - torch.maximum(baseline_mean, refined_mean).detach() / threshold) / _TRANSITION_WIDTH)
    return refined + baseline / (baseline_mean + MIN_VOXEL_VALUE) * (weight * torch.relu(baseline_mean - refined_mean))


def remove_checkerboard(volume: Tensor) -> Tensor:
    """Filter (N, Z, Y, X). A bin's voxels are separate output channels, whose differences the views cannot detect."""
    slice_count, radius = volume.shape[1], len(_CHECKERBOARD_TAPS) // 2
    x_taps = volume.new_tensor(_CHECKERBOARD_TAPS).repeat(slice_count, 1, 1, 1)
    filtered = functional.pad(volume, [radius] * 4, mode="replicate")
    for taps in (x_taps, x_taps.transpose(2, 3)):
        filtered = functional.conv2d(filtered, taps, groups=slice_count)
    return torch.relu(filtered)


def remove_axial_banding(refined: Tensor, baseline: Tensor) -> Tensor:
    """Smooth the ratio of `refined` to `baseline` along Z, and keep the detail of `baseline`. Both are (N, Z, Y, X).

    The views barely constrain the axial Nyquist frequency. With a sharp but inexact PSF, such as a computed lenslet
    PSF, refinement produces alternating slices that resemble membranes.
    """

    def smooth_along_z(volume: Tensor) -> Tensor:
        padded = torch.cat([volume[:, :1], volume, volume[:, -1:]], dim=1)
        return padded[:, :-2] + 2 * volume + padded[:, 2:]

    return smooth_along_z(refined) * (baseline / smooth_along_z(baseline))
