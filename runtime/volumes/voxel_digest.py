"""A checksum of a volume's voxels that is independent of the shapes and the order of the written regions.

It is the sum, modulo 2⁶⁴, of each voxel's bits times a weight for its index. The weight is the product of one odd
pseudo-random number per coordinate, so it costs one multiplication per voxel. A change to one voxel always changes the
sum; any other edit is missed with a probability of about 2⁻³⁰. It is not cryptographic.
"""

import hashlib
import threading

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape

_SUM_DTYPE = np.dtype("<u8")


class VoxelDigest:
    """Thread-safe. Each voxel must be added exactly once."""

    def __init__(self, shape: Shape) -> None:
        self._weights = [_generate_weights(axis_name, length) for axis_name, length in zip("zyx", shape)]
        self._sum = 0
        self._lock = threading.Lock()

    def add_region(self, region: Region, values: Array) -> None:
        """Add the (Z, Y, X) `values` of `region`, in the little-endian dtype that the file stores."""
        z, y, x = (weights[span] for weights, span in zip(self._weights, region))
        row_sums = np.einsum("zyx,x->zy", values.view(f"<u{values.itemsize}"), x)
        region_sum = int(np.einsum("zy,z,y->", row_sums, z, y))
        with self._lock:
            self._sum = (self._sum + region_sum) % 2**64

    def to_bytes(self) -> bytes:
        return self._sum.to_bytes(_SUM_DTYPE.itemsize, "little")


def _generate_weights(axis_name: str, length: int) -> Array:
    """Use a hash, because NumPy's generators may change between releases and stored digests must not."""
    random_bytes = hashlib.shake_128(axis_name.encode()).digest(length * _SUM_DTYPE.itemsize)
    return np.frombuffer(random_bytes, _SUM_DTYPE) | np.uint64(1)
