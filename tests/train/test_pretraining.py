import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from jvs.export.seams import check_seams
from jvs.runtime import JvsError
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.settings import Options
from jvs.runtime.tasks import get_task
from jvs.runtime.tasks.tomogram.whitened_params import estimate_whitened_params
from jvs.runtime.volumes.base import ArrayVolume
from jvs.train.core.backend import create_model_metadata, create_runtime_model
from jvs.train.core.shuffle import depth_to_space
from jvs.train.evaluate.metrics import compute_correlation
from jvs.train.registry import load_run
from jvs.train.tomogram.networks import registry
from jvs.train.tomogram.networks.large import LargeNet
from jvs.train.tomogram.networks.whitened import WhitenedNet
from jvs.train.tomogram.pretraining.examples import make_example
from jvs.train.tomogram.pretraining.molecules import MoleculeSet
from jvs.train.tomogram.pretraining.objective import DualOutputNet, SupervisedObjective
from jvs.train.tomogram.pretraining.sample_pool import ExampleSource, SamplePool
from jvs.train.tomogram.pretraining.tomograms import SimulatedTomogram
from jvs.train.tomogram.simulator.library import ATOM_VOLUME, make_synthetic_molecules
from jvs.train.tomogram.simulator.random_complexes import create_complex
from tests.helpers import ROOT, compute_max_error, read_array


def test_backbone_input_in_graph_matches_training_example():
    rng = np.random.default_rng(0)
    density = ndimage.gaussian_filter(rng.standard_normal((64, 64, 64), "f4"), 3, mode="wrap")
    noisy = (20 * density + rng.standard_normal(density.shape, "f4")) * np.linspace(0.6, 1.6, 64, dtype="f4")
    training_input = make_example(SimulatedTomogram(noisy, density, density, 1.0), rng).volumes[0].astype("f4")

    params = estimate_whitened_params(ArrayVolume(noisy), Options(contrast="bright"))
    network, backbone_inputs = WhitenedNet(factored=True, local_gain=True), []
    network.trunk.register_forward_pre_hook(lambda _, inputs: backbone_inputs.append(depth_to_space(inputs[0], 2)))
    volume = torch.from_numpy(np.pad(params.normalise(noisy), network.input_context, mode="symmetric"))[None, None]
    network(volume, *(torch.from_numpy(params.auxiliary_inputs[name]) for name in network.auxiliary_inputs))
    assert np.std(backbone_inputs[0][0, 0].numpy() - training_input) < 0.03 * training_input.std()


def test_stored_unfactored_model_loads_and_reproduces_output():
    model_path = ROOT / "tests/stored/format2/whitened.onnx"
    with create_runtime_model(registry.load_network(model_path)) as model:
        result = model.run(read_array(ROOT / "tests/stored/format1/tomogram.mrc"))
    assert compute_max_error(result[::2, ::2, ::2], np.load(model_path.with_suffix(".npy"))) < 2e-3


def test_supervised_objective_with_worker_examples_scores_bundled_weights_well(monkeypatch):
    monkeypatch.setattr("jvs.train.tomogram.pretraining.sample_pool.INITIAL_EXAMPLE_COUNT", 2)
    monkeypatch.setattr("jvs.train.tomogram.pretraining.objective.VALIDATION_SCENE_COUNT", 2)
    source = ExampleSource(MoleculeSet(make_synthetic_molecules(np.random.default_rng(0))), 48, worker_count=1)
    objective = SupervisedObjective(source, SamplePool(source, [5], torch.device("cpu")), batch_size=2)
    batch = objective.sample_batch(np.random.default_rng(0))
    assert batch["whitened"].shape == (2, 1, 50, 50, 50) and batch["targets"].shape == (2, 2, 48, 48, 48)
    assert compute_correlation(batch["whitened"][:, 0, 1:-1, 1:-1, 1:-1].numpy(), batch["targets"][:, 0].numpy()) > 0.1

    network = DualOutputNet(WhitenedNet(factored=True, local_gain=True)).requires_grad_(False)
    untrained_score = objective.validate(network)[0]
    network.load_state_dict(registry.load_network(BUNDLED_DENOISING_MODEL).state_dict())
    assert objective.validate(network)[0] < -1.5 < untrained_score


def test_pretrain_command_writes_denoising_and_restoration_runs():
    setup = "from jvs.train.tomogram.pretraining import objective, sample_pool; "
    setup += "sample_pool.INITIAL_EXAMPLE_COUNT = objective.VALIDATION_SCENE_COUNT = 1; "
    command = f"{setup} import runpy; runpy.run_module('jvs.train.tomogram.pretrain', run_name='__main__')"
    subprocess.run(
        [sys.executable, "-c", command, "run", "--steps", "2", "--init", BUNDLED_DENOISING_MODEL], check=True
    )
    denoiser, restorer = load_run(Path("run")), load_run(Path("run/restore"))
    assert (denoiser.restores, restorer.restores) == (False, True)
    assert torch.equal(denoiser.trunk.out.weight, restorer.trunk.out.weight)


def test_fine_tuning_of_restoration_model_is_rejected(cli, write, noisy):
    write("a.mrc", noisy)
    result = cli(
        "jvs-train",
        "tomogram",
        "a.mrc",
        "-o",
        "run",
        "--init",
        BUNDLED_DENOISING_MODEL.with_name("restore.onnx"),
        status=2,
    )
    assert "restores" in result.err


PROTEINS = make_synthetic_molecules(np.random.default_rng(0))[1:]


@given(st.integers(0, 2**32), st.floats(80e3, 380e3))
def test_random_complex_is_centred_and_has_requested_mass(seed, atom_count):
    molecule = create_complex(PROTEINS, atom_count, np.random.default_rng(seed))
    assert 0.99 * atom_count <= molecule.volume / ATOM_VOLUME < 20 * atom_count
    assert np.abs(molecule.blobs[:, :3].mean(0)).max() < 0.1 and 50 < molecule.radius < 600


def test_excluded_molecule_never_appears_and_ribosome_dominates_many_scenes():
    rng = np.random.default_rng(0)
    beads = {
        name: np.c_[rng.normal(0, 40, (count, 3)), np.full(count, 50.0)]
        for name, count in (("a", 301), ("b", 201), ("c", 101))
    }
    np.savez("one.npz", a=beads["a"], b=beads["b"])
    np.savez("two.npz", c=beads["c"])
    paths = [Path("one.npz"), Path("two.npz")]
    molecules = MoleculeSet.read_files(paths, excluded=["a"], ribosome_names=["c"])
    assert [len(molecule.blobs) for molecule in molecules.molecules] == [201, 101]
    libraries = molecules.generate_libraries(rng)
    assert 10 < sum(next(libraries)[0] is molecules.ribosomes[0] for _ in range(40)) < 30
    with pytest.raises(JvsError, match="no molecule named d"):
        MoleculeSet.read_files(paths, excluded=["d"], ribosome_names=[])


@pytest.mark.parametrize("restores", [False, True])
def test_large_network_tiles_exactly_with_its_declared_halo(restores):
    torch.manual_seed(0)
    network = LargeNet(restores).eval()
    check_seams(network, get_task(create_model_metadata(network)), tolerance=1e-5)
