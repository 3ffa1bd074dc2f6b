"""The base class of the self-supervised objectives: batches of patches, and validation on held-out regions."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jvs.runtime.arrays import Array, Region, Shape, make_full_region
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.network import Network
from jvs.train.core.objective import SEED_KEY, Batch, Objective, create_device_generator, draw_seed
from jvs.train.tomogram.data import Patch, Tomogram, make_region_mask
from jvs.train.tomogram.networks.fast import FastNet
from jvs.train.tomogram.noise import GRID_LENGTH
from jvs.train.tomogram.ops import crop_border

_MIN_COARSEST_LENGTH = 4
"""The minimum patch length at a network's coarsest level. oneDNN's bfloat16 gradients are wrong below 3."""
_PREVIEW_SHAPE = (32, 128, 128)
_SPATIAL_AXES = (-1, -2, -3)
NoiseSampler = Callable[[Shape], Tensor]
"""Returns standard normal values of a given shape, on the batch's device."""


def compute_masked_mean(values: Tensor, weight: Tensor) -> Tensor:
    """Return the mean of the values whose `weight` is 1, or 0 if there are none."""
    return (values * weight).sum() / weight.sum().clamp_min(1)


class PatchObjective(Objective):
    """Draws `batch_size` patches per step, with edges up to `patch_length`. Subclasses make inputs and targets."""

    validation_length = GRID_LENGTH
    """The edge length of the cube that is denoised around each validation region."""

    def __init__(self, tomograms: list[Tomogram], network: Network, patch_length: int, batch_size: int) -> None:
        self.tomograms, self.batch_size, self.auxiliary_names = tomograms, batch_size, list(network.auxiliary_inputs)
        self._size_multiple, self.input_context, self.padding = network.step, network.input_context, network.padding
        max_shape = np.minimum(patch_length, np.max([tomogram.shape for tomogram in tomograms], axis=0))
        self.patch_shape = self._round_up_shape(np.maximum(max_shape, _MIN_COARSEST_LENGTH * network.step).tolist())

    def _round_up_shape(self, shape: Shape) -> Shape:
        return tuple(length + -length % self._size_multiple for length in shape)

    def draw_region(self, tomogram: Tomogram, rng: Generator) -> Region:
        """Return the next patch's region, without its input context."""
        return tomogram.draw_patch(self.patch_shape, rng)[0]

    def make_extra_arrays(self, index: int, patch: Patch) -> dict[str, Array]:
        """Return the batch entries that `make_pairs` needs besides "noisy", for a patch of tomogram `index`."""
        return {}

    @abstractmethod
    def make_pairs(self, batch: Batch, draw_white_noise: NoiseSampler) -> list[tuple[Tensor, Tensor]]:
        """Return (input, target) pairs of (N, 1, Z, Y, X) for N patches. Only the inputs include the input context."""

    def run_network(self, network: Callable[..., Tensor], inputs: Tensor, batch: Batch) -> Tensor:
        return network(inputs, *(batch[name] for name in self.auxiliary_names))

    def compute_error(self, output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """Return the scalar loss. All three arguments are (N, 1, Z, Y, X)."""
        return compute_masked_mean((output - target).square(), weight)

    def sample_batch(self, rng: Generator) -> dict[str, Array]:
        """Read the patches. `prepare_batch` adds noise and flips on the device."""
        samples = []
        for index in rng.integers(len(self.tomograms), size=self.batch_size):
            tomogram = self.tomograms[index]
            region = self.draw_region(tomogram, rng)
            samples.append(self._read_sample(index, region, self.patch_shape, tomogram.make_training_mask(region)))
        batch = {name: np.concatenate([each[name] for each in samples]) for name in samples[0]}
        return batch | {SEED_KEY: draw_seed(rng)}

    def _read_sample(self, index: int, region: Region, shape: Shape, loss_mask: Array) -> dict[str, Array]:
        """Return a batch of one, padded to `shape`. Its "weight" is 1 at the valid voxels of `loss_mask`."""
        tomogram = self.tomograms[index]
        patch = tomogram.read_padded_patch(region, shape, self.input_context, self.padding)
        weight = np.zeros(shape, np.float32)
        weight[make_full_region(loss_mask.shape)] = loss_mask
        weight *= crop_border(patch.valid_mask, self.input_context)
        arrays = {"noisy": patch.noisy, "weight": weight} | self.make_extra_arrays(index, patch)
        auxiliary = {name: tomogram.params.auxiliary_inputs[name].astype(np.float32) for name in self.auxiliary_names}
        return {name: array[None, None] for name, array in arrays.items()} | auxiliary

    def prepare_batch(self, batch: Batch) -> Batch:
        """Return "input", "target", "weight" and auxiliary inputs of all pairs, with noise and flips drawn."""
        generator, device = create_device_generator(batch), batch["weight"].device
        pairs = self.make_pairs(batch, lambda shape: torch.randn(shape, generator=generator, device=device))
        # Flip last, since the noise spectrum need not be mirror-symmetric. All pairs of a patch get the same flips.
        flips = torch.rand((3, len(batch["weight"]), 1, 1, 1, 1), generator=generator, device=device) < 1 / 2
        prepared = {
            "input": torch.cat([_apply_flips(inputs, flips) for inputs, _ in pairs]),
            "target": torch.cat([_apply_flips(target, flips) for _, target in pairs]),
            "weight": torch.cat([_apply_flips(batch["weight"], flips)] * len(pairs)),
        }
        return prepared | {name: torch.cat([batch[name]] * len(pairs)) for name in self.auxiliary_names}

    def compute_loss(self, network: Callable[..., Tensor], batch: Batch) -> Tensor:
        disable_autocast = partial(torch.autocast, batch["weight"].device.type, enabled=False)
        with disable_autocast():
            batch = self.prepare_batch(batch)
        output = self.run_network(network, batch["input"], batch).float()
        with disable_autocast():
            return self.compute_error(output, batch["target"], batch["weight"])

    def validate(self, network: Network) -> tuple[float, dict[str, Array]]:
        with torch.no_grad():
            score = self.compute_score(network)
        tomogram = self.tomograms[0]
        noisy = tomogram.read_patch(tomogram.resize_region(tomogram.validation_regions[0], _PREVIEW_SHAPE)).noisy
        with create_runtime_model(network) as model:
            denoised = model.run_normalised(noisy, tomogram.params.auxiliary_inputs)
        if isinstance(network, FastNet):
            network.remove_checkerboard(torch.from_numpy(denoised))
        sign = np.sign(tomogram.params.scale)  # restores the file's contrast
        return score, {
            f"{name} {plane}": sign * volume.take(volume.shape[axis] // 2, axis)
            for axis, plane in enumerate(("xy", "xz"))
            for name, volume in (("noisy", noisy), ("denoised", denoised))
        }

    def compute_score(self, network: Network) -> float:
        """Return the loss on the validation regions. It differs from the true error by a constant."""
        losses = [
            float(self.compute_error(self.run_network(network, inputs, batch), target, batch["weight"]))
            for _, batch, draw_white_noise in self.iterate_validation_batches(network)
            for inputs, target in self.make_pairs(batch, draw_white_noise)
        ]
        return float(np.mean(losses))

    def iterate_validation_batches(self, network: Network) -> Iterator[tuple[int, Batch, NoiseSampler]]:
        """Yield each validation region's tomogram index, a batch of one on `network`'s device, and a noise sampler."""
        rng = np.random.default_rng(0)  # the same noise at every checkpoint, so that scores are comparable
        device = next(network.parameters()).device

        def draw_noise(shape: Shape) -> Tensor:
            return torch.from_numpy(rng.standard_normal(shape, np.float32)).to(device)

        for index, tomogram in enumerate(self.tomograms):
            for validation_region in tomogram.validation_regions:
                region = tomogram.resize_region(validation_region, (self.validation_length,) * 3)
                loss_mask = make_region_mask(region, [validation_region])
                arrays = self._read_sample(index, region, self._round_up_shape(loss_mask.shape), loss_mask)
                yield index, {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}, draw_noise


def _apply_flips(volumes: Tensor, flips: Tensor) -> Tensor:
    """Mirror each of (N, 1, Z, Y, X) `volumes` along the axes for which `flips`, (3, N, 1, 1, 1, 1), is true."""
    for axis, is_flipped in zip(_SPATIAL_AXES, flips):
        volumes = torch.where(is_flipped, volumes.flip(axis), volumes)
    return volumes
