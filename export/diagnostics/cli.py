"""The jvs-check command line."""

from pathlib import Path

import click

from jvs.runtime import console
from jvs.runtime.settings import BACKENDS


@click.command("check", context_settings=console.CLICK_SETTINGS)
@click.option("-o", "--output", type=Path, default="jvs-report.json", help="Report file. Test volumes go beside it.")
@click.option("--model", type=Path, multiple=True, help="Check this model instead of the package's. May be repeated.")
@click.option("--backend", type=click.Choice(BACKENDS[1:]), multiple=True, help="Backend to check. May be repeated.")
@click.option("--built-in/--no-built-in", default=True, help="Also export and check the networks of jvs-train.")
@click.option(
    "--shape",
    type=click.IntRange(16),
    nargs=3,
    metavar="Z Y X",
    help="Shape of the test volume, in voxels.  [default: 512 1024 1024 on a GPU, 96 192 192 on the CPU]",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing report.")
def run_diagnostics(
    output: Path,
    model: tuple[Path, ...],
    backend: tuple[str, ...],
    built_in: bool,
    shape: tuple[int, int, int] | None,
    overwrite: bool,
) -> int:
    """Check each backend's parity with the CPU, time it, and write a JSON report.

    The report contains no paths, host names or user names, and nothing is sent anywhere.
    """
    from jvs.export.diagnostics.report import DiagnosticsConfig, write_report

    config = DiagnosticsConfig(model, backend, built_in, shape)
    return 0 if write_report(output, config, overwrite) else console.EXIT_FAILURE


def main() -> None:
    console.run_command(run_diagnostics)
