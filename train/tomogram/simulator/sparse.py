"""A thin, sparse specimen: vesicles, filaments, lattices, particles and gold beads. Protein has density near 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial.transform import Rotation

from jvs.runtime.arrays import Array, Shape
from jvs.train.core.rendering import add_ball, get_bounding_region, splat_points
from jvs.train.tomogram.simulator.assemblies import (
    EMPTY_BLOBS,
    make_filament,
    make_lattice,
    make_protein,
    transform_blobs,
)
from jvs.train.tomogram.simulator.membranes import add_vesicle

SOLID_DENSITY = 0.3  # particles are not placed where the density is higher
_REFERENCE_VOLUME = 8e8  # in Å³


@dataclass(frozen=True)
class SparseSceneConfig:
    """Mean object counts per `_REFERENCE_VOLUME`, which is 0.0008 µm³, or about a 930 Å cube."""

    membranes: float = 2.0
    filaments: float = 2.5
    lattices: float = 0.7
    particles: float = 70.0
    beads: float = 0.0
    texture_std: float = 0.03
    """Standard deviation of a smooth background."""


def make_sparse_scene(
    shape: Shape, voxel_size: float, contents: SparseSceneConfig, rng: Generator, densities: Sequence[Array] = ()
) -> Array:
    """Return a (Z, Y, X) scene at `voxel_size` Å. If given, `densities` are the particles, at that voxel size."""
    extent = np.array(shape) * voxel_size

    def draw_count_range(mean: float) -> range:
        return range(rng.poisson(mean * extent.prod() / _REFERENCE_VOLUME))

    scene = np.zeros(shape, np.float32)
    blobs = [add_vesicle(scene, voxel_size, rng) for _ in draw_count_range(contents.membranes)]
    for _ in draw_count_range(contents.filaments):
        blobs.append(transform_blobs(make_filament(rng), rng.random(3) * extent, rng, prefer_in_plane=True))
    for _ in draw_count_range(contents.lattices):
        blobs.append(transform_blobs(make_lattice(rng), rng.random(3) * extent, rng))
    sigma = rng.uniform(5, 10)
    scene += _render_blobs(blobs, shape, voxel_size, sigma)

    species = [make_protein(rng, rng.uniform(25, 130)) for _ in range(rng.integers(2, 9))]
    occupied = ndimage.maximum_filter(scene[::2, ::2, ::2] > SOLID_DENSITY, max(1, round(40 / voxel_size)))
    blobs = []
    for _ in draw_count_range(contents.particles):
        centre = rng.random(3) * (np.array(shape) - 1)
        if occupied[tuple(centre.astype(int) // 2)]:
            continue
        occupied[get_bounding_region(centre / 2, 50 / voxel_size, occupied.shape)] = True
        if densities:
            _add_density(scene, densities[int(rng.integers(len(densities)))], centre, rng)
        else:
            blobs.append(transform_blobs(species[rng.integers(len(species))], centre * voxel_size, rng))
    scene += _render_blobs(blobs, shape, voxel_size, sigma)

    for _ in draw_count_range(contents.beads):
        centre, radius = rng.random(3) * shape, rng.uniform(25, 60) / voxel_size
        add_ball(scene, centre, radius, rng.uniform(4, 12))
    if contents.texture_std:
        texture = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), rng.uniform(10, 30) / voxel_size)
        scene += contents.texture_std / (texture.std() or 1) * texture
    return scene


def _render_blobs(parts: list[Array], shape: Shape, voxel_size: float, sigma: float) -> Array:
    """Render each blob as a Gaussian of `sigma` Å."""
    blobs = np.concatenate([EMPTY_BLOBS, *parts])
    density = splat_points(blobs[:, :3] / voxel_size, blobs[:, 3] / voxel_size**3, shape)
    return np.asarray(ndimage.gaussian_filter(density, sigma / voxel_size, truncate=3))


def _add_density(scene: Array, density: Array, centre: Array, rng: Generator) -> None:
    region = get_bounding_region(centre, 0.6 * max(density.shape), scene.shape)
    rotation = Rotation.random(rng=rng).as_matrix()
    offset = (np.array(density.shape) - 1) / 2 + rotation @ ([span.start for span in region] - centre)
    scene[region] += ndimage.affine_transform(density, rotation, offset, scene[region].shape, order=1)
