"""Atomic writers are correct whether `flock` works, fails, or has no effect."""

import errno
import fcntl
import logging
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.results import atomic, locks
from tests.helpers import create_function_model, list_relative_paths, read_array, wait_until

OUTPUT_PATH = Path("result")


@pytest.mark.parametrize("output", ["out.mrc", "out.zarr"])
def test_concurrent_writers_without_flock_each_publish_complete_result(monkeypatch, write, noisy, output):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    write("a.mrc", noisy)
    inner_results = []

    def run_second_writer(tile):
        if not inner_results:
            denoise_file("a.mrc", output, model=create_function_model())
            inner_results.append(read_array(output))
        return tile

    denoise_file("a.mrc", output, model=create_function_model(run_second_writer, tile=(4, 40, 48)))
    assert np.array_equal(inner_results[0], noisy) and np.array_equal(read_array(output), noisy)
    assert sorted(os.listdir()) == ["a.mrc", output]


@pytest.mark.parametrize("code", [errno.ESTALE, errno.ENOSYS, errno.ENOLCK])
def test_write_with_flock_error_succeeds(monkeypatch, code):
    def raise_os_error(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", raise_os_error)
    atomic.write_bytes(OUTPUT_PATH, b"complete")
    assert list_relative_paths() == ["result"] and OUTPUT_PATH.read_bytes() == b"complete"


def test_lock_wait_is_logged_once_and_can_be_cancelled(monkeypatch, caplog):
    monkeypatch.setattr(locks, "log", logging.getLogger("under test"))
    caplog.set_level(logging.INFO)
    cancelled = threading.Event()

    def wait_for_lock():
        with atomic.lock_output(OUTPUT_PATH, cancelled):
            pass

    with ThreadPoolExecutor() as threads, atomic.lock_output(OUTPUT_PATH):
        waiter = threads.submit(wait_for_lock)
        wait_until(lambda: caplog.messages)
        threading.Timer(0.2, cancelled.set).start()
        with pytest.raises(JvsError, match="interrupted"):
            waiter.result(10)
        assert atomic.has_lock_file(OUTPUT_PATH)
    assert caplog.messages == ["waiting for another process, which is writing result"] and list_relative_paths() == []


def test_cleanup_removes_only_temporary_files_of_dead_writers():
    with subprocess.Popen(["true"]) as exited_process:
        pass
    local_host, remote_host = atomic._get_host_hash(), "0" * 16
    writers = [
        f"{local_host}-{exited_process.pid}-0",
        f"{remote_host}-{exited_process.pid}-0",
        f"{remote_host}-{exited_process.pid}-1",
        f"{local_host}-{os.getpid()}-0",
    ]
    dead, remote, expired, alive = (atomic._get_hidden_path(OUTPUT_PATH, f"{writer}.partial") for writer in writers)
    for path in (dead, remote, expired, alive, atomic._get_hidden_path(OUTPUT_PATH, "lock")):
        path.touch()
    os.utime(expired, (0, 0))
    atomic.write_bytes(OUTPUT_PATH, b"")
    assert set(Path().glob(".*.partial")) == {remote, alive} and atomic.has_lock_file(OUTPUT_PATH)


def test_failed_directory_rename_restores_previous_result(monkeypatch):
    def fail_partial_rename(path, target, real_rename=Path.rename):
        if path.suffix == ".partial":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real_rename(path, target)

    OUTPUT_PATH.mkdir()
    (OUTPUT_PATH / "previous").touch()
    monkeypatch.setattr(Path, "rename", fail_partial_rename)
    with pytest.raises(OSError, match="Input/output"), atomic.write_atomically(OUTPUT_PATH) as partial:
        partial.mkdir()
    assert list_relative_paths() == ["result/previous"]
