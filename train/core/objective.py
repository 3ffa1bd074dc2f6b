"""The interface between a training method and the training loop."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jvs.runtime.arrays import Array
from jvs.train.core.network import Network

Batch = dict[str, Tensor]
SEED_KEY = "seed"
"""The key of the batch entry that seeds random sampling on the device."""


def draw_seed(rng: Generator) -> Array:
    """Return a batch's seed from the step's generator, so that a resumed run matches an uninterrupted one."""
    return np.array(rng.integers(np.iinfo(np.int64).max))


def create_device_generator(batch: Batch) -> torch.Generator:
    """Return a generator on the batch's device, seeded from the batch."""
    return torch.Generator(batch[SEED_KEY].device).manual_seed(int(batch[SEED_KEY]))


class Objective(Protocol):
    def sample_batch(self, rng: Generator) -> Mapping[str, Array | Tensor]:
        """Sample one step's data, on several threads if there is a GPU. `compute_loss` applies noise and flips."""

    def compute_loss(self, network: Callable[..., Tensor], batch: Batch) -> Tensor:
        """Return the scalar to minimise. `batch` is the result of `sample_batch`, as tensors on the device."""

    def validate(self, network: Network) -> tuple[float, dict[str, Array]]:
        """Return the validation loss on held-out data, and (Y, X) preview images keyed by title.

        `network` is the copy that is saved, so any calibration of its weights belongs here.
        """
