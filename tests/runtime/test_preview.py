import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jvs.runtime.results import preview, sections
from jvs.runtime.volumes.base import ArrayVolume

VALUES = np.random.default_rng(0).standard_normal((7, 29, 20), np.float32)


def bin_image(image, bin_size, reduction):
    rows, columns = (range(0, length, bin_size) for length in image.shape)
    return [[reduction(image[y : y + bin_size, x : x + bin_size]) for x in columns] for y in rows]


@pytest.mark.parametrize("bin_size", [1, 3])
def test_sections_and_projections_are_binned_across_slabs(monkeypatch, bin_size):
    monkeypatch.setattr(preview, "_MAX_IMAGE_LENGTH", 30 // bin_size)
    monkeypatch.setattr("jvs.runtime.volumes.chunking.SLAB_VOXELS", 80)
    for axis, planes in enumerate((VALUES[2:5], VALUES[:, 13:16])):
        section = preview.read_central_section(ArrayVolume(VALUES), axis, thickness=3)
        np.testing.assert_allclose(section, bin_image(planes.mean(axis), bin_size, np.mean), atol=1e-6)
    views = preview.compute_max_projections(ArrayVolume(VALUES))
    for axis, view in enumerate((views["xy"], views["xz"], views["yz"].T)):
        assert np.array_equal(view, bin_image(VALUES.max(axis), bin_size, np.max))


@pytest.mark.parametrize(
    "read_view", [lambda volume: preview.read_central_section(volume, 0), preview.compute_max_projections]
)
def test_preview_of_large_plane_has_bounded_memory(read_view):
    volume = ArrayVolume(np.broadcast_to(np.float32(1), (1, 2000, 12_000)))
    tracemalloc.start()
    read_view(volume)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 2000 * 12_000 / 3


def render_residual_panel(noisy, result, **options):
    sheet = np.asarray(sections.render_sections({"input": ArrayVolume(noisy), "r": ArrayVolume(result)}, **options))
    return sheet[len(sheet) // 2 :, sheet.shape[1] // 2 :].astype(int)


def test_residual_panel_shows_removed_particle_in_both_sections():
    z, y, x = np.ogrid[-16:16, -64:64, -64:64]
    retained, removed = (-1.0 * (z**2 + y**2 + (x - centre) ** 2 < 100) for centre in (-32, 32))
    noisy = retained + removed + np.random.default_rng(0).normal(0, 3, retained.shape)
    offset_panel = render_residual_panel(noisy, retained + 7)
    for panel in (offset_panel, render_residual_panel(noisy, 1e-3 * retained, fit_gain_names=["r"])):
        for central_row in (panel[20 + 256], panel[20 + 512 + 4 + 64]):
            assert central_row[3 + 384] < 30 and abs(central_row[3 + 128] - 128) < 40
    attenuated_panel = render_residual_panel(noisy, (retained + removed) / 2)
    assert attenuated_panel[20 + 256, 3 + 128] < 80  # by default, no gain is fitted


@pytest.mark.parametrize(
    "max_voxels, voxel_size, expected",
    [(90, (10, 10, 10), (50, "50 nm")), (64, (1e4, 5e3, 5e3), (40, "20 um")), (3, None, (2, "2 voxels"))],
)
def test_scale_bar_has_round_length(max_voxels, voxel_size, expected):
    assert sections.select_scale_bar(max_voxels, voxel_size) == expected


@pytest.mark.parametrize("shape", [(1, 1, 1), (161, 1, 1), (2, 1, 2000), (2, 3, 4, 5)])
def test_preview_with_degenerate_shape_and_non_ascii_name_is_written(shape):
    volume, name = ArrayVolume(np.ones(shape)), "é\n\udcff" * 60
    sections.draw_sections({"input": volume, name: volume}, Path("a.png"))
    sections.draw_projections(name, volume, Path("b.png"))
    assert preview.has_valid_checksum(Path("a.png")) and preview.has_valid_checksum(Path("b.png"))
