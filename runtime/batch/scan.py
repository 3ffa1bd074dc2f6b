"""Expands file, directory and glob arguments into volume files."""

import glob
import itertools
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import format_error
from jvs.runtime.tasks.tomogram.half_paths import is_half_token
from jvs.runtime.volumes import is_png, is_zarr_store, split_name

_TOMOGRAM_PATTERNS = {"Warp": "reconstruction", "AreTomo3": "*_Vol.mrc"}
_MAX_PROJECT_DEPTH = 3
"""Directory levels between a project root and a `_TOMOGRAM_PATTERNS` match. Limits the cost of the search."""


@dataclass(frozen=True)
class InputFile:
    path: Path
    is_explicit: bool = False
    """Whether the argument was this exact path, and not a directory or a pattern."""
    root: Path | None = None
    """See `Source.root`."""


def expand_argument(argument: str, include_halves: bool, include_images: bool) -> list[InputFile | Source]:
    """Return the matching files, and a `Source` with an error message for each path that yields none.

    `include_halves` also scans subdirectories of halves, such as even/ and odd/. `include_images` accepts PNG files.
    """
    path = Path(argument)
    if _is_plain_directory(path):
        matches = list(scan_directory(path, include_halves, include_images))
    elif os.path.lexists(argument) or not _is_pattern(argument):
        matches = [InputFile(path, is_explicit=True)]
    elif os.path.isdir(_get_pattern_root(path)):
        matches = list(_match_pattern(argument, include_halves, include_images))
    else:
        matches = [Source(path, (), f"directory {_get_pattern_root(path)} does not exist")]
    if matches:
        return matches
    hint = suggest_project_pattern(path) if include_halves else ""
    if not hint and not include_images and _has_png_inputs(argument):
        hint = "; PNG files are read as raw light-field frames, which need a light-field model as --model"
    return [Source(path, (), f"no volumes found{hint}", is_pending=not hint)]


def suggest_project_pattern(directory: Path) -> str:
    """Return an error message suffix with a pattern for the Warp or AreTomo3 tomograms below `directory`, or ""."""
    if not _is_plain_directory(directory):
        return ""
    for depth, (program, name) in itertools.product(range(_MAX_PROJECT_DEPTH + 1), _TOMOGRAM_PATTERNS.items()):
        pattern = str(Path(glob.escape(str(directory)), *["*"] * depth, name))
        matches = _match_pattern(pattern, include_halves=True, include_images=False)
        if any(isinstance(match, InputFile) for match in matches):
            return f"; for the {program} tomograms in {directory}, pass {shlex.quote(pattern)}"
    return ""


def scan_directory(directory: Path, include_halves: bool, include_images: bool = False) -> Iterator[InputFile | Source]:
    """Yield the volume files in sorted order, and a `Source` with an error message for an unreadable directory."""
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        yield Source(directory, (), format_error(error))
        return
    for path in entries:
        if _is_input(path, include_images) and not path.name.startswith("."):
            yield InputFile(path)
        elif include_halves and is_half_token(path.name) and _is_plain_directory(path):
            yield from scan_directory(path, include_halves=False)


def _match_pattern(pattern: str, include_halves: bool, include_images: bool) -> Iterator[InputFile | Source]:
    # With a literal file name, outputs keep the directories below `root`, even while there is only one match.
    root = None if _is_pattern(Path(pattern).name) else _get_pattern_root(Path(pattern))
    for path in map(Path, sorted(glob.glob(pattern, recursive=True))):
        if _is_plain_directory(path):
            yield from scan_directory(path, include_halves, include_images)
        elif _is_input(path, include_images):
            yield InputFile(path, root=root)
    # glob silently skips unreadable directories, so report them here.
    for parent_pattern in filter(_is_pattern, map(str, Path(pattern).parents)):
        for directory in map(Path, sorted(glob.glob(parent_pattern, recursive=True))):
            if _is_plain_directory(directory) and not os.access(directory, os.R_OK | os.X_OK):
                yield Source(directory, (), "cannot read the directory: permission denied")


def _has_png_inputs(argument: str) -> bool:
    pattern = glob.escape(argument) if _is_plain_directory(Path(argument)) else argument
    matches = _match_pattern(pattern, include_halves=False, include_images=True)
    return any(isinstance(match, InputFile) and is_png(match.path) for match in matches)


def _is_pattern(text: str) -> bool:
    return any(wildcard in text for wildcard in "*?[")


def _get_pattern_root(pattern: Path) -> Path:
    """Return the path components before the first one with a wildcard."""
    return Path(*itertools.takewhile(lambda part: not _is_pattern(part), pattern.parts))


def _is_plain_directory(path: Path) -> bool:
    return os.path.isdir(path) and not is_zarr_store(path)


def _is_input(path: Path, include_images: bool) -> bool:
    """Accept a file with a volume suffix, a Zarr store and, with `include_images`, a PNG that is not a preview."""
    if include_images and is_png(path):
        from jvs.runtime.results.preview import is_generated_preview  # Pillow is slow to import

        return os.path.isfile(path) and not is_generated_preview(path)
    return bool(split_name(path)[1]) and os.path.isdir(path) == is_zarr_store(path)
