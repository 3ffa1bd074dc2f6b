"""Atomic writes of files and directories, safe against interruption and concurrent writers.

Each writer uses its own temporary path, `.jvs-<target>.<host>-<pid>-<random>.partial`, and renames it on success.
A killed writer leaves the lock file, `.jvs-<target>.lock`, which makes the next writer remove stale temporary files.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from jvs.runtime.errors import JvsError
from jvs.runtime.results.locks import hold_output_lock

PathLike = str | os.PathLike[str]
_WRITER_ID_PATTERN = re.compile(r"\.(?P<host>[0-9a-f]{16})-(?P<pid>[0-9]{1,9})-")
_STALE_TIMEOUT_SECONDS = 24 * 3600
"""Measured from the last write. A process on another host cannot be queried, and no volume takes this long."""


@contextlib.contextmanager
def lock_output(path: Path, cancel_event: threading.Event | None = None) -> Iterator[None]:
    """Wait for other writers of `path`, if the file system supports locks, and remove stale temporary files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise JvsError(f"cannot write in {path.parent}: it is read-only, or permission is denied")
    lock_path = _get_hidden_path(path, "lock")
    needs_cleanup = has_lock_file(path)  # avoids listing the directory, which may be very large
    with hold_output_lock(lock_path, path, cancel_event):
        try:
            if needs_cleanup:
                _remove_stale_files(path)
            yield
        finally:
            if not needs_cleanup or _remove_stale_files(path):
                with contextlib.suppress(OSError):
                    lock_path.unlink()


@contextlib.contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a temporary file or directory path, and rename it to `path` on success. Use it inside `lock_output`."""
    writer_id = f"{_get_host_hash()}-{os.getpid()}-{secrets.token_hex(4)}"
    temporary_path = _get_hidden_path(path, f"{writer_id}.partial")
    backup_path = _get_hidden_path(path, f"{writer_id}.old")
    try:
        yield temporary_path
        _fsync_files(temporary_path)
        if temporary_path.is_dir():
            _replace_directory(temporary_path, path, backup_path)
        else:
            temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)
        _remove_path(backup_path)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    with lock_output(path), stage_output(path) as temporary_path:
        yield temporary_path


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def has_lock_file(path: Path) -> bool:
    """Return whether a writer of `path` is running or was killed."""
    return os.path.exists(_get_hidden_path(path, "lock"))


def reject_existing_output(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise JvsError(f"{path} exists; pass --overwrite to replace it")


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _get_hidden_path(path: Path, suffix: str) -> Path:
    """Return a sibling of `path`. The name is hashed because it may already have the maximum length."""
    return path.with_name(f".jvs-{_hash_name(path.name)}.{suffix}")


def _get_host_hash() -> str:
    return _hash_name(os.uname().nodename)


def _fsync_files(path: Path) -> None:
    files = [child for child in path.rglob("*") if child.is_file()] if path.is_dir() else [path]
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def _replace_directory(source: Path, target: Path, backup_path: Path) -> None:
    """`rename` cannot replace a directory, so move `target` to `backup_path` first, and restore it on failure."""
    try:
        with contextlib.suppress(FileNotFoundError):
            target.rename(backup_path)
        source.rename(target)
    finally:
        if os.path.lexists(backup_path) and not os.path.lexists(target):
            backup_path.rename(target)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_stale_files(path: Path) -> bool:
    """Remove the temporary files of terminated writers of `path`. Return False if those of a running writer remain."""
    is_clean = True
    for temporary_path in path.parent.glob(_get_hidden_path(path, "*").name):
        if temporary_path.suffix == ".lock":
            continue
        with contextlib.suppress(OSError):  # it may be removed concurrently, or belong to another user
            if _is_stale(temporary_path):
                _remove_path(temporary_path)
            else:
                is_clean = False
    return is_clean


def _is_stale(temporary_path: Path) -> bool:
    writer_id = _WRITER_ID_PATTERN.search(temporary_path.name)
    if writer_id is None or time.time() - temporary_path.lstat().st_mtime > _STALE_TIMEOUT_SECONDS:
        return True
    return writer_id["host"] == _get_host_hash() and not _is_process_running(int(writer_id["pid"]))


def _is_process_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
