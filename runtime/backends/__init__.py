"""Selects a backend, and checks its parity with the CPU. It never overrides an explicit backend or device."""

import contextlib
import importlib
import logging
import os
import platform

from jvs.runtime.arrays import Shape
from jvs.runtime.backends.base import Backend, BackendConfig
from jvs.runtime.backends.nvidia import has_gpu_driver
from jvs.runtime.backends.parity import check_parity
from jvs.runtime.errors import UnavailableError, UsageError, format_error
from jvs.runtime.models.file import ModelFile
from jvs.runtime.settings import BACKENDS, PRECISIONS, parse_device, resolve_thread_count

__all__ = ["BACKEND_PRIORITY", "has_device", "has_gpu_driver", "open_backend"]
log = logging.getLogger("jvs")
BACKEND_PRIORITY = (
    ("tensorrt", "cuda"),
    ("onnxruntime", "cuda"),
    ("torch", "cuda"),
    ("torch", "mps"),
    ("openvino", "cpu"),
    ("onnxruntime", "cpu"),
    ("torch", "cpu"),
)
_REFERENCE_BACKENDS = (("openvino", "cpu"), ("onnxruntime", "cpu"))
"""The parity check compares other backends with these, so these are opened without one."""


def open_backend(
    file: ModelFile,
    name: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    tile_shape: Shape | None = None,
) -> Backend:
    """Return the fastest working backend that `name` and `device` allow, and log a warning for each one that failed.

    It is built, loaded, and checked against the CPU on one tile. `tile_shape` is the user's `--tile`.
    """
    for setting, value, choices in (("backend", name, BACKENDS), ("precision", precision, PRECISIONS)):
        if value not in choices:
            raise UsageError(f"the {setting} must be one of {', '.join(choices)}, not {value!r}")
    requested_device, device_index = parse_device(device)
    fp32 = "fp32" in (precision, file.metadata.precision)
    threads = resolve_thread_count(threads)
    failures: dict[str, list[str]] = {}  # by error message, since several backends can fail for one reason
    for candidate, device_type in _list_candidates(file, name, requested_device):
        config = BackendConfig(device_type, device_index, fp32, threads, tile_shape)
        try:
            backend = _open_checked_backend(candidate, file, config)
        except UsageError:
            raise
        except Exception as error:  # each library has exception types of its own
            log.debug("%s on %s failed", candidate, device_type, exc_info=True)
            failures.setdefault(format_error(error), []).append(f"{candidate} on {device_type}")
            continue
        for line in _format_failures(failures):
            log.warning("not using %s", line)
        return backend
    raise UnavailableError("cannot use " + "; nor ".join(_format_failures(failures)))


def has_device(name: str, device_type: str) -> bool:
    """Return whether backend `name` has a device of this type on this machine, without importing any library."""
    if device_type == "mps":
        return (platform.system(), platform.machine()) == ("Darwin", "arm64")
    if device_type == "cuda":
        # PyTorch also uses the device type cuda for AMD GPUs.
        return has_gpu_driver() or (name == "torch" and os.path.exists("/dev/kfd"))
    return True


def _format_failures(failures: dict[str, list[str]]) -> list[str]:
    return [f"{' or '.join(names)}: {reason}" for reason, names in failures.items()]


def _list_candidates(file: ModelFile, name: str, device: str) -> list[tuple[str, str]]:
    if file.engine:
        if name not in ("auto", "tensorrt") or device not in ("auto", "cuda"):
            raise UsageError(f"{file.path} is an engine, which only TensorRT on a GPU can run; pass the ONNX file")
        name = "tensorrt"
    allowed = [pair for pair in BACKEND_PRIORITY if name in ("auto", pair[0]) and device in ("auto", pair[1])]
    if not allowed:
        raise UsageError(f"{name} does not run on {device}")
    if name == "auto" and device == "auto" and not has_gpu_driver():
        # Another vendor's GPU is used only on request: it may be no faster, and importing PyTorch takes seconds.
        return [(backend_name, device_type) for backend_name, device_type in allowed if device_type == "cpu"]
    return [candidate for candidate in allowed if has_device(*candidate)] or allowed


def _open_checked_backend(name: str, file: ModelFile, config: BackendConfig) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{name}").create_backend(file, config)
    if (name, config.device) not in _REFERENCE_BACKENDS:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(backend.close)
            check_parity(file, backend, "fp32" if config.fp32 or config.device == "cpu" else "fp16")
            on_failure.pop_all()
        backend.has_run_inference = True
    return backend
