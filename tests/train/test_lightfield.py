"""Light-field projectors, networks, objectives, and end-to-end training on views."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from benchmarks.richardson_lucy import find_best_iteration, run_richardson_lucy
from jvs.runtime import JvsError, Model
from jvs.runtime.results.saving import save_array
from jvs.runtime.tasks.lightfield.offset import NORMALISED_MEAN
from jvs.runtime.volumes import open_volume
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.run_directory import RunDirectory
from jvs.train.evaluate.metrics import compute_correlation, compute_psnr
from jvs.train.lightfield.data import list_training_frames, measure_exposure
from jvs.train.lightfield.networks.guided import GuidedNet
from jvs.train.lightfield.networks.physics import StencilProjector, resize_depth
from jvs.train.lightfield.networks.postprocessing import compute_dim_threshold, restore_dim_signal
from jvs.train.lightfield.networks.shift import ChannelShift
from jvs.train.lightfield.networks.v2v3d import V2v3dNet
from jvs.train.lightfield.objectives import FastObjective, LossWeights, PaperObjective, _compute_trace_loss
from jvs.train.lightfield.optics import Microscope, compute_wave_psf
from jvs.train.lightfield.phantoms import PhantomSampler
from jvs.train.lightfield.projector import FftProjector
from jvs.train.lightfield.psf import Psf, centre_kernels, read_psf
from jvs.train.lightfield.simulator.views import simulate_lightfield
from jvs.train.lightfield.stencils import (
    make_cheapest_stencils,
    select_bin_size,
    select_unrolled_bin_size,
    subdivide_kernels,
)
from jvs.train.registry import load_run
from tests.helpers import get_error_line, read_array


@given(st.integers(3, 40), st.integers(3, 40))
def test_fft_projector_matches_direct_convolution_and_its_adjoint(rows, columns):
    rng = np.random.default_rng(0)
    kernels, volume, views = (rng.random((3, 2, 7, 7)), rng.random((2, rows, columns)), rng.random((3, rows, columns)))
    projector = FftProjector(kernels, (rows, columns))
    projected = projector.project(torch.from_numpy(volume)).numpy()
    expected = [sum(signal.convolve2d(v, k)[3:-3, 3:-3] for v, k in zip(volume, view)) for view in kernels]
    np.testing.assert_allclose(projected, expected, atol=1e-9)
    assert np.vdot(projected, views) == pytest.approx(
        np.vdot(volume, projector.back_project(torch.from_numpy(views)).numpy())
    )


def test_stencil_projector_matches_fft_projector(kernels):
    torch.manual_seed(0)
    volume, views = torch.rand(1, 7, 30, 36) ** 8, torch.rand(1, 5, 30, 36)
    projector = StencilProjector(make_cheapest_stencils(kernels))
    exact = FftProjector(kernels, (30, 36)).project(volume)
    approximate = projector.project(resize_depth(volume, projector.depth_count))
    assert (approximate - exact).norm() < 0.02 * exact.norm()
    assert float((approximate * views).sum()) == pytest.approx(
        float((volume * projector.back_project(views)[:, :7]).sum()), 1e-4
    )


def test_bin_size_is_above_one_for_default_psf_and_one_for_sharp_psf():
    default_kernels = centre_kernels(compute_wave_psf(Microscope(spacing=3), 13))
    sharp_kernels = np.pad(np.ones((2, 2, 1, 1)), [(0,), (0,), (4,), (4,)])
    assert (select_unrolled_bin_size(default_kernels), select_bin_size(default_kernels)) == (2, 4)
    assert (select_unrolled_bin_size(sharp_kernels), select_bin_size(sharp_kernels)) == (1, 1)


@pytest.mark.parametrize("bin_size, subdivisions", [(4, 2), (4, 1), (2, 2), (1, 1)])
def test_subdivided_kernels_reproduce_binned_views(kernels, bin_size, subdivisions):
    torch.manual_seed(0)
    voxels = torch.rand(7, 6 * subdivisions, 8 * subdivisions) ** 8
    volume = voxels.repeat_interleave(bin_size // subdivisions, 1).repeat_interleave(bin_size // subdivisions, 2)
    exact = torch.nn.functional.avg_pool2d(FftProjector(kernels, volume.shape[1:]).project(volume), bin_size)
    projector = FftProjector(subdivide_kernels(kernels, bin_size, subdivisions), (6, 8))
    actual = projector.project(torch.pixel_unshuffle(voxels, subdivisions))
    torch.testing.assert_close(actual, exact, atol=1e-5, rtol=0)


def test_untrained_network_is_at_least_as_accurate_as_richardson_lucy(kernels):
    truth, views = simulate_lightfield(Psf(kernels), (64, 64), "cells", seed=1)
    with create_runtime_model(GuidedNet(kernels, clear=True)) as model:
        result = model.run(views, offset=0)
    assert compute_psnr(result, truth) > find_best_iteration(views, FftProjector(kernels, (64, 64)), truth)[0]
    assert result.mean() == pytest.approx(truth.mean(), rel=0.05)


def test_fast_objective_on_real_views_runs_solver_once(kernels):
    psf, network, solver_calls = Psf(kernels, None), GuidedNet(kernels), []
    frames = list_training_frames(ArrayVolume(simulate_lightfield(psf, (64, 64), seed=1)[1]), 0)
    objective = FastObjective(frames, psf, network, torch.device("cpu"), PhantomSampler(psf, 0), phantom_fraction=0)
    batch = {name: torch.from_numpy(array) for name, array in objective.sample_batch(np.random.default_rng(0)).items()}
    expected_loss = objective.compute_loss(lambda views, weights, _: network(views, weights), batch)
    for solver in {network.solver, objective.solver}:
        solver.register_forward_hook(lambda *_: solver_calls.append(1))
    assert objective.compute_loss(network, batch) == expected_loss
    assert len(solver_calls) == 1


def test_trace_loss_penalises_only_brightness_dependent_gain():
    active = torch.zeros(8, 32, 32)
    active[:4, 4:14, 4:14] = 1
    truths = torch.stack([3 * active, 6 * active]) + 1 - active
    attenuated, thresholded = 0.5 * truths, (truths - 2 * active)
    noisy_background = truths + torch.rand(truths.shape) * (1 - active)
    losses = [
        float(_compute_trace_loss(volumes, truths, active)) for volumes in (attenuated, noisy_background, thresholded)
    ]
    assert max(losses[:2]) < 1e-4 and losses[2] > 0.1
    assert _compute_trace_loss(thresholded, truths, 0 * active) == 0


def test_guided_net_with_sharp_psf_suppresses_axial_banding(kernels):
    views, network = np.ones((5, 32, 32), np.float32), GuidedNet(kernels, cell=1)
    with create_runtime_model(network) as model:
        baseline = model.run(views, offset=0)
    with torch.no_grad():
        network.guides[-1].write.bias += torch.tensor([0.3, -0.3])
    with create_runtime_model(network) as model:
        ratio = (model.run(views, offset=0).mean(axis=(1, 2)) / baseline.mean(axis=(1, 2)))[1:-1]
    assert np.ptp(ratio) < 0.1 and ratio.min() > 1


def test_guided_net_with_artifact_filter_suppresses_checkerboard(kernels):
    def measure_checkerboard(clear):
        network = GuidedNet(kernels, cell=2, clear=clear)
        with torch.no_grad():
            network.guides[-1].write.bias += torch.tensor([0.3, 0] * 4)
        with create_runtime_model(network) as model:
            interior = model.run(np.ones((5, 32, 32), np.float32), offset=0)[:, 8:-8, 8:-8]
        return abs(interior[..., ::2].mean() / interior[..., 1::2].mean() - 1)

    assert measure_checkerboard(clear=True) < 0.01 and measure_checkerboard(clear=False) > 0.3


def test_dim_signal_is_restored_only_near_bright_objects():
    baseline = torch.full((1, 8, 4, 4, 40), 2 * NORMALISED_MEAN)
    baseline[:, :, 0, 0, 0] = 30 * NORMALISED_MEAN
    retained = restore_dim_signal(baseline / 2, baseline, compute_dim_threshold(baseline)) / baseline
    assert retained[0, 0, 3, 0, 4] > 0.9 and retained[0, 0, 3, 0, 30] < 0.51


def test_guided_net_excludes_stray_light_from_outside_frame(kernels):
    scene = np.zeros((7, 48, 64), np.float32)
    scene[0, 20:28, 50:54] = 1
    views = FftProjector(kernels, (48, 64)).project(torch.from_numpy(scene))[..., :48].numpy()
    with create_runtime_model(GuidedNet(kernels, clear=True)) as model:
        assert (
            model.run(views, offset=0).sum()
            < 0.3 * run_richardson_lucy(30, views, FftProjector(kernels, (48, 48))).sum()
        )


def test_channel_shift_applies_integer_offsets():
    image = torch.arange(2 * 6 * 7.0).reshape(1, 2, 6, 7)
    shifted = ChannelShift(torch.tensor([1, 0]), torch.tensor([[2, -1], [0, 0]]))(image)
    assert torch.equal(shifted[0, 0, :4, 1:], image[0, 1, 2:, :-1]) and not shifted[0, 0, 4:].any()
    assert torch.equal(shifted[0, 1], image[0, 0])


def test_read_psf_sorts_files_by_number_and_recentres(kernels):
    eleven_views = np.concatenate([kernels, kernels, kernels[:1]]) * np.arange(1, 12, dtype="f4")[:, None, None, None]
    save_array(Path("combined.tif"), eleven_views)
    for number, view in enumerate(eleven_views, 1):
        save_array(Path(f"psf/psf_{number}.tif"), np.pad(view, [(0, 0), (9, 0), (0, 4)]))
    np.testing.assert_allclose(read_psf(Path("psf")).kernels, read_psf(Path("combined.tif")).kernels, atol=1e-7)
    Path("psf/psf_4.tif").unlink()
    with pytest.raises(JvsError, match="view 4 is missing"):
        read_psf(Path("psf"))


def test_measure_exposure_recovers_shot_gain_and_read_variance():
    rng = np.random.default_rng(0)
    photons = np.broadcast_to(np.linspace(0, 60, 200), (5, 200, 200))
    exposure = measure_exposure(2 * rng.poisson(photons) + rng.normal(0, 3, photons.shape))
    assert exposure.shot_gain == pytest.approx(2, rel=0.1) and exposure.read_variance == pytest.approx(9, rel=0.35)


@pytest.mark.parametrize(
    "settings",
    [{}, {"split": [3]}, {"fusion": "max"}, {"fusion": "learned"}, {"alignment": "psf"}, {"alignment": "none"}],
)
def test_v2v3d_branch_is_independent_of_its_target_views(kernels, settings):
    torch.manual_seed(0)
    network, views = V2v3dNet(kernels, 2, **settings), torch.rand(1, 5, 32, 64, requires_grad=True)
    frames = list_training_frames(ArrayVolume(views[0].detach().numpy()), 0)
    objective = PaperObjective(frames, Psf(kernels), network, torch.device("cpu"), LossWeights())
    for volume, target_indices in zip(network(views, return_branches=True), objective.target_views):
        has_gradient = torch.autograd.grad(volume.sum(), views, retain_graph=True)[0][0].flatten(1).any(1)
        assert (~has_gradient).nonzero().flatten().tolist() == target_indices
    objective.compute_loss(network, {"views": views, "background": torch.tensor(0.1)}).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_views_train_and_reconstruct_end_to_end(cli, kernels, few_checkpoints):
    save_array(Path("psf.tif"), kernels, (1e4, 5e3, 5e3))
    scene_args = ("--shape", 70, 90, "--offset", 100, "--photons", 200)
    cli("jvs-simulate", "lightfield", "-o", "s", "--psf", "psf.tif", *scene_args)
    cli("jvs-train", "lightfield", "s/views.tif", "--psf", "psf.tif", "-o", "run", "--steps", 40, "--width", 8)
    Path("psf.tif").unlink()
    Path("run/model.onnx").rename("lf.onnx")
    views, truth = read_array("s/views.tif"), read_array("s/truth.tif")
    Path("views").mkdir()
    tifffile.imwrite("views/series.tif", np.stack([views, 2 * views - 100, 0 * views + 100]).round().astype("u2"))
    output = cli("jvs-infer", "views", "--model", "lf.onnx", "-o", "volumes", "--preview", "--offset", 100)
    assert "offset 100" in output.err and "warning" not in output.err
    with open_volume(Path("volumes/series.tif")) as result:
        assert result.geometry.voxel_size == pytest.approx((1e4, 5e3, 5e3))
    first, brighter, dark = tifffile.imread("volumes/series.tif")
    with create_runtime_model(GuidedNet(kernels, width=8, clear=True)) as model:  # Untrained, it is Richardson-Lucy.
        untrained = model.run(views, offset=100)
    assert compute_psnr(first, truth) > compute_psnr(untrained, truth) + 1
    assert abs(first.mean() / truth.mean() - 1) < 0.1
    assert brighter.mean() == pytest.approx(2 * first.mean(), rel=0.02) and not dark.any()
    assert Path("volumes/series.tif.png").exists()

    output = cli("jvs-infer", "s/views.tif", "--model", "lf.onnx", "-o", "one.tif", "--precision", "fp32", "--json")
    offset = json.loads(output.out)["findings"]["offset"]
    assert offset == RunDirectory(Path("run")).read_config().settings["offset"] == pytest.approx(100, abs=0.3)
    with create_runtime_model(load_run(Path("run"))) as reference:
        assert compute_correlation(read_array("one.tif"), reference.run(views, offset=offset)) > 0.9999
    assert compute_correlation(Model.load("lf.onnx", tile=(5, 64, 64)).run(views), read_array("one.tif")) > 0.999
    scores = json.loads(cli("jvs-evaluate", "one.tif", "--truth", "s/truth.tif", "--json").out)
    assert scores["psnr"] > compute_psnr(untrained, truth) + 1
    save_array(Path("permuted.tif"), views[[1, 0, 4, 3, 2]])
    assert "do not fit the PSF" in cli("jvs-infer", "permuted.tif", "--model", "lf.onnx").err
    save_array(Path("four.tif"), views[:4])
    assert "4 views, but the model takes 5" in get_error_line(
        cli("jvs-infer", "four.tif", "--model", "lf.onnx", status=1)
    )
    assert "4 views, but the PSF has 5" in get_error_line(
        cli("jvs-train", "lightfield", "four.tif", "--psf", "run/psf.tif", "-o", "r", status=1)
    )
    pytest.importorskip("tensorrt_rtx")
    cli("jvs-export", "engine", "lf.onnx", "-o", "lf.engine")


def test_paper_preset_with_small_width_trains(cli, kernels, fast_training):
    save_array(Path("psf.tif"), kernels)
    cli("jvs-simulate", "lightfield", "-o", "s", "--psf", "psf.tif", "--shape", 64, 64)
    cli("jvs-train", "lightfield", "s/views.tif", "--psf", "psf.tif", "-o", "run", "--preset", "paper", "--width", 4,
        "--steps", 20, "--split", "0,3", "--fusion", "learned", "--rate", 1e-3, "--offset", 0)  # fmt: skip
    history = RunDirectory(Path("run")).load_checkpoint("last")[1]["history"]
    assert history[-1]["score"] < history[0]["score"] and load_run(Path("run")).view_subsets[0] == [0, 3]


@pytest.mark.parametrize("slice_count", [2, 3])
def test_psf_with_few_slices_trains(cli, kernels, no_ending, slice_count):
    tifffile.imwrite("psf.tif", kernels[:, 2 : 2 + slice_count], photometric="minisblack")
    views = np.random.default_rng(0).poisson(20, (len(kernels), 32, 32)).astype(np.float32)
    tifffile.imwrite("views.tif", views, photometric="minisblack")
    cli("jvs-train", "lightfield", "views.tif", "--psf", "psf.tif", "--offset", 0, "-o", "run", "--steps", 2)
    with create_runtime_model(load_run(Path("run"))) as model:
        result = model.run(views, offset=0)
    assert result.shape == (slice_count, 32, 32) and result.mean() > 0
