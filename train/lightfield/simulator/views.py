"""Simulates a light-field frame and its ground truth."""

import numpy as np
import torch

from jvs.runtime.arrays import Array, Shape
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf
from jvs.train.lightfield.simulator.tissue import make_tissue


def simulate_lightfield(
    psf: Psf,
    shape: Shape,
    scene: str = "mixed",
    photons: float = 30,
    read_noise: float = 1.5,
    offset: float = 0,
    seed: int = 0,
) -> tuple[Array, Array]:
    """Return a volume (Z, Y, X), and its views (views, Y, X) with Poisson and read noise, both in photons.

    `shape` is (Y, X). `photons` is the expected count in the brightest pixel of the views.
    """
    rng = np.random.default_rng([seed, 9])
    volume = make_tissue((psf.kernels.shape[1], *shape), scene, rng, psf.aspect)
    views = FftProjector(psf.kernels, shape).project(torch.from_numpy(volume)).numpy().clip(0)
    gain = np.float32(photons / (views.max() or 1))
    counts = rng.poisson(views * gain) + rng.normal(offset, read_noise, views.shape)
    return volume * gain, counts.astype(np.float32)
