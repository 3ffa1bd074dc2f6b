"""File-to-file time for a batch of large tomograms on each GPU backend, against a plain copy and eager PyTorch.

    python -m benchmarks.gpu [--directory DIRECTORY]... [--backend NAME]... [--shape Z Y X] [--files COUNT]

Inputs are in the page cache, and results are flushed to disk. The time per file is measured over a batch, with the
model already loaded. The whole-process time is for jvs-infer on one file, with a warm engine cache.
"""

import math
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import speed
from benchmarks.common import INFER_SCRIPT, measure_process, report_table
from benchmarks.latency import measure_eager_torch
from jvs.export.diagnostics.timing import time_tile
from jvs.runtime import Model
from jvs.runtime.arrays import format_shape
from jvs.runtime.batch.jobs import Job
from jvs.runtime.batch.runner import LocalRunner, ModelConfig
from jvs.runtime.batch.sources import Source
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.settings import Options, parse_memory
from jvs.train.tomogram.networks import registry

BACKENDS = ("tensorrt", "onnxruntime", "torch")
STAGES = ("read", "upload", "compute", "download", "write")
EAGER_EDGE_LENGTH = 384


def time_batch(runner: LocalRunner, source, file_count):
    """Return the seconds per file. The results are deleted."""
    jobs = [Job(Source(source, (source,)), source.with_name(f"result{index}.mrc")) for index in range(file_count)]
    start_time = time.perf_counter()
    records = [record for _, record in runner.run_jobs(jobs, lambda job: None)]
    seconds = (time.perf_counter() - start_time) / file_count
    assert all(record.status == "done" for record in records), records
    for job in jobs:
        job.output.unlink()
    return seconds


def measure_backend(backend, sources, shape, file_count, eager_throughput):
    """Return the row of device metrics, and a row for each directory."""
    config = ModelConfig(BUNDLED_DENOISING_MODEL, backend, ("cuda",), "auto", None, parse_memory("2G"), None, False)
    runner = LocalRunner(config, Options())
    model: Model = runner._models[0]
    file_rows, tile = [], model.select_tile_shape(shape)
    throughput = math.prod(tile) / np.median(time_tile(model, tile, 1, 5).compute_seconds) / 1e9
    for directory, (source, copy_seconds) in sources.items():
        time_batch(runner, source, 1)
        model.timer.seconds.clear()
        cpu_start_time = time.process_time()
        seconds = time_batch(runner, source, file_count)
        row = {"backend": backend, "directory": str(directory), "each file, s": seconds, "plain copy, s": copy_seconds}
        row |= {"ratio": seconds / copy_seconds, "CPU, s": (time.process_time() - cpu_start_time) / file_count}
        file_rows.append(row | {f"{stage}, s": model.timer.seconds[stage] / file_count for stage in STAGES})
    runner.close()
    device_row = {"backend": model.backend.description, "tile": format_shape(tile), "Gvoxel/s": throughput}
    device_row |= {"× eager PyTorch": throughput / eager_throughput, "engine build, s": model.backend.build_seconds}
    command = [INFER_SCRIPT, source, "-o", source.with_name("result.mrc"), "--backend", backend, "--overwrite"]
    process = measure_process(command)
    return device_row | {"whole process, s": process.seconds, "private MiB": process.private_mib}, file_rows


@click.command(help=__doc__)
@click.option("--directory", "directories", type=Path, multiple=True, default=["."])
@click.option("--backend", "backends", type=click.Choice(BACKENDS), multiple=True, default=BACKENDS)
@click.option("--shape", type=(int, int, int), default=(512, 1024, 1024))
@click.option("--files", "file_count", default=6)
def main(directories, backends, shape, file_count):
    network = registry.load_network(BUNDLED_DENOISING_MODEL)
    eager_throughput = measure_eager_torch("bundled", network, "cuda", EAGER_EDGE_LENGTH)["Mvoxel/s"] / 1e3
    del network  # so that empty_cache releases its device memory
    torch.cuda.empty_cache()
    device_rows = [{"backend": "the PyTorch module, eager, fp16, network only", "Gvoxel/s": eager_throughput}]
    file_rows, sources, block = [], {}, speed.simulate_block()
    scratch_directories = {directory: tempfile.TemporaryDirectory(dir=directory) for directory in directories}
    for directory, scratch in scratch_directories.items():
        source = speed.write_repeated_block(Path(scratch.name, "input.mrc"), shape, block)
        sources[directory] = source, min(speed.time_file_copy(source, source.with_name("copy")) for _ in range(2))
    for backend in backends:
        device_row, rows = measure_backend(backend, sources, shape, file_count, eager_throughput)
        device_rows.append(device_row)
        file_rows += rows
        report_table("gpu_device", device_rows)
        report_table("gpu_files", file_rows)
    for scratch in scratch_directories.values():
        scratch.cleanup()


if __name__ == "__main__":
    main()
