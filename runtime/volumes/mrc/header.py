"""Parses MRC headers, including the non-conforming ones that common programs write."""

import enum
import math
import struct
from typing import Any, Literal

import numpy as np
from mrcfile import dtypes

from jvs.runtime.arrays import Array, Shape
from jvs.runtime.errors import JvsError, TruncatedFileError
from jvs.runtime.volumes.base import SUPPORTED_FORMATS_HINT
from jvs.runtime.volumes.output_spec import Geometry

ByteOrder = Literal["<", ">"]

HEADER_BYTES = 1024
HEADER_DTYPE = np.dtype(dtypes.HEADER_DTYPE)
IMOD_DTYPE = np.dtype(
    [
        ("nint", "i2"),
        ("nreal", "i2"),
        ("unused", "V20"),
        ("stamp", "i4"),
        ("flags", "i4"),
        ("idtype", "i2"),
        ("idtype_details", "i2", 5),
        ("tiltangles", "f4", 6),
    ]
)
"""IMOD's fields in the bytes that MRC2014 leaves unused, named as in its mrc_format.txt."""
VOLUME_SPACE_GROUPS, VOLUME_STACK_SPACE_GROUPS = range(1, 231), range(401, 631)
FEI_INVERTED_VERSION, INVERTED_Y_MAPR = 20140, -2
"""Either can mark rows as stored from top to bottom. IMOD then flips Y as it reads."""

_IMOD_SPAN = slice(128, 196)
_OLD_STYLE_ORIGIN_SPAN = slice(208, 220)
"""Before MRC2000, these bytes contained the origin as z, x, y. They now contain `map`, `machst` and `rms`."""
_MACHINE_STAMPS = (b"\x44\x44\0\0", b"\x44\x41\0\0", b"\x11\x11\0\0")
_BYTE_ORDERS: tuple[ByteOrder, ...] = ("<", ">")
_BYTE_MODE, _FOUR_BIT_MODE = 0, 101
_MODE_DTYPES = {_BYTE_MODE: "i1", 1: "i2", 2: "f4", 6: "u2", 12: "f2"}
_UNSUPPORTED_MODES = {3: "complex", 4: "complex", 16: "RGB", _FOUR_BIT_MODE: "4-bit"}
_IMOD_STAMP = 1146047817
_MRC2014_VERSIONS = range(20140, 21000)
"""`nversion` is a year from 2014 on, followed by one digit."""
_UNIDENTIFIED_LENGTH_LIMIT = 2**16
"""A header with neither the MAP identifier nor an axis mapping is accepted only if every axis is shorter than this."""
_MIN_WRAPAROUND_STD_RATIO = 2
"""Unsigned bytes near 128 wrap around when read as signed, which multiplies their std by at least this factor."""


class ImodFlag(enum.IntFlag):
    """The bits of `imodFlags` that affect reading."""

    SIGNED_BYTES = 1
    STANDARD_ORIGIN = 4
    FOUR_BIT = 16


class MrcHeader:
    """A parsed header. The byte order is inferred from the field values, because the machine stamp is often wrong.

    `shape` is (sections, rows, columns). The voxels occupy the file offsets from `data_start` to `data_end`.
    """

    def __init__(self, content: bytes) -> None:
        if len(content) < HEADER_BYTES:
            raise TruncatedFileError(
                f"not an MRC file, or truncated: expected {HEADER_BYTES:,} header bytes, found {len(content)}; "
                f"{SUPPORTED_FORMATS_HINT}"
            )
        self.content = content[:HEADER_BYTES]
        self.byte_order = _detect_byte_order(content)
        self.fields = _parse_fields(content, self.byte_order)
        self.imod = np.frombuffer(content[_IMOD_SPAN], IMOD_DTYPE.newbyteorder(self.byte_order))[0]
        self.has_imod_stamp = int(self.imod["stamp"]) == _IMOD_STAMP
        self.shape, self.dtype = _get_shape(self.fields), self._get_mode_dtype()
        self.data_start = HEADER_BYTES + int(self.fields["nsymbt"])
        self.data_end = self.data_start + math.prod(self.shape) * self.dtype.itemsize

    def _get_mode_dtype(self) -> np.dtype[Any]:
        mode = int(self.fields["mode"])
        if mode == _BYTE_MODE and self._has_flag(ImodFlag.FOUR_BIT):
            mode = _FOUR_BIT_MODE
        if mode in _UNSUPPORTED_MODES:
            raise JvsError(f"{_UNSUPPORTED_MODES[mode]} data (MRC mode {mode}) are not supported")
        return np.dtype(self.byte_order + _MODE_DTYPES[mode])

    def _has_flag(self, flag: ImodFlag) -> bool:
        return self.has_imod_stamp and bool(int(self.imod["flags"]) & flag)

    @property
    def cell_axes(self) -> list[int]:
        """The cell axis (x, y, z as 0, 1, 2) of the sections, the rows and the columns."""
        mapc, mapr, maps = (int(self.fields[name]) for name in ("mapc", "mapr", "maps"))
        if mapc == mapr == maps == 0:  # unset
            return [2, 1, 0]
        axes = [maps - 1, 1 if mapr == INVERTED_Y_MAPR else mapr - 1, mapc - 1]
        if sorted(axes) != [0, 1, 2]:
            raise JvsError(f"mapc, mapr, maps are {mapc}, {mapr}, {maps}; expected a permutation of 1, 2, 3")
        return axes

    @property
    def is_fei_inverted(self) -> bool:
        """Whether IMOD flips Y because FEI software wrote the file."""
        is_fei = self.fields["exttyp"].startswith(b"FEI") and not self.has_imod_stamp
        return is_fei and int(self.fields["nversion"]) == FEI_INVERTED_VERSION

    @property
    def frame_count(self) -> int:
        depth = int(self.fields["mz"])
        if int(self.fields["ispg"]) in VOLUME_STACK_SPACE_GROUPS and depth > 0 and self.shape[0] % depth == 0:
            return self.shape[0] // depth
        return 1

    @property
    def labels(self) -> list[bytes]:
        """The labels in use. Some programs set `nlabl` too low, and others leave the unused labels uninitialised."""
        labels = []
        for index, field in enumerate(self.fields["label"]):
            label = bytes(field).partition(b"\0")[0]
            is_printable = label.isascii() and label.decode().isprintable()
            if label.strip() and (index < self.fields["nlabl"] or is_printable):
                labels.append(label)
        return labels

    @property
    def has_mrc2014_version(self) -> bool:
        return int(self.fields["nversion"]) in _MRC2014_VERSIONS

    @property
    def is_old_style(self) -> bool:
        """Whether the layout predates MRC2000. Some programs, such as PyTom, omit only the MAP identifier."""
        has_machine_stamp = self.fields["machst"].tobytes() in _MACHINE_STAMPS
        return not (self.fields["map"].startswith(b"MAP") or has_machine_stamp or self.has_mrc2014_version)

    @property
    def has_old_imod_origin(self) -> bool:
        """Whether the origin has the sign convention of IMOD before 4.7, which is the opposite of MRC2014's."""
        is_standard = self._has_flag(ImodFlag.STANDARD_ORIGIN) or self.has_mrc2014_version
        return (self.has_imod_stamp or self.is_old_style) and not is_standard

    @property
    def origin(self) -> tuple[float, ...]:
        """(x, y, z) in Å, in MRC2014's sign convention."""
        origin: tuple[float, ...] = self.fields["origin"].item()
        if self.is_old_style:
            z, x, y = struct.unpack(self.byte_order + "3f", self.content[_OLD_STYLE_ORIGIN_SPAN])
            origin = (x, y, z)
        return tuple(0.0 - coordinate for coordinate in origin) if self.has_old_imod_origin else origin

    def detect_byte_dtype(self, sample: Array) -> np.dtype[Any]:
        """Return int8 or uint8: mode 0 is signed in MRC2014, and unsigned in older files. `sample` is voxel data."""
        if self.has_imod_stamp:
            is_signed = self._has_flag(ImodFlag.SIGNED_BYTES)
        elif self.fields["dmax"] > np.iinfo(np.int8).max:
            is_signed = False
        elif self.fields["dmin"] < 0:
            is_signed = True
        else:
            is_signed = bool(sample.view(np.int8).std() <= _MIN_WRAPAROUND_STD_RATIO * sample.view(np.uint8).std())
        return np.dtype(np.int8 if is_signed else np.uint8)

    def make_geometry(self, extended_header: bytes) -> Geometry:
        voxel_size = self._compute_voxel_size()
        if voxel_size is None:
            return Geometry(mrc_header=self.content + extended_header)
        if any(self.origin):
            origin = [self.origin[axis] for axis in self.cell_axes]
        else:
            start_indices = [int(self.fields[name]) for name in ("nzstart", "nystart", "nxstart")]
            origin = [index * size for index, size in zip(start_indices, voxel_size)]
        finite_origin = np.nan_to_num(origin, posinf=0, neginf=0)
        return Geometry(voxel_size, tuple(finite_origin.tolist()), self.content + extended_header)

    def _compute_voxel_size(self) -> tuple[float, ...] | None:
        cell = self.fields["cella"].item()
        sizes = []
        for axis, length in zip(self.cell_axes, self.shape):
            interval_count = int(self.fields["m" + "xyz"[axis]])
            sizes.append(cell[axis] / (interval_count if interval_count > 0 else length))
        if cell[2] == 0:  # some programs leave cella.z unset, and IMOD then uses the voxel size of X
            sizes[self.cell_axes.index(2)] = sizes[self.cell_axes.index(0)]
        return tuple(sizes) if all(0 < size < math.inf for size in sizes) else None


def _parse_fields(content: bytes, byte_order: ByteOrder) -> Any:
    return np.frombuffer(content, HEADER_DTYPE.newbyteorder(byte_order), count=1)[0]


def _get_shape(fields: Any) -> Shape:
    return tuple(int(fields[name]) for name in ("nz", "ny", "nx"))


def _detect_byte_order(content: bytes) -> ByteOrder:
    """If both byte orders are plausible, select the smaller volume: swapped lengths are far larger."""
    candidates = [order for order in _BYTE_ORDERS if _is_plausible(_parse_fields(content, order))]
    if not candidates:
        raise JvsError(f"not an MRC file; {SUPPORTED_FORMATS_HINT}")
    return min(candidates, key=lambda order: math.prod(_get_shape(_parse_fields(content, order))))


def _is_plausible(fields: Any) -> bool:
    shape, mode = _get_shape(fields), int(fields["mode"])
    if min(shape) < 1 or fields["nsymbt"] < 0 or mode not in _MODE_DTYPES | _UNSUPPORTED_MODES:
        return False
    has_axis_mapping = {int(fields[name]) for name in ("mapc", "mapr", "maps")} == {1, 2, 3}
    return fields["map"].startswith(b"MAP") or has_axis_mapping or max(shape) < _UNIDENTIFIED_LENGTH_LIMIT
