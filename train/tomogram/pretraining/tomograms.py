"""Generates simulated tomograms with their training targets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.tasks.tomogram.whitening import MOLECULE_BAND
from jvs.train.core.rendering import add_ball
from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig, make_cytoplasm
from jvs.train.tomogram.simulator.imaging import ImagingConfig, compute_gaussian_response
from jvs.train.tomogram.simulator.library import Molecule
from jvs.train.tomogram.simulator.packing import fill_with_molecules, render_molecules
from jvs.train.tomogram.simulator.sparse import SOLID_DENSITY, SparseSceneConfig, make_sparse_scene
from jvs.train.tomogram.simulator.tilt_series import METAL_DENSITY, TiltSeries

_THICK_PROBABILITY = 0.6  # thick scenes are larger than sparse ones, so their fraction of the patches is higher
_TOMOGRAMS_PER_SCENE = 2
_SMOOTHING_SIGMA = 2.5
"""In voxels. The denoised target blurs the low-contrast molecules of a thick scene by up to this much."""
_SMOOTHING_SNR_RANGE = (0.08, 0.2)
"""The smoothing strength falls from 1 to 0 over this range of high-frequency contrast divided by a tilt's noise."""
_CONTRAST_GAIN, _CONTRAST_SIGMA = 1.7, 12.0
"""Smoothed molecules get this gain, relative to their local mean at this σ in voxels."""


@dataclass(frozen=True)
class SimulatedTomogram:
    """Three (Z, Y, X) volumes with bright density, periodic along y and x."""

    noisy: Array
    denoised: Array
    """With the wedge, CTF and filter of `noisy`, but without noise or undersampling artifacts."""
    density: Array
    """The object itself, with protein near 1."""
    contrast: float
    """The gain from `density` to `denoised`, at the scale of molecules."""
    artifact: Array | float = 0.0
    """The offset added to `noisy` and `denoised` after the reconstruction."""


@dataclass(frozen=True)
class _Scene:
    density: Array
    voxel_size: float  # in Å
    molecules: Array | None = None
    """The free molecules of a thick scene."""


def generate_tomograms(
    libraries: Iterable[Sequence[Molecule]], min_length: int, rng: Generator
) -> Iterator[SimulatedTomogram]:
    """Yield `_TOMOGRAMS_PER_SCENE` tomograms of one scene per library, with edges of at least `min_length` voxels."""
    for library in libraries:
        voxel_size = float(np.exp(rng.normal(np.log(10.5), 0.25)).clip(5, 22))
        make_scene = _make_thick_scene if rng.random() < _THICK_PROBABILITY else _make_thin_scene
        scene = make_scene(voxel_size, library, min_length, rng)
        for _ in range(_TOMOGRAMS_PER_SCENE):
            yield _add_artifacts(_image_scene(scene, rng), rng)


def _make_thick_scene(voxel_size: float, library: Sequence[Molecule], min_length: int, rng: Generator) -> _Scene:
    depth = int(rng.choice([96, 128, 160, 192]))
    width = 192 if depth < 160 else 160
    cytoplasm = CytoplasmConfig.draw_random(rng)
    if rng.random() < 0.2:  # rich in membranes, as a eukaryotic lamella is
        cytoplasm = replace(cytoplasm, structure_scale=rng.uniform(0.4, 1.0))
    shape = _enlarge_shape((depth, 56, width), min_length)
    density, molecules = make_cytoplasm(shape, voxel_size, cytoplasm, library, rng)
    return _Scene(density, voxel_size, molecules)


def _make_thin_scene(voxel_size: float, library: Sequence[Molecule], min_length: int, rng: Generator) -> _Scene:
    default_counts = np.array([2.0, 3.0, 0.8, 80.0]) * (10 / voxel_size) ** 1.5
    counts = default_counts * np.exp(rng.normal(0, 0.6, 4)) * (rng.random(4) < (0.75, 0.8, 0.6, 0.8))
    if rng.random() < 0.25:  # a sample of filaments
        counts = default_counts * (0, 1.7, 0.3, 0.1)
    membranes, filaments, lattices, particles = counts.tolist()
    occupancy = 0.0
    if rng.random() < 0.6:  # take most particles from the library
        particles, occupancy = 0.3 * particles, min(0.06, 4e-4 * particles)
    large = library[: max(2, len(library) // 6)]
    beads = float(rng.choice([0, 2.0], p=(0.88, 0.12)))
    texture = float(rng.choice([0, 0.02, 0.06, 0.2], p=(0.47, 0.24, 0.24, 0.05)))
    contents = SparseSceneConfig(membranes, filaments, lattices, particles, beads, texture)
    while True:
        scene = make_sparse_scene(_enlarge_shape((64, 96, 112), min_length), voxel_size, contents, rng)
        blobs = fill_with_molecules(scene < SOLID_DENSITY, voxel_size, occupancy, rng.uniform(0, 0.3), large, rng)
        scene += rng.uniform(0.8, 1.3) * render_molecules(blobs, scene.shape, voxel_size)
        if np.mean(scene > SOLID_DENSITY) > 0.002:
            gain = np.float32(min(1, METAL_DENSITY / scene.max()))  # SNR is unchanged: noise is relative to the signal
            return _Scene(scene * gain, voxel_size)
        contents = replace(contents, particles=contents.particles + 20)


def _enlarge_shape(shape: Shape, min_length: int) -> Shape:
    return tuple(max(length, min_length) for length in shape)


def _image_scene(scene: _Scene, rng: Generator) -> SimulatedTomogram:
    is_thick = scene.molecules is not None
    imaging = _draw_imaging(is_thick, rng)
    noise_std = imaging.compute_noise_std(scene.voxel_size) * np.exp(rng.normal(0, 0.4))
    series = TiltSeries(scene.density, scene.voxel_size, imaging, is_periodic=True)
    dense_imaging = imaging.densify_tilts(len(scene.density))
    ideal = TiltSeries(_smooth_molecules(scene, imaging, noise_std), scene.voxel_size, dense_imaging, is_periodic=True)

    row_mask = _draw_row_mask(imaging.tilts, scene.density.shape[1], rng)
    mean = series.projections.mean(axis=(1, 2), keepdims=True)
    signal = series.reconstruct_volume(mean + (series.projections - mean) * row_mask)
    coverage = row_mask.mean(axis=0).T
    density = _fade_to_mean(scene.density, coverage)
    denoised = _fade_to_mean(ideal.reconstruct_volume(ideal.projections), coverage)
    contrast = _compute_contrast_gain(imaging, scene.voxel_size)

    if not is_thick and rng.random() < 0.1:  # noise that is not back-projected
        sigmas = rng.uniform(0, 1.2, 3) * (rng.random() < 0.5)
        noise = ndimage.gaussian_filter(rng.standard_normal(signal.shape, np.float32), sigmas, mode="wrap")
        if rng.random() < 0.5:
            signal, denoised, contrast = density, density, 1.0
    else:
        noise = series.reconstruct_volume(_draw_detector_noise(series, rng) * row_mask)
    noise *= np.float32(noise_std if is_thick else _measure_robust_std(signal) / _draw_snr(rng) / noise.std())
    if rng.random() < 0.4:  # thicker ice, and corners that fewer tilts cover
        amplitude = rng.uniform(0.04, 0.2)
        for axis in np.indices(noise.shape, np.float32, sparse=True):
            noise *= 1 + amplitude * np.sin(axis / rng.uniform(8, 40) + rng.uniform(0, 2 * np.pi))
    return SimulatedTomogram(signal + noise, denoised, density, contrast)


def _draw_imaging(is_thick: bool, rng: Generator) -> ImagingConfig:
    imaging = ImagingConfig.draw_random(rng)
    if not is_thick and rng.random() < 0.3:  # as after CTF correction, or with a phase plate
        imaging = replace(imaging, defocus=0.0, misalignment=0.0, dose=imaging.dose * int(rng.integers(2)))
    if rng.random() < 0.03:  # smoothed for viewing
        return replace(imaging, smoothing=rng.uniform(1, 2.5))
    if rng.random() < 0.02:
        return replace(imaging, cutoff=rng.uniform(0.05, 0.15))
    return imaging


def _draw_detector_noise(series: TiltSeries, rng: Generator) -> Array:
    noise = series.draw_unit_noise(rng)
    if rng.random() < 0.3:  # detectors and ice add power at low frequencies
        sigma = rng.uniform(0.6, 2.5)
        noise += rng.uniform(0.2, 1) * ndimage.gaussian_filter(noise, (0, sigma, sigma), mode="wrap")
    return noise


def _smooth_molecules(scene: _Scene, imaging: ImagingConfig, noise_std: float) -> Array:
    """Return the scene's density without the finest detail of its molecules, if it is thick and their SNR is low.

    The CTF amplifies that detail, but predictions of it are mostly wrong and appear as false specks. Least-squares
    estimates shrink the rest, so the molecules' contrast is raised until the output matches the input's. Membranes and
    filaments are unchanged. Dilute scenes are included, since crowded molecules too small to detect look like ice.
    """
    if scene.molecules is None:
        return scene.density
    fine_contrast = np.abs(imaging.compute_signal_transfer(np.full((1, 1, 1), 0.15), scene.voxel_size)).mean()
    strength, shape = float(np.interp(fine_contrast / noise_std, _SMOOTHING_SNR_RANGE, (1, 0))), scene.density.shape
    axes = np.meshgrid(fft.fftfreq(shape[0]), fft.fftfreq(shape[1]), fft.rfftfreq(shape[2]), indexing="ij", sparse=True)
    radius = np.sqrt(sum(np.square(axis, dtype=np.float32) for axis in axes))
    boost = 1 + strength * (_CONTRAST_GAIN - 1) * (1 - compute_gaussian_response(radius, _CONTRAST_SIGMA))
    change = boost * compute_gaussian_response(radius, strength * _SMOOTHING_SIGMA) - 1
    return np.asarray(scene.density + fft.irfftn(fft.rfftn(scene.molecules) * change, shape))


def _compute_contrast_gain(imaging: ImagingConfig, voxel_size: float) -> float:
    """Return the untilted view's gain from object to tomogram, averaged over `MOLECULE_BAND`."""
    across = np.linspace(0, MOLECULE_BAND[1], 25)[None, :, None]
    radial = np.hypot(across, across.transpose(0, 2, 1))
    imaging = replace(imaging, missing_tilts=())
    gains = imaging.compute_signal_transfer(radial, voxel_size)
    gains = gains * imaging.compute_reconstruction_weights(across, radial, voxel_size)
    step = imaging.angles[1] - imaging.angles[0]
    gain = gains[imaging.tilts // 2] / (step * np.maximum(across[0], 1e-6))
    band = (across[0] > 0) & (radial[0] > MOLECULE_BAND[0]) & (radial[0] < MOLECULE_BAND[1])
    return float(np.abs(gain[band]).mean())


def _draw_row_mask(tilt_count: int, row_count: int, rng: Generator) -> Array:
    """Return (tilts, 1, rows), 0 where a tilt has no data. At a tomogram's edge, tilts end at different rows."""
    row_mask = np.ones((tilt_count, 1, row_count), np.float32)
    if rng.random() < 0.07:
        ends = rng.uniform(0.15, 0.35) * row_count + rng.normal(0, rng.uniform(0, 8), (tilt_count, 1, 1))
        row_mask *= np.arange(row_count) > ends
    return row_mask


def _fade_to_mean(volume: Array, weight: Array) -> Array:
    mean = volume.mean()
    return volume if weight.min() == 1 else np.asarray(mean + (volume - mean) * weight)


def _draw_snr(rng: Generator) -> float:
    """Return a ratio of standard deviations: mostly 0.15 to 1.2, and for 5% of draws nearly noise-free."""
    median = 3.0 if rng.random() < 0.05 else 0.42
    return float(np.exp(rng.normal(np.log(median), 0.6)))


def _measure_robust_std(signal: Array) -> float:
    """Clip the extreme 1% of voxels, to ignore gold."""
    sample = signal[::2, ::2, ::2]
    return float(max(sample.clip(*np.quantile(sample, (0.005, 0.995))).std(), 0.01 * np.ptp(sample)))


def _add_artifacts(tomogram: SimulatedTomogram, rng: Generator) -> SimulatedTomogram:
    """Occasionally add a mask, a grid bar or a bubble, which a denoiser should preserve."""
    if rng.random() < 0.06:
        return _apply_mask(tomogram, rng)
    if rng.random() > 0.05:
        return tomogram
    shape = tomogram.noisy.shape
    artifact = np.zeros(shape, np.float32)
    if rng.random() < 0.5:
        axis = int(rng.integers(3))
        start = rng.integers(shape[axis])
        np.moveaxis(artifact, axis, 0)[start : start + rng.integers(6, shape[axis] // 4)] = 1
    else:
        add_ball(artifact, rng.random(3) * shape, rng.uniform(5, 18), 1)
    height = rng.choice([-1, 1]) * rng.uniform(3, 12) * tomogram.noisy.std()
    artifact = np.float32(height) * ndimage.gaussian_filter(artifact, rng.uniform(0, 2))
    return replace(tomogram, noisy=tomogram.noisy + artifact, denoised=tomogram.denoised + artifact, artifact=artifact)


def _apply_mask(tomogram: SimulatedTomogram, rng: Generator) -> SimulatedTomogram:
    """Replace one face by padding, with a hard or soft edge, at the mean or up to 4 standard deviations from it."""
    axis = int(rng.choice([0, 2]))
    mask = np.indices(tomogram.noisy.shape, sparse=True)[axis] > rng.integers(10, 30)
    mask = ndimage.gaussian_filter(mask.astype(np.float32), rng.choice([0, 5]) * rng.random())
    step = np.float32(rng.choice([0, 4]) * rng.uniform(-1, 1) * tomogram.noisy.std()) * (1 - mask)
    noisy, denoised = (_fade_to_mean(volume, mask) + step for volume in (tomogram.noisy, tomogram.denoised))
    return SimulatedTomogram(noisy, denoised, _fade_to_mean(tomogram.density, mask), tomogram.contrast, step)
