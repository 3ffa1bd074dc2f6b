"""The registry of tomogram networks, by the architecture name stored in runs and model metadata."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jvs.train.core.network import Network
from jvs.train.core.weights import StoredNetwork, construct_network
from jvs.train.tomogram.networks.blindspot import BlindSpotNet
from jvs.train.tomogram.networks.fast import FastNet
from jvs.train.tomogram.networks.jvs import JvsNet
from jvs.train.tomogram.networks.large import LargeNet
from jvs.train.tomogram.networks.whitened import WhitenedNet

NETWORKS: dict[str, Callable[..., Network]] = {
    "fast": FastNet,
    "blindspot": BlindSpotNet,
    "jvs": JvsNet,
    "whitened": WhitenedNet,
    "large": LargeNet,
}
SCRATCH_ARCHITECTURE = {"name": "fast"}
"""The architecture that `--init scratch` trains."""


def build_network(architecture: Mapping[str, Any]) -> Network:
    return construct_network(NETWORKS, architecture, "tomogram")


def load_network(path: Path) -> Network:
    """Return the trained network of a run directory or a model file."""
    return StoredNetwork.read(path).restore_network(build_network)
