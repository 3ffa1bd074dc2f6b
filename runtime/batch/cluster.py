"""Runs jobs on dask.distributed workers, which must have the same files at the same paths."""

import contextlib
import gc
import logging
import os
import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jvs.runtime.batch.jobs import Job
from jvs.runtime.batch.records import JobRecord
from jvs.runtime.batch.runner import LocalRunner, ModelConfig
from jvs.runtime.errors import JvsError, UnavailableError, UsageError, format_error, import_optional
from jvs.runtime.model import ProgressCallback
from jvs.runtime.models.file import ModelFile
from jvs.runtime.settings import THREAD_ENV_VARIABLES, Options, resolve_thread_count
from jvs.runtime.tasks import get_task

log = logging.getLogger("jvs")
_CONNECT_TIMEOUT_SECONDS = 10
"""Allows for a scheduler that the same script has just started."""
_POLL_TIMEOUT_SECONDS = 1.0
"""The scheduler and its workers are checked whenever no job completes within this interval."""
_NANNY_VARIABLE, _NANNY_DEFAULT = "OMP_NUM_THREADS", "1"
"""The default that dask's nanny sets in a worker's environment, intended for single-threaded tasks."""


class ClusterRunner:
    """If a worker dies, the scheduler restarts its jobs on another."""

    def __init__(self, config: ModelConfig, options: Options, address: str) -> None:
        distributed = import_optional("distributed", "cluster")
        try:
            scheme, _ = distributed.comm.parse_address(address)
            distributed.comm.registry.get_backend(scheme)
            distributed.comm.get_address_host_port(address)
        except (ValueError, NotImplementedError):
            raise UsageError(f"--scheduler takes an address such as tcp://head:8786, not {address!r}") from None
        self.task = get_task(ModelFile.read(config.model_path).metadata)
        self.task.validate_options(options)
        self._config = replace(config, model_path=config.model_path.absolute())
        self._address = address
        self._batch_id = secrets.token_hex(8)
        self._had_workers = True
        if not log.isEnabledFor(logging.DEBUG):  # dask logs a traceback for errors that are reported here in one line
            for name in ("distributed", "distributed.client"):
                logging.getLogger(name).setLevel(logging.CRITICAL)
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise JvsError(f"cannot reach a scheduler at {address}: {error}") from None

    def run_jobs(
        self, jobs: list[Job], make_callback: Callable[[Job], ProgressCallback]
    ) -> Iterator[tuple[Job, JobRecord]]:
        """Yield each job with its record, in order of completion. Workers report no progress within a job."""
        completed: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pending = {}
        for job in jobs:
            self._check_scheduler()
            worker_job = _make_paths_absolute(job)
            future = self._client.submit(_run_on_worker, self._batch_id, self._config, worker_job, pure=False)
            future.add_done_callback(completed.put)
            pending[future] = job
        while pending:
            try:
                future = completed.get(timeout=_POLL_TIMEOUT_SECONDS)
            except queue.Empty:
                self._check_scheduler()
                self._check_workers()
                continue
            job = pending.pop(future)
            yield job, self._get_record(job, future)

    def close(self) -> None:
        """Cancel the jobs that have not started."""
        with contextlib.suppress(OSError):  # the scheduler may have exited
            self._client.close(timeout=_POLL_TIMEOUT_SECONDS)

    def _get_record(self, job: Job, future: Any) -> JobRecord:
        try:
            record: JobRecord = future.result()
        except (UsageError, UnavailableError):  # either would fail every job
            raise
        except Exception as error:
            self._check_scheduler()
            return job.make_record("failed", format_error(error))
        return record

    def _check_scheduler(self) -> None:
        if self._client.status != "running":
            raise JvsError(f"lost the scheduler at {self._address}; rerun the command for the remaining inputs")

    def _check_workers(self) -> None:
        with contextlib.suppress(OSError):  # a lost scheduler is reported by the next check
            has_workers = bool(self._client.nthreads())
            if self._had_workers and not has_workers:
                log.info("the scheduler at %s has no workers; waiting for one to connect", self._address)
            self._had_workers = has_workers


def _make_paths_absolute(job: Job) -> Job:
    """A worker's working directory may differ from the client's."""
    files, protected = (tuple(map(Path.absolute, paths)) for paths in (job.source.files, job.protected_files))
    source = replace(job.source, name=job.source.name.absolute(), files=files)
    return replace(job, source=source, output=job.output.absolute(), protected_files=protected)


def _run_on_worker(batch_id: str, config: ModelConfig, job: Job) -> JobRecord:
    """`batch_id` is shared by all jobs of one jvs-infer invocation."""
    return _MODEL_CACHE.get_runner(batch_id, config, job.options).try_job(job)


class _WorkerModelCache:
    """Caches one loaded model per worker process, across jobs and batches."""

    def __init__(self) -> None:
        self._load_lock = threading.Lock()
        self._key: tuple[ModelConfig, int] | None = None
        self._runner: LocalRunner | None = None
        self._load_failure: tuple[str, str] | None = None
        """The ID and error message of the last batch whose backend failed to load. A later batch retries."""

    def get_runner(self, batch_id: str, config: ModelConfig, options: Options) -> LocalRunner:
        key = (config, config.model_path.stat().st_mtime_ns)
        with self._load_lock:
            if self._load_failure and self._load_failure[0] == batch_id:
                raise UnavailableError(self._load_failure[1])
            if self._runner is None or key != self._key:
                # Free the old model's memory first. Drop the reference without closing it: a job may still use it.
                self._runner = None
                gc.collect()
                try:
                    threads = config.threads or _get_worker_threads()
                    self._runner = LocalRunner(replace(config, threads=threads), options)
                except UnavailableError as error:
                    self._load_failure = (batch_id, str(error))
                    raise
                self._key = key
            return self._runner


def _get_worker_threads() -> int:
    """Ignore the nanny's default limit: the network runs one tile at a time on all threads, for any job count."""
    has_nanny = import_optional("distributed", "cluster").get_worker().nanny is not None
    if has_nanny and os.environ.get(_NANNY_VARIABLE) == _NANNY_DEFAULT:
        return resolve_thread_count(variables=[name for name in THREAD_ENV_VARIABLES if name != _NANNY_VARIABLE])
    return resolve_thread_count()


_MODEL_CACHE = _WorkerModelCache()
