"""The `jvs-train tomogram` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import click

from jvs.train.core.options import StrictCommand, add_run_options
from jvs.train.tomogram.choices import DEFAULT_EDGE_THRESHOLD, PUBLISHED_EDGE_LOSS, EdgeLoss, Method, NetworkSize

if TYPE_CHECKING:
    from jvs.train.core.training import TrainingTask


@click.command(cls=StrictCommand)
@click.argument("inputs", nargs=-1)
@click.option("--even", type=Path, multiple=True, help="An even half. Repeat with --odd for more pairs.")
@click.option("--odd", type=Path, multiple=True, help="The matching odd half.")
@click.option("--method", type=click.Choice(["auto", *get_args(Method)]), default="auto")
@click.option("--mask", "masks", type=Path, multiple=True, help="Train where this is above 0. One, or one per input.")
@click.option("--published", is_flag=True, default=None, help="blindspot: the paper's network, loss and optimiser.")
@click.option(
    "--size", type=click.Choice(get_args(NetworkSize)), help="blindspot: the published network, at this size."
)
@click.option(
    "--edge",
    type=click.Choice(get_args(EdgeLoss)),
    help=f"blindspot: the edge loss.  [default: none, or {PUBLISHED_EDGE_LOSS} with --published]",
)
@click.option(
    "--edge-threshold",
    type=click.FloatRange(0),
    help=f"blindspot: the minimum edge strength, in standard deviations.  [default: {DEFAULT_EDGE_THRESHOLD}]",
)
@add_run_options
def tomogram(
    inputs: tuple[str, ...],
    even: tuple[Path, ...],
    odd: tuple[Path, ...],
    method: Method | Literal["auto"],
    masks: tuple[Path, ...],
    published: bool | None,
    size: NetworkSize | None,
    edge: EdgeLoss | None,
    edge_threshold: float | None,
) -> "TrainingTask":
    """Train on tomograms: files, directories, glob patterns or a RELION tomograms.star."""
    from jvs.train.tomogram.training import TomogramTraining

    explicit_method = None if method == "auto" else method
    return TomogramTraining(inputs, even, odd, masks, explicit_method, size, edge, edge_threshold, published)
