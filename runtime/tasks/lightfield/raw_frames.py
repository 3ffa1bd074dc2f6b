"""Resamples raw lenslet frames into views, on a grid that follows the drift through their series."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from jvs.runtime.arrays import Array, Region
from jvs.runtime.errors import JvsError
from jvs.runtime.tasks.lightfield.drift import DriftEstimator, GridMotion
from jvs.runtime.tasks.lightfield.hot_pixels import find_hot_pixels
from jvs.runtime.tasks.lightfield.lenslets import LensletArray
from jvs.runtime.tasks.lightfield.sensor import IntegralImage
from jvs.runtime.tasks.lightfield.views import ViewSeries, ViewStack, read_finite_plane
from jvs.runtime.volumes.base import Geometry, Volume

_KEYFRAME_INTERVAL = 16
"""A frame's motion is estimated from that of the preceding keyframe, so the order of access does not affect it."""


def create_lenslet_series(source: Volume, lenslets: LensletArray, offset: float, flat_offset: float) -> ViewSeries:
    """Resample each plane of `source` into views, which retain `offset`. `flat_offset` is the flat frame's."""
    lenslets.validate_frame_shape(source.shape[1:])
    resampler = _FrameResampler(source, lenslets, offset, flat_offset)
    series = ViewSeries(source, source.shape[0], functools.partial(_LensletViewStack, resampler))
    series.geometry = Geometry(frame_seconds=source.geometry.frame_seconds)  # The sensor's pixel size does not apply.
    return series


@dataclass(frozen=True)
class _ResampledFrame:
    views: Array
    hot_pixel_count: int
    motion: GridMotion


class _FrameResampler:
    def __init__(self, source: Volume, lenslets: LensletArray, offset: float, flat_offset: float) -> None:
        self.source, self.lenslets, self._offset = source, lenslets, offset
        self._gains, self._estimator = lenslets.compute_flat_field_gains(flat_offset), DriftEstimator(lenslets.grid)
        self._keyframe_motions: dict[int, GridMotion] = {}

    def resample_frame(self, index: int) -> _ResampledFrame:
        for keyframe_index in range(0, index, _KEYFRAME_INTERVAL):
            if keyframe_index not in self._keyframe_motions:
                self._read_frame(keyframe_index)
        signal, hot_pixel_count, motion = self._read_frame(index)
        grid, motion = self.lenslets.grid, self._estimator.apply_dead_band(motion)
        points = motion.move_points(self.lenslets.view_points, grid.centre)
        views = signal.average_squares(points, self.lenslets.width * grid.pitch) * self._gains
        views = _fill_missing_views(views, grid.contains_points(points)) + np.float32(self._offset)
        return _ResampledFrame(self.lenslets.subdivide_views(views), hot_pixel_count, motion)

    def _read_frame(self, index: int) -> tuple[IntegralImage, int, GridMotion]:
        """Return the frame's signal, its hot pixel count and its motion. Earlier keyframes must have been read."""
        image = read_finite_plane(self.source, index)
        hot_pixels = find_hot_pixels(image, self._offset)
        hot_pixels.replace_in_place(image)
        image -= self._offset
        signal = IntegralImage(image)
        motion = self._keyframe_motions.get((index - 1) // _KEYFRAME_INTERVAL * _KEYFRAME_INTERVAL, GridMotion())
        if hot_pixels.noise_std:  # A constant frame has no noise, and gives a constant result.
            try:
                motion = self._estimator.estimate_motion(signal, hot_pixels.noise_std, motion)
            except JvsError as error:
                raise JvsError(f"frame {index}: {error}" if self.source.shape[0] > 1 else str(error)) from None
        if index % _KEYFRAME_INTERVAL == 0:
            self._keyframe_motions[index] = motion
        return signal, len(hot_pixels.rows), motion


def _fill_missing_views(views: Array, valid_mask: Array) -> Array:
    """Replace each value of (views, rows, columns) that has left the sensor by the nearest valid one of its view."""
    for axis in (1, 2):
        if valid_mask.all():
            break
        length = valid_mask.shape[axis]
        first = valid_mask.argmax(axis, keepdims=True)
        last = length - 1 - np.flip(valid_mask, axis).argmax(axis, keepdims=True)
        indices: Array = np.indices(views.shape, sparse=True)[axis].clip(first, last)
        views, valid_mask = np.take_along_axis(views, indices, axis), np.take_along_axis(valid_mask, indices, axis)
    return views


class _LensletViewStack(ViewStack):
    def __init__(self, resampler: _FrameResampler, plane_index: int) -> None:
        super().__init__(resampler.source, resampler.lenslets.stack_shape)
        self._get_frame = functools.cache(lambda: resampler.resample_frame(plane_index))

    @property
    def hot_pixel_count(self) -> int:
        return self._get_frame().hot_pixel_count

    @property
    def estimates(self) -> dict[str, float]:
        if (motion := self._get_frame().motion) == GridMotion():
            return {}
        shift, deformation = complex(motion.shift), complex(motion.deformation)
        return {
            "grid_shift_y": round(shift.real, 2),
            "grid_shift_x": round(shift.imag, 2),
            "grid_rotation": round(math.degrees(deformation.imag), 3),
            "grid_scale": round(1 + deformation.real, 4),
        }

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = self._get_frame().views[region]
