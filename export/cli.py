"""The jvs-export command line."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import click

from jvs.runtime import console

_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")


@click.group("export", context_settings=console.CLICK_SETTINGS)
def cli() -> None:
    """Export a training run to an ONNX model, or build a TensorRT engine from a model."""


@cli.command("onnx")
@click.argument("run", type=Path)
@click.option("-o", "--output", type=Path, required=True)
@click.option("--precision", type=click.Choice(["fp16", "fp32"]), default="fp16")
@_overwrite_option
def export_onnx(run: Path, output: Path, precision: Literal["fp16", "fp32"], overwrite: bool) -> None:
    """Export a run's best checkpoint to one ONNX file, and check its parity with torch."""
    from jvs.export.modules import export_run

    metadata = export_run(run, output, precision=precision, overwrite=overwrite)
    console.log.info("%s: %s, parity error %.1e against torch", output, precision, metadata.provenance["parity_error"])


@cli.command("engine")
@click.argument("model", type=Path)
@click.option("-o", "--output", type=Path, required=True)
@click.option("--tile", type=click.IntRange(1), nargs=3, metavar="Z Y X", help="Maximum tile shape, halo included.")
@_overwrite_option
def export_engine(model: Path, output: Path, tile: tuple[int, ...] | None, overwrite: bool) -> None:
    """Build an engine for the local GPU and the installed TensorRT version."""
    from jvs.export.engine import build_engine_file
    from jvs.runtime.arrays import format_shape

    engine = build_engine_file(model, output, tile=tile, overwrite=overwrite)
    console.log.info(
        "%s: %s %s, tiles up to %s", output, engine.tensorrt_package, engine.version, format_shape(engine.tile)
    )


@cli.command("inspect")
@click.argument("model", type=Path, required=False)
def inspect_model(model: Path | None) -> None:
    """Print the metadata and operator counts of a model file or run as JSON. MODEL defaults to the bundled model."""
    from jvs.runtime.models.file import STORED_ENGINE_KEYS, ModelFile, resolve_model_path

    file = ModelFile.read(resolve_model_path(model))
    description = json.loads(file.metadata.to_json()) | {"operators": Counter(file.list_operators())}
    if file.engine:
        description["engine"] = STORED_ENGINE_KEYS.encode_fields(asdict(file.engine))
        del description["engine"]["plan"]
    click.echo(json.dumps(description, indent=2))


def main() -> None:
    console.run_command(cli)
