"""The registry of light-field networks, keyed by the `name` in a stored architecture."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jvs.runtime.arrays import Array
from jvs.train.core.network import Network
from jvs.train.core.weights import construct_network
from jvs.train.lightfield.networks.guided import GuidedNet
from jvs.train.lightfield.networks.unrolled import UnrolledNet
from jvs.train.lightfield.networks.v2v3d import V2v3dNet

_NETWORKS: dict[str, Callable[..., Network]] = {"guided": GuidedNet, "unrolled": UnrolledNet, "v2v3d": V2v3dNet}


def build_network(architecture: Mapping[str, Any], kernels: Array) -> Network:
    """Return an untrained network for the PSF `kernels` (views, Z, Y, X)."""
    factories = {name: partial(network_class, kernels) for name, network_class in _NETWORKS.items()}
    return construct_network(factories, architecture, "light-field")
