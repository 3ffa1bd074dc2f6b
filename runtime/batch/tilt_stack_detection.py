"""Detects tilt stacks and binned copies, which often share a directory with tomograms."""

import os
import re
from pathlib import Path

from jvs.runtime.tasks.tomogram.half_paths import get_full_tomogram_path
from jvs.runtime.volumes import SectionKind, read_header_hint, split_name

_STACK_SUFFIXES = (".st", ".ali", ".mrcs")
_ALIGNED_STEM_SUFFIXES = ("_ali", "_preali")
_ANGLE_SUFFIXES = (".mdoc", ".rawtlt", ".tlt")
_ARETOMO_BINNED = re.compile(r"(.*)_(?:2ND|3RD)_Vol")
_ARETOMO_HALF_STEM_SUFFIXES = ("_EVN", "_ODD")
"""AreTomo3 writes these stacks before the `_Vol` files that would identify them."""
_MAX_TILT_COUNT = 200
"""Exceeds a range of 180° in steps of 1°."""
_MIN_IMAGE_EDGE_LENGTH = 512
"""In pixels: a 4k detector image, binned by 8."""
_MIN_ASPECT_RATIO = 16
"""Image edge length divided by tilt count. For tomograms, width divided by thickness is 2 to 8."""


def is_tilt_stack(path: Path) -> bool:
    """Return whether the file's name, header, shape or sibling files identify it as a tilt series."""
    stem, suffix, _ = split_name(path)
    if suffix.lower() in _STACK_SUFFIXES or stem.endswith(_ALIGNED_STEM_SUFFIXES):
        return True
    hint = read_header_hint(path)
    if hint is None or hint.section_kind is SectionKind.RECONSTRUCTION:
        return False
    if hint.section_kind is SectionKind.TILTS:
        return True

    section_count, height, width = hint.shape
    series = path.with_name(get_full_tomogram_path(path).name)  # the halves of a stack share its angle files
    if any(_count_angles(file) == section_count for file in _list_angle_paths(path) | _list_angle_paths(series)):
        return True
    if section_count > _MAX_TILT_COUNT:
        return False
    if _has_aretomo_volume(series):
        return True
    # Some tomograms also have such a header or name, so the shape must match too.
    is_candidate = hint.section_kind is SectionKind.IMAGES or stem.endswith(_ARETOMO_HALF_STEM_SUFFIXES)
    return is_candidate and min(height, width) >= max(_MIN_IMAGE_EDGE_LENGTH, _MIN_ASPECT_RATIO * section_count)


def is_binned_copy(path: Path) -> bool:
    """Return whether `path` is AreTomo3's second or third binning of a tomogram in the same directory."""
    stem, suffix, compression = split_name(path)
    match = _ARETOMO_BINNED.fullmatch(stem)
    return match is not None and _has_aretomo_volume(path.with_name(match[1] + suffix + compression))


def _has_aretomo_volume(series: Path) -> bool:
    """AreTomo3 names its outputs after the tilt series: X.mrc and X_CTF.mrc are siblings of X_Vol.mrc."""
    stem, suffix, compression = split_name(series)
    stem = stem.removesuffix("_CTF")
    names = [f"{stem}_Vol{suffix}{compression}", f"{stem}_EVN_Vol{suffix}{compression}", f"{stem}_TLT.txt"]
    return any(os.path.exists(series.with_name(name)) for name in names)


def _list_angle_paths(stack: Path) -> set[Path]:
    stem = split_name(stack)[0]
    names = [f"{stack.name}.mdoc", *(stem + suffix for suffix in _ANGLE_SUFFIXES)]
    return {stack.with_name(name) for name in names}


def _count_angles(path: Path) -> int:
    """Return the tilt count of a SerialEM .mdoc or of a file with one angle per line, or 0 if it is unreadable."""
    try:
        content = path.read_bytes()
    except OSError:
        return 0
    if path.suffix == ".mdoc":
        return content.count(b"[ZValue")
    return sum(1 for line in content.splitlines() if line.strip())
