"""--watch, with a fake clock that advances by one second per poll."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from jvs.runtime.batch import command
from jvs.runtime.batch.watch import InputWatcher
from tests.helpers import assert_valid_mrc, list_relative_paths


@pytest.fixture
def run_watch(cli, monkeypatch):
    """Return a function that watches for `seconds`, calls `events[second]`, interrupts, and returns stderr."""

    def run_watch(arguments, seconds, events):
        now = 0

        def fake_sleep(_):
            nonlocal now
            now += 1
            events.get(now, lambda: None)()
            if now == seconds:
                raise KeyboardInterrupt

        monkeypatch.setattr(command, "time", SimpleNamespace(sleep=fake_sleep))
        monkeypatch.setattr(command, "InputWatcher", lambda settle: InputWatcher(settle, lambda: now))
        return cli("jvs-infer", *arguments.split(), "--watch", "--settle", 1).err

    return run_watch


def raise_os_error(code):
    raise OSError(code, os.strerror(code))


def test_watch_defers_truncated_file_until_complete(run_watch, write, noisy):
    content = write("in/a.mrc", noisy).read_bytes()
    Path("in/a.mrc").write_bytes(content[:5000])

    def finish_writing():
        assert not Path("out").exists()
        Path("in/a.mrc").write_bytes(content)

    stderr = run_watch("in -o out", 10, {5: finish_writing})
    assert stderr.count("shorter than its header declares") == stderr.count("a.mrc ->") == 1
    assert_valid_mrc("out/a.mrc")


def test_watch_defers_half_until_pair_is_complete(run_watch, write, noisy):
    write("in/a_even.mrc", noisy)
    stderr = run_watch("in", 10, {4: lambda: write("in/a_odd.mrc", noisy)})
    assert stderr.count("waiting for its other half") == stderr.count("->") == 1
    assert list_relative_paths("in") == ["a_denoised.mrc", "a_even.mrc", "a_odd.mrc"] and "excluded" not in stderr


@pytest.mark.parametrize("argument", ["late", "late/*.mrc"])
def test_watch_missing_directory_warns_once_and_keeps_polling(run_watch, write, noisy, argument):
    stderr = run_watch(f"{argument} -o out", 8, {4: lambda: write("late/a.mrc", noisy)})
    (warning,) = [line for line in stderr.splitlines() if line.startswith("warning: ")]
    assert "late" in warning and list_relative_paths("out") == ["a.mrc"]


def test_watch_scan_error_warns_once_and_processes_other_inputs(run_watch, write, noisy, monkeypatch):
    def fake_iterdir(directory, original_method=Path.iterdir):
        return raise_os_error(errno.EIO) if directory.name == "bad" else original_method(directory)

    write("good/a.mrc", noisy), write("bad/b.mrc", noisy)
    monkeypatch.setattr(Path, "iterdir", fake_iterdir)
    assert run_watch("bad good -o out", 5, {}).count(os.strerror(errno.EIO)) == 1
    assert list_relative_paths("out") == ["a.mrc"]


def test_watch_retries_job_after_disk_full_error(run_watch, write, noisy, monkeypatch):
    write("in/a.mrc", noisy[:4])
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda _: raise_os_error(errno.ENOSPC))
    stderr = run_watch("in -o out", 12, {5: lambda: monkeypatch.setattr(os, "fsync", fsync)})
    assert stderr.count("No space") == 1 and list_relative_paths("out") == ["a.mrc"]
