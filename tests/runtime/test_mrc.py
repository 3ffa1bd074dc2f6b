import bz2
import errno
import gzip
import io
import os
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mrcfile.dtypes import HEADER_DTYPE

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.volumes import SectionKind, disk, open_volume, read_header_hint, verify_digest
from jvs.runtime.volumes.disk import create_scratch_file
from jvs.runtime.volumes.mrc.header import MrcHeader
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.sampling import find_content_region
from tests.helpers import (
    VERSION,
    assert_valid_mrc,
    create_function_model,
    get_error_line,
    list_relative_paths,
    read_array,
)
from tests.runtime.formats import copy_volume, measure_peak_memory

IMOD_STAMP, IMOD_STAMP_OFFSET = 1146047817, 152
EXPECTED_ERRORS = {
    "header_only.mrc": "expected 132,096 bytes, found 1,024",
    "imod_header_only.st": "expected 526,336 bytes, found 2,048",
    "em_file_named_mrc.mrc": "not an MRC",
}


def edit_header(path, **fields):
    header = np.memmap(path, HEADER_DTYPE, "r+", shape=())
    for name, value in fields.items():
        header[name] = value
    header.flush()


def patch_bytes(path, offset, values, dtype):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(np.array(values, dtype).tobytes())


def assert_only_violation(path, message):
    report = io.StringIO()
    mrcfile.validate(path, report)
    _, violation = report.getvalue().splitlines()
    assert message in violation


def test_mrc_sample_files_keep_geometry_or_raise_expected_error(data, model):
    paths = sorted((data / "formats").iterdir())
    assert len(paths) >= 20
    for path in paths:
        output = Path(f"{path.name}.mrc")
        if path.name in EXPECTED_ERRORS:
            with pytest.raises(JvsError, match=EXPECTED_ERRORS[path.name]):
                denoise_file(path, output, model=model)
            assert not output.exists()
            continue
        denoise_file(path, output, model=model)
        if path.name == "imp_swapped_stamp.mrc":
            assert_only_violation(output, "nversion = 0")
        else:
            assert_valid_mrc(output)
        with open_volume(path) as source, open_volume(output) as target:
            assert (source.shape, source.geometry.voxel_size) == (target.shape, target.geometry.voxel_size)
            source_fields, target_fields = (MrcHeader(volume.geometry.mrc_header).fields for volume in (source, target))
            values, result = source.read(), target.read()
            assert source.geometry.origin == target.geometry.origin
        for name in ("nxstart", "nystart", "nzstart", "mapc", "mapr", "maps"):
            assert source_fields[name].item() == target_fields[name].item()
        compared = slice(min(source_fields["nlabl"], 8))
        assert list(source_fields["label"][compared]) == list(target_fields["label"][compared]) or "tardis" in path.name
        assert abs(result.mean() - values.mean()) <= 0.5 * values.std(), path.name
    assert np.array_equal(read_array("EMD-3197.map.bz2.mrc"), read_array("emd_3197.map.gz.mrc"))
    with mrcfile.open("EMD-3001.map.mrc") as result:
        assert result.header.nsymbt == 160 and result.header.cellb.beta == pytest.approx(94.326)


def test_mrc_sample_files_with_misleading_headers_decode_correctly(data):
    signed, unsigned = (read_array(data / f"formats/portal_{sign}_ints.mrc") for sign in ("signed", "unsigned"))
    assert signed.min() < 0 and np.array_equal(signed % 256, unsigned)
    assert read_array(data / "formats/bigendian_digitalmicrograph.mrc").min() == pytest.approx(-21.38634)
    with open_volume(data / "formats/direct_electron_mode6_stack.mrc") as volume:
        assert volume.geometry.voxel_size is None


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "u2", "f2"])
def test_mrc_mode_in_either_byte_order_round_trips(write, order, dtype):
    values = np.random.default_rng(0).integers(0 if dtype == "u2" else -100, 100, (5, 6, 7)).astype(order + dtype)
    record = denoise_file(write("a.mrc", values, (2.0, 3.0, 4.0)), model=create_function_model())
    assert_valid_mrc(record.output)
    with mrcfile.open(record.output) as result:
        assert np.array_equal(result.data, values) and result.voxel_size.item() == (2, 3, 4)


@pytest.mark.parametrize("flags, expected", [(0, 200), (1, -56)])
def test_mode_0_with_imod_stamp_takes_signedness_from_flags(write, flags, expected):
    path = write("a.rec", np.full((2, 3, 4), -56, np.int8))
    patch_bytes(path, IMOD_STAMP_OFFSET, [IMOD_STAMP, flags], "<i4")
    assert (read_array(path) == expected).all()


def test_mode_0_without_header_hints_detects_unsigned_data(write):
    values = np.random.default_rng(0).normal(128, 10, (8, 16, 16)).astype(np.uint8)
    edit_header(write("a.mrc", values.view(np.int8)), dmin=0, dmax=0)
    assert np.array_equal(read_array("a.mrc"), values)


@pytest.mark.parametrize("exttyp, expected_nsymbt", [(b"SERI", 96), (b"", 0)])
def test_output_header_with_ten_labels_keeps_origin_axes_and_known_extended_header(noisy, exttyp, expected_nsymbt):
    with mrcfile.new("a.mrc", noisy) as file:
        file.set_extended_header(np.arange(96, dtype=np.uint8).view("V1"))
        file.header.exttyp, file.header.origin, file.header.mapr, file.header.maps = exttyp, (1, 2, 3), 3, 2
        for index in range(9):
            file.add_label(f"step {index}")
        labels = file.get_labels()
    assert denoise_file("a.mrc", model=create_function_model()).status == "done"
    assert_valid_mrc("a_denoised.mrc")
    with mrcfile.open("a_denoised.mrc") as result:
        assert result.get_labels() == [*labels[:9], f"step 8; Written by jvs-denoise {VERSION} with unnamed"]
        assert np.array_equal(result.data, noisy)
        assert (result.header.nsymbt, result.header.origin.item(), result.header.maps) == (
            expected_nsymbt,
            (1, 2, 3),
            2,
        )
    assert denoise_file("a.mrc", model=create_function_model()).status == "skipped"


@pytest.mark.parametrize("scale, offset", [(1e-25, 0), (1e25, 0), (1, 1e6), (1, 0)])
def test_output_statistics_at_extreme_scale_pass_validation(write, noisy, scale, offset):
    with np.errstate(all="ignore"):
        write("a.mrc", ((noisy - noisy.mean()) * scale + offset).astype("f4"))
        assert_valid_mrc(denoise_file("a.mrc", model=create_function_model()).output)


@pytest.mark.parametrize("name, compress", [("Müller lab é.MRC.GZ", gzip.compress), ("b.Rec.bz2", bz2.compress)])
def test_compressed_mrc_with_unusual_name_is_read_unless_truncated(write, noisy, name, compress):
    compressed_bytes = compress(write("plain.mrc", noisy).read_bytes())
    Path(name).write_bytes(compressed_bytes)
    assert np.array_equal(read_array(denoise_file(name, model=create_function_model()).output), noisy)
    Path(name).write_bytes(compressed_bytes[:-50])
    with pytest.raises(JvsError, match="truncated"):
        read_array(name)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"mode": 4}, "complex"),
        ({"mode": 101}, "4-bit"),
        ({"nz": 25}, "expected 193,024 bytes, found 185,344"),
        ({"nx": 2**31 - 1, "ny": 2**31 - 1}, "truncated"),
        ({"nsymbt": 2**30}, "truncated"),
        ({"nx": -4}, "not an MRC"),
    ],
)
def test_invalid_header_gives_one_line_error_and_no_output(cli, write, noisy, fields, message):
    edit_header(write("a.mrc", noisy), **fields)
    assert message in get_error_line(cli("jvs-infer", "a.mrc", status=1))
    assert list_relative_paths() == ["a.mrc"]


@pytest.mark.parametrize("content", [b"", b"words " * 500])
def test_non_mrc_content_is_rejected(cli, content):
    Path("a.mrc").write_bytes(content)
    assert "not an MRC" in get_error_line(cli("jvs-infer", "a.mrc", status=1))


def test_float16_output_matches_numpy_cast(write, noisy):
    denoise_file(write("a.mrc", noisy), "half.mrc", model=create_function_model(), float16=True)
    assert_valid_mrc("half.mrc")
    assert np.array_equal(mrcfile.read("half.mrc"), noisy.astype(np.float16))


@pytest.mark.parametrize("scale, offset", [(1e6, 0), (1e-9, 0), (1, 5000)])
def test_float16_output_with_unrepresentable_values_is_rejected(write, noisy, scale, offset):
    with pytest.raises(JvsError, match="float16"):
        denoise_file(write("a.mrc", noisy * scale + offset), model=create_function_model(), float16=True)
    assert list_relative_paths() == ["a.mrc"]


def test_truncated_output_requires_overwrite(write, noisy):
    output = denoise_file(write("a.mrc", noisy), model=create_function_model()).output
    shutil.copy(output, "complete")
    Path(output).write_bytes(Path("complete").read_bytes()[:-4])
    with pytest.raises(JvsError, match="lost parts"):
        denoise_file("a.mrc", model=create_function_model())
    assert denoise_file("a.mrc", model=create_function_model(), overwrite=True).status == "done"
    assert Path(output).read_bytes() == Path("complete").read_bytes()


@given(st.sampled_from([(5, 7, 9), (3, 4, 2500)]), st.sampled_from(["<f4", ">i2"]), st.data())
def test_raw_volume_region_round_trips(shape, dtype, data):
    spans = [sorted(data.draw(st.sets(st.integers(0, length), min_size=2, max_size=2))) for length in shape]
    region = tuple(slice(0, length) if data.draw(st.booleans()) else slice(*span) for span, length in zip(spans, shape))
    expected = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    with RawVolume(create_scratch_file(None, [b"abc", expected.tobytes()]), 3, shape, expected.dtype) as raw:
        assert np.array_equal(raw.read(region), expected[region])
        expected[region] *= -1
        raw.write(region, expected[region])
        assert np.array_equal(raw.read(), expected)


def read_imod_origin(path):
    """IMOD negates the origin if flag 4 or `nversion` declares MRC2014's sign convention."""
    content = Path(path).read_bytes()
    stamp, flags = np.frombuffer(content, "<i4", 2, IMOD_STAMP_OFFSET)
    is_standard = (stamp == IMOD_STAMP and flags & 4) or np.frombuffer(content, "<i4", 1, 108)[0] >= 20140
    is_old_style = not content.startswith(b"MAP", 208)
    origin = np.frombuffer(content, "<f4", 3, 208)[[1, 2, 0]] if is_old_style else np.frombuffer(content, "<f4", 3, 196)
    return (origin * (-1 if is_standard else 1)).tolist()


@pytest.mark.parametrize("flags, version, sign", [(0, 0, -1), (1, 0, -1), (4, 0, 1), (0, 20140, 1), (4, 20140, 1)])
def test_output_origin_of_imod_input_matches_in_imod(write, noisy, flags, version, sign):
    edit_header(write("a.rec", noisy), origin=(10, -20, 30), nversion=version)
    patch_bytes("a.rec", IMOD_STAMP_OFFSET, [IMOD_STAMP, flags], "<i4")
    assert read_imod_origin(copy_volume("a.rec", "b.rec")) == read_imod_origin("a.rec")
    with open_volume(copy_volume("a.rec", "b.zarr")) as result:
        assert result.geometry.origin == (30 * sign, -20 * sign, 10 * sign)


def test_output_origin_of_old_imod_sample_matches_in_imod(data):
    source = data / "formats/visfd_membrane.rec"
    result = copy_volume(source, "b.rec")
    assert any(read_imod_origin(source)) and read_imod_origin(result) == read_imod_origin(source)
    assert MrcHeader(result.read_bytes()).imod["flags"] & 4


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_trailing_bytes_are_rejected_from_one_section(write, noisy, compress):
    content = write("a.mrc", noisy).read_bytes()
    for trailing_bytes in (noisy.nbytes, noisy[0].nbytes):
        Path("a.mrc").write_bytes(compress(content + bytes(trailing_bytes)))
        with pytest.raises(JvsError, match="longer than its header declares"):
            read_array("a.mrc")
    Path("a.mrc").write_bytes(compress(content + bytes(512)))
    assert np.array_equal(read_array("a.mrc"), noisy)


@pytest.mark.parametrize("scale, offset", [(1, 0), (1e-4, 0), (300, 2000)])
def test_float16_output_statistics_match_stored_values(write, noisy, scale, offset):
    source = write("a.mrc", (noisy - noisy.mean()) * scale + offset)
    with mrcfile.open(copy_volume(source, "b.mrc", float16=True)) as result:
        header, stored = result.header, result.data.astype(float)
        actual = [float(header[name]) for name in ("dmin", "dmax", "dmean", "rms")]
    assert actual == pytest.approx([stored.min(), stored.max(), stored.mean(), stored.std()], rel=1e-6, abs=0)
    assert verify_digest(Path("b.mrc"))


def test_preallocation_without_fallocate_creates_sparse_file(monkeypatch, write, noisy):
    monkeypatch.setattr(disk, "_call_fallocate", lambda *_: errno.EOPNOTSUPP)
    with create_scratch_file(Path()) as file:
        disk.preallocate_file(file, 2**24)
        status = os.fstat(file.fileno())
        assert status.st_size == 2**24 and status.st_blocks < 64
        with pytest.raises(OSError, match="No space"):
            disk.preallocate_file(file, 2**60)
    assert np.array_equal(read_array(copy_volume(write("a.mrc", noisy), "b.mrc")), noisy)


def test_content_region_of_large_plane_uses_bounded_memory():
    with mrcfile.new_mmap("a.mrc", (1, 4000, 4000), mrc_mode=1) as file:
        file.data[0, 300:3000, 5:9] = 1
    with open_volume(Path("a.mrc")) as volume, measure_peak_memory() as memory:
        assert find_content_region(volume, 0) == (slice(0, 1), slice(300, 3000), slice(5, 9))
    assert memory.peak < 2**24


def write_tilt_stack(exttyp, angles, section_count):
    """Write a stack with `angles` in the extended header of SerialEM, older FEI software or Tomography 5."""
    record_bytes, offset, dtype, nint_nreal, factor = {
        b"SERI": (8, 0, "<i2", (8, 5), 100),
        b"": (128, 0, "<f4", (0, 32), 1),
        b"FEI1": (768, 100, "<f8", (0, 0), 1),
    }[exttyp]
    records = np.zeros((64, record_bytes), np.uint8)
    records[:, :4] = np.array([record_bytes * (exttyp == b"FEI1")], "<i4").view(np.uint8)
    column = (angles * factor).astype(dtype)[:, None].view(np.uint8)
    records[: len(angles), offset : offset + column.shape[1]] = column
    with mrcfile.new("a.mrc", np.zeros((section_count, 4, 5), "f4"), overwrite=True) as file:
        file.set_extended_header(records.ravel().view("V1"))
        file.header.exttyp = exttyp
    patch_bytes("a.mrc", 128, nint_nreal, "<i2")
    return Path("a.mrc")


@pytest.mark.parametrize("exttyp", [b"SERI", b"", b"FEI1"])
def test_header_hint_with_angle_per_section_detects_tilt_series(exttyp):
    angles = np.linspace(-60, 60, 21)
    for header_angles, section_count in ((angles, 30), (angles, 100), (np.full(21, 30.0), 21)):
        assert (
            read_header_hint(write_tilt_stack(exttyp, header_angles, section_count)).section_kind is SectionKind.UNKNOWN
        )
    Path("a.mrc.gz").write_bytes(gzip.compress(write_tilt_stack(exttyp, angles, 21).read_bytes()))
    hint = read_header_hint(Path("a.mrc.gz"))
    assert (hint.shape, hint.section_kind) == ((21, 4, 5), SectionKind.TILTS)


def test_header_hint_without_angles_uses_space_group_and_labels(write, noisy):
    edit_header(write("a.mrc", noisy), ispg=0)
    assert read_header_hint(Path("a.mrc")).section_kind is SectionKind.UNKNOWN
    edit_header("a.mrc", mz=1)
    assert read_header_hint(Path("a.mrc")).section_kind is SectionKind.IMAGES
    edit_header("a.mrc", label=[b"TILT: Tomographic reconstruction"] + [b""] * 9)
    assert read_header_hint(Path("a.mrc")).section_kind is SectionKind.RECONSTRUCTION
    assert read_header_hint(Path("absent.mrc")) is None


@pytest.mark.parametrize("order", "<>")
def test_old_style_header_origin_is_read_as_z_x_y(write, noisy, order):
    edit_header(write("a.mrc", noisy.astype(order + "f4")), nversion=0)
    patch_bytes("a.mrc", 208, [30, 10, -20], order + "f4")
    assert_valid_mrc(copy_volume("a.mrc", "b.mrc"))
    assert read_imod_origin("b.mrc") == [10, -20, 30]
    with open_volume(Path("a.mrc")) as volume:
        assert volume.geometry.origin == (-30, 20, -10)


def test_samples_without_map_identifier_have_origin_only_if_old_style(data):
    source = data / "formats/tardis_dualaxis.mrc"
    assert read_imod_origin(copy_volume(source, "b.mrc")) == read_imod_origin(source) == [0, 0, 4640]
    with open_volume(data / "formats/pytom_no_mapid_mask.mrc") as volume:  # bytes 212 to 219 are machst and rms
        assert volume.geometry.origin == (0, 0, 0)


@pytest.mark.parametrize(
    "version, origin, expected_version",
    [(0, (10, -20, 30), 0), (-1, (0, 0, 30), 0), (20140, (10, -20, 30), 20141), (0, (0, 0, 0), 20141)],
)
def test_output_origin_without_imod_stamp_matches_in_imod_and_mrcfile(write, noisy, version, origin, expected_version):
    edit_header(write("a.mrc", noisy), origin=origin, nversion=version)
    for output in (copy_volume("a.mrc", "b.mrc"), copy_volume("b.mrc", "c.mrc")):
        assert read_imod_origin(output) == read_imod_origin("a.mrc") and verify_digest(output)
        with mrcfile.open(output) as file:
            assert (file.header.origin.item(), file.header.nversion) == (origin, expected_version)


def is_flipped_in_imod(path):
    with mrcfile.open(path, header_only=True) as file:
        header = file.header
    has_imod_stamp = np.frombuffer(header.tobytes(), header.mode.dtype, 1, IMOD_STAMP_OFFSET)[0] == IMOD_STAMP
    is_fei = header.exttyp.item().startswith(b"FEI") and header.nversion == 20140
    return not has_imod_stamp and (is_fei or header.mapr == -2)


@pytest.mark.parametrize("exttyp, order", [(b"FEI1", "<"), (b"FEI2", "<"), (b"FEI3", "<"), (b"FEI1", ">")])
@pytest.mark.parametrize("version, stamp, expected", [(20140, 0, True), (20141, 0, False), (20140, IMOD_STAMP, False)])
def test_output_of_fei_input_has_same_y_direction_in_imod(noisy, exttyp, order, version, stamp, expected):
    with mrcfile.new("a.mrc", noisy.astype(order + "f4")) as file:
        file.set_extended_header(np.zeros(768, "V1"))
        file.header.exttyp, file.header.nversion = exttyp, version
    patch_bytes("a.mrc", IMOD_STAMP_OFFSET, stamp, order + "i4")
    assert_valid_mrc(copy_volume("a.mrc", "b.mrc"))
    assert is_flipped_in_imod("b.mrc") == is_flipped_in_imod("a.mrc") == expected
    assert np.array_equal(mrcfile.read("b.mrc"), noisy)


def test_output_of_input_with_negative_mapr_has_same_y_direction_in_imod(write, noisy):
    edit_header(write("a.mrc", noisy, (2.0, 3.0, 4.0)), mapr=-2)
    assert_only_violation(copy_volume("a.mrc", "b.mrc"), "Invalid axis mapping")
    with mrcfile.open("b.mrc") as file:
        assert is_flipped_in_imod("b.mrc") and np.array_equal(file.data, noisy) and file.voxel_size.item() == (2, 3, 4)


def test_axis_mapping_is_rejected_if_invalid_but_defaults_if_unset(write, noisy):
    edit_header(write("a.mrc", noisy), mapc=-1)
    with pytest.raises(JvsError, match="mapc, mapr, maps are -1, 2, 3"):
        read_array("a.mrc")
    edit_header("a.mrc", mapc=0, mapr=0, maps=0)
    assert_valid_mrc(copy_volume("a.mrc", "b.mrc"))


@pytest.mark.parametrize("name", ["a.npy", "small.npy", "a.h5"])
def test_unsupported_format_error_lists_supported_formats(cli, noisy, name):
    np.save("a.npy", noisy)
    np.save("small.npy", noisy[:2, :2, :2])
    Path("a.h5").write_bytes(b"\x89HDF\r\n\x1a\n\x03\x08\x08".ljust(4096, b"\0"))  # a version 3 superblock
    message = get_error_line(cli("jvs-infer", name, status=1))
    assert "supported formats are" in message and all(suffix in message for suffix in (".mrc", ".tif", ".zarr"))
