"""Times one tile through the runtime's pipeline, for jvs-check and the benchmarks."""

import time
from dataclasses import dataclass, field

import numpy as np

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.model import Model
from jvs.runtime.tasks.base import Task

_PROBE_EDGE_LENGTH = 64
"""A larger probe repeats a block with this edge length in voxels, since generating all of it would take minutes."""
_MIN_RUN_COUNT = 3


@dataclass(frozen=True)
class TileTimings:
    result: Array
    warm_up_seconds: float
    total_seconds: list[float] = field(default_factory=list)
    """For each run after the warm-up, the time from host input array to host output array."""
    compute_seconds: list[float] = field(default_factory=list)
    """For the same runs, the time in the executor's compute stage."""


def create_probe(task: Task, shape: Shape) -> Array:
    """Return the task's synthetic input at any `shape`, in normalised units."""
    probe = task.generate_probe(tuple(map(min, shape, task.make_input_shape(_PROBE_EDGE_LENGTH))))
    return np.pad(probe, [(0, length - probe_length) for length, probe_length in zip(shape, probe.shape)], "wrap")


def time_tile(model: Model, tile: Shape, duration_seconds: float, max_run_count: int) -> TileTimings:
    """Run a volume of one tile repeatedly: for `duration_seconds`, and at most `max_run_count` times."""
    values, auxiliary_inputs = create_probe(model.task, tile), model.task.generate_auxiliary_inputs()
    start_time = time.perf_counter()
    timings = TileTimings(model.run_normalised(values, auxiliary_inputs, tile), time.perf_counter() - start_time)
    for run_count in range(1, max_run_count + 1):
        start_time, previous_compute_seconds = time.perf_counter(), model.timer.seconds["compute"]
        model.run_normalised(values, auxiliary_inputs, tile)
        timings.total_seconds.append(time.perf_counter() - start_time)
        timings.compute_seconds.append(model.timer.seconds["compute"] - previous_compute_seconds)
        if run_count >= _MIN_RUN_COUNT and sum(timings.total_seconds) > duration_seconds:
            break
    return timings
