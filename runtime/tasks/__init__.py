"""Task-specific preprocessing and validation. To add a task, add a subpackage and an entry in `TASKS`."""

from jvs.runtime.errors import JvsError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.tasks.base import Task
from jvs.runtime.tasks.lightfield.task import LightfieldTask
from jvs.runtime.tasks.tomogram.task import TomogramTask

TASKS: dict[str, type[Task]] = {"tomogram": TomogramTask, "lightfield": LightfieldTask}


def get_task(metadata: ModelMetadata) -> Task:
    if metadata.task not in TASKS:
        raise JvsError(f"the model's task, {metadata.task!r}, is unknown to this release; upgrade jvs-denoise")
    return TASKS[metadata.task](metadata)
