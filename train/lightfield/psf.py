"""Reads, centres and normalises light-field point spread functions, (views, Z, Y, X)."""

import logging
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from jvs.runtime.arrays import Array, format_shape
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes import open_volume_with_error_context, split_name
from jvs.runtime.volumes.sampling import compute_finite_range

log = logging.getLogger("jvs")
PSF_FILENAME = "psf.tif"
"""The name of the PSF file in a run directory."""
_DEFAULT_ASPECT = 3.0
_NOISE_FLOOR = 0.02
"""Relative to a plane's peak. The noise floor of a measured PSF would bias every centroid towards the centre."""
_CROP_THRESHOLD = 1e-3
"""Relative to the PSF's peak. Kernels are cropped to the pixels that exceed it in any view and at any depth."""
_ROUND_UP_THRESHOLD = 0.49
"""An optical axis halfway between two pixels rounds up, regardless of floating-point error."""
_RENORMALISATION_TOLERANCE = 1e-5
"""The largest difference that `Psf.is_close_to` accepts, relative to the PSF's peak."""


@dataclass(frozen=True)
class Psf:
    kernels: Array
    """Square and of odd size, with the optical axis at the centre. A uniform volume projects to its own value."""
    voxel_size: tuple[float, ...] | None = None
    """(Z, Y, X) in ångström."""
    source_paths: tuple[Path, ...] = ()
    view_bin_size: int = 1
    """A view is measured in squares of this many pixels, over which its values are repeated: one lenslet each."""

    @property
    def aspect(self) -> float:
        """The slice spacing, in pixels."""
        return self.voxel_size[0] / self.voxel_size[2] if self.voxel_size else _DEFAULT_ASPECT

    def is_close_to(self, other: "Psf") -> bool:
        if self.kernels.shape != other.kernels.shape:
            return False
        return bool(np.abs(self.kernels - other.kernels).max() <= _RENORMALISATION_TOLERANCE * self.kernels.max())


def read_psf(path: Path) -> Psf:
    """`path` is a 4D TIFF, a directory with one numbered stack per view, or a run directory."""
    if (path / PSF_FILENAME).is_file():
        path = path / PSF_FILENAME
    psf = read_unmodified_psf(path)
    try:
        return Psf(centre_kernels(psf.kernels), psf.voxel_size, psf.source_paths)
    except JvsError as error:
        raise JvsError(f"{path}: {error}") from None


def read_unmodified_psf(path: Path) -> Psf:
    """Skip centring and normalisation, so that a run's stored PSF is restored bit for bit."""
    paths = _list_view_files(path) if path.is_dir() else [path]
    stacks, voxel_size = [], None
    for file_path in paths:
        with open_volume_with_error_context(file_path) as volume:
            stacks += list(volume.read().reshape(volume.frame_count, -1, *volume.shape[1:]))
            voxel_size = volume.geometry.voxel_size
    if len(stacks) < 2:
        raise JvsError(f"{path}: a PSF needs at least 2 views, as one 4D TIFF or a directory of numbered stacks")
    shapes = sorted({format_shape(stack.shape) for stack in stacks})
    if len(shapes) > 1:
        raise JvsError(f"{path}: the PSF's views differ in shape: {', '.join(shapes)}")
    return Psf(np.stack(stacks), voxel_size, tuple(paths))


def _list_view_files(directory: Path) -> list[Path]:
    """Return the volume files in `directory`, sorted by the numbers in their names."""
    paths: dict[tuple[int, ...], Path] = {}
    for path in directory.iterdir():
        stem, suffix, _ = split_name(path)
        if suffix and not stem.startswith("."):
            numbers = tuple(map(int, re.findall(r"\d+", stem)))
            if not numbers or numbers in paths:
                raise JvsError(f"{path}: each PSF file needs a unique view number in its name")
            paths[numbers] = path
    varying_numbers = [column for column in zip(*sorted(paths)) if len(set(column)) > 1]
    if len(varying_numbers) == 1:  # If two numbers vary, the views may be any subset of a grid.
        for number, next_number in pairwise(varying_numbers[0]):
            if next_number > number + 1:
                raise JvsError(f"{directory}: the PSF file of view {number + 1} is missing")
    return [paths[numbers] for numbers in sorted(paths)]


def compute_centroids(kernels: Array) -> Array:
    """Return (views, Z, 2): each plane's centroid (y, x), in pixels from the array's centre."""
    weights = np.maximum(kernels - _NOISE_FLOOR * kernels.max(axis=(2, 3), keepdims=True), 0).astype(np.float64)
    totals = np.maximum(weights.sum(axis=(2, 3)), np.finfo(np.float64).tiny)
    coordinates = []
    for profile in (weights.sum(axis=3), weights.sum(axis=2)):
        length = profile.shape[2]
        coordinates.append((profile * (np.arange(length) - length // 2)).sum(2) / totals)
    return np.stack(coordinates, -1)


def centre_kernels(kernels: Array) -> Array:
    """Shift the optical axis to the centre, crop to the support, and normalise."""
    compute_finite_range(kernels)
    kernels = kernels.clip(0)
    shift = _locate_optical_axis(kernels)
    if shift.any():
        log.info("recentring the PSF, whose optical axis is offset by (%d, %d) pixels", *shift)
    centre = np.array(kernels.shape[2:]) // 2 + shift
    support = np.argwhere(kernels.max(axis=(0, 1)) > _CROP_THRESHOLD * kernels.max())
    radius = int(np.abs(support - centre).max())
    padded = np.pad(kernels, [(0, 0), (0, 0), (radius, radius), (radius, radius)])
    (top, left), size = centre, 2 * radius + 1
    window = padded[..., top : top + size, left : left + size]
    return np.asarray(window / window.sum(dtype=np.float64) * len(window), np.float32)


def _locate_optical_axis(kernels: Array) -> Array:
    """Return the views' mean centroid at the depth of least variance, as integer (y, x) from the array's centre."""
    has_signal = kernels.max(axis=(2, 3)) > 0
    if not has_signal.any(axis=1).all():
        raise JvsError(f"the PSF view at index {has_signal.any(axis=1).argmin()} has no positive value")
    centroids = compute_centroids(kernels)
    variances = np.where(has_signal.all(axis=0), centroids.var(axis=0).sum(axis=1), np.inf)
    return np.asarray(np.floor(centroids[:, variances.argmin()].mean(axis=0) + (1 - _ROUND_UP_THRESHOLD)), int)
