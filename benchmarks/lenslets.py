"""Two real lenslet captures: PSF agreement with napari-LF, error on held-out views, previews and speed."""

from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.common import RESULTS_DIR, read_array, report_table
from benchmarks.lenslet_data import (
    HeldOutViews,
    find_capture_file,
    load_capture,
    measure_ring,
    names_argument,
    read_raw_frame,
    train_capture_run,
)
from benchmarks.lightfield_data import add_training_options, time_call, train_on_views
from benchmarks.richardson_lucy import run_richardson_lucy
from jvs.runtime import Model
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet
from jvs.runtime.tasks.lightfield.offset import NORMALISED_MEAN
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.run_directory import RunDirectory
from jvs.train.evaluate.metrics import compute_correlation
from jvs.train.lightfield.choices import ANGSTROMS_PER_MICRON, LENSLET_PHANTOM_FRACTION
from jvs.train.lightfield.lenslets.optics import read_optics
from jvs.train.lightfield.lenslets.wave import compute_midpoints, compute_sensor_intensity
from jvs.train.lightfield.networks import registry
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.reprojection import score_volume

POINT_IMAGES = {"vesicle": ((-8, -2, 0, 2, 8), 16), "antleg": ((-108, -36, 0, 36, 108), 15)}
"""Of napari-LF's point images: the depths in µm, with the opposite sign to this package, and the pixels per lenslet."""
ITERATION_COUNT = 30


def render_point_image(optics, depth_um, pixels_per_lenslet, lenslet_count):
    """Return the sensor image of an on-axis point source. Each pixel is the sum of 3×3 subsamples."""
    positions, distances = compute_midpoints(3 * pixels_per_lenslet), lenslet_count * compute_midpoints(lenslet_count)
    intensity = compute_sensor_intensity(optics, depth_um, positions, distances)
    pixels = intensity.reshape((pixels_per_lenslet, 3, lenslet_count) * 2).sum(axis=(1, 4))
    return pixels.transpose(1, 0, 3, 2).reshape(pixels_per_lenslet * lenslet_count, -1)


@click.group(help=__doc__)
def main():
    RESULTS_DIR.mkdir(parents=True, exist_ok=True)


@main.command("psf")
def compare_psf():
    """Correlation with napari-LF's sensor images of a point source."""
    rows = []
    for name, (depths, pixels_per_lenslet) in POINT_IMAGES.items():
        optics = read_optics(find_capture_file(name, "optics"))
        for depth, reference in zip(depths, read_array(find_capture_file(name, "point_images"))):
            image = render_point_image(optics, -depth, pixels_per_lenslet, len(reference) // pixels_per_lenslet)
            rows.append({"capture": name, "depth, µm": depth, "correlation": compute_correlation(image, reference)})
    report_table("lenslet_psf", rows)


@main.command("withheld")
@names_argument
@add_training_options
def measure_held_out_error(names, minutes, steps):
    """Reprojection error on a fifth of the views, which are held out of training and reconstruction."""
    rows = []
    for name in names:
        for voxels_per_lenslet in (1, 2):
            capture = HeldOutViews(*load_capture(name, voxels_per_lenslet))
            iteration, errors = capture.score_richardson_lucy()
            rows.append(
                {"capture": name, "method": f"RL, {voxels_per_lenslet} per lenslet, iteration {iteration}"} | errors
            )
        run = RESULTS_DIR / f"{name}_withheld"
        train_on_views([capture.views], capture.psf, run, minutes, steps, simulated=LENSLET_PHANTOM_FRACTION)
        with create_runtime_model(
            registry.build_network(RunDirectory(run).read_config().architecture, capture.psf.kernels)
        ) as model:
            volumes = {
                "fast, untrained": model.run(capture.views, offset=0),
                "fast": Model.load(run).run(capture.views),
            }
        stray_light = capture.predict_stray_light()
        rows += [
            {"capture": name, "method": method} | capture.compute_errors(volume, stray_light)
            for method, volume in volumes.items()
        ]
    report_table("lenslet_withheld", rows)


@main.command("captures")
@names_argument
@add_training_options
def measure_captures(names, minutes, steps):
    """End to end from the raw frame: previews, the vesicle's ring, and speed."""
    rows = []
    for name in names:
        model, (views, psf) = Model.load(train_capture_run(name, minutes, steps)), load_capture(name)
        methods = {
            "fast": partial(model.run, read_raw_frame(name)),
            f"RL, {ITERATION_COUNT} iterations": partial(
                run_richardson_lucy, ITERATION_COUNT, views, FftProjector.from_psf(psf, views.shape[1:])
            ),
        }
        volumes = {method: reconstruct() for method, reconstruct in methods.items()}
        if name == "vesicle":  # Its voxels are half a lenslet wide too.
            volumes["napari-LF"] = read_array(find_capture_file(name, "napari_lf_volume"))
        for method, volume in volumes.items():
            row = {"capture": name, "method": method, "s": time_call(methods[method], 5) if method in methods else None}
            rows.append(
                row | (measure_ring(volume, psf.voxel_size[2] / ANGSTROMS_PER_MICRON) if name == "vesicle" else {})
            )
        save_previews(volumes, round(psf.aspect), name == "vesicle", RESULTS_DIR / f"{name}.png")
    report_table("lenslet_captures", rows)


@main.command("misfit")
@names_argument
@add_training_options
def measure_misfit(names, minutes, steps):
    """The misfit that jvs-evaluate reports for each capture's volume, with the views in several orders."""
    rows = []
    for name in names:
        model, (views, psf) = Model.load(train_capture_run(name, minutes, steps)), load_capture(name)
        views *= NORMALISED_MEAN / views.mean()
        orders = {
            "correct": views,
            "shifted by one": np.roll(views, 1, 0),
            "shuffled": np.random.default_rng(0).permutation(views),
        }
        row = {"capture": name}
        for order, stack in orders.items():
            row[order] = score_volume(model.run_normalised(stack), stack, psf).scores["misfit"]
        rows.append(row)
    report_table("lenslet_misfit", rows)


def save_previews(volumes, aspect_ratio, use_slices, path: Path):
    """Save central slices or maximum projections, with grey values proportional to the square root of intensity."""
    panels = []
    for axis, plane in enumerate(("xy", "xz")):
        for method, volume in volumes.items():
            image = volume.take(volume.shape[axis] // 2, axis) if use_slices else volume.max(axis)
            image = np.sqrt(image.clip(0)).repeat(aspect_ratio**axis, 0)
            panels.append((f"{method}: {plane}", render_greyscale(image, 360)))
    save_contact_sheet(panels, path, len(volumes) if use_slices else len(panels))


if __name__ == "__main__":
    main()
