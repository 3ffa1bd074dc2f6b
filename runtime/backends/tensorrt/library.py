"""Imports TensorRT or TensorRT-RTX, checks that it supports the GPU, and converts its log messages to errors."""

import contextlib
import functools
import importlib
import importlib.metadata
import re
from collections import deque
from types import ModuleType
from typing import Any

from jvs.runtime.backends.nvidia import CUDA_MAJORS, MIN_DRIVER_CUDA, TURING, DeviceProperties, format_version
from jvs.runtime.errors import DeviceMemoryError, JvsError, UnavailableError, make_missing_extra_error

STANDARD, RTX = "tensorrt", "tensorrt_rtx"
TENSORRT_PACKAGES = (STANDARD, RTX)
_EXTRA_NAMES = {STANDARD: "gpu", RTX: "rtx"}
_MIN_MAJOR_VERSION = 10
"""The first TensorRT version with strongly typed networks."""
_MIN_DRIVER_CUDA_FOR_BINDINGS_13 = (12, 8)
"""cuda-bindings 13 times events with a function that older drivers lack."""
_MAX_ERROR_COUNT = 3
"""The number of most recent logged errors that an exception's message includes."""
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (device )?(memory|workspace)|memory is insufficient", re.I)
"""The word "insufficient" alone would also match the message for an old driver."""


def import_tensorrt(package: str | None = None, properties: DeviceProperties | None = None) -> ModuleType:
    """Import `package`, by default the first one installed. With `properties`, check that it supports that GPU."""
    for name in (each for each in TENSORRT_PACKAGES if package in (None, each)):
        with contextlib.suppress(ModuleNotFoundError):
            trt = importlib.import_module(name)
            if name == STANDARD and int(trt.__version__.split(".")[0]) < _MIN_MAJOR_VERSION:
                raise UnavailableError(f"TensorRT {trt.__version__} is too old; install {_MIN_MAJOR_VERSION} or later")
            if properties:
                check_gpu_support(trt, properties)
            return trt
    package = package or STANDARD
    if properties:
        raise properties.create_error(f"{package} is not installed", _EXTRA_NAMES[package])
    raise make_missing_extra_error(package, _EXTRA_NAMES[package])


def check_gpu_support(trt: ModuleType, properties: DeviceProperties) -> None:
    """Raise if this build does not support the GPU or its driver. TensorRT would fail later, with less detail."""
    name, extra_name = trt.__name__, _EXTRA_NAMES[trt.__name__]
    if properties.capability < TURING:
        gpu_name = f"{properties.name} (compute capability {format_version(properties.capability)})"
        raise properties.create_error(f"{name} does not support the {gpu_name}")
    if properties.driver < MIN_DRIVER_CUDA:
        raise properties.create_error(f"{name} does not support a driver for CUDA {format_version(properties.driver)}")
    # An installation from NVIDIA's archives has no bindings package, so only the parity check covers it.
    installed_majors = [major for major in CUDA_MAJORS if _get_major_version(f"{name}-cu{major}-bindings")]
    properties.check_cuda_version(name, min(installed_majors or CUDA_MAJORS), extra_name)
    if properties.driver < _MIN_DRIVER_CUDA_FOR_BINDINGS_13:
        bindings_major = _get_major_version("cuda-bindings") or min(CUDA_MAJORS)
        properties.check_cuda_version("cuda-bindings", bindings_major, extra_name)


def get_rtx_compute_capability(trt: ModuleType, properties: DeviceProperties) -> Any:
    """Return the GPU's `ComputeCapability`, or `CURRENT` for an architecture that the enum lacks, such as Hopper."""
    major, minor = properties.capability
    return getattr(trt.ComputeCapability, f"SM{major}{minor}", trt.ComputeCapability.CURRENT)


def _get_major_version(package: str) -> int | None:
    try:
        return int(importlib.metadata.version(package).split(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def get_logger(trt: ModuleType) -> Any:
    """Return the process-wide logger. A failed TensorRT call returns None, and reports the reason only there."""

    class ErrorLogger(trt.ILogger):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=_MAX_ERROR_COUNT)
            self.is_out_of_memory = False

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            # The builder logs only a warning for each tactic that does not fit, and then fails to find any tactic.
            if int(severity) <= int(trt.ILogger.WARNING) and _OUT_OF_MEMORY.search(message):
                self.is_out_of_memory = True

        def clear_errors(self) -> None:
            self.errors.clear()
            self.is_out_of_memory = False

    return ErrorLogger()


def create_logged_error(trt: ModuleType, action: str) -> JvsError:
    """Return the exception for a failed `action`, with the errors that TensorRT logged, and clear those."""
    logger = get_logger(trt)
    reason, is_out_of_memory = "; ".join(logger.errors) or "no error was logged", logger.is_out_of_memory
    logger.clear_errors()
    if is_out_of_memory:
        return DeviceMemoryError(f"TensorRT has too little GPU memory to {action}: {reason}")
    return JvsError(f"TensorRT could not {action}: {reason}")


def create_instance(trt: ModuleType, class_name: str) -> Any:
    """Return a `Builder` or a `Runtime`. Their constructors raise TypeError if CUDA fails to initialise."""
    get_logger(trt).clear_errors()
    try:
        return getattr(trt, class_name)(get_logger(trt))
    except TypeError:
        raise create_logged_error(trt, "initialise") from None
