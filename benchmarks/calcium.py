"""Accuracy of the calcium traces from a light-field model, against Richardson-Lucy with the true camera offset."""

from pathlib import Path

import click
import numpy as np
from scipy import ndimage

from benchmarks.common import RESULTS_DIR, report_table
from benchmarks.lightfield_data import add_camera_noise, load_published_psf, project_volume
from benchmarks.richardson_lucy import run_richardson_lucy
from jvs.runtime import JvsError, Model
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.lightfield.camera import estimate_offset_from_views
from jvs.train.lightfield.projector import FftProjector

SHAPE, VOXEL_SPACING = (39, 160, 160), np.array([3, 1, 1])
CELL_COUNT, NUCLEUS_RADIUS = 44, 9
PEAK_PHOTONS, CAMERA_OFFSET, ITERATION_COUNT = 30, 100, 30
DIM_INTENSITY, DIM_CELL_COUNT, NEUROPIL_INTENSITY = 0.06, 6, 0.25
RESTING_INTENSITIES = np.ones(CELL_COUNT)
REPEAT_COUNT = 4


def compute_distances(centre):
    axes = zip(np.indices(SHAPE, sparse=True), centre, VOXEL_SPACING)
    return np.sqrt(sum(((indices - position) * spacing) ** 2 for indices, position, spacing in axes))


def create_nucleus_labels(max_count, min_separation, rng):
    """Return up to `max_count` spheres labelled from 1, with centres more than `min_separation` radii apart."""
    labels, centres, min_distance = np.zeros(SHAPE, int), np.empty((0, 3)), min_separation * NUCLEUS_RADIUS
    for centre in rng.uniform((7, 20, 20), np.subtract(SHAPE, (7, 20, 20)), (20 * max_count, 3)):
        distances = np.linalg.norm((centres - centre) * VOXEL_SPACING, axis=1)
        if len(centres) < max_count and (distances > min_distance).all():
            centres = np.vstack([centres, centre])
            labels[compute_distances(centre) < NUCLEUS_RADIUS] = len(centres)
    return labels


class CalciumSimulator:
    """Resting nuclei peak at `PEAK_PHOTONS`. Axis 0 of each result is (ground truth, model, Richardson-Lucy)."""

    def __init__(self, model: Model):
        self.model, self.rng = model, np.random.default_rng(800)
        self.projector = FftProjector(load_published_psf().kernels, SHAPE[1:])
        self.labels = create_nucleus_labels(CELL_COUNT, 2.5, self.rng)
        self.gain = PEAK_PHOTONS / project_volume(self.projector, self.labels > 0).max()

    def create_scene(self, intensities=RESTING_INTENSITIES, neuropil=0.0):
        return np.concatenate([[neuropil], intensities])[self.labels]

    def simulate_views(self, scene):
        return add_camera_noise(self.gain * project_volume(self.projector, scene), self.rng) + CAMERA_OFFSET

    def reconstruct_scene(self, scene, views=None):
        views = self.simulate_views(scene) if views is None else views
        result = self.model.run(views, offset=CAMERA_OFFSET)
        rl_result = run_richardson_lucy(ITERATION_COUNT, views - CAMERA_OFFSET, self.projector)
        return np.stack([self.gain * scene, result, rl_result])

    def average_cells(self, volumes):
        return np.array([ndimage.mean(volume, self.labels, np.arange(1, CELL_COUNT + 1)) for volume in volumes])

    def measure_cells(self, intensities=RESTING_INTENSITIES, neuropil=0.0):
        return self.average_cells(self.reconstruct_scene(self.create_scene(intensities, neuropil)))

    def collect_warnings(self, views):
        writer = ArrayVolume(np.empty(SHAPE, np.float32))
        return self.model.stream_volume(ArrayVolume(views - CAMERA_OFFSET), writer).warnings


def fit_slopes(changes):
    """Return the least-squares slope of each row of `changes` against row 0, the ground truth."""
    return changes @ changes[0] / (changes[0] @ changes[0])


def measure_traces(simulator: CalciumSimulator):
    measure_cells, neuropil = simulator.measure_cells, NEUROPIL_INTENSITY
    activity = RESTING_INTENSITIES + simulator.rng.uniform(0.2, 1.5, CELL_COUNT) * (np.arange(CELL_COUNT) % 3 == 0)
    repeats = np.array([measure_cells() for _ in range(REPEAT_COUNT)])
    baseline, neuropil_baseline = repeats.mean(axis=0), measure_cells(neuropil=neuropil)
    yield "dark background: dF/F slope", fit_slopes(measure_cells(activity) / baseline - 1)
    yield "baseline noise of dF/F", np.sqrt((repeats / baseline).var(axis=0, ddof=1).mean(axis=1))
    changes = measure_cells(activity, neuropil) / neuropil_baseline - 1
    yield "even neuropil at 25% of a cell: dF/F slope", fit_slopes(changes)
    volumes = simulator.reconstruct_scene(simulator.create_scene(neuropil=neuropil) + 0.4 * neuropil)
    changes = simulator.average_cells(volumes) / neuropil_baseline - 1
    yield "even light rises by 40% of the neuropil: dF/F", np.median(changes, axis=1)
    is_dim = np.arange(CELL_COUNT) < DIM_CELL_COUNT
    dim_baseline, dim_response = (
        np.mean([measure_cells(np.where(is_dim, intensity, 1)) for _ in range(2)], axis=0)
        for intensity in (DIM_INTENSITY, 2 * DIM_INTENSITY)
    )
    gain = np.median(dim_baseline[:, is_dim], axis=1) / DIM_INTENSITY / np.median(dim_baseline[:, ~is_dim], axis=1)
    yield "cells at 6% of their neighbours: gain", gain
    changes = (dim_response / dim_baseline - 1)[:, is_dim]
    for name, statistic in (("median", np.median), ("least", np.min), ("most", np.max)):
        yield f"the same: a dF/F of 1, {name} of {DIM_CELL_COUNT}", statistic(changes, axis=1)


def measure_edge_cases(simulator: CalciumSimulator):
    scene = simulator.create_scene()
    views = simulator.simulate_views(scene)
    baseline = simulator.average_cells(simulator.reconstruct_scene(scene, views))
    second_frame = simulator.model.run(np.stack([simulator.simulate_views(0 * scene), views]), offset=CAMERA_OFFSET)[1]
    changes = simulator.average_cells([second_frame]) / baseline[1] - 1
    yield "a closed shutter in the first frame: largest change", (0, np.abs(changes).max(), 0)
    views[(3, *np.unravel_index(views[3].argmax(), SHAPE[1:]))] = 4000
    changes = simulator.average_cells(simulator.reconstruct_scene(scene, views)) / baseline - 1
    yield "one pixel at 4,000: largest change of a cell", np.abs(changes).max(1)
    slab = np.zeros(SHAPE)
    slab[13:26] = 0.5
    for name, scene in (("an even slab", slab), ("packed nuclei", create_nucleus_labels(400, 2, simulator.rng) > 0)):
        volumes = simulator.reconstruct_scene(scene)
        flux = np.array([project_volume(simulator.projector, volume).sum() for volume in volumes])
        yield f"{name}: light kept in the views", flux / flux[0]
    radius = compute_distances(np.divide(SHAPE, 2))
    shell = abs(radius - 28) < 2
    volumes = simulator.reconstruct_scene(2.0 * shell)
    yield "inside a hollow shell, over its wall", volumes[:, radius < 20].mean(axis=1) / volumes[:, shell].mean(axis=1)


def check_input_validation(simulator: CalciumSimulator):
    views = simulator.simulate_views(simulator.create_scene())
    shifted = np.stack([np.roll(view, simulator.rng.choice([-2, 2], 2), (0, 1)) for view in views])
    for name, stack in (("as taken", views), ("in the wrong order", np.roll(views, 1, 0)), ("shifted by 2", shifted)):
        yield f"views {name}", "a message" if simulator.collect_warnings(stack) else "none"
    for name, neuropil in (("a dark background", 0), ("even neuropil", NEUROPIL_INTENSITY)):
        views = simulator.simulate_views(simulator.create_scene(neuropil=neuropil))
        try:
            estimate = f"{estimate_offset_from_views([ArrayVolume(views)], None):.1f}"
        except JvsError:
            estimate = "asks for it"
        yield f"an offset of {CAMERA_OFFSET}, estimated on {name}", estimate


@click.command(help=__doc__)
@click.option("--run", default=RESULTS_DIR / "lightfield", type=Path, help="Output of benchmarks.lightfield train.")
def main(run):
    simulator = CalciumSimulator(Model.load(run))
    rows = [
        {"case": case, **dict(zip(("right", "fast", "RL"), (round(float(value), 3) for value in values)))}
        for case, values in [*measure_traces(simulator), *measure_edge_cases(simulator)]
    ]
    rows += [{"case": case, "fast": outcome} for case, outcome in check_input_validation(simulator)]
    report_table(f"{run.name}_calcium", rows)


if __name__ == "__main__":
    main()
