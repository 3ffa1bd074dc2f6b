"""Host CPU time for one volume, file to file, with a fake 24 GB device that has zero latency.

    python -m benchmarks.host [--shape Z Y X]... [--types float32 float16]... [--folder DIRECTORY]

Everything above the backend is real: parameter estimation, the planner, the device executor with its reader and writer
threads, and the MRC writer with its digest. Times are user plus system time over all threads, against a plain
copy loop over the same file. The input is in the page cache, if it fits. The largest volume needs 27 GB of disk.
"""

import math
import os
import tempfile
import time
from pathlib import Path

import click
import mrcfile
import numpy as np
import psutil

from benchmarks.common import report_table
from jvs.runtime import Model, denoise_file
from jvs.runtime.arrays import Shape, format_shape
from jvs.runtime.backends.base import WEIGHT_COPIES, Backend
from jvs.runtime.backends.cuda import CudaDevice
from jvs.runtime.backends.tensorrt import sizes
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, ModelFile
from jvs.runtime.settings import Options, resolve_thread_count
from jvs.runtime.streaming.tiles import generate_tiles
from jvs.runtime.volumes import open_volume, verify_digest

DEVICE_BYTES = 24 * 10**9
SHAPES = ((300, 1024, 1024), (500, 1024, 1440), (200, 4096, 4096))
DTYPE_PAIRS = (("float32", "float32"), ("float32", "float16"), ("float16", "float16"))
"""Pairs of input dtype and output dtype."""
DTYPE_CHOICE = click.Choice(["float32", "float16"])
HEADER_BYTES = 1024
COPY_BUFFER_BYTES = 2**22
PHANTOM_SHAPE = (96, 160, 160)
"""The input repeats a phantom of this shape. With pure noise, parameter estimation would sample more of the file."""
PARTICLE_SIZE, PARTICLE_FRACTION = 8, 0.05  # edge length in voxels, and volume fraction


class NoOpDevice:
    """Skips transfers, since DMA takes no CPU time. Only the small statistics arrays are filled."""

    view_buffer = CudaDevice.view_buffer

    def get_free_bytes(self):
        return DEVICE_BYTES

    def allocate_buffer(self, byte_count):
        return 0

    def allocate_pinned(self, byte_count):
        return np.ones(byte_count, np.uint8)

    def download_array(self, target, source):
        if target.flags.owndata:
            target.fill(1)

    def skip_operation(self, *arguments):
        pass

    free_buffer = upload_array = copy_array = synchronize_compute = skip_operation


class NoOpBackend(Backend):
    """Runs no network, but reports TensorRT's memory requirements and maximum tile shape."""

    description = "no network"

    def __init__(self, file: ModelFile) -> None:
        self.device, self.thread_count = NoOpDevice(), resolve_thread_count()
        self.fixed_host_bytes = WEIGHT_COPIES * len(file.content)
        self.activation_bytes_per_voxel = sizes.estimate_activation_bytes(file.metadata, "fp16")
        self.max_tile_shape = sizes.select_engine_tile(file.metadata, "fp16", DEVICE_BYTES)

    def run_network(self, tensors):
        pass

    def compile_graph(self, graph):
        return self.run_network


def write_input(path: Path, shape: Shape, dtype: str) -> None:
    """Repeat the phantom to `shape`, plane by plane, and flush the file to disk."""
    phantom = create_phantom().astype(dtype)
    mrcfile.new_mmap(path, shape, mrcfile.utils.mode_from_dtype(np.dtype(dtype)), overwrite=True).close()
    tile_counts = [math.ceil(length / period) for length, period in zip(shape[1:], PHANTOM_SHAPE[1:])]
    with path.open("r+b") as file:
        file.seek(HEADER_BYTES)
        for z in range(shape[0]):
            file.write(np.tile(phantom[z % len(phantom)], tile_counts)[: shape[1], : shape[2]].tobytes())
        file.flush()
        os.fsync(file.fileno())


def create_phantom() -> np.ndarray:
    """Return dense cubes in white noise."""
    rng = np.random.default_rng(0)
    is_particle = rng.random([length // PARTICLE_SIZE for length in PHANTOM_SHAPE]) < PARTICLE_FRACTION
    return np.kron(is_particle, np.ones((PARTICLE_SIZE,) * 3)) + rng.standard_normal(PHANTOM_SHAPE)


def copy_and_convert(input_path: Path, output_path: Path, input_dtype: str, output_dtype: str) -> None:
    """Read, convert if the dtypes differ, write, and flush to disk."""
    buffer = bytearray(COPY_BUFFER_BYTES)
    with input_path.open("rb", buffering=0) as reader, output_path.open("wb") as writer:
        writer.write(reader.read(HEADER_BYTES))
        while byte_count := reader.readinto(buffer):
            writer.write(np.frombuffer(memoryview(buffer)[:byte_count], input_dtype).astype(output_dtype, copy=False))
        writer.flush()
        os.fsync(writer.fileno())


def measure_case(file: ModelFile, source: Path, shape: Shape, dtypes, memory: str, repeat_count: int) -> dict:
    """Alternate the copy loop and the pipeline `repeat_count` times, and return the minimum time of each."""
    output_path = source.with_name("result.mrc")
    copy_seconds = pipeline_seconds = user_seconds = math.inf
    for _ in range(repeat_count):
        start_time = time.process_time()
        copy_and_convert(source, output_path, *dtypes)
        copy_seconds = min(copy_seconds, time.process_time() - start_time)
        output_path.unlink()
        with Model(file.metadata, NoOpBackend(file), memory=memory) as model:
            start_time, initial_read_bytes = time.process_time(), psutil.Process().io_counters().read_chars
            user_start_time = os.times().user
            record = denoise_file(source, output_path, model=model, float16=dtypes[1] == "float16")
            pipeline_seconds = min(pipeline_seconds, time.process_time() - start_time)
            user_seconds = min(user_seconds, os.times().user - user_start_time)
            read_bytes = psutil.Process().io_counters().read_chars - initial_read_bytes
        assert verify_digest(output_path)
        output_path.unlink()
    with open_volume(source) as volume:
        initial_read_bytes = psutil.Process().io_counters().read_chars
        next(model.task.estimate_frame_params(volume, Options()))
        sampled_bytes = psutil.Process().io_counters().read_chars - initial_read_bytes
    gigavoxels = math.prod(shape) / 1e9
    computed_voxels = sum(1 for _ in generate_tiles(shape, record.tile, file.metadata)) * math.prod(record.tile)
    return {
        "volume": format_shape(shape),
        "input": dtypes[0],
        "result": dtypes[1],
        "tile": format_shape(record.tile),
        "voxels computed, for each written": computed_voxels / math.prod(shape),
        "read for tiles": (read_bytes - sampled_bytes) / source.stat().st_size,
        "read for estimates": sampled_bytes / source.stat().st_size,
        "plain loop, ns a voxel": copy_seconds / gigavoxels,
        "ours, ns a voxel": pipeline_seconds / gigavoxels,
        "of which user": user_seconds / gigavoxels,
        "ratio": pipeline_seconds / copy_seconds,
    }


@click.command(help=__doc__)
@click.option("--shape", "shapes", type=(int, int, int), multiple=True, default=SHAPES)
@click.option("--types", "dtype_pairs", type=(DTYPE_CHOICE, DTYPE_CHOICE), multiple=True, default=DTYPE_PAIRS)
@click.option("--memory", default="2G")
@click.option("--repeats", "repeat_count", default=4)
@click.option("--folder", "directory", type=Path, default=".", help="On a disk with space for two float32 volumes.")
def main(shapes, dtype_pairs, memory, repeat_count, directory):
    file, rows = ModelFile.read(BUNDLED_DENOISING_MODEL), []
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        source = Path(scratch) / "input.mrc"
        for shape in shapes:
            written_dtype = None
            for dtypes in dtype_pairs:
                if dtypes[0] != written_dtype:
                    written_dtype = dtypes[0]
                    write_input(source, shape, written_dtype)
                rows.append(measure_case(file, source, shape, dtypes, memory, repeat_count))
    report_table("host", rows)


if __name__ == "__main__":
    main()
