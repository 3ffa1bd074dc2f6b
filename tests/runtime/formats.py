"""Helpers for the file format tests."""

import contextlib
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import zarr

from jvs.runtime.volumes import create_volume_writer, open_volume
from jvs.runtime.volumes.chunking import split_slabs
from jvs.runtime.volumes.output_spec import OutputSpec


def copy_volume(source, output_path, float16=False):
    """Write `source` to `output_path` unchanged, as inference with an identity model would."""
    output_path = Path(output_path)
    with open_volume(Path(source)) as volume:
        spec = OutputSpec(volume.shape, volume.frame_count, volume.geometry, float16, b"stamp")
        with create_volume_writer(output_path, output_path, spec) as writer:
            for slab in split_slabs(volume.shape):
                writer.write(slab, volume.read(slab))
            writer.finalise_output()
    return output_path


def write_ome_zarr(path, values, names, chunks="auto", unit=None, **transforms):
    axes = [{"name": name, "type": {"t": "time", "c": "channel"}.get(name, "space"), "unit": unit} for name in names]
    dataset = {
        "path": "0",
        "coordinateTransformations": [{"type": kind, kind: transforms[kind]} for kind in transforms],
    }
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [dataset]}]
    group.create_array("0", data=values, chunks=chunks)


@contextlib.contextmanager
def measure_peak_memory():
    """On exit, `peak` is the peak allocation of Python and NumPy, in bytes."""
    measurement = SimpleNamespace()
    tracemalloc.start()
    try:
        yield measurement
    finally:
        measurement.peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
