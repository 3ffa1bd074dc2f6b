"""The interface between a task and the task-independent code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from jvs.runtime.arrays import Array, AuxiliaryInputs, Shape, format_shape
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.settings import Options
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import ArrayVolume, Geometry, Volume

_AUXILIARY_PROBE_EDGE_LENGTH = 64  # voxels; parameter estimation needs several blocks


class Task(ABC):
    """The handling of one data type for one model. Shapes are (planes, rows, columns)."""

    normalisations: ClassVar[Collection[str]]
    tiled_axes: ClassVar[tuple[int, ...]]
    """The other axes have a fixed length, which is that of the model's minimum tile shape."""
    supports_halves: ClassVar[bool]
    """Whether an input may consist of an even and an odd half."""
    preserves_offset: ClassVar[bool]
    """Whether the output has the input's units and offset, so that the two can be compared."""
    max_input_value: ClassVar[float]
    """The maximum normalised value that the network receives."""
    probe_edge_length: ClassVar[int]
    """The minimum edge length, in voxels, of a probe that shows the network's typical numerical errors."""
    engine_edge_length: ClassVar[int]
    """The default tile edge length, in voxels, of an engine that is built ahead of time."""
    seam_tolerance: ClassVar[float]
    """The maximum output error of this package's networks at a tile boundary, relative to the output's RMS."""
    voxel_size_tolerance: ClassVar[float]
    """The maximum ratio, in either direction, of input to training voxel size that causes no warning."""
    has_2d_input = False
    """Whether an input frame is a (Y, X) image instead of a stack."""

    def __init__(self, metadata: ModelMetadata) -> None:
        if (name := metadata.normalisation) not in self.normalisations:
            raise JvsError(f"the model's normalisation, {name!r}, is unknown to this release; upgrade jvs-denoise")
        self.metadata = metadata

    @abstractmethod
    def validate_options(self, options: Options) -> None:
        """Raise `UsageError` for options that do not apply to this model."""

    @abstractmethod
    def estimate_frame_params(self, volume: Volume, options: Options) -> Iterator[PreprocessingParams]:
        """Yield the preprocessing parameters of each frame."""

    @abstractmethod
    def get_output_geometry(self, volume: Volume) -> Geometry:
        """Return the geometry of the output for the input `volume`."""

    @abstractmethod
    def draw_preview(self, open_input: Callable[[], Volume], name: str, result: Volume, path: Path) -> None:
        """Write a PNG of `result`, titled `name`. The input is opened and closed only if the preview shows it."""

    @abstractmethod
    def generate_probe(self, shape: Shape, seed: int = 0) -> Array:
        """Return a normalised float32 test input of blobs plus noise. Noise alone would give an output near zero."""

    def prepare_input(self, volume: Volume, options: Options) -> Volume:
        """Return a lazy view of `volume` in the network's input layout. It is idempotent."""
        return volume

    def estimate_direct_params(self, volume: Volume) -> PreprocessingParams:
        """Return the first frame's parameters for the default options, without a `HostTransform`."""
        return next(self.estimate_frame_params(volume, Options()))

    def join_halves(self, even: Volume, odd: Volume) -> Volume:
        """Return the halves as one input. Requires `supports_halves`."""
        raise UsageError(f"a {self.metadata.task} model does not take even and odd halves")

    @property
    def output_stem_suffix(self) -> str:
        """The text that the default output name appends to the input's stem."""
        return "restored" if self.metadata.restores else "denoised"

    def generate_auxiliary_inputs(self) -> AuxiliaryInputs:
        """Return typical auxiliary inputs for export and parity checks, estimated from a probe."""
        if not self.metadata.auxiliary_inputs:
            return {}
        volume = ArrayVolume(self.generate_probe(self.make_input_shape(_AUXILIARY_PROBE_EDGE_LENGTH)))
        return self.select_auxiliary_inputs(self.estimate_direct_params(volume).auxiliary_inputs)

    def select_auxiliary_inputs(self, available: AuxiliaryInputs) -> AuxiliaryInputs:
        """Return the auxiliary inputs that the graph declares, in its order, as contiguous float32 arrays."""
        for name, shape in self.metadata.auxiliary_inputs.items():
            if name not in available or available[name].shape != shape:
                raise JvsError(
                    f"the model takes {name} of shape {format_shape(shape)} as an auxiliary input, "
                    f"which {self.metadata.normalisation!r} normalisation does not provide"
                )
        return {name: np.array(available[name], np.float32, order="C") for name in self.metadata.auxiliary_inputs}

    def make_input_shape(self, edge_length: int) -> Shape:
        """Return the input shape that has `edge_length` on every tiled axis."""
        return self.apply_fixed_axes((edge_length,) * 3)

    def apply_fixed_axes(self, shape: Shape) -> Shape:
        """Return `shape` with the model's fixed length on each axis that is not tiled."""
        return tuple(
            shape[axis] if axis in self.tiled_axes else fixed for axis, fixed in enumerate(self.metadata.min_tile_shape)
        )

    def get_output_shape(self, volume: Volume) -> Shape:
        """Return the output shape, with all frames concatenated along the first axis."""
        depth, height, width = self.metadata.get_result_shape(volume.get_frame(0).shape)
        return volume.frame_count * depth, height, width

    def get_voxel_size_warnings(self, volume: Volume) -> list[str]:
        """Return a warning if the voxel size differs from that of training by more than `voxel_size_tolerance`."""
        expected, actual, tolerance = self.metadata.voxel_size, volume.geometry.voxel_size, self.voxel_size_tolerance
        if not expected or not actual or 1 / tolerance <= actual[2] / expected[2] <= tolerance:
            return []
        return [format_voxel_size_warning(actual[2], expected[2])]


def format_voxel_size_warning(input_size: float, training_size: float) -> str:
    return f"the input's voxel size is {input_size:.4g} Å, but the model was trained at {training_size:.4g} Å"
