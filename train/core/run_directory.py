"""A run directory: the configuration, the best weights, and the state for resuming. Nothing is pickled."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
from torch import Tensor

from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.models.file import RUN_MODEL_FILENAME
from jvs.runtime.results.atomic import write_bytes
from jvs.train.core.lock import TrainerLock
from jvs.train.core.run_config import FORMAT_VERSION, RunConfig

CheckpointName = Literal["start", "best", "last"]
ArtifactWriters = Mapping[str, Callable[[Path], None]]
"""The function that writes each of a run's artifacts, by file name."""
INITIAL_CHECKPOINT_FILENAME = "start.safetensors"
_SUMMARY_FILENAME, _COMPARISON_FILENAME = "verdict.txt", "comparison.png"
_CHECKPOINT_FILENAMES = (INITIAL_CHECKPOINT_FILENAME, "best.safetensors", "last.safetensors")
_OUTPUTS = (
    *_CHECKPOINT_FILENAMES,
    "loss.png",
    "preview.png",
    RUN_MODEL_FILENAME,
    _SUMMARY_FILENAME,
    _COMPARISON_FILENAME,
)


class RunDirectory:
    """Reads a stored run of any supported format version. Write to it only inside `lock_for_training`."""

    def __init__(self, path: Path) -> None:
        self.path, self.model_file, self._config_file = path, path / RUN_MODEL_FILENAME, path / "run.json"
        self.summary_file, self.comparison_file = path / _SUMMARY_FILENAME, path / _COMPARISON_FILENAME
        self._lock = TrainerLock(path)

    @property
    def has_config(self) -> bool:
        return self._config_file.exists()

    def check_no_overwrite(self, resume: bool, artifact_names: Iterable[str] = ()) -> None:
        """Raise JvsError if training would overwrite any file, other than those of the run being resumed."""
        if self.path.exists() and not self.path.is_dir():
            raise JvsError(f"{self.path} is a file; a run needs a directory")
        if self.has_config and not resume:
            raise JvsError(f"{self.path} contains a run; pass --resume to continue it, or choose another directory")
        if not self.has_config and any(os.path.lexists(self.path / name) for name in (*_OUTPUTS, *artifact_names)):
            raise JvsError(f"{self.path} contains files that a run would replace; choose another directory")

    @contextlib.contextmanager
    def lock_for_training(self, config: RunConfig, resume: bool, writers: ArtifactWriters) -> Iterator[None]:
        """Lock the directory and write `config`, which must equal the configuration of any existing run."""
        config = replace(config, directory=os.path.realpath(self.path))
        with self._lock.hold_lock():
            self.check_no_overwrite(resume, writers)
            # Format 1 omits some fields. The values assumed for them must be neither compared nor stored.
            is_current_format = config.format == FORMAT_VERSION
            if self.has_config and is_current_format:
                self._check_config_unchanged(config)
            self._lock.take_ownership()
            if is_current_format:
                write_bytes(self._config_file, config.to_json().encode())
            for name, write_artifact in writers.items():
                if not (self.path / name).exists():
                    write_artifact(self.path / name)
            yield

    def _check_config_unchanged(self, config: RunConfig) -> None:
        serialised = RunConfig.from_fields(json.loads(config.to_json()))  # JSON converts tuples to lists
        if changed := self.read_config().list_differences(serialised):
            raise JvsError(f"cannot resume {self.path} with different {' and '.join(changed)}; use --init instead")

    def read_config(self) -> RunConfig:
        try:
            stored = json.loads(self._config_file.read_bytes())
            if stored["format"] > FORMAT_VERSION:
                raise JvsError(f"{self.path} has run format {stored['format']}; upgrade jvs-denoise to read it")
            return RunConfig.from_fields(stored)
        except (FileNotFoundError, NotADirectoryError):
            raise JvsError(f"{self.path} is not a run directory: it has no run.json") from None
        except (KeyError, TypeError, ValueError, UsageError) as error:
            raise JvsError(f"{self._config_file} is corrupt ({error})") from None

    def has_checkpoint(self, name: CheckpointName) -> bool:
        return self._get_checkpoint_path(name).exists()

    def save_checkpoint(self, name: CheckpointName, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        """Replace a checkpoint atomically. `metadata` is stored in its header as JSON."""
        self._lock.check_ownership()
        cpu_tensors = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        write_bytes(self._get_checkpoint_path(name), safetensors.torch.save(cpu_tensors, {"jvs": json.dumps(metadata)}))

    def load_checkpoint(self, name: CheckpointName) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return a checkpoint's tensors and metadata."""
        path = self._get_checkpoint_path(name)
        if not path.exists():
            raise JvsError(f"{self.path} has no {name} checkpoint yet")
        try:
            with safetensors.safe_open(path, "pt") as stored:
                names = stored.keys()
                return {key: stored.get_tensor(key) for key in names}, json.loads(stored.metadata()["jvs"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise JvsError(f"{path} is corrupt ({error})") from None

    def _get_checkpoint_path(self, name: CheckpointName) -> Path:
        return self.path / f"{name}.safetensors"
