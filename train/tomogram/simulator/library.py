"""The molecules that fill scenes: from an .npz file of beads, from a directory of density maps, or synthetic."""

import itertools
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from jvs.runtime.arrays import Array
from jvs.runtime.batch.inputs import find_sources
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes import open_volume_with_error_context
from jvs.runtime.volumes.sampling import compute_finite_range
from jvs.train.tomogram.simulator.assemblies import DOMAIN_SPACING, make_protein

ATOM_VOLUME = 17.0  # Å³ per heavy atom of a protein
_MAX_RADIUS = 2000.0  # in Å; anything larger is not a molecule, or is in other units
_MAP_THRESHOLD = 0.1  # the fraction of a map's maximum above which a voxel belongs to the particle


@dataclass(frozen=True)
class Molecule:
    blobs: Array
    """(N, 4): z, y and x in Å from its centre, and the protein volume in Å³ with the same scattering."""

    @property
    def volume(self) -> float:
        return float(self.blobs[:, 3].sum())

    @property
    def radius(self) -> float:
        """The radius of a uniform ball with the same radius of gyration."""
        return float(np.sqrt(5 / 3 * np.square(self.blobs[:, :3]).sum(1).mean()))


def read_molecules(path: Path) -> list[Molecule]:
    """Return the molecules of an .npz file, largest first."""
    return sort_by_volume(read_named_molecules(path).values())


def read_named_molecules(path: Path) -> dict[str, Molecule]:
    """Read an .npz file whose arrays are (N, 4): three coordinates in Å, then the heavy atom count."""
    try:
        with np.load(path) as archive:
            arrays = {name: np.array(archive[name], np.float32) for name in archive.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise JvsError(f"{path} is not an .npz file of molecules") from None
    if not arrays:
        raise JvsError(f"{path} contains no molecules")
    return {name: _parse_molecule(name, beads, path) for name, beads in arrays.items()}


def _parse_molecule(name: str, beads: Array, path: Path) -> Molecule:
    has_valid_shape = beads.ndim == 2 and beads.shape[1] == 4 and len(beads) > 0
    if not has_valid_shape or not np.isfinite(beads).all() or beads[:, 3].min() <= 0:
        raise JvsError(f"{path}: {name} must have a row of x, y, z and a positive weight for each bead")
    offsets = beads[:, :3] - beads[:, :3].mean(0)
    if np.abs(offsets).max() > _MAX_RADIUS:
        raise JvsError(f"{path}: {name} extends more than {_MAX_RADIUS:.0f} Å from its centre")
    return Molecule(np.column_stack([offsets, beads[:, 3] * ATOM_VOLUME]))


def make_synthetic_molecules(rng: Generator) -> list[Molecule]:
    """Return one molecule of a ribosome's size, and 40 of the sizes of common proteins."""
    radii = [170, *rng.uniform(30, 90, 40)]
    return sort_by_volume([Molecule(_subdivide_blobs(make_protein(rng, radius))) for radius in radii])


def _subdivide_blobs(blobs: Array) -> Array:
    """Split each blob into eight beads, whose spacing is then about that of a real molecule's."""
    corners = np.array(list(itertools.product((-DOMAIN_SPACING / 4, DOMAIN_SPACING / 4), repeat=3)))
    positions = (blobs[:, None, :3] + corners).reshape(-1, 3)
    return np.column_stack([positions - positions.mean(0), np.repeat(blobs[:, 3] / len(corners), len(corners))])


def convert_maps_to_molecules(densities: Sequence[Array], voxel_size: float) -> list[Molecule]:
    """Make one bead per voxel of each map's particle. `voxel_size` is in Å."""
    molecules = []
    for density in densities:
        mask = density > _MAP_THRESHOLD * density.max()
        positions = np.argwhere(mask) * voxel_size
        molecules.append(Molecule(np.column_stack([positions - positions.mean(0), density[mask] * voxel_size**3])))
    return sort_by_volume(molecules)


def sort_by_volume(molecules: Iterable[Molecule]) -> list[Molecule]:
    """Return the molecules, largest first."""
    return sorted(molecules, key=lambda molecule: -molecule.volume)


def read_densities(directory: Path, voxel_size: float) -> list[Array]:
    """Return each map cropped to its particle, resampled to `voxel_size` Å, and scaled to the density of protein."""
    maps = []
    for source in find_sources([str(directory)]):
        if source.error_message:
            raise JvsError(f"{source.label}: {source.error_message}")
        with open_volume_with_error_context(source.files[0]) as volume:
            density, map_voxel_size = volume.read().astype(np.float32), volume.geometry.voxel_size
        compute_finite_range(density)
        density -= np.median(density)
        if density.max() < -density.min():
            density *= -1
        if not density.max() > 0:
            raise JvsError(f"{source.label}: the density map is constant")
        mask = density > _MAP_THRESHOLD * density.max()
        density = np.pad(density[ndimage.find_objects(mask.astype(np.uint8))[0]] / density[mask].mean(), 2)
        zoom = np.divide(map_voxel_size or voxel_size, voxel_size)
        if not np.allclose(zoom, 1, atol=0.02):
            density = ndimage.zoom(ndimage.gaussian_filter(density, np.maximum(0, 0.4 / zoom - 0.4)), zoom, order=1)
        maps.append(density)
    return maps
