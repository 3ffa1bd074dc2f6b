"""The on-disk LRU cache of engines, timing caches and compiled kernels. No error in accessing it is fatal."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import platformdirs

from jvs.runtime.backends.tensorrt.lease import hold_build_lease
from jvs.runtime.errors import JvsError, format_error
from jvs.runtime.results import atomic

log = logging.getLogger("jvs")
MAX_CACHE_BYTES = 2 * 2**30
"""Holds hundreds of tomogram engines or a few of the largest light-field engines, and fits a home directory quota."""
EntryKind = Literal["engine", "timings", "kernels"]
_KEY_DIGITS = 32
_ENTRY_NAME_PATTERN = re.compile(rf"[0-9a-f]{{{_KEY_DIGITS}}}\.(engine|timings|kernels)")
"""Only files whose names match are evicted."""


def get_cache_directory() -> Path:
    """Return $JVS_CACHE, or by default the user's cache directory."""
    return Path(os.environ.get("JVS_CACHE") or platformdirs.user_cache_dir("jvs-denoise"))


class CacheEntry:
    """One file, named by a hash of `key`, which must cover all that its content depends on. Reads take no lock."""

    def __init__(self, kind: EntryKind, *key: object) -> None:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        self.path = get_cache_directory() / f"{digest[:_KEY_DIGITS]}.{kind}"

    def mark_used(self) -> None:
        """Update the modification time, which determines the eviction order."""
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def read_bytes(self) -> bytes:
        """Return the content, or empty bytes on a cache miss."""
        try:
            return self.path.read_bytes()
        except OSError:
            return b""

    def write_bytes(self, content: bytes) -> None:
        """Store content that is cheap to recompute, so errors are ignored."""
        with contextlib.suppress(OSError, JvsError):
            self._write_and_evict(lambda temporary_path: temporary_path.write_bytes(content))

    def store_file(self, write_file: Callable[[Path], object]) -> bool:
        """Store the file that `write_file` creates at its argument. On failure, log a warning and return False."""
        try:
            self._write_and_evict(write_file)
        except (OSError, JvsError) as error:
            log.warning("the engine is not cached (%s); set JVS_CACHE to a writable directory", format_error(error))
            return False
        return True

    def lock_entry(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which only one process at a time builds this entry."""
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        return hold_build_lease(self.path.with_suffix(".lease"), self.path)

    def _write_and_evict(self, write_file: Callable[[Path], object]) -> None:
        with atomic.write_atomically(self.path) as temporary_path:
            write_file(temporary_path)
        _evict_entries(self.path)


def _evict_entries(newest_path: Path) -> None:
    """Remove the least recently used entries, except `newest_path`, until the rest fit `MAX_CACHE_BYTES`."""
    entries = []
    for path in newest_path.parent.iterdir():
        if _ENTRY_NAME_PATTERN.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
    excess_bytes = sum(size for _, size, _ in entries) - MAX_CACHE_BYTES
    for _, size, path in sorted(entries):
        if excess_bytes > 0 and path != newest_path:
            with contextlib.suppress(OSError):  # another user may own it
                path.unlink(missing_ok=True)
                excess_bytes -= size
