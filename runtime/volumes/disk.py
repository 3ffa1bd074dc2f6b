"""Scratch files, and preallocation of disk space."""

import contextlib
import ctypes
import errno
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

_UNSUPPORTED_ERRNOS = (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


def create_scratch_file(directory: Path | None, chunks: Iterable[bytes] = ()) -> IO[bytes]:
    """Return an unlinked file that contains `chunks`. The kernel frees it however the process exits."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=directory))
        file.writelines(chunks)
        file.flush()
        on_failure.pop_all()
    return file


def preallocate_file(file: IO[bytes], size: int) -> None:
    """Extend `file` to at least `size` bytes. Raises OSError if the file system has too little free space."""
    descriptor = file.fileno()
    current_size, file_system = os.fstat(descriptor).st_size, os.fstatvfs(descriptor)
    # An oversized fallocate fills the disk before it fails. Some network file systems report f_blocks of 0.
    if file_system.f_blocks and size - current_size > file_system.f_bavail * file_system.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    error_code = _call_fallocate(descriptor, size)
    if error_code in _UNSUPPORTED_ERRNOS:
        os.ftruncate(descriptor, max(size, current_size))
    elif error_code:
        raise OSError(error_code, os.strerror(error_code))


def _call_fallocate(descriptor: int, size: int) -> int:
    """Return errno, or 0. Without file system support, as on NFS 3, `os.posix_fallocate` would write every block."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "fallocate"):
        return errno.ENOSYS
    while libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)) != 0:
        if ctypes.get_errno() != errno.EINTR:
            return ctypes.get_errno()
    return 0
