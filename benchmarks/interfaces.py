"""Wall time of each interface for denoising, evaluation and export, at two volume sizes, relative to MRC to MRC."""

import gzip
import os
import shutil
import tempfile
import time
from pathlib import Path

import click
import tifffile
import zarr

from benchmarks.common import INFER_SCRIPT, measure_process, read_array, report_table
from benchmarks.speed import simulate_block, write_repeated_block
from jvs.runtime import Model

SHAPES = {"small": (96, 160, 200), "large": (300, 520, 700)}
BASELINE = "MRC to MRC"
ZARR_CHUNKS = (256, 256, 256)  # as in the CryoET Data Portal


def write_inputs(directory, shape):
    """Write one volume in each input format, and return its values."""
    volume = read_array(write_repeated_block(directory / "in.mrc", shape, simulate_block()))
    write_repeated_block(directory / "truth.mrc", shape, simulate_block(kind="truth"))
    options = {"photometric": "minisblack", "metadata": {"axes": "ZYX"}}
    tifffile.imwrite(directory / "in.tif", volume, **options)
    tifffile.imwrite(directory / "zlib.tif", volume, compression="zlib", compressionargs={"level": 1}, **options)
    zarr.create_array(directory / "in.zarr", data=volume, chunks=ZARR_CHUNKS)
    gzip_path = directory / "in.mrc.gz"
    with (directory / "in.mrc").open("rb") as reader, gzip.open(gzip_path, "wb", compresslevel=1) as writer:
        shutil.copyfileobj(reader, writer)
    os.sync()  # otherwise the first row would include the writeback
    return volume


def create_commands(directory):
    def create_infer_command(input_name, output_name, *options):
        return [INFER_SCRIPT, directory / input_name, "-o", directory / output_name, "--overwrite", *options]

    evaluate = [INFER_SCRIPT.with_name("jvs-evaluate"), directory / "out.mrc"]
    return {
        BASELINE: create_infer_command("in.mrc", "out.mrc"),
        "with --preview": create_infer_command("in.mrc", "out.mrc", "--preview"),
        "with --float16": create_infer_command("in.mrc", "float16.mrc", "--float16"),
        "TIFF to TIFF": create_infer_command("in.tif", "out.tif"),
        "compressed TIFF to TIFF": create_infer_command("zlib.tif", "out.tif"),
        "gzip to MRC": create_infer_command("in.mrc.gz", "from_gzip.mrc"),
        "Zarr to MRC": create_infer_command("in.zarr", "from_zarr.mrc"),
        "MRC to Zarr": create_infer_command("in.mrc", "out.zarr"),
        "jvs-evaluate, the null test": evaluate,
        "jvs-evaluate --report": [*evaluate, "--report", directory / "report.png"],
        "jvs-evaluate --truth --no-null-test": [*evaluate, "--no-null-test", "--truth", directory / "truth.mrc"],
    }


def time_python_api(volume):
    """Return the seconds to load and run the model, excluding imports."""
    start_time = time.perf_counter()
    with Model.load() as model:
        model.run(volume)
    return time.perf_counter() - start_time


@click.command(help=__doc__)
@click.option("--size", "sizes", type=click.Choice(list(SHAPES)), multiple=True, default=list(SHAPES))
@click.option("--run", "runs", type=Path, multiple=True, help="Also time jvs-export on this run directory.")
def main(sizes, runs):
    rows = {}
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            volume, commands = write_inputs(Path(directory), SHAPES[size]), create_commands(Path(directory))
            measure_process(commands[BASELINE])  # warm-up: a virtual machine is slow to fault in idle memory
            timings = {name: measure_process(command).seconds for name, command in commands.items()}
        timings["Model.run"] = time_python_api(volume)
        for name, seconds in timings.items():
            row = rows.setdefault(name, {"what": name})
            row |= {f"{size}, s": seconds, f"{size}, ×": seconds / timings[BASELINE]}
    report_table("interfaces", list(rows.values()))

    if runs:
        with tempfile.TemporaryDirectory() as directory:
            command = [INFER_SCRIPT.with_name("jvs-export"), "onnx", "--overwrite", "-o", Path(directory, "model.onnx")]
            export_rows = [{"run": run.name, "seconds": measure_process([*command, run]).seconds} for run in runs]
        report_table("export", export_rows)


if __name__ == "__main__":
    main()
