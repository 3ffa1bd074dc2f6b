"""jvs-infer --doctor: runs one tile on every backend, and reports the parity error or the cause of failure."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from jvs.runtime.backends import BACKEND_PRIORITY, has_device
from jvs.runtime.backends.nvidia import format_version, query_device_properties
from jvs.runtime.backends.parity import measure_parity_error
from jvs.runtime.backends.tensorrt.cache import get_cache_directory
from jvs.runtime.errors import UnavailableError, format_error
from jvs.runtime.model import Model
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, ModelFile

_MODULE_BY_EXTRA = {"train": "torch", "cluster": "distributed", "zarr": "zarr"}
_TEST_EDGE_LENGTH = 32


def run_diagnostics(model_path: Path | None) -> Iterator[str]:
    """Yield report lines on the GPU, backends and extras. `model_path` defaults to the bundled model."""
    model_file = ModelFile.read(model_path or BUNDLED_DENOISING_MODEL)
    yield describe_gpu()
    for backend, device in BACKEND_PRIORITY:
        name = f"{backend} on {device}"
        if not has_device(backend, device):
            yield f"{name}: not usable: this machine has no such GPU"
            continue
        try:
            yield f"{name}: works ({_check_backend(model_file, backend, device)})"
        except Exception as error:
            yield f"{name}: not usable: {format_error(error).removeprefix(f'cannot use {name}: ')}"
    for extra, module in _MODULE_BY_EXTRA.items():
        yield f"extra [{extra}]: {'installed' if importlib.util.find_spec(module) else 'not installed'}"
    yield f"engine cache: {get_cache_directory()}"


def describe_gpu() -> str:
    """Return a one-line description of CUDA device 0 and its driver."""
    try:
        gpu = query_device_properties(0)
    except UnavailableError as error:
        return f"cuda:0: {error}"
    return (
        f"cuda:0: {gpu.name}, {gpu.total_bytes / 2**30:.0f} GiB, compute capability {format_version(gpu.capability)}, "
        f"driver for CUDA {format_version(gpu.driver)}"
    )


def _check_backend(model_file: ModelFile, backend: str, device: str) -> str:
    with Model.load(model_file.path, backend=backend, device=device) as model:
        tile_shape = model.select_tile_shape(model.task.make_input_shape(_TEST_EDGE_LENGTH))
        parity_error = measure_parity_error(model_file, model.backend, tile_shape)
        return f"{model.backend.description}; a tile differs from the CPU's FP32 by {parity_error:.2%}"
