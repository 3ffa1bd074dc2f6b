"""Fuzzes MRC and TIFF files: each mutation must give an output or a JvsError, in bounded time and memory."""

import gzip
import random
import time
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile

from jvs.runtime import JvsError
from jvs.runtime.volumes import create_volume_writer, open_volume, read_header_hint, read_provenance_tag, verify_digest
from jvs.runtime.volumes.output_spec import OutputSpec
from tests.runtime.formats import copy_volume, measure_peak_memory

VALUES = np.random.default_rng(0).integers(0, 100, (5, 4, 6)).astype(np.uint16)
ZYX = {"axes": "ZYX"}
CASE_COUNT = 60
MAX_SECONDS = 2
MAX_BYTES = 2**26
BOUNDARY_VALUES = [0, 1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 0x7F800000, 0x7FA00000]
"""The last two are infinity and a signalling NaN."""


def write_mrc(path):
    with mrcfile.new(path, VALUES.astype(np.int8)) as file:
        file.voxel_size = 10
        file.set_extended_header(np.arange(40, dtype=np.uint8).view("V1"))
        file.header.exttyp = b"SERI"


def write_result(path):
    write_mrc("source.mrc")
    copy_volume("source.mrc", path)


def make_tiff_writer(**options):
    return lambda path: tifffile.imwrite(path, VALUES, **options)


SEED_WRITERS = {
    "plain.mrc": write_mrc,
    "plain.mrc.gz": write_mrc,
    "result.mrc": write_result,
    "result.tif": write_result,
    "shaped.tif": make_tiff_writer(),
    "pages.tif": make_tiff_writer(metadata=None, compression="lzw", rowsperstrip=2),
    "tiles.tif": make_tiff_writer(bigtiff=True, compression="zlib", tile=(16, 16)),
    "imagej.tif": make_tiff_writer(imagej=True, metadata=ZYX | {"unit": "nm", "spacing": 2, "cf": 0, "c0": 1, "c1": 2}),
    "image.ome.tif": make_tiff_writer(metadata=ZYX | {"PhysicalSizeX": 2, "PhysicalSizeY": 2}),
}


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        offset_limit = len(content) if rng.random() < 0.4 else min(len(content), 256)  # most fields are at the start
        offset = rng.randrange(offset_limit)
        if rng.random() < 0.5:
            content[offset] = rng.choice([rng.randrange(256), ord("9")])
        else:
            offset -= offset % 2
            content[offset : offset + 4] = rng.choice(BOUNDARY_VALUES).to_bytes(4, "little")
    if rng.random() < 0.1:
        del content[rng.randrange(len(content)) :]
    return bytes(content)


def process_volume(path, result):
    """Read the input and write an output as inference does, within a memory budget."""
    with open_volume(path) as volume:
        if volume.reader_bytes > MAX_BYTES / 2:
            raise JvsError("the reader needs more memory")
        values = volume.read()
        if not np.isfinite(values).all():
            raise JvsError("the input contains NaN")
        spec = OutputSpec(volume.shape, volume.frame_count, volume.geometry, tag_payload=b"stamp")
    with create_volume_writer(result, result, spec) as writer:
        writer.write(tuple(slice(0, length) for length in values.shape), np.ones(values.shape, "f4"))
        writer.finalise_output()
    assert verify_digest(result)


@pytest.mark.parametrize("name", SEED_WRITERS)
def test_corrupt_file_gives_output_or_jvs_error(name):
    path = Path(name)
    SEED_WRITERS[name](path)
    content = path.read_bytes()
    rng = random.Random(name)
    rejected_count = 0
    with measure_peak_memory() as memory:
        for case_index in range(CASE_COUNT):
            mutant = mutate_bytes(content, rng)
            path.write_bytes(gzip.compress(mutant) if name.endswith(".gz") else mutant)
            start_time = time.process_time()
            read_header_hint(path)
            read_provenance_tag(path)
            assert mutant == content or not verify_digest(path), case_index
            try:
                process_volume(path, Path(rng.choice(["out.mrc", "out.tif"])))
            except JvsError:
                rejected_count += 1
            assert time.process_time() - start_time < MAX_SECONDS, case_index
    assert 0 < rejected_count < CASE_COUNT and memory.peak < MAX_BYTES
