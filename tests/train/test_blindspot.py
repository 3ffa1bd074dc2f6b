import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from jvs.runtime import Model
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core import loop
from jvs.train.core.devices import DistributedContext
from jvs.train.core.shuffle import depth_to_space, space_to_depth
from jvs.train.evaluate.metrics import compute_psnr
from jvs.train.tomogram.blindspot import WhitenedBlindSpotObjective
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.edges import apply_bilateral, apply_gaussian, detect_edges
from jvs.train.tomogram.networks.blindspot import SIZE_PRESETS, BlindSpotNet, shuffle_volume, unshuffle_volume
from jvs.train.tomogram.networks.jvs import STEM_RADIUS, JvsNet
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram
from jvs.train.tomogram.teacher import estimate_noise_spectra
from tests.helpers import compute_max_error


def make_network(**settings):
    torch.manual_seed(0)
    return BlindSpotNet(**{"width": 4, **settings}).double()


def compute_self_gradients(function, length, points):
    """Yield each output point's absolute gradient for the same input voxel, and its maximum over all input voxels."""
    x = torch.randn(1, 1, length, length, length, dtype=torch.float64, requires_grad=True)
    y = function(x)
    for point in points:
        (gradient,) = torch.autograd.grad(y[0, 0, *point], x, retain_graph=True)
        yield abs(float(gradient[0, 0, *point])), float(gradient.abs().max())


@pytest.mark.parametrize("dilation, levels, length", [(2, 1, 12), (3, 1, 18), (2, 2, 16), (3, 2, 27)])
def test_blindspot_net_at_any_phase_or_border_has_zero_self_gradient(dilation, levels, length):
    network = make_network(dilation=dilation, levels=levels)
    centre = length // 2 - dilation
    points = [(i, (5 * i + 1) % length, length - 1 - i) for i in range(length)]  # every phase of the step, on each axis
    points += itertools.product(range(centre, centre + dilation), repeat=3)
    points += itertools.product((0, length - 1), repeat=3)
    for self_gradient, max_gradient in compute_self_gradients(network, length, points):
        assert self_gradient == 0 < max_gradient


def test_jvs_net_at_any_phase_or_border_has_zero_self_gradient():
    torch.manual_seed(0)
    network = JvsNet(8, 8, 1, 8).double()
    points = [*itertools.product(range(3, 9), repeat=3), *itertools.product((0, 11), repeat=3)]
    for self_gradient, max_gradient in compute_self_gradients(
        lambda x: network(functional.pad(x, [STEM_RADIUS] * 6), is_whitened=True), 12, points
    ):
        assert self_gradient == 0 < max_gradient


def test_whitened_objective_decorrelates_back_projected_noise():
    volumes = simulate_tomogram(SimulationConfig((48, 64, 64), imaging=ImagingConfig(smoothing=0.6)))
    network = JvsNet(1, 1, 1, 1)
    tomogram = Tomogram(ArrayVolume(volumes["noisy"] - volumes["truth"]), None, network, 0)
    noises = estimate_noise_spectra([tomogram], DistributedContext(torch.device("cpu")))
    objective = WhitenedBlindSpotObjective([tomogram], network, 2, noises, "none", 0)
    batch = {name: torch.from_numpy(array) for name, array in objective.sample_batch(np.random.default_rng(0)).items()}

    def measure_max_correlation(noise):
        return max(abs((noise * noise.roll(lag, axis)).mean() / noise.var()) for lag in (1, 2) for axis in (2, 3, 4))

    assert measure_max_correlation(objective.prepare_batch(batch)["target"]) < 0.04
    assert measure_max_correlation(batch["noisy"]) > 0.5


def test_jvs_training_on_back_projected_noise_denoises_and_tiles_exactly(cli, write, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_FRACTION", 1)
    monkeypatch.setattr(WhitenedBlindSpotObjective, "validation_length", 24)
    volumes = simulate_tomogram(SimulationConfig((48, 84, 48)))
    noise = volumes["noisy"] - volumes["truth"]
    truth = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(noise.shape, "f4"), 3)
    noisy = truth / truth.std() + 1.5 * noise / noise.std()
    result = cli("jvs-train", "tomogram", write("a.mrc", noisy), "--method", "blindspot", "-o", "run", "--steps", 70)
    untiled, tiled = (Model.load("run", precision="fp32", tile=tile).run(noisy) for tile in (None, (60, 60, 60)))
    assert compute_psnr(untiled, truth) > compute_psnr(noisy, truth) + 3 and compute_max_error(tiled, untiled) < 1e-3
    assert "Verdict: none" in result.err
    Model.load("run", backend="torch", device="cpu").close()  # loading checks parity with OpenVINO
    pytest.importorskip("tensorrt_rtx")
    cli("jvs-export", "engine", "run/model.onnx", "-o", "m.engine", "--tile", 60, 60, 60)


def test_blindspot_net_with_pixel_unshuffle_has_nonzero_self_gradient():
    network = make_network()
    assert all(
        self_gradient > 0
        for self_gradient, _ in compute_self_gradients(
            lambda x: network.run_reference(x, space_to_depth, depth_to_space), 18, [(9, 9, 9), (7, 8, 9)]
        )
    )


@pytest.mark.parametrize(
    "dilation, factor, is_blind", [(2, 2, True), (2, 4, True), (3, 3, True), (2, 3, False), (3, 2, False)]
)
def test_blindspot_net_is_blind_only_if_factor_is_multiple_of_dilation(dilation, factor, is_blind):
    network = make_network(dilation=dilation, factor=factor)
    length = network.step * -(-16 // network.step)
    assert (
        all(
            self_gradient == 0
            for self_gradient, _ in compute_self_gradients(
                network.run_reference, length, [(i, i, i) for i in range(4, 12)]
            )
        )
        == is_blind
    )


@pytest.mark.parametrize("dilation, levels", [(2, 2), (3, 1), (3, 2)])
def test_blindspot_net_forward_equals_reference_form(dilation, levels):
    network = make_network(dilation=dilation, levels=levels, blocks=2)
    x = torch.randn(2, 1, network.step, 2 * network.step, network.step, dtype=torch.float64)
    torch.testing.assert_close(network(x), network.run_reference(x), atol=1e-12, rtol=0)


def test_unshuffle_volume_matches_formula_and_is_invertible():
    x = torch.arange(18.0).expand(1, 1, 9, 9, 18)
    unshuffled = unshuffle_volume(x, 3)
    assert all(unshuffled[0, i // 3 % 3, 0, 0, 3 * (i // 9) + i % 3] == i for i in range(18))
    assert torch.equal(shuffle_volume(unshuffled, 3), x)


def test_blindspot_net_paper_preset_has_expected_halo_and_step():
    network = BlindSpotNet(**SIZE_PRESETS["paper"])
    assert (network.halo, network.step) == (128, 27)


@pytest.mark.parametrize("operator", ["kirsch", "sobel"])
@pytest.mark.parametrize("axis", [2, 3, 4])
def test_detect_edges_finds_step_applies_threshold_and_is_differentiable(operator, axis):
    x = torch.zeros(1, 1, 8, 8, 8)
    x.narrow(axis, 4, 4).fill_(1)
    strength = detect_edges(x.requires_grad_(), operator)
    assert float(strength.detach().max()) == pytest.approx(1) and not strength.narrow(axis, 0, 2).any()
    assert torch.autograd.grad(strength.sum(), x)[0].any()
    assert not detect_edges(0.05 * x, operator, threshold=0.1).any()


def test_bilateral_filter_on_noisy_step_smooths_and_preserves_edge():
    torch.manual_seed(0)
    step = (torch.arange(12) > 5).float().expand(1, 1, 12, 12, 12)
    noisy = step + 0.03 * torch.randn(step.shape)
    assert (apply_bilateral(noisy) - step).std() < 0.01 < (apply_gaussian(noisy) - step).std()
