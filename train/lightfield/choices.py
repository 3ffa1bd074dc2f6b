"""Option values and defaults of `jvs-train lightfield`. It has no heavy imports, so that --help is fast."""

from typing import Literal

Preset = Literal["fast", "paper"]
Fusion = Literal["average", "max", "learned"]
Alignment = Literal["centroid", "none", "psf"]
VIEW_PHANTOM_FRACTION, LENSLET_PHANTOM_FRACTION = 0.85, 0.5
"""Defaults of `--simulated`. A computed lenslet PSF is less accurate, so real frames get more of the steps."""
ANGSTROMS_PER_MICRON = 1e4
