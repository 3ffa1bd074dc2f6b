"""Simulated tomograms for fine-tuning, inside and outside the bundled model's training distribution."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from jvs.runtime.arrays import Array
from jvs.train.core.rendering import add_ball
from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig, make_cytoplasm
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.library import make_synthetic_molecules
from jvs.train.tomogram.simulator.sparse import SparseSceneConfig, make_sparse_scene
from jvs.train.tomogram.simulator.tilt_series import TiltSeries

SHAPE, THICK_SHAPE = (96, 160, 160), (192, 96, 160)
VOXEL_SIZE = 10.0  # Å
INPUT_MODES = ("one volume", "frames", "tilts")


@dataclass(frozen=True)
class SimulatedAcquisition:
    truth: Array
    halves: dict[str, tuple[Array, Array]]
    """The even and odd volumes, split by "frames" and by "tilts". Both pairs have the same mean."""

    def get_volumes(self, input_mode: str) -> dict[str, Array]:
        even, odd = self.halves.get(input_mode, self.halves["frames"])
        return {"noisy": (even + odd) / 2, "even": even, "odd": odd}


def image_scene(
    scene, imaging: ImagingConfig, rng, noise_ratio=None, noise_transform=lambda noise: noise, is_thick=False
):
    """The noise has `noise_ratio` times the truth's standard deviation or, if None, that of a typical dose."""
    series = ideal_series = TiltSeries(scene, VOXEL_SIZE, imaging, is_periodic=is_thick)
    if is_thick:
        ideal_series = TiltSeries(scene, VOXEL_SIZE, imaging.densify_tilts(len(scene)), is_periodic=True)
    truth = ideal_series.reconstruct_volume(ideal_series.projections)
    noise, frame_noise = (noise_transform(series.draw_unit_noise(rng)) for _ in range(2))
    noise_scale = np.float32(imaging.compute_noise_std(VOXEL_SIZE))
    if noise_ratio:
        noise_scale = noise_ratio * truth.std() / series.reconstruct_volume(noise).std()
    tilt_halves = tuple(series.reconstruct_volume(series.projections + noise_scale * noise, half) for half in (0, 1))
    mean, difference = sum(tilt_halves) / 2, noise_scale * series.reconstruct_volume(frame_noise)
    return SimulatedAcquisition(truth, {"tilts": tilt_halves, "frames": (mean + difference, mean - difference)})


def _create_warped_grid(rng, shape=SHAPE):
    """Return (3, Z, Y, X) coordinates with a random rotation and a smooth deformation."""
    warp = [ndimage.zoom(rng.normal(0, 3, (3, 4, 4)), np.divide(shape, (3, 4, 4)), order=2) for _ in range(3)]
    return np.tensordot(Rotation.random(rng=rng).as_matrix(), np.indices(shape) + warp, 1).astype(np.float32)


def simulate_cubic_membrane(rng, shape=SHAPE):
    """A gyroid with a period of 26 nm. The noise amplitude increases threefold along the tilt axis."""
    a, b, c = _create_warped_grid(rng, shape) * np.float32(2 * np.pi / 26)
    scene = np.exp(-(((np.sin(a) * np.cos(b) + np.sin(b) * np.cos(c) + np.sin(c) * np.cos(a)) / 0.3) ** 2))
    return image_scene(scene, ImagingConfig(), rng, 2.5, apply_ramp)


def simulate_muscle(rng):
    """Banded fibres in a hexagonal lattice, 14 nm apart. Half of the noise is correlated along the tilt axis."""
    a, b, c = _create_warped_grid(rng) * np.float32(2 * np.pi / 12)
    lattice = sum(np.cos(a * np.cos(angle) + b * np.sin(angle)) for angle in np.radians([0, 60, 120], dtype=np.float32))
    scene = np.exp(lattice - 3) * (1 + 0.5 * np.cos(1.3 * c))
    return image_scene(scene, ImagingConfig(filter="imod"), rng, 3, add_correlated_noise)


def simulate_capsids(rng, noise_ratio=2.5):
    """Close-packed shells of 16 nm diameter, each with a core, in a dual-axis tomogram."""
    scene = np.zeros(SHAPE, np.float32)
    for index in np.ndindex(*(length // 20 for length in SHAPE)):
        centre = 20 * np.add(index, 0.5) + rng.uniform(-2, 2, 3) + 10 * (index[0] % 2) * np.array([0, 1, 1])
        for radius, density in ((8, 1), (6.3, -1), (2.5, 1.3)):
            add_ball(scene, centre, radius, density)
    first, second = (
        image_scene(each, ImagingConfig(), rng, noise_ratio * 2**0.5) for each in (scene, scene.swapaxes(1, 2))
    )

    def average_axes(volume, transposed_volume):
        return (volume + transposed_volume.swapaxes(1, 2)) / 2

    halves = {name: tuple(map(average_axes, first.halves[name], second.halves[name])) for name in first.halves}
    return SimulatedAcquisition(average_axes(first.truth, second.truth), halves)


def simulate_sparse(rng, imaging, *noise_arguments, shape=SHAPE, **contents):
    scene = make_sparse_scene(shape, VOXEL_SIZE, SparseSceneConfig(**contents), rng)
    return image_scene(scene, imaging, rng, *noise_arguments)


def simulate_cell(rng, imaging, crowding=0.2):
    config = CytoplasmConfig(crowding, beads=0)
    scene, _ = make_cytoplasm(THICK_SHAPE, VOXEL_SIZE, config, make_synthetic_molecules(rng), rng)
    return image_scene(scene, imaging, rng, is_thick=True)


def apply_ramp(noise):
    return noise * np.linspace(0.5, 1.5, noise.shape[2], dtype=np.float32)


def add_correlated_noise(noise):
    return noise + 3 * ndimage.gaussian_filter1d(noise[::-1], 3, axis=2)


OUT_OF_DISTRIBUTION_CASES = {
    "cubic membrane, uneven noise": simulate_cubic_membrane,
    "muscle, smeared noise": simulate_muscle,
    "capsids, dual axis": simulate_capsids,
}
CASES = OUT_OF_DISTRIBUTION_CASES | {
    "sparse": lambda rng: simulate_sparse(rng, ImagingConfig(), 2),
    "sparse, gold, uneven noise": lambda rng: simulate_sparse(
        rng, ImagingConfig(smoothing=0.6), 1.5, apply_ramp, beads=2
    ),
    "sparse, low-passed": lambda rng: simulate_sparse(rng, ImagingConfig(filter="ramp", cutoff=0.15), 1.5),
    "sparse, small": lambda rng: simulate_sparse(rng, ImagingConfig(), 2, shape=(48, 64, 64), particles=200),
    "thick cell": partial(
        simulate_cell, imaging=ImagingConfig(filter="imod", defocus=2, dose=120, dose_weighted=False)
    ),
    "thick cell, 5° steps": partial(
        simulate_cell, imaging=ImagingConfig(tilts=25, filter="sirt", defocus=4), crowding=0.3
    ),
}


def simulate_case(name: str) -> SimulatedAcquisition:
    return CASES[name](np.random.default_rng([300, list(CASES).index(name)]))
