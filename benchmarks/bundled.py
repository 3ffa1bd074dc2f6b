"""PSNR of the bundled models on held-out sparse simulated scenes, against the best Gaussian filter and Topaz."""

from dataclasses import replace
from functools import partial

import click
import numpy as np

from benchmarks import peers
from benchmarks.common import add_model_options, apply_best_gaussian, get_data_path, load_models, report_table
from jvs.train.evaluate.metrics import compute_psnr
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.sparse import SparseSceneConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram

BASE_CONFIG = SimulationConfig((64, 128, 128))
CASES = {
    "Hamming, σ 0.1": replace(BASE_CONFIG, sigma=0.1),
    "Hamming, σ 0.3, dark": replace(BASE_CONFIG, sigma=0.3, dark=True),
    "plain ramp": replace(BASE_CONFIG, imaging=ImagingConfig(filter="ramp", tilts=61)),
    "smoothed, dark": replace(BASE_CONFIG, sigma=0.2, dark=True, imaging=ImagingConfig(smoothing=0.8)),
    "SIRT-like, 14 Å": replace(BASE_CONFIG, voxel_size=14, sigma=0.2, imaging=ImagingConfig(filter="sirt")),
    "CTF, dose, 7 Å, dark": replace(BASE_CONFIG, voxel_size=7, dark=True, imaging=ImagingConfig(defocus=4, dose=120)),
    "low-passed, ±45°": replace(BASE_CONFIG, sigma=0.25, imaging=ImagingConfig(31, 45, "ramp", cutoff=0.2)),
    "crowded, beads, dark": replace(BASE_CONFIG, sigma=0.05, dark=True, contents=SparseSceneConfig(3, 3, 1, 250, 2)),
}


@click.command(help=__doc__)
@add_model_options
def main(**model_paths):
    (denoiser, restorer), rows = load_models(**model_paths), []
    for seed, (name, config) in enumerate(CASES.items(), 100):
        volumes = simulate_tomogram(replace(config, densities=get_data_path("densities")), seed)
        noisy = volumes["noisy"]
        truth_metric, object_metric = (partial(compute_psnr, truth=volumes[target]) for target in ("truth", "object"))
        baseline = truth_metric(apply_best_gaussian(noisy, truth_metric))
        row = {"case": name, "Gaussian": baseline}
        if peers.TOPAZ_PYTHON:
            row["Topaz, gain"] = truth_metric(peers.run_topaz_best_sign(noisy, truth_metric)) - baseline
        row["default, gain"] = truth_metric(denoiser.run(noisy)) - baseline
        baseline = object_metric(apply_best_gaussian(noisy, object_metric))
        row["Gaussian, to the object"] = baseline
        rows.append(row | {"--restore, gain": object_metric(restorer.run(noisy)) - baseline})
    rows.append({"case": "mean"} | {key: float(np.mean([row[key] for row in rows])) for key in list(rows[0])[1:]})
    report_table("bundled", rows)


if __name__ == "__main__":
    main()
