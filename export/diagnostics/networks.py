"""Exports the networks of jvs-train with random weights, which suffice for measuring speed and parity."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from jvs.export.modules import export_module
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, ModelFile
from jvs.train.core.network import Network
from jvs.train.lightfield.networks import registry as lightfield
from jvs.train.lightfield.optics import Microscope, compute_wave_psf
from jvs.train.lightfield.psf import centre_kernels
from jvs.train.lightfield.training import ARCHITECTURES
from jvs.train.tomogram.networks import registry as tomogram

_WEIGHT_STD = 0.01
"""Randomises zero-initialised layers, which would hide every preceding layer from the parity check."""


def get_built_in_exporters() -> dict[str, Callable[[Path], None]]:
    """Map the name of each network that is not bundled to a function that exports it at its default size."""
    bundled_name = ModelFile.read(BUNDLED_DENOISING_MODEL).metadata.architecture["name"]
    builders = {
        name: partial(tomogram.build_network, {"name": name}) for name in tomogram.NETWORKS if name != bundled_name
    }
    builders |= {each["name"]: partial(_build_lightfield_network, each) for each in ARCHITECTURES.values()}
    return {name: partial(_export_with_random_weights, builder) for name, builder in builders.items()}


def _build_lightfield_network(architecture: Mapping[str, Any]) -> Network:
    return lightfield.build_network(architecture, centre_kernels(compute_wave_psf(Microscope())))


def _export_with_random_weights(builder: Callable[[], Network], path: Path) -> None:
    torch.manual_seed(0)
    network = builder()
    for weight in network.parameters():
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=_WEIGHT_STD)
    export_module(network, path)
