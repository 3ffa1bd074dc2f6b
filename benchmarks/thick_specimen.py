"""Saves previews of both models' output for a real specimen over 300 nm thick, which has no ground truth."""

import click
import numpy as np
from scipy import ndimage

from benchmarks.cell_data import back_project_tilts
from benchmarks.common import RESULTS_DIR, add_model_options, get_data_path, load_models, read_test_data
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet

DEPTH = 320


@click.command(help=__doc__)
@add_model_options
def main(**model_paths):
    denoiser, restorer = load_models(**model_paths)
    tilts = read_test_data("thick/tilts.mrc")
    degrees = np.loadtxt(get_data_path("thick/tilts.tlt"))
    tilts -= ndimage.gaussian_filter(tilts, (0, 40, 40))
    volume = back_project_tilts(tilts, degrees, np.zeros_like(degrees), "imod", np.arange(DEPTH) - (DEPTH - 1) / 2)
    results = {"input": volume, "Gaussian of 2.5 voxels": ndimage.gaussian_filter(volume, 2.5)}
    results |= {"default": denoiser.run(volume), "--restore": restorer.run(volume)}
    panels = [
        (name, render_greyscale(result[DEPTH // 2], 600, clip_fraction=0.006)) for name, result in results.items()
    ]
    save_contact_sheet(panels, RESULTS_DIR / "thick_specimen.png", 2)


if __name__ == "__main__":
    main()
