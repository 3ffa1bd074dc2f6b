"""The RELION External job protocol: its argument conventions, and its exit-status and abort marker files."""

import contextlib
import itertools
import re
import signal
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from jvs.runtime.batch.star import StarBlock, quote_value
from jvs.runtime.results import atomic

_NODE_TYPE = "TomogramGroupMetadata.star.relion.tomo.denoise"
_SUCCESS, _FAILURE, _ABORTED = (f"RELION_JOB_EXIT_{status}" for status in ("SUCCESS", "FAILURE", "ABORTED"))
_ABORT_POLL_SECONDS = 0.2
_TRUE_VALUES, _FALSE_VALUES = ("yes", "true", "on", "1"), ("no", "false", "off", "0")
_INPUT_OPTION = re.compile(r"--in_\w+")


def find_job_directory(argv: list[str]) -> Path | None:
    """Return the value of `--o` without parsing the other options, so that usage errors also reach RELION."""
    for argument, next_argument in itertools.pairwise([*argv, ""]):
        option, _, value = argument.partition("=")
        if option == "--o" and (value or next_argument):
            return Path(value or next_argument)
    return None


def normalise_inputs(argv: list[str]) -> list[str]:
    """Convert RELION's input options (--in_mics, --in_tomos and so on) to positional arguments."""
    normalised = []
    for argument in argv:
        option, separator, value = argument.partition("=")
        if not _INPUT_OPTION.fullmatch(option):
            normalised.append(argument)
        elif separator:
            normalised.append(value)
    return normalised


def normalise_flags(argv: list[str], flags: Collection[str]) -> list[str]:
    """RELION's Params tab gives every option a value: keep `--preview Yes` as `--preview`, and drop `--preview No`."""
    normalised: list[str] = []
    for previous, argument in itertools.pairwise(["", *argv]):
        if previous in flags and argument.lower() in _FALSE_VALUES:
            normalised.pop()
        elif not (previous in flags and argument.lower() in _TRUE_VALUES):
            normalised.append(argument)
    return normalised


@contextlib.contextmanager
def monitor_job(directory: Path) -> Iterator[None]:
    """Write the exit-status marker when the block ends. Send SIGTERM to the main thread if RELION requests an abort."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in (_SUCCESS, _FAILURE, _ABORTED):
        (directory / name).unlink(missing_ok=True)
    abort_path, stop_event = directory / "RELION_JOB_ABORT_NOW", threading.Event()
    abort_thread = threading.Thread(target=_poll_abort_request, args=(abort_path, stop_event), name="jvs-abort")
    exit_marker = _FAILURE
    try:
        try:
            abort_thread.start()
            yield
            exit_marker = _SUCCESS
        finally:
            stop_event.set()
            abort_thread.join()
    finally:
        if abort_path.exists():
            abort_path.unlink()
            exit_marker = _ABORTED
        (directory / exit_marker).touch()


def write_output_nodes(table_path: Path) -> None:
    """Register `table_path` as a node of RELION's pipeline, so that later jobs can select it as input."""
    columns = ["rlnPipeLineNodeName", "rlnPipeLineNodeTypeLabel"]
    text = StarBlock("output_nodes", columns, [[quote_value(str(table_path)), _NODE_TYPE]]).serialise()
    atomic.write_bytes(table_path.with_name("RELION_OUTPUT_NODES.star"), text.encode(errors="surrogateescape"))


def _poll_abort_request(abort_path: Path, stop_event: threading.Event) -> None:
    while not stop_event.wait(_ABORT_POLL_SECONDS):
        if abort_path.exists():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            return
