"""Detects segmentations and masks, which often share a directory with tomograms and must not be denoised."""

from pathlib import Path

import numpy as np

from jvs.runtime import volumes
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.base import Volume
from jvs.runtime.volumes.chunking import SLAB_VOXELS

_MAX_LABEL_COUNT = 16
_PLANE_COUNT = 15
_FIRST_ROW_COUNT = 8
"""Rows of the central plane to read first. For a tomogram they exceed `_MAX_LABEL_COUNT`, which ends the test early."""
_MIN_RUN_FRACTION = 0.6
"""Minimum fraction of foreground voxels equal to their neighbour along X. Sparse photon counts also have few distinct
values, but their fraction is below 1/3."""


def is_label_volume(path: Path) -> bool:
    """Return whether sampled planes contain runs of a few distinct values. False for compressed files and Zarr."""
    if volumes.split_name(path)[2] or volumes.is_zarr_store(path):
        return False
    try:
        with volumes.open_volume(path) as volume:
            return not volume.reader_bytes and _has_labels(volume)
    except (JvsError, OSError):
        return False  # the file's job reports the error


def _has_labels(volume: Volume) -> bool:
    depth, height, width = volume.shape
    planes = np.unique(np.linspace(0, depth - 1, _PLANE_COUNT + 2)[1:-1].round().astype(int)).tolist()
    samples, max_row_count = [], max(1, SLAB_VOXELS // width)
    for plane, row_count in [(depth // 2, _FIRST_ROW_COUNT), *((plane, max_row_count) for plane in planes)]:
        first_row = max(0, (height - row_count) // 2)
        rows = slice(first_row, min(height, first_row + row_count))
        samples.append(volume.read((slice(plane, plane + 1), rows, slice(0, width)))[0])
        if len(np.unique(samples[-1])) > _MAX_LABEL_COUNT:
            return False
    sampled_rows = np.concatenate(samples)
    values, counts = np.unique(sampled_rows, return_counts=True)
    left, right = sampled_rows[:, :-1], sampled_rows[:, 1:]
    is_foreground = left != values[counts.argmax()]
    has_runs = np.count_nonzero(is_foreground & (left == right)) > _MIN_RUN_FRACTION * np.count_nonzero(is_foreground)
    return len(values) <= _MAX_LABEL_COUNT and bool(has_runs)
