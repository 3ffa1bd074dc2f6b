"""Checks a resumed run against its configuration: omitted options take the recorded value, changed ones are errors."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.stored_keys import StoredKeys
from jvs.train.core.inputs import InputFiles, OpenInput, log_excluded_file
from jvs.train.core.run_config import FileRecord, InputRecord, RunConfig


def make_mismatch_error(name: str, detail: str) -> JvsError:
    """Return the error for a resumed run whose option or input `name` differs from the recorded one."""
    return JvsError(f"cannot resume with different {name}: {detail}; to reuse the weights, start a new run with --init")


def resolve_resumed_option(flag: str, requested: Any, recorded: Any) -> Any:
    """Return `recorded`. Raise JvsError if `requested` is neither None nor equal to it."""
    if requested is None or requested == recorded:
        return recorded
    detail = "the run started without it" if recorded is None else f"the run started with {recorded}"
    raise make_mismatch_error(flag, detail)


def check_method(config: RunConfig, methods: Collection[str]) -> None:
    """Reject a run whose method is not in `methods`, such as a pretraining run."""
    if config.method not in methods:
        raise JvsError(f"this command cannot resume a run whose method is {config.method!r}")


def parse_task_settings[T](config: RunConfig, settings_class: Callable[..., T], keys: StoredKeys | None = None) -> T:
    """Convert `config.settings` to the task's dataclass. Missing keys take their defaults; unknown keys are errors."""
    try:
        return settings_class(**(keys.decode_keys(config.settings) if keys else config.settings))
    except TypeError as error:
        raise JvsError(f"run.json has settings unknown to this version; upgrade jvs-denoise ({error})") from None


def locate_file(file: FileRecord, config: RunConfig, run_directory: Path) -> Path:
    """Find a recorded file at its original path relative to the run directory, or else at its absolute path."""
    relative_path = os.path.relpath(file.path, config.directory)
    for candidate in (os.path.normpath(os.path.join(os.path.realpath(run_directory), relative_path)), file.path):
        if os.path.exists(candidate):
            return Path(candidate)
    raise JvsError(f"the run needs {file.path}, which has moved or been deleted; pass its path on the command line")


def locate_recorded_sources(config: RunConfig, run_directory: Path) -> list[Source]:
    """Return the run's inputs, for a command line that specifies none."""
    if config.format == 1:
        raise UsageError(f"{run_directory} has run format 1, which does not record input paths; specify them again")
    groups = [tuple(locate_file(file, config, run_directory) for file in record.files) for record in config.inputs]
    return [Source(files[0], files) for files in groups]


def match_recorded_inputs(
    inputs: list[OpenInput], config: RunConfig, run_directory: Path, files: InputFiles
) -> list[OpenInput]:
    """Return `inputs` in the recorded order and with the recorded masks. Reject any other volume or mask."""
    if config.format == 1:
        _check_format_1_filenames(inputs, config)
        return inputs
    unmatched, ordered = [], []
    for each in inputs:
        if any(each.record.files == record.files for record in config.inputs):
            unmatched.append(each)
        elif os.path.basename(each.record.files[0].path) in config.excluded_files:
            log_excluded_file(each.label)
        else:
            raise make_mismatch_error("inputs", f"{each.label} is not a recorded input")
    for record in config.inputs:
        match = _find_best_match(unmatched, record)
        unmatched.remove(match)
        if record.mask and not match.mask:
            match = match.with_mask(*files.open_mask(locate_file(record.mask, config, run_directory)))
        if match.record.mask != record.mask:
            recorded_mask = record.mask.path if record.mask else "no mask"
            raise make_mismatch_error("--mask", f"{match.label} started with {recorded_mask}")
        ordered.append(match)
    if unmatched:
        raise make_mismatch_error("inputs", f"{unmatched[0].label} occurs more often than in the recorded inputs")
    return ordered


def _find_best_match(inputs: list[OpenInput], record: InputRecord) -> OpenInput:
    """Return an input with the recorded content, preferring one that also has the recorded mask."""
    candidates = [each for each in inputs if each.record.files == record.files]
    if not candidates:
        raise make_mismatch_error("inputs", f"the recorded input {record.files[0].path} is missing")
    return max(candidates, key=lambda each: each.record == record)


def _check_format_1_filenames(inputs: list[OpenInput], config: RunConfig) -> None:
    recorded = sorted(file.path for record in config.inputs for file in record.files)
    if recorded != sorted(os.path.basename(file.path) for each in inputs for file in each.record.files):
        raise make_mismatch_error("inputs", f"the run started with {', '.join(recorded)}")
