"""Each input file is either part of a `Source`, alone or with its other half, or an `ExcludedInput`."""

import contextlib
import enum
import os
from dataclasses import dataclass
from pathlib import Path

from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.tomogram.half_paths import get_full_tomogram_path
from jvs.runtime.tasks.tomogram.halves import pair_halves
from jvs.runtime.volumes import open_volume, open_volume_with_error_context, read_provenance_tag
from jvs.runtime.volumes.base import Volume


@dataclass(frozen=True)
class Source:
    """The input files of one output."""

    name: Path
    """Path of the full volume. If only its halves exist, the path that it would have."""
    files: tuple[Path, ...]
    """The files to read: one volume, or its even and odd halves."""
    error_message: str = ""
    """Non-empty if input discovery found the source unusable."""
    is_pending: bool = False
    """Whether the only error is a file that does not exist yet, which is normal under --watch."""
    root: Path | None = None
    """The directory below which paths distinguish same-named inputs, such as `runs` for `runs/*/t.mrc`."""

    @property
    def label(self) -> str:
        return " + ".join(map(str, self.files)) or str(self.name)

    @property
    def protected_files(self) -> tuple[Path, ...]:
        """Paths that no output may overwrite: `files`, and a pair's full volume unless that is itself an output."""
        return self.files if self.name in self.files or read_provenance_tag(self.name) else (self.name, *self.files)

    def open(self, scratch_directory: Path | None = None) -> Volume:
        """Return the volume, or the mean of its halves. Compressed files are decoded into `scratch_directory`."""
        if self.error_message:
            raise JvsError(self.error_message)
        if len(self.files) == 1:
            return open_volume(self.files[0], scratch_directory)
        with contextlib.ExitStack() as on_failure:
            even, odd = (
                on_failure.enter_context(open_volume_with_error_context(file, scratch_directory)) for file in self.files
            )
            pair = pair_halves(even, odd)
            on_failure.pop_all()
        return pair


def make_pair_source(even: Path, odd: Path, root: Path | None = None) -> Source:
    return Source(get_full_tomogram_path(even, odd), (even, odd), root=root)


class ExclusionReason(enum.StrEnum):
    """The values of the `reason` key of --json."""

    PREVIOUS_OUTPUT = "a result of jvs-denoise, or made from one"
    TILT_STACK = "a tilt stack"
    LABELS = "a segmentation or a mask"
    BINNED_COPY = "a binned copy of another tomogram"
    HAS_HALVES = "its halves are used instead"
    UNPAIRED_HALF = "a lone half, whose whole is used instead"


@dataclass(frozen=True)
class ExcludedInput:
    """A file that is not processed, but is protected from overwriting like an input."""

    path: Path
    reason: ExclusionReason

    def __str__(self) -> str:
        return f"{self.path}: excluded ({self.reason})"


def canonicalise_path(path: Path) -> str:
    """Resolve the parent directory only, so that a symlink to a file remains distinct from its target."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)
