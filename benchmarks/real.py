"""Real data without ground truth: a microtubule's lattice, held-out half tomograms, and pure noise."""

import tempfile
from pathlib import Path

import click
import numpy as np
from scipy import fft, ndimage, stats

from benchmarks.common import (
    RESULTS_DIR,
    add_model_options,
    apply_best_gaussian,
    load_models,
    read_test_data,
    report_table,
)
from benchmarks.training import train_and_denoise
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet
from jvs.train.evaluate.metrics import compute_correlation
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.tilt_series import TiltSeries

TUBE_SLOPE_Z, TUBE_SLOPE_X = 0.000, -0.316  # dz/dy and dx/dy of the microtubule's axis


def measure_lattice(noisy, result, voxel_size=10.52, peak_count=20):
    """Return the fraction of amplitude retained in the strongest 35–52 Å peaks, and in the rest of that shell."""
    z, y, x = np.meshgrid(*map(fft.fftfreq, noisy.shape[:2]), fft.rfftfreq(noisy.shape[2]), indexing="ij")
    radius = np.sqrt(z**2 + y**2 + x**2) / voxel_size
    shell = (radius > 1 / 52) & (radius < 1 / 35)
    input_amplitudes, output_amplitudes = (np.abs(fft.rfftn(each - each.mean()))[shell] for each in (noisy, result))
    order = np.argsort(input_amplitudes)
    groups = order[-peak_count:], order[: int(0.99 * len(order))]
    peak_gain, noise_gain = (float(output_amplitudes[group].sum() / input_amplitudes[group].sum()) for group in groups)
    return {"peaks kept": peak_gain, "shell noise kept": noise_gain, "ratio": peak_gain / noise_gain}


def average_cross_sections(tube):
    """Return the mean of the 40 central XZ sections, aligned to the tube's axis."""
    offsets = np.arange(-20, 20)
    sections = tube[:, tube.shape[1] // 2 + offsets].transpose(1, 0, 2)
    shifts = np.outer(offsets, (-TUBE_SLOPE_Z, -TUBE_SLOPE_X))
    aligned_sections = [ndimage.shift(image, shift, order=1, mode="nearest") for shift, image in zip(shifts, sections)]
    return ndimage.zoom(np.mean(aligned_sections, axis=0), (1, 1 / np.hypot(1, TUBE_SLOPE_X)), order=1)


def measure_ring_closure(tube, radius=10.5):
    """Return the mean density of the wall's weakest 60° arc, relative to that of its strongest."""
    image = average_cross_sections(tube)
    image = image - np.median(image)
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    circle = radius * np.stack([np.sin(angles), np.cos(angles)])
    centres = np.mgrid[12 : image.shape[0] - 12 : 0.5, 12 : image.shape[1] - 12 : 0.5].reshape(2, -1, 1)
    profiles = ndimage.map_coordinates(image, centres + circle[:, None], order=1)
    arc_means = ndimage.uniform_filter1d(profiles[profiles.mean(1).argmax()], 20, mode="wrap")
    return float(arc_means.min() / arc_means.max())


def measure_residual_signal(noisy, result):
    """Return the fraction of the tube's smoothed projection along z that remains in `noisy - result`."""
    tube, residual = (ndimage.gaussian_filter(volume.mean(0), 1.5) for volume in (noisy, noisy - result))
    return float(np.polyfit(tube.ravel(), residual.ravel(), 1)[0])


def measure_hallucination(noise, result):
    """Structure hallucinated from noise appears as heavy tails, or as a pattern with the model's step of 4 voxels."""
    interior = (result[4:-4, 4:-4, 4:-4] - result.mean()) / noise.std()
    z, y, x = (length // 4 for length in interior.shape)
    mean_block = interior[: 4 * z, : 4 * y, : 4 * x].reshape(z, 4, y, 4, x, 4).mean((0, 2, 4))
    return {
        "spread / input σ": float(interior.std()),
        "peak / input σ": float(np.abs(interior).max()),
        "excess kurtosis": float(stats.kurtosis(interior.ravel())),
        "lattice / input σ": float(mean_block.std()),
    }


@click.command(help=__doc__)
@add_model_options
@click.option("--minutes", default=0.0, help="Also train on each volume for this many minutes.")
def main(minutes, **model_paths):
    denoiser, restorer = load_models(**model_paths)

    def run_models(noisy):
        yield "default", denoiser.run(noisy)
        yield "--restore", restorer.run(noisy)
        if minutes:
            with tempfile.TemporaryDirectory() as directory:
                yield "self-trained", train_and_denoise(Path(directory), {"noisy": noisy}, "recorrupt", minutes)[0]

    tube, rows = read_test_data("tomograms/microtubule_13pf.mrc"), []
    panels = [("microtubule", tube[18]), ("end on", average_cross_sections(tube))]
    baselines = [(f"Gaussian {sigma}", ndimage.gaussian_filter(tube, sigma)) for sigma in (1, (3, 0, 2.5))]
    for name, result in [*baselines, *run_models(tube)]:
        row = {"method": name, **measure_lattice(tube, result)}
        row["tube in residual"] = measure_residual_signal(tube, result)
        rows.append(row | {"closure": measure_ring_closure(result)})
        panels += [(name, result[18]), ("end on", average_cross_sections(result))]
    report_table("microtubule", rows)
    panels = [(title, render_greyscale(image, 500)) for title, image in panels]
    save_contact_sheet(panels, RESULTS_DIR / "microtubule.png", 4)

    rows = []
    for name in ("bead", "ribosome1", "ribosome2"):
        even, odd = (read_test_data(f"tomograms/{name}_{half}.mrc") for half in ("even", "odd"))
        baseline = apply_best_gaussian(even, lambda result, odd=odd: compute_correlation(result, odd))
        results = [("raw", even), ("best Gaussian", baseline), *run_models(even)]
        rows.append({"even half of": name} | {method: compute_correlation(result, odd) for method, result in results})
    report_table("halves", rows)

    series = TiltSeries(np.zeros((64, 128, 128), np.float32), 10, ImagingConfig(smoothing=0.7))
    inputs = {"simulated noise": series.reconstruct_volume(series.draw_noise(1, np.random.default_rng(0)))}
    inputs["bead, even-odd"] = read_test_data("tomograms/bead_even.mrc") - read_test_data("tomograms/bead_odd.mrc")
    inputs["subtomogram"] = read_test_data("tomograms/pytom_subtomo_particle0.mrc")
    rows, panels = [], []
    for title, noise in inputs.items():
        for name, result in [("Gaussian 1.5", ndimage.gaussian_filter(noise, 1.5)), *run_models(noise)]:
            rows.append({"input": title, "method": name, **measure_hallucination(noise, result)})
            panels.append((f"{title[:15]}: {name}", render_greyscale(result[len(result) // 2], 300)))
    report_table("pure_noise", rows)
    save_contact_sheet(panels, RESULTS_DIR / "pure_noise.png", len(panels) // 3)


if __name__ == "__main__":
    main()
