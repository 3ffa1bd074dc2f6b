"""Batch reporting: a progress bar, one log line per input, and a summary."""

import contextlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from jvs.runtime.batch.jobs import Job
from jvs.runtime.batch.records import JobRecord
from jvs.runtime.batch.sources import ExcludedInput
from jvs.runtime.model import ProgressCallback

log = logging.getLogger("jvs")
_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"
_BAR_DELAY_SECONDS = 0.5
_MAX_JOB_FRACTION = 0.999
"""Each job advances the bar by less than 1, so that rounding errors never exceed its total."""


class _JobKey(NamedTuple):
    """Unchanged when a watched job's halves appear. `error_message` separates jobs whose output paths collide."""

    source: Path
    output: Path
    error_message: str


def _get_job_key(job: Job) -> _JobKey:
    return _JobKey(job.source.name, job.output, job.source.error_message)


class BatchReport:
    """Stores and logs the latest record of each job. With `as_json`, also prints each record to stdout."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._records: dict[_JobKey, JobRecord] = {}
        self._excluded: set[ExcludedInput] = set()

    def add_record(self, job: Job, record: JobRecord) -> None:
        """Report `record`, unless it repeats the job's previous failure."""
        key, label = _get_job_key(job), job.source.label
        if record.status == "failed" and self._records.get(key) == record:
            return
        self._records[key] = record
        if record.status == "failed":
            log.error("%s: %s", label, record.error)
        elif record.status == "skipped":
            log.info("%s is up to date; skipped", job.output)
        else:
            details = [f"{record.seconds:.1f} s", *_format_scalar_estimates(record.findings)]
            log.info("%s -> %s (%s)", label, job.output, ", ".join(details))
        for warning in record.notes:
            log.warning("%s: %s", label, warning)
        self._print_json(record)

    def add_exclusion(self, file: ExcludedInput) -> None:
        """Report an excluded file once, however many scans list it."""
        if file not in self._excluded:
            self._excluded.add(file)
            log.info("%s", file)
            self._print_json(JobRecord([str(file.path)], "", "left_out", reason=str(file.reason)))

    def has_failed(self, job: Job) -> bool:
        """Return whether the job's latest attempt in this process failed."""
        record = self._records.get(_get_job_key(job))
        return record is not None and record.status == "failed"

    def list_outputs(self) -> list[Path]:
        """Return the outputs that were written or were up to date."""
        return [key.output for key, record in self._records.items() if record.status != "failed"]

    def log_summary(self) -> bool:
        """Log the count of each status, unless there is exactly one job. Return whether no job failed."""
        counts = Counter(record.status for record in self._records.values())
        if len(self._records) != 1:
            excluded = f", {len(self._excluded)} excluded" if self._excluded else ""
            log.info("%d done, %d skipped, %d failed%s", counts["done"], counts["skipped"], counts["failed"], excluded)
            for record in self._records.values():
                if record.status == "failed":
                    log.info("  failed: %s", record.input[0])
        return not counts["failed"]

    def _print_json(self, record: JobRecord) -> None:
        if self._as_json:
            print(json.dumps(asdict(record)), flush=True)


def _format_scalar_estimates(estimates: dict[str, object]) -> Iterator[str]:
    for name, value in estimates.items():
        label = name.replace("_", " ")
        if isinstance(value, float):
            yield f"{label} {value:.4g}"
        elif isinstance(value, str | int):
            yield f"{label} {value}"


@contextlib.contextmanager
def show_progress_bar(job_count: int) -> Iterator[Callable[[Job], ProgressCallback]]:
    """Show a bar if stderr is a terminal. Yield a factory of per-job progress callbacks."""
    fractions: dict[Job, float] = defaultdict(float)
    with tqdm(total=job_count, bar_format=_BAR_FORMAT, disable=None, leave=False, delay=_BAR_DELAY_SECONDS) as bar:

        def advance_bar(job: Job, increment: float) -> None:
            increment = max(0.0, min(increment, _MAX_JOB_FRACTION - fractions[job]))
            fractions[job] += increment
            bar.update(increment)

        yield lambda job: partial(advance_bar, job)
