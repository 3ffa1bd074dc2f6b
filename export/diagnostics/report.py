"""Runs every benchmark case, and writes the JSON report."""

import json
import logging
import math
import multiprocessing
import signal
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jvs.export.diagnostics.benchmark_case import BenchmarkCase, ReportRow, run_case
from jvs.export.diagnostics.machine import anonymise_message, describe_machine
from jvs.runtime.arrays import Shape
from jvs.runtime.backends import BACKEND_PRIORITY, has_device
from jvs.runtime.errors import JvsError, format_error, make_missing_extra_error
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL, ModelFile, resolve_model_path
from jvs.runtime.results import atomic

log = logging.getLogger("jvs")
_DEFAULT_GPU_SHAPE = (512, 1024, 1024)  # a large binned tomogram
_DEFAULT_CPU_SHAPE = (96, 192, 192)  # small enough for the slowest network to fit the default memory budget


@dataclass(frozen=True)
class DiagnosticsConfig:
    """The options --model, --backend, --built-in and --shape of jvs-check."""

    model_paths: tuple[Path, ...]
    backends: tuple[str, ...]
    include_built_in: bool
    shape: Shape | None


@dataclass(frozen=True)
class _ModelUnderTest:
    name: str
    path: Path
    is_trained: bool
    """Random weights give meaningless output, so only a trained model is run on a whole file."""


def write_report(output: Path, config: DiagnosticsConfig, overwrite: bool) -> bool:
    """Return True if every model ran on at least one backend, and no backend failed after initialising."""
    models = _list_trained_models(config)
    if output.is_dir() or any(output.exists() and output.samefile(model.path) for model in models):
        raise JvsError(f"--output {output} is a directory or an input model; choose another file for the report")
    atomic.reject_existing_output(output, overwrite)
    output.parent.mkdir(parents=True, exist_ok=True)
    skip_reasons: dict[str, str] = {}
    results: dict[str, dict[str, ReportRow]] = {}
    with tempfile.TemporaryDirectory(prefix=".jvs-check-", dir=output.parent) as scratch_directory:
        if config.include_built_in and not config.model_paths:
            models += _export_built_in_models(Path(scratch_directory), skip_reasons)
        for model in models:
            results[model.name] = dict(_run_backends(model, config, Path(scratch_directory)))
            _add_speedups(results[model.name])
    report = {"machine": describe_machine(), "results": results, "left_out": skip_reasons}
    atomic.write_bytes(output, json.dumps(_round_floats(report), indent=1).encode() + b"\n")
    log.info("wrote %s", output)
    statuses_per_model = [{row["status"] for row in rows.values()} for rows in results.values()]
    return all("ok" in statuses and "failed" not in statuses for statuses in statuses_per_model)


def _list_trained_models(config: DiagnosticsConfig) -> list[_ModelUnderTest]:
    if not config.model_paths:
        return [
            _ModelUnderTest(f"bundled {path.stem}", path, True)
            for path in (BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL)
        ]
    # A file name may be private, so the report identifies user models by number.
    files = [ModelFile.read(resolve_model_path(path)) for path in config.model_paths]
    return [_ModelUnderTest(f"model {number}", file.path, True) for number, file in enumerate(files, 1)]


def _export_built_in_models(directory: Path, skip_reasons: dict[str, str]) -> Iterator[_ModelUnderTest]:
    """Yield each network that exports successfully. Record the error of any other in `skip_reasons`."""

    def record_skip(name: str, error: Exception) -> None:
        skip_reasons[name] = anonymise_message(format_error(error))
        log.warning("skipping %s: %s", name, format_error(error))

    try:
        from jvs.export.diagnostics.networks import get_built_in_exporters
    except ModuleNotFoundError as error:
        record_skip("the built-in networks", make_missing_extra_error(error.name or "torch", "train"))
        return
    for name, exporter in get_built_in_exporters().items():
        log.info("exporting the built-in %s network", name)
        model = _ModelUnderTest(f"built-in {name}", directory / f"{name}.onnx", False)
        try:
            exporter(model.path)
        except Exception as error:
            record_skip(model.name, error)
        else:
            yield model


def _run_backends(model: _ModelUnderTest, config: DiagnosticsConfig, scratch: Path) -> Iterator[tuple[str, ReportRow]]:
    for backend, device in BACKEND_PRIORITY:
        if (config.backends and backend not in config.backends) or not has_device(backend, device):
            continue
        shape = config.shape or (_DEFAULT_CPU_SHAPE if device == "cpu" else _DEFAULT_GPU_SHAPE)
        row = _run_in_subprocess(BenchmarkCase(model.path, backend, device, shape, model.is_trained, scratch))
        name = f"{backend} on {device}"
        if "reason" in row:
            reason = row["reason"].removeprefix(f"cannot use {name}: ")
            log.info("%s, %s: %s: %s", model.name, name, row["status"], reason)
            row["reason"] = anonymise_message(reason.replace(str(model.path), "<path>").replace(str(scratch), "<path>"))
        else:
            log.info("%s, %s: ok, %.3g Mvoxel/s on the device", model.name, name, row["device_mvoxel_s"])
        yield name, row


def _run_in_subprocess(case: BenchmarkCase) -> ReportRow:
    """Isolate the case, so that a library that crashes or corrupts the GPU state fails only this row."""
    context = multiprocessing.get_context("spawn")
    # With the default SIGINT handler, Ctrl-C does not print a second traceback from the child.
    with ProcessPoolExecutor(1, context, signal.signal, (signal.SIGINT, signal.SIG_DFL)) as pool:
        try:
            return pool.submit(run_case, case).result()
        except BrokenProcessPool:
            return {"status": "failed", "reason": "the subprocess crashed, or was killed for running out of memory"}


def _add_speedups(rows: dict[str, ReportRow]) -> None:
    """Add each backend's throughput relative to eager PyTorch on the same device."""
    for backend, device in BACKEND_PRIORITY:
        row, eager_row = (rows.get(f"{name} on {device}", {}) for name in (backend, "torch"))
        if row.get("status") == eager_row.get("status") == "ok":
            row["times_eager_torch"] = row["device_mvoxel_s"] / eager_row["device_mvoxel_s"]


def _round_floats(value: Any) -> Any:
    """Round to three significant digits, recursively. NaN and infinity, which JSON lacks, become None."""
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.3g}") if math.isfinite(value) else None
    return value
