"""The null test's false discovery rate and recall, on the real cell with half of it replaced by noise, and on PolNet.

In the cell, an outlined feature is false if its centroid is in the noise. That noise has the power spectrum of either
the even tilts minus the odd ones, which cancels the specimen, or of the whole cell, including specimen and gold.
Each half of the rows is replaced in turn, and the counts are summed. The test's constants were selected on the `imod`
filter, so the other filters are held out.

In the PolNet scene, a feature is false if under 25% of it is within a voxel of true density. The scene has no labels,
so a ribosome is a connected component of the expected volume and extent. It counts as outlined if its centre is.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import click
import numpy as np
from scipy import ndimage

from benchmarks import cell_data
from benchmarks.common import add_model_options, get_data_path, load_models, read_test_data, report_table
from jvs.runtime import Model
from jvs.runtime.arrays import Array
from jvs.runtime.significance import outline_features
from jvs.runtime.tasks.tomogram.phase_randomisation import randomise_phases
from jvs.runtime.volumes.base import ArrayVolume

MIN_TRUE_FRACTION = 0.25
MIN_POLNET_DENSITY = 8
"""After a blur of 1 voxel; about a quarter of a protein's density."""
RIBOSOME_VOXEL_RANGE, MAX_RIBOSOME_EXTENT = (3000, 7000), 32


def reconstruct_half_difference(filter_name: str) -> Array:
    """Return the back-projection of the tilts with alternating signs, which has the full tomogram's noise power."""
    degrees, doses = np.loadtxt(get_data_path("cell/tilts.tsv"), skiprows=1).T
    signs = (-1.0) ** np.argsort(np.argsort(degrees))
    tilts = read_test_data("cell/tilts.mrc") * signs[:, None, None].astype(np.float32)
    heights = np.arange(cell_data.DEPTH) - cell_data.TILT_AXIS_Z
    return cell_data.back_project_tilts(tilts, degrees, doses, filter_name, heights)


def label_features(model: Model, volume: Array) -> tuple[Array, Array]:
    """Return the labels of the outlined features, and their indices."""
    labels, count = ndimage.label(outline_features(model, ArrayVolume(volume), model.run(volume)))
    return labels, np.arange(1, count + 1)


def count_outcomes(is_false: Array, labels: Array, centres: Array) -> Counter:
    is_outlined = labels[tuple(np.round(centres).astype(int).T)] > 0
    return Counter(features=len(is_false), false=is_false.sum(), ribosomes=len(centres), outlined=is_outlined.sum())


def score_cell(model: Model, cell: Array, noise: Array, noise_rows: slice) -> Counter:
    volume, is_noise_row = cell.copy(), np.zeros(cell.shape[1], bool)
    volume[:, noise_rows], is_noise_row[noise_rows] = noise[:, noise_rows], True
    labels, indices = label_features(model, volume)
    voxel_labels, rows = labels[labels > 0], np.nonzero(labels)[1]
    centroid_rows = np.bincount(voxel_labels, rows)[indices] / np.bincount(voxel_labels)[indices]
    is_false = is_noise_row[np.round(centroid_rows).astype(int)]
    table = np.loadtxt(get_data_path("cell/ribosomes.tsv"), skiprows=1)
    centres = table[table[:, 0] > cell_data.CONFIDENT_SCORE, 1:4]
    return count_outcomes(is_false, labels, centres[~is_noise_row[np.round(centres[:, 1]).astype(int)]])


def score_cell_cases(model: Model, filter_name: str) -> Iterator[tuple[str, Counter]]:
    cell = cell_data.load_tomogram(filter_name)
    difference = cell_data.load_cached_array(
        f"cell_difference_{filter_name}", partial(reconstruct_half_difference, filter_name)
    )
    halves = (slice(cell.shape[1] // 2), slice(cell.shape[1] // 2, None))
    yield "cell, intact", score_cell(model, cell, cell, slice(0))
    for name, source in {"its own noise": difference, "its whole spectrum": cell}.items():
        noise = randomise_phases(source, np.random.default_rng(1))
        yield f"half replaced by {name}", sum((score_cell(model, cell, noise, rows) for rows in halves), Counter())
    yield "all replaced by its whole spectrum", score_cell(model, cell, noise, slice(None))


def score_polnet(model: Model) -> Counter:
    with np.load(get_data_path("polnet.npz")) as scene:
        noisy, density = scene["noisy"].astype(np.float32), scene["density"].astype(np.float32)
    bodies, _ = ndimage.label(ndimage.gaussian_filter(density, 1) > MIN_POLNET_DENSITY)
    centres = []
    for index, region in enumerate(ndimage.find_objects(bodies), 1):
        voxels = np.argwhere(bodies[region] == index) + [span.start for span in region]
        has_ribosome_volume = RIBOSOME_VOXEL_RANGE[0] < len(voxels) < RIBOSOME_VOXEL_RANGE[1]
        if has_ribosome_volume and np.ptp(voxels, 0).max() < MAX_RIBOSOME_EXTENT:
            centres.append(voxels.mean(axis=0))
    labels, indices = label_features(model, noisy)
    is_false = ndimage.mean(ndimage.binary_dilation(bodies), labels, indices) < MIN_TRUE_FRACTION
    return count_outcomes(is_false, labels, np.array(centres))


@click.command(help=__doc__)
@click.option("--filter", "filter_name", type=click.Choice(cell_data.FILTERS), default="imod")
@add_model_options
def main(filter_name, **model_paths):
    rows = {}
    for name, model in zip(("default", "--restore"), load_models(**model_paths)):
        for case, counts in [("PolNet", score_polnet(model)), *score_cell_cases(model, filter_name)]:
            row = rows.setdefault(case, {"data": case})
            row[f"{name}: false features"] = f"{counts['false']} of {counts['features']}"
            row[f"{name}: ribosomes"] = f"{counts['outlined']} of {counts['ribosomes']}" if counts["ribosomes"] else ""
    report_table(f"null_test_{filter_name}", list(rows.values()))


if __name__ == "__main__":
    main()
