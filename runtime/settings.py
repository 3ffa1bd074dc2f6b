"""Parses and validates inference settings, for both the command line and the Python API."""

import contextlib
import math
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from jvs.runtime.errors import UsageError

BACKENDS = ("auto", "tensorrt", "onnxruntime", "openvino", "torch")
PRECISIONS = ("auto", "fp32")
CONTRASTS = ("auto", "dark", "bright")
AXIS_INDEX_BY_NAME = {"z": 0, "y": 1, "x": 2}
AXIS_CHOICES = ("auto", *AXIS_INDEX_BY_NAME)
MODEL_VOXEL_SIZE = 10.0
"""In Å: approximately the median voxel size of the bundled models' training data."""
MIN_VOXEL_SIZE = 1.0
"""In Å. A smaller value is probably in nanometres."""
_BYTES_PER_UNIT = {None: 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
THREAD_ENV_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")


def parse_memory(size: int | str) -> int:
    """Return a byte count from an integer or a string such as 512M, 2G or 1.5GiB. Units are powers of 1024."""
    match = re.fullmatch(r"(?P<count>\d{1,16}(?:\.\d+)?) ?(?:(?P<unit>[kmgt])i?)?b?", str(size).strip().lower())
    if not match or not float(match["count"]):
        raise UsageError(f"--memory takes a size such as 512M or 2G, not {size!r}")
    return int(float(match["count"]) * _BYTES_PER_UNIT[match["unit"]])


def parse_device(device: str) -> tuple[str, int]:
    """Return the device type (`auto`, `cpu`, `mps` or `cuda`) and the device index."""
    name = str(device).strip().lower()
    if name in ("auto", "cpu", "mps"):
        return name, 0
    if name in ("cuda", "gpu"):
        return "cuda", 0
    if match := re.fullmatch(r"(?:cuda:|gpu:)?(\d+)", name):
        return "cuda", int(match[1])
    raise UsageError(f"--device takes auto, cpu, cuda, cuda:N or mps, not {device!r}")


def parse_tile(tile: Sequence[int]) -> tuple[int, ...]:
    """Return `tile` as three positive integers, (Z, Y, X)."""
    with contextlib.suppress(TypeError):
        sizes = tuple(map(operator.index, tile))
        if len(sizes) == 3 and min(sizes) >= 1:
            return sizes
    raise UsageError(f"--tile takes three positive integers, Z Y X, not {tile!r}")


def count_usable_cores() -> int:
    """Return the number of cores in the process's CPU affinity, limited by any cgroup CPU quota."""
    core_count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # not available on macOS
        core_count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        core_count = min(core_count, math.ceil(quota / period))
    return core_count


def resolve_thread_count(threads: int | None = None, variables: Sequence[str] = THREAD_ENV_VARIABLES) -> int:
    """Return `threads`, or by default the usable core count, limited by the environment `variables`."""
    if threads is not None:
        if not isinstance(threads, Integral) or threads < 1:
            raise UsageError(f"--threads takes a positive integer, not {threads!r}")
        return int(threads)
    limits = [count_usable_cores()]
    for variable in variables:
        outermost = os.environ.get(variable, "").split(",")[0].strip()  # OpenMP lists one count per nesting level
        if outermost.isdecimal() and int(outermost) > 0:
            limits.append(int(outermost))
    return min(limits)


@dataclass(frozen=True)
class Options:
    """Per-volume inference options. Their values are hashed, in field order, into each output's provenance tag."""

    strength: float = 1.0
    """Blend weight of the model's output: 1 gives that output, and 0 the input."""
    offset: float | None = None
    """Camera offset of light-field data. Defaults to the model's."""
    float16: bool = False
    contrast: str = "auto"
    """Whether a tomogram's density is `dark` or `bright`."""
    beam_axis: str = "auto"
    """The tomogram's stored axis parallel to the untilted beam: `z` (sections), `y` (rows) or `x` (columns)."""
    tilt_axis: str = "auto"
    voxel_size: float | None = None
    """Of a tomogram, in Å. Defaults to the header's value, if the data are consistent with it."""

    @property
    def has_explicit_axes(self) -> bool:
        return (self.beam_axis, self.tilt_axis) != ("auto", "auto")

    def __post_init__(self) -> None:
        for name, choices in (("contrast", CONTRASTS), ("beam_axis", AXIS_CHOICES), ("tilt_axis", AXIS_CHOICES)):
            if getattr(self, name) not in choices:
                option = "--" + name.replace("_", "-")
                raise UsageError(f"{option} takes {', '.join(choices)}, not {getattr(self, name)!r}")
        if self.beam_axis == self.tilt_axis != "auto":
            raise UsageError(f"--beam-axis and --tilt-axis cannot both be {self.beam_axis}")
        if not isinstance(self.strength, Real) or not 0 <= self.strength <= 1:
            raise UsageError(f"--strength must be from 0 to 1, not {self.strength!r}")
        if self.offset is not None and not (isinstance(self.offset, Real) and math.isfinite(self.offset)):
            raise UsageError(f"--offset must be a finite number, not {self.offset!r}")
        if self.voxel_size is not None and not (
            isinstance(self.voxel_size, Real) and MIN_VOXEL_SIZE <= self.voxel_size < math.inf
        ):
            raise UsageError(f"--voxel-size must be at least {MIN_VOXEL_SIZE} Å, not {self.voxel_size!r}")
