"""Reads a run directory's PSF, and checks it against the PSF that is passed when the run is resumed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jvs.runtime.errors import JvsError
from jvs.train.core.digests import compute_array_digest
from jvs.train.core.resume import make_mismatch_error
from jvs.train.core.run_config import RunConfig
from jvs.train.core.run_directory import RunDirectory
from jvs.train.lightfield.psf import PSF_FILENAME, Psf, read_unmodified_psf


def get_subdivisions(architecture: Mapping[str, Any]) -> int:
    """Return the voxels per lenslet of a network for raw frames, which is the `view_bin_size` of its PSF."""
    return 2 if architecture.get("subdivided") else 1


def read_run_psf(run: RunDirectory, config: RunConfig) -> Psf:
    path = run.path / PSF_FILENAME
    psf, expected_digest = read_unmodified_psf(path), config.artifacts.get(PSF_FILENAME)
    if expected_digest and expected_digest != compute_array_digest(psf.kernels):
        raise JvsError(f"{path} is no longer the PSF that the run was trained with (digest mismatch)")
    return replace(psf, view_bin_size=get_subdivisions(config.architecture))


def resolve_resumed_psf(psf: Psf | None, flag: str, run: RunDirectory, config: RunConfig) -> Psf:
    """Return the run's PSF. Raise JvsError if `psf`, which the option `flag` gave, differs from it."""
    if psf and not (run.path / PSF_FILENAME).exists():  # The option can restore a missing file.
        if config.artifacts.get(PSF_FILENAME) in (None, compute_array_digest(psf.kernels)):
            return psf
        raise make_mismatch_error(flag, "the PSF's digest differs from the run's")
    stored_psf = read_run_psf(run, config)
    if psf is None:
        return stored_psf
    if not psf.is_close_to(stored_psf):
        raise make_mismatch_error(flag, f"the PSF differs from the run's {PSF_FILENAME}")
    return replace(stored_psf, source_paths=psf.source_paths)
