"""Writes OME-Zarr 0.4 outputs binned by 1, 2 and 4, as on the CryoET Data Portal, and reads their provenance tags.

Tiles are not aligned with chunks, so the voxels are staged in a scratch file until all are written.
"""

import hashlib
import itertools
import json
import math
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Region
from jvs.runtime.errors import import_optional
from jvs.runtime.volumes.chunking import split_regions
from jvs.runtime.volumes.disk import create_scratch_file
from jvs.runtime.volumes.output_spec import OutputSpec
from jvs.runtime.volumes.provenance_tag import DIGEST_BYTES, HASH_BUFFER_BYTES, ProvenanceTag
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.result_writer import RawResultWriter
from jvs.runtime.volumes.zarr.metadata import make_multiscale

_CHUNK_LENGTH = 128
"""The edge length at level 0. It halves with each level, so each chunk of level 0 maps to one chunk of every level."""
_BIN_SIZES = (1, 2, 4)
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 3, "shuffle": 1}
_BLOSC_SIZE_SPAN = slice(12, 16)
_MAX_CONCURRENT_CHUNKS = 2
"""Compressing one chunk takes about 30 MB."""
_ATTRIBUTES_FILENAME, _TAG_KEY = ".zattrs", "jvs-denoise"
_MALFORMED_JSON_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class ZarrWriter(RawResultWriter):
    """Creates the store in `finalise_output`."""

    def __init__(self, path: Path, spec: OutputSpec) -> None:
        self._zarr, self._path, self._spec = import_optional("zarr", "zarr"), path, spec
        self._axis_order = ["zyx".index(name) for name in spec.geometry.zarr_order]
        raw = RawVolume(create_scratch_file(path.parent), 0, spec.shape, spec.dtype, frame_count=spec.frame_count)
        super().__init__(raw, needs_moments=False, needs_digest=False)

    def finalise_output(self) -> None:
        super().finalise_output()
        spec = self._spec
        group = self._zarr.open_group(self._path, mode="w", zarr_format=2)
        arrays = [self._create_array(group, level) for level in range(len(_BIN_SIZES))]
        chunks = itertools.product(range(spec.frame_count), split_regions(spec.frame_shape, (_CHUNK_LENGTH,) * 3))
        with ThreadPoolExecutor(_MAX_CONCURRENT_CHUNKS) as pool:
            list(pool.map(lambda chunk: self._write_chunk(arrays, *chunk), chunks))
        tag_fields = {"description": spec.description_line}
        attributes = {"multiscales": [make_multiscale(spec, _BIN_SIZES)], _TAG_KEY: tag_fields}
        if spec.tag_payload:
            tag_fields["stamp"] = spec.tag_payload.hex()
            tag_fields["digest"] = _compute_store_digest(self._path, attributes).hex()
        group.attrs.update(attributes)

    def _create_array(self, group: Any, level: int) -> Any:
        bin_size, time_shape = _BIN_SIZES[level], self._spec.series_shape[:-3]
        shape = [math.ceil(self._spec.frame_shape[axis] / bin_size) for axis in self._axis_order]
        chunk_shape = [min(_CHUNK_LENGTH // bin_size, length) for length in shape]
        return group.create_array(
            str(level),
            shape=(*time_shape, *shape),
            chunks=(*(1 for _ in time_shape), *chunk_shape),
            dtype=self._spec.dtype,
            chunk_key_encoding={"name": "v2", "separator": "/"},
            compressors=_COMPRESSOR,
            config={"write_empty_chunks": True},  # so that a missing chunk always indicates data loss
        )

    def _write_chunk(self, arrays: list[Any], frame_index: int, region: Region) -> None:
        time_index = (frame_index,) if self._spec.frame_count > 1 else ()
        values = self.raw.get_frame(frame_index).read(region)
        for bin_size, array in zip(_BIN_SIZES, arrays):
            if bin_size > 1:
                values = _downsample_by_two(values)
            spans = [slice(span.start // bin_size, math.ceil(span.stop / bin_size)) for span in region]
            array[*time_index, *(spans[axis] for axis in self._axis_order)] = values.transpose(self._axis_order)


def create_writer(path: Path, spec: OutputSpec, suffix: str) -> ZarrWriter:
    """`suffix` is ignored: .zarr and .ome.zarr select the same format."""
    return ZarrWriter(path, spec)


def _downsample_by_two(values: Array) -> Array:
    """Return the means of 2×2×2 blocks. An axis of odd length is padded with its last plane."""
    values = np.pad(values, [(0, length % 2) for length in values.shape], mode="edge")
    values /= 2**values.ndim
    values = values[0::2] + values[1::2]
    values = values[:, 0::2] + values[:, 1::2]
    means: Array = values[:, :, 0::2] + values[:, :, 1::2]
    return means


def read_tag(path: Path) -> ProvenanceTag | None:
    try:
        tag_fields = json.loads((path / _ATTRIBUTES_FILENAME).read_bytes())[_TAG_KEY]
        payload = bytes.fromhex(tag_fields["stamp"])
        digest = bytes.fromhex(tag_fields["digest"]) if "digest" in tag_fields else None
    except _MALFORMED_JSON_ERRORS:
        return None
    try:
        is_complete = all(map(_is_chunk_complete, _list_expected_chunks(path)))
    except (OSError, *_MALFORMED_JSON_ERRORS):
        is_complete = False
    return ProvenanceTag(payload, digest, is_complete, str(tag_fields.get("description")))


def _is_chunk_complete(path: Path) -> bool:
    """Compare the file size with the size in the Blosc header."""
    with path.open("rb", buffering=0) as file:
        header, file_size = file.read(_BLOSC_SIZE_SPAN.stop), os.fstat(file.fileno()).st_size
    return file_size >= max(_BLOSC_SIZE_SPAN.stop, int.from_bytes(header[_BLOSC_SIZE_SPAN], "little"))


def _list_expected_chunks(path: Path) -> Iterator[Path]:
    for level in range(len(_BIN_SIZES)):
        directory = path / str(level)
        metadata = json.loads((directory / ".zarray").read_bytes())
        for region in split_regions(metadata["shape"], metadata["chunks"]):
            yield directory.joinpath(*(str(span.start // length) for span, length in zip(region, metadata["chunks"])))


def compute_digest(path: Path) -> bytes:
    attributes = json.loads((path / _ATTRIBUTES_FILENAME).read_bytes())
    del attributes[_TAG_KEY]["digest"]
    return _compute_store_digest(path, attributes)


def _compute_store_digest(path: Path, attributes: dict[str, Any]) -> bytes:
    """Hash `attributes`, which exclude the digest, then the name and content of every other entry of the store."""
    hasher = hashlib.sha256(json.dumps(attributes, sort_keys=True).encode())
    for name in sorted(entry.relative_to(path).as_posix() for entry in path.rglob("*")):
        if name != _ATTRIBUTES_FILENAME:
            hasher.update(os.fsencode(name) + b"\0")
            if (path / name).is_file():
                hasher.update(_compute_checksum(path / name))
    return hasher.digest()[:DIGEST_BYTES]


def _compute_checksum(path: Path) -> bytes:
    """Return the file's size and CRC-32, which is several times faster than SHA-256 on most processors."""
    crc = 0
    with path.open("rb") as file:
        while buffer := file.read(HASH_BUFFER_BYTES):
            crc = zlib.crc32(buffer, crc)
        return f"{file.tell()} {crc}\n".encode()
