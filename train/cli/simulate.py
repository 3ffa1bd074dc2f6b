"""The jvs-simulate command line."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jvs.runtime import console
from jvs.runtime.errors import UsageError

if TYPE_CHECKING:
    from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig
    from jvs.train.tomogram.simulator.sparse import SparseSceneConfig

_MAX_VOXELS = 2**28
"""1 GiB of float32. The simulator holds several volumes of this size at once."""
SCENES = ("vessels", "dendrites", "beads", "mixed", "somata", "shells", "cells", "nuclei", "tangle", "neuropil")


class _FiniteRange(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number.", param, ctx)


_POSITIVE, _NON_NEGATIVE = _FiniteRange(0, min_open=True), _FiniteRange(0)
_output_option = click.option("-o", "--output", type=Path, required=True, help="The output directory.")
_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing files.")
_seed_option = click.option("--seed", default=0, type=click.IntRange(0))


def _check_output_paths(directory: Path, names: list[str], voxel_count: int, overwrite: bool) -> list[Path]:
    from jvs.runtime.results.atomic import reject_existing_output

    if voxel_count > _MAX_VOXELS:
        raise UsageError(f"{voxel_count:,} voxels exceed the simulator's in-memory limit of {_MAX_VOXELS:,}")
    for name in names:
        reject_existing_output(directory / name, overwrite)
    console.log.info("writing %s in %s", ", ".join(names), directory)
    return [directory / name for name in names]


@click.group(context_settings=console.CLICK_SETTINGS)
def simulate() -> None:
    """Generate test data with a known ground truth."""


@dataclass(frozen=True)
class _SpecimenOptions:
    """The options of `write_tomogram` that describe the specimen."""

    specimen: str
    crowding: float | None
    contamination: float | None
    carbon: bool
    molecules: Path | None
    densities: Path | None
    beads: float

    def create_contents(self) -> "SparseSceneConfig | CytoplasmConfig":
        from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig
        from jvs.train.tomogram.simulator.sparse import SparseSceneConfig

        if self.molecules and self.densities:
            raise UsageError("--molecules and --densities both specify the particles; pass only one")
        requested = {"crowding": self.crowding, "contamination": self.contamination}
        amounts = {name: value for name, value in requested.items() if value is not None}
        if self.specimen == "cell":
            return CytoplasmConfig(beads=self.beads, carbon=self.carbon, **amounts)
        if amounts or self.carbon or self.molecules:
            raise UsageError("--crowding, --contamination, --carbon and --molecules require --specimen cell")
        return SparseSceneConfig(beads=self.beads)


@simulate.command("tomogram")
@_output_option
@click.option("--specimen", type=click.Choice(["sparse", "cell"]), default="sparse", help="cell: crowded cytoplasm.")
@click.option("--shape", nargs=3, type=click.IntRange(8), default=(96, 160, 160), metavar="Z Y X")
@click.option("--voxel-size", default=10.0, type=_FiniteRange(2, 40), help="In Å; sets the scale of features.")
@click.option("--sigma", type=_NON_NEGATIVE, help="Noise σ / projection range.  [default: 0.15; cell: a typical dose]")
@click.option("--dark", is_flag=True, help="Invert the contrast, so that density is dark.")
@click.option("--densities", type=Path, help="A directory of density maps to use as particles.")
@click.option("--molecules", type=Path, help="cell: an .npz file of molecules to use as particles.")
@click.option("--crowding", type=_FiniteRange(0, 0.4), help="cell: the molecules' volume fraction.  [default: 0.2]")
@click.option("--contamination", type=_FiniteRange(0, 100), help="cell: ice particles per 0.01 µm².  [default: 0.2]")
@click.option("--carbon", is_flag=True, help="cell: add the edge of a carbon film.")
@click.option("--beads", default=0.3, type=_FiniteRange(0, 100), help="Gold beads per 0.0008 µm³; cell: per 0.01 µm².")
@click.option("--tilts", type=click.IntRange(2, 361), help="[default: 41]")
@click.option("--max-tilt", type=_FiniteRange(1, 90), help="In degrees, to each side of the pretilt.  [default: 60]")
@click.option("--pretilt", type=_FiniteRange(-30, 30), help="The centre of the tilt range, in degrees.  [default: 0]")
@click.option("--filter", type=click.Choice(["ramp", "hamming", "sirt", "imod"]), help="[default: hamming]")
@click.option("--defocus", type=_NON_NEGATIVE, help="In µm.  [default: no CTF]")
@click.option("--dose", type=_NON_NEGATIVE, help="In e/Å², for damage and dose weighting.  [default: none]")
@click.option("--smoothing", type=_NON_NEGATIVE, help="σ in pixels; correlates the noise along y.  [default: 0]")
@click.option("--cutoff", type=_POSITIVE, help="Low-pass, in cycles per pixel.  [default: none]")
@click.option("--random", "randomise", is_flag=True, help="Randomise the omitted imaging options, using --seed.")
@_seed_option
@_overwrite_option
def write_tomogram(
    output: Path,
    shape: tuple[int, int, int],
    voxel_size: float,
    sigma: float | None,
    dark: bool,
    randomise: bool,
    seed: int,
    overwrite: bool,
    **options: Any,
) -> None:
    """Write object.mrc, truth.mrc, noisy.mrc, even.mrc and odd.mrc."""
    import numpy as np

    from jvs.runtime.results.saving import save_array
    from jvs.train.tomogram.simulator.imaging import ImagingConfig
    from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram

    specimen = _SpecimenOptions(**{field.name: options.pop(field.name) for field in fields(_SpecimenOptions)})
    imaging = ImagingConfig.draw_random(np.random.default_rng(seed)) if randomise else ImagingConfig()
    if options["tilts"] is not None:  # the randomly chosen missing tilts may be out of range for this count
        imaging = replace(imaging, missing_tilts=())
    imaging = replace(imaging, **{name: value for name, value in options.items() if value is not None})
    contents = specimen.create_contents()
    config = SimulationConfig(shape, voxel_size, sigma, dark, contents, imaging, specimen.densities, specimen.molecules)
    names = ["object.mrc", "truth.mrc", "noisy.mrc", "even.mrc", "odd.mrc"]
    paths = _check_output_paths(output, names, math.prod(shape), overwrite)
    volumes = simulate_tomogram(config, seed)
    for path in paths:
        save_array(path, volumes[path.stem], (voxel_size,) * 3)


@simulate.command("psf")
@_output_option
@click.option("--depths", default=39, type=click.IntRange(1, 512))
@click.option("--size", default=128, type=click.IntRange(16, 1024), help="Edge length, in pixels.")
@click.option("--wavelength", default=0.92, type=_POSITIVE, help="In µm.")
@click.option("--aperture", default=1.05, type=_POSITIVE, help="The objective's NA.")
@click.option("--index", default=1.33, type=_POSITIVE, help="Refractive index.")
@click.option("--pixel", default=0.336, type=_POSITIVE, help="In µm.")
@click.option("--spacing", default=1.0, type=_POSITIVE, help="Between slices, in µm.")
@_overwrite_option
def write_psf(output: Path, depths: int, size: int, overwrite: bool, **optics: float) -> None:
    """Write psf.tif: the 13-view PSF of a two-photon synthetic aperture microscope."""
    from jvs.runtime.results.saving import save_array
    from jvs.train.lightfield.optics import Microscope, compute_wave_psf

    microscope = Microscope(**optics)
    if microscope.aperture >= microscope.index:
        raise UsageError(f"--aperture ({microscope.aperture}) must be less than --index ({microscope.index})")
    (path,) = _check_output_paths(output, ["psf.tif"], 13 * depths * size**2, overwrite)
    save_array(path, compute_wave_psf(microscope, depths, size), microscope.voxel_size)


@simulate.command("lightfield")
@_output_option
@click.option("--psf", "psf_path", type=Path, help="[default: simulated, and written as psf.tif]")
@click.option("--scene", type=click.Choice(SCENES), default="mixed")
@click.option("--shape", nargs=2, type=click.IntRange(32), default=(192, 192), metavar="Y X")
@click.option("--photons", default=30.0, type=_FiniteRange(0, 1e12, min_open=True), help="In the brightest pixel.")
@click.option("--read-noise", default=1.5, type=_NON_NEGATIVE, help="In photons.")
@click.option("--offset", default=0.0, type=_NON_NEGATIVE, help="Camera offset.")
@_seed_option
@_overwrite_option
def write_lightfield(
    output: Path, psf_path: Path | None, shape: tuple[int, int], overwrite: bool, **options: Any
) -> None:
    """Write truth.tif and its noisy views.tif."""
    from jvs.runtime.results.saving import save_array
    from jvs.train.lightfield.optics import Microscope, compute_wave_psf
    from jvs.train.lightfield.psf import Psf, centre_kernels, read_psf
    from jvs.train.lightfield.simulator.views import simulate_lightfield

    names = ["truth.tif", "views.tif"]
    if psf_path:
        psf = read_psf(psf_path)
    else:
        psf = Psf(centre_kernels(compute_wave_psf(Microscope())), Microscope().voxel_size)
        names.append("psf.tif")
    paths = _check_output_paths(output, names, math.prod((*psf.kernels.shape[:2], *shape)), overwrite)
    for path, array in zip(paths, (*simulate_lightfield(psf, shape, **options), psf.kernels)):
        save_array(path, array, psf.voxel_size)


def main() -> None:
    console.run_command(simulate)
