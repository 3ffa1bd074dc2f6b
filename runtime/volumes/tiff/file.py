"""Opens TIFF files with tifffile, and raises JvsError where tifffile would drop pages or loop indefinitely."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import tifffile

from jvs.runtime.errors import JvsError, TruncatedFileError
from jvs.runtime.volumes.raw import make_truncation_error
from jvs.runtime.volumes.staging import wrap_decoder_errors

_UNREADABLE_MESSAGE = "not a readable TIFF file"
_OPEN_OPTIONS: dict[str, Any] = {"is_lsm": False, "is_ndpi": False, "is_mmstack": False, "_multifile": False}
"""Prevents tifffile from loading every page on opening, and from opening other files."""
_CORRUPTION_WARNING = "corrupted file"
"""tifffile logs this warning if a stack is shorter than its metadata declare, and then reads only the listed pages."""
_MAGIC_BYTES = 4
_FORMATS_BY_MAGIC = {
    b"II*\0": tifffile.TIFF.CLASSIC_LE,
    b"MM\0*": tifffile.TIFF.CLASSIC_BE,
    b"II+\0": tifffile.TIFF.BIG_LE,
    b"MM\0+": tifffile.TIFF.BIG_BE,
}


@contextlib.contextmanager
def wrap_tifffile_errors(message: str = _UNREADABLE_MESSAGE) -> Iterator[None]:
    """Convert tifffile's exceptions, and the errors that it only logs, to JvsError."""
    with wrap_decoder_errors(message), _intercept_log(raise_errors=True):
        yield


@contextlib.contextmanager
def open_first_page(path: Path) -> Iterator[Any]:
    """Yield the first page, even if the rest of the file is corrupt."""
    with (
        wrap_decoder_errors(_UNREADABLE_MESSAGE),
        _intercept_log(raise_errors=False),
        tifffile.TiffFile(path, is_scanimage=False, **_OPEN_OPTIONS) as tiff,
    ):
        yield tiff.pages.first


def open_tiff(path: Path) -> Any:
    """Return a TiffFile with a valid IFD chain. Call this, and use the file, within `wrap_tifffile_errors`."""
    with path.open("rb") as file:
        check_ifd_chain(file.fileno())
    return tifffile.TiffFile(path, **_OPEN_OPTIONS)


def check_ifd_chain(descriptor: int) -> None:
    """Raise JvsError if the linked list of pages is empty, truncated or cyclic."""
    file_size = os.fstat(descriptor).st_size
    if file_size < _MAGIC_BYTES:
        raise make_truncation_error(_MAGIC_BYTES, file_size)
    tiff_format = _FORMATS_BY_MAGIC.get(os.pread(descriptor, _MAGIC_BYTES, 0))
    if tiff_format is None:
        raise JvsError("not a TIFF file")
    byte_order: Literal["little", "big"] = "little" if tiff_format.byteorder == "<" else "big"

    def read_integer(offset: int, size: int) -> int:
        if offset + size > file_size:
            raise make_truncation_error(offset + size, file_size)
        return int.from_bytes(os.pread(descriptor, size, offset), byte_order)

    visited_offsets = set()
    link_offset = tiff_format.offsetsize  # the header is two offsets long, and the second points to the first IFD
    while ifd_offset := read_integer(link_offset, tiff_format.offsetsize):
        if ifd_offset in visited_offsets:
            raise JvsError(f"the TIFF file is corrupt: its page chain has a cycle at offset {ifd_offset:,}")
        visited_offsets.add(ifd_offset)
        tag_count = read_integer(ifd_offset, tiff_format.tagnosize)
        link_offset = ifd_offset + tiff_format.tagnosize + tag_count * tiff_format.tagsize
    if not visited_offsets:
        raise TruncatedFileError("the TIFF file is truncated: it has no pages")


@contextlib.contextmanager
def _intercept_log(raise_errors: bool) -> Iterator[None]:
    """Suppress the current thread's tifffile log records. With `raise_errors`, errors raise TruncatedFileError."""
    thread_id = threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        if record.thread != thread_id:
            return True
        if raise_errors and (record.levelno >= logging.ERROR or _CORRUPTION_WARNING in record.getMessage()):
            message = record.getMessage().rpartition("> ")[2]  # strips the repr of the object that logged it
            raise TruncatedFileError(f"the TIFF file is truncated or corrupt ({message})")
        return False

    tifffile.logger().filters.insert(0, filter_record)  # takes precedence over the filter of an enclosing context
    try:
        yield
    finally:
        tifffile.logger().removeFilter(filter_record)
