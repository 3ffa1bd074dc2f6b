"""Assigns each source a unique output path and a shard, in time linear in the number of sources."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from jvs.runtime.batch.inputs import InputSelection
from jvs.runtime.batch.jobs import Job
from jvs.runtime.batch.sources import ExcludedInput, ExclusionReason, Source, canonicalise_path
from jvs.runtime.errors import UsageError
from jvs.runtime.results import naming
from jvs.runtime.results.provenance_tags import get_source_path_hash, hash_source_path, is_result_of
from jvs.runtime.settings import Options
from jvs.runtime.volumes import (
    get_format_suffix,
    is_zarr_store,
    read_provenance_tag,
    split_name,
    validate_output_suffix,
)


@dataclass(frozen=True)
class BatchPlan:
    jobs: list[Job]
    excluded: list[ExcludedInput] = field(default_factory=list)

    def select_shard(self, index: int, shard_count: int) -> "BatchPlan":
        jobs = [job for job in self.jobs if get_shard_index(job.source.name, shard_count) == index]
        return BatchPlan(jobs, [file for file in self.excluded if get_shard_index(file.path, shard_count) == index])


def get_shard_index(path: Path, shard_count: int) -> int:
    """Return a zero-based index that depends only on the names of the file and of its parent directory.

    Shards therefore agree even if they start at different times, list different files, or use different mount points.
    """
    directory, name = os.path.split(canonicalise_path(path))
    digest = hashlib.sha256(os.fsencode(f"{os.path.basename(directory)}/{name}")).digest()
    return int.from_bytes(digest) % shard_count


@dataclass(frozen=True)
class OutputConfig:
    """The location, format and options of a batch's outputs."""

    path: Path | None = None
    """A file if it has a volume suffix, otherwise a directory. Defaults to each input's directory."""
    suffix: str | None = None
    """`.mrc`, `.tif` or `.zarr`. Defaults to each input's suffix."""
    options: Options = field(default_factory=Options)
    overwrite: bool = False
    stem_suffix: str = "denoised"
    """Appended to the input's stem if `path` is None."""

    def __post_init__(self) -> None:
        if self.path is None:
            return
        if self.is_file:
            validate_output_suffix(self.path)
            if self.suffix and self.suffix != get_format_suffix(self.path):
                raise UsageError(f"--format {self.suffix[1:]} conflicts with the suffix of -o {self.path}")
        elif os.path.exists(self.path) and not self.path.is_dir():
            raise UsageError(f"-o {self.path} is not a directory and has no volume suffix")

    @property
    def is_file(self) -> bool:
        return bool(self.path and split_name(self.path)[1])

    def plan_batch(self, selection: InputSelection) -> BatchPlan:
        """Assign the output paths. A previous output of another source is excluded, even if given explicitly."""
        outputs = self._assign_output_paths(selection.sources)
        previous_outputs = _find_previous_outputs(selection.sources)

        # A scanned file that is one of `outputs` is reported in its job's record, and not as an exclusion.
        output_paths = set(map(canonicalise_path, outputs))
        excluded = [
            file
            for file in selection.excluded
            if file.reason is not ExclusionReason.PREVIOUS_OUTPUT or canonicalise_path(file.path) not in output_paths
        ]
        assignments = []
        for source, output in zip(selection.sources, outputs):
            if source in previous_outputs:
                excluded.append(ExcludedInput(source.name, ExclusionReason.PREVIOUS_OUTPUT))
            else:
                assignments.append((source, output))
        if self.is_file and len(assignments) > 1:
            raise UsageError(f"-o {self.path} is one file, but there are {len(assignments)} inputs; pass a directory")
        paths = [file.path for file in excluded if file.reason is not ExclusionReason.PREVIOUS_OUTPUT]
        raw_files = [path for path in paths if not read_provenance_tag(path)]
        return BatchPlan(self.create_jobs(assignments, raw_files), excluded)

    def create_jobs(self, assignments: list[tuple[Source, Path]], raw_files: Iterable[Path] = ()) -> list[Job]:
        """Return a job per (source, output). No job may overwrite a file of any source, or one of `raw_files`."""
        protected_by_id = defaultdict(list)
        for file in [*raw_files, *(file for source, _ in assignments for file in source.protected_files)]:
            for file_id in _get_file_ids(file):
                protected_by_id[file_id].append(file)

        source_by_output: dict[str, Source] = {}
        jobs = []
        for source, output in assignments:
            if not source.error_message:
                owner = source_by_output.setdefault(canonicalise_path(output), source)
                if owner is not source:
                    source = replace(source, error_message=f"{output} is already the output of {owner.label}")
            protected = tuple(file for file_id in _get_file_ids(output) for file in protected_by_id.get(file_id, ()))
            jobs.append(Job(source, output, self.options, self.overwrite, self.is_file, protected))
        return jobs

    def _assign_output_paths(self, sources: list[Source]) -> list[Path]:
        if self.path is None:
            return [naming.get_default_output_path(source.name, self.stem_suffix, self.suffix) for source in sources]
        return [self.path] * len(sources) if self.is_file else _assign_directory_paths(self.path, sources, self.suffix)


def _find_previous_outputs(sources: list[Source]) -> set[Source]:
    """Return the sources that are an output of another source, for any model and output name."""
    hashes_by_directory: dict[Path, set[bytes]] = {}  # source path hashes are relative to the output's directory
    outputs = set()
    for source in sources:
        if source.files == (source.name,) and (tag := read_provenance_tag(source.name)):
            directory, path_hash = source.name.parent, get_source_path_hash(tag.payload)
            if directory not in hashes_by_directory:
                hashes_by_directory[directory] = {hash_source_path(other.name, source.name) for other in sources}
            # The output of a pair may have the path of its full volume, and then records itself as its source.
            if path_hash in hashes_by_directory[directory] and path_hash != hash_source_path(source.name, source.name):
                outputs.add(source)
    return outputs


def _assign_directory_paths(output_directory: Path, sources: list[Source], suffix: str | None) -> list[Path]:
    """Outputs keep their input's file name. Same-named inputs also keep their paths below their common ancestor."""
    filenames = [naming.get_output_name(source.name, suffix) for source in sources]
    parents = [os.path.abspath(source.name.parent) for source in sources]
    directories_by_name: dict[str, set[str]] = defaultdict(set)
    for source, name, parent in zip(sources, filenames, parents):
        directories_by_name[name] |= {parent, os.path.abspath(source.root or parent)}
    ancestors = {name: os.path.commonpath(list(directories)) for name, directories in directories_by_name.items()}

    outputs = []
    for source, name, parent in zip(sources, filenames, parents):
        default_path = output_directory / os.path.relpath(parent, ancestors[name]) / name
        outputs.append(_find_existing_output(source, default_path, output_directory, Path(parent)) or default_path)
    return outputs


def _find_existing_output(source: Source, default_path: Path, output_directory: Path, parent: Path) -> Path | None:
    """Return the path of an existing output of `source`, so that it is stable as same-named inputs change."""
    parts = parent.parts[1:]
    candidates = [output_directory.joinpath(*parts[start:], default_path.name) for start in range(len(parts) + 1)]
    existing = [path for path in candidates if os.path.exists(path)]
    if existing == [default_path]:  # unambiguous, so no provenance tag is read
        return default_path
    return next((path for path in (default_path, *existing) if is_result_of(path, source.name)), None)


def _get_file_ids(path: Path) -> Iterator[tuple[int, int]]:
    """Yield (device, inode) of `path` and of any enclosing Zarr store. Overlapping paths have one in common."""
    for candidate in (path, *filter(is_zarr_store, Path(os.path.realpath(path)).parents)):
        if os.path.exists(candidate):
            stat = candidate.stat()
            yield stat.st_dev, stat.st_ino
