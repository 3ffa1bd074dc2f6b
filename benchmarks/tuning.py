"""Fine-tuning gain, and the accuracy of the run's verdict. Rows are stored one by one, so can be run separately."""

import logging
import shutil
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import click

from benchmarks.cell_data import FILTERS, RibosomeReference, load_tomogram
from benchmarks.common import RESULTS_DIR, apply_best_gaussian
from benchmarks.training import BenchmarkBudget, add_budget_options, store_row
from benchmarks.tuning_cases import INPUT_MODES, OUT_OF_DISTRIBUTION_CASES, simulate_case
from jvs.runtime import Model
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.train.core.run_directory import RunDirectory
from jvs.train.evaluate.metrics import compute_psnr

SINGLE_VOLUME, FRAME_HALVES, TILT_HALVES = INPUT_MODES
VERDICT_CASES = [
    ("thick cell", SINGLE_VOLUME),
    ("thick cell", FRAME_HALVES),
    ("thick cell, 5° steps", TILT_HALVES),
    ("thick cell, 5° steps", FRAME_HALVES),
    ("sparse", SINGLE_VOLUME),
    ("sparse", TILT_HALVES),
    ("sparse, gold, uneven noise", SINGLE_VOLUME),
    ("sparse, low-passed", SINGLE_VOLUME),
    ("sparse, small", FRAME_HALVES),
]
MAX_REGRESSION_DB = 0.1
"""A verdict of "better" is a false positive if the PSNR drops by more than this."""
only_option = click.option("--only", "name_filter", default="", help="Run only the rows whose names contain this text.")


def fine_tune_model(table_name: str, row_name: str, volumes: dict, method: str, budget: BenchmarkBudget):
    """Return the output and the first columns of its row. Copy the run's comparison image to the table's directory."""
    with tempfile.TemporaryDirectory() as directory:
        result, step_count = budget.train_and_denoise(Path(directory), volumes, method)
        run = RunDirectory(Path(directory, "run"))
        (RESULTS_DIR / table_name).mkdir(parents=True, exist_ok=True)
        shutil.copy(run.comparison_file, RESULTS_DIR / table_name / f"{row_name}.png")
        verdict = "better" if run.summary_file.read_text().startswith("Verdict: better") else "no gain"
        best_score = min(entry["score"] for entry in run.load_checkpoint("last")[1]["history"][1:])
        row = {"case": row_name, "budget": str(budget), "steps": step_count, "score": best_score, "verdict": verdict}
        row["holds the bundled file"] = run.model_file.read_bytes() == BUNDLED_DENOISING_MODEL.read_bytes()
        return result, row


def run_simulated_cases(table_name: str, cases, budget: BenchmarkBudget, name_filter: str) -> None:
    for case, input_mode in cases:
        row_name = f"{case}; {input_mode}"
        if name_filter not in row_name:
            continue
        acquisition = simulate_case(case)
        volumes, metric = acquisition.get_volumes(input_mode), partial(compute_psnr, truth=acquisition.truth)
        method = "recorrupt" if input_mode == SINGLE_VOLUME else "halves"
        result, row = fine_tune_model(table_name, row_name, volumes, method, budget)
        with Model.load() as model:
            baseline = metric(model.run(volumes["noisy"]))
        gain = metric(result) - baseline
        row["best Gaussian"] = metric(apply_best_gaussian(volumes["noisy"], metric))
        is_verdict_correct = row["verdict"] != "better" or gain > -MAX_REGRESSION_DB
        store_row(table_name, row_name, row | {"bundled": baseline, "gain": gain, "verdict holds": is_verdict_correct})


@click.group(help=__doc__)
def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")


@main.command("cell")
@add_budget_options(3)
@click.option("--filter", "filter_names", type=click.Choice(FILTERS), multiple=True, default=FILTERS)
def tune_on_cell(minutes, busy, filter_names):
    """Fine-tune on the real cell, from a single volume."""
    for filter_name in filter_names:
        raw, budget = load_tomogram(filter_name), BenchmarkBudget(minutes, busy)
        result, row = fine_tune_model("tuning_cell", filter_name, {"noisy": raw}, "recorrupt", budget)
        ribosomes = RibosomeReference(raw.shape)
        scores = bundled_scores = ribosomes.score_volume(result)
        if not row["holds the bundled file"]:
            with Model.load() as model:
                bundled_scores = ribosomes.score_volume(model.run(raw))
        for key in ("match", "picks"):
            row |= {key: scores[key], f"bundled {key}": bundled_scores[key]}
        store_row("tuning_cell", filter_name, row)


@main.command("unlike")
@add_budget_options(5)
@only_option
def tune_out_of_distribution(minutes, busy, name_filter):
    """Fine-tune on out-of-distribution specimens and noise, from a single volume and from both kinds of halves."""
    cases = product(OUT_OF_DISTRIBUTION_CASES, INPUT_MODES)
    run_simulated_cases("tuning_unlike", cases, BenchmarkBudget(minutes, busy), name_filter)


@main.command("verdict")
@add_budget_options(5)
@only_option
def check_verdicts(minutes, busy, name_filter):
    """Compare the verdict with the ground truth where little gain is possible. `unlike` also reports this."""
    run_simulated_cases("tuning_verdict", VERDICT_CASES, BenchmarkBudget(minutes, busy), name_filter)


if __name__ == "__main__":
    main()
