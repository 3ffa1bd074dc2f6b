"""The jvs-evaluate command line."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jvs.runtime import console
from jvs.runtime.errors import UsageError
from jvs.runtime.settings import AXIS_CHOICES, CONTRASTS, Options
from jvs.runtime.volumes import validate_output_suffix
from jvs.train.core.options import StrictCommand

if TYPE_CHECKING:
    from jvs.train.evaluate.evaluation import Evaluation

_INFERENCE_OPTION_NAMES = ("strength", "contrast", "beam_axis", "tilt_axis", "voxel_size")


@click.command(cls=StrictCommand, context_settings=console.CLICK_SETTINGS)
@click.argument("result", type=Path)
@click.option("--truth", type=Path, help="The ground truth, for PSNR, SSIM and FSC.")
@click.option("--noisy", type=Path, help="The input.  [default: found near RESULT, by its provenance tag]")
@click.option("--even", type=Path, help="The raw even half, for FSC with --odd.  [default: beside the input]")
@click.option("--odd", type=Path, help="The raw odd half.")
@click.option("--odd-result", type=Path, help="The denoised odd half, if RESULT is the denoised even one.")
@click.option("--model", type=Path, help="The model or run that produced RESULT, if it is not a bundled one.")
@click.option("--views", type=Path, help="Light field: RESULT's input views. With --psf, checks the reprojection.")
@click.option("--psf", type=Path, help="Light field: the PSF, or the run directory.")
@click.option("--fit/--no-fit", default=True, help="Fit RESULT's gain and offset to the truth before PSNR and SSIM.")
@click.option("--json", "as_json", is_flag=True, help="Print every metric and curve as JSON.")
@click.option("--report", type=Path, help="Write a one-page PNG; needs only RESULT and its input.")
@click.option("--agreement", type=Path, help="The map of the halves' local agreement.  [default: RESULT_agreement]")
@click.option("--no-agreement", is_flag=True, help="Do not write that map.")
@click.option("--overwrite", is_flag=True, help="Let --report and the agreement map replace an existing file.")
@click.option("--null-test/--no-null-test", default=True, help="Run RESULT's model on phase-randomised input.")
@click.option("--strength", default=1.0, help="As passed to jvs-infer; so are the next four.")
@click.option("--contrast", type=click.Choice(CONTRASTS), default="auto")
@click.option("--beam-axis", type=click.Choice(AXIS_CHOICES), default="auto")
@click.option("--tilt-axis", type=click.Choice(AXIS_CHOICES), default="auto")
@click.option("--voxel-size", type=float)
def evaluate(
    result: Path,
    fit: bool,
    as_json: bool,
    report: Path | None,
    agreement: Path | None,
    no_agreement: bool,
    overwrite: bool,
    null_test: bool,
    **arguments: Any,
) -> None:
    """Test which features of a denoised volume exceed pure noise, and compare it with a ground truth or raw halves.

    A metric that shared noise would inflate is omitted, and the reason is printed.
    """
    options = Options(**{name: arguments.pop(name) for name in _INFERENCE_OPTION_NAMES})
    views, psf = arguments.pop("views"), arguments.pop("psf")
    paths: dict[str, Path | None] = arguments
    if views or psf:
        has_default_options = fit and null_test and not no_agreement and options == Options()
        if not (views and psf and has_default_options) or any((report, agreement, overwrite, *paths.values())):
            raise UsageError("--views and --psf must be used together, and with no other option except --json")
        _print_reprojection_metrics(result, views, psf, as_json)
        return
    if not fit and not paths["truth"]:
        raise UsageError("--no-fit requires --truth")
    if bool(paths["even"]) != bool(paths["odd"]):
        raise UsageError("--even and --odd must be used together")
    if agreement and no_agreement:
        raise UsageError("--agreement conflicts with --no-agreement")
    if no_agreement and overwrite and not report:
        raise UsageError("--overwrite requires --report or the agreement map")
    if no_agreement and not null_test and options != Options():
        raise UsageError("the options of jvs-infer apply only to the null test and to the agreement map")
    if agreement:
        validate_output_suffix(agreement)
    if report:
        _check_report_path(report, overwrite)
    from jvs.train.evaluate.evaluation import NULL_TEST, add_agreement_map, add_null_test, evaluate_result
    from jvs.train.evaluate.files import ReferencePaths, open_evaluation_files
    from jvs.train.evaluate.significance import find_model_path

    with open_evaluation_files(result, ReferencePaths(**paths)) as files:
        if not files.halves and (paths["odd_result"] or agreement):
            raise UsageError("--odd-result and --agreement require halves; pass --even and --odd")
        if paths["model"] and not (files.halves or (null_test and files.noisy)):
            raise UsageError(
                "--model requires halves, or the input for the null test; pass --even and --odd, or --noisy"
            )
        model_path = find_model_path(files, paths["model"])
        evaluation = evaluate_result(files, fit)
        if null_test and (files.noisy or model_path):  # a light-field result has neither
            add_null_test(evaluation, files, model_path, options, with_sections=bool(report))
        if not (evaluation.null_test or files.truth or files.halves or (report and files.noisy)):
            message = "no reference volume found: pass --truth, --even and --odd, or --noisy and --report"
            reason = evaluation.omitted_metrics.get(NULL_TEST)
            raise UsageError(f"{message}. No null test: {reason}" if reason else message)
        if files.halves and not no_agreement:
            add_agreement_map(evaluation, files, model_path, options, agreement, overwrite)
        if report:
            from jvs.train.evaluate.report import draw_report

            draw_report(files, evaluation, report)
    for warning in evaluation.warnings:
        console.log.warning("%s", warning)
    if as_json:
        click.echo(json.dumps(evaluation.to_json_dict()))
    else:
        _print_metrics(evaluation)
    for reason in dict.fromkeys(evaluation.omitted_metrics.values()):
        names = [name for name, cause in evaluation.omitted_metrics.items() if cause == reason]
        console.log.warning("omitted: %s. Reason: %s", "; ".join(names), reason)


def _check_report_path(report: Path, overwrite: bool) -> None:
    if report.suffix.lower() != ".png":
        raise UsageError(f"--report must be a .png file, got {report}")
    from jvs.runtime.results.atomic import reject_existing_output
    from jvs.runtime.results.preview import has_valid_checksum

    reject_existing_output(report, overwrite or has_valid_checksum(report))


def _print_reprojection_metrics(result: Path, views: Path, psf: Path, as_json: bool) -> None:
    from jvs.train.lightfield.reprojection import evaluate_reprojection

    agreement = evaluate_reprojection(result, views, psf)
    for warning in agreement.warnings:
        console.log.warning("%s", warning)
    if as_json:
        click.echo(json.dumps(agreement.scores | {"notes": agreement.warnings}))
    else:
        click.echo("\n".join(f"{name}: {value:.4f}" for name, value in agreement.scores.items()))


def _print_metrics(evaluation: "Evaluation") -> None:
    for name, value in evaluation.metrics.items():
        click.echo(f"{name}: {value:.4f}")
    unit = "Å" if evaluation.isotropic_voxel_size else "voxels"
    for name, curve in evaluation.curves.items():
        resolutions = [
            f"{period:.1f} {unit} at {threshold}" if period else f"never {threshold}"
            for threshold, period in evaluation.compute_resolutions(curve).items()
        ]
        click.echo(f"FSC, {name}: {', '.join(resolutions)}")
    if summary := evaluation.null_test:
        click.echo(f"null test, highest contrast from pure noise: {summary.max_null_contrast:.4g}")
        details = f"{summary.outlined_fraction:.1%} of the voxels"
        if summary.median_feature_contrast is not None:
            details += f", median peak contrast {summary.median_feature_contrast:.4g}"
        click.echo(f"null test, significant features: {summary.feature_count} ({details})")
    if evaluation.agreement_path:
        click.echo(f"agreement map: {evaluation.agreement_path}")


def main() -> None:
    console.run_command(evaluate)
