"""Classifies the sections of an MRC file, from its header alone, as tilt images or as the planes of a volume."""

import enum
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.volumes.mrc.header import MrcHeader
from jvs.runtime.volumes.mrc.reader import read_headers

_RECONSTRUCTION_LABEL = b"tomographic reconstruction"
"""IMOD's tilt program adds this to the labels that the tomogram inherits from its tilt series."""
_IMAGE_STACK_SPACE_GROUP = 0
_FEI_EXTTYPS, _FEI_ANGLE_OFFSET = (b"FEI1", b"FEI2"), 100
_SERIALEM_ANGLE_FLAG, _SERIALEM_STEPS_PER_DEGREE = 1, 100
_AGARD_ITEM_BYTES = 4
_MAX_TILT_DEGREES = 90
_MIN_TILT_RANGE_DEGREES = 10
"""Excludes movies and montages, whose sections all have the same angle."""


class SectionKind(enum.Enum):
    TILTS = enum.auto()
    """The extended header lists a different tilt angle for each section. This is reliable."""
    IMAGES = enum.auto()
    """`ispg` is 0 and `mz` is 1, as for an MRC2014 image stack. Some volumes have these values too."""
    RECONSTRUCTION = enum.auto()
    """A label records a tomographic reconstruction. This is reliable."""
    UNKNOWN = enum.auto()
    """`ispg` alone is inconclusive: IMOD writes 0 for volumes, and mrcfile writes 1 for tilt stacks."""


@dataclass(frozen=True)
class HeaderHint:
    shape: Shape
    """(sections, rows, columns)."""
    section_kind: SectionKind


def read_mrc_hint(path: Path) -> HeaderHint:
    header, extended_header = read_headers(path)
    return HeaderHint(header.shape, _classify_sections(header, extended_header))


def _classify_sections(header: MrcHeader, extended_header: bytes) -> SectionKind:
    if any(_RECONSTRUCTION_LABEL in label.lower() for label in header.labels):
        return SectionKind.RECONSTRUCTION
    if _is_tilt_series(_parse_tilt_angles(header, extended_header)):
        return SectionKind.TILTS
    if header.fields["ispg"] == _IMAGE_STACK_SPACE_GROUP and header.fields["mz"] == 1 and header.shape[0] > 1:
        return SectionKind.IMAGES
    return SectionKind.UNKNOWN


def _parse_tilt_angles(header: MrcHeader, records: bytes) -> Array:
    """Return each section's angle in degrees from the extended header `records`, or nothing if any is missing."""
    nint, nreal, exttyp = int(header.imod["nint"]), int(header.imod["nreal"]), header.fields["exttyp"]
    count, byte_order = header.shape[0], header.byte_order
    if exttyp in _FEI_EXTTYPS:  # each record starts with its size
        return _extract_field(records, count, int.from_bytes(records[:4], "little"), _FEI_ANGLE_OFFSET, "<f8")
    if exttyp == b"SERI" or (exttyp != b"AGAR" and nint > 0):  # nint is the record size, and nreal contains flags
        if not nreal & _SERIALEM_ANGLE_FLAG:
            return np.empty(0)
        return _extract_field(records, count, nint, 0, byte_order + "i2") / _SERIALEM_STEPS_PER_DEGREE
    record_bytes = (nint + nreal) * _AGARD_ITEM_BYTES  # nint integers, then nreal floats, starting with the angle
    return _extract_field(records, count, record_bytes, nint * _AGARD_ITEM_BYTES, byte_order + "f4")


def _extract_field(records: bytes, count: int, record_bytes: int, offset: int, dtype: str) -> Array:
    """Return the value at `offset` in each of `count` records, or an empty array if one is out of bounds."""
    if offset < 0 or offset + np.dtype(dtype).itemsize > record_bytes or count * record_bytes > len(records):
        return np.empty(0)
    return np.ndarray(count, dtype, records, offset, (record_bytes,))


def _is_tilt_series(angles: Array) -> bool:
    if not angles.size or not np.isfinite(angles).all() or np.abs(angles).max() > _MAX_TILT_DEGREES:
        return False
    # A volume that inherited the header has more planes than tilts, and the unused records are zero.
    is_mostly_distinct = 2 * len(np.unique(angles)) > len(angles)
    has_few_zeros = np.count_nonzero(angles == 0) <= 2  # a bidirectional series may acquire 0° twice
    return bool(is_mostly_distinct and has_few_zeros and np.ptp(angles) >= _MIN_TILT_RANGE_DEGREES)
