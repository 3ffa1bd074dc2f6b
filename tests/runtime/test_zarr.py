from pathlib import Path

import mrcfile
import ngff_zarr
import numpy as np
import pytest
import zarr

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.volumes import open_volume, staging
from tests.helpers import assert_valid_mrc, create_function_model, read_array
from tests.runtime.formats import copy_volume, measure_peak_memory, write_ome_zarr

STACK = np.random.default_rng(0).integers(0, 4000, (6, 33, 47)).astype(np.uint16)


def test_ome_zarr_output_is_readable_by_ngff_zarr(write):
    values = np.random.default_rng(0).random((9, 131, 140), np.float32)
    for overwrite in (False, True):
        denoise_file(write("a.mrc", values, 7.5), "a.zarr", model=create_function_model(), overwrite=overwrite)
    images = ngff_zarr.from_ngff_zarr("a.zarr").images
    assert [image.scale["x"] for image in images] == [7.5, 15, 30] and images[0].axes_units["z"] == "angstrom"
    assert np.array_equal(images[0].data.compute(), values)
    assert float(images[1].data[1, 64, 65]) == pytest.approx(values[2:4, 128:130, 130:132].mean())
    assert denoise_file("a.mrc", "a.zarr", model=create_function_model()).status == "skipped"


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_ome_zarr_from_ngff_zarr_keeps_values_and_geometry(version):
    nanometres = dict.fromkeys("zyx", 1.25)
    image = ngff_zarr.to_ngff_image(STACK, "zyx", nanometres, nanometres, axes_units=dict.fromkeys("zyx", "nanometer"))
    ngff_zarr.to_ngff_zarr("in.ome.zarr", ngff_zarr.to_multiscales(image, [], chunks=16), version=version)
    denoise_file("in.ome.zarr", "out.mrc", model=create_function_model())
    assert_valid_mrc("out.mrc")
    with mrcfile.open("out.mrc") as result:
        assert np.array_equal(result.data, STACK) and result.voxel_size.x == result.header.origin.x == 12.5


def write_ngff_image(path, version):
    scale = dict.fromkeys("zyx", 13.5)
    image = ngff_zarr.to_ngff_image(STACK, "zyx", scale, axes_units=dict.fromkeys("zyx", "angstrom"))
    ngff_zarr.to_ngff_zarr(path, ngff_zarr.to_multiscales(image, [], chunks=16), version=version)


@pytest.mark.parametrize(
    "old, new, message", [('"0.6"', '"0.7"', "version 0.7"), ('"sequence"', '"affine"', "'affine'")]
)
def test_ome_zarr_unknown_version_or_transformation_is_named_in_error(old, new, message):
    write_ngff_image("in.zarr", "0.6")
    metadata = Path("in.zarr/zarr.json")
    metadata.write_text(metadata.read_text().replace(old, new))
    with pytest.raises(JvsError, match=message):
        open_volume(Path("in.zarr"))


def test_bioformats2raw_store_is_read_unless_it_has_several_images():
    zarr.open_group("in.zarr", mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    write_ngff_image("in.zarr/0", "0.4")
    with open_volume(Path("in.zarr")) as volume:
        assert np.array_equal(volume.read(), STACK) and volume.geometry.voxel_size == (13.5,) * 3
    write_ngff_image("in.zarr/1", "0.4")
    with pytest.raises(JvsError, match="several images"):
        open_volume(Path("in.zarr"))


def test_non_zarr_directory_at_output_path_is_not_replaced(write, noisy):
    write("keep.zarr/user_data.mrc", noisy)
    with pytest.raises(JvsError, match="will not be replaced"):
        denoise_file(write("a.mrc", noisy), "keep.zarr", model=create_function_model(), overwrite=True)
    assert Path("keep.zarr/user_data.mrc").exists()


@pytest.mark.parametrize("unit, factor", [("nanometer", 10), ("micrometers", 1e4), (None, 1)])
def test_zarr_output_keeps_axis_order_names_and_scale(unit, factor):
    write_ome_zarr("a.zarr", STACK.T, "xyz", scale=[1, 2, 3], translation=[4, 5, 6], unit=unit)
    full_resolution, binned, _ = ngff_zarr.from_ngff_zarr(copy_volume("a.zarr", "b.zarr")).images
    assert list(full_resolution.dims) == list("xyz") and np.array_equal(full_resolution.data.compute(), STACK.T)
    assert full_resolution.scale == pytest.approx({"x": factor, "y": 2 * factor, "z": 3 * factor})
    assert full_resolution.translation == pytest.approx({"x": 4 * factor, "y": 5 * factor, "z": 6 * factor})
    assert float(binned.data[5, 3, 1]) == pytest.approx(STACK[2:4, 6:8, 10:12].mean())
    with mrcfile.open(copy_volume("a.zarr", "b.mrc")) as result:
        assert np.array_equal(result.data, STACK)
        assert result.voxel_size.item() == pytest.approx(np.multiply((1, 2, 3), factor if unit else 0))


@pytest.mark.parametrize(
    "options", [{"dimension_names": list("xzy")}, {"attributes": {"_ARRAY_DIMENSIONS": list("XZY")}}]
)
def test_plain_zarr_array_is_transposed_by_dimension_names(options):
    zarr.create_array("a.zarr", data=STACK.transpose(2, 0, 1), chunks=(16, 4, 16), shards=(32, 8, 32), **options)
    assert np.array_equal(read_array("a.zarr"), STACK)


@pytest.mark.parametrize("codec", ["blosc", "gzip", "zstd", None])
@pytest.mark.parametrize("content", [b"", b"invalid" * 9])
def test_zarr_with_corrupt_chunk_names_store_in_error(codec, content):
    zarr.create_array("a.zarr", data=STACK, chunks=(3, 33, 47), zarr_format=2, compressors=codec and {"id": codec})
    Path("a.zarr/1.0.0").write_bytes(content)
    with pytest.raises(JvsError, match=r"a chunk of a\.zarr is corrupt"):
        read_array("a.zarr")


@pytest.mark.parametrize("attributes", ["", "[]", "{}", '{"multiscales": [{"datasets": [{"path": "9"}]}]}'])
def test_zarr_with_corrupt_attributes_is_rejected(attributes):
    write_ome_zarr("a.zarr", STACK, "zyx")
    Path("a.zarr/.zattrs").write_text(attributes)
    with pytest.raises(JvsError, match="not an OME-Zarr"):
        read_array("a.zarr")


@pytest.mark.parametrize("chunks", [(1, 1024, 1024), (24, 1024, 1024)])
def test_zarr_reader_bytes_bounds_peak_memory(chunks):
    zarr.create_array("a.zarr", data=np.ones((24, 1024, 1024), "u1"), chunks=chunks)
    with measure_peak_memory() as open_memory:
        volume = open_volume(Path("a.zarr"))
    with volume, measure_peak_memory() as read_memory:
        assert volume.read((slice(0, 1),) * 3) == 1
    assert open_memory.peak < 2**22 and read_memory.peak <= volume.reader_bytes <= 3 * max(2**22, np.prod(chunks))


@pytest.mark.parametrize("odd", [None, "odd.zarr"])
def test_zarr_chunk_above_memory_budget_is_rejected_before_decoding(odd):
    for name in ("a.zarr", "odd.zarr"):
        zarr.create_array(name, shape=(512, 512, 512), chunks=(512, 512, 512), dtype="f4")
    with measure_peak_memory() as memory, pytest.raises(JvsError, match="memory"):
        denoise_file("a.zarr", "b.mrc", odd=odd, model=create_function_model(memory="400M"))
    assert memory.peak < 2**26 and not Path("b.mrc").exists()


@pytest.mark.parametrize("order", ["zyx", "xyz", "yxz"])
def test_zarr_chunks_that_split_rows_are_decoded_correctly(order, monkeypatch):
    monkeypatch.setattr(staging, "_MAX_BLOCK_VOXELS", 1)
    monkeypatch.setattr(staging, "SLAB_VOXELS", 100)
    stored = STACK.transpose(["zyx".index(name) for name in order])
    zarr.create_array("a.zarr", data=stored, chunks=(5, 13, 20), dimension_names=list(order))
    assert np.array_equal(read_array("a.zarr"), STACK)


def test_ome_zarr_with_unknown_unit_names_it_in_error():
    write_ome_zarr("a.zarr", STACK, "zyx", scale=[1, 2, 3], unit="furlong")
    with pytest.raises(JvsError, match="unknown unit 'furlong'"):
        open_volume(Path("a.zarr"))


def test_bioformats2raw_series_path_is_read_and_names_output_after_store(cli):
    zarr.open_group("in.ome.zarr", mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    for index in range(2):
        write_ome_zarr(f"in.ome.zarr/{index}", STACK + index, "zyx", scale=[13.5] * 3, unit="angstrom")
    with open_volume(Path("in.ome.zarr/1")) as volume:
        assert np.array_equal(volume.read(), STACK + 1) and volume.geometry.voxel_size == (13.5,) * 3
    cli("jvs-infer", "in.ome.zarr/0", "in.ome.zarr/1", "-o", "out")
    assert sorted(path.name for path in Path("out").glob("*.zarr")) == ["in_0.ome.zarr", "in_1.ome.zarr"]
    cli("jvs-infer", "out/in_0.ome.zarr", "-o", "in.ome.zarr/1", "--overwrite", status=2)
    assert np.array_equal(read_array("in.ome.zarr/1"), STACK + 1)


def test_ome_zarr_resolution_level_path_is_rejected_with_image_path():
    write_ome_zarr("a.zarr", STACK, "zyx")
    with pytest.raises(JvsError, match=r"pass a\.zarr instead"):
        open_volume(Path("a.zarr/0"))
