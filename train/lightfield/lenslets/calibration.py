"""Calibrates a lenslet microscope from its optics, and a flat frame or the raw frames themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from jvs.runtime.arrays import Array, format_shape
from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.tasks.lightfield.hot_pixels import find_hot_pixels
from jvs.runtime.tasks.lightfield.lenslets import LensletArray, LensletGrid
from jvs.runtime.tasks.lightfield.sensor import IntegralImage
from jvs.runtime.volumes.base import Volume
from jvs.train.core.inputs import add_error_context
from jvs.train.core.plots import save_figure
from jvs.train.lightfield.camera import average_planes, read_mean_image
from jvs.train.lightfield.data import select_spaced_indices
from jvs.train.lightfield.lenslets.grid import PITCH_TOLERANCE, find_grid
from jvs.train.lightfield.lenslets.optics import Optics
from jvs.train.lightfield.lenslets.specimen_grid import find_grid_in_specimen
from jvs.train.lightfield.lenslets.wave import compute_lenslet_kernels
from jvs.train.lightfield.psf import Psf, centre_kernels

_CANDIDATE_COUNT, _AVERAGED_COUNT = 8, 16
"""Without a flat frame: the files and the frames of each that are compared, and the frames that are averaged."""
_SHADING_WIDTH, _MIN_ILLUMINATED_FRACTION = 7, 0.2  # in lenslets; relative to the brightest shading
_VARIATION_QUANTILE, _MAX_VARIATION = 0.75, 0.15
"""Limits a flat frame's relative deviation from its shading. Dust and a field stop affect fewer lenslets."""
_MAX_PUPIL_FRACTION = 0.91
"""Relative to the pupil radius. Views beyond it are dim and aberrated."""
_ANGLE_COUNT = 5
"""Across the pupil, which gives 21 views. More would cost time, and diffraction leaves them little to add."""
_GAP_POSITION, _GAP_WIDTH = np.array([(0.5, 0.5)]), 0.12
"""In lenslets: the square where four lenslets meet, which no pupil image covers."""
_GAP_QUANTILE = 0.1
"""It is low because gaps next to bright lenslets receive stray light."""
_LENSLETS_PER_PANEL_EDGE, _FIGURE_INCHES = 5, (10, 10.5)


@dataclass(frozen=True)
class LensletCalibration:
    lenslets: LensletArray
    frame: Array
    """The image in which the grid was found."""
    optics: Optics

    def compute_psf(self) -> Psf:
        kernels = compute_lenslet_kernels(self.optics, self.lenslets.angles, self.lenslets.width)
        return Psf(centre_kernels(kernels), self.optics.voxel_size, view_bin_size=self.optics.subdivisions)

    def save_grid_figure(self, path: Path) -> None:
        """Plot the fitted centres and views over crops of the frame's corners, edges and centre."""
        grid, count = self.lenslets.grid, _LENSLETS_PER_PANEL_EDGE
        centres, view_centres = grid.centres, self.lenslets.view_points
        figure = Figure(figsize=_FIGURE_INCHES, layout="constrained")
        figure.suptitle(f"{format_shape(grid.shape)} lenslets, pitch {grid.pitch:.2f} pixels: centres (+), views (·)")
        starts = [np.linspace(0, length - count, 3).astype(int) for length in grid.shape]
        for (row, column), axes in np.ndenumerate(figure.subplots(3, 3)):
            region = tuple(slice(start, start + count) for start in (starts[0][row], starts[1][column]))
            y, x = centres[region].real.ravel(), centres[region].imag.ravel()
            top, left = (max(0, int(positions.min() - grid.pitch)) for positions in (y, x))
            crop = self.frame[top : int(y.max() + grid.pitch), left : int(x.max() + grid.pitch)]
            axes.imshow(crop, "gray", extent=(left - 0.5, left + crop.shape[1] - 0.5, top + len(crop) - 0.5, top - 0.5))
            axes.plot(x, y, "r+")
            points = view_centres[:, *region][:, count // 2, count // 2]
            axes.plot(points.imag, points.real, "b.", markersize=3)
        save_figure(figure, path)


def calibrate_from_flat(flat_path: Path, optics: Optics) -> LensletCalibration:
    """The frames in `flat_path` are averaged."""
    frame = _replace_hot_pixels(read_mean_image(flat_path))
    with add_error_context(str(flat_path)):
        try:
            grid = find_grid(frame)
        except JvsError as error:
            raise JvsError(f"{error}. If this frame shows a specimen, omit --flat") from None
        if abs(grid.pitch / optics.pitch_pixels - 1) > PITCH_TOLERANCE:
            raise JvsError(
                f"the measured lenslet pitch is {grid.pitch:.2f} pixels, but lenslet_pitch_um / pixel_um is "
                f"{optics.pitch_pixels:.2f}; pixel_um must account for any relay lens and binning"
            )
        lenslets = _sample_lenslet_array(frame, grid, optics)
        _validate_flat_views(lenslets.flat_views - frame.min())
    return LensletCalibration(lenslets, frame, optics)


def calibrate_from_frames(sources: Sequence[Source], optics: Optics) -> LensletCalibration:
    """Without a flat frame, use the brightest of a few raw frames. Uneven illumination is then not corrected.

    Every view receives the same total light from a specimen, so its mean is its relative sensitivity.
    """
    if not sources:
        raise UsageError("--optics without --flat needs the raw frames as inputs")
    candidates = (sources[index] for index in select_spaced_indices(len(sources), _CANDIDATE_COUNT))
    frame, source = max(((_read_brightest_frames(each), each) for each in candidates), key=lambda pair: pair[0].mean())
    with add_error_context(source.label):
        grid = find_grid_in_specimen(_replace_hot_pixels(frame), optics.pitch_pixels)
    lenslets = _sample_lenslet_array(frame, grid, optics)
    view_means = lenslets.flat_views.mean(axis=(1, 2), keepdims=True)
    return LensletCalibration(replace(lenslets, flat_views=np.tile(view_means, (1, *grid.shape))), frame, optics)


def _read_brightest_frames(source: Source) -> Array:
    """Return the mean of a few consecutive frames, during which the drift is negligible."""
    with source.open() as volume, add_error_context(source.label):
        frame_count = volume.shape[0]
        indices = select_spaced_indices(frame_count, _CANDIDATE_COUNT)
        start = max(indices, key=lambda index: average_planes(volume, [index]).mean())
        stop = min(start + _AVERAGED_COUNT, frame_count)
        return average_planes(volume, range(max(0, stop - _AVERAGED_COUNT), stop))


def _replace_hot_pixels(frame: Array) -> Array:
    find_hot_pixels(frame, float(frame.min())).replace_in_place(frame)
    return frame


def _sample_lenslet_array(frame: Array, grid: LensletGrid, optics: Optics) -> LensletArray:
    radius = min(optics.pupil_radius, 0.5)
    width = 2 * radius / _ANGLE_COUNT
    centres = (np.indices((_ANGLE_COUNT,) * 2).reshape(2, -1).T - _ANGLE_COUNT // 2) * width
    centres = centres[np.linalg.norm(centres, axis=1) <= _MAX_PUPIL_FRACTION * radius]
    views = IntegralImage(frame).average_squares(grid.to_points(centres), width * grid.pitch)
    return LensletArray(grid, centres, width, views, optics.subdivisions)


def _validate_flat_views(views: Array) -> None:
    """Reject a flat frame that shows a specimen, which flat-field correction would erase from the raw frames."""
    smoothed = ndimage.uniform_filter(views, (1, _SHADING_WIDTH, _SHADING_WIDTH))
    is_illuminated = smoothed > _MIN_ILLUMINATED_FRACTION * smoothed.max()
    if (
        variation := np.quantile(np.abs(views[is_illuminated] / smoothed[is_illuminated] - 1), _VARIATION_QUANTILE)
    ) > _MAX_VARIATION:
        raise JvsError(
            f"the flat frame varies by {variation:.0%} between lenslets, so it shows a specimen; omit --flat"
        )


def measure_gap_level(raw_frames: Volume, grid: LensletGrid) -> float:
    """Return the level between the lenslets in the first frame: the camera offset plus any stray light."""
    gap_means = IntegralImage(raw_frames.read_plane(0)).average_squares(
        grid.to_points(_GAP_POSITION)[0, :-1, :-1], _GAP_WIDTH * grid.pitch
    )
    return float(np.quantile(gap_means, _GAP_QUANTILE))
