"""Light-field reconstruction: views (U, Y, X) to a volume (Z, Y, X)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.settings import Options
from jvs.runtime.tasks.base import Task
from jvs.runtime.tasks.lightfield.calibration import MicroscopeCalibration
from jvs.runtime.tasks.lightfield.offset import (
    MAX_NORMALISED_VALUE,
    NORMALISED_MEAN,
    estimate_offset,
    estimate_view_params,
)
from jvs.runtime.tasks.lightfield.residual import list_residual_warnings
from jvs.runtime.tasks.lightfield.views import ViewSeries, ViewStack
from jvs.runtime.tasks.normalisation import NO_NORMALISATION, SUBDIVIDED_VIEWS, VIEWS
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.probes import generate_blobs
from jvs.runtime.volumes.base import Geometry, Volume
from jvs.runtime.volumes.chunking import split_slabs
from jvs.runtime.volumes.sampling import compute_finite_range

_PROBE_BLOB_SIGMAS = (99.0, 3.0, 3.0)
"""In views and pixels. The first is large so that all views show the same blobs."""
_PROBE_BLOB_MEAN, _PROBE_NOISE_STD = 0.5, NORMALISED_MEAN / 4
_OFFSET_WARNING = "the model has no camera offset, and the estimate includes any background signal; pass --offset"
_HOT_PIXEL_WARNING = "hot pixels were replaced by the mean of their neighbours"


class LightfieldTask(Task):
    """The view axis is the graph's channel axis, and is never tiled."""

    normalisations = (VIEWS, SUBDIVIDED_VIEWS, NO_NORMALISATION)
    tiled_axes = (1, 2)
    supports_halves = False
    preserves_offset = False
    max_input_value = MAX_NORMALISED_VALUE
    probe_edge_length = 48
    engine_edge_length = 512
    seam_tolerance = 0.05  # An iterative solver's receptive field is unbounded, but decays.
    voxel_size_tolerance = 1.1  # The model's PSF is valid for one pixel size.

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        if metadata.slice_count is None:
            raise JvsError("the model metadata is invalid (a light-field model requires slices)")
        try:
            self.calibration = MicroscopeCalibration.from_dict(metadata.calibration)
        except (KeyError, TypeError, ValueError) as error:
            raise JvsError(f"the model metadata is invalid (instrument: {error})") from None
        self.has_2d_input = self.calibration.lenslets is not None

    def prepare_input(self, volume: Volume, options: Options) -> Volume:
        if self.metadata.offset is None or isinstance(volume, ViewSeries):
            return volume
        return self.calibration.extract_views(volume, self._resolve_offset(volume, options), self.metadata.offset)

    def get_output_shape(self, volume: Volume) -> Shape:
        view_count, expected_count = volume.get_frame(0).shape[0], self.metadata.min_tile_shape[0]
        if view_count != expected_count:
            raise JvsError(f"the stack has {view_count} views, but the model takes {expected_count}")
        return super().get_output_shape(volume)

    def validate_options(self, options: Options) -> None:
        if options.strength != 1:
            raise UsageError("--strength is for tomograms: views cannot be blended into a volume")
        if options.contrast != "auto" or options.has_explicit_axes or options.voxel_size:
            raise UsageError("--contrast, --beam-axis, --tilt-axis and --voxel-size are for tomogram models")

    def estimate_frame_params(self, volume: Volume, options: Options) -> Iterator[PreprocessingParams]:
        if self.metadata.normalisation == NO_NORMALISATION:
            # Reject non-finite input here: a network may mask NaN, and no residual connection propagates it.
            for region in split_slabs(volume.shape):
                compute_finite_range(volume.read(region))
            yield from [PreprocessingParams()] * volume.frame_count
            return
        offset = self._resolve_offset(volume, options)
        estimates: dict[str, Any] = {"offset": offset}
        is_offset_estimated = options.offset is None and self.metadata.offset is None
        warnings: tuple[str, ...] = (_OFFSET_WARNING,) if is_offset_estimated else ()
        if self.calibration.psf:
            middle_frame = volume.get_frame(volume.frame_count // 2)
            estimates["misfit"] = self.calibration.psf.measure_residual(middle_frame, offset)
            warnings += list_residual_warnings(estimates["misfit"])
        for index in range(volume.frame_count):
            frame = volume.get_frame(index)
            params = replace(estimate_view_params(frame, offset), estimates=estimates, warnings=warnings)
            if isinstance(frame, ViewStack):
                frame_warnings = (_HOT_PIXEL_WARNING,) if frame.hot_pixel_count else ()
                params = replace(params, estimates=estimates | frame.estimates, warnings=warnings + frame_warnings)
            yield params

    def _resolve_offset(self, volume: Volume, options: Options) -> float:
        """Return `--offset`, or else the model's. The estimate supports stored models that have no offset."""
        if options.offset is not None:
            return float(options.offset)
        return estimate_offset(volume) if self.metadata.offset is None else self.metadata.offset

    def get_output_geometry(self, volume: Volume) -> Geometry:
        voxel_size = self.metadata.voxel_size
        if not voxel_size and volume.geometry.voxel_size:
            _, row_size, column_size = volume.geometry.voxel_size
            voxel_size = (row_size, row_size, column_size)
        return Geometry(voxel_size, frame_seconds=volume.geometry.frame_seconds)

    def draw_preview(self, open_input: Callable[[], Volume], name: str, result: Volume, path: Path) -> None:
        from jvs.runtime.results.sections import draw_projections  # Import Pillow only for previews.

        draw_projections(name, result, path)

    def generate_probe(self, shape: Shape, seed: int = 0) -> Array:
        rng = np.random.default_rng(seed)
        scene = generate_blobs(shape, _PROBE_BLOB_SIGMAS, rng) * (NORMALISED_MEAN / _PROBE_BLOB_MEAN)
        return (scene + _PROBE_NOISE_STD * rng.standard_normal(shape)).astype(np.float32)
