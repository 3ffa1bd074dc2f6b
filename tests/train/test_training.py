from pathlib import Path

import numpy as np
import pytest
import torch

from jvs.runtime import JvsError
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.devices import DistributedContext
from jvs.train.core.loop import run_training_loop
from jvs.train.core.network import Network
from jvs.train.core.objective import Objective
from jvs.train.core.optimiser import Schedule
from jvs.train.core.run_config import Budget, RunConfig
from jvs.train.core.run_directory import RunDirectory
from jvs.train.evaluate.metrics import compute_psnr
from jvs.train.registry import load_run
from jvs.train.tomogram import data
from jvs.train.tomogram.blindspot import PublishedBlindSpotObjective
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.networks import registry
from jvs.train.tomogram.networks.fast import FastNet
from tests.helpers import ROOT, get_error_line


class IdentityObjective(Objective):
    """Trains the identity function. At `fault_step`, `fault` is applied to the loss."""

    def __init__(self, fault_step=None, fault=None):
        self.fault_step, self.fault, self.step_count = fault_step, fault, 0

    def sample_batch(self, rng):
        return {"x": rng.standard_normal((1, 1, 16, 16, 16), np.float32)}

    def compute_loss(self, network, batch):
        self.step_count += 1
        loss = (network(batch["x"], torch.zeros(1, 4, 4, 4)) - batch["x"]).square().mean()
        return self.fault(loss) if self.step_count == self.fault_step else loss

    def validate(self, network):
        batch = {"x": torch.ones(1, 1, 8, 8, 8)}
        return float((network(batch["x"], torch.zeros(1, 4, 4, 4)) - 1).square().mean()), {"x": np.eye(4)}


def train_identity(name, objective, steps=4):
    torch.manual_seed(0)
    network, run = FastNet(8, 8, 1, 8), RunDirectory(Path(name))
    config = RunConfig(
        task="tomogram",
        method="identity",
        architecture=network.architecture,
        budget=Budget(steps=steps),
        schedule=Schedule(1e-2),
    )
    run_training_loop(network, objective, run, config, DistributedContext(torch.device("cpu")))
    return run


def test_resumed_run_equals_uninterrupted_run():
    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_identity("interrupted", IdentityObjective(3, raise_interrupt))
    expected, resumed = (
        train_identity(name, IdentityObjective()).load_checkpoint("last")[0]
        for name in ("uninterrupted", "interrupted")
    )
    assert expected["live.out.weight"].any() and all(torch.equal(expected[key], resumed[key]) for key in expected)


def test_nan_loss_stops_run_and_keeps_last_finite_checkpoint():
    with pytest.raises(JvsError, match="not finite"):
        train_identity("run", IdentityObjective(3, lambda loss: loss * np.nan))
    tensors, state = RunDirectory(Path("run")).load_checkpoint("last")
    assert state["step"] == 2 and all(tensor.isfinite().all() for tensor in tensors.values())


def test_training_stored_model_on_halves_of_unseen_specimen_improves_psnr(cli, write, fast_training):
    z, y, x = np.ogrid[:40, :48, :48]
    crystal = sum(np.cos(2 * np.pi * phase) for phase in ((x + y) / 9, (z - x) / 11, y / 7)).astype("f4")
    even, odd = crystal + 3 * np.random.default_rng(0).standard_normal((2, *crystal.shape), np.float32)
    noisy = (even + odd) / 2
    write("t_even.mrc", even), write("t_odd.mrc", odd), write("t.mrc", noisy)
    model_path = ROOT / "tests/stored/bundled-0.1.0/tomogram.onnx"
    cli("jvs-train", "tomogram", "t.mrc", "--init", model_path, "--rate", 1e-3, "--steps", 16, "-o", "run")
    with (
        create_runtime_model(registry.load_network(model_path)) as before,
        create_runtime_model(load_run(Path("run"))) as after,
    ):
        assert compute_psnr(after.run(noisy), crystal) > compute_psnr(before.run(noisy), crystal) + 0.7


def test_training_from_scratch_on_single_volume_improves_psnr(cli, write, sample, fast_training):
    clean, noisy = sample
    cli("jvs-train", "tomogram", write("a.mrc", noisy), "-o", "run", "--steps", 60, "--rate", 6e-3, "--init", "scratch")
    run = RunDirectory(Path("run"))
    assert run.load_checkpoint("best")[1]["score"] == min(
        row["score"] for row in run.load_checkpoint("last")[1]["history"]
    )
    with create_runtime_model(load_run(run.path)) as model:
        assert compute_psnr(model.run(noisy), clean) > compute_psnr(noisy, clean) + 3
    assert "--resume" in get_error_line(cli("jvs-train", "tomogram", "a.mrc", "-o", "run", status=1))


def test_auto_method_detects_halves_and_init_accepts_run_directory(cli, write, noisy, no_ending):
    noise = np.random.default_rng(0).normal(0, 0.3, noisy.shape).astype("f4")
    write("t_Vol.mrc", noisy), write("t_EVN_Vol.mrc", noisy + noise), write("t_ODD_Vol.mrc", noisy - noise)
    cli("jvs-train", "tomogram", "t_Vol.mrc", "-o", "first", "--steps", 1)
    first = RunDirectory(Path("first")).read_config()
    assert first.method == "halves" and Path(first.initial_weights.path).samefile(BUNDLED_DENOISING_MODEL)
    tiny = write("tiny.mrc", (1e-6 * noisy[:7]).astype("f4"))
    options = ("--method", "recorrupt", "--init", "first", "-o", "next", "--steps", 1)
    cli("jvs-train", "tomogram", "t_Vol.mrc", tiny, *options)
    assert RunDirectory(Path("next")).load_checkpoint("last")[1]["history"][-1]["loss"] > 0.1


class CroppingNet(Network):
    """Crops its input context, and multiplies by its auxiliary input."""

    architecture, halo, step, input_context, auxiliary_inputs = {}, 0, 4, 8, {"gain": (1, 1)}

    def forward(self, x, gain):
        return x[..., 8:-8, 8:-8, 8:-8] * gain[..., None, None, None]


def test_patches_follow_network_axes_input_context_and_auxiliary_inputs(monkeypatch, make_noise):
    params = PreprocessingParams(axes=(2, 0, 1), auxiliary_inputs={"gain": np.full((1, 1), 2, "f4")})
    monkeypatch.setattr(data, "estimate_params", lambda *_: params)
    volume, mask = make_noise((20, 30, 50)), np.zeros((20, 30, 50))
    mask[:8, :, 44:] = 1
    tomogram = Tomogram(ArrayVolume(volume), ArrayVolume(mask), CroppingNet(), 1)
    region, patch = tomogram.draw_patch((16, 16, 16), np.random.default_rng(0))
    assert np.array_equal(patch.noisy, volume.transpose(2, 0, 1)[region])
    assert np.array_equal(patch.valid_mask, mask.transpose(2, 0, 1)[region])
    objective = PublishedBlindSpotObjective([tomogram], CroppingNet(), "none", 0)
    batch = {name: torch.from_numpy(array) for name, array in objective.sample_batch(np.random.default_rng(0)).items()}
    _, target, weight, _ = objective.prepare_batch(batch).values()
    assert objective.compute_loss(CroppingNet(), batch) == objective.compute_error(2 * target, target, weight)
    padded = np.pad(volume.transpose(2, 0, 1), 12, "symmetric")
    context_patch = tomogram.read_padded_patch((slice(20, 36), slice(0, 16), slice(16, 30)), (16, 16, 16), 8, "reflect")
    assert np.array_equal(context_patch.noisy, padded[24:56, 4:36, 20:52])


def test_training_on_thin_volume_completes(cli, write, sample, fast_training):
    cli("jvs-train", "tomogram", write("a.mrc", sample[1][28:34]), "-o", "run", "--steps", 2)
    assert RunDirectory(Path("run")).load_checkpoint("last")[1]["step"] == 2


def test_remove_checkerboard_cancels_bias_pattern():
    network, inputs = FastNet(8, 8, 1, 8).requires_grad_(False), (torch.randn(1, 1, 8, 12, 16), torch.zeros(1, 4, 4, 4))
    network.out.bias.copy_(torch.arange(8.0))
    network.remove_checkerboard(network(*inputs)[0, 0])
    torch.testing.assert_close(network(*inputs), torch.full_like(inputs[0], 3.5))


def test_published_blindspot_training_lowers_score(cli, write, noisy, fast_training):
    options = ("--method", "blindspot", "--published", "-o", "run", "--steps", 2)
    cli("jvs-train", "tomogram", write("a.mrc", noisy), *options)
    run = RunDirectory(Path("run"))
    history = run.load_checkpoint("last")[1]["history"]
    assert history[-1]["score"] < history[0]["score"]
    assert (run.read_config().architecture["name"], run.read_config().settings["edge"]) == ("blindspot", "kirsch")


def test_draw_patch_respects_mask_and_excludes_fill_values(sample):
    volume, mask = np.pad(sample[1], [(0, 0), (0, 300), (0, 0)]), np.zeros((64, 460, 160))
    mask[:, 20:40, 100:120] = 1
    rng = np.random.default_rng(0)
    masked, unmasked = (Tomogram(ArrayVolume(volume), m, FastNet(), 4) for m in (ArrayVolume(mask), None))
    for _ in range(20):
        region, patch = masked.draw_patch((40,) * 3, rng)
        assert patch.valid_mask.any() and mask[region][patch.valid_mask].all()
        region, patch = unmasked.draw_patch((40,) * 3, rng)
        assert patch.valid_mask.any() and volume[region][patch.valid_mask].all()
    assert not any(unmasked.make_training_mask(region).any() for region in unmasked.validation_regions)


def test_tomogram_of_huge_volume_reads_only_small_regions():
    class SyntheticVolume(ArrayVolume):
        def read_into(self, region, out):
            assert out.size <= 64**3
            out[...] = np.random.default_rng(0).standard_normal(out.shape)

    volume = SyntheticVolume(np.broadcast_to(np.float32(0), (1200, 4096, 4096)))
    assert Tomogram(volume, None, FastNet(), 4).draw_patch((40,) * 3, np.random.default_rng(0))[1].noisy.std() > 0.9


def test_torchrun_with_two_processes_combines_gradients_and_finalises_once(cli, spawn, write, noisy, no_ending):
    arguments = ("tomogram", write("a.mrc", noisy), "--steps", 2, "--device", "cpu")
    launch = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "jvs.train")
    process = spawn("torchrun", *launch, *arguments, "-o", "two")
    stderr = process.communicate(timeout=240)[1]
    assert process.returncode == 0, stderr
    cli("jvs-train", *arguments, "-o", "one")
    (one, _), (two, state) = (RunDirectory(Path(name)).load_checkpoint("last") for name in ("one", "two"))
    # Rank 0 draws the same batches as a single process, so any difference comes from rank 1's gradient.
    assert state["step"] == 2 and any(not torch.equal(one[key], two[key]) for key in one if key.startswith("live"))
    assert stderr.count("Next: jvs-infer a.mrc --model two") == 1 and Path("two/model.onnx").exists()
