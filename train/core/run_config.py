"""The configuration that defines a run, stored in its directory as run.json.

A new task or setting needs no new format version: add it to `settings`, with a default that matches stored runs.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from jvs.runtime.errors import UsageError
from jvs.runtime.models.metadata import TrainingInputs
from jvs.runtime.stored_keys import StoredKeys
from jvs.train.core.optimiser import Schedule

FORMAT_VERSION = 2
_STORED_KEYS = StoredKeys(
    initial_weights="start",
    pretraining_inputs="inherited",
    excluded_files="set_aside",
    artifacts="attachments",
    directory="folder",
)
_STORED_SCHEDULE_KEYS = StoredKeys(learning_rate="rate", decay_factor="drop")


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit is reached first. With only `steps`, a CPU run is exactly reproducible."""

    minutes: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.minutes, self.steps) if limit is not None]
        if not limits or not all(0 < limit < math.inf for limit in limits):
            raise UsageError(f"training needs positive --minutes or --steps, got {self.minutes} and {self.steps}")

    def get_progress_fraction(self, step: int, seconds: float) -> float:
        """Return the fraction of the budget used after `step` steps and `seconds` of training."""
        return max(step / (self.steps or math.inf), seconds / 60 / (self.minutes or math.inf))


@dataclass(frozen=True)
class FileRecord:
    """A file that a run depends on. Equality compares the content digest and ignores the path."""

    path: str = field(compare=False)
    """The path from which it was last read."""
    digest: str | None
    """None in format 1, which stores only file names."""


@dataclass(frozen=True)
class InputRecord:
    """One volume, or its even and odd halves, with the mask that restricts training on it."""

    files: tuple[FileRecord, ...]
    mask: FileRecord | None = None


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Equality means that two configurations define the same run. It ignores the budget and all file paths."""

    task: str
    method: str
    architecture: Mapping[str, Any]
    """The network's `name` and its constructor's arguments."""
    budget: Budget = field(compare=False)
    schedule: Schedule | None
    """None in format 1, which does not store it."""
    seed: int = 0
    initial_weights: FileRecord | None = None
    """The run or model file that supplied the initial weights; None for random initialisation."""
    pretraining_inputs: TrainingInputs = field(default=(), compare=False)
    """The volumes on which the initial weights were trained."""
    inputs: tuple[InputRecord, ...] = ()
    excluded_files: tuple[str, ...] = field(default=(), compare=False)
    """The names of auxiliary files, such as masks, that matched the input patterns and will match again on resume."""
    artifacts: Mapping[str, str] = field(default_factory=dict)
    """The digest of each file that the task stores in the run directory, such as the PSF, by file name."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Task-specific settings, keyed by flag name."""
    voxel_size: tuple[float, ...] | None = None
    """(Z, Y, X) in ångström: of the training tomograms, or of a light-field result."""
    directory: str = field(default="", compare=False)
    """The run directory when the paths were recorded, used to find files that moved together with the run."""
    format: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        types = {
            "task": str,
            "method": str,
            "architecture": Mapping,
            "settings": Mapping,
            "seed": int,
            "directory": str,
        }
        for name, expected_type in types.items():
            if not isinstance(getattr(self, name), expected_type):
                raise TypeError(f"{name} must be of type {expected_type.__name__}")
        if self.schedule is None and self.format != 1:
            raise ValueError("schedule is missing")

    @property
    def training_inputs(self) -> TrainingInputs:
        """The digests of all volumes on which the weights were trained, for the model metadata."""
        digests = (tuple(file.digest for file in record.files) for record in self.inputs)
        return tuple(dict.fromkeys((*self.pretraining_inputs, *digests)))

    def list_differences(self, other: Self) -> list[str]:
        """Return the stored keys of the compared fields that differ in `other`."""
        names = (each.name for each in fields(self) if each.compare)
        changed = (name for name in names if getattr(self, name) != getattr(other, name))
        return list(_STORED_KEYS.encode_fields(dict.fromkeys(changed)))

    def to_json(self) -> str:
        values = {"format": self.format, **asdict(self)}
        values["schedule"] = values["schedule"] and _STORED_SCHEDULE_KEYS.encode_fields(values["schedule"])
        return json.dumps(_STORED_KEYS.encode_fields(values), indent=2) + "\n"

    @classmethod
    def from_fields(cls, stored: Mapping[str, Any]) -> Self:
        """Parse a stored run.json of any supported format version. Raises KeyError, TypeError or ValueError."""
        if stored["format"] == 1:
            stored = _convert_format_1(stored)
        schedule, voxel_size = stored["schedule"], stored["voxel_size"]
        if schedule:
            schedule = Schedule(**{**_STORED_SCHEDULE_KEYS.decode_keys(schedule), "betas": tuple(schedule["betas"])})
        converted = {
            "budget": Budget(**stored["budget"]),
            "schedule": schedule,
            "start": _parse_file_record(stored["start"]),
            "inherited": tuple(map(tuple, stored.get("inherited", ()))),
            "inputs": tuple(_parse_input_record(each) for each in stored["inputs"]),
            "set_aside": tuple(stored.get("set_aside", ())),
            "voxel_size": voxel_size and tuple(map(float, voxel_size)),
        }
        return cls(**_STORED_KEYS.decode_keys({**stored, **converted}))


def _parse_file_record(stored: Mapping[str, Any] | None) -> FileRecord | None:
    return None if stored is None else FileRecord(**stored)


def _parse_input_record(stored: Mapping[str, Any]) -> InputRecord:
    return InputRecord(tuple(FileRecord(**file) for file in stored["files"]), _parse_file_record(stored["mask"]))


def _convert_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what format 1 omits: schedule, initial weights and masks, and for pretraining the budget and inputs."""
    task, names, settings = "tomogram", stored.get("inputs", []), {}
    if stored["architecture"]["name"] in ("unrolled", "v2v3d"):
        task, settings = "lightfield", {"offset": stored.get("offset")}
        names = names[:-1]  # the last entry describes the PSF
    return {
        "format": 1,
        "task": task,
        "method": stored.get("method", "unknown"),
        "architecture": stored["architecture"],
        "budget": stored.get("budget", {"steps": 1}),
        "schedule": None,
        "seed": stored.get("seed", 0),
        "start": None,
        "inputs": [{"files": [{"path": name, "digest": None}], "mask": None} for name in names],
        "settings": settings,
        "voxel_size": stored.get("voxel_size"),
    }
