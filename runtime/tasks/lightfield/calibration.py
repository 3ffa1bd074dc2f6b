"""The calibration of the microscope that a model was trained for, stored under the metadata key `instrument`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jvs.runtime.tasks.lightfield.array_encoding import decode_array, encode_array
from jvs.runtime.tasks.lightfield.lenslets import LensletArray
from jvs.runtime.tasks.lightfield.raw_frames import create_lenslet_series
from jvs.runtime.tasks.lightfield.residual import CoarsePsf
from jvs.runtime.tasks.lightfield.views import create_corrected_series
from jvs.runtime.volumes.base import Volume


@dataclass(frozen=True)
class MicroscopeCalibration:
    """A model for raw frames has `lenslets`, and a model for views has `psf`. A stored model may have neither."""

    psf: CoarsePsf | None = None
    lenslets: LensletArray | None = None

    def extract_views(self, volume: Volume, offset: float, flat_offset: float) -> Volume:
        """`offset` and `flat_offset` are the camera offsets of `volume` and of the flat frame."""
        if self.lenslets:
            return create_lenslet_series(volume, self.lenslets, offset, flat_offset)
        if self.psf and self.psf.bin_size > 1:  # A sharper PSF can image a bead as one pixel, like a hot pixel.
            return create_corrected_series(volume, offset)
        return volume

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.psf:
            fields["psf"] = {"kernels": encode_array(self.psf.kernels.astype(np.float16)), "cell": self.psf.bin_size}
        if self.lenslets:
            fields["lenslets"] = self.lenslets.to_dict()
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Raises KeyError, TypeError or ValueError if `fields` is malformed."""
        psf, lenslets = fields.get("psf"), fields.get("lenslets")
        return cls(
            CoarsePsf(decode_array(psf["kernels"]), psf["cell"]) if psf else None,
            LensletArray.from_dict(lenslets) if lenslets else None,
        )
