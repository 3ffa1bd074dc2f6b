"""Shared light-field benchmark utilities: the published PSF, camera noise, training and timing."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.common import get_data_path
from jvs.runtime.results.saving import save_array
from jvs.train.cli.train import train_and_export
from jvs.train.core.options import RunOptions
from jvs.train.lightfield.optics import Microscope
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf, read_psf
from jvs.train.lightfield.training import LightfieldTraining

READ_NOISE_STD = 1.5


def load_published_psf() -> Psf:
    return Psf(read_psf(get_data_path("lightfield/psf")).kernels, Microscope().voxel_size)


def project_volume(projector: FftProjector, volume):
    return projector.project(torch.from_numpy(np.ascontiguousarray(volume, np.float32))).numpy()


def add_camera_noise(photons, rng):
    """Return counts with shot noise and read noise, and no offset, for the expected `photons`."""
    return (rng.poisson(photons.clip(0)) + rng.normal(0, READ_NOISE_STD, photons.shape)).astype(np.float32)


def add_training_options(command):
    command = click.option("--steps", type=int, help="Step count. Overrides --minutes, for a loaded machine.")(command)
    return click.option("--minutes", default=10.0, show_default=True)(command)


def train_if_missing(training, run, minutes, steps):
    """Train into the directory `run` unless it already contains a model, and return it."""
    if not (run / "model.onnx").exists():
        start_time = time.process_time()
        state = train_and_export(training, RunOptions(run, None if steps else minutes, steps))
        click.echo(f"{run}: {state.step} steps; {time.process_time() - start_time:.0f} CPU-seconds including export")
    return run


def train_on_views(stacks, psf, run, minutes, steps, **options):
    """`stacks` must have no camera offset."""
    with tempfile.TemporaryDirectory() as directory:
        training = LightfieldTraining(save_stacks(directory, stacks), psf, offset=0, **options)
        return train_if_missing(training, run, minutes, steps)


def save_stacks(directory, stacks):
    """Write each stack as a TIFF file, and return the paths as strings, as jvs-train takes them."""
    paths = [Path(directory, f"{index}.tif") for index in range(len(stacks))]
    for path, views in zip(paths, stacks):
        save_array(path, views)
    return [str(path) for path in paths]


def time_call(function, repeat_count=1):
    """Return the median seconds per call. With one thread this is CPU time, which other processes barely affect."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    durations = []
    for _ in range(repeat_count):
        start_time = clock()
        function()
        durations.append(clock() - start_time)
    return float(np.median(durations))
