"""Content digests of arrays and weights. Run directories store them, so the hashed data must never change."""

from collections.abc import Mapping

from torch import Tensor

from jvs.runtime.arrays import Array
from jvs.runtime.volumes.content_hash import hash_arrays


def compute_array_digest(array: Array) -> str:
    """Hash the shape and every value."""
    return hash_arrays(array.shape, [array])


def compute_weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Hash the names and the float32 values of a state dictionary."""
    names = sorted(weights)
    return hash_arrays(names, (weights[name].detach().float().cpu().numpy() for name in names))
