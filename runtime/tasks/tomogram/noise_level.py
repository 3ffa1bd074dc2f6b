"""Measures a tomogram's noise amplitude with Walsh filters that have no response to ramps and axis-aligned edges.

A model's graph applies the same filters to each tile, and divides by their local amplitude relative to the volume's.
"""

import numpy as np

from jvs.runtime.arrays import Array

FILTER_LENGTH = 4  # the edge length and the stride of the filters, in voxels
_WALSH_FUNCTIONS = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, -1, 1]], np.float32) / 2
_SEQUENCIES = ((0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 2))
"""Permuting the axes leaves this set unchanged."""
NOISE_FILTERS = np.stack([np.einsum("i,j,k->ijk", *_WALSH_FUNCTIONS[list(row)]) for row in _SEQUENCIES])
"""(8, 4, 4, 4), orthonormal."""
_MIN_NOISE_LEVEL = 0.01
"""In standard deviations of the volume. Below it, a 16-bit backend would measure its own rounding errors."""


def split_cells(blocks: Array, length: int) -> Array:
    """Return (N, Z, Y, X) blocks as (N, Z / length, Y / length, X / length, length³), with symmetric padding."""
    if any(size % length for size in blocks.shape[1:]):
        blocks = np.pad(blocks, [(0, 0), *((0, -size % length) for size in blocks.shape[1:])], mode="symmetric")
    count, depth, height, width = len(blocks), *(size // length for size in blocks.shape[1:])
    cells = blocks.reshape(count, depth, length, height, length, width, length).transpose(0, 1, 3, 5, 2, 4, 6)
    return cells.reshape(count, depth, height, width, length**3)


def measure_cell_levels(blocks: Array) -> Array:
    """Return the mean absolute filter response in each cell of (N, Z, Y, X) blocks."""
    responses = split_cells(blocks, FILTER_LENGTH) @ NOISE_FILTERS.reshape(len(NOISE_FILTERS), -1).T
    levels: Array = np.abs(responses).mean(axis=-1)
    return levels


def measure_noise_level(blocks: Array, valid_mask: Array) -> float:
    """Return the RMS over (N, Z, Y, X) blocks of their valid cells' mean level, for valid voxels of variance 1."""
    weights = split_cells(valid_mask, FILTER_LENGTH).all(axis=-1)
    means = (measure_cell_levels(blocks) * weights).sum(axis=(1, 2, 3)) / weights.sum(axis=(1, 2, 3)).clip(min=1)
    mean_square = np.square(means).mean() * np.count_nonzero(valid_mask) / valid_mask.size
    return max(float(np.sqrt(mean_square)), _MIN_NOISE_LEVEL)
