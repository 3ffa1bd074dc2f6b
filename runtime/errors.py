"""Exceptions that the commands print as a single line, without a traceback."""

import importlib
import threading
from types import ModuleType


class JvsError(Exception):
    """Base class of the errors that the user can resolve. The message names the cause."""


class UsageError(JvsError):
    """Invalid or conflicting arguments. Commands exit with status 2."""


class UnavailableError(JvsError):
    """A backend or an optional library cannot be used on this machine."""


class DeviceMemoryError(JvsError):
    """The device ran out of memory. A smaller tile may succeed."""


class TruncatedFileError(JvsError):
    """A file is shorter than its header declares. Its writer may still be running."""


class OutputVarianceError(JvsError):
    """The output's standard deviation far exceeds the input's: the model has amplified it, not denoised it."""


class CancelledError(JvsError):
    """Inference was cancelled before it completed."""


def check_cancelled(cancel_event: threading.Event | None) -> None:
    if cancel_event and cancel_event.is_set():
        raise CancelledError("interrupted")


def format_install_hint(extra: str) -> str:
    return f"in the jvs-denoise source directory, run: pip install '.[{extra}]'"


def make_missing_extra_error(module: str, extra: str) -> UnavailableError:
    return UnavailableError(f"{module} is not installed; {format_install_hint(extra)}")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise `UnavailableError` naming the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise make_missing_extra_error(module, extra) from error


def format_error(error: BaseException) -> str:
    """Return the error's message as a single line."""
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    else:
        text = str(error) if isinstance(error, JvsError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())
