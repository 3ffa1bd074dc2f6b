"""Opens a run's input volumes and masks, and creates their records for the run configuration."""

import contextlib
import functools
import logging
import os
import resource
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.volumes import open_volume_with_error_context
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.content_hash import hash_volume_content
from jvs.train.core.run_config import FileRecord, InputRecord

log = logging.getLogger("jvs")
_MAX_FILES_PER_INPUT = 3  # two halves and a mask
_RESERVED_FILE_DESCRIPTORS = 256


@dataclass(frozen=True)
class OpenInput:
    """One training volume. If the input is a pair of halves, `volume` is their mean."""

    label: str
    volume: Volume
    mask: Volume | None
    record: InputRecord

    def with_mask(self, mask: Volume, record: FileRecord) -> "OpenInput":
        return replace(self, mask=mask, record=replace(self.record, mask=record))


@contextlib.contextmanager
def add_error_context(label: str) -> Iterator[None]:
    """Prefix the message of any `JvsError` raised in the block with `label`."""
    try:
        yield
    except JvsError as error:
        raise JvsError(f"{label}: {error}") from None


def exclude_auxiliary_files(sources: list[Source], paths: Sequence[Path]) -> tuple[list[Source], tuple[str, ...]]:
    """Return the sources that are not in `paths` (masks, for example), and the file names of those that are."""
    resolved_paths = {path.resolve() for path in paths}
    excluded = [source for source in sources if source.name.resolve() in resolved_paths]
    if len(excluded) == len(sources):  # the user intends them as both inputs and auxiliary files
        return sources, ()
    for source in excluded:
        log_excluded_file(source.label)
    return [source for source in sources if source not in excluded], tuple(source.name.name for source in excluded)


def log_excluded_file(label: str) -> None:
    log.info("%s: excluded from the inputs, because the run uses it as a mask, PSF or calibration file", label)


class InputFiles(contextlib.ExitStack):
    """Opens inputs and masks, and closes them on exit."""

    def __init__(self) -> None:
        super().__init__()
        self.open_mask = functools.cache(self._open_mask)
        """Cached, so that a mask shared by all inputs is opened and hashed once."""

    def open_sources(self, sources: Sequence[Source]) -> list[OpenInput]:
        _raise_open_file_limit(_MAX_FILES_PER_INPUT * len(sources) + _RESERVED_FILE_DESCRIPTORS)
        return [self._open_source(source) for source in tqdm(sources, "opening", disable=None, delay=2)]

    def _open_source(self, source: Source) -> OpenInput:
        with add_error_context(source.label):
            volume = self.enter_context(source.open())
            volume.check_content()
            files = tuple(map(create_file_record, source.files, map(hash_volume_content, volume.parts)))
        return OpenInput(source.label, volume, None, InputRecord(files))

    def attach_masks(self, inputs: list[OpenInput], masks: Sequence[Path]) -> list[OpenInput]:
        """Return `inputs` with `masks`: none, one for all inputs, or one per input."""
        if not masks:
            return inputs
        if len(masks) == 1:
            masks = [masks[0]] * len(inputs)
        if len(masks) != len(inputs):
            raise UsageError(f"got {len(masks)} masks for {len(inputs)} volumes; pass one --mask, or one per volume")
        return [each.with_mask(*self.open_mask(path)) for each, path in zip(inputs, masks)]

    def _open_mask(self, path: Path) -> tuple[Volume, FileRecord]:
        mask = self.enter_context(open_volume_with_error_context(path))
        with add_error_context(str(path)):
            return mask, create_file_record(path, hash_volume_content(mask, hash_all_voxels=True))


def create_file_record(path: Path, digest: str) -> FileRecord:
    """Record an absolute path, which is valid from any working directory."""
    return FileRecord(os.path.join(os.path.realpath(path.parent), path.name), digest)


def _raise_open_file_limit(file_count: int) -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        file_count = min(file_count, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < file_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (file_count, hard_limit))
