"""Describes the machine for the report, and removes private information from error messages."""

import getpass
import platform
import re
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from jvs.runtime.doctor import describe_gpu
from jvs.runtime.settings import resolve_thread_count

_PACKAGES = re.compile(r"jvs.denoise|numpy|openvino|torch|onnx.*|tensorrt.*|cuda.bindings|nvidia.(cudnn|cublas|cuda).*")
_PATH = re.compile(r"""(?<=['"])[.~]*/[^'"]*(?=['"])|(?<![\w/])[.~]*/[^\s:;,'")]+( [^\s:;,'")/]+/[^\s:;,'")]*)*""")
"""A quoted or unquoted path. An unquoted path continues past a space if the next word also contains a slash."""
_MAX_MESSAGE_LENGTH = 500


def describe_machine() -> dict[str, Any]:
    """Return the hardware, and the versions of the libraries that affect speed and results."""
    versions = {(package.name or "").lower(): package.version for package in distributions()}
    return {
        "system": f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}".strip(),
        "python": platform.python_version(),
        "cpu": _search_file("/proc/cpuinfo", r"model name\s*: (.*)"),
        "threads": resolve_thread_count(),
        "gpu": describe_gpu(),
        "nvidia_driver": _search_file("/proc/driver/nvidia/version", r" (\d{3}\.[\d.]+) "),
        "versions": {name: versions[name] for name in sorted(versions) if _PACKAGES.fullmatch(name)},
    }


def _search_file(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None


def anonymise_message(message: str) -> str:
    """Replace paths, the host name and the user name with placeholders, and truncate the message."""
    message = _PATH.sub("<path>", message)
    private_names = {"<host>": [platform.node(), platform.node().split(".")[0]]}
    with suppress(KeyError, OSError):  # a container's user may have no name
        private_names["<user>"] = [getpass.getuser()]
    for placeholder, names in private_names.items():
        for name in filter(None, names):
            message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", placeholder, message)
    return message[:_MAX_MESSAGE_LENGTH]
