"""One jvs-infer invocation: plans the jobs, runs them once or in a watch loop, and writes the batch summaries."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jvs.runtime.batch.cluster import ClusterRunner
from jvs.runtime.batch.inputs import find_inputs, is_star_file
from jvs.runtime.batch.jobs import Job
from jvs.runtime.batch.plan import BatchPlan, OutputConfig
from jvs.runtime.batch.previews import write_contact_sheet
from jvs.runtime.batch.relion import TomogramTable
from jvs.runtime.batch.report import BatchReport, show_progress_bar
from jvs.runtime.batch.runner import JobRunner, LocalRunner, ModelConfig
from jvs.runtime.batch.scan import suggest_project_pattern
from jvs.runtime.batch.watch import InputWatcher
from jvs.runtime.errors import JvsError, UsageError, format_error

log = logging.getLogger("jvs")
_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class BatchConfig:
    inputs: tuple[str, ...]
    even: tuple[Path, ...]
    odd: tuple[Path, ...]
    output: OutputConfig
    model: ModelConfig
    shard: tuple[int, int] | None = None
    """The zero-based shard index, and the shard count."""
    scheduler: str | None = None
    settle_seconds: float | None = None
    """If set, watch the inputs, and process each one after it has been unchanged for this long."""
    as_json: bool = False

    def __post_init__(self) -> None:
        if self.star_path and (len(self.inputs) > 1 or self.even or self.odd):
            raise UsageError("a STAR file must be the only input")
        if self.star_path and (self.output.is_file or self.output.suffix not in (None, ".mrc")):
            raise UsageError("with a STAR file, -o must be a directory and --format must be mrc")
        if self.settle_seconds is not None and self.output.is_file:
            raise UsageError("with --watch, -o must be a directory")

    @property
    def star_path(self) -> Path | None:
        return next(map(Path, filter(is_star_file, self.inputs)), None)


def run_batch(config: BatchConfig) -> bool:
    """Return whether every input succeeded."""
    runner: JobRunner
    if config.scheduler:
        runner = ClusterRunner(config.model, config.output.options, config.scheduler)
    else:
        runner = LocalRunner(config.model, config.output.options)
    batch = _Batch(replace(config, output=replace(config.output, stem_suffix=runner.task.output_stem_suffix)), runner)
    with contextlib.closing(runner):
        if config.settle_seconds is None:
            batch.run_once()
        else:
            with contextlib.suppress(KeyboardInterrupt):
                batch.watch_inputs(InputWatcher(config.settle_seconds))
    return batch.report.log_summary()


class _Batch:
    def __init__(self, config: BatchConfig, runner: JobRunner) -> None:
        self.config, self.runner = config, runner
        self.report = BatchReport(config.as_json)
        self.all_jobs: list[Job] = []
        """The jobs of all shards, from the latest scan."""
        self.table: TomogramTable | None = None

    def run_once(self) -> None:
        jobs = self._list_jobs()
        if not self.all_jobs:
            arguments = self.config.inputs if self.runner.task.supports_halves else ()
            hints = map(suggest_project_pattern, map(Path, arguments))
            raise JvsError(f"no volumes to denoise: every input file was excluded{next(filter(None, hints), '')}")
        self._run_jobs(jobs)
        self._write_summaries()

    def watch_inputs(self, watcher: InputWatcher) -> None:
        """Poll until interrupted. File errors, such as a deleted input or a full disk, do not end the loop."""
        log.info("watching for inputs; stop with Ctrl-C")
        has_stale_summaries = False
        while True:
            ready_jobs = []
            with _warn_on_error(watcher):
                ready_jobs = watcher.select_ready_jobs(self._list_jobs())
            if ready_jobs:
                self._run_jobs(ready_jobs)
                has_stale_summaries = True
            for job in filter(self.report.has_failed, ready_jobs):
                watcher.schedule_retry(job)
            if has_stale_summaries:
                with _warn_on_error(watcher):
                    self._write_summaries()
                    has_stale_summaries = False
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _list_jobs(self) -> list[Job]:
        """Return this shard's jobs, and report its excluded files."""
        config, task = self.config, self.runner.task
        if config.star_path:
            plan = self._plan_table(config.star_path)
        else:
            selection = find_inputs(
                config.inputs,
                config.even,
                config.odd,
                is_tomogram=task.supports_halves,
                include_images=task.has_2d_input,
            )
            plan = config.output.plan_batch(selection)
        self.all_jobs = plan.jobs
        if config.shard:
            plan = plan.select_shard(*config.shard)
        for file in plan.excluded:
            self.report.add_exclusion(file)
        return plan.jobs

    def _plan_table(self, star_path: Path) -> BatchPlan:
        if not self.runner.task.supports_halves:
            raise UsageError("a STAR file lists tomograms, but --model is not a tomogram model")
        output, directory = self.config.output, self._get_table_directory(star_path)
        table = TomogramTable(star_path)
        table.check_writable(directory, output.overwrite)
        plan = BatchPlan(output.create_jobs(list(zip(table.list_sources(), table.list_outputs(directory)))))
        self.table = table
        return plan

    def _get_table_directory(self, star_path: Path) -> Path:
        return self.config.output.path or star_path.with_name(f"{star_path.stem}_{self.config.output.stem_suffix}")

    def _run_jobs(self, jobs: list[Job]) -> None:
        with show_progress_bar(len(jobs)) as make_callback:
            for job, record in self.runner.run_jobs(jobs, make_callback):
                make_callback(job)(1.0)
                self.report.add_record(job, record)

    def _write_summaries(self) -> None:
        """Write the output STAR file and the contact sheet, where they apply."""
        config, report, jobs = self.config, self.report, self.all_jobs
        if self.table:
            paths = [None if job.source.error_message or report.has_failed(job) else job.output for job in jobs]
            self.table.write_table(self._get_table_directory(self.table.path), paths, config.output.overwrite)
        outputs = report.list_outputs()
        is_batch = len(jobs) > 1 or config.settle_seconds is not None
        if config.model.preview and outputs and is_batch:
            write_contact_sheet(outputs, self._get_contact_sheet_path(outputs), config.output.overwrite)

    def _get_contact_sheet_path(self, outputs: list[Path]) -> Path:
        """Use the common ancestor of `outputs` or, without -o, the directory of the first one."""
        directory, shard = min(outputs).parent, self.config.shard
        if self.config.output.path:
            directory = Path(os.path.commonpath([output.parent for output in outputs]))
        return directory / (f"contact_sheet_{shard[0]}.png" if shard else "contact_sheet.png")


@contextlib.contextmanager
def _warn_on_error(watcher: InputWatcher) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, JvsError) as error:
        watcher.warn_once(format_error(error))
