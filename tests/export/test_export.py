import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from scipy import ndimage
from torch import nn

from jvs.export import build_engine_file, export_module
from jvs.export.locality import measure_locality
from jvs.export.modules import write_run_model
from jvs.export.shuffles import rewrite_shuffles
from jvs.runtime import JvsError, Model
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, ModelFile
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.tomogram.task import PARAM_ESTIMATORS
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.network import Network
from jvs.train.core.optimiser import Schedule
from jvs.train.core.run_config import Budget, RunConfig
from jvs.train.core.run_directory import RunDirectory
from jvs.train.lightfield.networks.v2v3d import V2v3dNet
from jvs.train.lightfield.optics import Microscope, compute_wave_psf
from jvs.train.lightfield.psf import centre_kernels
from jvs.train.registry import load_run
from jvs.train.tomogram.networks import registry
from jvs.train.tomogram.networks.blindspot import BlindSpotNet
from jvs.train.tomogram.networks.fast import FastNet
from tests.helpers import ROOT, STORED_MODEL, compute_max_error, get_error_line, list_relative_paths


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def read_operator_types(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def assert_engine_builds(path, tile):
    Model.load(path, backend="torch", device="cpu").close()  # loading checks parity with OpenVINO
    pytest.importorskip("tensorrt_rtx")
    build_engine_file(path, "built.engine", tile=tile)
    file = ModelFile.read(Path("built.engine"))
    assert len(file.engine.plan) > 1000 and file.metadata == ModelFile.read(Path(path)).metadata


def test_export_cli_for_run_writes_portable_onnx_and_engine(cli, write, noisy, no_ending):
    cli("jvs-train", "tomogram", write("a.mrc", noisy, 12.0), "-o", "run", "--steps", 1, "--init", STORED_MODEL)
    cli("jvs-export", "onnx", "run", "-o", "m.onnx")
    description = json.loads(cli("jvs-export", "inspect", "m.onnx").out)
    assert (description["precision"], description["voxel_size"], description["halo"]) == ("fp16", [12] * 3, [20] * 3)
    assert description["provenance"]["inputs"] == [[RunDirectory(Path("run")).read_config().inputs[0].files[0].digest]]
    assert {"Reshape", "Transpose"} <= set(description["operators"])
    assert not {"ConvTranspose", "Resize", "DepthToSpace"} & set(description["operators"])
    assert str(ROOT).encode() not in Path("m.onnx").read_bytes() and b".py" not in Path("m.onnx").read_bytes()[:9000]
    with create_runtime_model(load_run(Path("run"))) as reference:
        assert compute_max_error(Model.load("m.onnx", precision="fp32").run(noisy), reference.run(noisy)) < 0.02
    assert "--overwrite" in get_error_line(cli("jvs-export", "onnx", "run", "-o", "m.onnx", status=1))
    assert "not a run directory" in get_error_line(cli("jvs-export", "onnx", ".", "-o", "x.onnx", status=1))
    pytest.importorskip("tensorrt_rtx")
    cli("jvs-export", "engine", "m.onnx", "-o", "m.engine", "--tile", 66, 128, 128)
    assert json.loads(cli("jvs-export", "inspect", "m.engine").out)["engine"]["tile"] == [64, 128, 128]
    assert "2³¹" in get_error_line(cli("jvs-export", "engine", "m.onnx", "-o", "x", "--tile", 999, 999, 999, status=1))


def test_export_of_fine_tuned_run_reuses_bundled_graph(cli, noisy, model, monkeypatch):
    monkeypatch.setattr("jvs.export.modules.trace_module", lambda *_: pytest.fail("trace_module was called"))
    network, run = registry.load_network(BUNDLED_DENOISING_MODEL), RunDirectory(Path("run"))
    config = RunConfig(
        task="tomogram", method="m", architecture=network.architecture, budget=Budget(steps=1), schedule=Schedule(1)
    )
    with run.lock_for_training(config, False, {}):
        for name in ("start", "best"):
            run.save_checkpoint(name, network.state_dict(), {})
        write_run_model(run)
        assert run.model_file.read_bytes() == BUNDLED_DENOISING_MODEL.read_bytes()
        for weight in network.requires_grad_(False).parameters():
            weight += 0.2 * weight.std() * torch.randn_like(weight)
        run.save_checkpoint("best", network.state_dict(), {})
    write_run_model(run)
    result = Model.load("run", precision="fp32").run(noisy)
    with create_runtime_model(network) as reference:
        assert compute_max_error(result, reference.run(noisy)) < 0.01 < compute_max_error(result, model.run(noisy)) / 10
    torch.testing.assert_close(
        registry.load_network(run.model_file).state_dict(), network.state_dict(), atol=1e-4, rtol=1e-3
    )
    cli("jvs-export", "onnx", "run", "-o", "m.onnx")
    assert Path("m.onnx").read_bytes() == run.model_file.read_bytes()
    assert "--overwrite" in get_error_line(cli("jvs-export", "onnx", "run", "-o", "m.onnx", status=1))


def test_bundled_model_loaded_as_network_has_nonzero_weights():
    assert registry.load_network(BUNDLED_DENOISING_MODEL).trunk.out.weight.any()


@pytest.mark.parametrize(
    "factory", [lambda: FastNet(8, 8, 3, 8), lambda: FastNet(8, 8, 1, 8, 4), lambda: BlindSpotNet(2)]
)
def test_measure_locality_of_built_in_network_matches_declared_halo(factory):
    network = factory()
    nn.init.normal_(list(network.parameters())[-2])
    module = (lambda x: network(x, torch.zeros(1, 4, 4, 4))) if network.auxiliary_inputs else network
    assert measure_locality(module) == ((network.halo,) * 3, (network.step,) * 3)


def test_blindspot_network_after_export_tiles_exactly_and_builds(sample):
    network, volume = BlindSpotNet(), sample[1][:20, :90, :30]
    export_module(network, "m.onnx")
    untiled, tiled = (Model.load("m.onnx", precision="fp32", tile=tile).run(volume) for tile in (None, (63, 63, 63)))
    assert compute_max_error(tiled, untiled) < 1e-3
    with create_runtime_model(registry.load_network(Path("m.onnx"))) as reference:
        assert compute_max_error(untiled, reference.run(volume)) < 1e-3
    assert_engine_builds("m.onnx", (108, 108, 108))


def test_v2v3d_network_at_full_size_exports_and_builds(monkeypatch):
    monkeypatch.setattr("jvs.export.modules.check_seams", lambda *_: None)  # takes nearly a minute at this size
    network = V2v3dNet(centre_kernels(compute_wave_psf(Microscope())))
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(53_899_806, rel=1e-3)
    assert [decoder.stem[0][0].in_channels for decoder in network.decoders] == [1092, 936]
    assert export_module(network, "m.onnx").get_result_shape((13, 64, 96)) == (39, 64, 96)
    assert_engine_builds("m.onnx", (13, 384, 384))


def test_export_module_for_plain_module_measures_halo_and_step(noisy):
    module = nn.Sequential(
        nn.Conv3d(1, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d(2),
        nn.Conv3d(4, 4, 3, padding=1), nn.ConvTranspose3d(4, 1, 2, 2),
    )  # fmt: skip
    metadata = export_module(module, "m.onnx", precision="fp32", normalise=False)
    assert (metadata.halo, metadata.step) == ((4,) * 3, (2,) * 3) and module.training
    expected = module.eval()(torch.from_numpy(noisy)[None, None])[0, 0].detach().numpy()
    assert compute_max_error(Model.load("m.onnx", tile=(16, 20, 22)).run(noisy), expected) < 1e-4


def test_export_module_with_pixel_shuffles_emits_no_shuffle_operators():
    export_module(
        nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 20, 3, padding=1), nn.PixelShuffle(2)), "m.onnx", views=3
    )
    assert not {"DepthToSpace", "SpaceToDepth"} & read_operator_types("m.onnx")
    assert Model.load("m.onnx").run(np.random.default_rng(0).random((3, 21, 30))).shape == (5, 21, 30)
    assert_engine_builds("m.onnx", (3, 64, 64))


@pytest.mark.parametrize("operator, mode", [("SpaceToDepth", None), ("DepthToSpace", "DCR"), ("DepthToSpace", "CRD")])
def test_rewrite_shuffles_for_each_mode_preserves_output(operator, mode):
    io_infos = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    shuffle_node = helper.make_node(operator, ["x"], ["y"], blocksize=3, mode=mode)
    model = helper.make_model(helper.make_graph([shuffle_node], "g", *io_infos))
    inputs = {"x": np.random.default_rng(0).random((2, 18, 6, 9), np.float32)}
    expected = ReferenceEvaluator(model).run(None, inputs)
    rewrite_shuffles(model)
    assert operator not in {node.op_type for node in model.graph.node}
    assert np.array_equal(ReferenceEvaluator(model).run(None, inputs), expected)


class OverflowingModule(nn.Module):
    def forward(self, x):
        return (x * 1e4) / 1e4


@pytest.mark.parametrize(
    "module, message",
    [
        (OverflowingModule(), "overflow"),
        (nn.Sequential(nn.Conv3d(1, 2, 1), nn.GroupNorm(1, 2), nn.Conv3d(2, 1, 1)), "not local"),
        (nn.Conv3d(1, 1, 3), "as large as its input"),
        (nn.Conv3d(1, 2, 1), "maps shape .* expected"),
    ],
)
def test_export_module_with_invalid_module_raises_and_writes_nothing(module, message):
    with pytest.raises(JvsError, match=message):
        export_module(module, "m.onnx")
    assert list_relative_paths() == []


class GatedModule(nn.Module):
    """NaN does not propagate through the comparison, so a NaN probe alone would not measure the halo."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(1, 4, 5, padding=2), nn.Conv3d(4, 1, 3, padding=1)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(torch.where(hidden > 0, hidden, 0))


def test_export_module_with_comparison_measures_full_halo(noisy):
    assert export_module(GatedModule(), "m.onnx", precision="fp32").halo == (3, 3, 3)
    assert compute_max_error(Model.load("m.onnx", tile=(12, 20, 20)).run(noisy), Model.load("m.onnx").run(noisy)) < 1e-4


@pytest.mark.parametrize("halo, step", [(7, 4), (12, 2)])
def test_export_module_with_wrong_halo_or_step_raises(halo, step):
    network = FastNet(8, 8, 1, 8)
    nn.init.normal_(network.out.weight)
    network.halo, network.step = halo, step
    with pytest.raises(JvsError, match=r"tiled output differs|fails on"):
        export_module(network, "m.onnx")
    assert list_relative_paths() == []


class PrefilterNetwork(Network):
    """Filters with a per-volume kernel, crops its input context, and then applies a convolutional network."""

    halo, step, input_context, normalisation = 1, 2, 4, "filtered"

    def __init__(self):
        super().__init__()
        self.auxiliary_inputs = {"taps": (1, 1, 9, 1, 1), "level": (1,)}
        self.body = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 1, 1))
        self.architecture = {"name": "filtered"}

    def forward(self, x, taps, level):
        filtered_input = nn.functional.conv3d(x, taps)
        return self.body(filtered_input[..., 4:-4, 4:-4] / level)


def test_export_with_context_and_auxiliary_inputs_runs_on_each_backend(monkeypatch, noisy):
    taps = np.hanning(11)[1:-1] / 5
    auxiliary_inputs = {"level": np.array([2.0]), "taps": taps.reshape(1, 1, 9, 1, 1)}
    monkeypatch.setitem(PARAM_ESTIMATORS, "filtered", lambda *_: PreprocessingParams(auxiliary_inputs=auxiliary_inputs))
    network = PrefilterNetwork()
    metadata = export_module(network, "m.onnx")
    assert metadata.input_context == (4, 4, 4) and list(metadata.auxiliary_inputs) == ["taps", "level"]
    assert (
        16 <= metadata.peak_activations_per_voxel <= 20
        and metadata.context_activations_per_voxel <= 2
        and 8 <= round(metadata.max_tensor_elements_per_voxel) <= 9
    )
    filtered_input = ndimage.correlate1d(noisy, taps, axis=0, mode="reflect") / 2
    expected = network.body(torch.from_numpy(filtered_input)[None, None])[0, 0].detach().numpy()
    for backend in ["openvino", "onnxruntime"] if find_spec("onnxruntime") else ["openvino"]:
        with Model.load("m.onnx", backend=backend, device="cpu", precision="fp32", tile=(10, 20, 48)) as model:
            assert compute_max_error(model.run(noisy), expected) < 0.02
    assert_engine_builds("m.onnx", (32, 32, 32))


def test_export_module_with_unsupplied_auxiliary_input_names_it():
    network = PrefilterNetwork()
    network.normalisation = "zscore"
    with pytest.raises(JvsError, match="takes taps"):
        export_module(network, "m.onnx")
