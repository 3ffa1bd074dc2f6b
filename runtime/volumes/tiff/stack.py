"""Finds the single array in a TIFF file: its shape, axis names and pages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tifffile

from jvs.runtime.arrays import Shape, format_shape
from jvs.runtime.errors import JvsError, TruncatedFileError
from jvs.runtime.volumes.axes import UNNAMED_AXIS
from jvs.runtime.volumes.raw import make_truncation_error
from jvs.runtime.volumes.tiff.ome_xml import check_ome_completeness, find_ome_page_axis
from jvs.runtime.volumes.tiff.pages import estimate_decoder_bytes

_PLAIN_SERIES_KINDS, _PAGE_SEQUENCE_AXIS = ("generic", "uniform"), "i"
"""tifffile's series kinds and axis name for a sequence of pages without shape metadata."""


@dataclass(frozen=True)
class TiffStack:
    """The array, in its stored axis order."""

    shape: Shape
    axis_names: str
    dtype: np.dtype[Any]
    data_start: int | None
    """The file offset of the voxels, if they are uncompressed and contiguous."""
    pages: Sequence[Any]
    """Required only if `data_start` is None."""
    decoder_bytes: int = 0
    """The maximum of `estimate_decoder_bytes` over `pages`."""

    def load_pages(self) -> Iterator[Any]:
        """Yield each page with its own tags. tifffile would decode all with the first page's compression."""
        return map(_load_page, self.pages)


def find_stack(tiff: Any) -> TiffStack:
    """Raises JvsError if the file contains several arrays or part of one, or is truncated."""
    if tiff.is_ome:
        check_ome_completeness(tiff.ome_metadata, len(tiff.pages))
    series = tiff.series[0]
    if series.axes.endswith("S") and series.shape[-1] > 1 and not _is_greyscale(series):
        raise JvsError("colour TIFF files are not supported")
    if series.kind in _PLAIN_SERIES_KINDS:
        stack = _stack_pages(tiff)
    elif len(tiff.series) > 1:
        stack = _stack_series(tiff)
    else:
        data_start = _find_data_start(series)
        pages = list(series) if data_start is None else []
        stack = TiffStack(series.shape, _get_axis_names(tiff, series), series.dtype, data_start, pages)
    if stack.data_start is None:
        return _validate_pages(stack, tiff.filehandle.size)
    data_end = stack.data_start + math.prod(stack.shape) * stack.dtype.itemsize
    if data_end > tiff.filehandle.size:
        raise make_truncation_error(data_end, tiff.filehandle.size)
    return stack


def _load_page(page: Any) -> Any:
    if page is None:
        raise TruncatedFileError("the TIFF file is truncated: planes that its metadata list are missing")
    return page if page.is_virtual else page.aspage()  # a virtual page has no tags


def _is_greyscale(series: Any) -> bool:
    return bool(series.keyframe.photometric == tifffile.PHOTOMETRIC.MINISBLACK)


def _get_axis_names(tiff: Any, series: Any) -> str:
    """Discard the names that tifffile generates for an array saved without `axes`."""
    if series.kind == "shaped" and "axes" not in tiff.shaped_metadata[0] and _is_greyscale(series) and series.ndim > 2:
        return UNNAMED_AXIS * len(series.shape)
    return str(series.axes).lower().replace(_PAGE_SEQUENCE_AXIS, UNNAMED_AXIS)


def _find_data_start(series: Any) -> int | None:
    """tifffile infers contiguity from the first page, so also check the last."""
    offset: int | None = series.dataoffset
    if offset is None or series.is_truncated:  # above 4 GB, ImageJ writes only the first IFD
        return offset
    last_page = _load_page(series[-1])
    is_contiguous = last_page.is_final and last_page.dataoffsets[0] + last_page.nbytes == offset + series.nbytes
    return offset if is_contiguous else None


def _stack_pages(tiff: Any) -> TiffStack:
    """Stack the pages in file order, without thumbnails. tifffile would group them by compression."""
    series = tiff.series[0]
    data_start = _find_data_start(series) if len(tiff.series) == 1 else None
    pages = list(series)
    if data_start is None:
        pages = [page for page in tiff.pages if not _load_page(page).keyframe.is_reduced]
    keyframe = pages[0].keyframe
    page_axis = find_ome_page_axis(tiff.ome_metadata) if tiff.is_ome else UNNAMED_AXIS
    axis_names = page_axis + keyframe.axes.lower()
    return TiffStack((len(pages), *keyframe.shape), axis_names, keyframe.dtype, data_start, pages)


def _stack_series(tiff: Any) -> TiffStack:
    """Stack series of equal shape and dtype, as written by appending one slice or frame at a time."""
    first, series_count = tiff.series[0], len(tiff.series)
    if tiff.is_ome or any((series.shape, series.dtype) != (first.shape, first.dtype) for series in tiff.series):
        raise JvsError(f"the TIFF file contains {series_count} separate images; save one stack per file")
    pages = [page for series in tiff.series for page in series]
    axis_names = UNNAMED_AXIS + _get_axis_names(tiff, first)
    return TiffStack((series_count, *first.shape), axis_names, first.dtype, None, pages)


def _validate_pages(stack: TiffStack, file_size: int) -> TiffStack:
    """Return `stack` with `decoder_bytes` from the same pass: parsing a small page costs as much as decoding it."""
    decoder_bytes = 0
    first_page = next(stack.load_pages())
    for page in stack.load_pages():
        if (page.shape, page.dtype) != (first_page.shape, stack.dtype):
            images = " and ".join(f"{format_shape(each.shape)} {each.dtype}" for each in (first_page, page))
            raise JvsError(f"the TIFF file contains separate images, {images}; save one stack per file")
        _check_segments(page, file_size)
        decoder_bytes = max(decoder_bytes, estimate_decoder_bytes(page))
    if len(stack.pages) * first_page.size != math.prod(stack.shape):
        raise TruncatedFileError(
            f"the TIFF file is truncated or corrupt: pages do not fill {format_shape(stack.shape)}"
        )
    return replace(stack, decoder_bytes=decoder_bytes)


def _check_segments(page: Any, file_size: int) -> None:
    """Reject a missing strip or tile, which tifffile would fill with zeros."""
    offsets, sizes = page.dataoffsets, page.databytecounts
    if not len(offsets) == len(sizes) == math.prod(page.chunked) or 0 in offsets or 0 in sizes:
        raise TruncatedFileError("the TIFF file is truncated or corrupt: strips or tiles of a page are missing")
    data_end = max(offset + size for offset, size in zip(offsets, sizes))
    if page.is_contiguous:
        data_end = max(data_end, offsets[0] + page.nbytes)
    if data_end > file_size:
        raise make_truncation_error(data_end, file_size)
