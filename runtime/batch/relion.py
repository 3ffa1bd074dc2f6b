"""Reads the rows of RELION 5's tomograms.star as sources, and writes the table with an added column of outputs."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from jvs.runtime.batch import star
from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.results import atomic
from jvs.runtime.volumes import read_provenance_tag

TABLE_FILENAME = "tomograms.star"
_PIPELINE_FILENAME = "default_pipeline.star"
"""Marks the root directory of a RELION project."""
_NAME_COLUMN = "rlnTomoName"
_TOMOGRAM_COLUMN = "rlnTomoReconstructedTomogram"
_HALF_COLUMNS = (f"{_TOMOGRAM_COLUMN}Half1", f"{_TOMOGRAM_COLUMN}Half2")
_DENOISED_COLUMN = f"{_TOMOGRAM_COLUMN}Denoised"
_MISSING_VALUES = ("", "None", "nan", "NaN", "<NA>")
"""Placeholders for a missing path, as written by RELION and by pandas."""
_SIGNATURE = "# Written by jvs-denoise"


class TomogramTable:
    """Values stay strings, which preserves names such as 001 and the digits of every number."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._block = star.parse_block(path.read_text("utf-8-sig", "surrogateescape"), "global")
            _validate_block(self._block)
        except JvsError as error:
            raise JvsError(f"{path} is not a valid RELION 5 {TABLE_FILENAME}: {error}") from None
        self._rows = [dict(zip(self._block.columns, map(star.unquote_token, row))) for row in self._block.rows]
        self._root = self._find_root()

    def list_sources(self) -> list[Source]:
        """Return one source per row: its halves if they exist, otherwise its full tomogram."""
        sources = []
        for row in self._rows:
            candidates = [tuple(self._root / file for file in files) for files in _list_file_candidates(row)]
            if not candidates:
                sources.append(Source(Path(row[_NAME_COLUMN]), (), "its STAR row has no tomogram path"))
                continue
            existing = [files for files in candidates if all(map(os.path.exists, files))]
            sources.append(Source(name=candidates[-1][0], files=(existing or candidates)[0]))
        return sources

    def list_outputs(self, directory: Path) -> list[Path]:
        """Return each row's output path, following the naming of RELION's Denoise job."""
        return [directory / "tomograms" / f"rec_{row[_NAME_COLUMN].replace('/', '_')}.mrc" for row in self._rows]

    def check_writable(self, directory: Path, overwrite: bool) -> None:
        """Raise if writing the output table in `directory` would replace the input table or a user's edits."""
        target = directory / TABLE_FILENAME
        star.quote_value(str(directory))
        if target.exists() and target.samefile(self.path):
            raise UsageError(f"{target} is the input, which is never overwritten; choose another -o")
        if os.path.lexists(target) and not (overwrite or _has_valid_checksum(target.read_bytes())):
            raise JvsError(f"{target} was edited or has another origin; move it, or pass --overwrite to recompute all")

    def write_table(self, directory: Path, outputs: list[Path | None], overwrite: bool) -> None:
        """Write the rows whose `outputs` are complete. Every shard does this, so the last one writes all rows."""
        target = directory / TABLE_FILENAME
        with atomic.lock_output(target):
            self.check_writable(directory, overwrite)
            # Without working file locks, this write may replace another shard's longer table, so repeat until stable.
            written = None
            while (content := self._serialise_with_outputs(outputs)) != written:
                with atomic.stage_output(target) as temporary_path:
                    temporary_path.write_bytes(content)
                written = content

    def _find_root(self) -> Path:
        """Return the base of the relative paths: an ancestor of the STAR file, or the current directory."""
        files = [file for row in self._rows for files in _list_file_candidates(row) for file in files]
        relative_files = [file for file in files if not os.path.isabs(file)]
        parents = Path(os.path.abspath(self.path)).parents
        candidates = [parent for parent in parents if (parent / _PIPELINE_FILENAME).exists()][:1] or [*parents, Path()]
        roots = [root for root in candidates if any(os.path.exists(root / file) for file in relative_files)]
        if not roots:
            return candidates[-1]
        if roots[-1] == Path():
            for file in relative_files:
                if (roots[0] / file).exists() and Path(file).exists() and not Path(file).samefile(roots[0] / file):
                    raise JvsError(f"{self.path}: {file} exists in both . and {roots[0]}; run from the project root")
        return Path() if roots[0].samefile(Path()) else roots[0]

    def _serialise_with_outputs(self, outputs: list[Path | None]) -> bytes:
        columns = list(dict.fromkeys([*self._block.columns, _DENOISED_COLUMN]))
        rows = []
        for row, output in zip(self._block.rows, outputs):
            if output and (tag := read_provenance_tag(output)) and tag.is_complete:
                tokens = dict(zip(self._block.columns, row))
                tokens[_DENOISED_COLUMN] = star.quote_value(_get_relative_path(output, self._root))
                rows.append(list(tokens.values()))
        before = [line for line in self._block.lines_before if not line.startswith(_SIGNATURE)]
        block = replace(self._block, columns=columns, rows=rows, lines_before=before)
        body = block.serialise().encode(errors="surrogateescape")
        return _make_checksum_line(body) + b"\n" + body


def _validate_block(block: star.StarBlock) -> None:
    if _NAME_COLUMN not in block.columns:
        raise JvsError(f"data_global has no column {_NAME_COLUMN}")
    if _TOMOGRAM_COLUMN not in block.columns and not set(_HALF_COLUMNS) <= set(block.columns):
        raise JvsError(f"data_global has no column {_TOMOGRAM_COLUMN} and no columns for its halves")
    if not block.rows:
        raise JvsError("data_global has no rows")


def _list_file_candidates(row: dict[str, str]) -> list[list[str]]:
    """Return the row's file lists in order of preference: the two halves, then the full tomogram."""
    candidates = [[row.get(column, "") for column in columns] for columns in (_HALF_COLUMNS, [_TOMOGRAM_COLUMN])]
    return [files for files in candidates if not any(file in _MISSING_VALUES for file in files)]


def _make_checksum_line(body: bytes) -> bytes:
    """Return a comment line with the checksum of `body`, by which later runs detect a user's edits."""
    return f"{_SIGNATURE}; checksum {hashlib.sha256(body).hexdigest()[:16]}".encode()


def _has_valid_checksum(content: bytes) -> bool:
    first_line, _, body = content.partition(b"\n")
    return first_line == _make_checksum_line(body)


def _get_relative_path(path: Path, root: Path) -> str:
    """Return a path from `root` that resolves. After a symbolic link, `..` leads to its target's parent."""
    relative_path = os.path.relpath(path, root)
    if os.path.realpath(root / relative_path) == os.path.realpath(path):
        return relative_path
    return os.path.relpath(os.path.realpath(path), os.path.realpath(root))
