"""A thick specimen: cells crowded with molecules, in ice that contains gold, carbon and contamination.

Scenes are (Z, Y, X), are periodic along y and x, and have protein near 1 and ice at 0. Lengths are in Å.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy import fft

from jvs.runtime.arrays import Array, Shape
from jvs.train.core.rendering import add_ball
from jvs.train.tomogram.simulator.library import Molecule
from jvs.train.tomogram.simulator.membranes import add_bilayer
from jvs.train.tomogram.simulator.packing import fill_with_molecules, render_molecules
from jvs.train.tomogram.simulator.sparse import SOLID_DENSITY, SparseSceneConfig, make_sparse_scene

_MAX_STRUCTURE_DENSITY = 2.5
"""Synthetic filaments consist of points, which at small voxel sizes would be denser than any molecule."""
_REFERENCE_AREA = 1e6  # in Å², which is 0.01 µm²


@dataclass(frozen=True)
class CytoplasmConfig:
    crowding: float = 0.2
    """The target fraction of a cell's volume that molecules fill."""
    largest_fraction: float = 0.25
    """The fraction of `crowding` taken by the library's largest molecule, which in a real cell is the ribosome."""
    extracellular_crowding: float = 0.005
    """The fraction of the surrounding ice that molecules fill."""
    cell_coverage: float = 0.7
    """The fraction of the ice's area that cells cover."""
    ice_thickness: float = 0.85
    """As a fraction of the scene's depth."""
    structure_scale: float = 0.2
    """The counts of vesicles, filaments and lattices, relative to a sparse scene."""
    beads: float = 0.3
    """Gold beads per `_REFERENCE_AREA`."""
    contamination: float = 0.2
    """Frost clusters per `_REFERENCE_AREA`."""
    carbon: bool = False
    """Whether the edge of a carbon film crosses the scene."""

    @classmethod
    def draw_random(cls, rng: Generator) -> Self:
        """Cover the range from dilute samples to the interior of a bacterium."""
        is_dilute = rng.random() < 0.2
        return cls(
            crowding=float(np.exp(rng.uniform(np.log(0.005), np.log(0.08))) if is_dilute else rng.uniform(0.08, 0.3)),
            largest_fraction=float(rng.uniform(0.05, 0.4) * (rng.random() < 0.85)),
            extracellular_crowding=float(rng.choice([0, 0.05]) * rng.random() ** 2),
            cell_coverage=float(min(1, rng.uniform(0.35, 1.25))),
            ice_thickness=float(min(1, rng.uniform(0.55, 1.15))),
            structure_scale=float(rng.choice([0, 0.15, 0.6])),
            beads=float(rng.choice([0, 2.0], p=(0.7, 0.3))),
            contamination=float(rng.choice([0, 1.5], p=(0.85, 0.15))),
            carbon=bool(rng.random() < 0.08),
        )


def make_cytoplasm(
    shape: Shape, voxel_size: float, config: CytoplasmConfig, library: Sequence[Molecule], rng: Generator
) -> tuple[Array, Array]:
    """Return a scene, and the density of its free molecules alone. `library` has its largest molecule first."""
    half_thickness = config.ice_thickness * shape[0] * voxel_size / 2
    height = ((np.arange(shape[0], dtype=np.float32) - (shape[0] - 1) / 2) * voxel_size)[:, None, None]
    in_ice = np.broadcast_to(np.abs(height) <= half_thickness, shape)
    distance = _make_cell_distance_field(shape, voxel_size, height / half_thickness, config.cell_coverage, rng)

    scene = _make_cell_envelope(distance, voxel_size, rng)
    if config.structure_scale:
        counts = config.structure_scale * np.array([2.0, 2.5, 0.4]) * rng.exponential(1, 3)
        membranes, filaments, lattices = counts.tolist()
        contents = SparseSceneConfig(membranes, filaments, lattices, particles=0, texture_std=0)
        scene += np.minimum(make_sparse_scene(shape, voxel_size, contents, rng), _MAX_STRUCTURE_DENSITY)
    scene *= in_ice
    if config.carbon:
        scene += _make_carbon_film(shape, voxel_size, height + half_thickness, rng)

    free_mask = in_ice & (scene < SOLID_DENSITY)
    crowding, largest_fraction = config.crowding, config.largest_fraction
    blobs = fill_with_molecules(free_mask & (distance > 0), voxel_size, crowding, largest_fraction, library, rng)
    blobs += fill_with_molecules(free_mask & (distance < 0), voxel_size, config.extracellular_crowding, 0, library, rng)
    molecules = render_molecules(blobs, shape, voxel_size)
    scene += molecules
    _add_surface_objects(scene, voxel_size, half_thickness, config, rng)
    return scene, molecules


def _draw_smooth_field(shape: Shape, period: float, rng: Generator) -> Array:
    """Return a periodic random field with unit standard deviation, and features about `period` voxels apart."""
    axes = np.meshgrid(*map(fft.fftfreq, shape[:-1]), fft.rfftfreq(shape[-1]), indexing="ij", sparse=True)
    gain = np.exp(-sum(axis**2 for axis in axes) * period**2).astype(np.float32)
    gain.flat[0] = 0
    field: Array = fft.irfftn(fft.rfftn(rng.standard_normal(shape, np.float32)) * gain, shape)
    return field / np.float32(field.std() or 1)


def _make_cell_distance_field(
    shape: Shape, voxel_size: float, height: Array, cell_coverage: float, rng: Generator
) -> Array:
    """Approximate the signed distance to a cell surface, positive inside. `height` is ±1 at the ice's faces."""
    if cell_coverage >= 1:  # a lamella, cut from inside a cell
        return np.full(shape, np.inf, np.float32)
    # The outline is cropped from a larger field, or a narrow scene would have walls along y only.
    period = rng.uniform(1200, 2600) / voxel_size
    row_count = max(shape[1], round(2 * period))
    outline = _draw_smooth_field((row_count, shape[2]), period, rng)[: shape[1]]
    outline = outline - np.quantile(outline, 1 - cell_coverage)
    height_offset = rng.normal(0, 0.15) * _draw_smooth_field((row_count, shape[2]), period, rng)[: shape[1]]
    dome = np.tanh(outline / (outline.max() or 1) * rng.uniform(1, 3)) * rng.uniform(0.7, 1.6)
    level = (dome - (height + height_offset) ** 2).astype(np.float32)
    slope = np.sqrt(sum(np.square(change) for change in np.gradient(level, voxel_size)))
    return np.asarray(level / (slope + np.float32(1e-9)))


def _make_cell_envelope(distance: Array, voxel_size: float, rng: Generator) -> Array:
    """Return a bilayer on the cells' surface, sometimes with a wall or a second membrane outside it."""
    scene = np.zeros(distance.shape, np.float32)
    add_bilayer(scene, distance, voxel_size, rng)
    if rng.random() < 0.25:
        add_bilayer(scene, distance + rng.uniform(90, 250), voxel_size, rng)
    return scene


def _make_carbon_film(shape: Shape, voxel_size: float, height: Array, rng: Generator) -> Array:
    """Return a granular film with an irregular hole. `height` is measured from the ice's lower face."""
    coarse, fine = (_draw_smooth_field(shape[1:], period / voxel_size, rng) for period in (2500, 150))
    film = coarse + 0.05 * fine > 0.3
    layer = (height >= 0) & (height < rng.uniform(100, 250))
    grain = 1 + rng.uniform(0.1, 0.4) * _draw_smooth_field(shape, rng.uniform(25, 60) / voxel_size, rng)
    return np.asarray(rng.uniform(1, 2.5) * grain * (film & layer), np.float32)


def _add_surface_objects(
    scene: Array, voxel_size: float, half_thickness: float, config: CytoplasmConfig, rng: Generator
) -> None:
    """Add gold beads, mostly near the ice's faces, and frost clusters on those faces."""
    area = scene.shape[1] * scene.shape[2] * voxel_size**2 / _REFERENCE_AREA

    def draw_position(relative_height: float) -> Array:
        z = (scene.shape[0] - 1) / 2 + rng.choice([-1, 1]) * relative_height * half_thickness / voxel_size
        return np.array([z, *(rng.random(2) * scene.shape[1:])])

    radius, density = rng.uniform(25, 70), np.exp(rng.uniform(np.log(8), np.log(40)))
    for _ in range(rng.poisson(config.beads * area)):
        add_ball(scene, draw_position(rng.random() ** 0.4), rng.uniform(0.85, 1.15) * radius / voxel_size, density)
    for _ in range(rng.poisson(config.contamination * area)):
        centre, size = draw_position(1), rng.uniform(50, 200) / voxel_size
        for offset in rng.normal(0, size, (rng.integers(1, 5), 3)):
            add_ball(scene, centre + offset, rng.uniform(0.6, 1) * size, rng.uniform(0.8, 2.2))
