"""Random macromolecular complexes, so that a network learns large particles without memorising one structure.

Beads are (N, 4) arrays: z, y and x in Å, and volume in Å³.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from jvs.runtime.arrays import Array
from jvs.train.tomogram.simulator.library import ATOM_VOLUME, Molecule

_GRID_SPACING, _GRID_LENGTH = 10.0, 96  # of the occupancy grid: Å per bin, and bins per axis
_CANDIDATE_COUNT, _PROBE_COUNT = 96, 32
"""Positions tried for each subunit, and the beads of it that are tested for overlap."""
_HELIX_RISE, _HELIX_RADIUS, _HELIX_PITCH, _HELIX_BEAD_ATOMS = 5.0, 6.5, 30.0, 49.0
"""A nucleic acid duplex has two beads for each rise. Lengths are in Å."""
_PACKING_FRACTION_RANGE = (0.45, 0.9)
"""The fraction of its enclosing ball that an aggregate may fill. A denser one is expanded."""
_MIN_UNSHARED_FRACTION = 0.88
"""A symmetric complex must occupy this fraction of the bins that its subunits would occupy separately."""
_POINT_GROUPS = [*(f"C{order}" for order in range(2, 14)), *(f"D{order}" for order in range(2, 9)), "T", "O", "I"]


def create_complex(proteins: Sequence[Molecule], atom_count: float, rng: Generator) -> Molecule:
    """Return a nucleoprotein, a protein aggregate or a symmetric complex of about `atom_count` heavy atoms.

    `proteins` are its possible subunits, largest first.
    """
    kind = rng.choice(["nucleoprotein", "aggregate", "symmetric"], p=(0.5, 0.25, 0.25))
    if kind == "symmetric":
        beads = _create_symmetric_complex(proteins, atom_count, rng)
    else:
        beads = _create_aggregate(proteins, atom_count, rng.uniform(0.3, 0.8) if kind == "nucleoprotein" else 0, rng)
    beads[:, :3] -= beads[:, :3].mean(0)
    return Molecule(beads.astype(np.float32))


def _create_helix(rng: Generator) -> Array:
    """Return a bent duplex, 25 to 120 Å long."""
    height = np.arange(0, rng.uniform(25, 120), _HELIX_RISE)
    height -= height.mean()
    bend = height**2 * rng.normal(0, 0.004)
    angles = [2 * np.pi * height / _HELIX_PITCH + phase for phase in (0.0, 2.4)]
    strands = [(height, _HELIX_RADIUS * np.cos(angle) + bend, _HELIX_RADIUS * np.sin(angle)) for angle in angles]
    points = np.concatenate([np.column_stack(strand) for strand in strands])
    return np.column_stack([points, np.full(len(points), _HELIX_BEAD_ATOMS * ATOM_VOLUME)])


def _create_aggregate(proteins: Sequence[Molecule], atom_count: float, helix_fraction: float, rng: Generator) -> Array:
    """Pack subunits around one to four attractors. `helix_fraction` of the mass is nucleic acid."""
    target_volume = atom_count * ATOM_VOLUME
    radius = (2 * target_volume * 3 / (4 * np.pi)) ** (1 / 3)
    attractors = rng.normal(0, rng.uniform(0.1, 0.45) * radius, (rng.integers(1, 5), 3))
    axis_scales, max_overlap = np.exp(rng.normal(0, 0.18, 3)), rng.uniform(0.03, 0.3)
    max_subunit_volume = target_volume / (12 if helix_fraction else 3)
    subunits = [protein for protein in proteins if protein.volume < max_subunit_volume] or proteins[-20:]
    occupied = np.zeros((_GRID_LENGTH,) * 3, bool)
    parts, volume, helix_volume = [], 0.0, 0.0
    while volume < target_volume:
        is_helix = helix_volume < helix_fraction * (volume + 1)
        beads = _create_helix(rng) if is_helix else subunits[int(rng.integers(len(subunits)))].blobs
        points = beads[:, :3] @ Rotation.random(rng=rng).as_matrix()
        directions = rng.normal(size=(_CANDIDATE_COUNT, 3))
        directions *= axis_scales / np.linalg.norm(directions, axis=1, keepdims=True)
        max_distance = 1.3 * radius * (volume / target_volume) ** (1 / 3) + 20
        distances = np.linspace(0.15, 1, _CANDIDATE_COUNT)[:, None] * max_distance
        centres = attractors[rng.integers(len(attractors))] + directions * distances
        overlaps = occupied[_get_grid_indices(rng.choice(points, _PROBE_COUNT) + centres[:, None])].mean(1)
        points = points + centres[np.argmin(np.maximum(overlaps, max_overlap))]  # the nearest candidate that fits
        occupied[_get_grid_indices(points)] = True
        parts.append(np.column_stack([points, beads[:, 3]]))
        volume += beads[:, 3].sum()
        helix_volume += is_helix * beads[:, 3].sum()
    aggregate = np.concatenate(parts)
    aggregate[:, :3] -= aggregate[:, :3].mean(0)
    packing_fraction = volume / (4 / 3 * np.pi * max(Molecule(aggregate).radius, _GRID_SPACING) ** 3)
    aggregate[:, :3] *= max(1.0, packing_fraction / rng.uniform(*_PACKING_FRACTION_RANGE)) ** (1 / 3)
    return aggregate


def _create_symmetric_complex(proteins: Sequence[Molecule], atom_count: float, rng: Generator) -> Array:
    """Copy one asymmetric unit under a point group, and move the copies outwards until they barely overlap."""
    rotations = Rotation.create_group(str(rng.choice(_POINT_GROUPS))).as_matrix()
    unit = _create_aggregate(proteins, atom_count / len(rotations), 0.0, rng)
    points, direction = unit[:, :3], Rotation.random(rng=rng).apply([1, 0, 0])
    min_bin_count = _MIN_UNSHARED_FRACTION * _count_occupied_bins(points) * len(rotations)
    for distance in range(15, 240, 12):
        copies = ((points + distance * direction) @ rotations).reshape(-1, 3)
        if _count_occupied_bins(copies) > min_bin_count:
            break
    return np.column_stack([copies, np.tile(unit[:, 3], len(rotations))])


def _get_grid_indices(points: Array) -> tuple[Array, ...]:
    bins = (points / _GRID_SPACING + _GRID_LENGTH / 2).astype(int).clip(0, _GRID_LENGTH - 1)
    return bins[..., 0], bins[..., 1], bins[..., 2]


def _count_occupied_bins(points: Array) -> int:
    return len(np.unique(np.ravel_multi_index(_get_grid_indices(points), (_GRID_LENGTH,) * 3)))
