"""Registry of the trainable tasks, used to load the trained network of any run."""

from pathlib import Path

from jvs.runtime.errors import JvsError
from jvs.train.core.network import Network
from jvs.train.core.run_directory import RunDirectory
from jvs.train.core.training import TrainingTask
from jvs.train.core.weights import StoredNetwork
from jvs.train.lightfield.training import LightfieldTraining
from jvs.train.tomogram.training import TomogramTraining

_TASK_CLASSES: dict[str, type[TrainingTask]] = {cls.task: cls for cls in (TomogramTraining, LightfieldTraining)}


def load_training_task(run: RunDirectory) -> TrainingTask:
    """Return the task that created `run`, with the run's artifacts loaded and no flags set."""
    task = run.read_config().task
    if task not in _TASK_CLASSES:
        raise JvsError(f"{run.path} has task {task!r}, which this version does not support; upgrade jvs-denoise")
    return _TASK_CLASSES[task].from_run(run)


def load_run(path: Path) -> Network:
    """Return the run's network with the weights of its best checkpoint."""
    build_network = load_training_task(RunDirectory(path)).build_network
    return StoredNetwork.read(path).restore_network(build_network)
