"""Packs non-overlapping molecules into a mask. `voxel_size` is in Å."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy import ndimage, spatial
from scipy.spatial.transform import Rotation

from jvs.runtime.arrays import Array, Shape
from jvs.train.core.rendering import splat_points
from jvs.train.tomogram.simulator.library import Molecule

_SPECIES_COUNT = 36  # per scene, besides the largest molecule
_BEAD_SIGMA = 4.0  # in Å; blurs a molecule's beads into a smooth density
_PROBE_COUNT, _MAX_OVERLAP_FRACTION = 24, 0.1
"""This many beads of each copy are tested, and this fraction may lie in occupied bins, as crowded molecules touch."""
_CANDIDATES_PER_COPY = 5
_BIN_SIZE = 20.0  # of the occupancy grid, in Å


def fill_with_molecules(
    mask: Array,
    voxel_size: float,
    crowding: float,
    largest_fraction: float,
    library: Sequence[Molecule],
    rng: Generator,
) -> list[Array]:
    """Return the blobs of molecules that fill up to the fraction `crowding` of `mask`, packed largest first."""
    target_volume = crowding * np.count_nonzero(mask) * voxel_size**3
    if not target_volume:
        return []
    stride = _BIN_SIZE / voxel_size
    centres = [np.arange(min(stride, length) / 2, length, stride).astype(int) for length in mask.shape]
    free_bins = mask[np.ix_(*centres)]

    others = library[1:] or library
    size_bias = np.array([molecule.volume for molecule in others]) ** rng.uniform(0, 0.9)
    indices = np.sort(rng.choice(len(others), _SPECIES_COUNT, p=size_bias / size_bias.sum()))
    species = [library[0], *(others[index] for index in indices)]
    fractions = [largest_fraction, *((1 - largest_fraction) * rng.dirichlet(np.full(_SPECIES_COUNT, 1.5)))]
    blobs = []
    for molecule, fraction in zip(species, fractions):
        copies = pack_copies(molecule, int(rng.poisson(fraction * target_volume / molecule.volume)), free_bins, rng)
        copies[:, 3] *= rng.uniform(0.85, 1.15)
        blobs.append(copies)
    return blobs


def render_molecules(blobs: list[Array], shape: Shape, voxel_size: float) -> Array:
    """Return the density of `blobs`, in a scene that is periodic along each axis."""
    points = np.concatenate([np.zeros((0, 4), np.float32), *blobs])
    density = splat_points(points[:, :3] / voxel_size, points[:, 3] / voxel_size**3, shape, wrap=True)
    return np.asarray(ndimage.gaussian_filter(density, _BEAD_SIGMA / voxel_size, mode="wrap", truncate=3))


def pack_copies(molecule: Molecule, count: int, free_bins: Array, rng: Generator) -> Array:
    """Return the (N, 4) blobs of up to `count` randomly rotated copies, and clear the bins that they occupy.

    `free_bins` is a periodic boolean grid with a spacing of `_BIN_SIZE`.
    """
    free_indices = np.flatnonzero(free_bins)
    if not count or not free_indices.size:
        return np.zeros((0, 4), np.float32)
    candidate_count = _CANDIDATES_PER_COPY * count
    bins = np.column_stack(np.unravel_index(rng.choice(free_indices, candidate_count), free_bins.shape))
    centres = ((bins + rng.random((candidate_count, 3))) * _BIN_SIZE).astype(np.float32)
    rotations = Rotation.random(candidate_count, rng=rng).as_matrix().astype(np.float32)

    probes = rng.choice(molecule.blobs[:, :3], _PROBE_COUNT) @ rotations + centres[:, None]
    free_fractions = free_bins[_get_bin_indices(probes, free_bins)].mean(1)
    feasible = np.flatnonzero(free_fractions >= 1 - _MAX_OVERLAP_FRACTION)[: 2 * count]
    collisions = spatial.cKDTree(centres[feasible]).query_pairs(1.7 * molecule.radius, output_type="ndarray")
    selected = np.delete(feasible, collisions[:, 1])[:count]

    points = (molecule.blobs[:, :3] @ rotations[selected] + centres[selected, None]).reshape(-1, 3)
    free_bins[_get_bin_indices(points, free_bins)] = False
    return np.column_stack([points, np.tile(molecule.blobs[:, 3], len(selected))])


def _get_bin_indices(points: Array, grid: Array) -> tuple[Array, ...]:
    bins = np.floor(points / _BIN_SIZE).astype(np.int32)
    return tuple(bins[..., axis] % length for axis, length in enumerate(grid.shape))
