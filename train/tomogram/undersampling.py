"""Undersampling artifacts: streaks from distant objects along the beam, which a self-supervised loss treats as signal.

A tilt step θ fully samples a specimen of thickness T up to a frequency of 1 / Tθ across the tilt axis. Above that
limit, the correctly localised fraction of the signal falls as 1 / frequency, and the rest is artifact.
"""

import numpy as np
import torch
from torch import Tensor

_TILT_STEP = 0.08
"""In radians: a typical 3°, times 1.5 for the longer path through a tilted slab."""
_DEPTH_RANGE = (96, 192)
"""In voxels. Between these depths, the sampling limit falls through the band in which molecules have contrast."""


def estimate_artifact_weight(depth: int) -> float:
    """Return 0 for a volume too thin for artifacts at the scale of molecules, rising linearly to 1 with `depth`."""
    return float(np.interp(depth, _DEPTH_RANGE, (0, 1)))


def compute_frequencies(volumes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the frequencies across and along the tilt axis, on the real FFT grid of (..., Z, Y, X) `volumes`."""
    depth, height, width = volumes.shape[-3:]
    kz, ky = (torch.fft.fftfreq(length, device=volumes.device) for length in (depth, height))
    return torch.hypot(kz[:, None, None], torch.fft.rfftfreq(width, device=volumes.device)), ky[:, None]


def compute_sampled_fraction(frequency_across: Tensor, depth: Tensor) -> Tensor:
    """Return the correctly localised fraction of the signal, for a specimen that is `depth` voxels thick."""
    return 1 / (frequency_across * depth * _TILT_STEP).clamp_min(1)
