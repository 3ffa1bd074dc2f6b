"""The overwrite policy. The command line and the Python API both apply it through `OutputTarget.is_write_required`."""

import enum
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from jvs.runtime import volumes
from jvs.runtime.errors import JvsError
from jvs.runtime.results.labels import is_restored_label
from jvs.runtime.results.provenance_tags import compute_fingerprint, get_config_hash, get_source_path_hash

_ZARR_METADATA_FILES = (".zgroup", ".zarray", "zarr.json")


class OutputState(enum.Enum):
    ABSENT = enum.auto()
    CURRENT = enum.auto()
    """A complete result of the same input, model and options."""
    STALE = enum.auto()
    """An unmodified result of an earlier input, model or options. It is safe to replace."""
    CHANGED = enum.auto()
    """A result whose digest cannot be verified. It may contain the user's edits."""
    FOREIGN = enum.auto()
    """Any other file, including the result of another input, and a denoised result when restoring or vice versa."""


@dataclass
class OutputTarget:
    """An output path, and the result that is about to be written to it."""

    path: Path
    provenance_tag: bytes
    protected_paths: tuple[Path, ...]
    """Inputs and raw data, which are not replaced even with `overwrite`."""
    is_explicit_path: bool
    """Whether the user specified this file's path. If not, replacing another input's result requires `overwrite`."""
    overwrite: bool
    is_restored: bool
    has_same_voxels: Callable[[], bool]
    """Reads the input, and returns whether the existing result was computed from the same voxels."""
    _verified_fingerprint: bytes | None = field(default=None, init=False)

    def is_write_required(self) -> bool:
        """Return False if the existing result is current. Raise `JvsError` if the path must not be overwritten.

        Only the first call on a stale result is expensive: it reads the whole file to verify its digest.
        """
        if any(_is_overlapping(self.path, path) for path in self.protected_paths):
            raise JvsError(f"{self.path} is an input or raw data, which are never overwritten")
        if self.path.is_dir() and not any((self.path / name).exists() for name in _ZARR_METADATA_FILES):
            raise JvsError(f"{self.path} is a directory that is not a Zarr store, and will not be replaced")
        if self.overwrite:
            return True
        state, description = self._classify_existing_output()
        if state in (OutputState.CHANGED, OutputState.FOREIGN):
            raise JvsError(f"{self.path} {description}; pass --overwrite to replace it")
        return state is not OutputState.CURRENT

    def _classify_existing_output(self) -> tuple[OutputState, str]:
        """Return the state, and a description that follows the path in an error message."""
        if not os.path.lexists(self.path):
            return OutputState.ABSENT, "does not exist"
        if (tag := volumes.read_provenance_tag(self.path)) is None:
            return OutputState.FOREIGN, "exists"
        if not tag.is_complete:
            return OutputState.CHANGED, "is an incomplete result: it has lost parts since it was written"
        has_same_source = get_source_path_hash(tag.payload) == get_source_path_hash(self.provenance_tag)
        has_same_config = get_config_hash(tag.payload) == get_config_hash(self.provenance_tag)
        # An input at another path may have been moved, or may only have the same size, mtime and leading bytes.
        if has_same_config and (has_same_source or self.has_same_voxels()):
            return OutputState.CURRENT, "is up to date"
        if not self.is_explicit_path and not has_same_source:
            return OutputState.FOREIGN, "is the result of another input"
        if is_restored_label(tag.description) != self.is_restored:
            return OutputState.FOREIGN, f"is a {'denoised' if self.is_restored else 'restored'} result"
        if self._verify_digest():
            return OutputState.STALE, "is out of date"
        if tag.is_legacy:
            return OutputState.CHANGED, "is out of date, but version 0.1.0 stored no digest with which to detect edits"
        return OutputState.CHANGED, "is a result that was changed after it was written"

    def _verify_digest(self) -> bool:
        current_fingerprint = compute_fingerprint([self.path])
        if current_fingerprint != self._verified_fingerprint and volumes.verify_digest(self.path):
            self._verified_fingerprint = current_fingerprint
        return current_fingerprint == self._verified_fingerprint


def _is_overlapping(output: Path, protected: Path) -> bool:
    """Return whether the paths are links to the same file, or one contains the other, as a Zarr store can."""
    if not os.path.exists(protected):
        return False
    if os.path.exists(output) and output.samefile(protected):
        return True
    real_output, real_protected = Path(os.path.realpath(output)), Path(os.path.realpath(protected))
    return real_protected.is_relative_to(real_output) or real_output.is_relative_to(real_protected)
