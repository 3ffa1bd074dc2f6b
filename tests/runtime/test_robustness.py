"""The bundled models' results must not depend on gain, masks, voxel size or an unreliable header."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from benchmarks.robustness import resize_spectrum
from jvs.runtime import JvsError, Model, denoise_file
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.streaming.inference import VolumeInference
from jvs.runtime.tasks.tomogram.masks import MaskDetector
from jvs.runtime.tasks.tomogram.phase_randomisation import randomise_phases
from jvs.runtime.volumes.base import ArrayVolume, Geometry, MeanVolume
from jvs.runtime.volumes.resampling import DownsampledVolume
from jvs.train.evaluate.metrics import compute_correlation, compute_psnr
from jvs.train.tomogram.data import Tomogram
from jvs.train.tomogram.networks import registry
from jvs.train.tomogram.simulator.cytoplasm import CytoplasmConfig
from jvs.train.tomogram.simulator.imaging import ImagingConfig
from jvs.train.tomogram.simulator.tomogram import SimulationConfig, simulate_tomogram
from tests.helpers import STORED_MODEL, compute_max_error, get_error_line, read_array


@pytest.fixture(scope="module")
def cell():
    config = SimulationConfig(
        (96, 64, 96), contents=CytoplasmConfig(beads=0), imaging=ImagingConfig(defocus=3, dose=120)
    )
    volumes = simulate_tomogram(config, 301)
    return (volumes["noisy"] - volumes["noisy"].mean()) / volumes["noisy"].std(), volumes["truth"]


@pytest.fixture(scope="module")
def baseline(model, cell):
    return model.run(cell[0])


@pytest.fixture(scope="module")
def fine_cell(cell):
    """The `cell` fixture upsampled to 4 Å, with independent white noise at the added frequencies."""
    shape = tuple(length * 5 // 2 for length in cell[0].shape)
    noise = np.random.default_rng(0).standard_normal(shape, "f4")
    return resize_spectrum(cell[0] - resize_spectrum(noise, cell[0].shape), shape) + noise


def test_smooth_gain_scales_output(model, cell, baseline):
    gain = np.geomspace(0.5, 2, cell[0].shape[2], dtype="f4")
    assert (
        compute_correlation(model.run(cell[0] * gain) / gain, cell[1]) > compute_correlation(baseline, cell[1]) - 0.01
    )


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize(
    "mean, edge_sigma, fill_noise", [(4, 0, 0), (4, 0, 1e-5), (20, 0, 1e-5), (3, 3, 0), (20, 3, 0)]
)
def test_mask_does_not_degrade_interior(model, cell, baseline, axis, mean, edge_sigma, fill_noise):
    noisy, truth = cell
    mask = (np.abs(np.indices(noisy.shape, sparse=True)[axis] - 47.5) < 32).astype("f4")
    masked = (noisy + mean) * ndimage.gaussian_filter(mask, edge_sigma)
    masked += fill_noise * np.random.default_rng(0).standard_normal(noisy.shape, "f4")
    result = model.run(masked)
    actual, expected, target = (array.take(range(28, 68), axis) for array in (result, baseline, truth))
    assert compute_correlation(actual, target) > compute_correlation(expected, target) - 0.01
    assert np.abs(result.take(0, axis)).max() < 0.1


def test_padding_near_float32_limit_is_preserved(model, cell, baseline):
    result = model.run(np.pad(cell[0], [(16, 0), (0, 0), (0, 0)], constant_values=-3e38))
    assert np.allclose(result[:16], -3e38, rtol=1e-6) and compute_correlation(result[32:], baseline[16:]) > 0.98


@given(st.integers(0, 2), st.integers(12, 24), st.floats(-30, 30), st.integers(0, 9))
def test_mask_detector_masks_padding_but_not_distant_voxels(axis, length, value, seed):
    blocks = np.random.default_rng(seed).standard_normal((1, 64, 64, 64))
    assert MaskDetector.fit_blocks(blocks) is None
    planes = np.moveaxis(blocks[0], axis, 0)
    planes[:length] = value + 1e-4 * planes[:length]
    unmasked = np.moveaxis(MaskDetector.fit_blocks(blocks).find_unmasked_voxels(blocks)[0], axis, 0)
    assert not unmasked[:length].any() and unmasked[length + 20 :].all()


@pytest.mark.parametrize("noise_gain, min_gain_db", [(1, 7), (0.5, 4), (0.03, -0.01)])
def test_high_contrast_volume_with_correlated_noise_is_denoised(model, noise_gain, min_gain_db):
    volumes = simulate_tomogram(SimulationConfig((64, 96, 96), imaging=ImagingConfig(tilts=61, smoothing=0.7)), 302)
    truth = volumes["truth"]
    noisy = truth + noise_gain * (volumes["noisy"] - truth)
    assert compute_psnr(model.run(noisy), truth) > compute_psnr(noisy, truth) + min_gain_db


@pytest.mark.parametrize("header_size, options", [(4, []), (1, ["--voxel-size", 4]), (10, ["--voxel-size", 4])])
def test_small_voxels_are_denoised_at_model_scale(cli, write, cell, fine_cell, baseline, header_size, options):
    captured = cli("jvs-infer", write("a.mrc", fine_cell, header_size), "--json", *options)
    assert json.loads(captured.out)["findings"]["downsampling"] == 2.5
    result = read_array("a_denoised.mrc")
    assert result.shape == fine_cell.shape
    assert (
        compute_correlation(resize_spectrum(result, cell[0].shape), cell[1])
        > compute_correlation(baseline, cell[1]) - 0.02
    )


@pytest.mark.parametrize("header_size", [1, 1.7, 2.5])
def test_stale_header_voxel_size_is_ignored_with_warning(write, model, cell, baseline, header_size):
    record = denoise_file(write("a.mrc", cell[0], header_size), model=model)
    assert "--voxel-size" in record.notes[0]
    assert compute_max_error(read_array("a_denoised.mrc"), baseline) < 1e-4


def test_noisy_volume_without_voxel_size_is_not_downsampled(model, cell):
    noisy = cell[0] + 2 * randomise_phases(cell[0], np.random.default_rng(0))
    assert np.array_equal(model.run(noisy), model.run(noisy, voxel_size=10))


def test_downsampling_preserves_outliers_padding_and_strength(model, fine_cell):
    volume = fine_cell[:120, :80] + 100
    volume[:10], volume[60, 40, 50] = 0, 1e4
    result = model.run(volume, voxel_size=4)
    assert np.abs(result[:10]).max() < 1e-3 and result[60, 40, 50] == pytest.approx(1e4, rel=0.01)
    assert np.allclose(model.run(volume, voxel_size=4, strength=0.25), 0.25 * result + 0.75 * volume, atol=1e-2)


@pytest.mark.parametrize("voxel_size", [7, 10])
def test_host_transform_in_blocks_matches_single_block(model, monkeypatch, caplog, voxel_size):
    noisy = simulate_tomogram(SimulationConfig((32, 320, 48)), 303)["noisy"]
    volume = (noisy + 5 * noisy.std()) * ndimage.gaussian_filter1d((np.arange(320) % 160 > 30).astype("f4"), 2)[:, None]
    expected = model.run(volume, voxel_size=voxel_size)
    block_shapes, run_block = [], VolumeInference._run_block
    monkeypatch.setattr(
        VolumeInference, "_run_block", lambda *args: (block_shapes.append(args[1].volume.shape), run_block(*args))
    )
    monkeypatch.setattr("jvs.runtime.streaming.blocks._BLOCK_MEMORY_FRACTION", 0)
    actual = model.run(volume, voxel_size=voxel_size)
    assert len(block_shapes) > 1 and compute_max_error(actual, expected) < 1e-4 and not caplog.text


@given(st.tuples(*[st.integers(1, 50)] * 3), st.floats(1, 4), st.integers(0, 99))
def test_downsampled_volume_region_read_matches_full_read(shape, factor, seed):
    rng = np.random.default_rng(seed)
    coarse_shape = tuple(int(np.ceil(length / factor)) for length in shape)
    volume = DownsampledVolume(ArrayVolume(5 + rng.standard_normal(shape, "f4")), coarse_shape)
    region = tuple(slice(int(rng.integers(length)), length) for length in coarse_shape)
    np.testing.assert_allclose(volume.read(region), volume.read()[region], atol=1e-4)
    np.testing.assert_allclose(DownsampledVolume(ArrayVolume(np.full(shape, 3.0)), coarse_shape).read(), 3, atol=1e-4)


def test_fine_tuning_data_use_inference_grid(cell, fine_cell):
    even, odd = ArrayVolume(fine_cell + 1), ArrayVolume(fine_cell - 1)
    even.geometry = Geometry((4.0,) * 3)
    mask = ArrayVolume(np.broadcast_to(np.arange(240) < 120, fine_cell.shape))
    tomogram = Tomogram(MeanVolume(even, odd), mask, registry.load_network(BUNDLED_DENOISING_MODEL), 1)
    patch = tomogram.read_patch(tuple(map(slice, (0, 0, 0), tomogram.shape)))
    assert compute_correlation(patch.noisy, cell[0]) > 0.9 and patch.difference is not None
    assert patch.valid_mask[..., :48].all() and not patch.valid_mask[..., 48:].any()


def test_invalid_voxel_size_is_rejected(cli, write, noisy):
    write("a.mrc", noisy)
    assert "at least 1" in get_error_line(cli("jvs-infer", "a.mrc", "--voxel-size", 0.54, status=2))
    with pytest.raises(JvsError, match="--voxel-size does not apply"):
        Model.load(STORED_MODEL).run(noisy, voxel_size=5)
