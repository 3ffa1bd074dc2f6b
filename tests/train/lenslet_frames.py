"""Simulates the frames of a small lenslet microscope."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from scipy import ndimage, signal

from jvs.train.lightfield.lenslets.optics import Optics
from jvs.train.lightfield.lenslets.wave import compute_midpoints, compute_sensor_intensity

OPTICS = Optics(20, 0.47, 1.33, 0.5, 60, 1200, 1200, 6, 8, 5)
PITCH, LENSLET_COUNT, OFFSET = 10, 20, 100
SQUARE_BASIS, HEXAGONAL_BASIS = np.eye(2), np.array([(0.866, 0.5), (0, 1)])


def make_flat_frame(basis=PITCH * SQUARE_BASIS, origin=(4.5, 4.5), shape=(PITCH * LENSLET_COUNT,) * 2):
    """Return a lattice of discs. One is at `origin`, and `basis` is the (y, x) step to the next row and column."""
    indices = (np.moveaxis(np.indices(shape), 0, -1) - origin) @ np.linalg.inv(basis)
    radius = np.linalg.norm((indices - np.rint(indices)) @ basis, axis=-1)
    return (OFFSET + 20000 * (0.47 * np.linalg.norm(basis[1]) + 0.5 - radius).clip(0, 1)).astype(np.float32)


def make_point_frame(depth_um, row, column):
    """Return the sensor image of a point source on the axis of the lenslet at (`row`, `column`)."""
    intensity = compute_sensor_intensity(
        OPTICS, depth_um, compute_midpoints(PITCH), np.arange(-LENSLET_COUNT, LENSLET_COUNT + 1.0)
    )
    rows, columns = (slice(LENSLET_COUNT - index, 2 * LENSLET_COUNT - index) for index in (row, column))
    image = intensity[:, rows, :, columns].transpose(1, 0, 3, 2).reshape(PITCH * LENSLET_COUNT, -1)
    return np.random.default_rng(0).poisson(OFFSET + 3e5 * image / image.sum()).astype(np.uint16)


def make_specimen_frame(seed=0):
    """Return the noise-free sensor image of points at random depths under every lenslet, without the offset."""
    rng, frame = np.random.default_rng(seed), 0
    for depth in OPTICS.depths_um:
        intensity = compute_sensor_intensity(OPTICS, depth, compute_midpoints(PITCH), np.arange(-6, 7.0))
        points = ndimage.gaussian_filter(rng.random((LENSLET_COUNT,) * 2) ** 8, 0.7)
        frame += signal.fftconvolve(points[None, :, None, :], intensity, axes=(1, 3))[:, 6:-6, :, 6:-6]
    image = frame.transpose(1, 0, 3, 2).reshape(PITCH * LENSLET_COUNT, -1)
    return (2000 * image.clip(0) / image.mean()).astype(np.float32)


def write_optics(path="optics.toml", **overrides):
    """An override of None omits its key."""
    table = asdict(OPTICS) | overrides
    Path(path).write_text("".join(f"{key} = {value}\n" for key, value in table.items() if value is not None))
    return Path(path)
