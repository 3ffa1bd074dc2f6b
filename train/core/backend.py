"""Runs a network under training through the runtime's tiled inference, for validation and previews."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from jvs.runtime.backends.base import Backend, Tensors
from jvs.runtime.model import Model
from jvs.runtime.models.metadata import ModelMetadata
from jvs.train.core.devices import DistributedContext
from jvs.train.core.network import Network

_MEMORY_BUDGET = "4G"
"""Twice the runtime's default, because a network's activation size is not measured until it is exported."""


def create_model_metadata(network: Network, **overrides: Any) -> ModelMetadata:
    """Return the model metadata that `network` declares, with the fields in `overrides` replaced."""
    halo, input_context, step = [network.halo] * 3, [network.input_context] * 3, [network.step] * 3
    min_tile_shape, slice_count = step.copy(), None
    if network.channel_counts:
        min_tile_shape[0], slice_count = network.channel_counts
        halo[0], input_context[0], step[0] = 0, 0, 1
    metadata = ModelMetadata(
        network.task,
        tuple(halo),
        tuple(step),
        tuple(min_tile_shape),
        normalisation=network.normalisation,
        padding=network.padding,
        auxiliary_inputs=dict(network.auxiliary_inputs),
        input_context=tuple(input_context),
        restores=network.restores,
        slice_count=slice_count,
        gain=network.gain,
        architecture=network.architecture,
    )
    return replace(metadata, **overrides)


class ModuleBackend(Backend):
    """Runs a module on the device of its weights. `mixed_precision` enables bfloat16 where the device supports it."""

    def __init__(self, module: nn.Module, metadata: ModelMetadata, mixed_precision: bool = False) -> None:
        self._module, self._mixed_precision = module, mixed_precision
        self._context = DistributedContext(next(module.parameters(), torch.zeros(())).device)
        self.description = f"PyTorch on {self._context.device}"
        self.activation_bytes_per_voxel = 4 * metadata.peak_activations_per_voxel

    def run_network(self, tensors: Tensors) -> None:
        *inputs, output = map(torch.from_numpy, tensors.values())
        with torch.no_grad(), self._context.autocast(self._mixed_precision):
            output.copy_(self._module(*(tensor.to(self._context.device) for tensor in inputs)))


def create_runtime_model(network: Network, mixed_precision: bool = False, **overrides: Any) -> Model:
    """Put `network` in evaluation mode and wrap it in a `Model` that shares its weights. `overrides` set metadata."""
    metadata = create_model_metadata(network, **overrides)
    return Model(metadata, ModuleBackend(network.eval(), metadata, mixed_precision), memory=_MEMORY_BUDGET)
