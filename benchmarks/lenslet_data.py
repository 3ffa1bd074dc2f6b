"""The two real lenslet captures: their views, trained models, held-out errors and the vesicle's ring."""

from dataclasses import replace

import click
import numpy as np
import torch
from scipy import ndimage

from benchmarks.common import RESULTS_DIR, get_data_path, read_array
from benchmarks.lightfield_data import project_volume, train_if_missing
from benchmarks.richardson_lucy import generate_estimates
from jvs.runtime.tasks.lightfield.offset import NORMALISED_MEAN
from jvs.runtime.tasks.lightfield.raw_frames import create_lenslet_series
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.lightfield.camera import estimate_offset_from_gaps, read_dark_statistics
from jvs.train.lightfield.lenslets.calibration import calibrate_from_flat, measure_gap_level
from jvs.train.lightfield.lenslets.optics import read_optics
from jvs.train.lightfield.networks.solver import RichardsonLucy
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf
from jvs.train.lightfield.reprojection import MIN_ENCLOSED_FRACTION
from jvs.train.lightfield.training import LightfieldTraining

CAPTURES = ("vesicle", "antleg")
MAX_ITERATION_COUNT = 10000
BORDER_UM = 3.3
"""Richardson-Lucy accumulates out-of-frame light at the border, which would bias the ring's centre."""
names_argument = click.argument(
    "names", nargs=-1, type=click.Choice(CAPTURES), callback=lambda _, __, value: value or CAPTURES
)


def find_capture_file(name, stem):
    return next(get_data_path(f"lightfield/lenslet/{name}").glob(f"{stem}.*"))


def read_raw_frame(name):
    return read_array(find_capture_file(name, "raw"))[0]


def create_training(name, stems=("flat", "dark", "optics")):
    """Return the arguments of jvs-train for a capture's raw frame, with the files named by `stems`."""
    files = {stem: find_capture_file(name, stem) for stem in stems}
    return LightfieldTraining([str(find_capture_file(name, "raw"))], **files)


def train_capture_run(name, minutes, steps):
    return train_if_missing(create_training(name), RESULTS_DIR / name, minutes, steps)


def load_capture(name, voxels_per_lenslet=None):
    """Return the views, with the camera offset subtracted, and their PSF."""
    optics = replace(read_optics(find_capture_file(name, "optics")), voxels_per_lenslet=voxels_per_lenslet)
    calibration = calibrate_from_flat(find_capture_file(name, "flat"), optics)
    raw = ArrayVolume(read_array(find_capture_file(name, "raw")))
    dark = read_dark_statistics(find_capture_file(name, "dark"))
    offset = estimate_offset_from_gaps(measure_gap_level(raw, calibration.lenslets.grid), dark)
    views = create_lenslet_series(raw, calibration.lenslets, offset, offset).read()
    return views - np.float32(offset), calibration.compute_psf()


class HeldOutViews:
    """Holds out a fifth of a capture's views. `views` and `psf` are those of the rest."""

    def __init__(self, views, psf: Psf):
        self._all_views, self._full_psf = views, psf
        self._is_held_out = np.random.default_rng(0).permutation(len(views)) < len(views) // 5
        self.views, self.psf = views[~self._is_held_out], replace(psf, kernels=psf.kernels[~self._is_held_out])
        self._projector = FftProjector.from_psf(replace(psf, kernels=psf.kernels[self._is_held_out]), views.shape[1:])
        self._masks = {"enclosed": self._projector.compute_enclosed_fractions().numpy() >= MIN_ENCLOSED_FRACTION}

    def compute_errors(self, volume, stray_light=0):
        """Return the RMS error over the views' standard deviation. "enclosed" pixels get only in-frame light."""
        expected = self._all_views[self._is_held_out]
        residual = project_volume(self._projector, volume) + stray_light - expected
        masks = self._masks | {"whole frame": ...}
        return {key: float(np.sqrt(np.mean(residual[mask] ** 2)) / expected[mask].std()) for key, mask in masks.items()}

    def predict_stray_light(self):
        """Return the held-out views' light from beyond the frame, as the network's solver infers it from the rest."""
        bin_size, scale = self._full_psf.view_bin_size, float(self.views.mean()) / NORMALISED_MEAN
        solver = RichardsonLucy(self._full_psf.kernels, bin_size)
        views = torch.from_numpy(self._all_views * ~self._is_held_out[:, None, None] / scale)[None]
        stray_light = solver(solver.bin_views(views), torch.from_numpy(~self._is_held_out).float())[1][0].numpy()
        return scale * stray_light[self._is_held_out].repeat(bin_size, 1).repeat(bin_size, 2)

    def score_richardson_lucy(self):
        """Return the iteration with the lowest whole-frame error, and its errors. This choice favours it."""
        estimates = generate_estimates(
            torch.from_numpy(self.views), FftProjector.from_psf(self.psf, self.views.shape[1:])
        )
        best = (0, {"whole frame": np.inf})
        for iteration, volume in zip(range(1, MAX_ITERATION_COUNT + 1), estimates):
            if iteration % 10 == 0:
                if (errors := self.compute_errors(volume.numpy()))["whole frame"] > best[1]["whole frame"]:
                    break
                best = iteration, errors
        return best


def measure_ring(volume, voxel_size_um):
    """Return the diameter, median FWHM and interior maximum of the brightest circle in the central slices."""
    image = volume[len(volume) // 2 - 1 : len(volume) // 2 + 2].mean(axis=0)
    border = round(BORDER_UM / voxel_size_um)
    image = np.pad(image[border:-border, border:-border], border)
    centre = np.array(ndimage.center_of_mass(image > np.quantile(image, 0.9)))
    radii, angles = np.arange(0, 19, 0.02), np.linspace(0, 2 * np.pi, 90)  # in µm; in radians
    directions = np.array([np.sin(angles), np.cos(angles)])[:, None]
    rays = ndimage.map_coordinates(image, centre[:, None, None] + directions * radii[:, None] / voxel_size_um).T
    profile = rays.mean(axis=0)
    radius, wall_widths = radii[profile.argmax()], []
    for ray in rays:  # The mean profile would add the ring's deviation from a circle to the wall.
        labels = ndimage.label(ray > (ray.max() + np.median(ray)) / 2)[0]
        wall_widths.append(np.ptp(radii[labels == labels[ray.argmax()]]))
    interior_maximum = float(profile[radii < radius - BORDER_UM].max() / profile.max())
    return {"ring, µm": 2 * radius, "wall, µm": np.median(wall_widths), "most inside it": interior_maximum}
