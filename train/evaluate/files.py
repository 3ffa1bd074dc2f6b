"""Finds and opens the volumes that a result is compared with."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jvs.runtime import volumes
from jvs.runtime.arrays import Array, Region, Shape, format_shape
from jvs.runtime.batch.inputs import find_halves, list_directory_sources, pair_explicit_halves
from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import JvsError
from jvs.runtime.models.file import ModelFile, resolve_model_path
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.results.data_provenance import hash_model, hash_volume
from jvs.runtime.results.provenance_tags import is_result_of, read_data_provenance
from jvs.runtime.tasks.tomogram.halves import check_halves_for_evaluation, pair_halves
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.content_hash import hash_volume_content
from jvs.runtime.volumes.sampling import compute_finite_range

EVEN, ODD = "even", "odd"


@dataclass(frozen=True)
class ReferencePaths:
    """The files that a result is compared with. The input and the halves are searched for if they are None."""

    truth: Path | None = None
    noisy: Path | None = None
    even: Path | None = None
    odd: Path | None = None
    odd_result: Path | None = None
    """The denoised odd half, if the result is the denoised even one."""
    model: Path | None = None
    """The model file or run directory that produced the result. Its metadata lists the training inputs."""


class VolumeFile:
    """An open volume with its path, content identifiers and provenance."""

    def __init__(self, path: Path, volume: Volume) -> None:
        self.path, self.volume = path, volume
        self.provenance = read_data_provenance(path)

    @functools.cached_property
    def voxel_hash(self) -> bytes:
        """Identifies the volume in a result's provenance tag."""
        return hash_volume(self.volume)

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the volume in a model's training inputs."""
        return hash_volume_content(self.volume)

    @property
    def source_hashes(self) -> tuple[bytes, ...]:
        """The hashes of the volumes from which this one was computed, according to its provenance tag."""
        return self.provenance.input_hashes if self.provenance else ()

    def read_region(self, region: Region) -> Array:
        """Raise JvsError, prefixed with the path, if `region` contains NaN or infinity."""
        try:
            voxels = self.volume.read(region)
            compute_finite_range(voxels)
        except JvsError as error:
            raise JvsError(f"{self.path}: {error}") from None
        return voxels


@dataclass
class EvaluationFiles:
    """A result and its references, all of one shape."""

    result: VolumeFile
    truth: VolumeFile | None = None
    odd_result: VolumeFile | None = None
    noisy: VolumeFile | None = None
    """The result's input, which may be a half, or the mean of both."""
    halves: dict[str, VolumeFile] = field(default_factory=dict)
    """Keyed by EVEN and ODD. Contains both or neither."""
    full_tomograms: list[VolumeFile] = field(default_factory=list)
    """The available files of the full tomogram to which the halves belong."""
    metadata: ModelMetadata | None = None
    warnings: list[str] = field(default_factory=list)
    """One message for each file that was found automatically."""

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """The voxel size of the first file that records one."""
        files = (self.result, self.truth, self.noisy, *self.halves.values())
        return next(filter(None, (file.volume.geometry.voxel_size for file in files if file)), None)

    @property
    def paths(self) -> tuple[Path, ...]:
        files = (self.result, self.truth, self.odd_result, self.noisy, *self.halves.values(), *self.full_tomograms)
        return tuple(file.path for file in files if file)


@contextlib.contextmanager
def open_evaluation_files(result: Path, references: ReferencePaths) -> Iterator[EvaluationFiles]:
    """Open `result` and `references`, and find the input and the halves by the same rules as jvs-infer."""
    with _FileOpener() as opener:
        files = EvaluationFiles(opener.open_file(result))
        if references.truth:
            files.truth = opener.open_same_shape(references.truth, files.result)
        if references.odd_result:
            files.odd_result = opener.open_same_shape(references.odd_result, files.result)
        if references.model:
            files.metadata = _read_model_metadata(references.model, files)
        _add_input_files(files, references, opener)
        yield files


def get_central_region(shape: Shape, max_voxels: int) -> Region:
    """Return a centred region of at most `max_voxels`, cropping the longest axes first."""
    max_length = max(shape)
    while math.prod(min(length, max_length) for length in shape) > max_voxels:
        max_length = max_length * 15 // 16
    region_shape = [min(length, max_length) for length in shape]
    return tuple(slice((length - size) // 2, (length + size) // 2) for length, size in zip(shape, region_shape))


class _FileOpener(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.open_file = functools.cache(self._open_file)

    def _open_file(self, path: Path) -> VolumeFile:
        return VolumeFile(path, self.enter_context(volumes.open_volume_with_error_context(path)))

    def open_same_shape(self, path: Path, result: VolumeFile) -> VolumeFile:
        file, shape = self.open_file(path), result.volume.shape
        if file.volume.shape != shape:
            raise JvsError(f"{path} is {format_shape(file.volume.shape)}, but {result.path} is {format_shape(shape)}")
        return file

    def has_same_shape(self, path: Path, result: VolumeFile) -> bool:
        """Return whether `path` exists and has the shape of `result`, which a light field's views do not."""
        return os.path.exists(path) and self.open_file(path).volume.shape == result.volume.shape


def _add_input_files(files: EvaluationFiles, references: ReferencePaths, opener: _FileOpener) -> None:
    result, noisy = files.result, references.noisy
    even, odd = ([path] if path else [] for path in (references.even, references.odd))
    pair = next(iter(pair_explicit_halves(even, odd, is_tomogram=True)), None)
    if noisy:
        files.noisy = opener.open_same_shape(noisy, result)
    elif source := _find_input(result, opener):
        noisy = source.name
        if len(source.files) == 1:
            files.noisy = opener.open_file(noisy)
        files.warnings.append(f"detected the input {source.label}")
    detected = find_halves(noisy) if noisy and not pair else None
    if detected and all(opener.has_same_shape(path, result) for path in detected.files):
        pair = detected
        files.warnings.append(f"detected the halves {pair.label}")
    if pair:
        _add_halves(files, pair, opener)


def _add_halves(files: EvaluationFiles, pair: Source, opener: _FileOpener) -> None:
    even, odd = (opener.open_same_shape(path, files.result) for path in pair.files)
    mean = pair_halves(even.volume, odd.volume)
    check_halves_for_evaluation(mean)
    files.halves = {EVEN: even, ODD: odd}
    candidates = [files.noisy] if files.noisy else []
    if opener.has_same_shape(pair.name, files.result):
        candidates.append(opener.open_file(pair.name))
    files.full_tomograms = [
        file for file in candidates if file.voxel_hash not in (even.voxel_hash, odd.voxel_hash) and not file.provenance
    ]
    if files.noisy is None:
        sources = (
            file for file in (even, odd, *files.full_tomograms) if (file.voxel_hash,) == files.result.source_hashes
        )
        files.noisy = next(sources, VolumeFile(pair.name, mean))


def _find_input(result: VolumeFile, opener: _FileOpener) -> Source | None:
    """Search the result's directory and its parent for the input in its provenance tag, with unchanged content."""
    if not result.provenance:
        return None
    for directory in (result.path.parent, Path(os.path.relpath(result.path.resolve().parent.parent))):
        for source in list_directory_sources(directory):
            if not is_result_of(result.path, source.name):
                continue
            hashes = tuple(
                opener.open_file(path).voxel_hash for path in source.files if opener.has_same_shape(path, result)
            )
            if hashes == result.source_hashes:
                return source
    return None


def _read_model_metadata(model: Path, files: EvaluationFiles) -> ModelMetadata:
    metadata = ModelFile.read(resolve_model_path(model)).metadata
    for file in (files.result, files.odd_result):
        if file and file.provenance and file.provenance.model_hash != hash_model(metadata):
            raise JvsError(f"{file.path} was not produced by {model}; its header names the model")
    return metadata
