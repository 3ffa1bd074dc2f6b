"""Runs Topaz and CAREamics, each in its own environment. TOPAZ_PYTHON and CAREAMICS_PYTHON name the interpreters."""

import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import read_array
from jvs.runtime.arrays import Array
from jvs.runtime.results.saving import save_array

TOPAZ_PYTHON, CAREAMICS_PYTHON = os.environ.get("TOPAZ_PYTHON"), os.environ.get("CAREAMICS_PYTHON")


def _run_command(command: list, volume: Array) -> tuple[Array, float, str]:
    """Run a `command` that maps in.mrc to out/in.mrc. Return its output volume, wall time and stdout."""
    with tempfile.TemporaryDirectory() as directory:
        save_array(Path(directory, "in.mrc"), volume, (10.0,) * 3)
        start_time = time.perf_counter()
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            raise RuntimeError(process.stderr[-2000:])
        return read_array(Path(directory, "out/in.mrc")), seconds, process.stdout


def run_topaz(volume: Array, use_tiling: bool = True) -> tuple[Array, float]:
    """Return the output and the process's wall time. For a small volume, tiling takes most of that time."""
    command = [TOPAZ_PYTHON, "-m", "topaz.commands.denoise3d", "in.mrc", "-o", "out", "--suffix", ""]
    return _run_command(command if use_tiling else [*command, "--patch-size", "0"], volume)[:2]


def run_topaz_in_columns(volume: Array, size: int = 192, halo: int = 16) -> Array:
    """For a large volume, which does not fit in memory untiled. Topaz's own tiles overlap eightfold."""
    result = np.empty_like(volume)
    for y, x in itertools.product(range(0, volume.shape[1], size), range(0, volume.shape[2], size)):
        top, left = max(0, y - halo), max(0, x - halo)
        column = run_topaz(volume[:, top : y + size + halo, left : x + size + halo], use_tiling=False)[0]
        result[:, y : y + size, x : x + size] = column[:, y - top : y - top + size, x - left : x - left + size]
    return result


def run_topaz_best_sign(volume: Array, metric) -> Array:
    """Topaz was trained on one contrast sign, so run both and return the output that maximises `metric`."""
    return max((sign * run_topaz(sign * volume, use_tiling=False)[0] for sign in (1, -1)), key=metric)


def run_careamics(volume: Array, minutes: float) -> tuple[Array, float]:
    """Train N2V for `minutes`. Return its output, and the seconds of tiled prediction alone."""
    script = Path(__file__).with_name("careamics_n2v.py")
    result, _, stdout = _run_command([CAREAMICS_PYTHON, script, str(minutes)], volume)
    return result, float(stdout.split()[-1])
