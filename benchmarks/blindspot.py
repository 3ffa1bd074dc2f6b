"""PSNR gain of JVS over the best Gaussian filter, with each edge term and as published. Rows are stored one by one."""

import shutil
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np

from benchmarks.common import RESULTS_DIR, apply_best_gaussian
from benchmarks.training import BenchmarkBudget, add_budget_options, store_row
from jvs.train.evaluate.metrics import compute_psnr
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.sparse import SparseSceneConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram

VARIANTS = {"none": {}, "kirsch": {"edge": "kirsch"}, "sobel": {"edge": "sobel"}, "published": {"published": True}}
NOISE_TYPES = ("white", "back-projected")
SEED = 201


def simulate_scene(noise_type: str) -> dict:
    """Simulate a sparse scene. White noise has the standard deviation of the back-projected noise that it replaces."""
    config = SimulationConfig(sigma=0.15, contents=SparseSceneConfig(texture_std=0), imaging=ImagingConfig(tilts=61))
    volumes = simulate_tomogram(config, SEED)
    if noise_type == "white":
        truth, noise_std = volumes["truth"], np.std(volumes["noisy"] - volumes["truth"])
        volumes["noisy"] = truth + noise_std * np.random.default_rng(SEED).standard_normal(truth.shape, np.float32)
    return volumes


@click.command(help=__doc__)
@add_budget_options(15)
@click.option("--form", "variants", type=click.Choice(list(VARIANTS)), multiple=True, default=list(VARIANTS))
@click.option("--noise", "noise_types", type=click.Choice(NOISE_TYPES), multiple=True, default=NOISE_TYPES)
def main(minutes, busy, variants, noise_types):
    budget = BenchmarkBudget(minutes, busy)
    for noise_type, variant in product(noise_types, variants):
        volumes, row_name = simulate_scene(noise_type), f"{noise_type}, {variant}"
        metric = partial(compute_psnr, truth=volumes["truth"])
        with tempfile.TemporaryDirectory() as directory:
            result, step_count = budget.train_and_denoise(Path(directory), volumes, "blindspot", **VARIANTS[variant])
            baseline = metric(apply_best_gaussian(volumes["noisy"], metric))
            row = {"noise": noise_type, "form": variant, "budget": str(budget), "steps": step_count}
            store_row("blindspot", row_name, row | {"best Gaussian": baseline, "gain": metric(result) - baseline})
            shutil.copy(Path(directory, "run/comparison.png"), RESULTS_DIR / "blindspot" / f"{row_name}.png")


if __name__ == "__main__":
    main()
