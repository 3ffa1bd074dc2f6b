"""Decodes one TIFF page into a file: in one call if it is small, otherwise by strip or tile."""

import math
from typing import IO, Any

from jvs.runtime.arrays import make_full_region
from jvs.runtime.volumes.chunking import SLAB_VOXELS, split_slabs
from jvs.runtime.volumes.raw import RawVolume

_MAX_SINGLE_CALL_BYTES = 2**24
"""A page of up to this size, such as 2048×2048 float32, is decoded in one call, which is faster."""
_READ_AHEAD_BYTES = 2**22
_DECODED_COPY_COUNT = 2
"""The codec's output, and the copy that a predictor or a byte swap makes."""


def estimate_decoder_bytes(page: Any) -> int:
    """Return the peak memory of `decode_page`."""
    itemsize: int = page.dtype.itemsize
    segment_bytes = math.prod(page.chunks) * itemsize  # a tile may be larger than its page
    if page.nbytes <= _MAX_SINGLE_CALL_BYTES:
        return int(sum(page.databytecounts) + _DECODED_COPY_COUNT * max(page.nbytes, segment_bytes))
    if page.is_final:
        return _DECODED_COPY_COUNT * SLAB_VOXELS * itemsize
    return int(_READ_AHEAD_BYTES + max(page.databytecounts) + _DECODED_COPY_COUNT * segment_bytes)


def decode_page(page: Any, file: IO[bytes], offset: int) -> None:
    """Write the values of `page` to `file` at `offset`, in C order and native byte order."""
    plane_count, depth, height, width, sample_count = page.shaped
    target = RawVolume(file, offset, (plane_count * depth, height, width * sample_count), page.dtype)
    if page.nbytes <= _MAX_SINGLE_CALL_BYTES:
        target.write(make_full_region(target.shape), page.asarray())
    elif page.is_final:
        _copy_uncompressed_page(page, target)
    else:
        _decode_segments(page, target)


def _copy_uncompressed_page(page: Any, target: RawVolume) -> None:
    dtype = page.dtype.newbyteorder(page.parent.byteorder)
    source = RawVolume(page.parent.filehandle, page.dataoffsets[0], target.shape, dtype)
    for slab in split_slabs(target.shape):
        target.write(slab, source.read_stored(slab))


def _decode_segments(page: Any, target: RawVolume) -> None:
    _, depth, height, width, sample_count = page.shaped
    for segment, (plane, z, y, x, _), _ in page.segments(maxworkers=1, buffersize=_READ_AHEAD_BYTES):
        valid_part = segment[: depth - z, : height - y, : width - x]  # tiles extend beyond the page's edges
        values = valid_part.reshape(*valid_part.shape[:2], -1)
        corner = (plane * depth + z, y, x * sample_count)
        target.write(tuple(slice(start, start + length) for start, length in zip(corner, values.shape)), values)
