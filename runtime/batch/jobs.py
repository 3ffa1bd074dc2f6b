"""File-to-file inference. Each output carries a provenance tag, and is written atomically."""

import contextlib
import functools
import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from jvs.runtime import volumes
from jvs.runtime.batch.inputs import pair_explicit_halves
from jvs.runtime.batch.records import JobRecord, JobStatus
from jvs.runtime.batch.sources import Source
from jvs.runtime.batch.tilt_stack_detection import is_tilt_stack
from jvs.runtime.errors import JvsError
from jvs.runtime.model import Model, ProgressCallback
from jvs.runtime.results import atomic, naming, provenance_tags
from jvs.runtime.results.atomic import PathLike
from jvs.runtime.results.data_provenance import DataProvenance, hash_volume
from jvs.runtime.results.labels import format_output_label
from jvs.runtime.results.overwrite_policy import OutputTarget
from jvs.runtime.settings import Options
from jvs.runtime.volumes.base import OutputSpec, Volume

log = logging.getLogger("jvs")


@dataclass(frozen=True)
class Job:
    """One source and its output path and options. `OutputTarget` documents the last three fields."""

    source: Source
    output: Path
    options: Options = field(default_factory=Options)
    overwrite: bool = False
    is_explicit_output: bool = True
    protected_files: tuple[Path, ...] = ()

    def make_record(self, status: JobStatus, error_message: str | None = None) -> JobRecord:
        files = self.source.files or [self.source.name]
        return JobRecord(list(map(str, files)), str(self.output), status, error=error_message)


def denoise_file(
    source: PathLike,
    output: PathLike | None = None,
    *,
    model: Model | PathLike | None = None,
    restore: bool = False,
    odd: PathLike | None = None,
    strength: float = 1.0,
    offset: float | None = None,
    contrast: str = "auto",
    beam_axis: str = "auto",
    tilt_axis: str = "auto",
    voxel_size: float | None = None,
    float16: bool = False,
    overwrite: bool = False,
) -> JobRecord:
    """Denoise a tomogram, or reconstruct a view stack. With `odd`, `source` is the even half.

    `Model.load` documents `restore`, and `Model.run` the parameters after `odd`. Outputs are named, skipped and
    overwritten as by `jvs-infer`. Raises `JvsError` for invalid input or `OSError` for an I/O error, leaving no output.
    """
    options = Options(strength, offset, float16, contrast, beam_axis, tilt_axis, voxel_size)
    with contextlib.ExitStack() as stack:
        if not isinstance(model, Model):
            model = stack.enter_context(Model.load(model, restore=restore))
        elif restore:
            model.metadata.require_restoration_model()
        if odd is None:
            job_source = Source(Path(source), (Path(source),))
        else:
            (job_source,) = pair_explicit_halves([Path(source)], [Path(odd)], model.task.supports_halves)
        if output is None:
            path = naming.get_default_output_path(job_source.name, model.task.output_stem_suffix)
        else:
            path = Path(output)
        record = run_job(model, Job(job_source, path, options, overwrite, is_explicit_output=output is not None))
    for warning in record.notes:
        log.warning("%s: %s", job_source.label, warning)
    return record


def run_job(model: Model, job: Job, progress: ProgressCallback | None = None) -> JobRecord:
    """Write `job.output`, unless it is up to date. Raises the same errors as `denoise_file`."""
    start_time, source = time.perf_counter(), job.source
    if source.error_message:
        raise JvsError(source.error_message)
    volumes.validate_output_suffix(job.output)
    input_fingerprint = provenance_tags.compute_fingerprint(source.files)
    tag = provenance_tags.create_provenance_tag(
        source.name, job.output, input_fingerprint, model.fingerprint, job.options
    )
    protected, has_same_voxels = _list_protected_files(model, job), functools.partial(_has_same_voxels, job)
    restores = model.metadata.restores
    output = OutputTarget(job.output, tag, protected, job.is_explicit_output, job.overwrite, restores, has_same_voxels)

    # Skipping takes no lock, so that it is fast and works in a read-only directory.
    if not atomic.has_lock_file(job.output) and not output.is_write_required():
        return job.make_record("skipped")
    with atomic.lock_output(job.output, model.cancelled):
        if not output.is_write_required():  # another process may have written it during the wait for the lock
            return job.make_record("skipped")
        with source.open(job.output.parent) as volume, atomic.stage_output(job.output) as temporary_path:
            record = _write_output(model, job, volume, tag, temporary_path, progress)
            has_input_files = all(file.exists() for file in source.files)
            if has_input_files and provenance_tags.compute_fingerprint(source.files) != input_fingerprint:
                raise JvsError("the input changed while it was being read")
            output.is_write_required()  # raises if the output was edited or created during inference
    if model.task.supports_halves and any(map(is_tilt_stack, source.files)):
        record.notes.append("the input appears to be a tilt stack, but was denoised as a tomogram")
    record.seconds = round(time.perf_counter() - start_time, 3)
    return record


def _list_protected_files(model: Model, job: Job) -> tuple[Path, ...]:
    """Include a tilt stack at an automatically chosen output path, since raw data cannot be regenerated."""
    protected = (*job.source.protected_files, *job.protected_files)
    may_be_raw = model.task.supports_halves and not job.is_explicit_output and os.path.isfile(job.output)
    if may_be_raw and volumes.read_provenance_tag(job.output) is None and is_tilt_stack(job.output):
        return (*protected, job.output)
    return protected


def _has_same_voxels(job: Job) -> bool:
    """Compare a sample of the source's voxels with the hashes in the existing output, if it stores any."""
    provenance = provenance_tags.read_data_provenance(job.output)
    if provenance is None:
        return True
    with job.source.open() as volume:
        return provenance.input_hashes == tuple(map(hash_volume, volume.parts))


def _write_output(
    model: Model, job: Job, volume: Volume, tag: bytes, temporary_path: Path, progress: ProgressCallback | None
) -> JobRecord:
    input_volume, volume = volume, model.task.prepare_input(volume, job.options)
    shape, geometry = model.task.get_output_shape(volume), model.task.get_output_geometry(volume)
    if volume.reader_bytes:  # raises if the memory budget is too small, before any data are decoded
        model.select_tile_shape(volume.get_frame(0).shape, reader_bytes=volume.reader_bytes)
    tag += DataProvenance.from_input(model.metadata, input_volume).to_bytes()
    label = format_output_label(model.metadata, model.name)
    spec = OutputSpec(shape, volume.frame_count, geometry, job.options.float16, tag, label)
    with volumes.create_volume_writer(job.output, temporary_path, spec) as writer:
        summary = model.stream_volume(volume, writer, job.options, progress)
        writer.finalise_output()
    record = job.make_record("done")
    record.shape, record.backend = spec.series_shape, model.backend.description
    record.tile, record.findings = summary.tile_shape, summary.estimates
    record.notes = [*model.task.get_voxel_size_warnings(volume), *summary.warnings]
    return record
