"""Selects the jobs whose input files are completely written, and retries failed jobs with exponential backoff."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from jvs.runtime.batch.jobs import Job
from jvs.runtime.errors import TruncatedFileError, format_error
from jvs.runtime.results.provenance_tags import compute_fingerprint

log = logging.getLogger("jvs")
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2.0, 600.0
"""The delay doubles between these, so a transient error costs little time and a permanent one little work."""


@dataclass
class _WatchState:
    input_fingerprint: bytes
    ready_time: float
    """The clock time from which the job may run. Infinite once it has been selected."""
    retry_seconds: float = _MIN_RETRY_SECONDS


class InputWatcher:
    """Tracks, across scans, how long each job's input has been unchanged."""

    def __init__(self, settle_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._settle_seconds, self._clock = settle_seconds, clock
        self._states: dict[Job, _WatchState] = {}
        self._logged_warnings: set[str] = set()

    def select_ready_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs whose inputs have settled and are complete. A job recurs if its input changes."""
        return [job for job in jobs if self._has_settled(job) and self._is_complete(job)]

    def schedule_retry(self, job: Job) -> None:
        """Select a failed job again after a delay, during which a full disk or a file conflict may be resolved."""
        state = self._states[job]
        state.ready_time = self._clock() + state.retry_seconds
        state.retry_seconds = min(2 * state.retry_seconds, _MAX_RETRY_SECONDS)

    def warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s; still watching", message)

    def _has_settled(self, job: Job) -> bool:
        source = job.source
        if not source.files:
            if not source.is_pending:
                self.warn_once(f"{source.label}: {source.error_message}")
            return False
        try:
            input_fingerprint = compute_fingerprint(source.files)
        except OSError as error:
            self.warn_once(format_error(error))
            return False
        state = self._states.get(job)
        if state is None or state.input_fingerprint != input_fingerprint:
            self._states[job] = _WatchState(input_fingerprint, self._clock() + self._settle_seconds)
            return False
        if self._clock() < state.ready_time:
            return False
        state.ready_time = math.inf
        return True

    def _is_complete(self, job: Job) -> bool:
        """Return False if the other half is missing or the file is truncated: its writer may only have paused."""
        if job.source.is_pending:
            log.info("%s is waiting for its other half", job.source.label)
            return False
        try:
            job.source.open().close()
        except TruncatedFileError:
            log.info("%s is shorter than its header declares; waiting", job.source.label)
            return False
        except Exception:  # the job raises the same error, and reports it
            log.debug("cannot open %s", job.source.label, exc_info=True)
        return True
