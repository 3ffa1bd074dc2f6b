"""Provenance tags, digests and descriptions of results."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

from jvs.runtime import Model, denoise_file
from jvs.runtime.arrays import make_full_region
from jvs.runtime.volumes import create_volume_writer, open_volume, read_provenance_tag, verify_digest
from jvs.runtime.volumes.chunking import split_regions
from jvs.runtime.volumes.output_spec import MAX_TAG_PAYLOAD_BYTES, Geometry, OutputSpec
from jvs.runtime.volumes.voxel_digest import VoxelDigest
from tests.helpers import VERSION, assert_valid_mrc, create_function_model, read_array, write_context_model

VALUES = np.random.default_rng(0).standard_normal((6, 10, 12)).astype(np.float32)
TAG = bytes(range(MAX_TAG_PAYLOAD_BYTES))
SINGLE_FILE_NAMES = ["a.mrc", "a.tif", "a.ome.tif"]
ALL_FORMAT_NAMES = [*SINGLE_FILE_NAMES, "a.zarr"]


def save_result(name, values=VALUES, tag=TAG, geometry=None, **options):
    path = Path(name)
    spec = OutputSpec(values.shape, 1, geometry or Geometry((10.0,) * 3), tag_payload=tag, **options)
    with create_volume_writer(path, path, spec) as writer:
        writer.write(make_full_region(values.shape), values + 1)
        writer.reset_state()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda region: writer.write(region, values[region]), split_regions(values.shape, (4, 7, 5))))
        writer.finalise_output()
    return path


def compute_voxel_digest(values):
    digest = VoxelDigest(values.shape)
    digest.add_region(make_full_region(values.shape), values)
    return digest.to_bytes()


@given(st.tuples(*[st.integers(1, 12)] * 3), st.randoms())
def test_digest_is_independent_of_region_shape_and_order(region_shape, random):
    regions = list(split_regions(VALUES.shape, region_shape))
    random.shuffle(regions)
    digest = VoxelDigest(VALUES.shape)
    for region in regions:
        digest.add_region(region, VALUES[region])
    assert digest.to_bytes() == compute_voxel_digest(VALUES)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_digest_detects_permuted_and_changed_voxels(dtype):
    cube = VALUES[:, :6, :6].astype(dtype)
    perturbed = cube.copy()
    perturbed[1, 2, 3] = np.nextafter(perturbed[1, 2, 3], np.inf)
    variants = [cube, perturbed, -cube, 2 * cube, cube.T, cube.swapaxes(1, 2), 0 * np.abs(cube)]
    variants += [np.flip(cube, axis) for axis in range(3)] + [np.roll(cube, 1, axis) for axis in range(3)]
    assert len({compute_voxel_digest(variant) for variant in variants}) == len(variants)


@pytest.mark.parametrize("name", ALL_FORMAT_NAMES)
@pytest.mark.parametrize("tag", [TAG, b"\0"])
def test_copied_result_passes_verification(name, tag):
    path = save_result(name, tag=tag)
    copy = Path(f"copy of {name}")
    (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    actual = read_provenance_tag(copy)
    assert (actual.payload, actual.is_legacy, actual.is_complete) == (tag, False, True)
    assert verify_digest(copy) and np.array_equal(read_array(copy), VALUES)


@pytest.mark.parametrize("name", ALL_FORMAT_NAMES)
def test_missing_untagged_or_corrupt_file_has_no_tag(name):
    assert read_provenance_tag(Path(name)) is None
    assert read_provenance_tag(save_result(name, tag=b"")) is None and not verify_digest(Path(name))
    Path(f"corrupt_{name}").write_bytes(b"II*\0junk")
    assert read_provenance_tag(Path(f"corrupt_{name}")) is None


@pytest.mark.parametrize("name", SINGLE_FILE_NAMES)
def test_changed_or_appended_byte_fails_verification(name):
    path = save_result(name)
    content = path.read_bytes()
    for position in [*range(0, len(content), 97), len(content) - 1]:
        edited = bytearray(content)
        edited[position] ^= 1
        path.write_bytes(edited)
        assert not verify_digest(path), position
    path.write_bytes(content + b"\0")
    assert not verify_digest(path)


@pytest.mark.parametrize("name", SINGLE_FILE_NAMES)
def test_truncated_file_is_incomplete(name):
    path = save_result(name)
    os.truncate(path, path.stat().st_size * 2 // 3)
    assert not read_provenance_tag(path).is_complete and not verify_digest(path)


def test_header_copied_to_other_voxels_fails_verification():
    path = save_result("a.mrc")
    path.write_bytes(path.read_bytes()[:1024] + (VALUES > 0).astype("f4").tobytes())
    assert read_provenance_tag(path).is_complete and not verify_digest(path)


def test_result_does_not_inherit_input_tag():
    with open_volume(save_result("a.mrc")) as source:
        assert read_provenance_tag(save_result("b.mrc", tag=b"", geometry=source.geometry)) is None
        assert verify_digest(save_result("c.mrc", tag=b"c", geometry=source.geometry))


@pytest.mark.parametrize(
    "edit_store",
    [
        lambda group: group.create_group("labels"),
        lambda group: Path("a.zarr/labels").mkdir(),
        lambda group: group.attrs.update({"note": "mine"}),
        lambda group: group["0"].attrs.update({"note": "mine"}),
        lambda group: group["2"].set_basic_selection((0, 0, 0), 5),
    ],
)
def test_edited_zarr_store_fails_verification(edit_store):
    edit_store(zarr.open_group(save_result("a.zarr")))
    assert read_provenance_tag(Path("a.zarr")).is_complete and not verify_digest(Path("a.zarr"))


@pytest.mark.parametrize("missing_file", ["0/0/0/0", "2/0/0/0", "1/.zarray"])
def test_zarr_store_with_missing_file_is_incomplete(missing_file):
    path = save_result("a.zarr", np.zeros_like(VALUES))
    assert read_provenance_tag(path).is_complete
    (path / missing_file).unlink()
    assert not read_provenance_tag(path).is_complete and not verify_digest(path)


def test_legacy_tag_is_read_but_fails_verification(write):
    tag = bytes(range(12))
    with write("a.mrc", VALUES).open("r+b") as file:
        file.seek(112)
        file.write(b"JVS1" + tag)
    tifffile.imwrite("a.tif", VALUES, imagej=True, metadata={"axes": "ZYX"}, software=f"jvs-denoise {tag.hex()}")
    zarr.open_group(save_result("a.zarr")).attrs["jvs-denoise"] = {"stamp": tag.hex()}
    for path in map(Path, ["a.mrc", "a.tif", "a.zarr"]):
        actual = read_provenance_tag(path)
        assert (actual.payload, actual.is_legacy, actual.is_complete) == (tag, True, True)
        assert not verify_digest(path)


def test_multiline_description_is_stored_as_one_line_in_every_format():
    for name in ALL_FORMAT_NAMES:
        assert np.array_equal(read_array(save_result(name, description="Restored <é> & more\nslices=2")), VALUES)
    expected = "Restored <é> & more slices=2"
    with mrcfile.open("a.mrc") as file:
        assert file.get_labels() == [expected.replace("é", "?")]
    with tifffile.TiffFile("a.tif") as imagej, tifffile.TiffFile("a.ome.tif") as ome:
        assert imagej.imagej_metadata["Info"] == expected
        assert tifffile.xml2dict(ome.ome_metadata)["OME"]["Image"]["Description"] == expected
    assert json.loads(Path("a.zarr/.zattrs").read_bytes())["jvs-denoise"]["description"] == expected


@pytest.mark.parametrize(
    "name, expected_name",
    [
        ("run/model.onnx", "run/model.onnx"),
        ("a <b>&\nslices=2\udcff\x1b.onnx", "a__b___slices_2__.onnx"),
        ("x" * 200 + "_v2.onnx", ("x" * 200 + "_v2.onnx")[len(VERSION) - 42 :]),
    ],
)
def test_header_label_contains_version_and_model_name(write, caplog, name, expected_name):
    caplog.set_level("WARNING", "jvs")  # xdist cannot serialise a captured log line with a name that is not UTF-8
    Path(name).parent.mkdir(exist_ok=True)
    write_context_model().rename(name)
    with Model.load(name, device="cpu") as model:
        for output in ALL_FORMAT_NAMES:
            denoise_file(write("in.mrc", VALUES), output, model=model)
    expected = f"Written by jvs-denoise {VERSION} with {expected_name} {model.metadata.checksum[:8]}"
    with mrcfile.open("a.mrc") as mrc, tifffile.TiffFile("a.tif") as imagej, tifffile.TiffFile("a.ome.tif") as ome:
        assert mrc.get_labels()[-1] == imagej.imagej_metadata["Info"] == expected
        assert tifffile.xml2dict(ome.ome_metadata)["OME"]["Image"]["Description"] == expected
    assert json.loads(Path("a.zarr/.zattrs").read_bytes())["jvs-denoise"]["description"] == expected


def test_result_without_data_provenance_is_current(write):
    denoise_file(write("in.mrc", VALUES), "a.mrc", model=create_function_model())
    save_result("a.mrc", tag=read_provenance_tag(Path("a.mrc")).payload[:12])
    assert denoise_file("in.mrc", "a.mrc", model=create_function_model()).status == "skipped"


@pytest.mark.parametrize("length, retained_length", [(30, 30), (80, 70)])
def test_description_with_full_mrc_labels_is_appended_to_last_label(write, length, retained_length):
    labels = [str(number) * length for number in range(10)]
    with mrcfile.open(write("in.mrc", VALUES), "r+") as file:
        file.header.label, file.header.nlabl = labels, 10
    with open_volume(Path("in.mrc")) as source:
        assert_valid_mrc(save_result("a.mrc", geometry=source.geometry, description="Restored"))
    with mrcfile.open("a.mrc") as file:
        assert file.get_labels() == [*labels[:9], "9" * retained_length + "; Restored"]


@pytest.mark.parametrize("name", SINGLE_FILE_NAMES)
@pytest.mark.parametrize("frame_count", [1, 3])
def test_thin_result_round_trips_and_passes_verification(name, frame_count):
    path = Path(name)
    for depth, height, width in itertools.product((1, 3), repeat=3):
        values = VALUES[:depth, :height, :width].repeat(frame_count, axis=0)
        with create_volume_writer(
            path, path, OutputSpec(values.shape, frame_count, Geometry(), tag_payload=TAG)
        ) as writer:
            writer.write(make_full_region(values.shape), values)
            writer.finalise_output()
        assert verify_digest(path) and np.array_equal(read_array(path), values), values.shape
