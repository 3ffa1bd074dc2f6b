"""Follows the protocol of the JVS paper's Table S1, on one PolNet scene that is not the paper's.

The scene is imaged as by `benchmarks.quality --volumes` with correlated noise and σ 0.15. The noise is then scaled
until the noisy volume has the paper's PSNR. Each row is stored when it is finished.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
from scipy import optimize

from benchmarks import peers
from benchmarks.blindspot import VARIANTS
from benchmarks.common import RESULTS_DIR, apply_best_gaussian, get_data_path
from benchmarks.training import BenchmarkBudget, add_budget_options, store_row
from jvs.runtime import Model
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet
from jvs.train.evaluate.metrics import compute_psnr, compute_ssim
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram

PAPER_NOISY_PSNR = 23.67
SEED = 204
TRAINED_METHODS = {"JVS, no edge term": "none", "JVS, Kirsch": "kirsch", "JVS, Sobel": "sobel"}
TRAINED_METHODS["JVS, published form"] = "published"
METHODS = ["noisy", "best Gaussian", "Topaz", "bundled default", *TRAINED_METHODS]


def simulate_scene():
    """Return the noisy volume and the noise-free reconstruction."""
    with np.load(get_data_path("polnet.npz")) as scene:
        density = scene["density"].astype(np.float32)
    config = SimulationConfig(sigma=0.15, imaging=ImagingConfig(tilts=61, smoothing=0.7))
    volumes = simulate_tomogram(config, SEED, density)
    return volumes["noisy"], volumes["truth"]


def match_noisy_psnr(noisy, truth):
    """Scale the noise to `PAPER_NOISY_PSNR`, measured without a fitted gain, which would itself reduce the noise."""
    return truth + (noisy - truth) * optimize.brentq(
        lambda gain: compute_psnr(truth + gain * (noisy - truth), truth, fit=False) - PAPER_NOISY_PSNR, 0.01, 100
    )


def run_untrained_method(method, noisy, metric):
    if method == "best Gaussian":
        return apply_best_gaussian(noisy, metric)
    if method == "Topaz":
        return peers.run_topaz_best_sign(noisy, metric)
    return Model.load().run(noisy) if method == "bundled default" else noisy


@click.command(help=__doc__)
@add_budget_options(60)
@click.option("--method", "methods", type=click.Choice(METHODS), multiple=True, default=METHODS)
def main(minutes, busy, methods):
    noisy, truth = simulate_scene()
    noisy, budget = match_noisy_psnr(noisy, truth), BenchmarkBudget(minutes, busy)
    for method in methods:
        row = {"method": method, "budget": None, "steps": None}
        if method == "Topaz" and not peers.TOPAZ_PYTHON:
            continue
        if method in TRAINED_METHODS:
            with tempfile.TemporaryDirectory() as directory:
                volumes, options = {"noisy": noisy}, VARIANTS[TRAINED_METHODS[method]]
                result, row["steps"] = budget.train_and_denoise(Path(directory), volumes, "blindspot", **options)
            row["budget"] = str(budget)
        else:
            result = run_untrained_method(method, noisy, lambda result: compute_psnr(result, truth))
        use_fit = method != "noisy"
        row |= {"PSNR": compute_psnr(result, truth, use_fit), "SSIM": compute_ssim(result, truth, use_fit)}
        store_row("table_s1", f"{METHODS.index(method)}", row | {"gain, dB": row["PSNR"] - PAPER_NOISY_PSNR})
        images = {method: result[len(result) // 2], "truth": truth[len(truth) // 2]}
        panels = [(title, render_greyscale(image, 384)) for title, image in images.items()]
        save_contact_sheet(panels, RESULTS_DIR / "table_s1" / f"{METHODS.index(method)}.png")


if __name__ == "__main__":
    main()
