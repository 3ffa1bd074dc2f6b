"""`Model.run_inference`: regions, estimates, progress, cancellation and lazy inputs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from jvs.runtime import CancelledError, JvsError, Model
from jvs.runtime.settings import Options
from jvs.runtime.volumes.base import ArrayVolume
from tests.helpers import EXECUTORS, ROOT, compute_max_error, create_function_model

VOLUME = np.random.default_rng(0).standard_normal((21, 30, 37), "f4")


class RecordingArray:
    """A lazy array that records the index of each read."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks, self.indices = array, array.shape, array.dtype, chunks, []

    def __getitem__(self, index):
        self.indices.append(index)
        return self.array[index]


def filter_and_pool(values):
    """Has an input context of 2, a step of 2 and a halo of 3."""
    values = ndimage.uniform_filter(values, 5)[2:-2, 2:-2, 2:-2]
    pooled = values[::2, ::2, ::2].repeat(2, 0).repeat(2, 1).repeat(2, 2)
    return ndimage.uniform_filter((values + pooled) / 2, 5, mode="constant")


@st.composite
def regions(draw, shape):
    starts = [draw(st.integers(0, length - 1)) for length in shape]
    return tuple(slice(start, draw(st.integers(start + 1, length))) for start, length in zip(starts, shape))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_region_equals_that_part_of_full_result(executor):
    series = np.stack([VOLUME, np.full_like(VOLUME, 3), 5 * VOLUME[::-1] + np.arange(37, dtype="f4")])
    model = create_function_model(
        filter_and_pool, 3, 2, "zscore", input_context=2, executor=executor, tile=(16, 20, 20)
    )
    expected = model.run(series, strength=0.7)

    @given(regions(VOLUME.shape))
    def check_region(region):
        fractions = []
        result = model.run_inference(series, region=region, strength=0.7, progress=fractions.append)
        assert result.region == region and fractions[-1] == pytest.approx(1)
        np.testing.assert_allclose(result.array, expected[:, *region], atol=1e-4)

    with model:
        check_region()


@pytest.mark.parametrize("transform", [None, "downsampling", "mask"])
def test_bundled_model_region_uses_whole_volume_parameters(model, sample, transform):
    volume, options = np.tile(sample[1][:32, :40], 3)[..., :230].copy(), {"beam_axis": "x"}
    if transform == "downsampling":
        options = {"voxel_size": 7}
    elif transform == "mask":
        volume = (volume + 20 * volume.std()) * ndimage.gaussian_filter((np.arange(230) < 180).astype("f4"), 3)
    params = next(model.task.estimate_frame_params(ArrayVolume(volume), Options(**options)))
    assert (params.transform is None) == (transform is None)
    expected = model.run_inference(volume, **options)
    for region in (np.s_[3:17, 20:, 101:118], np.s_[:, :1, -61:]):
        fractions = []
        result = model.run_inference(volume, region=region, progress=fractions.append, **options)
        assert np.abs(result.array - expected.array[region]).max() < 1e-3 * expected.array[..., :150].std()
        assert result.estimates == expected.estimates and "contrast" in result.estimates
        assert fractions[-1] == pytest.approx(1)


def test_light_field_region_is_in_result_coordinates():
    views, region = np.random.default_rng(0).poisson(20, (2, 4, 40, 120)), np.s_[1:3, 5:20, 70:90]
    with Model.load(ROOT / "tests/stored/format2/lightfield.onnx", device="cpu", precision="fp32") as model:
        result = model.run_inference(views, region=region)
        assert model.get_result_shape(views) == (5, 40, 120) and result.voxel_size == model.metadata.voxel_size
        assert compute_max_error(result.array, model.run(views)[:, *region]) < model.task.seam_tolerance


@pytest.mark.parametrize(
    "options, message",
    [
        ({"region": np.s_[:, :]}, "three slices"),
        ({"region": np.s_[:, :, ::2]}, "step of 1"),
        ({"region": np.s_[0, :, :]}, "three slices"),
        ({"region": np.s_[:, 30:, :]}, "no voxel"),
        ({"header_voxel_size": 10}, "three positive numbers"),
        ({"header_voxel_size": (1, 1, 0)}, "three positive numbers"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(JvsError, match=message):
        create_function_model().run_inference(VOLUME, **options)


def test_warnings_are_returned_and_not_logged(model, noisy, caplog):
    result = model.run_inference(noisy, header_voxel_size=(40, 40, 40))
    assert "40 Å" in result.warnings[0] and result.voxel_size == (40, 40, 40) and not caplog.records


def test_progress_increases_to_one():
    fractions = []
    create_function_model(tile=(7, 30, 37)).run_inference(VOLUME, progress=fractions.append)
    assert fractions == pytest.approx([1 / 3, 2 / 3, 1])


@pytest.mark.parametrize("executor", EXECUTORS)
def test_cancellation_affects_only_its_own_run(executor):
    cancel_event, cancelled_tiles = threading.Event(), []

    def cancel_on_large_input(values):
        if values.max() > 100:
            cancelled_tiles.append(values.shape)
            cancel_event.set()
        return values

    with create_function_model(cancel_on_large_input, executor=executor, tile=(4, 30, 37)) as model:
        with ThreadPoolExecutor() as pool:
            other_run = pool.submit(model.run, VOLUME)
            with pytest.raises(CancelledError):
                model.run_inference(VOLUME + 200, cancel_event=cancel_event)
        assert len(cancelled_tiles) == 1
        assert np.array_equal(other_run.result(), VOLUME) and np.array_equal(model.run(VOLUME), VOLUME)


def test_cancellation_stops_parameter_estimation(model):
    cancel_event = threading.Event()

    class CancellingArray(RecordingArray):
        def __getitem__(self, index):
            cancel_event.set()
            return super().__getitem__(index)

    array = CancellingArray(np.tile(VOLUME, (3, 3, 3)))
    with pytest.raises(CancelledError):
        model.run_inference(array, cancel_event=cancel_event)
    assert len(array.indices) == 1


@pytest.mark.parametrize("kind", ["dask", "zarr", "memmap"])
def test_lazy_series_equals_array(kind):
    series, chunks = (1000 + 100 * np.stack([VOLUME, VOLUME[::-1]])).astype(">i2"), (1, 8, 16, 16)
    np.save("series.npy", series)
    lazy_series = {
        "dask": lambda: dask.array.from_array(series, chunks),
        "zarr": lambda: zarr.create_array("series.zarr", data=series, chunks=chunks),
        "memmap": lambda: np.load("series.npy", mmap_mode="r"),
    }[kind]()
    model = create_function_model(filter_and_pool, 3, 2, "zscore", input_context=2, tile=(16, 30, 24))
    assert np.array_equal(model.run(lazy_series), model.run(series))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_region_reads_only_its_own_tiles(executor):
    array = RecordingArray(VOLUME)
    model = create_function_model(halo=1, executor=executor)
    assert np.array_equal(
        model.run_inference(array, region=np.s_[10:14, 10:14, 10:14]).array, VOLUME[10:14, 10:14, 10:14]
    )
    assert array.indices == [np.s_[9:15, 9:15, 9:15]]


def test_chunked_array_is_indexed_once_per_chunk(monkeypatch):
    monkeypatch.setattr("jvs.runtime.streaming.host_executor._CHUNK_VOXELS", 3 * VOLUME[0].size)
    array = RecordingArray(VOLUME, chunks=(8, 30, 37))
    assert np.array_equal(create_function_model(tile=VOLUME.shape).run(array), VOLUME)
    assert [index[0] for index in array.indices] == [slice(0, 8), slice(8, 16), slice(16, 21)]


def test_lazy_array_of_unknown_length_is_rejected():
    array = dask.array.from_array(VOLUME)
    with pytest.raises(JvsError, match="unknown length"):
        create_function_model().run(array[array[:, 0, 0] > 0])
