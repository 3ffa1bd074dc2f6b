"""Exact tiling. Tiles have one shape, start at multiples of the model's step, and stop at the padded volume's faces."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from jvs.runtime.arrays import Region, Shape, count_voxels, make_full_region
from jvs.runtime.models.metadata import ModelMetadata


@dataclass(frozen=True)
class Tile:
    """Three regions in the volume's coordinates, each within the one before."""

    input_region: Region
    """The network's input: `output_region` and the model's `input_context`. It may extend past any volume face."""
    output_region: Region
    """The network's output. It may extend past the volume's far faces."""
    valid_region: Region
    """The part of the output that is written."""

    @property
    def valid_voxel_count(self) -> int:
        return count_voxels(self.valid_region)


def generate_tiles(
    volume_shape: Shape, tile_shape: Shape, metadata: ModelMetadata, region: Region | None = None
) -> Iterator[Tile]:
    """Yield, in C order, tiles whose valid regions cover `region`, by default the whole volume, exactly once."""
    region = region or make_full_region(volume_shape)
    padded_shape = metadata.get_padded_shape(volume_shape)
    spans = map(_split_axis, region, padded_shape, tile_shape, metadata.halo, metadata.step)
    for combination in itertools.product(*spans):
        output_region, valid_region = zip(*combination)
        axes = zip(output_region, metadata.input_context)
        input_region = tuple(slice(span.start - context, span.stop + context) for span, context in axes)
        yield Tile(input_region, output_region, valid_region)


def get_tiled_shape(volume_shape: Shape, metadata: ModelMetadata, region: Region | None) -> Shape:
    """Return the shape to select tiles for: that of `region` with its halo, within the volume."""
    if region is None:
        return volume_shape
    return tuple(
        min(length, max(2 * halo + step, min(length, span.stop + halo) - _get_tile_start(span.start, halo, step)))
        for length, span, halo, step in zip(volume_shape, region, metadata.halo, metadata.step)
    )


def _get_tile_start(valid_start: int, halo: int, step: int) -> int:
    return max(0, (valid_start - halo) // step * step)


def _split_axis(span: slice, padded_length: int, tile_length: int, halo: int, step: int) -> list[tuple[slice, slice]]:
    """Return the output span and the valid span of each tile that covers `span` of one axis."""
    spans = []
    valid_start = span.start
    while valid_start < span.stop:
        start = _get_tile_start(valid_start, halo, step)
        if start + tile_length >= padded_length:  # the last tile ends where an untiled run does, and needs no halo
            start, stop = padded_length - tile_length, span.stop
        else:
            stop = min(span.stop, start + tile_length - halo)
        assert stop > valid_start, "the tile is smaller than its halo"
        spans.append((slice(start, start + tile_length), slice(valid_start, stop)))
        valid_start = stop
    return spans
