"""Both bundled models on simulated volumes with the artefacts, axis orders and noise levels of real data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import click
import numpy as np
from scipy import ndimage

from benchmarks.common import RESULTS_DIR, add_model_options, get_data_path, load_models, report_table
from jvs.runtime import Model
from jvs.runtime.arrays import Array
from jvs.runtime.results.preview import render_greyscale, save_contact_sheet
from jvs.train.core.rendering import add_ball
from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram

BASE_CONFIG = SimulationConfig((96, 128, 128), dark=True)
SEED = 200
EXCLUSION_RADIUS = 12
"""Scores exclude a local artefact and this many voxels around it."""


@dataclass(frozen=True)
class HardCase:
    name: str
    noisy: Array
    truth: Array
    comparison_mask: Array | None = None
    """For a variant of the base volume: the voxels in which its error is compared with the base volume's."""
    axis_order: tuple[int, ...] = (0, 1, 2)


def generate_cases(base: dict[str, Array]) -> Iterator[HardCase]:
    noisy, truth = base["noisy"], base["truth"]
    std, full_mask, rng = noisy.std(), np.ones(noisy.shape, bool), np.random.default_rng(SEED)

    def add_artefact(name: str, artefact: Array, is_local: bool = False) -> HardCase:
        mask = ~ndimage.maximum_filter(artefact != 0, 2 * EXCLUSION_RADIUS + 1) if is_local else full_mask
        artefact = (artefact * std).astype(np.float32)
        return HardCase(name, noisy + artefact, truth + artefact, mask)

    yield HardCase("plain", noisy, truth)
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in noisy.shape), indexing="ij")
    for amplitude in (1, 3):
        yield add_artefact(f"gradient of ±{amplitude} σ", amplitude * (0.2 * z + 0.3 * y + 0.5 * np.sin(1.5 * x)))
    for amplitude in (7, 20):
        yield add_artefact(f"grid bar of {amplitude} σ", -amplitude * (x > 0.75), is_local=True)
    bubble = np.zeros(noisy.shape, np.float32)
    add_ball(bubble, np.array([40, 60, 70]), 9, 10)
    yield add_artefact("bright bubble", bubble, is_local=True)
    yield HardCase("stored x, z, y", noisy, truth, full_mask, (1, 0, 2))
    yield HardCase("tilt axis along x", noisy, truth, full_mask, (0, 2, 1))

    yield HardCase("Gaussian of σ = 2 first", ndimage.gaussian_filter(noisy, 2), ndimage.gaussian_filter(truth, 2))
    low_pass_volumes = simulate_tomogram(replace(BASE_CONFIG, imaging=ImagingConfig(cutoff=0.05)), SEED)
    yield HardCase("cutoff 0.05", low_pass_volumes["noisy"], low_pass_volumes["truth"])
    for fraction in (0.2, 0.05, 0.01):
        yield HardCase(f"{fraction:.0%} of the noise", truth + fraction * (noisy - truth), truth)
    blobs = ndimage.gaussian_filter(rng.standard_normal(noisy.shape, np.float32), 3)
    section = -ndimage.gaussian_filter(np.tanh(3 * blobs / blobs.std() - 1), 0.8) + base["object"]
    yield HardCase("stained section", section + 0.05 * rng.standard_normal(noisy.shape, np.float32), section)
    expected_counts = 0.1 * (1 + 4 * np.abs(base["object"]))
    expected_counts *= 0.1 / expected_counts.mean()
    yield HardCase("0.1 counts a voxel", rng.poisson(expected_counts).astype(np.float32), expected_counts)


def run_case(model: Model, case: HardCase) -> Array:
    return model.run(case.noisy.transpose(case.axis_order)).transpose(np.argsort(case.axis_order))


def compute_gain_db(error: Array, reference_error: Array) -> float:
    """Return the ratio of the mean squares, `reference_error` over `error`, with no gain or offset fitted."""
    return float(10 * np.log10(np.mean(reference_error**2) / np.mean(error**2)))


def measure_hard_cases(denoiser: Model, restorer: Model) -> list[dict]:
    base = simulate_tomogram(replace(BASE_CONFIG, densities=get_data_path("densities")), SEED)
    base_error, rows = denoiser.run(base["noisy"]) - base["truth"], []
    for case in generate_cases(base):
        error, mask = run_case(denoiser, case) - case.truth, case.comparison_mask
        row = {"case": case.name, "over the input, dB": compute_gain_db(error, case.noisy - case.truth)}
        row["cost, dB"] = None if mask is None else compute_gain_db(base_error[mask], error[mask])
        rows.append(row | {"restored / input spread": float(run_case(restorer, case).std() / case.noisy.std())})
    return rows


def measure_gold_streaks(denoiser: Model, restorer: Model) -> list[dict]:
    """The residual streaks are the difference between outputs with and without beads, away from the beads."""
    imaging = ImagingConfig(filter="imod", defocus=2.5, dose=120, dose_weighted=False)
    config = SimulationConfig(
        (128, 96, 192), contents=CytoplasmConfig(crowding=0.12, beads=0, contamination=0), imaging=imaging
    )
    base = simulate_tomogram(replace(config, molecules=get_data_path("molecules.npz")), SEED)["noisy"]
    beads = np.zeros(config.shape, np.float32)
    for centre in ((16, 48, 50), (104, 46, 140)):
        add_ball(beads, np.array(centre), 5, 20)
    with_beads = base + simulate_tomogram(replace(config, sigma=0), SEED, beads)["noisy"]
    mask = ~ndimage.maximum_filter(beads > 0, 2 * EXCLUSION_RADIUS + 1)
    methods = {"input": np.asarray, "Gaussian": lambda volume: ndimage.gaussian_filter(volume, 2.5)}
    rows, panels = [], []
    for name, method in (methods | {"default": denoiser.run, "--restore": restorer.run}).items():
        result = method(with_beads)
        residual = (result - method(base))[mask]
        rows.append({"method": name, "streaks left": float(residual.std() / (with_beads - base)[mask].std())})
        panels.append((name, render_greyscale(-result[:, 47], 480, clip_fraction=0.02)))
    save_contact_sheet(panels, RESULTS_DIR / "gold.png", 2)
    return rows


@click.command(help=__doc__)
@add_model_options
def main(**model_paths):
    denoiser, restorer = load_models(**model_paths)
    report_table("hard_cases", measure_hard_cases(denoiser, restorer))
    report_table("gold", measure_gold_streaks(denoiser, restorer))


if __name__ == "__main__":
    main()
