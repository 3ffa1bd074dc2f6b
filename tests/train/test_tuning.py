from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks import tuning_cases
from jvs.runtime import Model
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, ModelFile
from jvs.runtime.volumes.base import ArrayVolume, MeanVolume
from jvs.runtime.volumes.content_hash import hash_volume_content
from jvs.train.core import loop
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.devices import DistributedContext
from jvs.train.core.network import Network
from jvs.train.core.run_directory import RunDirectory
from jvs.train.evaluate.metrics import compute_psnr
from jvs.train.tomogram import tuning, validation_summary
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.half_detection import has_alternate_tilt_halves
from jvs.train.tomogram.networks import registry
from jvs.train.tomogram.noise import GRID_SHAPE, NoiseEstimate
from jvs.train.tomogram.ops import apply_filter
from jvs.train.tomogram.tuning import FineTuningObjective
from jvs.train.tomogram.undersampling import compute_frequencies
from tests.helpers import compute_max_error, read_array


@pytest.fixture(scope="module")
def recording():
    return tuning_cases.simulate_cubic_membrane(np.random.default_rng(0), (60, 96, 112))


def test_fine_tuning_on_unseen_specimen_reports_gain_and_improves_psnr(cli, write, recording, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_FRACTION", 1)
    monkeypatch.setattr(tuning, "CONFIDENCE_LEVEL", 0.75)  # this volume has too few validation voxels for more
    noisy = recording.get_volumes("one volume")["noisy"]
    result = cli("jvs-train", "tomogram", write("a.mrc", noisy), "-o", "run", "--steps", 40, "--rate", 7e-4)
    assert "Verdict: better than the bundled model" in result.err and Path("run/comparison.png").exists()
    assert Path("run/verdict.txt").read_text().endswith("Next: jvs-infer a.mrc --model run --preview\n")
    assert (
        compute_psnr(Model.load("run").run(noisy), recording.truth)
        > compute_psnr(Model.load().run(noisy), recording.truth) + 0.7
    )
    assert ModelFile.read(Path("run/model.onnx")).metadata.training_inputs == (
        (hash_volume_content(ArrayVolume(noisy)),),
    )


def test_fine_tuning_after_divergence_keeps_bundled_model(cli, write, noisy):
    result = cli("jvs-train", "tomogram", write("a.mrc", noisy), "-o", "run", "--steps", 1, "--rate", 1)
    assert "no gain could be shown" in result.err and "holds the bundled model" in result.err
    assert Path("run/model.onnx").read_bytes() == BUNDLED_DENOISING_MODEL.read_bytes()


def test_comparison_image_without_gain_shows_last_checkpoint_as_not_kept(cli, write, noisy, monkeypatch):
    panels = {}
    monkeypatch.setattr(validation_summary, "draw_sections", lambda volumes, _: panels.update(volumes))
    result = cli("jvs-train", "tomogram", write("a.mrc", noisy), "-o", "run", "--steps", 1, "--rate", 0.03)
    assert "no gain could be shown" in result.err
    assert list(panels) == ["input", "Gaussian of 2 voxels", "bundled model", "last checkpoint (not kept)"]
    network, tensors = (
        registry.load_network(BUNDLED_DENOISING_MODEL),
        RunDirectory(Path("run")).load_checkpoint("last")[0],
    )
    network.load_state_dict({name: tensors[f"average.{name}"] for name in network.state_dict()})
    with create_runtime_model(network) as model:
        expected = model.run(noisy)
    assert compute_max_error(panels["last checkpoint (not kept)"].read(), expected) < 1e-3
    assert compute_max_error(panels["bundled model"].read(), expected) > 0.05


def test_comparison_image_with_non_finite_last_checkpoint_omits_its_panel(cli, write, noisy, monkeypatch):
    network = registry.load_network(BUNDLED_DENOISING_MODEL)
    network.trunk.out.bias.data.fill_(np.nan)
    monkeypatch.setattr(validation_summary, "_load_last_checkpoint", lambda _: create_runtime_model(network))
    result = cli("jvs-train", "tomogram", write("a.mrc", noisy), "-o", "run", "--steps", 1)
    assert "omits the last checkpoint" in result.err and Path("run/comparison.png").exists()


class BandPassNet(Network):
    """Has `band_gain` between 0.2 and 0.3 cycles per voxel across the tilt axis, and a gain of 0.02 elsewhere."""

    architecture, halo, step, normalisation = {}, 0, 1, "whitened"

    def __init__(self, band_gain):
        super().__init__()
        self.band_gain = torch.nn.Parameter(torch.tensor(float(band_gain)))

    def forward(self, x):
        return apply_filter(x, torch.where((compute_frequencies(x)[0] - 0.25).abs() < 0.05, self.band_gain, 0.02))


@pytest.mark.parametrize(
    "shape, signal, is_significant", [((40, 56, 192), 2, True), ((192, 56, 40), 2, False), ((40, 56, 192), 0, False)]
)
def test_score_credits_detail_unless_noise_or_undersampled(shape, signal, is_significant):
    detail, even, odd = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    detail = signal * BandPassNet(1)(detail).detach()
    volume = MeanVolume(ArrayVolume((detail + even).numpy()), ArrayVolume((detail + odd).numpy()))
    baseline = BandPassNet(0.3)
    objective = FineTuningObjective(
        [Tomogram(volume, None, baseline, 4)], baseline, 1, True, DistributedContext(torch.device("cpu"))
    )
    with torch.no_grad():
        assert (
            objective.compute_score(baseline) == 0 and (objective.compute_score(BandPassNet(0.8)) < 0) == is_significant
        )


@pytest.mark.parametrize("source", ["frames", "tilts"])
def test_half_detection_distinguishes_frames_from_tilts(recording, source):
    volume = MeanVolume(*map(ArrayVolume, recording.halves[source]))
    assert has_alternate_tilt_halves(Tomogram(volume, None, BandPassNet(0), 0)) == (source == "tilts")


def test_half_detection_on_real_data_finds_alternate_tilts(data):
    for name in ("bead", "ribosome1"):
        halves = (ArrayVolume(read_array(data / f"tomograms/{name}_{half}.mrc")) for half in ("even", "odd"))
        assert has_alternate_tilt_halves(Tomogram(MeanVolume(*halves), None, BandPassNet(0), 0)), name


def test_local_gain_ignores_signal_and_fill_values(make_noise):
    patch = 1.5 * make_noise((32, 32, 32)) + 30 * ndimage.gaussian_filter(make_noise((32, 32, 32)), 3)
    patch[:12] = 0
    assert NoiseEstimate(np.ones(GRID_SHAPE), "white", 1).measure_local_gain(patch) == pytest.approx(1.5, rel=0.03)
