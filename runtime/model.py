"""`Model`, the public API for inference on arrays and volumes."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from jvs.runtime.arrays import STORED_ORDER, Array, AuxiliaryInputs, Axes, Region, Shape, format_shape, get_region_shape
from jvs.runtime.backends import open_backend
from jvs.runtime.backends.base import Backend
from jvs.runtime.errors import DeviceMemoryError, UsageError
from jvs.runtime.models.file import RUN_MODEL_FILENAME, ModelFile, resolve_model_path
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.results.atomic import PathLike
from jvs.runtime.settings import Options, parse_memory, parse_tile
from jvs.runtime.streaming.inference import ProgressCallback, VolumeInference
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.pipeline import Pipeline
from jvs.runtime.streaming.planner import TilePlanner
from jvs.runtime.streaming.summary import InferenceResult, InferenceSummary
from jvs.runtime.tasks import get_task
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.array_input import ArrayInput, to_indexable_array
from jvs.runtime.volumes.base import ArrayVolume, Geometry, Volume, VolumeWriter
from jvs.runtime.volumes.cropping import CroppingWriter, parse_region

__all__ = ["Model", "ProgressCallback"]
log = logging.getLogger("jvs")


class Model:
    """A network and its backend, created by `Model.load`. Several threads may use it concurrently."""

    def __init__(
        self,
        metadata: ModelMetadata,
        backend: Backend,
        tile: Sequence[int] | None = None,
        memory: int | str = "2G",
        fingerprint: str = "",
        name: str = "unnamed",
    ) -> None:
        self.metadata, self.backend = metadata, backend
        self.fingerprint = fingerprint
        """The file digest and precision setting, which differ between models that give different results."""
        self.name = name
        """The name that is written to a result's header."""
        self.task = get_task(metadata)
        host_bytes = parse_memory(memory)
        self._pipeline = Pipeline(backend)
        executor = self._pipeline.executor
        self._planner = TilePlanner(self.task, executor, host_bytes, None if tile is None else parse_tile(tile))
        self.timer = executor.timer
        self.cancelled = executor.cancelled
        """Setting this event cancels all running inference after its current tiles."""

    @classmethod
    def load(
        cls,
        path: PathLike | None = None,
        *,
        restore: bool = False,
        backend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        tile: Sequence[int] | None = None,
        memory: int | str = "2G",
        threads: int | None = None,
    ) -> Self:
        """Open an ONNX file or an engine file, by default the bundled tomogram model.

        With `restore`, the default is the model that also fills the missing wedge and undoes the CTF.
        `backend` is `tensorrt`, `onnxruntime`, `openvino` or `torch`, and `device` is `cpu`, `cuda`, `cuda:N` or
        `mps`; `auto` selects the fastest that works. With TensorRT, this call builds any uncached engine.
        `precision="fp32"` disables 16-bit arithmetic. Tiles are sized to fit `memory`, the host budget in bytes
        or as text, unless `tile` sets their (Z, Y, X) shape. `threads` applies to a CPU backend and to file I/O: by
        default the available cores, limited by OMP_NUM_THREADS and SLURM_CPUS_PER_TASK.
        """
        Pipeline.reject_fork()
        file = ModelFile.read(resolve_model_path(None if path is None else Path(path), restore))
        memory = parse_memory(memory)  # validate before a slow engine build
        tile_shape = None if tile is None else parse_tile(tile)
        model_backend = open_backend(file, backend, device, precision, threads, tile_shape)
        fingerprint = file.digest + precision
        model = cls(file.metadata, model_backend, tile_shape, memory, fingerprint, _get_display_name(file.path))
        log.info("%s: %s", model.name, model_backend.description)
        return model

    def run(
        self,
        array: ArrayLike,
        odd: ArrayLike | None = None,
        *,
        strength: float = 1.0,
        offset: float | None = None,
        contrast: str = "auto",
        beam_axis: str = "auto",
        tilt_axis: str = "auto",
        voxel_size: float | None = None,
    ) -> Array:
        """Map a tomogram (Z, Y, X), views (U, Y, X) or a raw frame (Y, X) to float32 (Z, Y, X).

        `array` may have a leading time axis. With `odd`, it is the even half, and the result uses both. A tomogram's
        `contrast` (`dark` or `bright`) and axes (`z`, `y` or `x`) are detected if `auto`. `voxel_size` is in Å.
        """
        result = self.run_inference(
            array,
            odd,
            strength=strength,
            offset=offset,
            contrast=contrast,
            beam_axis=beam_axis,
            tilt_axis=tilt_axis,
            voxel_size=voxel_size,
        )
        for warning in result.warnings:
            log.warning("%s", warning)
        return result.array

    def run_inference(
        self,
        array: ArrayLike,
        odd: ArrayLike | None = None,
        *,
        region: Sequence[slice] | None = None,
        progress: Callable[[float], object] | None = None,
        cancel_event: threading.Event | None = None,
        header_voxel_size: Sequence[float] | None = None,
        strength: float = 1.0,
        offset: float | None = None,
        contrast: str = "auto",
        beam_axis: str = "auto",
        tilt_axis: str = "auto",
        voxel_size: float | None = None,
    ) -> InferenceResult:
        """Like `run`, but return the estimates and warnings with the array, and log none.

        `region` is (Z, Y, X) slices of each frame's result. It is computed with the whole frame's parameters.
        `progress` is called in this thread with the completed fraction. Setting `cancel_event` makes this call, and
        no other, raise `CancelledError`. `header_voxel_size` is (Z, Y, X) in Å, and is validated against the data as
        a file's is; `voxel_size` overrides it.
        """
        options = Options(strength, offset, False, contrast, beam_axis, tilt_axis, voxel_size)
        values, geometry = to_indexable_array(array), Geometry(_parse_header_voxel_size(header_voxel_size))
        volume: Volume = ArrayInput(values, geometry, cancel_event, self.task.has_2d_input)
        if odd is not None:
            volume = self.task.join_halves(volume, ArrayInput(odd, geometry, cancel_event))
        volume = self.task.prepare_input(volume, options)
        frame_shape = self._get_result_frame_shape(volume)
        result_region = parse_region(region, frame_shape)
        result = np.empty((volume.frame_count, *get_region_shape(result_region)), np.float32)
        input_region = tuple(
            result_region[axis] if axis in self.task.tiled_axes else slice(0, length)
            for axis, length in enumerate(volume.get_frame(0).shape)
        )
        completed_fraction = 0.0

        def report_increment(increment: float) -> None:
            nonlocal completed_fraction
            completed_fraction = min(1.0, completed_fraction + increment)  # a retry reports its tiles again
            if progress:
                progress(completed_fraction)

        writer = CroppingWriter(result, result_region, frame_shape[0])
        summary = self.stream_volume(volume, writer, options, report_increment, input_region, cancel_event)
        time_shape = tuple(values.shape)[: -2 if self.task.has_2d_input else -3]
        return InferenceResult(
            result.reshape(*time_shape, *result.shape[1:]),
            result_region,
            self.task.get_output_geometry(volume).voxel_size,
            summary.estimates,
            (*self.task.get_voxel_size_warnings(volume), *summary.warnings),
        )

    def get_result_shape(self, array: ArrayLike) -> Shape:
        """Return the (Z, Y, X) shape of each frame of the full result for `array`."""
        volume = ArrayInput(array, is_2d_allowed=self.task.has_2d_input)
        return self._get_result_frame_shape(self.task.prepare_input(volume, Options()))

    def _get_result_frame_shape(self, volume: Volume) -> Shape:
        plane_count, height, width = self.task.get_output_shape(volume)
        return plane_count // volume.frame_count, height, width

    def run_normalised(
        self, values: Array, auxiliary_inputs: AuxiliaryInputs | None = None, tile: Shape | None = None
    ) -> Array:
        """Run on an array that is already normalised and in the network's axis order, for training and benchmarks."""
        result = np.empty(self.metadata.get_result_shape(values.shape), np.float32)
        params = PreprocessingParams(auxiliary_inputs=dict(auxiliary_inputs or {}))
        tile_shape = tile or self.select_tile_shape(values.shape)
        job = FrameJob(self.task, ArrayVolume(values), params, ArrayVolume(result), tile_shape)
        self._pipeline.run_frames([job], lambda voxel_count: None)
        return result

    def select_tile_shape(self, shape: Shape, axes: Axes = STORED_ORDER, reader_bytes: int = 0) -> Shape:
        """Return the tile shape for a frame of `shape` that is transposed by `axes`, with `reader_bytes` reserved."""
        return self._planner.select_tile_shape(shape, axes, reader_bytes)

    def stream_volume(
        self,
        volume: Volume,
        writer: VolumeWriter,
        options: Options | None = None,
        progress: ProgressCallback | None = None,
        region: Region | None = None,
        cancel_event: threading.Event | None = None,
    ) -> InferenceSummary:
        """Write the result of `volume` to `writer`. Retries with smaller tiles if the device runs out of memory.

        With a `region` of each input frame, `writer` must discard what it receives outside that region.
        """
        options = options or Options()
        self._pipeline.check_usable()
        self.task.validate_options(options)
        volume = self.task.prepare_input(volume, options)
        self.task.get_output_shape(volume)  # raises for a shape that the model does not support
        while True:
            inference = VolumeInference(self.task, self._planner, self._pipeline, volume, region, cancel_event)
            try:
                return inference.write_result(writer, options, progress)
            except DeviceMemoryError:
                if not inference.halve_tile_limit():
                    raise
                tile_text = format_shape(inference.tile_shape)
                log.warning("out of device memory with tiles of %s; retrying with smaller tiles", tile_text)
                writer.reset_state()

    def close(self) -> None:
        """Free the backend's buffers and threads. A second call does nothing."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _get_display_name(path: Path) -> str:
    """All training runs use the same model file name, so it is prefixed with the run directory's name."""
    if path.name == RUN_MODEL_FILENAME:
        return f"{path.resolve().parent.name}/{path.name}"
    return path.name


def _parse_header_voxel_size(voxel_size: Sequence[float] | None) -> tuple[float, ...] | None:
    if voxel_size is None:
        return None
    with contextlib.suppress(TypeError):
        if len(voxel_size) == 3 and all(0 < size < math.inf for size in voxel_size):
            return tuple(map(float, voxel_size))
    raise UsageError(f"header_voxel_size takes three positive numbers, (Z, Y, X) in Å, not {voxel_size!r}")
