import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jvs.runtime.backends.tensorrt import cache, lease
from jvs.runtime.backends.tensorrt.cache import CacheEntry


@pytest.fixture(autouse=True)
def _shorten_lease_intervals(monkeypatch):
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_HEARTBEAT_SECONDS", 0.01)


def test_eviction_removes_least_recently_used_entries_and_no_other_files(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 300)
    entries = [CacheEntry("engine", index) for index in range(4)]
    for mtime, entry in enumerate(entries[:3]):
        entry.write_bytes(bytes(100))
        os.utime(entry.path, (mtime, mtime))
    Path("cache/unrelated.engine").write_bytes(bytes(999))
    entries[0].mark_used()
    entries[3].write_bytes(bytes(100))
    assert [entry.path.exists() for entry in entries] == [True, False, True, True]
    assert Path("cache/unrelated.engine").exists()


def test_concurrent_shards_without_flock_build_once(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    builder_indices = []

    def run_shard(index):
        entry = CacheEntry("engine", "model")
        with entry.lock_entry():
            if not entry.read_bytes():
                builder_indices.append(index)
                time.sleep(0.2)
                entry.write_bytes(b"plan")
        return entry.read_bytes()

    with ThreadPoolExecutor(100) as pool:
        assert set(pool.map(run_shard, range(100))) == {b"plan"}
    assert len(builder_indices) == 1 and len(os.listdir("cache")) == 1


def test_expired_lease_is_taken_over(monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0.05)
    Path("expired.lease").write_text("another holder")
    with lease.hold_build_lease(Path("expired.lease"), Path("engine")):
        assert "another" not in Path("expired.lease").read_text()
    assert not Path("expired.lease").exists()


def test_held_lease_receives_heartbeats():
    heartbeats = set()
    with lease.hold_build_lease(Path("held.lease"), Path("engine")):
        deadline = time.monotonic() + 20
        while len(heartbeats) < 4 and time.monotonic() < deadline:
            heartbeats.add(Path("held.lease").read_bytes())
            time.sleep(0.01)
    assert len(heartbeats) == 4
