"""The host's I/O optimisations, float16 casts and write coalescing, must not change any result."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jvs.runtime import JvsError, denoise_file
from jvs.runtime.volumes import verify_digest
from jvs.runtime.volumes.casts import cast_into, cast_to_float16
from jvs.runtime.volumes.chunking import split_regions
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.write_coalescing import WriteCoalescer
from tests.helpers import create_function_model, list_relative_paths, read_array

ALL_FLOAT16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16)
FINITE_FLOAT16_VALUES = ALL_FLOAT16_VALUES[np.isfinite(ALL_FLOAT16_VALUES)]


@pytest.mark.parametrize("values", [FINITE_FLOAT16_VALUES, ALL_FLOAT16_VALUES], ids=["finite", "all"])
def test_float16_to_float32_cast_matches_numpy_for_all_values(values):
    out = np.empty((values.size, 2), np.float32)[:, 0]
    cast_into(values, out)
    assert out.tobytes() == values.astype(np.float32).tobytes()


def test_float32_to_float16_cast_matches_numpy_at_and_near_ties():
    exact = np.sort(FINITE_FLOAT16_VALUES.astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    tie_neighbours = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    values = np.concatenate([exact, ties, *tie_neighbours, np.float32([1e-45, -1e-45, 1e-20, -1e-20])])
    assert cast_to_float16(values).tobytes() == values.astype("<f2").tobytes()


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_non_finite_float16_input_is_rejected(noisy, non_finite_value):
    values = noisy.astype(np.float16)
    values[-1, -1, -1] = non_finite_value
    with open("raw", "w+b", buffering=0) as file:
        file.write(values.tobytes())
        volume = RawVolume(file, 0, values.shape, values.dtype)
        with pytest.raises(JvsError, match="NaN or infinite"):
            create_function_model().stream_volume(volume, volume)


@pytest.fixture
def raw_volume():
    with RawVolume(open("raw", "w+b", buffering=0), 10, (6, 20, 31), np.dtype("<f4")) as volume:
        yield volume


@pytest.mark.parametrize("thread_count", [1, 4])
def test_partial_rows_in_any_order_are_coalesced(raw_volume, thread_count):
    values = np.random.default_rng(0).random(raw_volume.shape, np.float32)
    coalescer, regions = WriteCoalescer(raw_volume), list(split_regions(raw_volume.shape, (4, 7, 6)))
    random.Random(0).shuffle(regions)
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(lambda region: coalescer.write(region, values[region]), regions))
    coalescer.check_complete()
    assert Path("raw").read_bytes() == bytes(10) + values.tobytes()


def test_misaligned_partial_rows_raise_error(raw_volume):
    coalescer = WriteCoalescer(raw_volume)
    for region in (np.s_[0:1, 0:2, 0:16], np.s_[0:1, 0:1, 16:31], np.s_[0:1, 1:2, 16:31]):
        coalescer.write(region, np.zeros(raw_volume.shape)[region])
    with pytest.raises(ValueError, match="share all their rows"):
        coalescer.check_complete()


@pytest.mark.parametrize(("suffix", "float16"), [("mrc", False), ("mrc", True), ("tif", False), ("zarr", True)])
def test_tiles_with_partial_rows_give_same_file_in_few_writes(monkeypatch, write, suffix, float16):
    monkeypatch.setattr("jvs.runtime.streaming.host_executor.SLAB_VOXELS", 50 * 70)  # so that planes are split too
    source = write("a.mrc", np.random.default_rng(0).standard_normal((5, 120, 70), np.float32))
    untiled_path, tiled_path = Path(f"untiled.{suffix}"), Path(f"tiled.{suffix}")
    denoise_file(source, untiled_path, model=create_function_model(halo=2), float16=float16)
    writes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: writes.append(1) or pwrite(*arguments))
    denoise_file(source, tiled_path, model=create_function_model(halo=2, tile=(5, 120, 30)), float16=float16)
    assert np.array_equal(read_array(tiled_path), read_array(untiled_path)) and verify_digest(tiled_path)
    assert 5 * 3 < len(writes) < 120


def test_full_disk_with_staged_partial_rows_leaves_no_file(monkeypatch, write, noisy):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    source = write("a.mrc", noisy)
    monkeypatch.setattr(os, "pwrite", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        denoise_file(source, model=create_function_model(tile=(64, 64, 16)))
    assert list_relative_paths() == ["a.mrc"]
