"""Draws an evaluation on one page: the sections of `jvs-infer --preview`, the null test, the spectra and the FSC."""

import io
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from jvs.runtime.results.preview import compute_display_range, save_png
from jvs.runtime.results.sections import render_sections
from jvs.runtime.volumes import read_provenance_tag
from jvs.train.core.plots import DPI
from jvs.train.evaluate.evaluation import FSC_THRESHOLDS, Evaluation
from jvs.train.evaluate.files import EvaluationFiles, VolumeFile, get_central_region
from jvs.train.evaluate.fourier_shells import compute_radial_power
from jvs.train.evaluate.significance import OutlinedSections

_PLOTS_SIZE = (1030, 360)
"""In pixels: as wide as two sections."""
_TITLE_HEIGHT = 30  # pixels
_MAX_SPECTRUM_VOXELS = 2**22
"""Read from the centre of each volume. Sufficient for a smooth curve."""


def draw_report(files: EvaluationFiles, evaluation: Evaluation, path: Path) -> None:
    """Write a PNG. Residuals are relative to the input or, if there is none, to the truth."""
    name = files.result.path.name
    candidates = {"input": files.noisy, name: files.result, "truth": files.truth}
    if files.noisy is None:
        candidates = {"truth": files.truth, name: files.result}
    files_by_title = {title: file for title, file in candidates.items() if file}
    in_input_units = files.noisy is not None and read_provenance_tag(files.result.path) is not None
    fitted_titles = {"truth"} if in_input_units else {"truth", name}
    plots = _render_plots(files_by_title, evaluation)
    sections = render_sections({title: file.volume for title, file in files_by_title.items()}, fitted_titles)
    rows = [sections, plots]
    if evaluation.null_test:
        rows.insert(1, render_null_test(evaluation.null_test.sections))
    page = Image.new("RGB", (max(row.width for row in rows), sum(row.height for row in rows)), "white")
    for index, row in enumerate(rows):
        page.paste(row, (0, sum(previous.height for previous in rows[:index])))
    save_png(page, path)


def render_null_test(sections_by_title: dict[str, OutlinedSections]) -> Image.Image:
    """Render each volume's XY section above its XZ section, all in the display range of the first volume."""
    images = next(iter(sections_by_title.values())).images
    black, white = compute_display_range(np.concatenate(images))
    heights, width = [len(image) for image in images], _PLOTS_SIZE[0]
    height = min(width, width / len(sections_by_title) * sum(heights) / images[0].shape[1]) + _TITLE_HEIGHT
    figure = Figure((width / DPI, height / DPI))
    layout = {"left": 0.005, "right": 0.995, "bottom": 0.005, "wspace": 0.01, "hspace": 0.02}
    top = 1 - _TITLE_HEIGHT / height
    grid = figure.add_gridspec(2, len(sections_by_title), height_ratios=heights, top=top, **layout)
    for column, (title, sections) in enumerate(sections_by_title.items()):
        for row, (image, mask) in enumerate(zip(sections.images, sections.masks)):
            axes = figure.add_subplot(grid[row, column])
            axes.set_axis_off()
            axes.set_title("" if row else title, fontsize="medium")
            axes.imshow(image, "gray", vmin=black, vmax=white)
            if mask.any() and min(mask.shape) > 1:
                axes.contour(mask, [0.5], colors="darkorange", linewidths=0.8)
    return _rasterise_figure(figure)


def _render_plots(files_by_title: dict[str, VolumeFile], evaluation: Evaluation) -> Image.Image:
    width, height = np.divide(_PLOTS_SIZE, DPI)
    figure = Figure((width, height))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.14, top=0.86)
    unit = "1/Å" if evaluation.isotropic_voxel_size else "cycles per voxel"
    voxel_size = evaluation.isotropic_voxel_size or 1
    _draw_spectra(figure.add_subplot(1, 2, 1, xlabel=unit), files_by_title, voxel_size)
    if evaluation.curves:
        _draw_fsc_curves(figure.add_subplot(1, 2, 2, xlabel=unit), evaluation, voxel_size)
    if "psnr" in evaluation.metrics:
        figure.suptitle(f"PSNR {evaluation.metrics['psnr']:.2f} dB, SSIM {evaluation.metrics['ssim']:.3f}")
    return _rasterise_figure(figure)


def _rasterise_figure(figure: Figure) -> Image.Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI)
    return Image.open(buffer)


def _draw_spectra(axes: Axes, files_by_title: dict[str, VolumeFile], voxel_size: float) -> None:
    axes.set(title="power spectrum, dB")
    for title, file in files_by_title.items():
        curve = compute_radial_power(file.read_region(get_central_region(file.volume.shape, _MAX_SPECTRUM_VOXELS)))
        decibels = 10 * np.log10(np.maximum(curve.values, np.finfo(np.float64).tiny))
        axes.plot(curve.frequency / voxel_size, decibels, label=title if title in ("input", "truth") else "result")
    axes.legend(loc="lower left")


def _draw_fsc_curves(axes: Axes, evaluation: Evaluation, voxel_size: float) -> None:
    axes.set(title="Fourier shell correlation", ylim=(-0.1, 1.02))
    for name, curve in evaluation.curves.items():
        axes.plot(curve.frequency[1:] / voxel_size, curve.values[1:], label=name)
    for threshold in FSC_THRESHOLDS:
        axes.axhline(threshold, color="grey", linestyle=":")
    axes.legend(loc="upper right")
