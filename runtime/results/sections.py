"""Renders previews with each volume's XY view above its XZ view, and a scale bar. Only a few planes are in memory."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from jvs.runtime.arrays import Array
from jvs.runtime.results import preview
from jvs.runtime.results.preview import FONT, WHITE
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.units import to_display_units

_PANEL_LENGTH, _VIEW_GAP, _LABEL_INSET, _BAR_HEIGHT = 512, 4, 6, 4  # pixels
_MAX_BAR_FRACTION = 0.25  # of `_PANEL_LENGTH`
_SMOOTHING_THICKNESS, _MIN_SIGMA_VOXELS = 15, 4.5
"""A residual is averaged over this many planes and blurred in-plane by a Gaussian of equivalent width. At typical
binning, that suppresses the noise and preserves a ribosome."""
_MIN_SIGMA_PIXELS = 1.5  # for large volumes, where the panel cannot show finer detail
_KERNEL_RADIUS_SIGMAS = 3
_SMOOTHED_CLIP_FRACTION = 0.01  # higher than the default, because smoothing spreads gold over many pixels

SectionPair = list[Array]  # the XY and the XZ image of one volume


def draw_sections(volumes: Mapping[str, Volume], path: Path) -> None:
    preview.save_png(render_sections(volumes), path)


def render_sections(volumes: Mapping[str, Volume], fit_gain_names: Collection[str] = ()) -> Image.Image:
    """Render the input, which is first in `volumes`, and its results, each titled and above its smoothed residual.

    All volumes must have the same shape. The scale bar uses the first voxel size that is set. Results in
    `fit_gain_names` may have other units than the input, and are scaled by their least-squares gain. The others are
    not, because that would hide a uniform loss of contrast.
    """
    frames = {name: volume.get_frame(0) for name, volume in volumes.items()}
    input_name, *result_names = frames
    reference = next((frame for frame in frames.values() if frame.geometry.voxel_size), frames[input_name])
    panels = [(name, _render_panel(_read_sections(frame), reference)) for name, frame in frames.items()]
    if not result_names:
        return preview.render_contact_sheet(panels)

    input_views = _read_smoothed_sections(frames[input_name])
    black, white = preview.compute_display_range(np.concatenate(input_views), _SMOOTHED_CLIP_FRACTION)
    panels.append((f"{input_name}, smoothed", _render_panel(input_views, reference, (black, white))))
    half_range = (white - black) / 2  # a removed particle has the same contrast as in the smoothed input
    for name in result_names:
        result_views, gain, title = _read_smoothed_sections(frames[name]), 1.0, f"{input_name} - {name}, smoothed"
        if name in fit_gain_names:
            gain = _fit_gain(np.concatenate(input_views), np.concatenate(result_views))
            title = f"{input_name} - {gain:.3g} * {name}, smoothed"
        residuals = [input_view - gain * result_view for input_view, result_view in zip(input_views, result_views)]
        mean = float(np.concatenate(residuals).mean())
        panels.append((title, _render_panel(residuals, reference, (mean - half_range, mean + half_range))))
    return preview.render_contact_sheet(panels, column_count=len(frames))


def draw_projections(name: str, volume: Volume, path: Path) -> None:
    """Write a PNG of the first frame's maximum intensity projections, which suit a sparse, bright specimen."""
    frame = volume.get_frame(0)
    views = preview.compute_max_projections(frame)
    panel = _render_panel([views["xy"], views["xz"]], frame)
    preview.save_contact_sheet([(f"{name}, maximum projections", panel)], path)


def _read_sections(volume: Volume, thickness: int = 1) -> SectionPair:
    return [preview.read_central_section(volume, axis, thickness) for axis in (0, 1)]


def _read_smoothed_sections(volume: Volume) -> SectionPair:
    views = _read_sections(volume, _SMOOTHING_THICKNESS)
    sigma_voxels = max(_MIN_SIGMA_VOXELS, _MIN_SIGMA_PIXELS * max(volume.shape) / _PANEL_LENGTH)
    sigma = sigma_voxels * views[0].shape[1] / volume.shape[2]  # the views may be binned
    return [_blur_rows(_blur_rows(view, sigma).T, sigma).T for view in views]


def _blur_rows(image: Array, sigma: float) -> Array:
    radius = math.ceil(_KERNEL_RADIUS_SIGMAS * sigma)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    padded = np.pad(image, ((0, 0), (radius, radius)), "symmetric")
    return np.array([np.convolve(row, kernel / kernel.sum(), "valid") for row in padded])


def _fit_gain(target: Array, values: Array) -> float:
    covariance = np.mean((target - target.mean()) * (values - values.mean()))
    return float(covariance / (values.var() or 1))


def _render_panel(views: SectionPair, volume: Volume, display_range: tuple[float, float] | None = None) -> Image.Image:
    """Render both views with the same display range and zoom. `volume` supplies the shape and voxel size."""
    display_range = display_range or preview.compute_display_range(np.concatenate(views))
    depth, height, width = volume.shape
    depth *= preview.get_depth_stretch(volume)
    zoom = _PANEL_LENGTH / max(depth, height, width)
    xy_image = preview.render_image(views[0], display_range, np.multiply((height, width), zoom))
    xz_image = preview.render_image(views[1], display_range, np.multiply((depth, width), zoom))
    xz_top = xy_image.height + _VIEW_GAP
    panel = Image.new("L", (xy_image.width, xz_top + xz_image.height), WHITE)
    panel.paste(xy_image)
    panel.paste(xz_image, (0, xz_top))
    draw = ImageDraw.Draw(panel)
    _draw_label(draw, (_LABEL_INSET, _LABEL_INSET), "XY", "la")
    _draw_label(draw, (_LABEL_INSET, xz_top + _LABEL_INSET), "XZ", "la")

    max_bar_voxels = min(width / 2, _MAX_BAR_FRACTION * _PANEL_LENGTH / zoom)
    bar_voxels, bar_text = select_scale_bar(max_bar_voxels, volume.geometry.voxel_size)
    right, bottom = xy_image.width - _LABEL_INSET, xy_image.height - _LABEL_INSET
    draw.rectangle((right - bar_voxels * zoom, bottom - _BAR_HEIGHT, right, bottom), fill=WHITE, outline=0)
    _draw_label(draw, (right, bottom - _BAR_HEIGHT - 1), bar_text, "rd")
    return panel


def _draw_label(draw: ImageDraw.ImageDraw, position: tuple[int, int], text: str, anchor: str) -> None:
    """Draw white text on a black box, which is legible on any image. `anchor` is a Pillow text anchor."""
    draw.rectangle(draw.textbbox(position, text, anchor=anchor, font=FONT, stroke_width=2), fill=0)
    draw.text(position, text, fill=WHITE, anchor=anchor, font=FONT)


def select_scale_bar(max_voxels: float, voxel_size: tuple[float, ...] | None) -> tuple[float, str]:
    """Return the longest length along X of 1, 2 or 5 × 10ⁿ units within `max_voxels`, in voxels and as text."""
    voxel_width, unit = 1.0, "voxels"
    if voxel_size:
        (voxel_width,), unit = to_display_units(voxel_size[2:])
        unit = unit.replace("µ", "u")  # the font is ASCII
    max_length = max_voxels * voxel_width
    decade = 10.0 ** math.floor(math.log10(max_length))
    length = decade * next((digit for digit in (5, 2) if digit * decade <= max_length), 1)
    return length / voxel_width, f"{length:g} {unit}"
