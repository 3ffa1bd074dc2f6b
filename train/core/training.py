"""The interface between `fit` and a task. A new task is a sibling package of `tomogram` with one `TrainingTask`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import UsageError
from jvs.train.core.devices import DistributedContext
from jvs.train.core.inputs import OpenInput
from jvs.train.core.network import Network
from jvs.train.core.objective import Objective
from jvs.train.core.optimiser import Schedule
from jvs.train.core.options import RunOptions
from jvs.train.core.run_config import RunConfig
from jvs.train.core.run_directory import RunDirectory


@dataclass(frozen=True)
class TaskDefaults:
    """The fields of a new `RunConfig` that the task determines."""

    method: str
    schedule: Schedule
    """Has the method's default learning rate, which `--rate` overrides."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    voxel_size: tuple[float, ...] | None = None


@dataclass(frozen=True)
class RunArtifact:
    """A file stored in the run directory, because its network cannot be rebuilt without it."""

    digest: str
    save: Callable[[Path], None]


class TrainingTask(ABC):
    """One task's training logic, with the user's input files and flags. An omitted flag is None."""

    task: ClassVar[str]
    default_minutes: ClassVar[float]

    @classmethod
    @abstractmethod
    def from_run(cls, run: RunDirectory) -> Self:
        """Return the task with no flags, and with the artifacts of `run` that `build_network` needs."""

    def apply_calibration(self, options: RunOptions) -> Self:
        """Return a copy with whatever the task must compute from its files before it can build a network."""
        return self

    @abstractmethod
    def get_architecture_flags(self) -> dict[str, object]:
        """Return the flags that configure a new network, and therefore conflict with stored weights."""

    @abstractmethod
    def resolve_resumed_flags(self, config: RunConfig, run: RunDirectory) -> Self:
        """Return a copy whose omitted flags have the run's recorded values. Raise JvsError for any that differ."""

    def get_default_weights_path(self) -> Path | None:
        """Return the path of the initial weights used without `--init`, or None for random initialisation."""
        return None

    @abstractmethod
    def build_network(self, architecture: Mapping[str, Any] | None = None) -> Network:
        """Return an untrained network of `architecture`, or by default the architecture that the flags select."""

    @abstractmethod
    def validate_flags(self, network: Network) -> None:
        """Raise UsageError for any flag that has no effect on training `network`."""

    @abstractmethod
    def find_sources(self, config: RunConfig | None) -> list[Source]:
        """Return the volumes specified by the user, if any. `config` is None unless a run is being resumed."""

    def get_mask_files(self) -> Sequence[Path]:
        """Return no mask, one for all inputs, or one per input."""
        return ()

    def get_auxiliary_files(self) -> Sequence[Path]:
        """Return the files to exclude from the inputs, even if an input directory or pattern matches them."""
        return self.get_mask_files()

    def get_artifacts(self) -> dict[str, RunArtifact]:
        """Return the files to store in the run directory, by file name."""
        return {}

    def get_metadata_fields(self, config: RunConfig) -> dict[str, Any]:
        """Return the model metadata fields that the network does not declare."""
        return {}

    @abstractmethod
    def resolve_defaults(self, network: Network, inputs: list[OpenInput], from_scratch: bool) -> TaskDefaults:
        """Choose the values that the flags omit, for a run that has no complete configuration yet."""

    def needs_initial_weights(self, config: RunConfig) -> bool:
        """Return whether `create_objective` needs the initial weights on resume, too."""
        return False

    @abstractmethod
    def create_objective(
        self, config: RunConfig, network: Network, inputs: list[OpenInput], context: DistributedContext
    ) -> Objective:
        """Return the objective that `config` describes."""

    def summarise_validation(self, run: RunDirectory, inputs: list[OpenInput]) -> list[str]:
        """Return a few sentences for the user about `run.model_file`, which has already been exported."""
        step = run.load_checkpoint("best")[1]["step"]
        return [f"{run.model_file} holds the weights of step {step}, which had the lowest validation loss."]


def reject_flags(flags: Mapping[str, object], reason: str) -> None:
    """Raise UsageError with `reason` if any of `flags` is not None."""
    for flag, value in flags.items():
        if value is not None:
            raise UsageError(f"{flag} {reason}")
