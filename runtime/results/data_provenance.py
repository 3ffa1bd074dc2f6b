"""Records the volumes whose noise an output may contain: its inputs, and its model's training data.

Volumes are identified by content hashes, which are invariant to renaming, copying and moving files.
"""

import enum
import hashlib
from dataclasses import dataclass
from typing import Self

from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.content_hash import hash_volume_content, hash_volume_sample

_VOLUME_HASH_BYTES, _MODEL_HASH_BYTES = 4, 2  # with two halves and the overlap byte, they fill the tag payload


class TrainingOverlap(enum.IntEnum):
    """The model's training data, relative to the output's input. Output files store these values."""

    SIMULATIONS_OR_INPUT = 0
    """Only simulations, or the input itself."""
    BOTH_HALVES = 1
    """The input together with its other half."""
    OTHER_VOLUMES = 2
    """Other volumes, which the model metadata lists."""
    UNRECORDED = 3


@dataclass(frozen=True)
class DataProvenance:
    """The part of a provenance tag that evaluation reads."""

    training_overlap: TrainingOverlap
    model_hash: bytes
    input_hashes: tuple[bytes, ...]
    """The hash of the volume, or of each half."""

    @classmethod
    def from_input(cls, metadata: ModelMetadata, volume: Volume) -> Self:
        input_hashes = tuple(map(hash_volume, volume.parts))
        return cls(_classify_training_overlap(metadata, volume), hash_model(metadata), input_hashes)

    def to_bytes(self) -> bytes:
        return bytes([self.training_overlap]) + self.model_hash + b"".join(self.input_hashes)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self | None:
        """Return None if `data` is invalid, or is empty as in stored results of release 0.1.0."""
        model_hash, hashes = data[1 : 1 + _MODEL_HASH_BYTES], data[1 + _MODEL_HASH_BYTES :]
        if not hashes or data[0] > max(TrainingOverlap):
            return None
        offsets = range(0, len(hashes), _VOLUME_HASH_BYTES)
        input_hashes = tuple(hashes[start : start + _VOLUME_HASH_BYTES] for start in offsets)
        return cls(TrainingOverlap(data[0]), model_hash, input_hashes)


def hash_volume(volume: Volume) -> bytes:
    """Return a short hash of a sample of the voxels, which suffices to distinguish noisy volumes."""
    return bytes.fromhex(hash_volume_sample(volume))[:_VOLUME_HASH_BYTES]


def hash_model(metadata: ModelMetadata) -> bytes:
    """Return a short hash of the model's checksum. An engine has the same hash as its ONNX file."""
    return hashlib.sha256(metadata.checksum.encode()).digest()[:_MODEL_HASH_BYTES]


def _classify_training_overlap(metadata: ModelMetadata, volume: Volume) -> TrainingOverlap:
    training_groups = [set(group) for group in metadata.training_inputs]
    if not training_groups:
        return TrainingOverlap.SIMULATIONS_OR_INPUT
    if all(None in group for group in training_groups):
        return TrainingOverlap.UNRECORDED
    content_hashes = set(map(hash_volume_content, volume.parts))
    if all(group <= content_hashes for group in training_groups):
        return TrainingOverlap.SIMULATIONS_OR_INPUT
    if any(content_hashes < group for group in training_groups):
        return TrainingOverlap.BOTH_HALVES
    return TrainingOverlap.OTHER_VOLUMES
