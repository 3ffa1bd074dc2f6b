"""Lipid bilayers. Lengths are in Å, and protein has a density near 1."""

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from jvs.runtime.arrays import Array
from jvs.train.core.rendering import compute_axis_offsets, get_bounding_region
from jvs.train.tomogram.simulator.assemblies import EMPTY_BLOBS, MAX_RANDOM_ANGLE, make_protein, transform_blobs

_BILAYER_HALF_WIDTH = 70
_PATCH_LENGTH = 1800
"""A small scene holds one patch of a large membrane. Large scenes drop vesicles, to keep the area per volume."""
_PROTEIN_HEIGHT, _MIN_PROTEIN_SPACING = 55, 160  # the height is measured from the bilayer's mid-plane


def add_bilayer(scene: Array, distance: Array, voxel_size: float, rng: Generator) -> None:
    """Add two leaflets where the signed `distance` to a surface is small."""
    mask = np.abs(distance) < _BILAYER_HALF_WIDTH
    leaflet_offset, sigma = rng.uniform(15, 24), np.hypot(rng.uniform(5, 10), 0.45 * voxel_size)
    depth = np.abs(distance[mask])
    profile = np.exp(-0.5 * ((depth - leaflet_offset) / sigma) ** 2) + rng.uniform(0, 0.5) * (depth < leaflet_offset)
    scene[mask] += rng.uniform(0.5, 1.3) * profile


def add_vesicle(scene: Array, voxel_size: float, rng: Generator) -> Array:
    """Add a rippled ellipsoidal bilayer, and return the blobs of its membrane proteins."""
    radius = np.exp(rng.uniform(np.log(130), np.log(1500)))
    patch_count = min(4 * np.pi * radius**2, scene.size ** (2 / 3) * voxel_size**2) / _PATCH_LENGTH**2
    if patch_count > 1 and rng.random() * patch_count > 1:
        return EMPTY_BLOBS
    direction = Rotation.random(rng=rng).apply([1, 0, 0])
    centre = rng.random(3) * scene.shape + direction * max(0, radius - 250) / voxel_size  # puts its wall in the scene
    stretch = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.7, 1.3, (3, 1))
    region = get_bounding_region(centre, (1.6 * radius + 100) / voxel_size, scene.shape)
    offsets = compute_axis_offsets(centre, region)
    stretched = (sum(float(factor * voxel_size) * offset for factor, offset in zip(row, offsets)) for row in stretch)
    distance = np.sqrt(sum(axis**2 for axis in stretched))
    for offset in offsets:
        wavenumber = float(voxel_size * rng.uniform(1, 3) / radius)
        distance += 0.04 * float(radius) * np.sin(offset * wavenumber + rng.uniform(0, MAX_RANDOM_ANGLE))
    distance -= radius
    add_bilayer(scene[region], distance, voxel_size, rng)

    height = rng.choice([-_PROTEIN_HEIGHT, _PROTEIN_HEIGHT])
    shell = np.argwhere(np.abs(distance - height) < voxel_size / 2) + [span.start for span in region]
    sites = shell[rng.random(len(shell)) < rng.choice([0, 0.3, 1]) * (voxel_size / _MIN_PROTEIN_SPACING) ** 2]
    protein = make_protein(rng, rng.uniform(25, 55))
    return np.concatenate([EMPTY_BLOBS, *(transform_blobs(protein, site * voxel_size, rng) for site in sites)])
