"""Wall time and memory of jvs-infer processes, against Topaz, CAREamics, the network alone and a plain file copy."""

import math
import os
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks import peers
from benchmarks.common import INFER_SCRIPT, measure_process, report_table
from jvs.export.diagnostics.timing import time_tile
from jvs.runtime import Model, denoise_file, volumes
from jvs.runtime.backends import has_gpu_driver
from jvs.runtime.volumes.base import Geometry, OutputSpec
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram


def simulate_block(shape=(64, 128, 128), kind="noisy"):
    return simulate_tomogram(SimulationConfig(shape), 900)[kind]


def write_repeated_block(path, shape, block):
    """Repeat `block` to `shape`, plane by plane. Flush to disk, so that no later timing includes the writeback."""
    with volumes.create_volume_writer(path, path, OutputSpec(shape, 1, Geometry((10.0,) * 3))) as writer:
        for z in range(shape[0]):
            plane = np.tile(block[z % len(block)], -(-np.array(shape[1:]) // block.shape[1:]))[: shape[1], : shape[2]]
            writer.write((slice(z, z + 1), slice(0, shape[1]), slice(0, shape[2])), plane[None])
        writer.finalise_output()
    os.sync()
    return path


def time_infer(*arguments, repeat_count):
    """Return the median wall time of jvs-infer, in seconds."""
    return float(np.median([measure_process([INFER_SCRIPT, *arguments]).seconds for _ in range(repeat_count)]))


def measure_network_throughput(model, tile=(192, 256, 256)):
    """Return the Mvoxel/s of the compute stage alone, after a warm-up."""
    return math.prod(tile) / np.median(time_tile(model, tile, math.inf, 5).compute_seconds) / 1e6


def time_file_copy(source, target):
    """Return the seconds for a read and write loop, including the fsync that results also get."""
    start_time = time.perf_counter()
    with source.open("rb", buffering=0) as reader, target.open("wb", buffering=0) as writer:
        buffer = memoryview(bytearray(2**24))
        while byte_count := reader.readinto(buffer):
            writer.write(buffer[:byte_count])
        os.fsync(writer.fileno())
    seconds = time.perf_counter() - start_time
    target.unlink()
    return seconds


def measure_whole_file(directory):
    block, shape = simulate_block(), (512, 1024, 1024) if has_gpu_driver() else (256, 640, 620)
    path, baselines = write_repeated_block(directory / "large.mrc", shape, block), {}
    if peers.TOPAZ_PYTHON:  # a multiple of its patch size, so that it computes no padding
        baselines["Topaz"] = 96 * 96 * 192 / 1e6 / peers.run_topaz(simulate_block((96, 96, 192)))[1]
    if peers.CAREAMICS_PYTHON:
        baselines["CAREamics"] = 80 * 208 * 208 / 1e6 / peers.run_careamics(simulate_block((80, 208, 208)), 1 / 60)[1]
    rows = [{"what": name, "Mvoxel/s": throughput} for name, throughput in baselines.items()]
    with Model.load() as model:
        precisions = ["auto"] if "fp32" in model.backend.description else ["auto", "fp32"]
    for precision in precisions:
        with Model.load(precision=precision) as model:
            denoise_file(path, model=model, overwrite=True)
            stage_seconds = {f"{stage}, s": seconds for stage, seconds in model.timer.seconds.items()}
            network_throughput = measure_network_throughput(model)
        seconds = time_infer(path, "--overwrite", "--precision", precision, repeat_count=3)
        throughput = math.prod(shape) / 1e6 / seconds
        row = {"what": model.backend.description, "Mvoxel/s": throughput, "seconds": seconds}
        row["of bare network"] = throughput / network_throughput
        rows.append(row | {f"× {name}": throughput / baseline for name, baseline in baselines.items()} | stage_seconds)
    rows.append({"what": "copying the file", "seconds": time_file_copy(path, directory / "copy")})
    small_path = write_repeated_block(directory / "small.mrc", (128,) * 3, block)
    rows.append({"what": "one 128³ volume", "seconds": time_infer(small_path, "--overwrite", repeat_count=5)})
    rows.append({"what": "--help", "seconds": time_infer("--help", repeat_count=5)})
    report_table("whole_file", rows)


def compare_releases(directory):
    """Compare this version with the jvs-infer that the environment variable RELEASE_INFER names, if it is set."""
    if "RELEASE_INFER" not in os.environ:
        return
    scripts = {"earlier release": os.environ["RELEASE_INFER"], "this version": INFER_SCRIPT}
    commands = {" ".join([name, *flags]): [scripts[name], *flags] for flags in ([], ["--restore"]) for name in scripts}
    rows = [{"what": name} for name in commands]
    for name, shape in (("102 Mvoxel", (256, 640, 620)), ("128³", (128, 128, 128))):
        path = write_repeated_block(directory / "in.mrc", shape, simulate_block())
        arguments = [path, "-o", directory / "out.mrc", "--overwrite"]
        rounds = [[measure_process([*command, *arguments]) for command in commands.values()] for _ in range(3)]
        for row, processes in zip(rows, zip(*rounds)):
            row[f"{name}, s"] = float(np.median([process.seconds for process in processes]))
            row[f"{name}, MiB"] = max(process.private_mib for process in processes)
    report_table("release", rows)


def measure_tiling_error(directory):
    volume = simulate_block((96, 160, 160))
    tiled, untiled = (Model.load(precision="fp32", tile=tile).run(volume) for tile in ((64, 72, 88), (96, 160, 160)))
    report_table("tiles", [{"largest difference / σ": float(np.abs(tiled - untiled).max() / untiled.std())}])


def measure_memory_budget(directory):
    rows = []
    for shape in ((3072, 512, 512), (48, 4096, 4096)):
        path = write_repeated_block(directory / "in.mrc", shape, simulate_block())
        process = measure_process([INFER_SCRIPT, path, "--memory", "1G", "--overwrite"])
        throughput = math.prod(shape) / process.seconds / 1e6
        rows.append({"shape": shape, "private MiB": process.private_mib, "Mvoxel/s": throughput})
    report_table("memory_budget", rows)


def measure_batch(directory):
    block, rows = simulate_block((96, 192, 192)), []
    for index in range(200):
        write_repeated_block(directory / f"{index:03}.mrc", block.shape, np.roll(block, index, 1))
    with Model.load() as model:
        compute_seconds = block.size / measure_network_throughput(model, block.shape) / 1e6
    for file_count, pattern in ((20, "0[01]?.mrc"), (200, "*.mrc")):
        process = measure_process([INFER_SCRIPT, directory / pattern, "-o", directory / f"out{file_count}"])
        row = {"files": file_count, "seconds": process.seconds}
        row["× compute"] = process.seconds / file_count / compute_seconds
        rows.append(row | {"private MiB": process.private_mib})
    report_table("batch", rows)


BENCHMARKS = {
    "whole_file": measure_whole_file,
    "release": compare_releases,
    "tiles": measure_tiling_error,
    "budget": measure_memory_budget,
    "batch": measure_batch,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(BENCHMARKS)))
def main(parts):
    for name in parts or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](Path(directory))


if __name__ == "__main__":
    main()
