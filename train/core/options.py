"""Command-line options shared by all tasks. Imports no numerical library, so that --help is fast."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from jvs.runtime.errors import UsageError

SCRATCH = "scratch"
"""The value of `--init` that selects random initial weights."""
POSITIVE_FLOAT = click.FloatRange(0, min_open=True)


@dataclass(frozen=True)
class RunOptions:
    """None selects the resumed run's recorded value, or otherwise the task's default."""

    output_directory: Path
    minutes: float | None = None
    steps: int | None = None
    seed: int | None = None
    learning_rate: float | None = None
    init: str | None = None
    """A run directory, a model file, or `scratch`."""
    resume: bool = False
    device: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        require_finite({"--minutes": self.minutes, "--rate": self.learning_rate})


def require_finite(flags: dict[str, float | None]) -> None:
    """Reject NaN and infinity, which click's range types accept."""
    for flag, value in flags.items():
        if value is not None and not math.isfinite(value):
            raise UsageError(f"{flag} must be finite, got {value}")


class StrictCommand(click.Command):
    """Rejects a repeated single-valued option, of which click would silently keep only the last value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        parsed = self.make_parser(ctx).parse_args(list(args))[2]
        for param in parsed:
            if isinstance(param, click.Option) and not (param.multiple or param.is_flag) and parsed.count(param) > 1:
                raise UsageError(f"{param.opts[-1]} was given {parsed.count(param)} times, but takes one value")
        return super().parse_args(ctx, args)


def add_run_options[T](create_task: Callable[..., T]) -> Callable[..., tuple[T, RunOptions]]:
    """Add the shared options to a subcommand. The subcommand returns its task, which `jvs.train.cli.train` runs."""

    @click.option("-o", "--output", "output_directory", type=Path, required=True, help="The run directory.")
    @click.option("--minutes", type=POSITIVE_FLOAT, help="Time budget.  [default: 5, or 10 for light fields]")
    @click.option("--steps", type=click.IntRange(1), help="Step budget. Makes CPU runs exactly reproducible.")
    @click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="[default: 0]")
    @click.option("--rate", "learning_rate", type=POSITIVE_FLOAT, help="Learning rate.  [default: set by the method]")
    @click.option("--init", help="Initial weights: a run, a model file, or 'scratch'.  [default: set by the method]")
    @click.option("--resume", is_flag=True, help="Continue the run in the output directory, as its run.json records.")
    @click.option("--device", default="auto", help="cpu, cuda or cuda:N.")
    @click.option("--threads", type=click.IntRange(1, 4096), help="CPU threads.  [default: all allocated to the job]")
    @functools.wraps(create_task)
    def parse_options(**values: Any) -> tuple[T, RunOptions]:
        options = RunOptions(**{field.name: values.pop(field.name) for field in fields(RunOptions)})
        return create_task(**values), options

    return parse_options
