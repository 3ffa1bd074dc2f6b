"""Trains on arrays through the same calls as jvs-train, and stores the rows of slow benchmarks incrementally."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import click
import torch

from benchmarks.common import RESULTS_DIR, report_table
from jvs.runtime import Model
from jvs.runtime.results.saving import save_array
from jvs.train.cli.train import train_and_export
from jvs.train.core import loop
from jvs.train.core.options import RunOptions
from jvs.train.tomogram.training import TomogramTraining

CORE_COUNT = 2


def train_and_denoise(directory: Path, volumes: dict, method: str, minutes: float, threads=None, **options):
    """Train `directory`/run, and return its output for `volumes["noisy"]` and its step count."""

    def save_input(name):
        save_array(directory / f"{name}.mrc", volumes[name], (10.0,) * 3)
        return directory / f"{name}.mrc"

    if method == "halves":
        training = TomogramTraining(even=[save_input("even")], odd=[save_input("odd")], method=method, **options)
    else:
        training = TomogramTraining([str(save_input("noisy"))], method=method, **options)
    state = train_and_export(training, RunOptions(directory / "run", minutes, threads=threads))
    with Model.load(directory / "run") as model:
        return model.run(volumes["noisy"]), state.step


@dataclass(frozen=True)
class BenchmarkBudget:
    """`minutes` of wall time on two cores or, with `use_cpu_time`, the same CPU time on one thread."""

    minutes: float
    use_cpu_time: bool

    def __str__(self) -> str:
        if self.use_cpu_time:
            return f"{60 * CORE_COUNT * self.minutes:g} CPU-s, one thread"
        return f"{self.minutes:g} min, " + ("a GPU" if torch.cuda.is_available() else f"{CORE_COUNT} cores")

    def train_and_denoise(self, directory: Path, volumes: dict, method: str, **options):
        if not self.use_cpu_time:
            return train_and_denoise(directory, volumes, method, self.minutes, CORE_COUNT, **options)
        with mock.patch.object(loop, "time", SimpleNamespace(monotonic=time.process_time)):
            return train_and_denoise(directory, volumes, method, CORE_COUNT * self.minutes, 1, **options)


def add_budget_options(default_minutes: float):
    """Return a decorator that adds the options of a `BenchmarkBudget`."""
    minutes = click.option("--minutes", default=float(default_minutes), help="Training time per row, on two cores.")
    busy = click.option("--busy", is_flag=True, help="Use the same CPU time on one thread, for a loaded machine.")
    return lambda command: minutes(busy(command))


def store_row(table_name: str, row_name: str, row: dict) -> None:
    """Add or replace a row of a table in the results directory, and report the table."""
    path = RESULTS_DIR / table_name / f"{row_name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(row))
    report_table(table_name, [json.loads(row_path.read_text()) for row_path in sorted(path.parent.glob("*.json"))])
