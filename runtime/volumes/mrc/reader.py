"""Reads MRC files: uncompressed, gzip or bzip2."""

import bz2
import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jvs.runtime.errors import JvsError, TruncatedFileError
from jvs.runtime.volumes.base import validate_array_spec
from jvs.runtime.volumes.disk import create_scratch_file
from jvs.runtime.volumes.mrc.header import HEADER_BYTES, MrcHeader
from jvs.runtime.volumes.raw import RawVolume, make_truncation_error

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open}
"""By magic number. The suffix is ignored."""
_MAGIC_BYTES = 3
_MAX_EXTENDED_HEADER_BYTES = 2**26
"""An extended header is held in memory, so a larger one is dropped. FEI's, the largest in use, are under 1 MB."""
_CHUNK_BYTES = 2**22
_SIGNEDNESS_SAMPLE_BYTES = 2**18
"""Read from the middle of mode 0 data, to estimate their standard deviation."""


def open_volume(path: Path, scratch_directory: Path | None) -> RawVolume:
    """Open a file directly, or decompress it into `scratch_directory`."""
    with contextlib.ExitStack() as on_failure:
        file: IO[bytes] = on_failure.enter_context(path.open("rb"))
        if _read_magic(file) in _DECOMPRESSORS:
            with file:
                file = on_failure.enter_context(create_scratch_file(scratch_directory, _decompress_chunks(file)))
        file.seek(0)
        header, extended_header = _parse_headers(file)
        _check_file_size(header, os.fstat(file.fileno()).st_size)
        dtype, geometry = _detect_dtype(header, file), header.make_geometry(extended_header)
        volume = RawVolume(file, header.data_start, header.shape, dtype, geometry, header.frame_count)
        on_failure.pop_all()
    return volume


def read_headers(path: Path) -> tuple[MrcHeader, bytes]:
    """Return the header and the extended header, without decompressing any voxels."""
    with path.open("rb") as file:
        if _read_magic(file) not in _DECOMPRESSORS:
            return _parse_headers(file)
        with _open_decompressor(file) as stream:
            return _parse_headers(stream)


def _parse_headers(stream: IO[bytes]) -> tuple[MrcHeader, bytes]:
    header = MrcHeader(stream.read(HEADER_BYTES))
    extended_bytes = header.data_start - HEADER_BYTES
    return header, stream.read(extended_bytes) if extended_bytes <= _MAX_EXTENDED_HEADER_BYTES else b""


def _read_magic(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), _MAGIC_BYTES, 0)


@contextlib.contextmanager
def _open_decompressor(file: IO[bytes]) -> Iterator[IO[bytes]]:
    try:
        with _DECOMPRESSORS[_read_magic(file)](file) as stream:
            yield stream
    except EOFError:
        raise TruncatedFileError("the compressed file is truncated") from None
    except (OSError, zlib.error) as error:
        raise JvsError(f"the compressed file is corrupt ({error})") from None


def _decompress_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Stop at `_get_size_limit`, so that an oversized file is rejected before it fills the disk."""
    with _open_decompressor(file) as stream:
        header = MrcHeader(stream.read(HEADER_BYTES))
        validate_array_spec(header.shape, header.dtype)
        yield header.content
        remaining_bytes = _get_size_limit(header) - HEADER_BYTES
        while remaining_bytes and (chunk := stream.read(min(remaining_bytes, _CHUNK_BYTES))):  # EOF verifies the CRC
            remaining_bytes -= len(chunk)
            yield chunk


def _get_size_limit(header: MrcHeader) -> int:
    """Return the file size with one section more than the header declares. Fewer trailing bytes are padding."""
    _, height, width = header.shape
    return header.data_end + height * width * header.dtype.itemsize


def _check_file_size(header: MrcHeader, size: int) -> None:
    if size < header.data_end:
        raise make_truncation_error(header.data_end, size)
    if size >= _get_size_limit(header):
        raise JvsError(
            f"the file is longer than its header declares: expected {header.data_end:,} bytes, found at least "
            f"{size:,}; the header's shape or mode is wrong"
        )


def _detect_dtype(header: MrcHeader, file: IO[bytes]) -> np.dtype[Any]:
    if header.dtype.itemsize > 1:
        return header.dtype
    byte_count = min(_SIGNEDNESS_SAMPLE_BYTES, header.data_end - header.data_start)
    sample = os.pread(file.fileno(), byte_count, (header.data_start + header.data_end - byte_count) // 2)
    return header.detect_byte_dtype(np.frombuffer(sample, np.uint8))
