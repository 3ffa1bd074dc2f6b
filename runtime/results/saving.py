"""Writes an in-memory array to a volume file."""

from pathlib import Path

from jvs.runtime.arrays import Array, make_full_region
from jvs.runtime.results import atomic
from jvs.runtime.volumes import create_volume_writer
from jvs.runtime.volumes.base import ArrayVolume, Geometry, OutputSpec


def save_array(path: Path, array: Array, voxel_size: tuple[float, ...] | None = None) -> None:
    """Write (Z, Y, X) or (T, Z, Y, X) as float32, without a provenance tag."""
    volume = ArrayVolume(array)
    spec = OutputSpec(volume.shape, volume.frame_count, Geometry(voxel_size))
    with atomic.write_atomically(path) as temporary_path, create_volume_writer(path, temporary_path, spec) as writer:
        writer.write(make_full_region(volume.shape), volume.read().astype("f4", copy=False))
        writer.finalise_output()
