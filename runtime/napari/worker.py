"""Runs inference in a thread. It references no Qt object, so it may outlive the widget, which polls it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.errors import JvsError, UsageError, check_cancelled, format_error
from jvs.runtime.model import Model
from jvs.runtime.napari.layers import Bounds, LayerSnapshot, get_reconstruction_geometry, to_result_slices
from jvs.runtime.settings import Options
from jvs.runtime.significance import outline_features
from jvs.runtime.streaming.summary import InferenceResult
from jvs.runtime.volumes.array_input import ArrayInput
from jvs.runtime.volumes.base import Geometry


class Operation(StrEnum):
    """The values are the widget's labels."""

    DENOISE = "Denoise a tomogram"
    RESTORE = "Restore a tomogram"
    RECONSTRUCT = "Reconstruct a light field"


@dataclass(frozen=True)
class Request:
    source: LayerSnapshot
    operation: Operation
    model_path: Path | None
    """None selects a bundled model."""
    options: dict[str, Any]
    """The keyword arguments that `Model.run_inference` and `Options` share."""
    bounds: Bounds
    has_outline: bool


@dataclass(frozen=True)
class Response:
    name: str
    result: InferenceResult
    geometry: dict[str, Any]
    """The layer coordinates of the full result."""
    outline_mask: Array | None
    backend_description: str


class InferenceWorker:
    """Starts on creation. It loads its own model and closes it, so no device memory is held between runs."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.stage = "Loading the model"
        self.completed_fraction: float | None = None
        """None during a stage of unknown duration."""
        self._cancel_event = threading.Event()
        self._model: Model | None = None
        thread_pool = ThreadPoolExecutor(1, "jvs-napari")
        self.future = thread_pool.submit(self._process_request)
        thread_pool.shutdown(wait=False)

    @property
    def is_cancelled(self) -> bool:
        return self._cancel_event.is_set()

    def cancel(self) -> None:
        """Request cancellation without blocking. The thread ends after its current tile."""
        self._cancel_event.set()
        if model := self._model:
            model.cancelled.set()  # also stops the outline's inference

    def _process_request(self) -> Response:
        request, source = self.request, self.request.source
        is_tomogram = request.operation != Operation.RECONSTRUCT
        if not is_tomogram and request.model_path is None:
            raise UsageError("no light-field model is bundled; choose the model that was trained for this microscope")
        with Model.load(request.model_path, restore=request.operation == Operation.RESTORE) as model:
            self._model, self.stage = model, "Estimating parameters"
            if (model.metadata.task == "tomogram") != is_tomogram:
                raise UsageError(
                    f"{model.name} is a {model.metadata.task} model, and cannot {request.operation.lower()}"
                )
            result_shape = model.get_result_shape(source.array)
            result = model.run_inference(
                source.array,
                region=to_result_slices(request.bounds, source.array.shape, result_shape, is_tomogram),
                progress=self._record_progress,
                cancel_event=self._cancel_event,
                header_voxel_size=source.voxel_size,
                **request.options,
            )
            outline_mask = None
            if request.has_outline:
                try:
                    outline_mask = self._compute_outline(model, result)
                except JvsError as error:  # the result is still valid
                    check_cancelled(self._cancel_event)
                    result = replace(result, warnings=(*result.warnings, f"there is no outline: {format_error(error)}"))
            return Response(
                f"{source.name} {model.task.output_stem_suffix if is_tomogram else 'reconstructed'}",
                result,
                source.geometry if is_tomogram else get_reconstruction_geometry(source, result, result_shape),
                outline_mask,
                model.backend.description,
            )

    def _record_progress(self, fraction: float) -> None:
        self.stage, self.completed_fraction = "Running the model", fraction

    def _compute_outline(self, model: Model, result: InferenceResult) -> Array:
        self.stage, self.completed_fraction = "Running the null test", None
        source, options = self.request.source, Options(**self.request.options)
        volume = ArrayInput(source.array, Geometry(source.voxel_size), self._cancel_event)
        frames = result.array.reshape(-1, *result.array.shape[-3:])
        masks = [
            outline_features(model, volume.get_frame(index), frame, options, result.region)
            for index, frame in enumerate(frames)
        ]
        return np.reshape(masks, result.array.shape)
