"""An advisory lock that keeps two writers from duplicating work. No result's correctness depends on it.

`flock` may be local to a node on GPFS and BeeGFS, and Lustre may reject it; writers then proceed without a lock.
`filelock.FileLock` does not fit: holders unlink the file, and it retains a lock whose release then fails on NFS.
"""

import contextlib
import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jvs.runtime.errors import JvsError

log = logging.getLogger("jvs")
_POLL_SECONDS = 0.05
"""The lock is polled, since a thread that blocks in `flock` cannot be cancelled."""


@contextlib.contextmanager
def hold_output_lock(lock_path: Path, output_path: Path, cancel_event: threading.Event | None = None) -> Iterator[None]:
    """Lock `lock_path` while `output_path` is written. Waits for another holder, or raises on `cancel_event`."""
    lock_file = _acquire_lock(lock_path, output_path, cancel_event or threading.Event())
    try:
        yield
    finally:
        if lock_file:
            with contextlib.suppress(OSError):  # NFS reports ESTALE once the file is unlinked
                lock_file.close()


def _acquire_lock(lock_path: Path, output_path: Path, cancel_event: threading.Event) -> BinaryIO | None:
    has_logged = False
    while not cancel_event.is_set():
        try:
            if lock_file := _try_lock(lock_path):
                return lock_file
        except BlockingIOError:
            if not has_logged:
                log.info("waiting for another process, which is writing %s", output_path)
                has_logged = True
            cancel_event.wait(_POLL_SECONDS)
        except OSError:
            log.debug("cannot lock %s", lock_path, exc_info=True)
            return None
    raise JvsError("interrupted")


def _try_lock(lock_path: Path) -> BinaryIO | None:
    """Return the open, locked file, or None if its previous holder unlinked it between `open` and `flock`."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(lock_path.open("ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (os.path.exists(lock_path) and os.path.samestat(os.fstat(file.fileno()), lock_path.stat())):
            return None
        on_failure.pop_all()
    return file
