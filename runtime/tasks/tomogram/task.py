"""The tomogram task: a (Z, Y, X) input, and an output with the same shape and units."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.settings import Options
from jvs.runtime.tasks import normalisation
from jvs.runtime.tasks.base import Task
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.probes import generate_blobs
from jvs.runtime.tasks.tomogram.halves import pair_halves
from jvs.runtime.tasks.tomogram.model_scale import estimate_params_at_model_scale
from jvs.runtime.tasks.tomogram.sample import INPUT_CLIP_STDS
from jvs.runtime.tasks.tomogram.whitened_params import estimate_whitened_params
from jvs.runtime.tasks.tomogram.zscore import (
    create_identity_params,
    estimate_signed_zscore_params,
    estimate_zscore_params,
)
from jvs.runtime.volumes.base import Geometry, Volume

_Estimators = dict[str, Callable[[Volume, Options], PreprocessingParams]]
_estimate_without_local_gain = partial(estimate_whitened_params, has_local_gain=False)  # for stored models and runs
_RESAMPLING_ESTIMATORS: _Estimators = {
    normalisation.LOCAL_GAIN: estimate_params_at_model_scale,
    normalisation.LOCAL_GAIN_RESTORING: partial(estimate_params_at_model_scale, is_restoring=True),
}
_WHITENING_ESTIMATORS: _Estimators = _RESAMPLING_ESTIMATORS | {
    normalisation.WHITENED_LOW_RANK: _estimate_without_local_gain,
    normalisation.WHITENED_LOW_RANK_RESTORING: partial(_estimate_without_local_gain, is_restoring=True),
    normalisation.WHITENED_FULL_RANK: partial(_estimate_without_local_gain, is_low_rank=False),
    normalisation.WHITENED_FULL_RANK_RESTORING: partial(
        _estimate_without_local_gain, is_restoring=True, is_low_rank=False
    ),
}
PARAM_ESTIMATORS: _Estimators = _WHITENING_ESTIMATORS | {
    normalisation.ZSCORE: estimate_zscore_params,
    normalisation.SIGNED_ZSCORE: estimate_signed_zscore_params,
    normalisation.NO_NORMALISATION: create_identity_params,
}
_BLOB_SIGMAS = (1.5, 1.5, 1.5)  # voxels; about the width of a membrane at typical binning


class TomogramTask(Task):
    """Every axis is tiled, and the graph has one channel."""

    normalisations = PARAM_ESTIMATORS.keys()
    tiled_axes = (0, 1, 2)
    supports_halves = True
    preserves_offset = True
    max_input_value = INPUT_CLIP_STDS
    probe_edge_length = 20
    engine_edge_length = 256
    seam_tolerance = 1e-3  # tiling is exact up to rounding errors
    voxel_size_tolerance = 2.0  # one step of binning

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        if metadata.slice_count is not None:
            raise JvsError(f"invalid model metadata: slices must be null for a tomogram, not {metadata.slice_count}")

    def validate_options(self, options: Options) -> None:
        name = self.metadata.normalisation
        if options.offset is not None:
            raise UsageError("--offset applies only to light-field models")
        if options.contrast != "auto" and name not in (normalisation.SIGNED_ZSCORE, *_WHITENING_ESTIMATORS):
            raise UsageError(f"--contrast does not apply: {name!r} normalisation ignores the contrast sign")
        if options.has_explicit_axes and name not in _WHITENING_ESTIMATORS:
            raise UsageError(f"--beam-axis and --tilt-axis do not apply: {name!r} normalisation does not reorder axes")
        if options.voxel_size is not None and name not in _RESAMPLING_ESTIMATORS:
            raise UsageError(f"--voxel-size does not apply: {name!r} normalisation does not resample the input")

    def estimate_frame_params(self, volume: Volume, options: Options) -> Iterator[PreprocessingParams]:
        volume.validate_depth_axis()
        for index in range(volume.frame_count):
            yield PARAM_ESTIMATORS[self.metadata.normalisation](volume.get_frame(index), options)

    def estimate_direct_params(self, volume: Volume) -> PreprocessingParams:
        if self.metadata.normalisation not in _RESAMPLING_ESTIMATORS:
            return super().estimate_direct_params(volume)
        return estimate_whitened_params(volume.get_frame(0), Options(), self.metadata.restores)

    def get_voxel_size_warnings(self, volume: Volume) -> list[str]:
        """A resampling estimator returns this warning in its parameters instead."""
        return [] if self.metadata.normalisation in _RESAMPLING_ESTIMATORS else super().get_voxel_size_warnings(volume)

    def join_halves(self, even: Volume, odd: Volume) -> Volume:
        return pair_halves(even, odd)

    def get_output_geometry(self, volume: Volume) -> Geometry:
        return volume.geometry

    def draw_preview(self, open_input: Callable[[], Volume], name: str, result: Volume, path: Path) -> None:
        from jvs.runtime.results.sections import draw_sections  # Pillow is loaded only for previews

        with open_input() as input_volume:
            draw_sections({"input": input_volume, name: result}, path)

    def generate_probe(self, shape: Shape, seed: int = 0) -> Array:
        rng = np.random.default_rng(seed)
        return (generate_blobs(shape, _BLOB_SIGMAS, rng) + rng.standard_normal(shape)).astype(np.float32)
