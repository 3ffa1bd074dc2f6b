import struct
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.errors import TruncatedFileError
from jvs.runtime.volumes import open_volume, read_provenance_tag, verify_digest
from jvs.runtime.volumes.tiff import pages, writer
from tests.helpers import create_function_model, read_array
from tests.runtime.formats import copy_volume, measure_peak_memory

STACK = np.random.default_rng(0).integers(0, 4000, (6, 33, 47)).astype(np.uint16)
ZYX = {"axes": "ZYX"}


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True, "metadata": ZYX}, {"ome": True, "metadata": ZYX}, {"metadata": None, "compression": "lzw"},
     {"imagej": True, "truncate": True, "metadata": ZYX}, {"ome": True, "compression": "zlib", "metadata": ZYX},
     {"bigtiff": True}, {"byteorder": ">"}, {"compression": "lzw"},
     {"compression": "zlib", "tile": (16, 16)}, {"metadata": None}],
)  # fmt: skip
def test_tiff_storage_variant_is_read_unless_truncated(options):
    tifffile.imwrite("a.TIF", STACK, **options)
    assert np.array_equal(tifffile.imread(denoise_file("a.TIF", model=create_function_model()).output), STACK)
    Path("truncated.tif").write_bytes(Path("a.TIF").read_bytes()[:9000])
    with pytest.raises(TruncatedFileError):
        open_volume(Path("truncated.tif"))


def test_tiff_with_appended_pages_is_read_as_stack():
    for image in STACK:
        tifffile.imwrite("a.tif", image, append=True)
    assert np.array_equal(read_array("a.tif"), STACK)


def test_tiff_with_rgb_or_zcyx_axes_is_rejected():
    tifffile.imwrite("rgb.tif", np.zeros((5, 8, 8, 3), np.uint8), photometric="rgb")
    tifffile.imwrite("channels.tif", np.zeros((5, 2, 8, 8), np.uint8), imagej=True, metadata={"axes": "ZCYX"})
    for name in ("rgb.tif", "channels.tif"):
        with pytest.raises(JvsError, match=r"colour|axes"):
            read_array(name)


@pytest.mark.parametrize("is_bigtiff", [False, True])
def test_tiff_time_series_keeps_axes_and_voxel_size(monkeypatch, is_bigtiff):
    monkeypatch.setattr(writer, "_MAX_CLASSIC_TIFF_BYTES", 0 if is_bigtiff else writer._MAX_CLASSIC_TIFF_BYTES)
    metadata = {"axes": "TZYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite("a.tif", np.stack([STACK, STACK + 1]), imagej=True, resolution=(4, 4), metadata=metadata)
    output = denoise_file("a.tif", model=create_function_model()).output
    with tifffile.TiffFile(output) as file, open_volume(Path(output)) as volume:
        assert (file.is_bigtiff, file.is_ome, file.is_imagej) == (is_bigtiff, is_bigtiff, not is_bigtiff)
        assert file.series[0].axes == "TZYX" and np.array_equal(file.asarray()[1], STACK + 1)
        assert volume.geometry.voxel_size == pytest.approx((2e4, 2500, 2500))
    assert denoise_file("a.tif", model=create_function_model()).status == "skipped"


def read_voxel_size(name):
    with open_volume(Path(name)) as volume:
        return volume.geometry.voxel_size


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("codecs", [(None, "zlib"), ("lzw", None), (None, None, "zlib")])
def test_tiff_pages_with_mixed_compression_keep_file_order(metadata, codecs):
    with tifffile.TiffWriter("a.tif") as file:
        for index, image in enumerate(STACK):
            file.write(image, compression=codecs[index % len(codecs)], metadata=metadata)
    with open_volume(Path("a.tif")) as volume:
        assert (volume.axes, volume.frame_count) == ("zyx", 1) and np.array_equal(volume.read(), STACK)


def test_tiff_extra_page_is_skipped_only_if_thumbnail():
    for name, subfile_type in (("thumbnail.tif", 1), ("other.tif", 0)):
        with tifffile.TiffWriter(name) as file:
            file.write(STACK, metadata=None)
            file.write(STACK[0, :5, :7], subfiletype=subfile_type, metadata=None)
    assert np.array_equal(read_array("thumbnail.tif"), STACK)
    with pytest.raises(JvsError, match="separate images"):
        read_array("other.tif")


@pytest.mark.parametrize("page_count, target_index", [(1, 0), (3, 1), (200, 0), (200, 150)])
def test_tiff_with_cyclic_page_chain_is_rejected(page_count, target_index):
    tifffile.imwrite("a.tif", np.zeros((page_count, 2, 2), "u1"), photometric="minisblack", metadata=None)
    with tifffile.TiffFile("a.tif") as file:
        link_offset, offset = file.pages.next_page_offset, file.pages[target_index].offset
    with open("a.tif", "r+b") as file:
        file.seek(link_offset)
        file.write(struct.pack("<I", offset))
    with pytest.raises(JvsError, match="cycle"):
        read_array("a.tif")


def test_tiff_with_corrupt_page_names_file_in_error():
    tifffile.imwrite("a.tif", STACK, compression="zlib")
    with tifffile.TiffFile("a.tif") as file:
        start = file.pages[3].dataoffsets[0]
    with open("a.tif", "r+b") as file:
        file.seek(start)
        file.write(bytes(50))
    with pytest.raises(JvsError, match=r"a page of a\.tif is corrupt"):
        read_array("a.tif")


@pytest.mark.parametrize(
    "metadata, expected",
    [
        ({"unit": "nm", "zunit": "um", "spacing": 2}, (2e4, 2.5, 5)),
        ({"unit": "nanometers", "spacing": 2}, (20, 2.5, 5)),
        ({"unit": "\\u00B5m", "yunit": "nm"}, (1e4, 2.5, 5e3)),
        ({"unit": "Angstroms", "spacing": 3}, (3, 0.25, 0.5)),
        ({"unit": "cm", "spacing": 1e-4}, (1e4, 2.5e7, 5e7)),
        ({"unit": "pixel"}, None),
    ],
)
@pytest.mark.parametrize("result", ["b.tif", "b.ome.tif", "b.mrc"])
def test_imagej_units_are_preserved_in_every_output_format(metadata, expected, result):
    tifffile.imwrite("a.tif", STACK, imagej=True, resolution=(2, 4), metadata=ZYX | metadata)
    assert read_voxel_size(copy_volume("a.tif", result)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "unit, resolution, expected",
    [("CENTIMETER", 2e4, 5000), ("INCH", 2.54e7, 10), ("INCH", 72, None), ("CENTIMETER", 118, None), ("NONE", 9, None)],
)
def test_resolution_tags_give_voxel_size_unless_print_resolution(unit, resolution, expected):
    tifffile.imwrite("a.tif", STACK, resolution=(resolution, resolution), resolutionunit=unit)
    assert read_voxel_size("a.tif") == pytest.approx(expected and (expected,) * 3)


@pytest.mark.parametrize("offset, slope", [(-32768, 1), (3, 0.5)])
def test_imagej_calibration_is_applied_only_if_linear(offset, slope):
    tifffile.imwrite("a.tif", STACK, imagej=True, metadata=ZYX | {"cf": 0, "c0": offset, "c1": slope})
    assert np.array_equal(tifffile.imread(copy_volume("a.tif", "b.tif")), offset + slope * STACK.astype(float))
    tifffile.imwrite("a.tif", STACK, imagej=True, metadata=ZYX | {"cf": 4, "c0": offset, "c1": slope})
    with pytest.raises(JvsError, match="calibration"):
        read_array("a.tif")


@pytest.mark.parametrize("name", ["b.ome.tif", "b.tif"])
def test_ome_metadata_are_preserved_in_tiff_output(name):
    metadata = {"axes": "ZTYX", "Name": "Zoë & <fish>", "Description": "day 2", "Channel": {"Name": "GFP"}}
    metadata |= {"PhysicalSizeX": 0.2, "PhysicalSizeY": 0.2, "PhysicalSizeZ": 700, "PhysicalSizeZUnit": "nm"}
    series = np.stack([STACK, STACK + 1])
    tifffile.imwrite("a.ome.tif", series.swapaxes(0, 1), metadata=metadata | {"TimeIncrement": 1.5})
    result = copy_volume("a.ome.tif", name)
    with tifffile.TiffFile(result) as file:
        assert file.series[0].axes == "TZYX" and np.array_equal(file.asarray(), series)
        image = ElementTree.fromstring(file.ome_metadata).find("{*}Image")
    description, pixels = image
    assert (image.get("Name"), description.text) == ("Zoë & <fish>", "day 2\nWritten by jvs-denoise")
    assert (pixels[0].get("Name"), pixels.get("TimeIncrement")) == ("GFP", "1.5")
    assert read_voxel_size(result) == pytest.approx((7000, 2000, 2000)) and verify_digest(result)


def test_frame_interval_is_preserved_across_formats():
    metadata = {"axes": "TZYX", "finterval": 20, "tunit": "ms"}
    tifffile.imwrite("a.tif", np.stack([STACK, STACK]), imagej=True, metadata=metadata)
    final_output = copy_volume(copy_volume(copy_volume("a.tif", "b.tif"), "c.zarr"), "d.ome.tif")
    with open_volume(final_output) as volume:
        assert volume.geometry.frame_seconds == pytest.approx(0.02)


def write_ome_tiff(name, images, depth, tiff_data):
    sizes = f'SizeX="47" SizeY="33" SizeZ="{depth}" SizeC="1" SizeT="1"'
    pixels = f'<Pixels DimensionOrder="XYZCT" Type="uint16" {sizes}>{tiff_data}</Pixels>'
    xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image>{pixels}</Image></OME>'
    tifffile.imwrite(name, images, description=xml, metadata=None)


def test_ome_tiff_is_rejected_if_partial_but_read_if_renamed():
    template = '<TiffData FirstZ="{0}" IFD="{0}"><UUID FileName="{1}.tif">urn:uuid:{1}</UUID></TiffData>'
    write_ome_tiff("0.tif", STACK[0], 6, "".join(template.format(z, z) for z in range(6)))
    with pytest.raises(JvsError, match="one of 6"):
        read_array("0.tif")
    write_ome_tiff("short.tif", STACK, 2**31, "<TiffData/>")
    with pytest.raises(TruncatedFileError, match="found 6 pages"):
        read_array("short.tif")
    write_ome_tiff("renamed.tif", STACK, 6, "".join(template.format(z, "old") for z in range(6)))
    assert np.array_equal(read_array("renamed.tif"), STACK)


@pytest.mark.parametrize(
    "options", [{"byteorder": ">"}, {"tile": (16, 32)}, {"compression": "zlib", "predictor": True, "rowsperstrip": 5}]
)
def test_tiff_pages_above_size_limit_are_decoded_by_segment(monkeypatch, options):
    monkeypatch.setattr(pages, "_MAX_SINGLE_CALL_BYTES", 0)
    for image in STACK:
        tifffile.imwrite("a.tif", image, append=True, **options)
    assert np.array_equal(read_array("a.tif"), STACK)


@pytest.mark.parametrize("rows_per_strip, is_bounded_by_strip", [(64, True), (4096, False)])
def test_tiff_reader_bytes_bounds_peak_memory(rows_per_strip, is_bounded_by_strip):
    planes = np.zeros((2, 4096, 2048), "f4")
    tifffile.imwrite("a.tif", planes, compression="zstd", rowsperstrip=rows_per_strip, photometric="minisblack")
    with measure_peak_memory() as open_memory:
        volume = open_volume(Path("a.tif"))
    with volume, measure_peak_memory() as read_memory:
        volume.read((slice(0, 1),) * 3)
    assert open_memory.peak < 2**22 and read_memory.peak <= volume.reader_bytes
    assert (volume.reader_bytes < planes[0].nbytes / 4) == is_bounded_by_strip


@pytest.mark.parametrize(
    "unit, tag_unit, resolution", [("um", "CENTIMETER", 2e4), ("um", "INCH", 2), ("micron", "CENTIMETER", 2)]
)
def test_imagej_resolution_is_per_centimetre_only_for_unit_um_with_centimetre_tag(unit, tag_unit, resolution):
    metadata = ZYX | {"unit": unit, "spacing": 3}
    options = {"resolution": (resolution, 2 * resolution), "resolutionunit": tag_unit}
    tifffile.imwrite("a.tif", STACK, imagej=True, metadata=metadata, **options)
    for path in ("a.tif", copy_volume("a.tif", "b.tif")):
        assert read_voxel_size(path) == pytest.approx((3e4, 2500, 5000))


@pytest.mark.parametrize(
    "name, metadata, message",
    [
        ("a.tif", {"unit": "furlong"}, "pixel width has the unknown unit 'furlong'"),
        ("a.tif", {"unit": "um", "zunit": "furlong"}, "spacing has the unknown unit 'furlong'"),
        ("a.tif", {"unit": "um", "spacing": "wide"}, "spacing is 'wide'"),
        ("a.tif", {"finterval": 2, "tunit": "week"}, "finterval has the unknown unit 'week'"),
        ("a.tif", {"xorigin": "left"}, "xorigin is 'left'"),
        ("a.tif", {"zorigin": np.nan}, "zorigin is nan"),
        ("a.tif", {"inverty": "yes"}, "inverty is 'yes'"),
        ("a.ome.tif", {"PhysicalSizeX": 2, "PhysicalSizeXUnit": "pc"}, "PhysicalSizeX has the unknown unit 'pc'"),
    ],
)
def test_tiff_with_invalid_metadata_names_field_in_error(name, metadata, message):
    tifffile.imwrite(name, STACK, imagej=name == "a.tif", metadata=ZYX | metadata)
    with pytest.raises(JvsError, match=message):
        open_volume(Path(name))


@pytest.mark.parametrize("scale", [{}, {"unit": "nm", "spacing": 3}])
@pytest.mark.parametrize("entries", [{}, {"xorigin": 10.5, "yorigin": -4, "zorigin": 2, "inverty": True}])
def test_imagej_origin_and_inverty_are_preserved_in_imagej_output(scale, entries):
    tifffile.imwrite("a.tif", STACK, imagej=True, resolution=(2, 4), metadata=ZYX | scale | entries)
    with tifffile.TiffFile(denoise_file("a.tif", model=create_function_model()).output) as file:
        actual = {key: value for key, value in file.imagej_metadata.items() if key.endswith(("origin", "inverty"))}
        assert actual == entries and np.array_equal(file.asarray(), STACK)


@pytest.mark.parametrize("name", ["b.tif", "b.mrc", "b.zarr"])
def test_imagej_origin_in_pixels_gives_coordinate_of_first_voxel(name):
    metadata = ZYX | {"unit": "nm", "spacing": 3, "xorigin": 10, "yorigin": -4, "zorigin": 2}
    tifffile.imwrite("a.tif", STACK, imagej=True, resolution=(2, 4), metadata=metadata)
    with open_volume(copy_volume("a.tif", name)) as volume:
        assert volume.geometry.origin == pytest.approx((-60, 10, -50))


@pytest.mark.parametrize("name", ["b.tif", "b.ome.tif"])
def test_tiff_provenance_tag_read_parses_first_page_once(name):
    tifffile.imwrite("a.tif", STACK)
    output = copy_volume("a.tif", name)
    with mock.patch.object(
        tifffile.TiffPage, "__init__", autospec=True, side_effect=tifffile.TiffPage.__init__
    ) as init:
        tag = read_provenance_tag(output)
    assert tag.is_complete and "Written by jvs-denoise" in tag.description
    assert [call.args[0].index for call in init.call_args_list].count(0) == 1
