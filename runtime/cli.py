"""The jvs-infer command. Slow imports are deferred until the arguments are parsed."""

import math
import re
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from jvs.runtime import console
from jvs.runtime.batch.relion_job import (
    find_job_directory,
    monitor_job,
    normalise_flags,
    normalise_inputs,
    write_output_nodes,
)
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.settings import AXIS_CHOICES, BACKENDS, CONTRASTS, PRECISIONS, Options, parse_device, parse_memory

_DEFAULT_SETTLE_SECONDS = 3
"""Longer than a writer's pauses, and short relative to the duration of a reconstruction."""


@dataclass(frozen=True)
class _InferenceArguments:
    """The parsed command line. The help text of each option documents its field."""

    inputs: tuple[str, ...]
    output: Path | None
    model: Path | None
    restore: bool
    backend: str
    device: str
    precision: str
    tile: tuple[int, int, int] | None
    memory: str
    threads: int | None
    even: tuple[Path, ...]
    odd: tuple[Path, ...]
    strength: float
    offset: float | None
    contrast: str
    beam_axis: str
    tilt_axis: str
    voxel_size: float | None
    format: str | None
    float16: bool
    overwrite: bool
    preview: bool
    json: bool
    shard: str | None
    scheduler: str | None
    watch: bool
    settle: float | None
    doctor: bool
    job_directory: Path | None
    job_threads: int | None


@click.command(context_settings=console.CLICK_SETTINGS)
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=Path, help="Output file if it has a volume suffix; otherwise output directory.")
@click.option("--model", type=Path, help="ONNX file, engine or run directory.  [default: the bundled model]")
@click.option("--restore", is_flag=True, help="Also infer the missing wedge and correct the CTF.")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto")
@click.option("--device", default="auto", help="cpu, cuda, cuda:N or mps; several as cuda:0,cuda:1.")
@click.option("--precision", type=click.Choice(PRECISIONS), default="auto", help="auto prefers FP16 or bf16.")
@click.option("--tile", type=click.IntRange(1), nargs=3, metavar="Z Y X", help="Tile shape, including the halo.")
@click.option("--memory", default="2G", help="Host memory budget, which limits the tile shape.")
@click.option("--threads", type=click.IntRange(1), help="CPU thread count.  [default: the usable cores]")
@click.option("--even", type=Path, multiple=True, help="Even half of a tomogram. Repeat for more pairs.")
@click.option("--odd", type=Path, multiple=True, help="Odd half, paired with --even in order.")
@click.option("--strength", default=1.0, help="Blend weight of the output against the input, from 0 to 1.")
@click.option("--offset", type=float, help="Camera offset of light-field data.  [default: the model's]")
@click.option("--contrast", type=click.Choice(CONTRASTS), default="auto", help="Polarity of a tomogram's density.")
@click.option("--beam-axis", type=click.Choice(AXIS_CHOICES), default="auto", help="z sections, y rows, x columns.")
@click.option("--tilt-axis", type=click.Choice(AXIS_CHOICES), default="auto", help="Same values as --beam-axis.")
@click.option("--voxel-size", type=float, help="Tomogram voxel size in Å; overrides the header.")
@click.option("--format", type=click.Choice(["mrc", "tif", "zarr"]), help="Output format.  [default: the input's]")
@click.option("--float16", is_flag=True, help="Write float16, if it can represent the values.")
@click.option("--overwrite", is_flag=True, help="Recompute, and replace existing files other than inputs.")
@click.option("--preview", is_flag=True, help="Write a PNG preview of each output, and a contact sheet.")
@click.option("--json", is_flag=True, help="Print one line of JSON for each input.")
@click.option("--shard", metavar="I/N", help="Process only shard I of N of the inputs.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on a dask.distributed cluster.")
@click.option("--watch", is_flag=True, help="Keep running, and process each input once it is complete.")
@click.option("--settle", type=float, help=f"Seconds an input must be unchanged.  [default: {_DEFAULT_SETTLE_SECONDS}]")
@click.option("--doctor", is_flag=True, help="Run one tile on each backend, and report any failure.")
@click.option("--o", "job_directory", type=Path, help="Run as a RELION External job, with the STAR file as --in_*.")
@click.option("--j", "job_threads", type=click.IntRange(1), hidden=True)
@click.option("--pipeline_control", hidden=True, expose_value=False)
@click.version_option(package_name="jvs-denoise")
def run_inference(**parsed: Any) -> int:
    """Denoise tomograms, or reconstruct light fields.

    INPUTS are MRC, TIFF or OME-Zarr volumes, directories, glob patterns, or a RELION tomograms.star.
    Without -o, NAME.mrc gives NAME_denoised.mrc, or NAME_restored.mrc. Outputs that are up to date are skipped.
    """
    arguments = _InferenceArguments(**parsed)
    if arguments.doctor:
        from jvs.runtime.doctor import run_diagnostics

        for line in run_diagnostics(_resolve_model_path(arguments)):
            click.echo(line)
    elif arguments.job_directory:
        _run_external_job(arguments, arguments.job_directory)
    elif not _process_inputs(arguments, arguments.output):
        return console.EXIT_FAILURE
    return 0


def _run_external_job(arguments: _InferenceArguments, job_directory: Path) -> None:
    from jvs.runtime.batch.inputs import is_star_file
    from jvs.runtime.batch.relion import TABLE_FILENAME

    if not any(map(is_star_file, arguments.inputs)):
        raise UsageError("an External job needs a tomograms.star, as --in_mics or any other --in_ option")
    if arguments.output:
        raise UsageError("an External job writes to the job directory given by --o; remove -o")
    if not _process_inputs(arguments, job_directory):
        raise JvsError("the External job failed for at least one tomogram")
    write_output_nodes(job_directory / TABLE_FILENAME)


def _process_inputs(arguments: _InferenceArguments, output: Path | None) -> bool:
    """Return whether every input succeeded."""
    if not (arguments.inputs or arguments.even or arguments.odd):
        raise click.UsageError("at least one input is required")
    options = Options(**{field.name: getattr(arguments, field.name) for field in fields(Options)})
    devices, memory_bytes = _parse_devices(arguments.device), parse_memory(arguments.memory)
    shard, settle_seconds = _parse_shard(arguments.shard), _get_settle_seconds(arguments)

    from jvs.runtime.batch.command import BatchConfig, run_batch
    from jvs.runtime.batch.plan import OutputConfig
    from jvs.runtime.batch.runner import ModelConfig

    suffix = f".{arguments.format}" if arguments.format else None
    model_config = ModelConfig(
        model_path=_resolve_model_path(arguments),
        backend=arguments.backend,
        devices=devices,
        precision=arguments.precision,
        tile_shape=arguments.tile,
        memory_bytes=memory_bytes,
        threads=arguments.threads or arguments.job_threads,
        preview=arguments.preview,
    )
    config = BatchConfig(
        inputs=arguments.inputs,
        even=arguments.even,
        odd=arguments.odd,
        output=OutputConfig(output, suffix, options, arguments.overwrite),
        model=model_config,
        shard=shard,
        scheduler=arguments.scheduler,
        settle_seconds=settle_seconds,
        as_json=arguments.json,
    )
    return run_batch(config)


def _resolve_model_path(arguments: _InferenceArguments) -> Path:
    from jvs.runtime.models.file import resolve_model_path

    return resolve_model_path(arguments.model, arguments.restore)


def _parse_devices(text: str) -> tuple[str, ...]:
    devices = tuple(text.split(","))
    for device in devices:
        parse_device(device)
    return devices


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    """Return the zero-based shard index and the shard count. N/N equals 0/N, so job arrays may start at 0 or 1."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if match:
        index, count = int(match[1]), int(match[2])
        if count > 0 and index <= count:
            return index % count, count
    raise UsageError(f"--shard takes I/N, with I from 1 to N or from 0 to N-1, not {text!r}")


def _get_settle_seconds(arguments: _InferenceArguments) -> float | None:
    """Return None without --watch."""
    if arguments.settle is None:
        return _DEFAULT_SETTLE_SECONDS if arguments.watch else None
    if not 0 <= arguments.settle < math.inf:
        raise UsageError(f"--settle takes a finite, non-negative number of seconds, not {arguments.settle}")
    if not arguments.watch:
        raise UsageError("--settle requires --watch")
    return arguments.settle


def main() -> None:
    argv, context = normalise_inputs(sys.argv[1:]), None
    if job_directory := find_job_directory(argv):
        flags = [name for option in run_inference.params if getattr(option, "is_flag", False) for name in option.opts]
        argv, context = normalise_flags(argv, flags), monitor_job(job_directory)
    console.run_command(run_inference, argv, context)
