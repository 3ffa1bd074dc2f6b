"""The TensorRT backend's buffer, stream and cache logic on the fake GPU. test_gpu.py covers a real one."""

import gc
import inspect
import math
import operator
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

real_trt = pytest.importorskip("tensorrt_rtx")

from jvs.runtime import JvsError, Model, backends, denoise_file  # noqa: E402
from jvs.runtime.backends.tensorrt import sizes  # noqa: E402
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, Engine, ModelFile  # noqa: E402
from tests.helpers import STORED_MODEL, compute_max_error, write_context_model  # noqa: E402
from tests.runtime import fake_gpu  # noqa: E402


@pytest.fixture(scope="module")
def model():
    return Model.load(STORED_MODEL, precision="fp32", device="cpu")


@pytest.fixture
def gpu_environment(monkeypatch):
    return fake_gpu.install_fake_gpu(monkeypatch, ModelFile.read(STORED_MODEL))


def run_tensorrt(volume, path=STORED_MODEL, **options):
    with Model.load(path, backend="tensorrt", **options) as model:
        return model.run(volume)


def test_fake_signatures_match_real_libraries():
    for name, method in inspect.getmembers(fake_gpu.Driver, inspect.isfunction):
        if name.startswith("cu"):
            signature = re.match(r"\w+\((.*)\)", getattr(fake_gpu.real_driver, name).__doc__)[1]
            names = [part.split(":")[0].split()[-1] for part in signature.split(",") if part]
            assert names == list(inspect.signature(method).parameters)[1:], name
    runtime_classes = (fake_gpu.Runtime, fake_gpu.ICudaEngine, fake_gpu.IExecutionContext)
    for fake_class in (*runtime_classes, fake_gpu.IRuntimeConfig, fake_gpu.IRuntimeCache):
        for name, member in vars(fake_class).items():
            if not name.startswith("_"):
                docstring = getattr(getattr(real_trt, fake_class.__name__), name).__doc__
                for parameter in list(inspect.signature(member).parameters)[1:] if callable(member) else []:
                    assert f"{parameter}:" in docstring


@pytest.mark.parametrize("package", ["tensorrt", "tensorrt_rtx"])
def test_concurrent_tiles_match_untiled_result_and_leak_nothing(gpu_environment, model, sample, package):
    gpu_environment.trt.__name__ = package
    volume = sample[1][:24, :100, :100]
    assert compute_max_error(run_tensorrt(volume, tile=(24, 64, 64)), model.run(volume)) < 1e-3
    driver = gpu_environment.driver
    assert driver.copy_streams
    assert not (driver.device_buffers or driver.pinned_buffers or driver.streams or driver.events)


def test_fake_driver_detects_missing_synchronisation(gpu_environment, noisy):
    gpu_environment.driver.cuEventSynchronize = lambda *_: (fake_gpu.OK,)
    with pytest.raises(JvsError, match="AssertionError"):
        run_tensorrt(noisy)


def test_one_engine_serves_every_shape_budget_and_shard(gpu_environment, noisy):
    with ThreadPoolExecutor(2) as pool:
        models = list(
            pool.map(lambda memory: Model.load(STORED_MODEL, backend="tensorrt", memory=memory), ["1G", "8G"])
        )
    assert sorted(bool(model.backend.build_seconds) for model in models) == [False, True]
    for index, shape in enumerate(np.random.default_rng(0).integers(8, [600, 4096, 4096], (100, 3)).tolist()):
        model = models[index % 2]
        assert all(map(operator.le, model.select_tile_shape(tuple(shape)), model.backend.max_tile_shape))
    assert models[0].run(noisy).shape == noisy.shape and models[1].run(noisy[:9, :17]).shape == (9, 17, 48)
    assert len(gpu_environment.built_tiles) == 1 and len(gpu_environment.built_graphs) == 2


def test_new_volume_shape_reuses_pinned_buffers(gpu_environment, noisy):
    with Model.load(STORED_MODEL, backend="tensorrt") as model:
        model.run(noisy)
        pinned_addresses = set(gpu_environment.driver.pinned_buffers)
        model.run(noisy[:9, :17])
        assert set(gpu_environment.driver.pinned_buffers) == pinned_addresses


def test_new_file_type_builds_only_a_wrapper_engine(gpu_environment, write, noisy):
    with Model.load(STORED_MODEL, backend="tensorrt") as model:
        denoise_file(write("a.mrc", noisy), model=model)
        denoise_file("a.mrc", "half.mrc", model=model, float16=True)
    assert (len(gpu_environment.built_tiles), len(gpu_environment.built_graphs)) == (1, 3)


def test_wrapper_engine_with_wrong_values_is_rejected_and_not_cached(gpu_environment, noisy):
    gpu_environment.wrapper_gain = 1.01
    with pytest.raises(JvsError, match="differs from the model"):
        run_tensorrt(noisy)
    assert len(list(Path("cache").glob("*.engine"))) == 1


def test_engine_tile_depends_on_gpu_memory_and_larger_requested_tile():
    metadata = ModelFile.read(BUNDLED_DENOISING_MODEL).metadata
    default_tile = sizes.select_engine_tile(metadata, "fp16", 80 * 2**30)
    assert (
        default_tile[2] >= 1440 and sizes.select_engine_tile(metadata, "fp16", 80 * 2**30, (64, 64, 64)) == default_tile
    )
    assert sizes.select_engine_tile(metadata, "fp16", 80 * 2**30, (400, 400, 400)) == (400, 400, 400)
    assert metadata.is_indexable(sizes.select_engine_tile(metadata, "fp16", 2**40, (9999,) * 3))
    voxel_count = metadata.count_effective_voxels(sizes.select_engine_tile(metadata, "fp16", 2**33))
    assert voxel_count * sizes.estimate_activation_bytes(metadata, "fp16") < 2**33


def test_unwritable_cache_is_read_and_is_not_fatal(gpu_environment, noisy, monkeypatch):
    first, warnings = run_tensorrt(noisy), []
    monkeypatch.setattr(os, "access", lambda *_: False)  # unlike chmod, this also affects root
    monkeypatch.setattr("jvs.runtime.backends.tensorrt.cache.log.warning", lambda text, *_: warnings.append(text))
    assert np.array_equal(run_tensorrt(noisy), first) and len(gpu_environment.built_tiles) == 1 and not warnings
    assert set(gpu_environment.loaded_kernel_caches) == {b"kernels"}
    Path("file").touch()
    monkeypatch.setenv("JVS_CACHE", "file/cache")
    assert np.array_equal(run_tensorrt(noisy), first) and len(warnings) == 1 and "not cached" in warnings[0]


def test_build_oom_retries_with_smaller_tile_and_caches_engine(gpu_environment, noisy):
    gpu_environment.hardware, gpu_environment.max_built_voxels = (
        replace(gpu_environment.hardware, total_bytes=2**27),
        500_000,
    )
    assert np.array_equal(run_tensorrt(noisy), run_tensorrt(noisy))
    first, second = map(math.prod, gpu_environment.built_tiles)
    assert second <= first / 2


def test_build_oom_on_every_attempt_raises_after_four(gpu_environment, noisy):
    gpu_environment.hardware, gpu_environment.max_built_voxels = replace(gpu_environment.hardware, total_bytes=2**36), 0
    with pytest.raises(JvsError, match="builder is out of memory"):
        run_tensorrt(noisy)
    assert len(gpu_environment.built_tiles) == 4


@pytest.mark.parametrize(
    "corrupt_content", [lambda b: b[:100], lambda b: b.replace(b"plan", b"plan?", 1), lambda b: b""]
)
def test_corrupt_cached_engine_is_rebuilt(gpu_environment, noisy, corrupt_content):
    first = run_tensorrt(noisy)
    for cached in Path("cache").glob("*.engine"):
        cached.write_bytes(corrupt_content(cached.read_bytes()))
    assert np.array_equal(run_tensorrt(noisy), first) and (
        len(gpu_environment.built_tiles),
        len(gpu_environment.built_graphs),
    ) == (2, 4)


def test_engine_with_wrong_values_is_rejected_and_not_cached(gpu_environment, noisy):
    gpu_environment.network_gain = 1.2
    with pytest.raises(JvsError, match="differs from the model"):
        run_tensorrt(noisy)
    assert not list(Path("cache").iterdir())


def test_device_oom_halves_tile_size_without_engine_rebuild(gpu_environment, model, sample):
    gpu_environment.hardware, volume = replace(gpu_environment.hardware, total_bytes=2**28), sample[1][:24, :112, :112]
    with Model.load(STORED_MODEL, backend="tensorrt") as gpu:
        initial_tile = gpu.select_tile_shape(volume.shape)
        gpu_environment.driver.max_allocation_bytes = 12 * math.prod(
            initial_tile
        )  # the fake workspace takes 16 bytes per voxel
        assert compute_max_error(gpu.run(volume), model.run(volume)) < 1e-3
        assert (
            math.prod(gpu.select_tile_shape(volume.shape)) <= math.prod(initial_tile) / 2
            and len(gpu_environment.built_tiles) == 1
        )


def test_engine_file_limits_tile_shape(gpu_environment, model, sample):
    file, volume = ModelFile.read(STORED_MODEL), sample[1][:24, :90, :60]
    file.write_engine(Engine(b"[48, 64, 64]", (48, 64, 64), "tensorrt_rtx", "1", "fp16"), Path("m.engine"))
    assert (
        compute_max_error(run_tensorrt(volume, "m.engine"), model.run(volume)) < 1e-3
        and not gpu_environment.built_tiles
    )
    file.write_engine(Engine(b"null", (48, 64, 64), "tensorrt_rtx", "0.1", "fp16"), Path("old.engine"))
    with pytest.raises(JvsError, match=r"built by tensorrt_rtx 0\.1"):
        run_tensorrt(volume, "old.engine")


def test_garbage_collection_frees_gpu_and_close_is_idempotent(gpu_environment, noisy):
    driver = gpu_environment.driver
    model = Model.load(STORED_MODEL, backend="tensorrt")
    model.run(noisy)
    assert driver.device_buffers and driver.pinned_buffers
    del model
    gc.collect()
    assert not (driver.device_buffers or driver.pinned_buffers or driver.streams or driver.events)
    with Model.load(STORED_MODEL, backend="tensorrt") as model:
        model.run(noisy)
        model.close()
    assert not driver.device_buffers


@pytest.mark.parametrize("gain, reason", [(1.2, "differs from the model"), (np.nan, "NaN")])
def test_auto_backend_skips_wrong_engine_once_and_frees_it(
    gpu_environment, cli, write, noisy, monkeypatch, gain, reason
):
    gpu_environment.network_gain = gain
    monkeypatch.setattr(backends, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(backends, "BACKEND_PRIORITY", (("tensorrt", "cuda"), ("openvino", "cpu")))
    output = cli("jvs-infer", write("a.mrc", noisy), write("b.mrc", noisy), "--model", STORED_MODEL)
    assert output.err.count(reason) == len(gpu_environment.built_tiles) == 1 and "OpenVINO" in output.err
    assert not (gpu_environment.driver.device_buffers or gpu_environment.driver.pinned_buffers)


def test_model_with_input_context_passes_parity_check_and_tiles_exactly(gpu_environment, noisy):
    path = write_context_model()
    gpu_environment.file = ModelFile.read(path)
    assert (
        compute_max_error(run_tensorrt(noisy, path, tile=(24, 36, 40)), Model.load(path, device="cpu").run(noisy))
        < 1e-4
    )
