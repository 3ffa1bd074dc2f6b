"""The `jvs-train lightfield` command."""

from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from jvs.runtime.errors import UsageError
from jvs.train.core.options import POSITIVE_FLOAT, StrictCommand, add_run_options
from jvs.train.lightfield import choices
from jvs.train.lightfield.choices import ANGSTROMS_PER_MICRON, Fusion, Preset

if TYPE_CHECKING:
    from jvs.train.core.training import TrainingTask


@click.command(cls=StrictCommand)
@click.argument("views", nargs=-1, metavar="INPUTS...")
@click.option("--psf", type=Path, help="A 4D TIFF, or a directory of numbered stacks.  [required for views]")
@click.option("--flat", type=Path, help="For raw lenslet frames: a flat-field frame.  [default: none]")
@click.option("--optics", type=Path, help="For raw lenslet frames: a TOML file that describes the microscope.")
@click.option("--dark", type=Path, help="A dark frame, whose mean is the camera offset.")
@click.option("--preset", type=click.Choice(get_args(Preset)), help="[default: fast]")
@click.option("--offset", type=float, help="Camera offset, in counts.  [default: from dark regions of the inputs]")
@click.option("--voxel-size", type=POSITIVE_FLOAT, nargs=3, metavar="Z Y X", help="In µm.  [default: the PSF's]")
@click.option("--width", type=click.IntRange(1, 512), help="Channel count.  [default: 16 for fast, 128 for paper]")
@click.option(
    "--simulated",
    type=click.FloatRange(0, 1),
    help="fast: fraction of steps on phantoms.  "
    f"[default: {choices.VIEW_PHANTOM_FRACTION}; {choices.LENSLET_PHANTOM_FRACTION} for raw frames]",
)
@click.option("--split", help="paper: 0-based view indices of the first branch, as 0,2,4.  [default: even indices]")
@click.option("--fusion", type=click.Choice(get_args(Fusion)), help="paper: how branches merge.  [default: average]")
@add_run_options
def lightfield(
    views: tuple[str, ...],
    psf: Path | None,
    flat: Path | None,
    optics: Path | None,
    dark: Path | None,
    preset: Preset | None,
    offset: float | None,
    voxel_size: tuple[float, ...] | None,
    width: int | None,
    simulated: float | None,
    split: str | None,
    fusion: Fusion | None,
) -> "TrainingTask":
    """Train a reconstruction model from noisy view stacks and their PSF, or from raw lenslet frames."""
    split_indices = None if split is None else _parse_view_indices(split)
    from jvs.train.lightfield.psf import read_psf
    from jvs.train.lightfield.training import LightfieldTraining

    return LightfieldTraining(
        views=views,
        psf=read_psf(psf) if psf else None,
        preset=preset,
        offset=offset,
        voxel_size=voxel_size and tuple(ANGSTROMS_PER_MICRON * microns for microns in voxel_size),
        width=width,
        simulated=simulated,
        split=split_indices,
        fusion=fusion,
        dark=dark,
        flat=flat,
        optics=optics,
    )


def _parse_view_indices(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise UsageError(f"--split takes view indices such as 0,2,4, not {text!r}")
    return sorted(set(map(int, parts)))
