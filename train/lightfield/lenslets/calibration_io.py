"""Writes and reads the lenslet calibration of a run directory."""

import hashlib
import json

from jvs.runtime.errors import JvsError
from jvs.runtime.results.atomic import write_bytes
from jvs.runtime.tasks.lightfield.lenslets import LensletArray
from jvs.train.core.resume import make_mismatch_error
from jvs.train.core.run_config import RunConfig
from jvs.train.core.run_directory import RunDirectory
from jvs.train.core.training import RunArtifact

LENSLETS_FILENAME, GRID_FIGURE_FILENAME = "lenslets.json", "grid.png"


def create_lenslet_artifact(lenslets: LensletArray) -> RunArtifact:
    content = json.dumps(lenslets.to_dict()).encode()
    return RunArtifact(hashlib.sha256(content).hexdigest(), lambda path: write_bytes(path, content))


def read_run_lenslets(run: RunDirectory) -> LensletArray | None:
    """Return None if the run was trained on views."""
    path, expected_digest = run.path / LENSLETS_FILENAME, run.read_config().artifacts.get(LENSLETS_FILENAME)
    if expected_digest is None:
        return None
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != expected_digest:
        raise JvsError(f"{path} is no longer the calibration that the run was trained with (digest mismatch)")
    return LensletArray.from_dict(json.loads(content))


def resolve_resumed_lenslets(
    lenslets: LensletArray | None, run: RunDirectory, config: RunConfig
) -> LensletArray | None:
    """Return the run's calibration. Raise JvsError if `lenslets` differs from it by more than rounding."""
    if lenslets and create_lenslet_artifact(lenslets).digest == config.artifacts.get(LENSLETS_FILENAME):
        return lenslets  # This can restore a missing file.
    stored_lenslets = read_run_lenslets(run)
    if lenslets and not (stored_lenslets and stored_lenslets.is_close_to(lenslets)):
        raise make_mismatch_error("--flat or --optics", "the calibration differs from the run's")
    return stored_lenslets
