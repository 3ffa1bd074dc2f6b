"""The unit of work of a tile executor: one frame, its preprocessing parameters, and its writer."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jvs.runtime.arrays import (
    Array,
    AuxiliaryInputs,
    Region,
    Shape,
    get_region_shape,
    intersect_regions,
    make_full_region,
    permute_axes,
    shift_region,
)
from jvs.runtime.errors import JvsError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.tiles import Tile, generate_tiles
from jvs.runtime.streaming.variance import OutputVarianceCheck
from jvs.runtime.tasks.base import Task
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import Volume, VolumeWriter
from jvs.runtime.volumes.chunking import split_slabs, to_global_region

NON_FINITE_OUTPUT = "the model returned NaN or infinite values; try --precision fp32"


@dataclass(frozen=True)
class FrameJob:
    """One volume, or one frame of a series. Shapes and regions are in the volume's stored axis order."""

    task: Task
    volume: Volume
    params: PreprocessingParams
    writer: VolumeWriter
    tile_shape: Shape
    first_plane: int = 0
    """The writer's plane index at which this frame's result starts."""
    strength: float = 1.0
    variance_check: OutputVarianceCheck | None = None
    region: Region | None = None
    """The part of `volume` whose result is required. `writer` may also receive values outside it."""
    cancel_event: threading.Event | None = None

    @property
    def required_region(self) -> Region:
        return self.region or make_full_region(self.volume.shape)

    @property
    def metadata(self) -> ModelMetadata:
        """The model's metadata, in the network's axis order."""
        return self.task.metadata

    @property
    def network_tile_shape(self) -> Shape:
        """`tile_shape` in the network's axis order."""
        return permute_axes(self.tile_shape, self.params.axes)

    @property
    def output_gain(self) -> float:
        """Converts the network's output to the result's units, including `strength`."""
        return self.params.scale * self.metadata.gain * self.strength

    @property
    def output_offset(self) -> float:
        """The result's value where the network's output is zero."""
        return self.params.offset if self.task.preserves_offset else 0.0

    def select_auxiliary_inputs(self) -> AuxiliaryInputs:
        return self.task.select_auxiliary_inputs(self.params.auxiliary_inputs)

    def generate_tiles(self) -> Iterator[Tile]:
        metadata = self.metadata.to_stored_order(self.params.axes)
        return generate_tiles(self.volume.shape, self.tile_shape, metadata, self.region)

    def get_source_region(self, tile: Tile) -> Region:
        """Return the part of a tile's input that lies inside the volume."""
        return intersect_regions(tile.input_region, make_full_region(self.volume.shape))

    def to_result_region(self, region: Region) -> Region:
        """Return the region of the frame's result that a region of its input produces."""
        return region if self.metadata.slice_count is None else (slice(0, self.metadata.slice_count), *region[1:])

    def denormalise_output(self, normalised: Array, region: Region) -> Array:
        """Return the result in `region` from the network's output there, blended with the input by `strength`."""
        with np.errstate(over="ignore", invalid="ignore"):
            values: Array = np.multiply(normalised, np.float32(self.output_gain), order="C")
            if self.output_offset:
                values += np.float32(self.output_offset * self.strength)
            if self.strength != 1:
                values += (1 - self.strength) * self.volume.read(region)
        if not np.isfinite(values).all():
            raise JvsError(NON_FINITE_OUTPUT)
        return values

    def write_constant_result(self) -> None:
        """Write the result of a constant frame, which has no noise to remove and nothing to reconstruct."""
        result_region = shift_region(self.to_result_region(self.required_region), self.first_plane)
        for slab in split_slabs(get_region_shape(result_region)):
            values = np.full(get_region_shape(slab), self.output_offset, np.float32)
            self.writer.write(to_global_region(slab, result_region), values)

    def accumulate_variance(self, tile: Tile, input_sample: Array, output_sample: Array) -> None:
        """Pass samples of the network's input and output in a tile's valid region to `variance_check`."""
        if self.variance_check:
            output_sample = output_sample * self.metadata.gain
            self.variance_check.accumulate_tile(input_sample, output_sample, tile.valid_voxel_count)
