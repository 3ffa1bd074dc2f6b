"""Reconstructs a real cell with the filters of four common programs, and scores volumes against its ribosomes."""

import numpy as np
from scipy import fft, ndimage

from benchmarks.common import RESULTS_DIR, get_data_path, read_test_data
from jvs.runtime.arrays import Array

FILTERS = ("sharp", "imod", "dose", "sirt")
VOXEL_SIZE = 10.0  # Å
DEPTH, TILT_AXIS_Z = 224, 131.5  # in voxels of the grid that the ribosome coordinates refer to
CROP_SIZE = 36  # edge length of a ribosome's subvolume, in voxels
CONFIDENT_SCORE, AMBIGUOUS_SCORE = 0.2, 0.17
"""Template matching thresholds. A pick of an ambiguous ribosome is neither a true nor a false positive."""
MAX_PICK_DISTANCE = 9  # voxels


def load_cached_array(name: str, compute_array) -> Array:
    path = RESULTS_DIR / f"{name}.npy"
    if not path.exists():
        RESULTS_DIR.mkdir(parents=True, exist_ok=True)
        np.save(path, compute_array())
    return np.load(path)


def load_tomogram(filter_name: str) -> Array:
    return load_cached_array(f"cell_{filter_name}", lambda: reconstruct_cell(filter_name))


def get_detector_positions(height: float, width: int, angle: float) -> tuple[slice, Array, Array]:
    """Return the columns that project onto the detector, the pixel left of each, and the next pixel's weight.

    `height` is the plane's distance from the tilt axis, in voxels.
    """
    centre = (width - 1) / 2
    positions = centre + (np.arange(width) - centre) * np.cos(angle) + height * np.sin(angle)
    visible = np.flatnonzero((positions >= 0) & (positions < width - 1))
    left = positions[visible].astype(int)
    return slice(visible[0], visible[-1] + 1), left, (positions[visible] - left).astype(np.float32)[:, None]


def reconstruct_cell(filter_name: str, max_degrees: float = 90) -> Array:
    """Return the (Z, Y, X) weighted back-projection of the tilts within `max_degrees`. Density is dark."""
    tilts = read_test_data("cell/tilts.mrc")
    degrees, doses = np.loadtxt(get_data_path("cell/tilts.tsv"), skiprows=1).T
    mask = np.abs(degrees) <= max_degrees
    return back_project_tilts(tilts[mask], degrees[mask], doses[mask], filter_name, np.arange(DEPTH) - TILT_AXIS_Z)


def back_project_tilts(tilts: Array, degrees: Array, doses: Array, filter_name: str, heights: Array) -> Array:
    """Return one plane for each of `heights`."""
    _, row_count, column_count = tilts.shape
    fft_shape = (row_count, 2 * column_count)
    volume = np.zeros((len(heights), column_count, row_count), np.float32)
    for tilt, angle, dose in zip(tilts, np.radians(degrees), doses):
        image = fft.irfft2(fft.rfft2(tilt, fft_shape) * _create_filter(filter_name, fft_shape, angle, dose), fft_shape)
        detector = np.ascontiguousarray(image[:, :column_count].T, np.float32)
        for height, plane in zip(heights, volume):
            visible, left, weights = get_detector_positions(height, column_count, angle)
            plane[visible] += detector[left] * (1 - weights) + detector[left + 1] * weights
    return np.ascontiguousarray(volume.transpose(0, 2, 1))


def _create_filter(filter_name: str, shape: tuple[int, int], angle: float, dose: float) -> Array:
    kx = fft.rfftfreq(shape[1])
    ramp = np.maximum(kx, kx[1] / 4)
    if filter_name == "imod":
        return ramp * np.exp(-0.5 * (np.maximum(kx - 0.35, 0) / 0.035) ** 2)
    if filter_name == "sirt":
        return ramp * (1 - np.exp(-0.03 / ramp))
    sharp_ramp = ramp / np.sinc(kx) ** 2  # cancels the interpolation's blur, as in Fourier reconstruction
    if filter_name == "sharp":
        return sharp_ramp
    frequency = np.maximum(np.hypot(fft.fftfreq(shape[0])[:, None], kx) / VOXEL_SIZE, 1e-6)
    critical_dose = 0.245 * frequency**-1.665 + 2.81
    return sharp_ramp * np.exp(-dose / (2 * critical_dose)) * np.cos(angle)


class RibosomeReference:
    """The atomic model of each ribosome that template matching detected, at its pose in a volume of `shape`."""

    def __init__(self, shape: tuple[int, ...], origin: tuple[int, ...] = (0, 0, 0)) -> None:
        """For a crop, `origin` is the index of its first voxel in the full tomogram."""
        self.shape = np.array(shape)
        table = np.loadtxt(get_data_path("cell/ribosomes.tsv"), skiprows=1)
        scores, centres, rotations = table[:, 0], table[:, 1:4] - origin, table[:, 4:].reshape(-1, 3, 3)
        is_confident = (scores > CONFIDENT_SCORE) & self._is_interior(centres)
        self.centres = centres[is_confident]
        self.ambiguous_centres = centres[(scores > AMBIGUOUS_SCORE) & ~is_confident]
        self.corners = np.round(self.centres).astype(int) - CROP_SIZE // 2
        beads = np.load(get_data_path("molecules.npz"))["4V5D"].astype(np.float32)
        poses = zip(rotations[is_confident], self.centres - self.corners)
        models = [_render_beads(beads[:, :3] @ rotation / VOXEL_SIZE + shift, beads[:, 3]) for rotation, shift in poses]
        self.masks = [_create_soft_mask(model) for model in models]
        self.model_spectra = self._compute_spectra(models)

    def _is_interior(self, points: Array) -> Array:
        return ((points > CROP_SIZE // 2) & (points < self.shape - CROP_SIZE // 2)).all(axis=1)

    def _compute_spectra(self, crops: list[Array]) -> Array:
        masked_crops = [(crop - np.average(crop, weights=mask)) * mask for crop, mask in zip(crops, self.masks)]
        return fft.fftn(np.stack(masked_crops), axes=(1, 2, 3))

    def _extract_spectra(self, density: Array) -> Array:
        crops = [density[z : z + CROP_SIZE, y : y + CROP_SIZE, x : x + CROP_SIZE] for z, y, x in self.corners]
        return self._compute_spectra(crops)

    def measure_contrast(self, volume: Array, raw: Array) -> float:
        """Return the amplitude of the models in `volume` relative to that in `raw`, at periods above 150 Å."""
        band = np.linalg.norm(np.meshgrid(*[fft.fftfreq(CROP_SIZE)] * 3), axis=0) < VOXEL_SIZE / 150
        spectra, raw_spectra = (self._extract_spectra(each)[:, band] for each in (volume, raw))
        model_spectra = self.model_spectra[:, band]
        return float(np.vdot(spectra, model_spectra).real / np.vdot(raw_spectra, model_spectra).real)

    def score_volume(self, volume: Array) -> dict[str, float]:
        """Return the correlation with the models, the same within the missing wedge, and a blob picker's precision."""
        density = -volume.astype(np.float32)
        spectra = self._extract_spectra(density)
        kz, ky, kx = np.abs(np.meshgrid(*[fft.fftfreq(CROP_SIZE)] * 3, indexing="ij"))
        wedge = (kz > np.tan(np.radians(70)) * kx) & (kz > 0.05) & (np.sqrt(kz**2 + ky**2 + kx**2) < 0.25)
        z, y, x = self.shape // 2
        binned_density = density[: 2 * z, : 2 * y, : 2 * x].reshape(z, 2, y, 2, x, 2).mean(axis=(1, 3, 5))
        return {
            "match": compute_cosine(spectra, self.model_spectra),
            "wedge": compute_cosine(spectra[:, wedge], self.model_spectra[:, wedge]),
            "picks": max(self._score_picker(binned_density, sigma) for sigma in (2, 3)),
        }

    def _score_picker(self, binned_density: Array, sigma: float) -> float:
        """Return a difference-of-Gaussians picker's average precision. Gold and membranes are false positives."""
        response = ndimage.gaussian_filter(binned_density, sigma) - ndimage.gaussian_filter(binned_density, 2.5 * sigma)
        is_peak = response == ndimage.maximum_filter(response, 9)
        picks = 2 * np.argwhere(is_peak)[np.argsort(-response[is_peak])] + 0.5
        picks = picks[self._is_interior(picks)][: 5 * len(self.centres)]
        is_hit = _is_near(picks, self.centres)
        is_hit = is_hit[is_hit | ~_is_near(picks, self.ambiguous_centres)]
        precision = np.cumsum(is_hit) / np.arange(1, len(is_hit) + 1)
        return float(precision[is_hit].sum() / len(self.centres))


def _render_beads(positions: Array, weights: Array) -> Array:
    """Render at half the voxel size, blur by 7 Å, and bin by 2."""
    edges = np.arange(2 * CROP_SIZE + 1) / 2 - 0.5
    density = ndimage.gaussian_filter(np.histogramdd(positions, [edges] * 3, weights=weights)[0], 1.35)
    return density.reshape(CROP_SIZE, 2, CROP_SIZE, 2, CROP_SIZE, 2).mean(axis=(1, 3, 5))


def _create_soft_mask(model: Array) -> Array:
    dilated_mask = ndimage.distance_transform_edt(model < 0.15 * model.max()) < 3.5
    return ndimage.gaussian_filter(dilated_mask.astype(np.float32), 1)


def compute_cosine(first: Array, second: Array) -> float:
    return float(np.vdot(first, second).real / (np.linalg.norm(first) * np.linalg.norm(second)))


def _is_near(points: Array, targets: Array) -> Array:
    return np.linalg.norm(points[:, None] - targets, axis=2).min(axis=1) < MAX_PICK_DISTANCE
