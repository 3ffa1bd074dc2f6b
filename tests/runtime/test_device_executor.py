"""Compares `DeviceExecutor`, on a fake device in host memory, with `HostExecutor`."""

import itertools
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.tomogram.task import PARAM_ESTIMATORS
from jvs.runtime.volumes import create_volume_writer, read_provenance_tag, verify_digest
from jvs.runtime.volumes.base import ArrayVolume, OutputSpec, VolumeWriter
from tests.helpers import EXECUTORS, assert_valid_mrc, create_function_model, list_relative_paths, read_array

pytest.importorskip("onnxruntime")
INPUT_CONTEXT = 2


def filter_asymmetrically(values):
    """It differs on every axis and direction, so a wrong axis order or mirror changes the result."""
    mixed = values + 0.5 * np.roll(values, (1, 2, -1), (0, 1, 2)) - 0.25 * np.roll(values, (-2, 0, 1), (0, 1, 2))
    return ndimage.uniform_filter(mixed[(slice(INPUT_CONTEXT, -INPUT_CONTEXT),) * 3], 3, mode="constant") / 2


def create_model(executor, **options):
    return create_function_model(
        filter_asymmetrically, halo=1, step=2, input_context=INPUT_CONTEXT, executor=executor, **options
    )


@settings(max_examples=80)
@given(
    shape=st.tuples(*[st.integers(1, 23)] * 3),
    tile=st.tuples(*[st.integers(6, 24)] * 3),
    axes=st.sampled_from(list(itertools.permutations(range(3)))),
    dtypes=st.lists(st.sampled_from(["f4", "f2", ">f4", ">f2", "i2", "u1", "f8", "i4"]), min_size=1, max_size=2),
    strength=st.sampled_from([1, 0.3, 0]),
    fill_value=st.sampled_from([None, 0.0]),
    scale=st.sampled_from([8.0, -8.0]),
)
def test_device_executor_matches_host_executor(shape, tile, axes, dtypes, strength, fill_value, scale):
    parts = np.random.default_rng(0).normal(100, 8, (len(dtypes), *shape))
    parts[:, 0, 0, 0], parts[:, -1, :, shape[2] // 2 :] = 250, 0
    parts = [part.astype(dtype) for part, dtype in zip(parts, dtypes)]
    params = PreprocessingParams(100.0, scale, clip_limit=2.5, fill_value=fill_value, axes=axes)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(PARAM_ESTIMATORS, "test", lambda *_: params)
        monkeypatch.setattr("jvs.runtime.tasks.tomogram.halves._Pair.check_content", lambda *_: None)
        expected, actual = (
            create_model(executor, normalisation="test", tile=tile).run(*parts, strength=strength)
            for executor in EXECUTORS
        )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "suffix, float16", [("mrc", False), ("mrc", True), ("tif", False), ("zarr", False), ("zarr", True)]
)
def test_result_file_matches_host_executor_and_has_valid_digest(write, noisy, suffix, float16):
    source, results = write("a.mrc", noisy), {}
    for executor in EXECUTORS:
        model = create_model(executor, normalisation="zscore", tile=(16, 22, 30))
        results[executor] = Path(denoise_file(source, f"{executor}.{suffix}", model=model, float16=float16).output)
    expected, actual = results.values()
    np.testing.assert_allclose(read_array(actual), read_array(expected), rtol=1e-3 if float16 else 0, atol=1e-5)
    assert verify_digest(actual) and read_provenance_tag(actual).payload == read_provenance_tag(expected).payload


@pytest.mark.parametrize(
    "scale, offset, float16",
    [(1, 0, False), (1e-25, 0, False), (1e25, 0, False), (1, 1e4, False), (1e-3, 0, True), (300, 2000, True)],
)
@pytest.mark.parametrize("normalisation", ["zscore", "none"])
def test_writer_statistics_match_voxels_at_any_scale(noisy, scale, offset, float16, normalisation):
    volume, path = ArrayVolume((scale * noisy + offset).astype(np.float32)), Path("a.mrc")
    with create_volume_writer(path, path, OutputSpec(volume.shape, 1, volume.geometry, float16)) as writer:
        create_function_model(normalisation=normalisation, executor="device", tile=(10, 16, 20)).stream_volume(
            volume, writer
        )
        writer.finalise_output()
    moments, voxels = writer.moments, read_array(path).astype(np.float64)
    assert (moments.minimum, moments.maximum, moments.count) == (voxels.min(), voxels.max(), voxels.size)
    assert moments.std == pytest.approx(voxels.std(), rel=1e-5, abs=0)
    assert abs(moments.mean - voxels.mean()) <= 1e-5 * voxels.std() + 1e-7 * abs(voxels.mean())


@pytest.mark.parametrize(
    "scale, offset, message", [(1e6, 0, "too large"), (1e-9, 0, "too coarse"), (1, 2e4, "too coarse")]
)
def test_float16_result_out_of_range_is_rejected(write, noisy, scale, offset, message):
    source = write("a.mrc", (scale * noisy + offset).astype(np.float32))
    with pytest.raises(JvsError, match=message):
        denoise_file(source, model=create_function_model(executor="device"), float16=True)
    assert list_relative_paths() == ["a.mrc"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("network", [np.nan_to_num, lambda x: x], ids=["masking network", "identity network"])
def test_non_finite_input_voxel_is_reported_as_input_error(noisy, value, network):
    volume = noisy.copy()
    volume[13, 21, 37] = value
    with pytest.raises(JvsError) as host_error:
        create_function_model().run(volume)
    with pytest.raises(JvsError) as device_error:
        create_function_model(network, halo=2, executor="device", tile=(10, 16, 20)).run(volume)
    assert str(device_error.value) == str(host_error.value)


@pytest.mark.parametrize("value", [1e4, -1e9, 1e30])
def test_outlier_bypasses_network_unchanged(noisy, value):
    volume = noisy.copy()
    volume[5, 6, 7] = value
    result = create_function_model(lambda x: x / 2, normalisation="zscore", executor="device").run(volume)
    assert result[5, 6, 7] == pytest.approx(value, rel=0.01)


class CountingVolume(ArrayVolume):
    def __init__(self, array):
        super().__init__(array)
        self.regions = []

    def read_into(self, region, out):
        self.regions.append(region)
        super().read_into(region, out)

    def write(self, region, values):
        self.regions.append(region)
        super().write(region, values)

    def count_accesses(self):
        counts = np.zeros(self.shape, int)
        for region in self.regions:
            counts[region] += 1
        return counts


@given(st.tuples(*[st.integers(1, 40)] * 3), st.tuples(*[st.integers(6, 24)] * 3))
def test_each_voxel_is_read_once_and_written_once_in_whole_rows(shape, tile):
    source, result = CountingVolume(np.ones(shape, np.float32)), CountingVolume(np.empty(shape, np.float32))
    create_model("device", tile=tile).stream_volume(source, result)
    assert (source.count_accesses() == 1).all() and (result.count_accesses() == 1).all()
    assert {region[2] for region in source.regions + result.regions} == {slice(0, shape[2])}


def test_small_device_rereads_only_z_overlap_and_gives_same_result():
    volume = np.random.default_rng(0).random((40, 60, 30), np.float32)
    source, result = CountingVolume(volume), np.empty_like(volume)
    model = create_model("device", tile=(16, 16, 16))
    model._pipeline.executor._max_resident_bytes = 0
    model.stream_volume(source, ArrayVolume(result))
    counts = source.count_accesses()
    assert counts.max() == 2 and (counts == counts[:, :1, :1]).all()
    np.testing.assert_allclose(result, create_model("host").run(volume), atol=1e-5)


def test_device_memory_does_not_grow_with_volume_depth():
    peak_bytes = []
    for depth in (100, 1000):
        model = create_model("device", tile=(32, 64, 128))
        model.run(np.ones((depth, 128, 128), np.float32))
        peak_bytes.append(model.backend.device.peak_bytes)
        model.close()
        assert not model.backend.device.buffers
    assert peak_bytes[1] < 1.5 * peak_bytes[0] and peak_bytes[1] < 1000 * 128 * 128 * 4 / 3


def test_device_oom_halves_tile_and_writes_complete_file(write):
    volume = np.random.default_rng(0).random((96, 128, 160), np.float32)
    model = create_function_model(halo=1, executor="device", tile=volume.shape)
    model.backend.device.capacity = 3 * volume.nbytes
    record = denoise_file(write("a.mrc", volume), model=model)
    assert math.prod(record.tile) <= volume.size / 2 and np.array_equal(read_array(record.output), volume)
    assert verify_digest(Path(record.output))
    assert_valid_mrc(record.output)


def test_full_disk_leaves_no_file_and_model_usable(monkeypatch, write, noisy):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    source, model = write("a.mrc", noisy), create_function_model(executor="device", tile=(8, 16, 16))
    with monkeypatch.context() as full_disk, pytest.raises(OSError, match="No space"):
        full_disk.setattr(os, "pwrite", raise_disk_full)
        denoise_file(source, model=model)
    assert list_relative_paths() == ["a.mrc"]
    assert np.array_equal(read_array(denoise_file(source, model=model).output), noisy)


def test_cancellation_stops_and_leaves_no_file(write, noisy):
    def cancel_inference(values):
        model.cancelled.set()
        return values

    model = create_function_model(cancel_inference, executor="device", tile=(8, 16, 16))
    with pytest.raises(JvsError, match="interrupted"):
        denoise_file(write("a.mrc", noisy), model=model)
    assert list_relative_paths() == ["a.mrc"]


def test_read_compute_and_write_run_concurrently(monkeypatch):
    """Each stage waits, in a different strip, until the other two have started."""
    monkeypatch.setattr(EXECUTORS["device"], "thread_count", 8)  # a reader for each blocked read
    barrier, tile_counter = threading.Barrier(3, timeout=20), itertools.count()
    has_computed = [threading.Event(), threading.Event()]

    class BlockingVolume(ArrayVolume):
        def read_into(self, region, out):
            if index := region[0].start // 4:
                assert has_computed[index - 1].wait(20)
            if index == 2:
                barrier.wait()
            super().read_into(region, out)

    def run_network(values):
        if (index := next(tile_counter)) < 2:
            has_computed[index].set()
        if index == 1:
            barrier.wait()
        return values

    class BlockingWriter(VolumeWriter):
        def write(self, region, values):
            if region[0].start == 0:
                barrier.wait()

    create_function_model(run_network, executor="device", tile=(4, 8, 8)).stream_volume(
        BlockingVolume(np.ones((12, 8, 8), np.float32)), BlockingWriter()
    )
    assert next(tile_counter) == 3 and not barrier.broken


def test_threads_with_different_shapes_and_dtypes_share_one_model():
    rng, model, reference = np.random.default_rng(0), create_model("device", tile=(12, 12, 12)), create_model("host")
    volumes = [rng.random(rng.integers(5, 30, 3)).astype(dtype) for dtype in ("f4", "f2") * 6]
    with ThreadPoolExecutor(4) as pool:
        for volume, result in zip(volumes, pool.map(model.run, volumes)):
            np.testing.assert_allclose(result, reference.run(volume), atol=1e-5)
