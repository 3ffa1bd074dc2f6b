"""Synthetic proteins, filaments and lattices, as blobs: (N, 4) arrays of z, y and x in Å, and volume in Å³."""

import itertools

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from jvs.runtime.arrays import Array

EMPTY_BLOBS = np.zeros((0, 4))
MAX_RANDOM_ANGLE = 7  # in radians; slightly over a full turn
DOMAIN_SPACING = 26.0  # between the blobs of a protein, in Å


def make_protein(rng: Generator, radius: float) -> Array:
    """Return a multi-lobed body of about `radius` Å, or sometimes a double ring with n-fold symmetry."""
    axis = np.arange(-radius, radius + 1, DOMAIN_SPACING)
    points = np.array(list(itertools.product(axis, repeat=3))) + rng.normal(0, 5, (len(axis) ** 3, 3))
    lobes = rng.normal(0, 0.3 * radius, (rng.integers(2, 7), 3))
    if rng.random() < 0.3:
        order = rng.integers(3, 9)
        rotations = Rotation.from_euler("x", np.arange(order)[:, None] * 2 * np.pi / order)
        lobes = np.concatenate([rotations.apply([height * radius, 0.6 * radius, 0]) for height in (-0.35, 0.35)])
    lobe_distance = np.linalg.norm(points[:, None] - lobes, axis=2).min(axis=1)
    points = points[lobe_distance <= max(0.48 * radius, lobe_distance.min())]
    return np.column_stack([points, DOMAIN_SPACING**3 * rng.uniform(0.6, 1.3, len(points))])


def make_filament(rng: Generator) -> Array:
    """Return a bent helical assembly along y: a tube of protofilaments, or a few twisted strands."""
    repeat = rng.uniform(32, 65)
    if rng.random() < 0.6:
        strand_count, twist = int(rng.integers(7, 19)), rng.normal(0, 0.01)
        radius = strand_count * rng.uniform(42, 62) / (2 * np.pi)
        stagger = repeat * int(rng.integers(-4, 5)) / strand_count
    else:
        strand_count, twist = int(rng.integers(1, 4)), rng.uniform(-0.7, 0.7)
        radius, stagger = rng.uniform(10, 30), repeat / strand_count
    level_count = int(rng.uniform(900, 2500) / repeat)
    level, strand = (grid.ravel() for grid in np.mgrid[-level_count // 2 : level_count // 2, :strand_count])
    y = level * repeat + strand * stagger
    angle = 2 * np.pi * strand / strand_count + twist * level
    bend = y**2 * rng.normal(0, 5e-5)
    domains = []
    for radial_offset, axial_offset in rng.normal(0, (8, 4), (3, 2)):  # three domains per subunit
        z, x = (radius + radial_offset) * np.sin(angle), (radius + radial_offset) * np.cos(angle)
        volume = np.full(len(y), repeat * rng.uniform(450, 750))
        domains.append(np.column_stack([z, y + axial_offset, x + bend, volume]))
    return np.concatenate(domains)


def make_lattice(rng: Generator) -> Array:
    """Return a curved square or hexagonal sheet, or a small crystal."""
    spacing = np.exp(rng.uniform(np.log(38), np.log(160)))
    angle = rng.choice([np.pi / 2, np.pi / 3])
    radius, layer_count = rng.uniform(180, 500), rng.choice([1, 1, 2, 4])
    max_index = int(1.2 * radius / spacing) + 1
    layer, row, column = np.mgrid[:layer_count, -max_index : max_index + 1, -max_index : max_index + 1].reshape(3, -1)
    y, x = (row + column * np.cos(angle)) * spacing, column * np.sin(angle) * spacing
    z = layer * spacing + (x**2 + y**2) * rng.normal(0, 3e-4)
    sites = np.column_stack([z, y, x, np.zeros_like(x)])
    unit = make_protein(rng, 0.45 * spacing)
    blobs: Array = (sites[np.hypot(x, y) < radius, None] + unit).reshape(-1, 4)
    return blobs


def transform_blobs(blobs: Array, centre: Array, rng: Generator, prefer_in_plane: bool = False) -> Array:
    """Rotate randomly, and translate to `centre`.

    Use `prefer_in_plane` for long objects: most lie in the plane of the ice, and users often pick axis-aligned ones.
    """
    rotation = Rotation.random(rng=rng)
    if prefer_in_plane and rng.random() < 0.8:
        is_uniform = rng.random() < 0.7
        heading = rng.uniform(0, MAX_RANDOM_ANGLE) if is_uniform else rng.normal(0, 0.1) + rng.choice([0, np.pi / 2])
        rotation = Rotation.from_euler("yzx", [rng.uniform(0, MAX_RANDOM_ANGLE), rng.normal(0, 0.15), heading])
    return np.column_stack([blobs[:, :3] @ rotation.as_matrix().T + centre, blobs[:, 3]])
