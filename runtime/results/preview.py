"""Renders previews: greyscale images of sections and projections, arranged as titled panels on a contact sheet."""

import hashlib
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from jvs.runtime.arrays import Array, Region, Shape, get_region_shape, make_full_region, permute_axes, unpermute_axes
from jvs.runtime.results.atomic import write_atomically
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.chunking import split_slabs, to_global_region
from jvs.runtime.volumes.sampling import compute_finite_range

Panel = tuple[str, Image.Image]  # a title and an image
WHITE = 255
FONT = ImageFont.load_default(13)
_SOFTWARE = "jvs-denoise"
_CLIP_FRACTION = 0.002  # saturated at each end of the display range, so that a few gold beads do not determine it
_TITLE_HEIGHT, _MARGIN, _MIN_PANEL_WIDTH = 20, 3, 140  # pixels; the minimum width fits a title
_PNG_COMPRESSION_LEVEL = 3  # noise compresses poorly, so a higher level would only be slower
_MAX_IMAGE_LENGTH = 1536  # pixels of an extracted image: three times a panel's edge length, and a few megabytes
_MAX_DEPTH_STRETCH = 8


def render_greyscale(values: Array, edge_length: int, clip_fraction: float = _CLIP_FRACTION) -> Image.Image:
    """Render a (Y, X) array with a longer edge of `edge_length` pixels, saturating `clip_fraction` at each end."""
    shape = np.multiply(values.shape, edge_length / max(values.shape))
    return render_image(values, compute_display_range(values, clip_fraction), shape)


def compute_display_range(values: Array, clip_fraction: float = _CLIP_FRACTION) -> tuple[float, float]:
    black, white = np.quantile(values.astype(np.float64), (clip_fraction, 1 - clip_fraction))
    return float(black), float(white)


def render_image(values: Array, display_range: tuple[float, float], shape: Array) -> Image.Image:
    """Map a (Y, X) array from `display_range` to 8-bit greyscale, and resize it to `shape`, (height, width)."""
    black, white = display_range
    pixels = ((values - black) / ((white - black) or 1)).clip(0, 1) * WHITE
    height, width = (max(1, round(length)) for length in shape)
    return Image.fromarray(pixels.astype(np.uint8)).resize((width, height), Image.Resampling.LANCZOS)


def save_contact_sheet(panels: list[Panel], path: Path, column_count: int | None = None) -> None:
    save_png(render_contact_sheet(panels, column_count), path)


def render_contact_sheet(panels: list[Panel], column_count: int | None = None) -> Image.Image:
    """Arrange the panels in a grid, which is approximately square by default."""
    column_count = column_count or math.ceil(math.sqrt(len(panels)))
    row_count = math.ceil(len(panels) / column_count)
    width = max(_MIN_PANEL_WIDTH, *(image.width for _, image in panels)) + 2 * _MARGIN
    height = max(image.height for _, image in panels) + _TITLE_HEIGHT + 2 * _MARGIN
    sheet = Image.new("L", (column_count * width, row_count * height), WHITE)
    for index, (title, image) in enumerate(panels):
        cell = Image.new("L", (width, height), WHITE)
        ImageDraw.Draw(cell).text((_MARGIN, _MARGIN), _elide_title(title, width - 2 * _MARGIN), fill=0, font=FONT)
        cell.paste(image, (_MARGIN, _TITLE_HEIGHT))
        row, column = divmod(index, column_count)
        sheet.paste(cell, (column * width, row * height))
    return sheet


def _elide_title(title: str, max_width: int) -> str:
    """Escape `title` to one line of ASCII, for the font. Elide its middle, because file names differ at their ends."""
    title = title.encode("unicode_escape").decode()
    line, end_length = title, len(title) // 2
    while end_length > 1 and (width := FONT.getlength(line)) > max_width:
        end_length = max(1, int(end_length * max_width / width))
        line = f"{title[:end_length]}…{title[-end_length:]}"
    return line


def save_png(image: Image.Image, path: Path) -> None:
    """Write a PNG atomically, with the text chunks that `is_generated_preview` and `has_valid_checksum` read."""
    png_info = PngInfo()
    png_info.add_text("Software", _SOFTWARE)
    png_info.add_text("Checksum", _compute_checksum(image))
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", pnginfo=png_info, compress_level=_PNG_COMPRESSION_LEVEL)


def is_generated_preview(path: Path) -> bool:
    """Return whether this package wrote the image. It may have been edited since."""
    try:
        with Image.open(path) as image:
            return bool(image.info.get("Software") == _SOFTWARE)
    except (OSError, Image.DecompressionBombError):
        return False


def has_valid_checksum(path: Path) -> bool:
    """Return whether the pixels are unchanged since `save_png` wrote them, so that the file is safe to replace."""
    try:
        with Image.open(path) as image:
            return "Checksum" in image.info and image.info["Checksum"] == _compute_checksum(image)
    except (OSError, Image.DecompressionBombError):
        return False


def load_thumbnail(path: Path, max_edge_length: int) -> Image.Image:
    with Image.open(path) as image:
        image.thumbnail((max_edge_length, max_edge_length))
        return image.copy()


def _compute_checksum(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def read_central_section(volume: Volume, axis: int, thickness: int = 1) -> Array:
    """Return the mean of the central `thickness` planes along `axis`, binned to at most `_MAX_IMAGE_LENGTH`."""
    centre, length = volume.shape[axis] // 2, volume.shape[axis]
    section = list(make_full_region(volume.shape))
    section[axis] = slice(max(0, centre - thickness // 2), min(length, centre + thickness // 2 + 1))
    shape = get_region_shape(tuple(section))
    sums = _ProjectionAccumulator(shape, axis, _get_bin_size(volume.shape), np.add, initial_value=0)
    order = (0, 1, 2) if axis else (1, 0, 2)  # each slab spans the section's thickness, so it is binned once
    for permuted_slab in split_slabs(permute_axes(shape, order)):
        slab = unpermute_axes(permuted_slab, order)
        values = volume.read(to_global_region(slab, tuple(section)))
        compute_finite_range(values)  # raises on NaN and infinity
        sums.add_region(slab, values)
    means: Array = sums.image / (sums.compute_bin_areas() * shape[axis])
    return means


def compute_max_projections(volume: Volume) -> dict[str, Array]:
    """Return the "xy", "xz" and "yz" maximum intensity projections, max-pooled to at most `_MAX_IMAGE_LENGTH`."""
    bin_size = _get_bin_size(volume.shape)
    projections = [_ProjectionAccumulator(volume.shape, axis, bin_size, np.maximum, -np.inf) for axis in range(3)]
    for slab in split_slabs(volume.shape):
        values = volume.read(slab)
        for projection in projections:
            projection.add_region(slab, values)
    xy, xz, yz = (projection.image for projection in projections)
    stretch = get_depth_stretch(volume)
    return {"xy": xy, "xz": np.repeat(xz, stretch, 0), "yz": np.repeat(yz, stretch, 0).T}


def get_depth_stretch(volume: Volume) -> int:
    """Return how many times an XZ or YZ view repeats each plane to make its pixels approximately square."""
    voxel_size = volume.geometry.voxel_size
    return max(1, min(_MAX_DEPTH_STRETCH, round(voxel_size[0] / voxel_size[2]))) if voxel_size else 1


def _get_bin_size(shape: Shape) -> int:
    return math.ceil(max(shape) / _MAX_IMAGE_LENGTH)


class _ProjectionAccumulator:
    """Reduces a (Z, Y, X) volume along `axis` and within square bins, one region at a time."""

    def __init__(self, shape: Shape, axis: int, bin_size: int, reduction: np.ufunc, initial_value: float) -> None:
        self._axis, self._bin_size, self._reduction = axis, bin_size, reduction
        self._shape = shape[:axis] + shape[axis + 1 :]
        self.image: Array = np.full([math.ceil(length / bin_size) for length in self._shape], initial_value, np.float64)

    def add_region(self, region: Region, values: Array) -> None:
        reduced = self._reduction.reduce(values, self._axis).astype(np.float64)
        image_region = []
        for axis, span in enumerate(region[: self._axis] + region[self._axis + 1 :]):
            bins, offsets = np.unique(np.arange(span.start, span.stop) // self._bin_size, return_index=True)
            if self._bin_size > 1:
                reduced = self._reduction.reduceat(reduced, offsets, axis)
            image_region.append(slice(bins[0], bins[-1] + 1))
        self.image[*image_region] = self._reduction(self.image[*image_region], reduced)

    def compute_bin_areas(self) -> Array:
        """Return the pixel count of each bin. The last bin along each axis may be smaller."""
        heights, widths = (np.bincount(np.arange(length) // self._bin_size) for length in self._shape)
        return np.outer(heights, widths)
