"""Shared benchmark utilities: data paths, result tables, process measurement and the Gaussian baseline."""

import json
import os
import platform
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import psutil
from scipy import ndimage

from jvs.runtime import Model
from jvs.runtime.arrays import Array
from jvs.runtime.settings import count_usable_cores
from jvs.runtime.volumes import open_volume

RESULTS_DIR = Path(os.environ.get("JVS_RESULTS", "results"))
INFER_SCRIPT = Path(sys.executable).with_name("jvs-infer")
_FLOAT_FORMATS = {0.01: "z.2g", 1: "z.3f", 100: "z.2f", 1000: "z.1f"}
"""The format of a column whose maximum magnitude is below each limit."""


def get_data_path(name: str) -> Path:
    if "JVS_TEST_DATA" not in os.environ:
        sys.exit(f"set JVS_TEST_DATA to a directory that contains {name}; see docs/benchmarks.md")
    return Path(os.environ["JVS_TEST_DATA"]) / name


def read_array(path: Path) -> Array:
    with open_volume(path) as volume:
        return volume.read()


def read_test_data(name: str) -> Array:
    return read_array(get_data_path(name))


def describe_cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {count_usable_cores()} cores"


def _format_column(column: list) -> list[str]:
    max_magnitude = max((abs(value) for value in column if isinstance(value, float)), default=0)
    float_format = next((spec for limit, spec in _FLOAT_FORMATS.items() if max_magnitude < limit), "z.0f")
    return [_format_cell(value, float_format) for value in column]


def _format_cell(value, float_format: str) -> str:
    if isinstance(value, float):
        return format(value, float_format)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)


def report_table(name: str, rows: list[dict]) -> None:
    """Print `rows` as a Markdown table, and write `name`.md and `name`.json to the results directory."""
    headings = list(dict.fromkeys(key for row in rows for key in row))
    columns = [_format_column([row.get(heading) for row in rows]) for heading in headings]
    table = "\n".join("| " + " | ".join(cells) + " |" for cells in [headings, ["---"] * len(headings), *zip(*columns)])
    RESULTS_DIR.mkdir(parents=True, exist_ok=True)
    (RESULTS_DIR / f"{name}.json").write_text(json.dumps({"machine": describe_cpu(), "rows": rows}, indent=1))
    (RESULTS_DIR / f"{name}.md").write_text(f"{describe_cpu()}\n\n{table}\n")
    print(f"\n{name} ({describe_cpu()})\n\n{table}", flush=True)


@dataclass(frozen=True)
class ProcessMeasurement:
    seconds: float
    private_mib: float
    stdout: str


def measure_process(command: list) -> ProcessMeasurement:
    """Run `command`, and measure its wall time and its peak private memory, sampled every 10 ms."""
    start_time, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output, psutil.Popen(list(map(str, command)), stdout=output) as process:
        while process.poll() is None:
            try:
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - getattr(memory, "shared", 0))
            except psutil.Error:
                break
            time.sleep(0.01)
        process.wait()
        output.seek(0)
        stdout = output.read()
    if process.returncode:
        sys.exit(f"exit status {process.returncode} from {command}")
    return ProcessMeasurement(time.perf_counter() - start_time, peak_bytes / 2**20, stdout)


def apply_best_gaussian(noisy: Array, metric) -> Array:
    """Apply the isotropic Gaussian filter that maximises `metric`. Selecting σ with the ground truth favours it."""
    best_result = noisy
    for sigma in np.arange(0.4, 5, 0.15):
        result = ndimage.gaussian_filter(noisy, sigma)
        if metric(result) < metric(best_result):
            break
        best_result = result
    return best_result


def add_model_options(command):
    """Add the options that `load_models` takes."""
    command = click.option("--restorer", type=Path, help="Model to use instead of that of --restore.")(command)
    return click.option("--model", type=Path, help="Model to use instead of the default one.")(command)


def load_models(model: Path | None, restorer: Path | None) -> tuple[Model, Model]:
    """Return the denoising and the restoring model. A path of None selects the bundled one."""
    return Model.load(model), Model.load(restorer) if restorer else Model.load(restore=True)
