"""Draws the loss curves and preview slices of a run directory."""

from pathlib import Path

from matplotlib.figure import Figure

from jvs.runtime.arrays import Array
from jvs.runtime.results.atomic import write_atomically
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet

DPI = 90
_PANEL_PIXELS = 320
_CURVE_TITLES = {"loss": "training loss", "score": "validation loss"}


def save_figure(figure: Figure, path: Path) -> None:
    """Write a PNG atomically, with a Software tag that allows a later run to replace it."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=DPI, metadata={"Software": "jvs-denoise"})


def draw_preview(images: dict[str, Array], path: Path) -> None:
    """Write the (Y, X) `images` with their titles, two per row."""
    panels = [(title, render_greyscale(image, _PANEL_PIXELS)) for title, image in images.items()]
    save_contact_sheet(panels, path, column_count=2)


def draw_loss_curves(history: list[dict[str, float]], path: Path) -> None:
    """Plot the training and validation loss at each checkpoint."""
    figure = Figure(figsize=(9, 3.4))
    figure.subplots_adjust(bottom=0.15, wspace=0.3)
    for column, (key, title) in enumerate(_CURVE_TITLES.items(), 1):
        rows = [row for row in history if key in row]
        axes = figure.add_subplot(1, len(_CURVE_TITLES), column, title=title, xlabel="step")
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], ".-")
    save_figure(figure, path)
