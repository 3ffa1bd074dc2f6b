"""jvs-evaluate's detection of reference files and of noise leakage."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import mrcfile
import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from jvs.runtime import denoise_file
from jvs.runtime.models.checksum import compute_model_checksum
from jvs.runtime.models.file import METADATA_KEY, ModelFile
from jvs.runtime.volumes.base import ArrayVolume
from jvs.runtime.volumes.content_hash import hash_volume_content
from tests.helpers import create_function_model, get_error_line, read_array, write_context_model

HALVES = ("--even", "t_even.mrc", "--odd", "t_odd.mrc")
RAW, EVEN, ODD, PAIR = "raw halves, e/o", "result against raw even", "result against raw odd", "denoised halves, e/o"


@pytest.fixture(autouse=True)
def _input_volumes(write):
    signal, *noises = np.random.default_rng(0).standard_normal((4, 32, 40, 40), np.float32)
    truth = 8 * gaussian_filter(signal, 2)
    even, odd, other = (truth + noise for noise in noises)
    for name, volume in {"t_even": even, "t_odd": odd, "t": (even + odd) / 2, "truth": truth, "other": other}.items():
        write(f"{name}.mrc", volume)


def blur_volume(volume):
    return gaussian_filter(volume, 1)


def create_model(*groups, recorded=True):
    """Return a blurring model, and write model.onnx, whose metadata lists `groups` of files as training inputs."""
    inputs = [
        [hash_volume_content(ArrayVolume(read_array(f"{name}.mrc"))) for name in group.split()] for group in groups
    ]
    metadata = replace(
        ModelFile.read(write_context_model()).metadata, provenance={"inputs": inputs} if recorded else {}
    )
    metadata = replace(metadata, checksum=compute_model_checksum(Path("margin.onnx").read_bytes(), metadata.to_json()))
    graph = onnx.load("margin.onnx")
    onnx.helper.set_model_props(graph, {METADATA_KEY: metadata.to_json()})
    onnx.save(graph, "model.onnx")
    model = create_function_model(blur_volume, halo=4)
    model.metadata = replace(model.metadata, provenance=metadata.provenance, checksum=metadata.checksum)
    return model


@pytest.fixture
def run_evaluate(cli):
    def run_evaluate(*arguments):
        metrics = json.loads(cli("jvs-evaluate", *arguments, "--json", "--no-null-test").out)
        assert not set(metrics["withheld"]) & {*metrics, *metrics.get("fsc", ())}
        return metrics

    return run_evaluate


@pytest.mark.parametrize("suffix", ["mrc", "tif", "zarr"])
def test_result_of_one_half_is_compared_only_with_other_half(run_evaluate, suffix):
    denoise_file("t_odd.mrc", f"r.{suffix}", model=create_model())
    metrics = run_evaluate(f"r.{suffix}")
    assert set(metrics["fsc"]) == {RAW, EVEN} and set(metrics["withheld"]) == {ODD, "correlation_with_odd"}
    assert metrics["correlation_with_even"] > metrics["correlation_of_halves"]

    Path("t_odd.mrc").rename("a.mrc"), Path("t_even.mrc").rename("b.mrc"), Path(f"r.{suffix}").rename(f"c.{suffix}")
    renamed = run_evaluate(f"c.{suffix}", "--even", "a.mrc", "--odd", "b.mrc")
    assert set(renamed["fsc"]) == {RAW, ODD} and not renamed["notes"]


@pytest.mark.parametrize(
    "source, odd, reason", [("t_even.mrc", "t_odd.mrc", "from both"), ("t.mrc", None, "full tomo")]
)
def test_result_of_both_halves_omits_metrics_and_suggests_valid_command(cli, run_evaluate, source, odd, reason):
    metrics = run_evaluate(denoise_file(source, odd=odd, model=create_model()).output)
    assert set(metrics["fsc"]) == {RAW} and reason in metrics["withheld"][EVEN] == metrics["withheld"][ODD]
    if odd:
        infer, evaluate = map(shlex.split, metrics["withheld"][ODD].split("alone: ")[1].split(" && "))
        cli(*infer)
        assert f"FSC, {ODD}" in cli(*evaluate).out


@pytest.mark.parametrize(
    "groups, reason_without_model, reason_with_model",
    [
        (["t_even"], None, None),
        (["t_even t_odd"], "trained on both", "trained on both"),
        (["t_even", "t_odd"], "--model", "on the odd half"),
        (["t"], "--model", "on the full tomogram"),
        (["other"], "--model", None),
    ],
)
def test_half_in_training_inputs_omits_its_metrics(run_evaluate, groups, reason_without_model, reason_with_model):
    denoise_file("t_even.mrc", "r.mrc", model=create_model(*groups))
    for arguments, reason in (((), reason_without_model), (("--model", "."), reason_with_model)):
        metrics = run_evaluate("r.mrc", *arguments)
        assert reason in metrics["withheld"][ODD] if reason else ODD in metrics["fsc"]


def test_missing_full_tomogram_omits_metrics_until_noisy_is_given(cli, run_evaluate):
    denoise_file("t_even.mrc", "r.mrc", model=create_model("other"))
    Path("t.mrc").rename("full.mrc")
    assert "--noisy" in run_evaluate("r.mrc", "--model", ".")["withheld"][ODD]
    assert ODD in run_evaluate("r.mrc", *HALVES, "--model", ".", "--noisy", "full.mrc")["fsc"]
    assert "not produced by" in get_error_line(cli("jvs-evaluate", "r.mrc", "--model", "margin.onnx", status=1))


@pytest.mark.parametrize(
    "model_factory, second, reason",
    [
        (create_model, "t_odd.mrc", None),
        (create_model, "t_even.mrc", "same half"),
        (lambda: create_model("t_even t_odd"), "t_odd.mrc", "trained on both"),
        (lambda: create_model(recorded=False), "t_odd.mrc", "not recorded"),
    ],
)
def test_denoised_halves_are_compared_only_without_leakage(run_evaluate, model_factory, second, reason):
    denoise_file("t_even.mrc", "r.mrc", model=model_factory()), denoise_file(second, "s.mrc", model=model_factory())
    metrics = run_evaluate("r.mrc", "--odd-result", "s.mrc")
    assert reason in metrics["withheld"][PAIR] if reason else PAIR in metrics["fsc"]


@pytest.mark.parametrize("odd_fraction, curves", [(0, {RAW, ODD}), (0.25, {RAW}), (0.5, {RAW}), (1, {RAW, EVEN})])
def test_untagged_result_has_source_half_inferred_from_data(run_evaluate, write, odd_fraction, curves):
    write(
        "r.mrc",
        50 * blur_volume((1 - odd_fraction) * read_array("t_even.mrc") + odd_fraction * read_array("t_odd.mrc")) + 7,
    )
    metrics = run_evaluate("r.mrc", "--noisy", "t.mrc")
    assert set(metrics["fsc"]) == curves and ("not recorded" in metrics["notes"][-1]) == (len(curves) > 1)


def test_provenance_tag_of_modified_result_is_ignored(run_evaluate):
    denoise_file("t_even.mrc", "r.mrc", model=create_model())
    with mrcfile.open("r.mrc", "r+") as result:
        result.data[...] += blur_volume(read_array("t_odd.mrc"))
    assert set(run_evaluate("r.mrc")["fsc"]) == {RAW}


@pytest.mark.parametrize(
    "odd, reason", [("copy.mrc", "correlate at every"), ("t.mrc", "correlate at every"), ("s.mrc", "result")]
)
def test_halves_with_shared_noise_omit_metrics(run_evaluate, odd, reason):
    shutil.copy("t_even.mrc", "copy.mrc"), denoise_file("t_odd.mrc", "s.mrc", model=create_model())
    metrics = run_evaluate("truth.mrc", "--even", "t_even.mrc", "--odd", odd)
    assert "fsc" not in metrics and reason in metrics["withheld"]["correlation_of_halves"]


def test_truth_with_shared_noise_omits_metrics(run_evaluate):
    (
        denoise_file("t_even.mrc", "r.mrc", model=create_model()),
        denoise_file("t_even.mrc", "s.mrc", model=create_function_model()),
    )
    for truth in ("r.mrc", "s.mrc", "t_even.mrc", "t.mrc"):
        assert truth in run_evaluate("r.mrc", "--truth", truth)["withheld"]["psnr"]
    metrics = run_evaluate("r.mrc", "--truth", "truth.mrc")
    assert metrics["psnr"] > metrics["noisy_psnr"] + 3


def test_halves_in_even_and_odd_directories_are_detected(run_evaluate):
    for half in ("even", "odd"):
        Path("warp", half).mkdir(parents=True), Path(f"t_{half}.mrc").rename(f"warp/{half}/x.mrc")
    denoise_file("warp/even/x.mrc", "r.mrc", model=create_model())
    assert set(run_evaluate("r.mrc", "--noisy", "warp/even/x.mrc")["fsc"]) == {RAW, ODD}


def test_report_needs_only_result_and_input(cli, write):
    denoise_file("other.mrc", "out/r.mrc", model=create_model())
    assert not cli("jvs-evaluate", "out/r.mrc", "--report", "r.png").out
    with Image.open("r.png") as image:
        assert np.asarray(image).std() > 10
    write("other.mrc", read_array("t.mrc"))  # no longer the result's input
    assert "--noisy" in get_error_line(cli("jvs-evaluate", "out/r.mrc", "--report", "r.png", status=2))
