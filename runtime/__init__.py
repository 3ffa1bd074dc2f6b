"""The torch-free runtime: models, volumes, tiling and backends."""

import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

# ONNX Runtime and OpenVINO read these at import time, so they are set before any submodule is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

if TYPE_CHECKING:
    from jvs.runtime.batch.jobs import denoise_file
    from jvs.runtime.errors import CancelledError, JvsError
    from jvs.runtime.model import Model
    from jvs.runtime.models.metadata import Card
    from jvs.runtime.streaming.summary import InferenceResult

__all__ = ["CancelledError", "Card", "InferenceResult", "JvsError", "Model", "denoise_file"]


def make_lazy_getattr(package: str, **submodules: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that imports each name from its submodule on first use, so `--help` is fast."""

    def import_attribute(name: str) -> Any:
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{submodules[name]}"), name)

    return import_attribute


__getattr__ = make_lazy_getattr(
    __name__,
    CancelledError="errors",
    Card="models.metadata",
    InferenceResult="streaming.summary",
    JvsError="errors",
    Model="model",
    denoise_file="batch.jobs",
)
