"""Queries the NVIDIA driver for a GPU's properties, and selects the package extra that supports the GPU and driver.

It calls the driver through ctypes, so the installation advice is correct before any extra is installed.
"""

import ctypes
import importlib
import os
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from jvs.runtime.errors import UnavailableError, format_install_hint

Version = tuple[int, int]
TURING: Version = (7, 5)
"""The minimum compute capability of CUDA 13, TensorRT 11 and cuDNN 9.11."""
CUDA_MAJORS = (12, 13)
"""The CUDA major versions for which there are extras."""
MIN_DRIVER_CUDA: Version = (12, 2)
"""The CUDA version of driver r535, which TensorRT 11 requires."""
_PRE_TURING_CUDNN = "nvidia-cudnn-cu12<9.11"
_CAPABILITY_ATTRIBUTES = (75, 76)
"""CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR."""
_NAME_BYTES = 128


def has_gpu_driver() -> bool:
    """Return whether the NVIDIA driver is loaded, on Linux or under WSL."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@dataclass(frozen=True)
class DeviceProperties:
    """One GPU and its driver. In the methods, `extra_name` is `gpu` or `rtx`, without a CUDA suffix."""

    index: int
    name: str
    capability: Version
    total_bytes: int
    driver: Version
    """The highest CUDA version that the driver supports."""

    def create_error(self, message: str, extra_name: str = "gpu") -> UnavailableError:
        """Return the error for a library that cannot use this GPU, with installation advice."""
        return UnavailableError(f"{message}; {self._get_install_advice(extra_name)}")

    def import_library(self, module_name: str, extra_name: str = "gpu") -> ModuleType:
        """Import a GPU library, or raise an error that names the extra with the correct build."""
        try:
            return importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise self.create_error(f"{module_name} is not installed", extra_name) from error

    def check_cuda_version(self, library_name: str, cuda_major: int, extra_name: str = "gpu") -> None:
        """Raise if the driver or the GPU does not support the CUDA version that a library is built for."""
        prefix = f"{library_name} is built for CUDA {cuda_major}"
        if cuda_major > self.driver[0]:
            message = f"{prefix}, but the driver supports only up to CUDA {format_version(self.driver)}"
            raise self.create_error(message, extra_name)
        if cuda_major > min(CUDA_MAJORS) and self.capability < TURING:
            raise self.create_error(f"{prefix}, which does not support the {self.name}", extra_name)

    def _get_install_advice(self, extra_name: str) -> str:
        if self.driver < MIN_DRIVER_CUDA:
            return "update the driver to r535 or later, or use --backend torch with a PyTorch build that supports it"
        if self.capability < TURING:
            command = f"{format_install_hint('gpu-cu12')} '{_PRE_TURING_CUDNN}'"
        else:
            command = format_install_hint(f"{extra_name}-cu12" if self.driver[0] < max(CUDA_MAJORS) else extra_name)
        return f"in a new environment, {command}"  # builds for different CUDA versions overwrite each other's files


def query_device_properties(index: int) -> DeviceProperties:
    """Return the properties of visible GPU `index`. Raises `UnavailableError` if it does not exist."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError("no working NVIDIA driver and GPU (libcuda.so.1 does not load)") from None

    def call_driver(function_name: str, *arguments: Any) -> None:
        if status := getattr(driver, function_name)(*arguments):
            raise UnavailableError(f"no working NVIDIA driver and GPU ({function_name} returned CUDA error {status})")

    def query_integer(function_name: str, *arguments: int, c_type: Any = ctypes.c_int) -> int:
        value = c_type()
        call_driver(function_name, ctypes.byref(value), *arguments)
        return int(value.value)

    call_driver("cuInit", 0)
    device_count = query_integer("cuDeviceGetCount")
    if index >= device_count:
        raise UnavailableError(f"there is no cuda:{index}; this machine has {device_count} GPU(s)")
    device = query_integer("cuDeviceGet", index)
    name = ctypes.create_string_buffer(_NAME_BYTES)
    call_driver("cuDeviceGetName", name, _NAME_BYTES, device)
    major, minor = (query_integer("cuDeviceGetAttribute", attribute, device) for attribute in _CAPABILITY_ATTRIBUTES)
    total_bytes = query_integer("cuDeviceTotalMem_v2", device, c_type=ctypes.c_size_t)
    cuda_major, remainder = divmod(query_integer("cuDriverGetVersion"), 1000)  # 12040 encodes 12.4
    return DeviceProperties(index, name.value.decode(), (major, minor), total_bytes, (cuda_major, remainder // 10))
