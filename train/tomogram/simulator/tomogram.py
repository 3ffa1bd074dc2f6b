"""Simulates a tomogram: the object, the ground truth, the noisy volume, and its even and odd halves."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.random import Generator

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.errors import UsageError
from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig, make_cytoplasm
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.library import (
    convert_maps_to_molecules,
    make_synthetic_molecules,
    read_densities,
    read_molecules,
)
from jvs.train.tomogram.simulator.sparse import SOLID_DENSITY, SparseSceneConfig, make_sparse_scene
from jvs.train.tomogram.simulator.tilt_series import TiltSeries

_DEFAULT_SPARSE_SIGMA = 0.15
_MAX_SLAB_TILT = 75  # in degrees; a ray's path through a periodic slab diverges towards 90°
_MAX_PARTICLE_COUNT = 1e9  # ends the retries for a volume that is too small to hold any particle


@dataclass(frozen=True)
class SimulationConfig:
    shape: Shape = (96, 160, 160)
    voxel_size: float = 10.0
    """In Å; it sets the scale of every feature."""
    sigma: float | None = None
    """The projections' noise, as a fraction of their range. For cytoplasm the default is that of a typical dose."""
    dark: bool = False
    contents: SparseSceneConfig | CytoplasmConfig = field(default_factory=SparseSceneConfig)
    """An isolated sparse scene, or a thick one that is periodic along x."""
    imaging: ImagingConfig = field(default_factory=ImagingConfig)
    densities: Path | None = None
    """A directory of density maps to use as particles."""
    molecules: Path | None = None
    """An .npz file of molecules to fill cytoplasm with."""


def simulate_tomogram(config: SimulationConfig, seed: int = 0, scene: Array | None = None) -> dict[str, Array]:
    """Return (Z, Y, X) volumes of a generated specimen, or of the density `scene`.

    The truth is the reconstruction of noise-free projections. For cytoplasm it uses enough tilts to have no
    undersampling artifacts.
    """
    rng = np.random.default_rng([seed, 7])
    is_thick = isinstance(config.contents, CytoplasmConfig)
    if is_thick and (max_angle := abs(config.imaging.pretilt) + config.imaging.max_tilt) > _MAX_SLAB_TILT:
        raise UsageError(f"|--pretilt| + --max-tilt is {max_angle:g}°, above the limit of {_MAX_SLAB_TILT}° for a cell")
    if scene is None:
        scene = _make_scene(config, rng)
    sign = -1 if config.dark else 1
    series = ideal = TiltSeries(scene, config.voxel_size, config.imaging, is_periodic=is_thick)
    if is_thick:
        ideal = TiltSeries(scene, config.voxel_size, config.imaging.densify_tilts(len(scene)), is_periodic=True)
    if is_thick and config.sigma is None:
        noise = config.imaging.compute_noise_std(config.voxel_size) * series.draw_unit_noise(rng)
    else:
        noise = series.draw_noise(_DEFAULT_SPARSE_SIGMA if config.sigma is None else config.sigma, rng)
    noisy = sign * series.projections + noise
    even, odd = series.reconstruct_volume(noisy, 0), series.reconstruct_volume(noisy, 1)
    truth = sign * ideal.reconstruct_volume(ideal.projections)
    return {"object": sign * scene, "truth": truth, "noisy": (even + odd) / 2, "even": even, "odd": odd}


def _make_scene(config: SimulationConfig, rng: Generator) -> Array:
    densities = read_densities(config.densities, config.voxel_size) if config.densities else []
    contents = config.contents
    if isinstance(contents, CytoplasmConfig):
        if config.molecules:
            library = read_molecules(config.molecules)
        elif densities:
            library = convert_maps_to_molecules(densities, config.voxel_size)
        else:
            library = make_synthetic_molecules(rng)
        return make_cytoplasm(config.shape, config.voxel_size, contents, library, rng)[0]
    scene = make_sparse_scene(config.shape, config.voxel_size, contents, rng, densities)
    while np.abs(scene).max() < SOLID_DENSITY and contents.particles < _MAX_PARTICLE_COUNT:  # retry an empty scene
        contents = replace(contents, particles=4 * contents.particles + 1)
        scene = make_sparse_scene(config.shape, config.voxel_size, contents, rng, densities)
    return scene
