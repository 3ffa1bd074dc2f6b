"""Light-field quality and speed against Richardson-Lucy, and the ablation studies of the V2V3D supplement."""

import tempfile
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from skimage import data
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import RESULTS_DIR, read_test_data, report_table
from benchmarks.lightfield_data import (
    add_camera_noise,
    add_training_options,
    load_published_psf,
    project_volume,
    save_stacks,
    time_call,
    train_on_views,
)
from benchmarks.richardson_lucy import find_best_iteration, run_richardson_lucy
from jvs.runtime import Model
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.fit import fit
from jvs.train.core.options import RunOptions
from jvs.train.evaluate.metrics import compute_psnr
from jvs.train.lightfield.networks import registry
from jvs.train.lightfield.objectives import LossWeights
from jvs.train.lightfield.optics import Microscope, compute_wave_psf
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf, centre_kernels
from jvs.train.lightfield.simulator.views import simulate_lightfield
from jvs.train.lightfield.training import ARCHITECTURES, LightfieldTraining
from jvs.train.registry import load_run

FRAME_SIZE = 192
BORDER_WIDTH = 32  # pixels outside each edge of the frame, for a specimen that extends beyond it
NEURON_BACKGROUND = 118
run_option = click.option("--run", default=RESULTS_DIR / "lightfield", type=Path, show_default=True)


def simulate_scenes(psf: Psf, first_seed):
    for seed, (scene, photons) in enumerate(product(("mixed", "cells"), (10, 30, 100)), first_seed):
        name = f"{'sparse' if scene == 'mixed' else 'dense'}, {photons} photons"
        yield name, *simulate_lightfield(psf, (FRAME_SIZE, FRAME_SIZE), scene, photons, seed=seed)


def generate_external_volumes(depth):
    """Yield (name, volume, out-of-frame border width) for volumes independent of the package's simulator."""
    neuron = (read_test_data("lightfield/specimens/neuron.tif") - NEURON_BACKGROUND).clip(0)
    yield "real neuron", neuron[6 : 6 + depth, -FRAME_SIZE:, 32 : 32 + FRAME_SIZE], 0
    size, rng = FRAME_SIZE + 2 * BORDER_WIDTH, np.random.default_rng(700)
    texture = np.stack([np.roll(data.gravel(), (7 * z, 3 * z), (0, 1))[:size, :size] for z in range(depth)]) / 255
    blobs = data.binary_blobs(size, 0.09, 3, 0.35, rng=rng)[: 3 * depth].reshape(depth, 3, size, size).mean(axis=1)
    yield "textured blobs", (blobs * texture)[:, BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH], 0
    points = np.moveaxis(np.indices(texture.shape), 0, -1) * (3, 1, 1)
    sites = rng.random((160, 3)) * (3 * depth, size, size)
    distances, nearest = KDTree(sites).query(points, 2)
    intensities = rng.random(len(sites))[nearest[..., 0]] ** 2
    voronoi = ((distances[..., 1] - distances[..., 0] - 4) / 4).clip(0, 1) * intensities
    yield "packed polyhedra, past the frame", voronoi * texture, BORDER_WIDTH


def simulate_specimen_scenes(psf: Psf, peak_photons=30):
    rng = np.random.default_rng(701)
    for name, volume, border in generate_external_volumes(psf.kernels.shape[1]):
        frame = (slice(None), slice(border, border + FRAME_SIZE), slice(border, border + FRAME_SIZE))
        intensity = project_volume(FftProjector(psf.kernels, volume.shape[1:]), volume)[frame]
        gain = peak_photons / intensity.max()
        yield name, (gain * volume[frame]).astype(np.float32), add_camera_noise(gain * intensity, rng)


def compare_with_richardson_lucy(table_suffix, run, psf: Psf, scenes):
    """Report the PSNR of the run's model and of Richardson-Lucy, and save the central slice of each."""
    model, projector, rows, panels = Model.load(run), FftProjector(psf.kernels, (FRAME_SIZE, FRAME_SIZE)), [], []
    for name, truth, views in scenes:
        rl_psnr, iteration, rl_result = find_best_iteration(views, projector, truth)
        smoothed_psnr = find_best_iteration(ndimage.gaussian_filter(views, (0, 1, 1)), projector, truth)[0]
        model_psnr = compute_psnr(result := model.run(views), truth)
        row = {"scene": name, "RL": rl_psnr, "iteration": iteration, "RL, smoothed": smoothed_psnr, "fast": model_psnr}
        rows.append(row | {"over RL": model_psnr - rl_psnr, "over smoothed": model_psnr - smoothed_psnr})
        z = len(truth) // 2
        images = {name: views[0], "RL": rl_result[z], "fast": result[z], "truth": truth[z]}
        panels += [(title, render_greyscale(image, 256)) for title, image in images.items()]
    report_table(f"{run.name}_{table_suffix}", rows)
    save_contact_sheet(panels, RESULTS_DIR / f"{run.name}_{table_suffix}.png", 4)


@click.group(help=__doc__)
def main():
    RESULTS_DIR.mkdir(parents=True, exist_ok=True)


@main.command("train")
@add_training_options
@run_option
def train_model(minutes, steps, run):
    """Train one fast model on the noisy views of six simulated scenes."""
    psf = load_published_psf()
    train_on_views([views for *_, views in simulate_scenes(psf, 300)], psf, run, minutes, steps)


@main.command("quality")
@run_option
def measure_quality(run):
    """PSNR on six new scenes from the same distribution as those of `train`."""
    psf = load_published_psf()
    compare_with_richardson_lucy("quality", run, psf, simulate_scenes(psf, 400))


@main.command("specimens")
@add_training_options
@click.option("--simulated", type=float)
@click.option("--run", type=Path, help="Score this run instead of training on the specimens' noisy views.")
def measure_specimens(minutes, steps, simulated, run):
    """PSNR on the real neuron, and on dense textured volumes independent of the package's simulator."""
    psf = load_published_psf()
    scenes = list(simulate_specimen_scenes(psf))
    if run is None:
        run = RESULTS_DIR / ("own_views" if simulated is None else f"own_views_simulated_{simulated:g}")
        train_on_views([views for *_, views in scenes], psf, run, minutes, steps, simulated=simulated)
    compare_with_richardson_lucy("specimens", run, psf, scenes)


def count_gigaflops(architecture, psf: Psf, device):
    network = registry.build_network(architecture, psf.kernels).to(device)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 13, 512, 512, device=device))
    return counter.get_total_flops() / 1e9


@main.command("speed")
@run_option
def measure_speed(run):
    """Time for 13×512×512 to 39×512×512, and the tiling error. Excludes model loading and transfer function setup."""
    psf, model, network = load_published_psf(), Model.load(run), load_run(run)
    truth, views = simulate_lightfield(psf, (512, 512), seed=500)
    projector = FftProjector(psf.kernels, (512, 512))
    iteration_count = find_best_iteration(views, projector, truth)[1]
    rl_seconds = time_call(lambda: run_richardson_lucy(iteration_count, views, projector))
    model_seconds = time_call(lambda: model.run(views), 5)
    with create_runtime_model(network) as eager_model:
        eager_seconds = time_call(lambda: eager_model.run(views, offset=0), 3)
    untiled, tiled = (Model.load(run, precision="fp32", tile=tile).run(views) for tile in (None, (13, 384, 384)))
    gigaflops = count_gigaflops(network.architecture, psf, "cpu")
    metrics = {
        f"Richardson-Lucy, {iteration_count} iterations, s": rl_seconds,
        f"fast ({model.backend.description}), s": model_seconds,
        "speed-up": rl_seconds / model_seconds,
        "the same network in eager PyTorch, s": eager_seconds,
        "fast, GFLOP": gigaflops,
        "paper's network / fast, arithmetic": count_gigaflops(ARCHITECTURES["paper"], psf, "meta") / gigaflops,
        "tiled against whole, RMS / σ": float((tiled - untiled).std() / untiled.std()),
        "tiled against whole, largest / peak": float(abs(tiled - untiled).max() / untiled.max()),
    }
    report_table("lightfield_speed", [{"what": key, "value": f"{value:.3g}"} for key, value in metrics.items()])


ABLATIONS = {
    "as published (7:6)": {},
    **{f"split {count}:{13 - count}": {"split": list(range(1, 2 * count, 2))} for count in range(1, 6)},
    "max fusion": {"fusion": "max"},
    "learned fusion": {"fusion": "learned"},
    "without view-to-view": {"view_to_view": False},
    "without alignment": {"alignment": "none"},
    "alignment by the whole PSF": {"alignment": "psf"},
    "without FFT loss": {"loss_weights": LossWeights(fft=0)},
    "without de-crosstalk loss": {"loss_weights": LossWeights(crosstalk=0)},
}


@main.command("studies")
@click.option("--steps", default=400)
@click.option("--width", default=4)
def run_ablations(steps, width):
    """Ablations of the paper's network at reduced width, on a 7×64×64 scene, with the same step count and seed."""
    psf = Psf(centre_kernels(compute_wave_psf(Microscope(pixel=0.672, spacing=3), 7, 64)), (3e4, 6720, 6720))
    truth, views = simulate_lightfield(psf, (64, 64), seed=600)
    rl_psnr = find_best_iteration(views, FftProjector(psf.kernels, (64, 64)), truth)[0]
    rows = [
        {"variant": "a constant", "PSNR": compute_psnr(0 * truth, truth)},
        {"variant": "Richardson-Lucy", "PSNR": rl_psnr},
    ]
    for name, options in ABLATIONS.items():
        with tempfile.TemporaryDirectory() as directory:
            run, paths = Path(directory, "run"), save_stacks(directory, [views])
            training = LightfieldTraining(paths, psf, "paper", offset=0, width=width, **options)
            fit(training, RunOptions(run, steps=steps, learning_rate=1e-3))
            with create_runtime_model(load_run(run)) as model:
                rows.append({"variant": name, "PSNR": compute_psnr(model.run(views, offset=0), truth)})
        click.echo(rows[-1], err=True)
    report_table("lightfield_studies", rows)


if __name__ == "__main__":
    main()
