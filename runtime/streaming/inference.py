"""Inference on one volume: for each frame, estimate parameters, select a tile shape, run, and check the result."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from jvs.runtime.arrays import STORED_ORDER, Axes, Region, Shape, count_voxels, make_full_region
from jvs.runtime.errors import check_cancelled
from jvs.runtime.settings import Options
from jvs.runtime.streaming.blocks import ReportVoxels, run_transformed_frame
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.pipeline import Pipeline
from jvs.runtime.streaming.planner import TilePlanner
from jvs.runtime.streaming.summary import InferenceSummary
from jvs.runtime.streaming.variance import OutputVarianceCheck
from jvs.runtime.tasks.base import Task
from jvs.runtime.tasks.normalisation import NO_NORMALISATION
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import Volume, VolumeWriter

ProgressCallback = Callable[[float], object]
"""Called with the fraction of a volume that each completed work item adds."""


class VolumeInference:
    """An instance is used for one attempt. A retry with smaller tiles needs a new one."""

    tile_shape: Shape
    """The tile shape of the latest frame."""

    def __init__(
        self,
        task: Task,
        planner: TilePlanner,
        pipeline: Pipeline,
        volume: Volume,
        region: Region | None = None,
        cancel_event: threading.Event | None = None,
    ) -> None:
        """`region` is the part of each input frame whose result is required."""
        self._region, self._cancel_event = region, cancel_event
        self._task, self._planner, self._pipeline, self._volume = task, planner, pipeline, volume
        self._frame_params: list[PreprocessingParams] = []
        self._variance_checks: list[OutputVarianceCheck] = []
        self._planner_inputs: tuple[Shape, Axes, int, int, Region | None] | None = None
        self._update_tile_shape(volume.get_frame(0), STORED_ORDER, region)  # fails early if --memory is too low

    def write_result(
        self, writer: VolumeWriter, options: Options, progress: ProgressCallback | None
    ) -> InferenceSummary:
        """Write the result of every frame."""
        frame_region = self._region or make_full_region(self._volume.get_frame(0).shape)
        total_voxel_count = self._volume.frame_count * count_voxels(frame_region)

        def report_voxels(voxel_count: float) -> None:
            if progress:
                progress(voxel_count / total_voxel_count)

        metadata = self._task.metadata
        self._pipeline.start_preparation(metadata.get_tensor_shape(metadata.get_input_shape(self.tile_shape)))
        self._volume.check_content()
        self._pipeline.run_frames(self._generate_jobs(writer, options, report_voxels), report_voxels)
        for variance_check in self._variance_checks:
            variance_check.check_ratio()
        return InferenceSummary.from_params(self.tile_shape, self._frame_params)

    def halve_tile_limit(self) -> bool:
        """After an out-of-memory error, make the planner select smaller tiles. Return False if there are none."""
        assert self._planner_inputs
        frame_shape, axes, _, part_count, _ = self._planner_inputs
        return self._planner.halve_tile_limit(self.tile_shape, frame_shape, axes, part_count)

    def _update_tile_shape(self, volume: Volume, axes: Axes, region: Region | None, reserved_bytes: int = 0) -> None:
        """Select the tile for `volume`, unless the current one was selected for the same inputs."""
        inputs = volume.shape, axes, self._volume.reader_bytes + reserved_bytes, len(volume.parts), region
        if inputs != self._planner_inputs:
            self.tile_shape, self._planner_inputs = self._planner.select_tile_shape(*inputs), inputs

    def _generate_jobs(self, writer: VolumeWriter, options: Options, report_voxels: ReportVoxels) -> Iterator[FrameJob]:
        """Each frame's parameters are estimated while the frame before it computes.

        A frame with a `HostTransform` is completed here, and yields no job.
        """
        task, volume = self._task, self._volume
        params_iterator = task.estimate_frame_params(volume, options)
        plane_count = task.metadata.get_result_shape(volume.get_frame(0).shape)[0]
        for index in range(volume.frame_count):
            check_cancelled(self._cancel_event)
            with self._pipeline.executor.timer.measure_stage("statistics"):
                params = next(params_iterator)
            # Retained without the auxiliary inputs and the transform, which would accumulate over a long series.
            self._frame_params.append(replace(params, auxiliary_inputs={}, transform=None))
            frame, first_plane = volume.get_frame(index), index * plane_count
            variance_check = self._add_variance_check()
            self._update_tile_shape(frame, params.axes, self._region)
            job = FrameJob(task, frame, params, writer, self.tile_shape, first_plane, options.strength, variance_check)
            job = replace(job, region=self._region, cancel_event=self._cancel_event)
            if params.transform:
                run_transformed_frame(job, self._planner.host_bytes, self._run_block, report_voxels)
            else:
                yield job

    def _run_block(self, job: FrameJob, reserved_bytes: int, report_voxels: ReportVoxels) -> None:
        self._update_tile_shape(job.volume, job.params.axes, job.region, reserved_bytes)
        self._pipeline.run_frames([replace(job, tile_shape=self.tile_shape)], report_voxels)

    def _add_variance_check(self) -> OutputVarianceCheck | None:
        """Return a new check, or None if the result's units are not the input's or, without normalisation, unknown."""
        if not self._task.preserves_offset or self._task.metadata.normalisation == NO_NORMALISATION:
            return None
        self._variance_checks.append(OutputVarianceCheck())
        return self._variance_checks[-1]
