"""A lease file with a heartbeat, so that one process builds an engine while others wait. It is an optimisation.

`flock` may be local to a node on GPFS and BeeGFS, where every node would build. `filelock.SoftFileLease` takes over
an expired lease only with RENAME_EXCHANGE, which NFS lacks, so a killed builder would block all others there.
"""

import contextlib
import itertools
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

log = logging.getLogger("jvs")
_HEARTBEAT_SECONDS = 1.0
_EXPIRY_SECONDS = 30.0
"""The heartbeat timeout. The waiter measures it on its own clock, so clock skew between nodes has no effect."""
_POLL_SECONDS = 0.25
_MAX_WAIT_COUNT = 2
"""If this many successive holders write no engine, the build probably fails, and waiting for more could take hours."""


@contextlib.contextmanager
def hold_build_lease(lease_path: Path, engine_path: Path) -> Iterator[None]:
    """Hold the lease, or wait until its holder has written `engine_path`. If it cannot be created, run without it."""
    lease_file = _acquire_lease(lease_path, engine_path)
    if lease_file is None:
        yield
        return
    stop_event = threading.Event()
    heartbeat = threading.Thread(target=_write_heartbeats, args=(lease_file, stop_event), name="jvs-lease")
    try:
        heartbeat.start()
        yield
    finally:
        stop_event.set()
        with contextlib.suppress(OSError):
            lease_path.unlink()
        heartbeat.join()


def _acquire_lease(lease_path: Path, engine_path: Path) -> BinaryIO | None:
    for wait_count in range(_MAX_WAIT_COUNT + 1):
        try:
            return lease_path.open("xb", buffering=0)
        except FileExistsError:
            if wait_count == _MAX_WAIT_COUNT:
                break
        except OSError:
            break
        if wait_count == 0:
            log.info("waiting for another process, which is building the engine")
        if _wait_for_release(lease_path) and engine_path.exists():
            break
    return None


def _write_heartbeats(lease_file: BinaryIO, stop_event: threading.Event) -> None:
    holder_id = secrets.token_hex(8)
    with contextlib.suppress(OSError), lease_file:
        for sequence_number in itertools.count():
            lease_file.seek(0)
            lease_file.write(f"{holder_id} {sequence_number}".encode())
            os.fsync(lease_file.fileno())  # NFS would otherwise keep the write in this node's cache
            if stop_event.wait(_HEARTBEAT_SECONDS):
                return


def _wait_for_release(lease_path: Path) -> bool:
    """Return True when the holder releases the lease. If it expires instead, remove it and return False."""
    last_content, last_change_time = None, time.monotonic()
    with contextlib.suppress(OSError):
        while True:
            content = lease_path.read_bytes()  # unlike stat, open revalidates the NFS attribute cache
            if content != last_content:
                last_content, last_change_time = content, time.monotonic()
            elif time.monotonic() - last_change_time > _EXPIRY_SECONDS:
                lease_path.unlink()
                return False
            time.sleep(_POLL_SECONDS)
    return True
