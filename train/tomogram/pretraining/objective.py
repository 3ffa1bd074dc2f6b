"""Supervised training of the backbone's two outputs, on patches of simulated volumes."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.train.core.network import Network
from jvs.train.core.objective import Batch, Objective
from jvs.train.core.shuffle import depth_to_space, space_to_depth
from jvs.train.tomogram.networks.backbone import BLOCK_VOXELS
from jvs.train.tomogram.networks.whitened import WhitenedNet
from jvs.train.tomogram.pretraining.examples import POOLING_SIZES
from jvs.train.tomogram.pretraining.sample_pool import ExampleSource, SamplePool

VALIDATION_SCENE_COUNT = 24
_OFFSET_OVERSHOOT = 0.12
"""Relative patch offsets are drawn from this far outside [0, 1] and clipped, so that some patches touch each face."""
_HUBER_DELTA = 2.0
"""In multiples of the expected error. Larger errors count linearly, so that gold does not dominate the gradient."""
_LOSS_WEIGHTS = (0.25, 0.45, 0.15, 0.15)  # in the order of `Example.expected_errors`


class DualOutputNet(Network):
    """The backbone alone, from whitened voxels (N, 1, Z + 2, Y + 2, X + 2) to both outputs (N, 2, Z, Y, X)."""

    def __init__(self, network: WhitenedNet) -> None:
        super().__init__()
        self.trunk, self.architecture = network.trunk, network.architecture

    def forward(self, whitened: Tensor) -> Tensor:
        blocks = space_to_depth(whitened, 2).contiguous(memory_format=torch.channels_last_3d)
        outputs = self.trunk(blocks).float().split(BLOCK_VOXELS, dim=1)
        return torch.cat([depth_to_space(output, 2) for output in outputs], dim=1)


class SupervisedObjective(Objective):
    """Each step takes `batch_size` patches from `pool`. Validation scenes come from `source`."""

    def __init__(self, source: ExampleSource, pool: SamplePool, batch_size: int) -> None:
        self._source, self._pool, self._batch_size = source, pool, batch_size
        self._input_length = source.patch_length + 2  # the backbone's input has one more voxel on each side

    def sample_batch(self, rng: Generator) -> Batch:
        examples = self._pool.draw_examples(self._batch_size, self._source.patch_length**3, rng)
        return _stack_patches([(self._draw_patch(volumes, rng), expected) for volumes, expected in examples])

    def compute_loss(self, network: Callable[..., Tensor], batch: Batch) -> Tensor:
        outputs = network(batch["whitened"])
        denoised, restored = ((outputs - batch["targets"]) * batch["weight"]).split(1, dim=1)
        errors = [denoised, restored, *(functional.avg_pool3d(denoised, size) for size in POOLING_SIZES)]
        terms = zip(_LOSS_WEIGHTS, errors, batch["expected_errors"].split(1, dim=1))
        return torch.stack([weight * _compute_huber_loss(error / expected) for weight, error, expected in terms]).sum()

    def validate(self, network: Network) -> tuple[float, dict[str, Array]]:
        """Return the mean error of both outputs, in dB relative to each target's own power."""
        device, scores = next(network.parameters()).device, []
        for volumes, expected in self._validation_patches:
            batch = _stack_patches([(volumes.to(device), expected)])
            outputs, targets = network(batch["whitened"]), batch["targets"]
            error = ((outputs - targets) * batch["weight"]).square().mean((0, 2, 3, 4))
            power = (targets * batch["weight"]).square().mean((0, 2, 3, 4))
            scores.append(float(10 * torch.log10(error / power).mean()))
        panels = {"whitened": batch["whitened"], "restored": outputs, "object": targets}
        row = self._source.patch_length // 2
        return float(np.mean(scores)), {title: image[0, -1, :, row].cpu().numpy() for title, image in panels.items()}

    @cached_property
    def _validation_patches(self) -> list[tuple[Tensor, Array]]:
        """One patch from the central depth of each scene, 96 columns wide."""
        patches, length = [], self._input_length
        for example in self._source.create_validation_examples(VALIDATION_SCENE_COUNT):
            top = (example.volumes.shape[1] - length) // 2
            patch = example.volumes[:, top : top + length, :length, : 96 + 2]
            patches.append((torch.tensor(patch), example.expected_errors))
        return patches

    def _draw_patch(self, volumes: Tensor, rng: Generator) -> Tensor:
        """Flip at random, since tomograms often have the wrong handedness."""
        length = self._input_length
        max_offsets = np.array(volumes.shape[1:]) - length
        relative_offsets = rng.uniform(-_OFFSET_OVERSHOOT, 1 + _OFFSET_OVERSHOOT, 3).clip(0, 1)
        z, y, x = np.rint(max_offsets * relative_offsets).astype(int)
        patch = volumes[:, z : z + length, y : y + length, x : x + length]
        return patch.flip([axis for axis in (1, 2, 3) if rng.random() < 1 / 2])


def _stack_patches(patches: list[tuple[Tensor, Array]]) -> Batch:
    volumes = torch.stack([volumes for volumes, _ in patches]).float()
    inner = volumes[..., 1:-1, 1:-1, 1:-1]
    expected = torch.as_tensor(np.stack([expected for _, expected in patches]), device=volumes.device)
    return {
        "whitened": volumes[:, :1],
        "targets": inner[:, 1:3],
        "weight": inner[:, 3:],
        "expected_errors": expected[..., None, None, None],
    }


def _compute_huber_loss(errors: Tensor) -> Tensor:
    return functional.huber_loss(errors, torch.zeros_like(errors), delta=_HUBER_DELTA)
