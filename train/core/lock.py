"""Prevents two trainers from writing to one run directory."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from jvs.runtime.errors import JvsError


class TrainerLock:
    """An `flock`, which the kernel releases when its process ends, so a killed run can always be resumed.

    Some shared file systems have no locks, or only node-local ones. So the lock file also holds the owner token of the
    latest trainer, and an earlier trainer stops before its next write.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._path = directory, directory / ".trainer"
        self._owner_token: str | None = None

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Create the directory and lock it. Raises `JvsError` immediately if another trainer holds the lock."""
        self._directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._path, fallback_to_soft=False)  # a soft lock would outlive a killed trainer
        with contextlib.suppress(OSError):  # without `flock`, only the owner token applies
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise JvsError(f"another process is training in {self._directory}; wait for it to end") from None
        try:
            yield
        finally:
            if self._read_owner_token() in ("", self._owner_token):
                self._path.unlink(missing_ok=True)
            self._owner_token = None
            with contextlib.suppress(OSError):  # NFS reports ESTALE once the file is unlinked
                lock.release()

    def take_ownership(self) -> None:
        """Write a new owner token, which makes this process the directory's only writer."""
        self._owner_token = f"{os.uname().nodename} {os.getpid()} {uuid.uuid4().hex}"
        self._path.write_text(self._owner_token)

    def check_ownership(self) -> None:
        """Raise `JvsError` if another trainer has replaced this one's owner token."""
        if self._owner_token and self._read_owner_token() != self._owner_token:
            raise JvsError(f"another process has taken over {self._directory}, so this one has stopped")

    def _read_owner_token(self) -> str:
        try:
            return self._path.read_text(errors="replace")
        except FileNotFoundError:
            return ""
