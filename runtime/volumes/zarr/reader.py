"""Reads the full-resolution level of an OME-Zarr image, or a plain Zarr array."""

import math
from pathlib import Path
from typing import Any

from jvs.runtime.arrays import Array, Region
from jvs.runtime.errors import JvsError, import_optional
from jvs.runtime.volumes.axes import map_axes
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.staging import StagedVolume, copy_transposed, select_block_shape, wrap_decoder_errors
from jvs.runtime.volumes.zarr.metadata import ZarrAxis, make_zarr_geometry, parse_array_axes, parse_image_axes

_COPIES_PER_CHUNK = 3
"""zarr holds the encoded chunk, the decoded chunk and the output array at the same time."""


class ZarrVolume(StagedVolume):
    def __init__(self, path: Path, array: Any, axes: list[ZarrAxis], scratch_directory: Path | None) -> None:
        mapping = map_axes(array.shape, "".join(axis.name for axis, _ in zip(axes, array.shape, strict=True)))
        super().__init__(mapping, array.dtype, make_zarr_geometry(axes, mapping), scratch_directory)
        self._path, self._array, self._block_shape = path, array, select_block_shape(mapping, array.chunks)
        self.reader_bytes = _COPIES_PER_CHUNK * math.prod(self._block_shape) * self.dtype.itemsize

    def decode_to_scratch(self, target: RawVolume) -> None:
        target.preallocate_space()
        copy_transposed(self._read_block, self._block_shape, self.axis_mapping, target)

    def _read_block(self, region: Region) -> Array:
        with wrap_decoder_errors(f"a chunk of {self._path.name} is corrupt"):
            values: Array = self._array[region]
        return values


def open_volume(path: Path, scratch_directory: Path | None) -> ZarrVolume:
    """Parse the store's metadata. The first read decodes the voxels into `scratch_directory`."""
    zarr = import_optional("zarr", "zarr")
    with wrap_decoder_errors("not an OME-Zarr image or a Zarr array"):
        node = zarr.open(path, mode="r")
        if not isinstance(node, zarr.Group):
            if path.name.isdecimal():  # the axes and the voxel size are in the parent's metadata
                raise JvsError(f"this is one array of a Zarr group, not an image; pass {path.parent} instead")
            return ZarrVolume(path, node, parse_array_axes(node), scratch_directory)
        attributes = node.attrs.get("ome", node.attrs)  # nested from version 0.5
        if "bioformats2raw.layout" in attributes and "multiscales" not in attributes:
            if "1" in node:
                raise JvsError(f"the bioformats2raw store contains several images; pass one, such as {path / '0'}")
            node = node["0"]
            attributes = node.attrs.get("ome", node.attrs)
        multiscale = attributes["multiscales"][0]
        array = node[multiscale["datasets"][0]["path"]]
        axes = parse_image_axes(multiscale, attributes.get("version"), array.ndim)
        return ZarrVolume(path, array, axes, scratch_directory)
