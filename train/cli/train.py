"""jvs-train: trains a network, then exports it. No other module of `jvs.train` may import `jvs.export`."""

import os
import shlex
from typing import TYPE_CHECKING

import click

from jvs.runtime import console
from jvs.runtime.errors import JvsError
from jvs.train.core.options import RunOptions
from jvs.train.lightfield.command import lightfield
from jvs.train.tomogram.command import tomogram

if TYPE_CHECKING:
    from jvs.train.core.inputs import OpenInput
    from jvs.train.core.run_directory import RunDirectory
    from jvs.train.core.trainer import TrainingState
    from jvs.train.core.training import TrainingTask


@click.group(commands=[tomogram, lightfield], context_settings=console.CLICK_SETTINGS)
def train() -> None:
    """Train a model on noisy data alone. For several GPUs, launch it with torchrun -m jvs.train."""


@train.result_callback()
def _run_subcommand_result(result: tuple["TrainingTask", RunOptions]) -> None:
    train_and_export(*result)


def train_and_export(training: "TrainingTask", options: RunOptions) -> "TrainingState":
    """Train, then write the ONNX model and the validation summary to the run directory."""
    from jvs.train.core.fit import fit

    return fit(training, options, on_finish=finalise_run)


def finalise_run(training: "TrainingTask", run: "RunDirectory", inputs: list["OpenInput"]) -> None:
    """Export the best checkpoint, then write and log the validation summary. Both replace any earlier version."""
    from jvs.export.modules import write_run_model
    from jvs.runtime.results.atomic import write_bytes

    run.summary_file.unlink(missing_ok=True)
    console.log.info("exporting %s", run.model_file)
    try:
        write_run_model(run)
    except JvsError as error:
        raise JvsError(f"{run.path} is trained, but its export failed; retry with jvs-export onnx: {error}") from None
    lines = [*training.summarise_validation(run, inputs), f"Next: {_format_inference_command(run, inputs[0])}"]
    write_bytes(run.summary_file, os.fsencode("\n".join(lines) + "\n"))
    for line in lines:
        console.log.info("%s", line)


def _format_inference_command(run: "RunDirectory", example: "OpenInput") -> str:
    arguments = [os.path.relpath(file.path) for file in example.record.files]
    if len(arguments) > 1:
        even, odd = arguments
        arguments = ["--even", even, "--odd", odd]
    return shlex.join(["jvs-infer", *arguments, "--model", str(run.path), "--preview"])


def main() -> None:
    console.run_command(train)
