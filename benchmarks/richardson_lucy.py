"""Richardson-Lucy deconvolution, the classical light-field baseline, on the same FFT projector as training."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from jvs.train.evaluate.metrics import compute_psnr
from jvs.train.lightfield.projector import FftProjector


def generate_estimates(views: Tensor, projector: FftProjector) -> Iterator[Tensor]:
    """Yield the volume after each iteration. `views` must have no camera offset."""
    views = views.clamp_min(0)
    epsilon = 1e-6 * float(views.max())
    sensitivity = projector.back_project(torch.ones_like(views))
    sensitivity = 1 / sensitivity.clamp_min(1e-4 * float(sensitivity.max()))
    volume = torch.full_like(sensitivity, float(views.mean()))
    while True:
        ratio = views / projector.project(volume).clamp_min(epsilon)
        volume = projector.back_project(ratio).clamp_min_(0).mul_(sensitivity).mul_(volume)
        yield volume


def run_richardson_lucy(iteration_count, views, projector):
    """Return the volume after `iteration_count` iterations. Input and output are NumPy arrays."""
    return next(islice(generate_estimates(torch.from_numpy(views), projector), iteration_count - 1, None)).numpy()


def find_best_iteration(views, projector, truth):
    """Return (PSNR, iteration, volume) at the PSNR's peak. Stopping by the ground truth favours Richardson-Lucy."""
    best = (0, 0, None)
    for iteration, volume in enumerate(islice(generate_estimates(torch.from_numpy(views), projector), 400), 1):
        if iteration % 2 == 0:
            if (score := compute_psnr(volume.numpy(), truth)) < best[0]:
                break
            best = score, iteration, volume.numpy()
    return best
