import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import fft
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch_fourier_shell_correlation import fourier_shell_correlation

from jvs.train.evaluate.fourier_shells import compute_fsc, compute_radial_power
from jvs.train.evaluate.metrics import TruthComparison, compute_psnr, compute_ssim, standardise_volume
from tests.helpers import get_error_line


def test_psnr_with_known_noise_matches_theory():
    rng = np.random.default_rng(0)
    truth = rng.random((30, 30, 30))
    noisy = truth + rng.normal(0, 0.01, truth.shape)
    assert compute_psnr(noisy, truth, fit=False) == pytest.approx(40, abs=0.1)
    assert compute_psnr(1e-20 * noisy + 1e-19, truth) == pytest.approx(40, abs=0.1)
    assert compute_psnr(-noisy, truth) < 11


@pytest.mark.parametrize("depth, window", [(40, 7), (4, 3), (1, 7)])
def test_ssim_and_psnr_match_scikit_image(sample, depth, window):
    truth, noisy = (volume[:depth, :50, :40].squeeze() for volume in sample)
    result, truth = ((volume - truth.min()) / np.ptp(truth) for volume in (noisy, truth))
    expected = structural_similarity(truth, result, data_range=1, win_size=window)
    assert compute_ssim(result, truth, False) == pytest.approx(expected, abs=1e-5)
    assert compute_psnr(result, truth, False) == pytest.approx(peak_signal_noise_ratio(truth, result, data_range=1))


@pytest.mark.parametrize("seed", range(6))
def test_blockwise_metrics_at_any_scale_match_global_fit(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random(rng.integers((7, 7, 400), (36, 36, 600))).cumsum(1)
    truth = (truth - truth.min()) / np.ptp(truth)
    result = truth**2 + rng.normal(0, 0.1, truth.shape)
    fitted = np.polyval(np.polyfit(result.ravel(), truth.ravel(), 1), result)
    rescaled = [((each + rng.uniform(-9, 9)) * 10 ** rng.uniform(-30, 30)) for each in (result, truth)]
    comparison = TruthComparison(*(each.astype(np.float32) for each in rescaled))
    assert comparison.compute_psnr() == pytest.approx(peak_signal_noise_ratio(truth, fitted, data_range=1), abs=1e-3)
    assert comparison.compute_ssim() == pytest.approx(structural_similarity(truth, fitted, data_range=1), abs=1e-4)


@pytest.mark.parametrize("shape", [(48, 48, 48), (33, 90, 61)])
def test_fsc_of_band_limited_signal_finds_cutoff(shape):
    signal, *noises = np.random.default_rng(0).standard_normal((3, *shape))
    radius = np.sqrt(sum(f**2 for f in np.meshgrid(*map(fft.fftfreq, shape), indexing="ij")))
    signal = fft.ifftn(fft.fftn(signal) * (radius < 0.2)).real
    curve = compute_fsc(*(signal + 0.5 * noise for noise in noises))
    assert curve.find_resolution(0.5, voxel_size=10) == pytest.approx(50, rel=0.07)
    assert curve.values[4] == pytest.approx(0.8, abs=0.06)
    assert curve.extrapolate_full_dose().values[4] == pytest.approx(1.6 / 1.8, abs=0.04)


@pytest.mark.parametrize("shape", [(32, 32, 32), (9, 40, 31), (30, 4, 21), (8, 300, 400)])
def test_fsc_matches_torch_fourier_shell_correlation(shape):
    signal, *noises = np.random.default_rng(0).standard_normal((3, *shape))
    first, second = (standardise_volume(signal.cumsum(2) + 3 * noise) for noise in noises)
    expected = fourier_shell_correlation(torch.from_numpy(first), torch.from_numpy(second))
    np.testing.assert_allclose(compute_fsc(first, second).values, expected.numpy(), atol=1e-4)


def test_radial_power_of_sinusoid_in_white_noise_peaks_at_its_frequency():
    noise = np.random.default_rng(0).normal(5, 2, (24, 48, 96))
    curve = compute_radial_power(noise + 3 * np.cos(2 * np.pi * np.arange(96) / 4))
    assert curve.frequency[curve.values.argmax()] == 0.25 and np.median(curve.values) == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "--even e.mrc",
        "--truth t.mrc --truth u.mrc",
        "--truth t.mrc --overwrite --no-agreement",
        "--even e.mrc --odd o.mrc --no-fit",
        "--noisy n.mrc",
        "--truth n.mrc --odd-result n.mrc",
        "--truth n.mrc --report r.jpg",
    ],
)
def test_evaluate_with_invalid_or_unused_flag_is_usage_error(cli, write, noisy, arguments):
    write("r.mrc", noisy), write("n.mrc", noisy)
    get_error_line(cli("jvs-evaluate", "r.mrc", *arguments.split(), status=2))


def test_evaluate_with_truth_and_halves_prints_metrics_and_writes_report(cli, write, sample):
    clean, noisy = (volume[:32, :48, :64] for volume in sample)
    for name, volume in {
        "t": clean,
        "e": noisy,
        "o": clean + np.roll(noisy - clean, 9, 1),
        "r": (clean * 3 + noisy) / 4,
    }.items():
        write(f"{name}.mrc", volume)
    arguments = "r.mrc --truth t.mrc --even e.mrc --odd o.mrc --report r.png"
    metrics = json.loads(cli("jvs-evaluate", *arguments.split(), "--json").out)
    assert metrics["psnr"] > metrics["noisy_psnr"] + 3 and 0 < metrics["ssim"] < 1
    assert 20 < metrics["fsc"]["raw halves, e/o"]["resolution_angstrom_0.5"] < 200
    assert np.asarray(Image.open("r.png")).std() > 10
    assert "Å at 0.143" in cli("jvs-evaluate", *arguments.split()).out
    assert "32×48×64" in get_error_line(cli("jvs-evaluate", "r.mrc", "--truth", write("s.mrc", clean[1:]), status=1))
