"""Sensitivity of both models to gain, spatially varying noise, voxel size, masks and noise level."""

import time

import click
import numpy as np
from matplotlib.figure import Figure
from scipy import fft, ndimage

from benchmarks import cell_data, table_s1
from benchmarks.cell import GAUSSIAN_SIGMAS
from benchmarks.common import RESULTS_DIR, add_model_options, load_models, report_table
from jvs.runtime import Model
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet
from jvs.runtime.settings import Options
from jvs.runtime.tasks.tomogram.phase_randomisation import randomise_phases
from jvs.runtime.tasks.tomogram.whitened_params import BLEND_WEIGHTS
from jvs.runtime.volumes.base import ArrayVolume, Geometry
from jvs.train.evaluate.metrics import compute_correlation, compute_psnr
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram

CROP_ORIGIN, CROP_SHAPE = (48, 100, 300), (120, 160, 180)
"""A region of the cell with many ribosomes, small enough to upsample to 3 Å."""
VOXEL_CASES = [(10, 10), (8, 8), (7, 7), (6, 6), (5, 5), (4, 4), (3, 3), (10, 1), (10, 2.5), (10, 5)]
"""Pairs of the true voxel size and the header's voxel size, in Å."""


def measure_uneven_noise(models: dict[str, Model]):
    cell = cell_data.load_tomogram("imod")
    ribosomes, width = cell_data.RibosomeReference(cell.shape), cell.shape[2]
    gain = np.geomspace(0.6, 1.65, width, dtype=np.float32)
    noise = randomise_phases(cell, np.random.default_rng(0)) - cell.mean()
    added_noise = noise * np.sqrt(np.linspace(1, 2, width, dtype=np.float32) ** 2 - 1)
    cases = {
        "plain": (cell, 1),
        "gain of 0.6 to 1.65": (cell * gain, gain),
        "noise of 1 to 2×": (cell + added_noise, 1),
    }
    rows = []
    for name, (volume, divisor) in cases.items():
        baselines = (ndimage.gaussian_filter(volume, sigma) / divisor for sigma in (*GAUSSIAN_SIGMAS, 4))
        row = {"input": name, "best Gaussian": max(ribosomes.score_volume(each)["match"] for each in baselines)}
        row |= {key: ribosomes.score_volume(model.run(volume) / divisor)["match"] for key, model in models.items()}
        rows.append(row)
    return rows


def resize_spectrum(volume, shape):
    """Pad or crop the cosine transform, which resamples with mirrored faces."""
    return fft.idctn(fft.dctn(volume, norm="forward"), s=shape, norm="forward")


def create_fine_volume(crop, voxel_size):
    """Upsample, and fill the new frequencies with white noise at the power of the crop's high x frequencies."""
    shape = tuple(round(length * cell_data.VOXEL_SIZE / voxel_size) for length in crop.shape)
    spectrum = fft.dctn(crop, norm="forward")
    depth, _, width = crop.shape
    amplitude = spectrum[: depth // 4, :, width // 2 : 2 * width // 3].std()
    fine_spectrum = amplitude * np.random.default_rng(0).standard_normal(shape, np.float32)
    fine_spectrum[tuple(map(slice, crop.shape))] = spectrum
    return fft.idctn(fine_spectrum, norm="forward")


def measure_voxel_sizes(models: dict[str, Model]):
    region = tuple(slice(start, start + length) for start, length in zip(CROP_ORIGIN, CROP_SHAPE))
    crop, ribosomes = cell_data.load_tomogram("imod")[region], cell_data.RibosomeReference(CROP_SHAPE, CROP_ORIGIN)
    rows = []
    for voxel_size, header_size in VOXEL_CASES:
        volume = ArrayVolume(create_fine_volume(crop, voxel_size))
        volume.geometry = Geometry((float(header_size),) * 3)
        result, row = ArrayVolume(np.empty_like(volume.array)), {"data, Å": voxel_size, "header, Å": str(header_size)}
        for name, model in models.items():
            start_time = time.perf_counter()
            summary = model.stream_volume(volume, result, Options())
            throughput = result.array.size / (time.perf_counter() - start_time) / 1e6
            row |= {"downsampling": float(summary.estimates.get("downsampling", 1))}
            row[name] = ribosomes.score_volume(resize_spectrum(result.array, CROP_SHAPE))["match"]
        rows.append(row | {"Mvoxel/s": throughput})
    return rows


def measure_masks(models: dict[str, Model]):
    config = SimulationConfig((96, 192, 192), sigma=0.25, dark=True, imaging=ImagingConfig(defocus=3))
    volumes = simulate_tomogram(config, 3)
    noisy = (volumes["noisy"] - volumes["noisy"].mean()) / volumes["noisy"].std()
    hard_mask = np.zeros((96, 1, 1), np.float32)
    hard_mask[16:80] = 1
    soft_mask = ndimage.gaussian_filter1d(hard_mask, 3, axis=0)
    cases = {
        "no mask": noisy,
        "padding at the mean": noisy * hard_mask,
        "padding 4 σ from it": (noisy + 4) * hard_mask,
        "padding 20 σ from it, not exactly constant": fft.ifftn(fft.fftn((noisy + 20) * hard_mask)).real,
        "soft mask, 3 σ": (noisy + 3) * soft_mask,
        "soft mask, 20 σ": (noisy + 20) * soft_mask,
    }
    targets, interior = dict(zip(models, (volumes["truth"], volumes["object"]))), slice(28, 68)
    rows = [{"input": name} for name in cases]
    for row, volume in zip(rows, cases.values()):
        for key, model in models.items():
            row[key] = compute_correlation(model.run(volume)[interior], targets[key][interior])
    return rows


def measure_noise_levels(models: dict[str, Model]):
    """The column "network alone" is the output with the input's blend weight set to 0."""
    model, (noisy, truth) = models["default"], table_s1.simulate_scene()
    rows = []
    for gain in (4, 2, 1, 0.5, 0.25, 0.12, 0.06, 0.01):
        volume = truth + np.float32(gain) * (noisy - truth)
        params = next(model.task.estimate_frame_params(ArrayVolume(volume), Options()))
        blend_weights = params.auxiliary_inputs[BLEND_WEIGHTS] * np.float32([1, 0])
        auxiliary_inputs = params.auxiliary_inputs | {BLEND_WEIGHTS: blend_weights}
        network_result = model.run_normalised(params.normalise(volume), auxiliary_inputs) * params.scale
        results = {"input": volume, "network alone": network_result, "default": model.run(volume)}
        rows.append({"σ": 0.15 * gain} | {name: compute_psnr(result, truth) for name, result in results.items()})
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="σ of the projections' noise", ylabel="PSNR, dB", ylim=(20, 52))
    for name, style in (("input", "s:"), ("network alone", "^--"), ("default", "o-")):
        axes.plot([row["σ"] for row in rows], [row[name] for row in rows], style, label=name, fillstyle="none")
    axes.legend()
    figure.savefig(RESULTS_DIR / "noise_levels.png")
    return rows


def measure_null_contrast(models: dict[str, Model]):
    """Contrast (difference of Gaussians, σ 2 and 16) in phase-randomised noise, over the median ribosome's peak."""
    cell = cell_data.load_tomogram("imod")
    centres, split_y = cell_data.RibosomeReference(cell.shape).centres.astype(int), cell.shape[1] // 2
    volume = cell.copy()
    volume[:, split_y:] = randomise_phases(cell, np.random.default_rng(0))[:, split_y:]
    methods = {"Gaussian of 3 voxels": lambda values: ndimage.gaussian_filter(values, 3)}
    rows, panels = [], []
    for name, method in (methods | {key: model.run for key, model in models.items()}).items():
        result = method(volume)
        contrast = ndimage.gaussian_filter(result, 16) - ndimage.gaussian_filter(result, 2)
        peaks = [contrast[z - 4 : z + 5, y - 4 : y + 5, x - 4 : x + 5].max() for z, y, x in centres if y < split_y - 16]
        null_contrast = contrast[:, split_y + 16 :] / np.median(peaks)
        row = {"method": name, "highest contrast in the noise": float(null_contrast.max())}
        rows.append(row | {"% of its voxels over 0.5": 100 * float(np.mean(null_contrast > 0.5))})
        panels.append((name, render_greyscale(result[len(result) // 2], 652, clip_fraction=0.006)))
    save_contact_sheet(panels, RESULTS_DIR / "null_contrast.png", 2)
    return rows


BENCHMARKS = {
    "uneven_noise": measure_uneven_noise,
    "voxel_sizes": measure_voxel_sizes,
    "masks": measure_masks,
    "noise_levels": measure_noise_levels,
    "null_contrast": measure_null_contrast,
}


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@add_model_options
def main(tables, **model_paths):
    models = dict(zip(("default", "--restore"), load_models(**model_paths)))
    for name in tables or BENCHMARKS:
        report_table(name, BENCHMARKS[name](models))


if __name__ == "__main__":
    main()
