"""The base class of the format writers: output cast, statistics, voxel digest and write coalescing."""

import contextlib
import math
import threading
from pathlib import Path
from typing import Literal

import numpy as np

from jvs.runtime.arrays import Array, Region
from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.base import VolumeWriter
from jvs.runtime.volumes.casts import cast_to_float16
from jvs.runtime.volumes.moments import Moments
from jvs.runtime.volumes.output_spec import OutputSpec
from jvs.runtime.volumes.raw import RawVolume
from jvs.runtime.volumes.voxel_digest import VoxelDigest
from jvs.runtime.volumes.write_coalescing import WriteCoalescer

_FLOAT16 = np.finfo(np.float16)
_MAX_STEP_PER_STD = 0.1
"""The limit on float16's quantisation step. Rounding to this step adds 0.1% to the variance."""


def open_preallocated_volume(path: Path, mode: Literal["w+b", "r+b"], data_start: int, spec: OutputSpec) -> RawVolume:
    with contextlib.ExitStack() as on_failure:
        raw = RawVolume(on_failure.enter_context(path.open(mode, buffering=0)), data_start, spec.shape, spec.dtype)
        raw.preallocate_space()
        on_failure.pop_all()
    return raw


class RawResultWriter(VolumeWriter):
    """Writes an output's voxels to `raw`. Each format's subclass adds its metadata in `finalise_output`."""

    def __init__(self, raw: RawVolume, *, needs_moments: bool, needs_digest: bool) -> None:
        self.raw, self.stored_dtype = raw, raw.dtype
        self._is_float16 = raw.dtype.itemsize == _FLOAT16.dtype.itemsize
        self._needs_moments, self._needs_digest = needs_moments or self._is_float16, needs_digest
        self._range_lock, self._write_lock = threading.Lock(), threading.Lock()
        self.reset_state()

    def reset_state(self) -> None:
        self.moments, self.digest, self._coalescer = Moments(), VoxelDigest(self.raw.shape), WriteCoalescer(self.raw)
        self._unrounded_min, self._unrounded_max = math.inf, -math.inf

    def write(self, region: Region, values: Array) -> None:
        if self._is_float16:
            self.merge_range(float(values.min()), float(values.max()))
            values = cast_to_float16(values)
        stored_values = np.ascontiguousarray(values, self.stored_dtype)
        if self._needs_moments:
            self.moments.add_values(stored_values)
        self.write_stored(region, stored_values)

    def write_stored(self, region: Region, values: Array) -> None:
        if self._needs_digest:
            self.digest.add_region(region, values)
        with self._write_lock:  # the kernel also serialises writes to one file, but its waiting threads spin
            self._coalescer.write(region, values)

    def merge_range(self, minimum: float, maximum: float) -> None:
        if self._is_float16 and not max(maximum, -minimum) <= float(_FLOAT16.max):
            raise JvsError(
                f"output values from {minimum:.3g} to {maximum:.3g} are too large for float16, whose maximum is "
                f"{_FLOAT16.max:.0f}; remove --float16"
            )
        with self._range_lock:
            self._unrounded_min = min(self._unrounded_min, minimum)
            self._unrounded_max = max(self._unrounded_max, maximum)
        self.moments.merge_range(*np.array([minimum, maximum], self.stored_dtype).tolist())

    def merge_row_statistics(self, row_length: int, row_means: Array, row_stds: Array) -> None:
        mean = float(row_means.mean())
        squared_deviations = row_length * float((np.square(row_stds) + np.square(row_means - mean)).sum())
        self.moments.merge_group(row_length * row_means.size, mean, squared_deviations)

    def finalise_output(self) -> None:
        self._coalescer.check_complete()
        if not self._is_float16 or self._unrounded_min == self._unrounded_max:
            return
        step = max(float(_FLOAT16.smallest_subnormal), abs(self.moments.mean) * float(_FLOAT16.eps))
        if step > _MAX_STEP_PER_STD * self.moments.std:
            raise JvsError(
                f"float16 is too coarse: its quantisation step {step:.3g} exceeds {_MAX_STEP_PER_STD} × the output "
                f"standard deviation ({self.moments.std:.3g}); remove --float16"
            )

    def close(self) -> None:
        self.raw.close()
