"""Writes MRC outputs, and reads their provenance tags.

All ten labels may be in use, so the tag occupies two byte ranges that neither MRC2014 nor IMOD uses. Concatenated,
they contain a magic number, the payload's length, the payload and the digest.
"""

import os
from pathlib import Path

from jvs.runtime.volumes.mrc.header import HEADER_BYTES, MrcHeader
from jvs.runtime.volumes.mrc.output_header import MrcOutputHeader
from jvs.runtime.volumes.output_spec import MAX_TAG_PAYLOAD_BYTES, OutputSpec
from jvs.runtime.volumes.provenance_tag import DIGEST_BYTES, ProvenanceTag, compute_file_digest, compute_voxel_digest
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.result_writer import RawResultWriter, open_preallocated_volume

_MAGIC = b"JVS2"
_LEGACY_MAGIC = b"JVS1"
"""Identifies stored outputs of release 0.1.0, which have this magic and a payload in the first span, and no digest."""
_FIRST_SPAN, _SECOND_SPAN, _DIGEST_SPAN = slice(112, 128), slice(132, 144), slice(144, 144 + DIGEST_BYTES)


class MrcWriter(RawResultWriter):
    """Writes the header last, so that an incomplete file is not a valid MRC file."""

    def __init__(self, raw: RawVolume, header: MrcOutputHeader, tag_payload: bytes) -> None:
        super().__init__(raw, needs_moments=True, needs_digest=bool(tag_payload))
        self._header, self._tag_payload = header, tag_payload

    def finalise_output(self) -> None:
        super().finalise_output()
        header = self._header.serialise_fields(self.moments)
        if not self._tag_payload:
            self.raw.write_bytes(header + self._header.extended_header, 0)
            return
        self.raw.write_bytes(_insert_tag(header, self._tag_payload) + self._header.extended_header, 0)
        self.raw.write_bytes(compute_file_digest(self.raw, self.digest, _DIGEST_SPAN), _DIGEST_SPAN.start)


def create_writer(path: Path, spec: OutputSpec, suffix: str) -> MrcWriter:
    """`suffix` is ignored: all MRC suffixes select the same format."""
    header = MrcOutputHeader(spec)
    raw = open_preallocated_volume(path, "w+b", HEADER_BYTES + len(header.extended_header), spec)
    return MrcWriter(raw, header, spec.tag_payload)


def _insert_tag(header: bytes, payload: bytes) -> bytes:
    record = _MAGIC + bytes([len(payload)]) + payload.ljust(MAX_TAG_PAYLOAD_BYTES, b"\0")
    first_length = _FIRST_SPAN.stop - _FIRST_SPAN.start
    content = bytearray(header)
    content[_FIRST_SPAN], content[_SECOND_SPAN] = record[:first_length], record[first_length:]
    return bytes(content)


def read_tag(path: Path) -> ProvenanceTag | None:
    with path.open("rb") as file:
        content, file_size = file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size
    if not content[_FIRST_SPAN].startswith((_MAGIC, _LEGACY_MAGIC)):
        return None
    is_complete = file_size >= MrcHeader(content).data_end
    if content[_FIRST_SPAN].startswith(_LEGACY_MAGIC):
        return ProvenanceTag(content[_FIRST_SPAN].removeprefix(_LEGACY_MAGIC), None, is_complete)
    record = content[_FIRST_SPAN].removeprefix(_MAGIC) + content[_SECOND_SPAN]
    length, padded_payload = record[0], record[1:]
    return ProvenanceTag(padded_payload[:length], content[_DIGEST_SPAN], is_complete, content.decode("latin-1"))


def compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        header = MrcHeader(file.read(HEADER_BYTES))
        raw = RawVolume(file, header.data_start, header.shape, header.dtype)
        return compute_file_digest(raw, compute_voxel_digest(raw), _DIGEST_SPAN)
