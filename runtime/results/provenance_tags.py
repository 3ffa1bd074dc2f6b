"""Creates and parses the payload of an output's provenance tag, `ProvenanceTag.payload`.

Its layout is a 4-byte hash of the input's path, an 8-byte hash of the input's fingerprint, the model and the options
(the config hash), and a `DataProvenance`.
"""

import hashlib
import numbers
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from jvs.runtime.results.data_provenance import DataProvenance
from jvs.runtime.settings import Options
from jvs.runtime.volumes import read_provenance_tag

_PATH_HASH_BYTES, _CONFIG_HASH_BYTES = 4, 8
_DATA_PROVENANCE_OFFSET = _PATH_HASH_BYTES + _CONFIG_HASH_BYTES
_FINGERPRINT_PREFIX_BYTES = 2**16  # the header and some voxels, to distinguish files of equal size and mtime


def compute_fingerprint(paths: Iterable[Path]) -> bytes:
    """Hash the sizes and mtimes of files and Zarr stores, and each file's leading bytes, to detect changes quickly."""
    hasher = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            status = file.stat()
            hasher.update(f"{status.st_size} {status.st_mtime_ns} ".encode())
        if path.is_file():
            with path.open("rb") as stream:
                hasher.update(stream.read(_FINGERPRINT_PREFIX_BYTES))
    return hasher.digest()


def create_provenance_tag(
    source: Path, output: Path, source_fingerprint: bytes, model_identity: str, options: Options
) -> bytes:
    """Return the payload without its `DataProvenance`, which requires the input's voxels. Every option is hashed."""
    values = asdict(options)
    if options.voxel_size is None:  # stored results have no such entry, and must stay up to date
        del values["voxel_size"]
    config = (model_identity, *map(_canonicalise_number, values.values()))
    config_hash = hashlib.sha256(source_fingerprint + repr(config).encode()).digest()[:_CONFIG_HASH_BYTES]
    return hash_source_path(source, output) + config_hash


def get_source_path_hash(payload: bytes) -> bytes:
    return payload[:_PATH_HASH_BYTES]


def get_config_hash(payload: bytes) -> bytes:
    return payload[_PATH_HASH_BYTES:_DATA_PROVENANCE_OFFSET]


def is_result_of(output: Path, source: Path) -> bool:
    """Return whether `output` was computed from the path `source`, even if either file has changed since."""
    tag = read_provenance_tag(output) if os.path.exists(output) else None
    return tag is not None and get_source_path_hash(tag.payload) == hash_source_path(source, output)


def read_data_provenance(output: Path) -> DataProvenance | None:
    """Return None if the output has no data provenance. Its digest is not verified."""
    tag = read_provenance_tag(output)
    return DataProvenance.from_bytes(tag.payload[_DATA_PROVENANCE_OFFSET:]) if tag else None


def hash_source_path(source: Path, output: Path) -> bytes:
    """Hash the path of `source` relative to the output's directory, which moving a whole project does not change."""
    source_path = os.path.join(os.path.realpath(source.parent), source.name)
    relative_path = os.path.relpath(source_path, os.path.realpath(output.parent))
    return hashlib.sha256(os.fsencode(relative_path)).digest()[:_PATH_HASH_BYTES]


def _canonicalise_number(value: object) -> object:
    """Give 1, 1.0 and NumPy's 1.0 the same `repr`."""
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else value
