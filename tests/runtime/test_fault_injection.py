"""After each injected fault, outputs are valid, inputs are unchanged, and a rerun leaves no temporary files."""

import errno
import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster

from jvs.runtime import JvsError, denoise_file
from tests.helpers import (
    assert_valid_mrc,
    create_function_model,
    get_error_line,
    list_relative_paths,
    read_array,
    wait_until,
)

NAMES = [f"{index}.mrc" for index in range(6)]


@pytest.fixture
def checked_batch(write, sample):
    """Write the inputs. On teardown, assert that they are unchanged and that every output is valid."""
    for name in NAMES:
        write(f"in/{name}", sample[1])
    before = [Path("in", name).read_bytes() for name in NAMES]
    yield
    assert [Path("in", name).read_bytes() for name in NAMES] == before
    assert list_relative_paths("out") == NAMES
    for name in NAMES:
        assert_valid_mrc(f"out/{name}")
        assert np.array_equal(read_array(f"out/{name}"), read_array("out/0.mrc"))


def list_temporary_files():
    return list(Path("out").glob(".*partial"))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("completed_count", [0, 2])
def test_signal_leaves_valid_outputs_and_rerun_completes(cli, spawn, checked_batch, signal_number, completed_count):
    process = spawn("jvs-infer", "in", "-o", "out", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: len(list(Path("out").glob("*.mrc"))) >= completed_count and list_temporary_files())
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and "Traceback" not in stderr
    for result in Path("out").glob("*.mrc"):
        assert_valid_mrc(result)
    assert signal_number == signal.SIGKILL or not list(Path("out").glob(".*"))
    cli("jvs-infer", "in", "-o", "out")


def test_file_size_limit_fails_jobs_without_partial_outputs(cli, spawn, checked_batch):
    process = spawn(
        "jvs-infer", "in", "-o", "out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20,) * 2)
    )
    stderr = process.communicate(timeout=60)[1]
    assert (
        process.returncode == 1
        and "6 failed" in stderr
        and "Traceback" not in stderr
        and list_relative_paths("out") == []
    )
    cli("jvs-infer", "in", "-o", "out")


def test_disk_full_during_write_preserves_previous_output(cli, monkeypatch, write, noisy):
    cli("jvs-infer", write("a.mrc", noisy))
    previous_output = Path("a_denoised.mrc").read_bytes()

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space" in get_error_line(cli("jvs-infer", "a.mrc", "--strength", 0.5, status=1))
    assert (
        list_relative_paths() == ["a.mrc", "a_denoised.mrc"] and Path("a_denoised.mrc").read_bytes() == previous_output
    )


def test_read_only_directory_reports_write_error(spawn, write, noisy):
    def drop_dac_override():
        import ctypes

        ctypes.CDLL(None).prctl(24, 1)  # drop CAP_DAC_OVERRIDE, which lets root bypass write permissions

    write("locked/a.mrc", noisy)
    Path("locked").chmod(0o555)
    process = spawn("jvs-infer", "locked", preexec_fn=drop_dac_override if os.geteuid() == 0 else None)
    stderr = process.communicate(timeout=60)[1]
    Path("locked").chmod(0o755)
    assert process.returncode == 1 and "cannot write in locked" in stderr and list_relative_paths("locked") == ["a.mrc"]


def test_input_modified_during_inference_fails_but_unlinked_input_succeeds(write, noisy):
    def make_model_with_hook(hook):
        def run_network(x):
            hook()
            return x

        return create_function_model(run_network, tile=(4, 40, 48))

    path = write("a.mrc", noisy)
    with pytest.raises(JvsError, match="truncated"):
        denoise_file(path, model=make_model_with_hook(lambda: os.truncate(path, 2000)))
    with pytest.raises(JvsError, match="changed"):
        denoise_file(write("a.mrc", noisy), model=make_model_with_hook(lambda: os.utime(path, (1, 1))))
    assert list_relative_paths() == ["a.mrc"]
    record = denoise_file(path, model=make_model_with_hook(lambda: path.unlink(missing_ok=True)))
    assert np.array_equal(read_array(record.output), noisy)
    with pytest.raises(FileNotFoundError):
        denoise_file(path, model=create_function_model())


def test_concurrent_processes_write_each_output_once(spawn, checked_batch):
    processes = [spawn("jvs-infer", "in", "-o", "out", "--json") for _ in range(2)]
    records = [json.loads(line) for process in processes for line in process.communicate(timeout=90)[0].splitlines()]
    assert sorted(record["status"] for record in records) == ["done"] * 6 + ["skipped"] * 6


def start_local_cluster(worker_count):
    return LocalCluster(n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def test_cluster_with_killed_worker_completes_all_jobs(spawn, checked_batch):
    with start_local_cluster(2) as cluster:
        process = spawn("jvs-infer", "in", "-o", "out", "--scheduler", cluster.scheduler_address, "--json")
        wait_until(lambda: len(list_temporary_files()) == 2)
        os.kill(next(iter(cluster.workers.values())).pid, signal.SIGKILL)
        output, stderr = process.communicate(timeout=120)
    assert process.returncode == 0 and len(output.splitlines()) == 6, stderr


def test_cluster_without_workers_or_scheduler_logs_one_line_each(spawn, write, noisy):
    with start_local_cluster(0) as cluster:
        process = spawn("jvs-infer", write("a.mrc", noisy), "--scheduler", cluster.scheduler_address)
        assert "has no workers" in process.stderr.readline()
    assert process.wait(20) == 1
    stderr = process.stderr.read()
    assert stderr.startswith("error: lost the scheduler") and stderr.count("\n") == 1, stderr
