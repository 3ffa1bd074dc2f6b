"""Presents an input as a series of view stacks with hot pixels replaced. Frames are computed lazily."""

import functools
from abc import abstractmethod
from collections.abc import Callable

from jvs.runtime.arrays import Array, Region, Shape
from jvs.runtime.tasks.lightfield.hot_pixels import find_hot_pixels
from jvs.runtime.volumes.base import DerivedVolume, Volume
from jvs.runtime.volumes.sampling import compute_finite_range

_CACHED_FRAME_COUNT = 4
"""Tile planning, parameter estimation and inference each request the same frame."""


class ViewStack(DerivedVolume):
    """One frame, (views, Y, X)."""

    def __init__(self, source: Volume, shape: Shape) -> None:
        super().__init__(source)
        self.shape, self.frame_count, self.dtype = shape, 1, source.exact_dtype

    @property
    @abstractmethod
    def hot_pixel_count(self) -> int: ...

    @property
    def estimates(self) -> dict[str, float]:
        """What was measured in this frame, for the result's record."""
        return {}


class ViewSeries(DerivedVolume):
    """View stacks concatenated along axis 0. `make_frame` takes a frame index, and must not read any data."""

    def __init__(self, source: Volume, frame_count: int, make_frame: Callable[[int], ViewStack]) -> None:
        super().__init__(source)
        self._get_cached_frame = functools.lru_cache(_CACHED_FRAME_COUNT)(make_frame)
        view_count, *view_shape = self._get_cached_frame(0).shape
        self.shape = (frame_count * view_count, *view_shape)
        self.frame_count, self.dtype = frame_count, source.exact_dtype

    def get_frame(self, index: int) -> ViewStack:
        return self._get_cached_frame(index)

    def read_into(self, region: Region, out: Array) -> None:
        for plane_index, image in enumerate(out, region[0].start):
            frame_index, view_index = divmod(plane_index, self.shape[0] // self.frame_count)
            self.get_frame(frame_index).read_into((slice(view_index, view_index + 1), *region[1:]), image[None])

    def check_content(self) -> None:
        self.source.check_content()


def create_corrected_series(source: Volume, offset: float) -> ViewSeries:
    """Replace the hot pixels of the view stacks in `source`, which include the camera `offset`."""
    return ViewSeries(source, source.frame_count, lambda index: _CorrectedViewStack(source.get_frame(index), offset))


class _CorrectedViewStack(ViewStack):
    def __init__(self, source: Volume, offset: float) -> None:
        super().__init__(source, source.shape)
        self._get_hot_pixels = functools.cache(lambda index: find_hot_pixels(read_finite_plane(source, index), offset))

    @property
    def hot_pixel_count(self) -> int:
        return sum(len(self._get_hot_pixels(index).rows) for index in range(self.shape[0]))

    def read_into(self, region: Region, out: Array) -> None:
        self.source.read_into(region, out)
        for index, crop in enumerate(out, region[0].start):
            self._get_hot_pixels(index).replace_in_place(crop, region[1].start, region[2].start)


def read_finite_plane(volume: Volume, index: int) -> Array:
    image = volume.read_plane(index)
    compute_finite_range(image)  # raises for NaN or infinity
    return image
