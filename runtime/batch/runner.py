"""Runs jobs on local devices. A failed job does not affect the others."""

import contextlib
import logging
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from jvs.runtime.batch.jobs import Job, run_job
from jvs.runtime.batch.previews import write_preview
from jvs.runtime.batch.records import JobRecord
from jvs.runtime.errors import UsageError, format_error
from jvs.runtime.model import Model, ProgressCallback
from jvs.runtime.settings import Options
from jvs.runtime.streaming.planner import RESERVED_HOST_BYTES
from jvs.runtime.tasks.base import Task

log = logging.getLogger("jvs")
_JOBS_PER_DEVICE = 3
"""One in inference, one in parameter estimation, and one being flushed to disk."""


@dataclass(frozen=True)
class ModelConfig:
    """The arguments of `Model.load`, for a local or a cluster runner, and whether to write previews."""

    model_path: Path
    backend: str
    devices: tuple[str, ...]
    precision: str
    tile_shape: tuple[int, ...] | None
    memory_bytes: int
    """The host memory budget of all devices together."""
    threads: int | None
    preview: bool

    def load_model(self, device: str) -> Model:
        """Load the model on `device`, with an equal part of the host memory budget."""
        budget_bytes = RESERVED_HOST_BYTES + (self.memory_bytes - RESERVED_HOST_BYTES) // len(self.devices)
        return Model.load(
            self.model_path,
            backend=self.backend,
            device=device,
            precision=self.precision,
            tile=self.tile_shape,
            memory=min(self.memory_bytes, budget_bytes),
            threads=self.threads,
        )


class JobRunner(Protocol):
    task: Task

    def run_jobs(
        self, jobs: list[Job], make_callback: Callable[[Job], ProgressCallback]
    ) -> Iterator[tuple[Job, JobRecord]]:
        """Yield each job with its record, in order of completion."""

    def close(self) -> None:
        """Cancel the jobs, and release the runner's resources."""


class LocalRunner:
    """Loads one model per device, and runs `_JOBS_PER_DEVICE` concurrent jobs on each."""

    def __init__(self, config: ModelConfig, options: Options) -> None:
        self._preview = config.preview
        with contextlib.ExitStack() as on_failure:
            self._models = [on_failure.enter_context(config.load_model(device)) for device in config.devices]
            self.task = self._models[0].task
            self.task.validate_options(options)
            on_failure.pop_all()
        self._model_slots: queue.SimpleQueue[Model] = queue.SimpleQueue()
        for model in self._models * _JOBS_PER_DEVICE:
            self._model_slots.put(model)
        self._thread_pool = ThreadPoolExecutor(self._model_slots.qsize(), "jvs-file")

    def try_job(self, job: Job, progress: ProgressCallback | None = None) -> JobRecord:
        """Run `job` in this thread. Errors go into its record, except `UsageError`, which would fail every job."""
        model = self._model_slots.get()
        try:
            record = run_job(model, job, progress)
            if self._preview:
                write_preview(job, record, model.task)
        except UsageError:
            raise
        except Exception as error:
            log.debug("%s failed", job.source.label, exc_info=True)
            return job.make_record("failed", format_error(error))
        finally:
            self._model_slots.put(model)
        return record

    def run_jobs(
        self, jobs: list[Job], make_callback: Callable[[Job], ProgressCallback]
    ) -> Iterator[tuple[Job, JobRecord]]:
        futures = {self._thread_pool.submit(self.try_job, job, make_callback(job)): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()

    def close(self) -> None:
        """Also cancel running jobs, each of which removes its temporary output."""
        for model in self._models:
            model.cancelled.set()
        self._thread_pool.shutdown(cancel_futures=True)
        for model in self._models:
            model.close()
