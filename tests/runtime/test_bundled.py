"""The bundled models, on simulated volumes with the artefacts and edge cases of real tomograms."""

import json
import logging

import mrcfile
import numpy as np
import pytest
from scipy import fft, ndimage

from jvs.runtime import JvsError, Model, denoise_file
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL
from jvs.train.evaluate.metrics import compute_correlation
from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.tilt_series import TiltSeries
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram
from tests.helpers import ROOT, assert_valid_mrc, compute_max_error, get_error_line, read_array

BUNDLED_0_1_0 = ROOT / "tests/stored/bundled-0.1.0/tomogram.onnx"


@pytest.fixture(scope="module")
def restorer():
    with Model.load(restore=True, precision="fp32", device="cpu") as model:
        yield model


@pytest.fixture(scope="module")
def phantom():
    return simulate_tomogram(SimulationConfig((64, 80, 96), dark=True), 300)


@pytest.fixture(scope="module")
def baseline_error(model, phantom):
    return model.run(phantom["noisy"]) - phantom["truth"]


def compute_gain_db(error, reference_error):
    return 10 * np.log10(np.mean(reference_error**2) / np.mean(error**2))


def compute_best_gaussian_correlation(noisy, target):
    return max(compute_correlation(ndimage.gaussian_filter(noisy, sigma), target) for sigma in (1, 1.5, 2, 2.5, 3))


def extract_wedge(volume):
    spectrum = fft.rfftn(volume - volume.mean())
    kz, kx = np.abs(fft.fftfreq(len(volume)))[:, None, None], fft.rfftfreq(volume.shape[2])
    return fft.irfftn(spectrum * ((kz > 2.75 * kx) & (kz > 0.05)), volume.shape)


def test_bundled_models_total_at_most_four_megabytes():
    assert BUNDLED_DENOISING_MODEL.stat().st_size + BUNDLED_RESTORATION_MODEL.stat().st_size <= 4e6


def test_denoiser_preserves_units_and_wedge_and_restorer_fills_wedge(restorer, phantom, baseline_error):
    denoised, restored = baseline_error + phantom["truth"], restorer.run(phantom["noisy"])
    assert (
        compute_correlation(denoised, phantom["truth"])
        > compute_best_gaussian_correlation(phantom["noisy"], phantom["truth"]) + 0.05
    )
    assert np.polyfit(denoised.ravel(), phantom["truth"].ravel(), 1)[0] == pytest.approx(1, abs=0.15)
    assert abs(baseline_error.mean()) < 0.05 * phantom["truth"].std()
    assert extract_wedge(denoised).std() < 0.4 * extract_wedge(restored).std()
    assert compute_correlation(extract_wedge(restored), extract_wedge(phantom["object"])) > 0.4
    assert compute_correlation(restored, phantom["object"]) > compute_correlation(denoised, phantom["object"]) + 0.03


def test_restorer_on_cytoplasm_outperforms_gaussian_for_ramp_and_sirt(restorer):
    results = []
    for filter_name in ("ramp", "sirt"):
        imaging = ImagingConfig(filter=filter_name, defocus=3, dose=120)
        volumes = simulate_tomogram(
            SimulationConfig((96, 64, 96), contents=CytoplasmConfig(beads=0), imaging=imaging), 301
        )
        results.append(restorer.run(volumes["noisy"]))
        assert (
            compute_correlation(results[-1], volumes["object"])
            > compute_best_gaussian_correlation(volumes["noisy"], volumes["object"]) + 0.05
        )
    assert compute_correlation(*results) > 0.95


@pytest.mark.parametrize("artefact", ["gradient", "bar", "bubble"])
def test_denoiser_with_background_artefact_preserves_it_and_accuracy(model, phantom, baseline_error, artefact):
    z, y, x = np.indices(baseline_error.shape)
    background = {
        "gradient": 3 * np.sin((x - 48) / 40 + y / 200),
        "bar": -7.0 * (x > 84),
        "bubble": 10.0 * (np.sqrt((z - 20) ** 2 + (y - 30) ** 2 + (x - 60) ** 2) < 6),
    }[artefact] * phantom["noisy"].std()
    error = model.run(phantom["noisy"] + background) - background - phantom["truth"]
    scoring_mask = ~ndimage.maximum_filter(background != 0, 25) | (artefact == "gradient")
    assert compute_gain_db(error[scoring_mask], baseline_error[scoring_mask]) > -0.3
    assert compute_gain_db(error, phantom["noisy"] - phantom["truth"]) > 3


@pytest.mark.parametrize(
    "order, beam_axis, tilt_axis", [((0, 1, 2), "z", "y"), ((1, 0, 2), "y", "z"), ((2, 0, 1), "y", "x")]
)
def test_contrast_and_axes_by_default_are_detected_and_reported(
    cli, write, phantom, baseline_error, order, beam_axis, tilt_axis
):
    write("a.mrc", np.ascontiguousarray(phantom["noisy"].transpose(order)))
    captured = cli("jvs-infer", "a.mrc", "--json")
    expected = {"contrast": "dark", "beam_axis": beam_axis, "tilt_axis": tilt_axis, "specimen": 1}
    assert json.loads(captured.out)["findings"] == expected
    assert f"contrast dark, beam axis {beam_axis}, tilt axis {tilt_axis}" in captured.err
    assert compute_gain_db(read_array("a_denoised.mrc") - phantom["truth"].transpose(order), baseline_error) > -0.3


def test_contrast_and_axis_options_override_detection(cli, write, model, phantom, baseline_error):
    write("a.mrc", phantom["noisy"])
    captured = cli("jvs-infer", "a.mrc", "--json", "--contrast", "bright", "--tilt-axis", "x")
    estimates = json.loads(captured.out)["findings"]
    assert (estimates["contrast"], estimates["beam_axis"], estimates["tilt_axis"]) == ("bright", "z", "x")
    overridden = model.run(phantom["noisy"], contrast="bright", tilt_axis="x")
    assert compute_correlation(overridden, read_array("a_denoised.mrc")) > 0.999
    assert compute_gain_db(overridden - phantom["truth"], baseline_error) < -0.5
    assert "both" in get_error_line(cli("jvs-infer", "a.mrc", "--beam-axis", "x", "--tilt-axis", "x", status=2))
    assert "axes" in get_error_line(cli("jvs-infer", "a.mrc", "--model", BUNDLED_0_1_0, "--tilt-axis", "x", status=2))
    with pytest.raises(JvsError, match="contrast"):
        model.run(phantom["noisy"], contrast="black")


@pytest.mark.parametrize("seed", range(4))
def test_models_on_pure_noise_return_wide_blur_and_warn(model, restorer, seed, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jvs"), "propagate", True)
    rng = np.random.default_rng(seed)
    series = TiltSeries(np.zeros((48, 64, 80), "f4"), 10, ImagingConfig.draw_random(rng))
    noise = series.reconstruct_volume(series.draw_unit_noise(rng))
    blur = ndimage.gaussian_filter(noise, 3)
    for result in (model.run(noise), restorer.run(noise)):
        assert compute_correlation(result, blur) > 0.85 and result.std() < 1.4 * blur.std()
    assert "wide blur" in caplog.text


def test_denoiser_on_single_particle_preserves_its_contrast(model):
    density = np.zeros((64, 128, 128), "f4")
    density[26:38, 26:38, 90:102] = 1
    series = TiltSeries(density, 10, ImagingConfig())
    truth = series.reconstruct_volume(series.projections)
    result = model.run(truth + series.reconstruct_volume(series.draw_noise(0.25, np.random.default_rng(0))))
    assert result[density > 0].mean() > 0.85 * truth[density > 0].mean()


@pytest.mark.parametrize("case", ["smoothed", "nearly clean", "counts"])
def test_denoiser_on_atypical_noise_does_not_increase_error(model, restorer, phantom, case):
    noisy, truth = phantom["noisy"], phantom["truth"]
    if case == "smoothed":
        noisy, truth = ndimage.gaussian_filter(noisy, 2), ndimage.gaussian_filter(truth, 2)
    elif case == "nearly clean":
        noisy = truth + 0.02 * (noisy - truth)
    else:
        truth = 0.07 * (1 + 4 * np.abs(phantom["object"]))
        noisy = np.random.default_rng(0).poisson(truth).astype("f4")
    result = model.run(noisy)
    assert compute_gain_db(result - truth, noisy - truth) > -0.01
    assert abs(result.mean() - noisy.mean()) < 0.03 * noisy.std()
    assert restorer.run(noisy).std() < 1.5 * noisy.std()


def test_restorer_on_clean_volume_fills_wedge_without_amplification(restorer):
    truth = simulate_tomogram(SimulationConfig((64, 96, 96), dark=True), 200)["truth"]
    restored = restorer.run(truth)
    assert restored.std() < 1.25 * truth.std() and extract_wedge(restored).std() > 2 * extract_wedge(truth).std()


def test_restore_option_labels_output_and_requires_restoring_model(cli, write, restorer, noisy):
    write("a.mrc", noisy, voxel_size=9.5)
    cli("jvs-infer", "a.mrc", "--restore", "--precision", "fp32")
    assert_valid_mrc("a_restored.mrc")
    with mrcfile.open("a_restored.mrc") as result:
        assert result.voxel_size.x == 9.5 and "Restored" in result.get_labels()[-1]
    assert compute_max_error(read_array("a_restored.mrc"), restorer.run(noisy)) < 1e-4
    assert denoise_file("a.mrc", model=restorer, restore=True).status == "skipped"
    assert denoise_file("a.mrc", "b.mrc", restore=True).status == "done"
    assert "does not restore" in get_error_line(
        cli("jvs-infer", "a.mrc", "--restore", "--model", BUNDLED_DENOISING_MODEL, status=2)
    )


@pytest.mark.parametrize("restore", [False, True])
def test_tiled_output_matches_untiled_output(phantom, restore):
    results = []
    for tile in (None, (64, 64, 72)):
        with Model.load(restore=restore, precision="fp32", device="cpu", tile=tile) as model:
            results.append(model.run(phantom["noisy"][:24]))
    assert compute_max_error(*results) < 1e-4
