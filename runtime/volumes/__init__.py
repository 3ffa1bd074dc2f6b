"""Volume I/O for inference, training and evaluation. The path's suffix selects MRC, TIFF, OME-Zarr or PNG."""

import contextlib
import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import Literal

from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.volumes.base import SUPPORTED_FORMATS_HINT, Volume, VolumeWriter
from jvs.runtime.volumes.mrc.header_hint import HeaderHint, read_mrc_hint
from jvs.runtime.volumes.mrc.header_hint import SectionKind as SectionKind
from jvs.runtime.volumes.output_spec import OutputSpec
from jvs.runtime.volumes.provenance_tag import ProvenanceTag

# Format modules are imported on first use, to keep the start-up time of commands short.
_READER_MODULES = {".mrc": "mrc.reader", ".tif": "tiff.reader", ".zarr": "zarr.reader", ".png": "png"}
_WRITER_MODULES = {".mrc": "mrc.writer", ".tif": "tiff.writer", ".zarr": "zarr.writer"}
_SUFFIX_PATTERN = re.compile(
    r"""
    (?: (?P<mrc> \.(?:mrc|mrcs|rec|map|ccp4|st|ali) ) (?P<compression> \.gz|\.bz2 )?
      | (?P<other> (?:\.ome)? \.(?:tiff?|btf|zarr) )
    ) \Z
    """,
    re.IGNORECASE | re.VERBOSE,
)


def split_name(path: Path) -> tuple[str, str, str]:
    """Return the stem, volume suffix and compression suffix. Both suffixes are empty for an unknown format.

    The series x.zarr/0 has the stem x_0, so that its output is named after the store.
    """
    if is_zarr_series(path):
        stem, suffix, _ = split_name(path.parent)
        return f"{stem}_{path.name}", suffix, ""
    match = _SUFFIX_PATTERN.search(path.name)
    if not match:
        return path.name, "", ""
    return path.name[: match.start()], match["mrc"] or match["other"], match["compression"] or ""


def get_format_suffix(path: Path) -> Literal[".mrc", ".tif", ".zarr"]:
    """Return the canonical suffix of the format. An unknown suffix selects MRC, which has many in use."""
    if is_zarr_store(path):
        return ".zarr"
    return ".tif" if split_name(path)[1].lower().endswith((".tif", ".tiff", ".btf")) else ".mrc"


def is_zarr_store(path: Path) -> bool:
    """Whether `path` is named like a Zarr store, which is a directory, or like a series in one."""
    return path.name.lower().endswith(".zarr") or is_zarr_series(path)


def is_zarr_series(path: Path) -> bool:
    """Whether `path` is named like one image of a bioformats2raw store, such as x.zarr/0."""
    return path.name.isdecimal() and path.parent.name.lower().endswith(".zarr")


def is_png(path: Path) -> bool:
    """PNG is readable, but `split_name` excludes it: previews are PNG too, and outputs never are."""
    return path.suffix.lower() == ".png"


def _import_reader(path: Path) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_READER_MODULES['.png' if is_png(path) else get_format_suffix(path)]}")


def _import_writer(path: Path) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_WRITER_MODULES[get_format_suffix(path)]}")


def open_volume(path: Path, scratch_directory: Path | None = None) -> Volume:
    """Open a volume for reading. Raises OSError if `path` is missing, and JvsError if its content is invalid.

    Input without random access is decoded into `scratch_directory`, by default the system's temporary directory.
    """
    path.stat()
    if not (path.is_file() or (path.is_dir() and is_zarr_store(path))):
        raise JvsError(f"not a volume file; {SUPPORTED_FORMATS_HINT}")
    volume: Volume = _import_reader(path).open_volume(path, scratch_directory)
    return volume


def open_volume_with_error_context(path: Path, scratch_directory: Path | None = None) -> Volume:
    """Call `open_volume`, and prefix the message of any JvsError with `path`."""
    try:
        return open_volume(path, scratch_directory)
    except JvsError as error:
        raise type(error)(f"{path}: {error}") from None


def validate_output_suffix(path: Path) -> None:
    """Raise UsageError unless the suffix of `path` selects a writable format."""
    _, suffix, compression = split_name(path)
    if compression or not suffix or is_zarr_series(path):
        raise UsageError(f"{path}: the output suffix must be .mrc, .rec, .map, .tif or .zarr, without .gz or .bz2")


def create_volume_writer(path: Path, temporary_path: Path, spec: OutputSpec) -> contextlib.closing[VolumeWriter]:
    """Return a writer to `temporary_path`, in the format that the suffix of `path` selects."""
    return contextlib.closing(_import_writer(path).create_writer(temporary_path, spec, split_name(path)[1].lower()))


def read_provenance_tag(path: Path) -> ProvenanceTag | None:
    """Return an output's provenance tag without reading voxels. None if `path` is missing, unreadable or untagged."""
    try:
        if not (path.is_file() or path.is_dir()):  # opening a FIFO would block
            return None
        tag: ProvenanceTag | None = _import_writer(path).read_tag(path)
    except (OSError, JvsError):
        return None
    return tag


def verify_digest(path: Path) -> bool:
    """Return whether an output, even if moved, matches its stored digest. Reads all of it, in constant memory."""
    tag = read_provenance_tag(path)
    if tag is None or tag.is_legacy or not tag.is_complete:
        return False
    try:
        digest: bytes = _import_writer(path).compute_digest(path)
    except (OSError, JvsError):
        return False
    return digest == tag.digest


def read_header_hint(path: Path) -> HeaderHint | None:
    """Return what an MRC header indicates about a tilt stack. None for other formats and unreadable files."""
    try:
        return read_mrc_hint(path) if get_format_suffix(path) == ".mrc" and path.is_file() else None
    except (OSError, JvsError):
        return None
