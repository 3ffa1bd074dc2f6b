"""Shared by all commands: logging to stderr, one-line errors, exit statuses and signals."""

import contextlib
import logging
import os
import re
import signal
import sys

import click

from jvs.runtime.errors import JvsError, UsageError, format_error, make_missing_extra_error

log = logging.getLogger("jvs")
EXIT_FAILURE = 1
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130
"""128 + SIGINT, as a shell reports it."""
CLICK_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True}
_LEVEL_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}
_TRAIN_MODULES = {"torch", "scipy", "safetensors", "onnxscript", "skimage", "matplotlib"}


def run_command(
    command: click.Command,
    arguments: list[str] | None = None,
    context: contextlib.AbstractContextManager[None] | None = None,
) -> None:
    """Run a command and exit. Set JVS_DEBUG=1 for tracebacks.

    `context` wraps argument parsing too, so it receives every exception, including usage errors.
    """
    log.handlers, log.propagate = [_ProgressBarHandler()], False
    log.setLevel(logging.DEBUG if os.environ.get("JVS_DEBUG") else logging.INFO)
    signal.signal(signal.SIGTERM, _raise_interrupt)
    try:
        with context or contextlib.nullcontext():
            _reject_empty_arguments(sys.argv[1:] if arguments is None else arguments)
            exit_status = command.main(arguments, standalone_mode=False)
    except click.ClickException as error:
        error.show()
        exit_status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        log.error("interrupted")
        exit_status = _EXIT_INTERRUPTED
    except (JvsError, OSError, MemoryError, ModuleNotFoundError) as error:
        log.debug("traceback", exc_info=True)
        log.error("%s", _format_command_error(error))
        exit_status = _EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE
    sys.exit(exit_status)


class _ProgressBarHandler(logging.Handler):
    """Writes log records to stderr without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        text = self.format(record) if record.exc_info else _escape_unprintable(record.getMessage())
        tqdm.write(_LEVEL_PREFIXES.get(record.levelno, "") + text, sys.stderr)


def _escape_unprintable(text: str) -> str:
    """A file name may contain a newline or a terminal escape sequence."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _raise_interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _reject_empty_arguments(arguments: list[str]) -> None:
    """An empty path would resolve to the current directory, and usually comes from an unset shell variable."""
    for position, argument in enumerate(arguments, 1):
        if not argument or re.fullmatch(r"--[\w-]+=", argument):
            raise UsageError(f"argument {position} is empty; check the command for an unset shell variable")


def _format_command_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if package in _TRAIN_MODULES:
            return format_error(make_missing_extra_error(package, "train"))
    return format_error(error)
