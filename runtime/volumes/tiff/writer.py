"""Writes TIFF outputs, and reads their provenance tags from the first page's Software tag."""

import math
import re
from pathlib import Path
from typing import Any

import tifffile

from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.volumes.output_spec import OutputSpec
from jvs.runtime.volumes.provenance_tag import DIGEST_BYTES, ProvenanceTag, compute_file_digest, compute_voxel_digest
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.result_writer import RawResultWriter, open_preallocated_volume
from jvs.runtime.volumes.tiff.file import check_ifd_chain, open_first_page, wrap_tifffile_errors
from jvs.runtime.volumes.tiff.imagej import make_imagej_options
from jvs.runtime.volumes.tiff.ome_xml import make_ome_options
from jvs.runtime.volumes.tiff.reader import open_volume
from jvs.runtime.volumes.tiff.stack import find_stack

_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26
"""Classic TIFF has 32-bit offsets. 64 MiB are reserved for metadata."""
_MAX_IFD_BYTES = 256
_SOFTWARE_PATTERN = re.compile(r"jvs-denoise (?P<payload>(?:[0-9a-f]{2})+)(?: digest=(?P<digest>[0-9a-f]{16}))?")
"""The digest is optional, to match stored outputs of release 0.1.0."""


class TiffWriter(RawResultWriter):
    """Writes the voxels of a file whose IFDs are already written."""

    def __init__(self, raw: RawVolume, digest_span: slice | None) -> None:
        super().__init__(raw, needs_moments=False, needs_digest=digest_span is not None)
        self._digest_span = digest_span

    def finalise_output(self) -> None:
        super().finalise_output()
        if self._digest_span:
            digest = compute_file_digest(self.raw, self.digest, self._digest_span)
            self.raw.write_bytes(digest.hex().encode(), self._digest_span.start)


def create_writer(path: Path, spec: OutputSpec, suffix: str) -> TiffWriter:
    """Write OME-TIFF if the input or `suffix` is OME, or the size needs BigTIFF; otherwise an ImageJ hyperstack."""
    if spec.float16:
        raise UsageError("--float16 requires MRC or Zarr output: Fiji cannot open float16 TIFF files")
    is_bigtiff = spec.dtype.itemsize * math.prod(spec.shape) + _MAX_IFD_BYTES * spec.shape[0] > _MAX_CLASSIC_TIFF_BYTES
    is_ome = is_bigtiff or suffix.startswith(".ome") or spec.geometry.ome_xml
    tagged_software = f"jvs-denoise {spec.tag_payload.hex()} digest={bytes(DIGEST_BYTES).hex()}"
    offset_and_size = tifffile.imwrite(
        path,
        dtype=spec.dtype,
        photometric="miniswhite" if spec.geometry.is_min_white else "minisblack",
        bigtiff=is_bigtiff,
        software=tagged_software if spec.tag_payload else "tifffile",
        returnoffset=True,
        **(make_ome_options(spec) if is_ome else make_imagej_options(spec)),
    )
    assert offset_and_size is not None
    digest_span = _find_digest_span(path) if spec.tag_payload else None
    return TiffWriter(open_preallocated_volume(path, "r+b", offset_and_size[0], spec), digest_span)


def _match_software_tag(page: Any) -> re.Match[str] | None:
    return _SOFTWARE_PATTERN.fullmatch(str(page.tags.valueof("Software")))


def _find_digest_span(path: Path) -> slice:
    """Return the file offsets of the digest."""
    with open_first_page(path) as page:
        match = _match_software_tag(page)
        if not match:
            raise JvsError("the TIFF file has no provenance tag")
        offset = page.tags["Software"].valueoffset
        return slice(offset + match.start("digest"), offset + match.end("digest"))


def read_tag(path: Path) -> ProvenanceTag | None:
    with open_first_page(path) as page:
        match = _match_software_tag(page)
        if not match:
            return None
        digest = bytes.fromhex(match["digest"]) if match["digest"] else None
        description = f"{page.description} {page.tags.valueof('IJMetadata', '')}"
        return ProvenanceTag(bytes.fromhex(match["payload"]), digest, _is_complete(page.parent), description)


def _is_complete(tiff: Any) -> bool:
    try:
        with wrap_tifffile_errors():
            check_ifd_chain(tiff.filehandle.fileno())
            find_stack(tiff)
    except JvsError:
        return False
    return True


def compute_digest(path: Path) -> bytes:
    digest_span = _find_digest_span(path)
    with open_volume(path, None) as volume:
        if not isinstance(volume, RawVolume):
            raise JvsError("the file was rewritten with another storage layout")
        return compute_file_digest(volume, compute_voxel_digest(volume), digest_span)
