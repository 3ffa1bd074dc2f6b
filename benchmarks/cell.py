"""Both bundled models on a real cell, against the best Gaussian filter and Topaz, for four reconstruction filters."""

from functools import partial

import click
import numpy as np
from scipy import ndimage

from benchmarks import peers
from benchmarks.cell_data import DEPTH, FILTERS, RibosomeReference, load_cached_array, load_tomogram
from benchmarks.common import RESULTS_DIR, add_model_options, load_models, report_table
from jvs.runtime.arrays import Array
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet

GAUSSIAN_SIGMAS = (2, 2.5, 3, 3.5)


def stack_central_slices(volume: Array) -> Array:
    """Return the central XY slice above the central XZ slice."""
    return np.vstack([volume[DEPTH // 2], volume[:, volume.shape[1] // 2]])


@click.command(help=__doc__)
@click.option("--filter", "filter_names", type=click.Choice(FILTERS), multiple=True, default=FILTERS)
@add_model_options
def main(filter_names, **model_paths):
    denoiser, restorer = load_models(**model_paths)
    rows, ribosomes = [], None
    for filter_name in filter_names:
        raw = load_tomogram(filter_name)
        ribosomes = ribosomes or RibosomeReference(raw.shape)
        gaussian_scores = [ribosomes.score_volume(ndimage.gaussian_filter(raw, sigma)) for sigma in GAUSSIAN_SIGMAS]
        baseline = {key: max(scores[key] for scores in gaussian_scores) for key in gaussian_scores[0]}
        rows.append({"filter": filter_name, "method": "best Gaussian", **baseline})
        images = {"raw": stack_central_slices(raw), "Gaussian": stack_central_slices(ndimage.gaussian_filter(raw, 2.5))}
        results = {}
        if peers.TOPAZ_PYTHON:  # cached, because it takes many minutes
            results["Topaz"] = load_cached_array(f"cell_{filter_name}_topaz", partial(peers.run_topaz_in_columns, raw))
        results |= {"default": denoiser.run(raw), "--restore": restorer.run(raw)}
        for name, result in results.items():
            row = {"filter": filter_name, "method": name, **ribosomes.score_volume(result)}
            row["picks / Gaussian"] = row["picks"] / baseline["picks"]
            rows.append(row | {"contrast": ribosomes.measure_contrast(result, raw)})
            images[name] = stack_central_slices(result)
        panels = [(name, render_greyscale(image, 652, clip_fraction=0.006)) for name, image in images.items()]
        save_contact_sheet(panels, RESULTS_DIR / f"cell_{filter_name}.png", 2)
    report_table("cell", rows)


if __name__ == "__main__":
    main()
