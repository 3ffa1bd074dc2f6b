"""Generate a small noisy demonstration tomogram, using only NumPy.

python -m jvs.runtime.sample sample.mrc
"""

from pathlib import Path

import click
import numpy as np

from jvs.runtime import console, volumes
from jvs.runtime.arrays import Array
from jvs.runtime.errors import JvsError
from jvs.runtime.results.saving import save_array

# Lengths are in voxels, and triples are (Z, Y, X).
_SHAPE = (64, 160, 160)
_VOXEL_SIZE = (10.0, 10.0, 10.0)
"""In ångström, as the bundled model expects."""
_VESICLE_RADIUS_BY_CENTRE = {(32, 50, 56): 36, (30, 120, 112): 24, (36, 40, 132): 14}
_LEAFLET_OFFSET = 2
"""Distance from a membrane's midplane to each of its two leaflets."""
_PARTICLE_COUNT = 70
_PARTICLE_BOUNDS = ((16, 6, 6), (48, 154, 154))
"""Lower and upper corners of the ice slab, inset from the volume's faces."""
_LOBES_PER_PARTICLE = 9
_MAX_LOBE_OFFSET = 3
_PROTEIN_DENSITY = 1.3
"""Relative to the membrane density."""
_WEDGE_SLOPE = 1.73
"""Tangent of the maximum tilt angle, 60°."""
_WEDGE_APEX = 0.02
"""In cycles per voxel. Z frequencies below this are sampled, as they are for a thin specimen."""
_ENVELOPE_DECAY = 9
"""The envelope is exp(-9 k²), which is 0.1 at Nyquist."""
_NOISE_STD = 0.4
"""Relative to the membrane density."""


def make_sample(seed: int = 0) -> tuple[Array, Array]:
    """Return (clean, noisy) float32 (Z, Y, X) tomograms of vesicles and particles, with a missing wedge."""
    rng = np.random.default_rng(seed)
    phantom = _render_phantom(rng)
    depth, height, width = _SHAPE
    frequencies = np.fft.fftfreq(depth), np.fft.fftfreq(height), np.fft.rfftfreq(width)
    kz, ky, kx = np.meshgrid(*frequencies, indexing="ij", sparse=True)
    sampled_mask = np.abs(kz) <= _WEDGE_SLOPE * kx + _WEDGE_APEX
    transfer = sampled_mask * np.exp(-_ENVELOPE_DECAY * (kz**2 + ky**2 + kx**2))
    clean = np.fft.irfftn(np.fft.rfftn(phantom) * transfer)

    # Weighted back-projection makes noise power proportional to the frequency's distance from the tilt axis (Y).
    ramp = (kz**2 + kx**2) ** 0.25
    noise = np.fft.irfftn(np.fft.rfftn(rng.standard_normal(_SHAPE)) * transfer * ramp)
    noisy = clean + _NOISE_STD * noise / noise.std()
    return clean.astype(np.float32), noisy.astype(np.float32)


def _render_phantom(rng: np.random.Generator) -> Array:
    phantom = np.zeros(_SHAPE, np.float32)
    grid = np.indices(_SHAPE, sparse=True)
    for centre, radius in _VESICLE_RADIUS_BY_CENTRE.items():
        distance = np.sqrt(sum((axis - origin) ** 2 for axis, origin in zip(grid, centre))) - radius
        phantom += np.exp(-((np.abs(distance) - _LEAFLET_OFFSET) ** 2))
    for particle in rng.integers(*_PARTICLE_BOUNDS, size=(_PARTICLE_COUNT, 3)):
        for z, y, x in particle + rng.integers(-_MAX_LOBE_OFFSET, _MAX_LOBE_OFFSET + 1, (_LOBES_PER_PARTICLE, 3)):
            phantom[z - 1 : z + 2, y - 1 : y + 2, x - 1 : x + 2] = _PROTEIN_DENSITY
    return phantom


@click.command(help=__doc__)
@click.argument("path", type=Path)
def write_sample(path: Path) -> None:
    """Write the noisy volume, unless `path` already contains it."""
    volumes.validate_output_suffix(path)
    _, noisy = make_sample()
    if not path.exists():
        save_array(path, noisy, _VOXEL_SIZE)
        return
    with volumes.open_volume_with_error_context(path) as existing:
        if existing.shape != noisy.shape or not np.array_equal(existing.read(), noisy):
            raise JvsError(f"{path} exists and is not the sample; choose another path")


if __name__ == "__main__":
    console.run_command(write_sample)
