"""Loads trained weights from a run directory or a model file into a network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from onnx import load_from_string, numpy_helper
from torch import Tensor

from jvs.runtime.errors import JvsError
from jvs.runtime.models.file import ModelFile
from jvs.runtime.models.metadata import TrainingInputs
from jvs.train.core.network import Network
from jvs.train.core.run_directory import RunDirectory

WEIGHT_PREFIX = "network."
"""The prefix of each weight's name in an ONNX file."""
NetworkBuilder = Callable[[Mapping[str, Any]], Network]
"""Creates an untrained network from its architecture."""


def construct_network(
    networks: Mapping[str, Callable[..., Network]], architecture: Mapping[str, Any], task: str
) -> Network:
    """Look up `architecture["name"]` in `networks`, and call it with the remaining entries."""
    arguments = dict(architecture)
    name = arguments.pop("name", "a custom module")
    if name not in networks:
        raise JvsError(f"{name} is not a {task} network of this package")
    try:
        return networks[name](**arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise JvsError(f"cannot build the {name} network; its architecture is invalid or too new ({error})") from None


def read_training_inputs(path: Path) -> TrainingInputs:
    """Return the digests of the volumes on which a run directory or model file was trained."""
    if path.is_dir():
        return RunDirectory(path).read_config().training_inputs
    return ModelFile.read(path).metadata.training_inputs


@dataclass(frozen=True)
class StoredNetwork:
    path: Path
    architecture: Mapping[str, Any]
    weights: Mapping[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a run directory's best checkpoint, or a model file."""
        if path.is_dir():
            run = RunDirectory(path)
            return cls(path, run.read_config().architecture, run.load_checkpoint("best")[0])
        file = ModelFile.read(path)
        weights = {
            tensor.name.removeprefix(WEIGHT_PREFIX): torch.tensor(numpy_helper.to_array(tensor))
            for tensor in load_from_string(file.content).graph.initializer
        }
        return cls(path, file.metadata.architecture, weights)

    def restore_network(self, build_network: NetworkBuilder) -> Network:
        """Build the network and load the stored weights into it."""
        network = build_network(self.architecture)
        try:
            network.load_state_dict({name: self.weights[name] for name in network.state_dict()})
        except (KeyError, RuntimeError):
            raise JvsError(f"{self.path}: its weights do not match this network or PSF") from None
        return network
