"""Mapping of named TIFF and Zarr axes to (T, Z, Y, X)."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.volumes import open_volume, staging
from jvs.runtime.volumes.axes import map_axes, validate_volume_axes
from tests.helpers import create_function_model
from tests.runtime.formats import write_ome_zarr

AXIS_LENGTHS = {"t": 2, "c": 5, "z": 6, "y": 7, "x": 9}


def make_index_array(shape):
    return np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)


@st.composite
def draw_stored_array(draw):
    """Draw a ZYX or TZYX array, its transposition with optional singleton axes, and the stored axis names."""
    names = draw(st.sampled_from(["zyx", "tzyx"]))
    values = make_index_array([AXIS_LENGTHS[name] for name in names])
    singleton_axes = "".join(name for name in "ct" if name not in names and draw(st.booleans()))
    order = draw(st.permutations(range(len(singleton_axes + names))))
    stored = values.reshape((1,) * len(singleton_axes) + values.shape).transpose(order)
    return values, stored, "".join((singleton_axes + names)[axis] for axis in order)


def assert_volume_equals(path, values):
    with open_volume(path) as volume:
        volume.validate_depth_axis()
        assert volume.frame_count == np.prod(values.shape[:-3])
        assert np.array_equal(volume.read(), values.reshape(-1, *values.shape[-2:]))


@given(draw_stored_array(), st.sampled_from([None, "zlib"]), st.sampled_from("<>"))
def test_tiff_axes_in_any_order_are_read_as_tzyx(arrays, compression, order):
    values, stored, names = arrays
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "a.tif")
        options = {"compression": compression, "byteorder": order, "photometric": "minisblack"}
        tifffile.imwrite(path, stored, metadata={"axes": names.upper()}, **options)
        assert_volume_equals(path, values)


@given(draw_stored_array(), st.integers(4, 8), st.sampled_from([1, 2, 256]))
def test_zarr_axes_in_any_order_are_read_as_tzyx(arrays, chunk_length, chunks_per_block):
    values, stored, names = arrays
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "_MAX_CHUNKS_PER_BLOCK", chunks_per_block)
        write_ome_zarr(Path(directory, "a.zarr"), stored, names, chunks=(chunk_length,) * stored.ndim)
        assert_volume_equals(Path(directory, "a.zarr"), values)


@settings(max_examples=200)
@given(st.permutations("tczyx"), st.sets(st.sampled_from("tcz")))
def test_volume_axes_validation_accepts_only_zyx_and_tzyx(names, singletons):
    shape = tuple(1 if name in singletons else AXIS_LENGTHS[name] for name in names)
    try:
        validate_volume_axes(map_axes(shape, "".join(names)).axis_names)
    except JvsError:
        is_accepted = False
    else:
        is_accepted = True
    assert is_accepted == ("c" in singletons and "z" not in singletons)


@pytest.mark.parametrize("shape", [(6, 7, 9), (2, 6, 7, 9), (6, 7, 1), (6, 1, 9), (6, 7, 3)])
@pytest.mark.parametrize("singleton_axes", [None, 0, 1, -1])
def test_unnamed_axes_are_read_in_stored_order(shape, singleton_axes):
    values = make_index_array(shape)
    if singleton_axes is not None and 1 not in shape:
        tifffile.imwrite("a.tif", np.expand_dims(values, singleton_axes), photometric="minisblack")
    else:
        tifffile.imwrite("a.tif", values, photometric="minisblack")
    assert_volume_equals(Path("a.tif"), values)


@pytest.mark.parametrize(
    "names, message",
    [("cyx", "channels"), ("tcyx", "channels"), ("tyx", "time points"), ("czyx", "channels"), ("yx", "single image")],
)
@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.zarr"])
def test_non_volume_axes_are_readable_but_rejected_as_tomogram(names, message, name):
    values = make_index_array([AXIS_LENGTHS[axis] for axis in names])
    if name == "a.zarr":
        write_ome_zarr(name, values, names)
    else:
        tifffile.imwrite(name, values, imagej=name == "a.tif" and names != "czyx", metadata={"axes": names.upper()})
    with open_volume(Path(name)) as volume:
        assert volume.frame_count == np.prod(values.shape[:-3])
        assert np.array_equal(volume.read().ravel(), values.ravel())
    with pytest.raises(JvsError, match=message):
        denoise_file(name, "b.mrc", model=create_function_model())


@pytest.mark.parametrize("shape", [(3, 7, 9), (6, 3, 7, 9)])
def test_planar_rgb_tiff_is_rejected_as_tomogram(shape):
    tifffile.imwrite("a.tif", make_index_array(shape), photometric="rgb", planarconfig="separate")
    with pytest.raises(JvsError, match="colours"):
        denoise_file("a.tif", model=create_function_model())
