"""Content hashes that identify a volume independently of its path, mtime and file format.

Run directories, model metadata and outputs store these hashes, so the hashed bytes must never change.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator

from jvs.runtime.arrays import Array, Region, Shape
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.chunking import split_regions

_MAX_FULL_HASH_VOXELS = 2**23
"""Hashing this many voxels takes under 0.1 s. A larger volume is sampled."""
_SAMPLE_PLANE_COUNT, _SAMPLE_ROW_COUNT = 16, 32
"""Few planes, because a compressed file decodes a whole page or chunk for each."""
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
"""The fractional parts of its multiples are a low-discrepancy sequence."""
_HEX_DIGIT_COUNT = 32


def hash_volume_content(volume: Volume, hash_all_voxels: bool = False) -> str:
    """Hash the shape and the voxels. Noisy volumes differ in any sample, but a mask needs `hash_all_voxels`."""
    if hash_all_voxels or math.prod(volume.shape) <= _MAX_FULL_HASH_VOXELS:
        return hash_arrays(volume.shape, map(volume.read, split_regions(volume.shape, (1, *volume.shape[1:]))))
    return hash_volume_sample(volume)


def hash_volume_sample(volume: Volume) -> str:
    """Hash the shape and a fixed number of rows, which takes milliseconds at any volume size."""
    return hash_arrays(volume.shape, map(volume.read, _select_row_blocks(volume.shape)))


def _select_row_blocks(shape: Shape) -> Iterator[Region]:
    """Yield consecutive full rows of evenly spaced planes, at a different Y offset in each plane."""
    depth, height, width = shape
    row_count = min(_SAMPLE_ROW_COUNT, height)
    for index in range(_SAMPLE_PLANE_COUNT):
        z = (2 * index + 1) * depth // (2 * _SAMPLE_PLANE_COUNT)
        first_row = int(index * _INVERSE_GOLDEN_RATIO % 1 * (height - row_count))
        yield slice(z, z + 1), slice(first_row, first_row + row_count), slice(0, width)


def hash_arrays(labels: Iterable[object], arrays: Iterable[Array]) -> str:
    """Hash `labels` as text, then the values of `arrays`, independently of their byte order."""
    hasher = hashlib.sha256(" ".join(map(str, labels)).encode())
    for array in arrays:
        hasher.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return hasher.hexdigest()[:_HEX_DIGIT_COUNT]
