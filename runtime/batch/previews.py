"""Writes a PNG preview per output and a contact sheet per batch. Pillow is imported only on first use."""

import logging
from pathlib import Path

from jvs.runtime.batch.jobs import Job
from jvs.runtime.batch.records import JobRecord
from jvs.runtime.errors import JvsError, format_error
from jvs.runtime.results.atomic import reject_existing_output
from jvs.runtime.results.naming import get_preview_path
from jvs.runtime.tasks.base import Task
from jvs.runtime.volumes import open_volume

log = logging.getLogger("jvs")
_THUMBNAIL_EDGE_LENGTH = 360
_MAX_THUMBNAILS = 1024
"""A grid of 32 × 32 thumbnails is the largest that image viewers open."""


def write_preview(job: Job, record: JobRecord, task: Task) -> None:
    """Write the preview of `job.output`, unless it is up to date. A failure only adds a warning to `record`."""
    from jvs.runtime.results import preview

    path = get_preview_path(job.output)
    try:
        if record.status == "skipped" and preview.is_generated_preview(path) and _is_newer(path, job.output):
            return
        reject_existing_output(path, job.overwrite or preview.has_valid_checksum(path))
        with open_volume(job.output, path.parent) as result:
            task.draw_preview(lambda: job.source.open(path.parent), job.output.name, result, path)
    except (JvsError, OSError) as error:
        record.notes.append(f"no preview: {format_error(error)}")


def write_contact_sheet(outputs: list[Path], path: Path, overwrite: bool) -> None:
    """Combine the previews of `outputs`, sorted by path, into one image. A failure only logs a warning."""
    from jvs.runtime.results import preview

    try:
        reject_existing_output(path, overwrite or preview.has_valid_checksum(path))
        panels = [
            (output.name, preview.load_thumbnail(get_preview_path(output), _THUMBNAIL_EDGE_LENGTH))
            for output in sorted(outputs)[:_MAX_THUMBNAILS]
            if preview.is_generated_preview(get_preview_path(output))
        ]
        if panels:
            preview.save_contact_sheet(panels, path)
            log.info("contact sheet: %s", path)
    except (JvsError, OSError) as error:
        log.warning("no contact sheet: %s", format_error(error))


def _is_newer(path: Path, reference: Path) -> bool:
    return path.stat().st_mtime_ns >= reference.stat().st_mtime_ns
