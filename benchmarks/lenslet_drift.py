"""Real lenslet frames that have moved on the sensor, calibration without a flat frame, and a long drifting series."""

import tempfile
from pathlib import Path

import click
import numpy as np
import tifffile
from scipy import ndimage

from benchmarks.common import INFER_SCRIPT, RESULTS_DIR, measure_process, report_table
from benchmarks.lenslet_data import create_training, names_argument, read_raw_frame, train_capture_run
from benchmarks.lightfield_data import add_training_options, time_call, train_if_missing
from jvs.runtime import Model
from jvs.train.evaluate.metrics import compute_correlation

MOTIONS = {
    "shifted by 0.07 lenslets": ((0, 0.07), 0),
    "shifted by 0.25": ((0.25, 0), 0),
    "shifted by 0.45 along both axes": ((-0.45, 0.45), 0),
    "rotated by 0.2°": ((0, 0), 0.2),
    "rotated by 1°, shifted by 0.2": ((0.2, -0.2), -1),
}
"""The shift (y, x) in lenslets, and the rotation in degrees."""
SERIES_DRIFT = (0.8, -0.3)  # in lenslets, from the first frame to the last
SERIES_STEP_COUNT = 50


def move_frame(frame, shift, degrees=0):
    """Shift by (y, x) pixels, and rotate about the centre. What leaves the sensor is lost, and what enters is dark."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    inverse, centre = np.array([(cosine, sine), (-sine, cosine)]), (np.array(frame.shape) - 1) / 2
    offset = centre - inverse @ (centre + shift)
    return ndimage.affine_transform(frame, inverse, offset, mode="grid-constant", cval=frame.min())


def get_pitch(model: Model):
    return model.task.calibration.lenslets.grid.pitch


@click.group(help=__doc__)
def main():
    pass


@main.command("frames")
@names_argument
@add_training_options
def measure_frames(names, minutes, steps):
    """Correlation with the volume of the unmoved frame, calibrated with its flat frame."""
    rows = {case: {"frame": case} for case in [*MOTIONS, "no flat or dark frame"]}
    for name in names:
        model, frame = Model.load(train_capture_run(name, minutes, steps)), read_raw_frame(name)
        frames = [move_frame(frame, np.multiply(shift, get_pitch(model)), angle) for shift, angle in MOTIONS.values()]
        run = train_if_missing(create_training(name, ["optics"]), RESULTS_DIR / f"{name}_no_flat", minutes, steps)
        expected = model.run(frame)
        for row, volume in zip(rows.values(), [*map(model.run, frames), Model.load(run).run(frame)]):
            row[name] = compute_correlation(volume, expected)
    report_table("lenslet_drift", list(rows.values()))


def write_series(path, frame, pitch, frame_count):
    """Write uint16 frames that drift by `SERIES_DRIFT`, in `SERIES_STEP_COUNT` steps."""
    shifts = np.linspace(0, pitch * np.array(SERIES_DRIFT), SERIES_STEP_COUNT)
    frames = [move_frame(frame, shift).clip(0).round().astype(np.uint16) for shift in shifts]
    planes = (frames[index * SERIES_STEP_COUNT // frame_count] for index in range(frame_count))
    options = {"shape": (frame_count, *frame.shape), "dtype": np.uint16, "metadata": {"axes": "TYX"}}
    tifffile.imwrite(path, planes, imagej=True, **options)


@main.command("series")
@add_training_options
@click.option("--frames", "frame_counts", multiple=True, default=(100, 1000))
def measure_series(minutes, steps, frame_counts):
    """jvs-infer on a drifting series of the vesicle, from a raw file to a file of volumes."""
    run, frame, rows = train_capture_run("vesicle", minutes, steps), read_raw_frame("vesicle"), []
    with Model.load(run) as model:
        pitch, views = get_pitch(model), model.task.generate_probe(model.task.calibration.lenslets.stack_shape)
        network_seconds = time_call(lambda: model.run_normalised(views), 21)
    for frame_count in frame_counts:
        with tempfile.TemporaryDirectory() as directory:
            source, output = Path(directory, "raw.tif"), Path(directory, "volumes.tif")
            write_series(source, frame, pitch, frame_count)
            process = measure_process([INFER_SCRIPT, source, "--model", run, "-o", output])
            volumes = tifffile.memmap(output, mode="r")
            min_correlation = min(compute_correlation(volume, volumes[0]) for volume in volumes)
        row = {"frames": frame_count, "s": process.seconds, "MiB": process.private_mib}
        row["over the network alone"] = process.seconds / frame_count / network_seconds
        rows.append(row | {"lowest correlation with the first volume": min_correlation})
    report_table("lenslet_series", rows)


if __name__ == "__main__":
    main()
