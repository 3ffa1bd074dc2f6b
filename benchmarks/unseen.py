"""Both models on data independent of the package's simulator: a PolNet scene, and held-out real tilts.

The second needs no labels. The cell is reconstructed from its tilts within 46°, and each result is projected at the
tilts beyond 50° and correlated with them. Those are mostly noise, so the correlations are small.
"""

import click
import numpy as np
from scipy import fft, ndimage

from benchmarks import cell_data
from benchmarks.common import (
    add_model_options,
    apply_best_gaussian,
    get_data_path,
    load_models,
    read_test_data,
    report_table,
)
from jvs.train.evaluate.metrics import compute_correlation

MAX_INPUT_DEGREES, MIN_HELD_OUT_DEGREES = 46, 50
COMPARED_WIDTH = 160
"""Central detector columns, whose rays stay inside the volume."""
TAPER_LENGTH = 16
"""The number of planes over which each Z face of the volume is tapered to zero."""
WAVELENGTH, DEFOCUS, AMPLITUDE_CONTRAST = 0.0197, 18400, 0.1
"""CTF parameters of the cell's tilt series. Lengths are in Å."""


def project_tilt(volume, angle):
    """Return the (Y, X) projection, with the linear interpolation of the back-projection."""
    depth, height, width = volume.shape
    projection = np.zeros((width, height), np.float32)
    for z, plane in enumerate(volume):
        columns, left, weights = cell_data.get_detector_positions(z - cell_data.TILT_AXIS_Z, width, angle)
        taper = min(1, min(z + 0.5, depth - z - 0.5) / TAPER_LENGTH)
        values = taper * plane.T[columns]
        starts = np.flatnonzero(np.diff(left, prepend=-1))
        projection[left[starts]] += np.add.reduceat(values * (1 - weights), starts)
        projection[left[starts] + 1] += np.add.reduceat(values * weights, starts)
    return projection.T


def score_held_out_tilts(volume):
    tilts, degrees = read_test_data("cell/tilts.mrc"), np.loadtxt(get_data_path("cell/tilts.tsv"), skiprows=1)[:, 0]
    _, height, width = volume.shape
    columns = slice((width - COMPARED_WIDTH) // 2, (width + COMPARED_WIDTH) // 2)
    ky, kx = fft.fftfreq(height)[:, None], fft.rfftfreq(COMPARED_WIDTH)
    band = (kx > 0.03) & (np.hypot(kx, ky) < 0.2)
    ctf = np.sin(np.pi * WAVELENGTH * DEFOCUS * (kx**2 + ky**2) / cell_data.VOXEL_SIZE**2 + AMPLITUDE_CONTRAST)
    is_held_out, zero_mean_volume = np.abs(degrees) >= MIN_HELD_OUT_DEGREES, volume - volume.mean()
    projections = np.stack([project_tilt(zero_mean_volume, angle) for angle in np.radians(degrees[is_held_out])])
    predicted, measured = (
        fft.rfft2(images[..., columns] * np.hanning(COMPARED_WIDTH)) for images in (projections, tilts[is_held_out])
    )
    return cell_data.compute_cosine((predicted * ctf)[:, band], measured[:, band])


@click.command(help=__doc__)
@add_model_options
def main(**model_paths):
    denoiser, restorer = load_models(**model_paths)
    with np.load(get_data_path("polnet.npz")) as scene:
        noisy, truth = scene["noisy"].astype(np.float32), -scene["density"].astype(np.float32)
    cell = cell_data.reconstruct_cell("imod", MAX_INPUT_DEGREES)

    def score_scene(result):
        return compute_correlation(result, truth)

    scene_results = apply_best_gaussian(noisy, score_scene), denoiser.run(noisy), restorer.run(noisy)
    scene_scores = [score_scene(result) for result in scene_results]
    gaussian_score = max(score_held_out_tilts(ndimage.gaussian_filter(cell, sigma)) for sigma in (1, 1.5, 2, 2.5, 3))
    tilt_scores = [gaussian_score, score_held_out_tilts(denoiser.run(cell)), score_held_out_tilts(restorer.run(cell))]
    rows = zip(("best Gaussian", "default", "--restore"), scene_scores, tilt_scores)
    report_table("unseen", [dict(zip(("method", "PolNet scene", "withheld tilts"), row)) for row in rows])


if __name__ == "__main__":
    main()
