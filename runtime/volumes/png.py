"""Reads a greyscale PNG as a volume of one plane."""

from pathlib import Path

import imagecodecs

from jvs.runtime.errors import JvsError
from jvs.runtime.volumes.base import ArrayVolume, Volume


def open_volume(path: Path, scratch_directory: Path | None) -> Volume:
    """Decode the image in memory. `scratch_directory` is ignored."""
    try:
        image = imagecodecs.png_decode(path.read_bytes())
    except (imagecodecs.PngError, ValueError) as error:
        raise JvsError(f"the file is corrupt, or not a PNG file ({error})") from None
    if image.ndim != 2:
        raise JvsError("colour PNG files are not supported")
    volume = ArrayVolume(image[None])
    volume.axes = "yx"
    return volume
