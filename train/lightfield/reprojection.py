"""Evaluation without ground truth: projects a volume through the PSF, and compares it with its input views."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from jvs.runtime.arrays import Array, format_shape
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.offset import estimate_offset
from jvs.runtime.tasks.lightfield.residual import (
    MAX_RELATIVE_RESIDUAL,
    bin_views,
    compute_relative_residual,
    estimate_noise_power,
    get_central_region,
)
from jvs.runtime.volumes import open_volume_with_error_context
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.sampling import compute_finite_range
from jvs.train.core.inputs import add_error_context
from jvs.train.core.run_directory import RunDirectory
from jvs.train.lightfield.data import validate_views
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf, read_psf
from jvs.train.lightfield.stencils import select_solver_bin_size
from jvs.train.lightfield.training import LightfieldTraining

_MAX_CROP_SIZE = 384
"""In pixels. A larger frame is cropped to its centre."""
_MAX_ALIASED_RESIDUAL = 0.2
"""The limit for a PSF that is sharper than a pixel. Its views have detail that no volume on their grid explains."""
MIN_ENCLOSED_FRACTION = 0.9
"""A pixel is compared only if this fraction of its signal originates within the frame, and so within the volume."""


@dataclass(frozen=True)
class ReprojectionReport:
    scores: dict[str, float]
    warnings: list[str]


def evaluate_reprojection(volume_path: Path, views_path: Path, psf_path: Path) -> ReprojectionReport:
    """Score the middle frame. `psf_path` may be a run directory, and must be one for raw lenslet frames."""
    run, offset = RunDirectory(psf_path), None
    if run.has_config and run.read_config().task == LightfieldTraining.task:
        training, offset = LightfieldTraining.from_run(run), run.read_config().settings.get("offset")
    else:
        training = LightfieldTraining(psf=read_psf(psf_path))
    assert training.psf
    psf = training.psf
    with open_volume_with_error_context(volume_path) as volume, open_volume_with_error_context(views_path) as source:
        with add_error_context(str(views_path)):
            offset = estimate_offset(source) if offset is None else offset
            views = training.calibration.extract_views(source, offset, flat_offset=offset)
            validate_views(views, psf, 1)
        expected_shape = (views.frame_count * psf.kernels.shape[1], *views.shape[1:])
        if volume.shape != expected_shape:
            actual, expected = format_shape(volume.shape), format_shape(expected_shape)
            raise JvsError(f"{volume_path} has shape {actual}, but the views and the PSF give {expected}")
        step = psf.view_bin_size
        return score_volume(
            _read_central_crop(volume, volume_path, step), _read_central_crop(views, views_path, step), psf
        )


def _read_central_crop(series: Volume, path: Path, step: int) -> Array:
    frame = series.get_frame(series.frame_count // 2)
    with add_error_context(str(path)):
        values = frame.read(get_central_region(frame, _MAX_CROP_SIZE, step)).astype(np.float32)
        compute_finite_range(values)
    return values


def score_volume(volume: Array, views: Array, psf: Psf) -> ReprojectionReport:
    """`volume` is (Z, Y, X). `views` is (views, Y, X), and includes the camera offset."""
    projector, bin_size = FftProjector.from_psf(psf, views.shape[1:]), select_solver_bin_size(psf)
    enclosed_fractions = projector.compute_enclosed_fractions().numpy()
    valid_mask = bin_views(enclosed_fractions >= MIN_ENCLOSED_FRACTION, bin_size) == 1
    measured = bin_views(views, bin_size)[valid_mask]
    if not (measured.size and measured.std()):
        raise JvsError("cannot score the volume: the views are constant, or too small relative to the PSF")
    projected = bin_views(projector.project(torch.from_numpy(volume)).numpy(), bin_size)[valid_mask]
    residual = measured - projected
    scores = {"residual": float(residual.std() / measured.std()), "offset": float(residual.mean())}
    noise_variance = (
        float(estimate_noise_power(bin_views(views, psf.view_bin_size)).mean()) * (psf.view_bin_size / bin_size) ** 2
    )
    stray_light = _fit_stray_light(residual, 1 - bin_views(enclosed_fractions, bin_size)[valid_mask])
    relative_residual = compute_relative_residual(measured, projected + stray_light, noise_variance)
    if relative_residual is None:
        return ReprojectionReport(scores, ["misfit is omitted: the views' signal-to-noise ratio is too low"])
    warnings = []
    if relative_residual > (MAX_RELATIVE_RESIDUAL if bin_size > 1 else _MAX_ALIASED_RESIDUAL):
        warnings.append(f"the volume leaves {relative_residual:.0%} of the views' noise-free contrast unexplained")
    return ReprojectionReport({"misfit": relative_residual} | scores, warnings)


def _fit_stray_light(residual: Array, outside_fractions: Array) -> Array:
    """Return the light that a uniform specimen beyond the frame best contributes to `residual`."""
    design = np.stack([outside_fractions, np.ones_like(outside_fractions)], axis=1)
    return np.asarray(max(np.linalg.lstsq(design, residual)[0][0], 0) * outside_fractions)
