"""Latency of every model on every usable backend, with hardware limits, eager PyTorch, whole files and other tools."""

import json
import os
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import RESULTS_DIR, describe_cpu, measure_process, report_table
from benchmarks.speed import measure_whole_file
from jvs.export import export_module
from jvs.runtime import JvsError, Model
from jvs.runtime.backends import BACKEND_PRIORITY
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.tasks import get_task
from jvs.train.core.backend import create_model_metadata
from jvs.train.core.network import Network
from jvs.train.lightfield.networks import registry as lightfield_networks
from jvs.train.lightfield.optics import Microscope, compute_wave_psf
from jvs.train.lightfield.psf import centre_kernels
from jvs.train.lightfield.training import ARCHITECTURES
from jvs.train.tomogram.networks import registry

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


class WideUnet(nn.Module):
    """A full-resolution U-Net with about Topaz's FLOP count, to separate the runtime's speed-up from the network's."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv3d(1, 48, 7, padding=3)
        self.down, self.up = nn.Conv3d(48, 48, 3, padding=1), nn.Conv3d(96, 96, 3, padding=1)
        self.last = nn.Sequential(
            nn.Conv3d(97, 64, 3, padding=1), nn.ReLU(), nn.Conv3d(64, 64, 3, padding=1), nn.ReLU()
        )
        self.out = nn.Conv3d(64, 1, 3, padding=1)

    def forward(self, x):
        coarse = functional.max_pool3d(self.first(x).relu(), 2)
        coarse = self.up(torch.cat([coarse, self.down(coarse).relu()], 1)).relu()
        return self.out(self.last(torch.cat([x, functional.interpolate(coarse, scale_factor=2)], 1)))


def generate_networks():
    """Yield (name, network, CPU tile edge lengths, GPU tile edge lengths). Untrained weights do not affect speed."""
    kernels = centre_kernels(compute_wave_psf(Microscope()))
    yield "bundled", registry.load_network(BUNDLED_DENOISING_MODEL), (64, 128, 192), (128, 256, 384)
    yield "JVS", registry.build_network({"name": "jvs"}), (96,), (132, 228)
    yield "JVS, published", registry.build_network({"name": "blindspot"}), (63, 99), (135, 225)
    yield "Topaz-sized", WideUnet(), (64,), (128, 224)
    for preset, *edge_lengths in (("fast", (256, 512), (512, 1024)), ("paper", (64,), (256, 512))):
        yield f"light field, {preset}", lightfield_networks.build_network(ARCHITECTURES[preset], kernels), *edge_lengths


def measure_min_seconds(function, device, repeat_count=3):
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        if device == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_hardware_limits():
    for device in DEVICES:
        size = 8192 if device == "cuda" else 1536
        for dtype in (torch.float32, torch.float16 if device == "cuda" else torch.bfloat16):
            matrix = torch.randn(size, size, device=device).to(dtype)
            gigaflops = 2 * size**3 / measure_min_seconds(partial(torch.matmul, matrix, matrix), device) / 1e9
            yield {"limit": f"{device} matrix products, {dtype}, GFLOP/s", "value": gigaflops}
        source, target = torch.ones(2, 2**26, device=device)
        bandwidth = 2 * source.nbytes / measure_min_seconds(partial(target.copy_, source), device) / 1e9
        yield {"limit": f"{device} memory, read plus write, GB/s", "value": bandwidth}


def measure_eager_torch(name, network, device, edge_length):
    channel_counts = getattr(network, "channel_counts", None)
    dtype = torch.float16 if device == "cuda" else torch.float32
    tile = (channel_counts[0] if channel_counts else edge_length, edge_length, edge_length)
    shape, auxiliary_inputs = (1, 1, *tile), {}
    if isinstance(network, Network):
        task = get_task(create_model_metadata(network))
        shape = task.metadata.get_tensor_shape(task.metadata.get_input_shape(tile))
        auxiliary_inputs = task.generate_auxiliary_inputs()
    inputs = [torch.rand(shape), *map(torch.from_numpy, auxiliary_inputs.values())]
    network, inputs = network.to(device, dtype).eval(), [tensor.to(device, dtype) for tensor in inputs]
    with torch.no_grad():
        with FlopCounterMode(display=False) as counter:
            voxel_count = network(*inputs).numel()
        repeat_count = 3 if device == "cuda" or name == "bundled" else 1
        seconds = measure_min_seconds(lambda: network(*inputs), device, repeat_count)
    row = {"model": name, "backend": f"eager PyTorch on {device}, {dtype}", "tile": tile, "p50, ms": 1e3 * seconds}
    flop_count = counter.get_total_flops()
    return row | {"Mvoxel/s": voxel_count / seconds / 1e6, "kFLOP a voxel": flop_count / voxel_count / 1e3}


def find_usable_configs():
    """Yield (backend, device, precision). The first of each device is FP32, the reference for the others' error."""
    for (backend, device), precision in product(sorted(BACKEND_PRIORITY, reverse=True), ("fp32", "auto")):
        try:
            Model.load(backend=backend, device=device).close()
        except JvsError:
            continue
        if (device, precision) != ("cpu", "auto") or backend == "openvino":  # other CPU backends support only FP32
            yield backend, device, precision


def plot_throughput(rows):
    figure = Figure((11, 0.24 * len(rows) + 1), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Mvoxel/s", title=describe_cpu())
    models = list(dict.fromkeys(row["model"] for row in rows))
    labels = [f"{row['model']}: {row['backend']}, {row['tile'][-1]}" for row in rows]
    axes.barh(labels, [row["Mvoxel/s"] for row in rows], color=[f"C{models.index(row['model'])}" for row in rows])
    axes.invert_yaxis()
    figure.savefig(RESULTS_DIR / "latency.png", dpi=80)


@click.command(help=__doc__)
@click.option("--seconds", default=2.0, help="Duration of each case's timing loop.")
@click.option("--files/--no-files", "include_files", default=True, help="Also time whole files, Topaz and CAREamics.")
@click.option("--only", "name_filter", default="", help="Run only the models whose names contain this text.")
def main(seconds, include_files, name_filter):
    report_table("limits", list(measure_hardware_limits()))
    rows, configs = [], list(find_usable_configs())
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JVS_CACHE"], model_path, output = directory, f"{directory}/m.onnx", f"{directory}/output.npy"
        for name, network, *edge_lengths in (entry for entry in generate_networks() if name_filter in entry[0]):
            metadata, references = export_module(network, model_path, overwrite=True), {}
            for backend, device, precision in configs:
                if (device, precision, metadata.bf16) == ("cpu", "auto", False):
                    continue  # would repeat the FP32 case
                for length in edge_lengths[device == "cuda"]:
                    case = json.dumps([model_path, backend, device, precision, length, seconds, time.time(), output])
                    process = measure_process([sys.executable, "-m", "benchmarks.latency_case", case])
                    reference = references.setdefault(length, result := np.load(output))
                    row = {"model": name, **json.loads(process.stdout), "private MiB": process.private_mib}
                    rows.append(row | {"error": float((result - reference).std() / reference.std())})
            rows += [measure_eager_torch(name, network, each, edge_lengths[each == "cuda"][-1]) for each in DEVICES]
        report_table("latency", rows)
        plot_throughput(rows)
        if include_files:
            measure_whole_file(Path(directory))


if __name__ == "__main__":
    main()
