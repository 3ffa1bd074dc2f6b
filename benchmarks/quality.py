"""PSNR and SSIM of every tomogram method on the same scenes, at three levels of white and of y-correlated noise.

Each result is stored as soon as it is complete, so rows can be run separately, with different budgets.
"""

import json
import tempfile
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import peers
from benchmarks.common import RESULTS_DIR, apply_best_gaussian, get_data_path, read_array, report_table
from benchmarks.training import train_and_denoise
from jvs.runtime import Model
from jvs.runtime.batch.inputs import find_sources
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet
from jvs.train.evaluate.metrics import compute_psnr, compute_ssim
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.sparse import SparseSceneConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram

TRAINED_METHODS = {
    "jvs": ("blindspot", {}),
    "jvs-published": ("blindspot", {"published": True}),
    "recorrupt": ("recorrupt", {}),
    "halves": ("halves", {}),
}
METHODS = ["noisy", "gaussian", "topaz", "n2v", "bundled", *TRAINED_METHODS]


def simulate_cases(scene_directory, name_suffix):
    """Yield (name, volumes) for names that end in `name_suffix`. Each volume in `scene_directory` is a scene."""
    scenes = {"": None}
    if scene_directory:
        scenes = {f"{source.name.stem} ": source.files[0] for source in find_sources([str(scene_directory)])}
    grid = product(scenes.items(), {"white": 0, "correlated": 0.7}.items(), (0.1, 0.15, 0.2))
    for seed, ((scene, path), (noise_type, smoothing), sigma) in enumerate(grid, 200):
        densities = None if path else get_data_path("densities")
        imaging, contents = ImagingConfig(tilts=61, smoothing=smoothing), SparseSceneConfig(texture_std=0)
        config = SimulationConfig(sigma=sigma, contents=contents, imaging=imaging, densities=densities)
        if (name := f"{scene}{noise_type} {sigma}").endswith(name_suffix):
            yield name, simulate_tomogram(config, seed, path and read_array(path))


def run_method(method, volumes, minutes):
    """Return the output, and a description of the training budget."""
    noisy, budget = volumes["noisy"], f"{minutes:g} min on {torch.get_num_threads()} core(s)"
    if method in TRAINED_METHODS:
        training_method, options = TRAINED_METHODS[method]
        with tempfile.TemporaryDirectory() as directory:
            return train_and_denoise(Path(directory), volumes, training_method, minutes, **options)[0], budget
    if method == "n2v":
        return peers.run_careamics(noisy, minutes)[0], budget
    if method in ("topaz", "gaussian"):
        baseline = peers.run_topaz_best_sign if method == "topaz" else apply_best_gaussian
        return baseline(noisy, lambda result: compute_psnr(result, volumes["truth"])), ""
    return Model.load().run(noisy) if method == "bundled" else noisy, ""


def pivot_records(records):
    """Return one row per method and budget, with one column per case."""
    cases, rows = sorted({record["case"] for record in records}, key=lambda case: ("white" not in case, case)), []
    baselines = {record["case"]: record["psnr"] for record in records if record["row"] == "gaussian"}
    row_keys = {(record["row"], record["budget"]) for record in records}
    for method, budget in sorted(row_keys, key=lambda key: (METHODS.index(key[0]), key[1])):
        by_case = {each["case"]: each for each in records if (each["row"], each["budget"]) == (method, budget)}
        row = {"method": method, "budget": budget} | dict.fromkeys(cases)
        row |= {case: f"{record['psnr']:.2f} / {record['ssim']:.2f}" for case, record in by_case.items()}
        gains = [record["psnr"] - baselines[case] for case, record in by_case.items() if case in baselines]
        rows.append(row | {"over Gaussian": f"{np.mean(gains):+.2f}" if gains else None})
    return rows


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(METHODS))
@click.option("--minutes", default=5.0)
@click.option("--only", "name_suffix", default="", help="Run only the cases whose names end with this, such as 0.15.")
@click.option("--volumes", "scene_directory", type=Path, help="Directory of noise-free volumes, such as SHREC's.")
def main(rows, minutes, name_suffix, scene_directory):
    output_directory = RESULTS_DIR / (f"quality_{scene_directory.resolve().name}" if scene_directory else "quality")
    output_directory.mkdir(parents=True, exist_ok=True)
    is_unavailable = {"topaz": not peers.TOPAZ_PYTHON, "n2v": not peers.CAREAMICS_PYTHON}
    for name, volumes in simulate_cases(scene_directory, name_suffix):
        for method in rows or [method for method in METHODS if not is_unavailable.get(method)]:
            (result, budget), truth = run_method(method, volumes, minutes), volumes["truth"]
            record = {"case": name, "row": method, "budget": budget, "psnr": compute_psnr(result, truth)}
            stem = f"{name} {method} {budget}".strip()
            (output_directory / f"{stem}.json").write_text(json.dumps(record | {"ssim": compute_ssim(result, truth)}))
            images = {method: result[len(result) // 2], "truth": truth[len(truth) // 2]}
            panels = [(title, render_greyscale(image, 400)) for title, image in images.items()]
            save_contact_sheet(panels, output_directory / f"{stem}.png")
    records = [json.loads(path.read_text()) for path in output_directory.glob("*.json")]
    report_table(output_directory.name, pivot_records(records))


if __name__ == "__main__":
    main()
