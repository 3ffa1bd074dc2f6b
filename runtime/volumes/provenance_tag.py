"""The provenance tag of an output: the caller's payload, and a digest that detects later modification."""

import hashlib
import os
from dataclasses import dataclass, field

from jvs.runtime.volumes.chunking import split_slabs
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.voxel_digest import VoxelDigest

DIGEST_BYTES = 8
HASH_BUFFER_BYTES = 2**20
"""Bounds the memory for hashing, since a user may have appended any amount of data to a file."""


@dataclass(frozen=True)
class ProvenanceTag:
    """The provenance of an output, which is readable without its voxels."""

    payload: bytes
    """`OutputSpec.tag_payload`, unchanged."""
    digest: bytes | None
    """The digest of the content at the time of writing. None in stored outputs of release 0.1.0."""
    is_complete: bool
    """False if the file is shorter than its header declares, or the store lacks chunks. It may also be modified."""
    description: str = field(default="", compare=False)
    """Metadata text that contains `OutputSpec.description`, after any text inherited from the input."""

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.1.0 wrote the output, so that there is no digest to verify."""
        return self.digest is None


def compute_file_digest(raw: RawVolume, voxel_digest: VoxelDigest, digest_span: slice) -> bytes:
    """Hash `voxel_digest` and all non-voxel bytes of the file but `digest_span`, which must precede the voxels."""
    descriptor = raw.file.fileno()
    file_size = os.fstat(descriptor).st_size
    hasher = hashlib.sha256(voxel_digest.to_bytes())
    for start, stop in ((0, digest_span.start), (digest_span.stop, raw.data_start), (raw.data_end, file_size)):
        for offset in range(start, stop, HASH_BUFFER_BYTES):
            hasher.update(os.pread(descriptor, min(HASH_BUFFER_BYTES, stop - offset), offset))
    return hasher.digest()[:DIGEST_BYTES]


def compute_voxel_digest(raw: RawVolume) -> VoxelDigest:
    """Read all voxels, in constant memory."""
    digest = VoxelDigest(raw.shape)
    for slab in split_slabs(raw.shape):
        digest.add_region(slab, raw.read_stored(slab))
    return digest
