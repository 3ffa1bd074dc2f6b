"""Builds the little-endian MRC2014 header of an output, preserving the metadata of an MRC input."""

import math
from typing import Any

import numpy as np

from jvs.runtime.volumes.moments import Moments
from jvs.runtime.volumes.mrc.header import (
    FEI_INVERTED_VERSION,
    HEADER_BYTES,
    HEADER_DTYPE,
    IMOD_DTYPE,
    INVERTED_Y_MAPR,
    VOLUME_SPACE_GROUPS,
    VOLUME_STACK_SPACE_GROUPS,
    ImodFlag,
    MrcHeader,
)
from jvs.runtime.volumes.output_spec import OutputSpec

_MAX_LABEL_COUNT, _LABEL_LENGTH, _LABEL_SEPARATOR = 10, 80, b"; "
_FLOAT32_MODE, _FLOAT16_MODE = 2, 12
_DEFAULT_VERSION, _UNDECLARED_VERSION = 20141, 0
_LITTLE_ENDIAN_MACHINE_STAMP = (0x44, 0x44, 0, 0)
_UNKNOWN_RMS = -1
_SYMMETRY_EXTTYP, _SYMMETRY_LINE_LENGTH = b"CCP4", 80
_BINARY_EXTTYPS = (b"MRCO", b"SERI", b"AGAR", b"FEI1", b"FEI2", b"HDF5")
_MAX_ROUNDING_ERROR_PER_STD = 0.002
"""Validators allow 1% in total, and their float32 sums round more than once."""


class MrcOutputHeader:
    """`fields` is complete except for the statistics. `extended_header` follows it in the file."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec, self.extended_header = spec, b""
        self.fields: Any = np.zeros((), HEADER_DTYPE.newbyteorder("<"))
        labels = []
        if spec.geometry.mrc_header:
            source = MrcHeader(spec.geometry.mrc_header)
            self._copy_fields(source)
            self._copy_extended_header(source, spec.geometry.mrc_header[HEADER_BYTES:])
            self.fields["nversion"] = _select_version(source)
            labels = source.labels
        else:
            self.fields["nversion"] = _DEFAULT_VERSION
            self._set_geometry()
        self._set_format()
        self._repair_cell()
        labels = _append_label(labels, spec.description_line.encode("ascii", "replace")[:_LABEL_LENGTH])
        self.fields["label"] = labels + [b""] * (_MAX_LABEL_COUNT - len(labels))
        self.fields["nlabl"] = len(labels)

    def _copy_fields(self, source: MrcHeader) -> None:
        fields = self.fields
        fields[...] = source.fields
        fields["maps"], fields["mapr"], fields["mapc"] = (axis + 1 for axis in source.cell_axes)
        if source.fields["mapr"] == INVERTED_Y_MAPR:
            fields["mapr"] = INVERTED_Y_MAPR
        fields["origin"] = source.origin
        imod = np.array(source.imod).astype(IMOD_DTYPE.newbyteorder("<"))
        imod["unused"] = b""  # clears the input's provenance tag, if it has one
        if source.has_imod_stamp and source.has_old_imod_origin:
            imod["flags"] |= ImodFlag.STANDARD_ORIGIN
        fields["extra2"] = np.void(imod.tobytes().rjust(fields["extra2"].nbytes, b"\0"))

    def _copy_extended_header(self, source: MrcHeader, extended_header: bytes) -> None:
        """Copy it only if MRC2014 defines its type, and it needs no byte swapping for a little-endian file."""
        exttyp = source.fields["exttyp"]
        if exttyp in _BINARY_EXTTYPS:
            is_portable = source.byte_order == "<"
        else:
            is_portable = exttyp == _SYMMETRY_EXTTYP or _is_symmetry_text(extended_header)
            exttyp = _SYMMETRY_EXTTYP
        self.fields["exttyp"], self.extended_header = (exttyp, extended_header) if is_portable else (b"", b"")
        if source.is_fei_inverted and self.fields["exttyp"] != source.fields["exttyp"]:  # IMOD's flip depends on it
            self.fields["exttyp"], self.extended_header = source.fields["exttyp"], b""

    def _set_geometry(self) -> None:
        fields, geometry = self.fields, self._spec.geometry
        fields["mapc"], fields["mapr"], fields["maps"] = 1, 2, 3
        fields["origin"] = geometry.origin[::-1]
        if geometry.voxel_size:
            fields["cella"] = tuple(np.multiply(geometry.voxel_size, self._spec.frame_shape)[::-1])

    def _set_format(self) -> None:
        fields, spec = self.fields, self._spec
        fields["nz"], fields["ny"], fields["nx"] = spec.shape
        fields["mode"] = _FLOAT16_MODE if spec.float16 else _FLOAT32_MODE
        fields["nsymbt"] = len(self.extended_header)
        fields["map"], fields["machst"] = b"MAP ", _LITTLE_ENDIAN_MACHINE_STAMP
        if spec.frame_count > 1:
            fields["ispg"] = VOLUME_STACK_SPACE_GROUPS[0]
        elif int(fields["ispg"]) not in VOLUME_SPACE_GROUPS:
            fields["ispg"] = VOLUME_SPACE_GROUPS[0]

    def _repair_cell(self) -> None:
        """Reset `mx`, `my`, `mz`, `cella` and `cellb` to their defaults where they are unset or out of range."""
        fields = self.fields
        for mapping_field, length in zip(("maps", "mapr", "mapc"), self._spec.frame_shape):
            interval_field = "m" + "xyz"[abs(fields[mapping_field]) - 1]
            if fields[interval_field] <= 0:
                fields[interval_field] = length
        if not all(0 <= size < math.inf for size in fields["cella"].item()):
            fields["cella"] = (0, 0, 0)
        if not all(0 < angle < 180 for angle in fields["cellb"].item()):
            fields["cellb"] = (90, 90, 90)

    def serialise_fields(self, moments: Moments) -> bytes:
        """Return the header's bytes, with `moments` of the stored values as its statistics."""
        fields = self.fields
        fields["dmin"], fields["dmax"], fields["dmean"] = moments.minimum, moments.maximum, moments.mean
        fields["rms"] = moments.std if self._spec.float16 or _is_std_computable_in_float32(moments) else _UNKNOWN_RMS
        return bytes(fields.tobytes())


def _select_version(source: MrcHeader) -> int:
    """Return the `nversion` with which IMOD displays the output with the orientation and origin of `source`."""
    if source.is_fei_inverted:
        return FEI_INVERTED_VERSION
    if any(source.origin) and not (source.has_mrc2014_version or source.has_imod_stamp or source.is_old_style):
        # IMOD negates the origin only if a version is declared, and other readers never do.
        return _UNDECLARED_VERSION
    return _DEFAULT_VERSION


def _is_symmetry_text(content: bytes) -> bool:
    """Older CCP4 maps list operators such as `-X, Y+1/2, -Z` without setting `exttyp`."""
    return len(content) % _SYMMETRY_LINE_LENGTH == 0 and content.isascii() and b"X" in content.upper()


def _append_label(labels: list[bytes], new_label: bytes) -> list[bytes]:
    """If all labels are in use, append `new_label` to the shortest, which is truncated if both do not fit."""
    if not new_label:
        return labels
    if len(labels) < _MAX_LABEL_COUNT:
        return [*labels, new_label]
    compact_labels = [b" ".join(label.split()) for label in labels]
    shortest_index = min(reversed(range(_MAX_LABEL_COUNT)), key=lambda index: len(compact_labels[index]))
    free_length = _LABEL_LENGTH - len(new_label) - len(_LABEL_SEPARATOR)
    prefix = compact_labels[shortest_index][:free_length] + _LABEL_SEPARATOR if free_length > 0 else b""
    return [*labels[:shortest_index], prefix + new_label, *labels[shortest_index + 1 :]]


def _is_std_computable_in_float32(moments: Moments) -> bool:
    """Validators recompute `rms` in float32, which fails at extreme scales. MRC2014 allows `rms` to be unset."""
    limits = np.finfo(np.float32)
    max_term = float(limits.max) / moments.count
    is_in_range = float(limits.tiny) < moments.std**2 < max_term and abs(moments.mean) <= max_term
    return is_in_range and abs(moments.mean) * float(limits.eps) <= _MAX_ROUNDING_ERROR_PER_STD * moments.std
