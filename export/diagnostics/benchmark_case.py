"""Measures one model on one backend: startup time, parity with the CPU, tile latency and file throughput."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jvs.export.diagnostics.timing import create_probe, time_tile
from jvs.runtime.arrays import Shape
from jvs.runtime.backends.parity import TOLERANCE, measure_parity_error
from jvs.runtime.batch.jobs import denoise_file
from jvs.runtime.errors import format_error
from jvs.runtime.model import Model
from jvs.runtime.models.file import ModelFile
from jvs.runtime.results.saving import save_array

ReportRow = dict[str, Any]


@dataclass(frozen=True)
class BenchmarkCase:
    model_path: Path
    backend: str
    device: str
    volume_shape: Shape
    """Applies only to the axes that the model tiles."""
    should_time_file: bool
    scratch_directory: Path
    """Holds the engine cache and the test volumes."""


def run_case(case: BenchmarkCase) -> ReportRow:
    """Return the measurements, with a `status` of ok, failed, or unusable (loading failed, or no tile fits in memory).

    Call it in a subprocess: it sets JVS_CACHE, so that the engine build is timed and the user's cache is unchanged.
    """
    os.environ["JVS_CACHE"] = str(case.scratch_directory / "cache")
    row: ReportRow = {"status": "unusable"}
    try:
        start_time = time.perf_counter()
        with Model.load(case.model_path, backend=case.backend, device=case.device) as model:
            row["description"] = model.backend.description
            row["start_s"] = time.perf_counter() - start_time
            shape = model.task.apply_fixed_axes(case.volume_shape)
            tile = model.select_tile_shape(shape)
            row["status"] = "failed"
            row.update(_measure_tile(model, ModelFile.read(case.model_path), tile))
            row["engine_build_s"] = model.backend.build_seconds
            if not row["parity_error"] <= TOLERANCE["fp16"]:
                return row | {"reason": f"parity_error against the CPU exceeds the tolerance of {TOLERANCE['fp16']}"}
            if case.should_time_file:
                row.update(_time_file(model, shape, case.scratch_directory))
    except Exception as error:
        return row | {"reason": format_error(error)}
    return row | {"status": "ok"}


def _measure_tile(model: Model, file: ModelFile, tile: Shape) -> ReportRow:
    """`device_mvoxel_s` includes pre- and post-processing on a GPU. `tile_ms` adds host work and transfers."""
    timings = time_tile(model, tile, duration_seconds=2.0, max_run_count=20)
    return {
        "tile": tile,
        "parity_error": measure_parity_error(file, model.backend, tile),
        "tile_ms": 1e3 * float(np.median(timings.total_seconds)),
        "device_mvoxel_s": timings.result.size / float(np.median(timings.compute_seconds)) / 1e6,
    }


def _time_file(model: Model, shape: Shape, directory: Path) -> ReportRow:
    """Time denoising an MRC file. The new input is probably in the page cache; the output is flushed to disk."""
    input_path, output_path = directory / "volume.mrc", directory / "result.mrc"
    try:
        save_array(input_path, create_probe(model.task, shape))
        start_time = time.perf_counter()
        denoise_file(input_path, output_path, model=model)
        seconds = time.perf_counter() - start_time
    finally:
        input_path.unlink(missing_ok=True)
        output_path.unlink(missing_ok=True)
    voxel_count = math.prod(model.metadata.get_result_shape(shape))
    return {"file_shape": shape, "file_s": seconds, "file_mvoxel_s": voxel_count / seconds / 1e6}
