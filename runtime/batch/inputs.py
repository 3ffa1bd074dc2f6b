"""Input discovery: each file is used alone, paired with its other half, or excluded with a reason."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jvs.runtime import volumes
from jvs.runtime.batch.label_detection import is_label_volume
from jvs.runtime.batch.relion import TomogramTable
from jvs.runtime.batch.scan import InputFile, expand_argument, scan_directory
from jvs.runtime.batch.sources import ExcludedInput, ExclusionReason, Source, canonicalise_path, make_pair_source
from jvs.runtime.batch.tilt_stack_detection import is_binned_copy, is_tilt_stack
from jvs.runtime.errors import UsageError
from jvs.runtime.tasks.tomogram.half_paths import get_full_tomogram_path, group_halves, order_halves

log = logging.getLogger("jvs")


@dataclass
class InputSelection:
    """Every file that the arguments match is in exactly one of the two lists."""

    sources: list[Source] = field(default_factory=list)
    excluded: list[ExcludedInput] = field(default_factory=list)


def find_inputs(
    arguments: Iterable[str],
    even: Sequence[Path] = (),
    odd: Sequence[Path] = (),
    *,
    is_tomogram: bool = True,
    include_images: bool = False,
) -> InputSelection:
    """Expand and classify files, directories and patterns. Each (`even`, `odd`) pair adds one source.

    `is_tomogram` enables the detection of halves, tilt stacks and label volumes. `include_images` accepts PNG files.
    Detection never excludes a file that is given by its exact path.
    """
    explicit_pairs = pair_explicit_halves(even, odd, is_tomogram)
    explicit_halves = {canonicalise_path(file) for pair in explicit_pairs for file in pair.files}
    failures = []
    files: dict[str, InputFile] = {}
    for argument in arguments:
        for match in expand_argument(argument, include_halves=is_tomogram, include_images=include_images):
            if isinstance(match, Source):
                failures.append(match)
            elif match.is_explicit:
                files[canonicalise_path(match.path)] = match
            elif (canonical_path := canonicalise_path(match.path)) not in explicit_halves:
                files.setdefault(canonical_path, match)

    selection, accepted = InputSelection(), []
    for file in files.values():
        if reason := _get_exclusion_reason(file, is_tomogram):
            selection.excluded.append(ExcludedInput(file.path, reason))
        else:
            accepted.append(file)
    if is_tomogram:
        _add_tomograms(accepted, explicit_pairs, selection)
    else:
        selection.sources += map(_make_single_source, accepted)
    selection.sources += explicit_pairs + list(dict.fromkeys(failures))
    return selection


def find_sources(
    arguments: Iterable[str],
    prefer_halves: bool = False,
    *,
    even: Sequence[Path] = (),
    odd: Sequence[Path] = (),
    is_tomogram: bool = True,
    include_images: bool = False,
) -> list[Source]:
    """Return training sources: as `find_inputs`, but read STAR files, exclude binned copies, and log exclusions.

    `prefer_halves` replaces a volume with its halves if a scan of its directory finds them.
    """
    arguments = list(arguments)
    tables = [TomogramTable(Path(argument)) for argument in arguments if is_star_file(argument)]
    volume_arguments = [argument for argument in arguments if not is_star_file(argument)]
    selection = find_inputs(volume_arguments, even, odd, is_tomogram=is_tomogram, include_images=include_images)
    explicit_paths = set(map(Path, arguments))
    directories = {source.name.parent for source in selection.sources if prefer_halves and len(source.files) == 1}
    pairs = {canonicalise_path(pair.name): pair for directory in directories for pair in _list_pairs(directory)}

    sources = [source for table in tables for source in table.list_sources()]
    for source in selection.sources:
        if is_tomogram and source.name not in explicit_paths and is_binned_copy(source.name):
            selection.excluded.append(ExcludedInput(source.name, ExclusionReason.BINNED_COPY))
        elif len(source.files) == 1 and (pair := pairs.get(canonicalise_path(source.name))):
            selection.excluded.append(ExcludedInput(source.name, ExclusionReason.HAS_HALVES))
            sources.append(Source(source.name, pair.files))
        else:
            sources.append(source)
    for excluded in selection.excluded:
        log.info("%s", excluded)
    return sources


def find_halves(path: Path) -> Source | None:
    """Return the pair on disk of which `path` is the full volume or one half."""
    for directory in dict.fromkeys((path.parent, get_full_tomogram_path(path).parent)):
        for pair in _list_pairs(directory):
            if canonicalise_path(path) in map(canonicalise_path, (pair.name, *pair.files)):
                return pair
    return None


def list_directory_sources(directory: Path) -> list[Source]:
    """Return every possible source in `directory`: each volume or half on its own, and each pair."""
    return [*map(_make_single_source, _list_tomogram_files(directory)), *_list_pairs(directory)]


def is_star_file(argument: str) -> bool:
    return argument.lower().endswith(".star")


def pair_explicit_halves(even: Sequence[Path], odd: Sequence[Path], is_tomogram: bool) -> list[Source]:
    """Return one source for each pair of --even and --odd arguments."""
    if len(even) != len(odd):
        raise UsageError(f"--even and --odd must have equal counts, not {len(even)} and {len(odd)}")
    if even and not is_tomogram:
        raise UsageError("--even and --odd are only for tomograms")
    return list(map(make_pair_source, even, odd))


def _get_exclusion_reason(file: InputFile, is_tomogram: bool) -> ExclusionReason | None:
    if file.is_explicit:
        return None
    if volumes.read_provenance_tag(file.path) is not None:
        return ExclusionReason.PREVIOUS_OUTPUT
    if is_tomogram and is_tilt_stack(file.path):
        return ExclusionReason.TILT_STACK
    if is_tomogram and is_label_volume(file.path):
        return ExclusionReason.LABELS
    return None


def _make_single_source(file: InputFile) -> Source:
    return Source(file.path, (file.path,), root=file.root)


def _add_tomograms(files: list[InputFile], explicit_pairs: list[Source], selection: InputSelection) -> None:
    """Add `files` to `selection` with one source per tomogram, which is its pair of halves if both exist."""
    file_by_path = {file.path: file for file in files}
    groups = group_halves(file_by_path)
    pairs = {}
    for group in groups:
        if halves := order_halves(group):
            pairs[group[0]] = make_pair_source(*halves, root=file_by_path[halves[0]].root)
    paired_paths = {canonicalise_path(pair.name) for pair in pairs.values()}
    explicitly_paired_paths = {canonicalise_path(pair.name) for pair in explicit_pairs}
    canonical_paths = {path: canonicalise_path(path) for path in file_by_path}
    input_paths = set(canonical_paths.values())

    for group in groups:
        file = file_by_path[group[0]]
        canonical_path, full_volume_path = canonical_paths[file.path], get_full_tomogram_path(file.path)
        if file.path in pairs:
            selection.sources.append(pairs[file.path])
        elif len(group) > 1:
            message = "the pairing of these halves is ambiguous; pass them as --even and --odd"
            selection.sources.append(Source(full_volume_path, tuple(group), message))
        elif canonical_path in paired_paths or (canonical_path in explicitly_paired_paths and not file.is_explicit):
            selection.excluded.append(ExcludedInput(file.path, ExclusionReason.HAS_HALVES))
        elif file.is_explicit or full_volume_path == file.path:
            selection.sources.append(_make_single_source(file))
        elif canonicalise_path(full_volume_path) in input_paths:
            selection.excluded.append(ExcludedInput(file.path, ExclusionReason.UNPAIRED_HALF))
        else:
            message = "its other half is missing; pass the file's exact path to use it alone"
            selection.sources.append(Source(full_volume_path, (file.path,), message, is_pending=True, root=file.root))


def _list_tomogram_files(directory: Path) -> list[InputFile]:
    files = [match for match in scan_directory(directory, include_halves=True) if isinstance(match, InputFile)]
    return [file for file in files if not _get_exclusion_reason(file, is_tomogram=True)]


def _list_pairs(directory: Path) -> list[Source]:
    groups = group_halves(file.path for file in _list_tomogram_files(directory))
    return [make_pair_source(*halves) for group in groups if (halves := order_halves(group))]
