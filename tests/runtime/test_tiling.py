import math
import re
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from jvs.runtime import JvsError, Model, denoise_file
from jvs.runtime.errors import DeviceMemoryError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.planner import RESERVED_HOST_BYTES, find_fastest_tile
from jvs.runtime.streaming.tiles import generate_tiles
from jvs.runtime.volumes.base import ArrayVolume, VolumeWriter
from tests.helpers import (
    EXECUTORS,
    assert_valid_mrc,
    compute_max_error,
    count_slot_bytes,
    create_function_model,
    read_array,
)

SHAPES = st.tuples(*[st.integers(1, 45)] * 3)


@given(SHAPES, SHAPES, st.integers(0, 5), st.integers(1, 4))
def test_tiles_cover_each_voxel_once_and_keep_their_halo(shape, requested_tile, halo, step):
    model = create_function_model(halo=halo, step=step, tile=[max(n, 6) for n in requested_tile])
    metadata, tile_shape, coverage = model.metadata, model.select_tile_shape(shape), np.zeros(shape, int)
    for tile in generate_tiles(shape, tile_shape, metadata):
        coverage[tile.valid_region] += 1
        axes = zip(tile.output_region, tile.valid_region, metadata.get_padded_shape(shape), tile_shape)
        for output_span, valid_span, padded_length, tile_length in axes:
            assert output_span.start % step == 0 and output_span.stop <= padded_length
            assert output_span.stop - output_span.start == tile_length
            assert output_span.start == 0 or valid_span.start - output_span.start >= halo
            assert output_span.stop == padded_length or output_span.stop - valid_span.stop >= halo
    assert (coverage == 1).all()


@given(SHAPES, st.integers(0, 3), st.integers(1, 4), st.sampled_from(["reflect", "zeros"]))
@pytest.mark.parametrize("executor", EXECUTORS)
def test_tiled_result_matches_untiled(executor, shape, halo, step, padding):
    def apply_box_filter(x):
        return ndimage.uniform_filter(x, 2 * halo + 1, mode="constant")

    volume = np.random.default_rng(0).random(shape, np.float32)
    padded = np.pad(volume, [(0, -n % step) for n in shape], "symmetric" if padding == "reflect" else "constant")
    result = create_function_model(
        apply_box_filter, halo, step, padding=padding, executor=executor, tile=(16, 20, 24)
    ).run(volume)
    np.testing.assert_allclose(result, apply_box_filter(padded)[*map(slice, shape)], atol=1e-5)


@given(st.tuples(*[st.integers(1, 5000)] * 3), st.integers(10**5, 10**8))
def test_selected_tile_fits_budget_and_is_multiple_of_step(shape, max_voxels):
    tile = find_fastest_tile(
        shape, ModelMetadata("tomogram", (20,) * 3, (4,) * 3, (4,) * 3), lambda t: math.prod(t) <= max_voxels
    )
    assert math.prod(tile) <= max_voxels and all(n % 4 == 0 for n in tile)


def test_tile_memory_for_larger_volume_stays_within_budget():
    """With a halo, larger tiles are faster, so only the budget stops them from growing with the volume."""
    model = create_function_model(halo=20, step=4, memory=RESERVED_HOST_BYTES + 2**28)
    for shape in ((512, 1024, 1024), (1280, 2048, 2048)):
        assert 2**27 < count_slot_bytes(model, model.select_tile_shape(shape)) <= 2**28


def test_bundled_model_result_is_independent_of_tile_shape(model, sample):
    volume = sample[1][:61, :90, :103]
    assert compute_max_error(Model.load(precision="fp32", tile=(52, 60, 71)).run(volume), model.run(volume)) < 1e-3


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 161), (1, 50, 33), (7, 47, 35), (41, 3, 2)])
def test_model_accepts_any_shape(model, shape):
    result = model.run(np.random.default_rng(0).standard_normal(shape))
    assert result.shape == shape and result.dtype == np.float32 and np.isfinite(result).all()


def test_huge_requested_tile_is_limited_to_32_bit_indices():
    model = Model.load(tile=(4096,) * 3)
    assert (
        2**28
        < math.prod(model.metadata.get_input_shape(model.select_tile_shape((2000, 4096, 4096))))
        * model.metadata.max_tensor_elements_per_voxel
        < 2**31
    )


def test_insufficient_memory_error_names_sufficient_budget(noisy):
    with pytest.raises(JvsError, match="--memory") as error:
        Model.load(memory="100M").run(noisy)
    required_memory = re.search(r"--memory (\d+M)", str(error.value))[1]
    assert Model.load(memory=required_memory).run(noisy).shape == noisy.shape


def test_reader_memory_counts_against_budget(noisy):
    volume = ArrayVolume(noisy)
    volume.reader_bytes = 512 * 2**20
    with pytest.raises(JvsError, match="--memory 713M"):
        create_function_model(memory="400M").stream_volume(volume, ArrayVolume(np.empty_like(noisy)))


def test_tile_for_huge_plane_fits_budget():
    model = Model.load(memory="400M")
    tile = model.select_tile_shape((1, 16000, 16000))
    activation_bytes = model.backend.activation_bytes_per_voxel * model.metadata.count_effective_voxels(tile)
    assert RESERVED_HOST_BYTES + count_slot_bytes(model, tile) + activation_bytes <= 400 * 2**20


class CountingWriter(VolumeWriter):
    voxel_count = 0

    def write(self, region, values):
        self.voxel_count += values.size


@pytest.mark.parametrize("is_constant", [False, True])
def test_streaming_huge_plane_allocates_less_than_one_plane(is_constant):
    row = np.ones(4000, np.float32) if is_constant else np.random.default_rng(0).random(4000, np.float32)
    volume, writer = ArrayVolume(np.broadcast_to(row, (1, 6000, 4000))), CountingWriter()
    tracemalloc.start()
    create_function_model(halo=2, normalisation="zscore", memory=RESERVED_HOST_BYTES + 2**23).stream_volume(
        volume, writer
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 6000 * 4000 / 3 and writer.voxel_count > 0


@pytest.mark.parametrize("shape", [(600, 128, 128), (6, 512, 3200)])
def test_peak_memory_does_not_grow_with_volume(write, shape):
    volume = np.random.default_rng(0).random(shape, np.float32)
    write("big.mrc", volume)
    model = create_function_model(halo=2, memory=RESERVED_HOST_BYTES + 2**23)
    tracemalloc.start()
    denoise_file("big.mrc", model=model)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < volume.nbytes / 3
    assert np.array_equal(read_array("big_denoised.mrc"), volume)
    assert_valid_mrc("big_denoised.mrc")


def test_write_overlaps_compute():
    computed, second_tile_computed = [], threading.Event()

    def run_network(x):
        computed.append(1)
        if len(computed) == 2:
            second_tile_computed.set()
        return x

    class WaitingWriter(VolumeWriter):
        def write(self, region, values):
            assert second_tile_computed.wait(20), "the next tile did not start while this one was being written"

    create_function_model(run_network, tile=(4, 8, 8)).stream_volume(ArrayVolume(np.ones((16, 8, 8))), WaitingWriter())
    assert len(computed) == 4


def test_device_oom_retries_with_smaller_tiles(write, noisy):
    tile_sizes = []

    def run_on_small_device(x):
        tile_sizes.append(x.size)
        if x.size > 9000 and len(tile_sizes) > 1:
            raise DeviceMemoryError("out of memory")
        return x

    record = denoise_file(
        write("a.mrc", noisy), model=create_function_model(run_on_small_device, halo=1, tile=(16, 40, 48))
    )
    assert math.prod(record.tile) <= 9000 and np.array_equal(read_array(record.output), noisy)
    assert_valid_mrc(record.output)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_non_finite_output_raises_and_leaves_no_file(write, noisy, executor):
    with pytest.raises(JvsError, match="model returned NaN"):
        denoise_file(write("a.mrc", noisy), model=create_function_model(lambda x: x * np.nan, executor=executor))
    assert [path.name for path in Path().iterdir()] == ["a.mrc"]
