"""The napari plugin, in a real window. Without a display, use `xvfb-run pytest tests/runtime/test_napari.py`."""

# ruff: noqa: E402

import gc
import os
import threading
import tomllib
from importlib.resources import files

import dask.array
import numpy as np
import pytest

from jvs.runtime import CancelledError, Model
from tests.helpers import ROOT, STORED_MODEL, compute_max_error, wait_until
from tests.train.lenslet_frames import make_point_frame

if not os.environ.get("DISPLAY"):
    pytest.skip("DISPLAY is not set", allow_module_level=True)
napari = pytest.importorskip("napari")

import npe2
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication

from jvs.runtime.napari.worker import Operation

VIEWS_MODEL = ROOT / "tests/stored/format2/lightfield.onnx"
LENSLET_MODEL = ROOT / "tests/stored/format2/lenslets/model.onnx"


class BlockingArray:
    """A lazy array whose reads outside the UI thread wait for `resume_event`."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.ndim, self.size = (
            array,
            array.shape,
            array.dtype,
            array.ndim,
            array.size,
        )
        self.read_event, self.resume_event = threading.Event(), threading.Event()

    def __getitem__(self, index):
        if threading.current_thread() is not threading.main_thread():
            self.read_event.set()
            assert self.resume_event.wait(30)
        return self.array[index]


@pytest.fixture(scope="module")
def window_viewer():
    """The manifest is the one that pyproject.toml names, since the installed entry points may be out of date."""
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    package, filename = entry_points["napari.manifest"]["jvs-denoise"].split(":")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("napari.settings._SETTINGS", napari.settings.NapariSettings(config_path=None))
        viewer = napari.Viewer(show=False)
        viewer.window.resize(640, 480)  # software rendering takes time for each pixel
        viewer.show()
        if "jvs-denoise" not in (plugin_manager := npe2.PluginManager.instance()):
            plugin_manager.register(npe2.PluginManifest.from_file(files(package) / filename))
        gc.freeze()  # napari runs a full garbage collection for each layer that is removed
        yield viewer
        gc.unfreeze()
        viewer.close()


@pytest.fixture
def viewer(window_viewer):
    yield window_viewer
    window_viewer.window.remove_dock_widget("all")
    window_viewer.layers.clear()


@pytest.fixture
def widget(viewer):
    return viewer.window.add_plugin_dock_widget("jvs-denoise", "Denoise")[1]


def wait_until_idle(widget):
    wait_until(lambda: QApplication.processEvents() or widget.run_button.isEnabled())
    return widget.message_label.text()


def run_widget(widget, operation=Operation.DENOISE, model_path="", region_layer=None):
    """Fill in the form, click Run, and return the final message."""
    widget.operation_box.setCurrentText(operation)
    widget.model_edit.setText(str(model_path))
    if region_layer:
        widget.region_box.setCurrentText(region_layer.name)
    widget.run_button.click()
    return wait_until_idle(widget)


def add_rectangles(viewer, image, *corner_pairs, **options):
    """Add a shapes layer whose vertices are given in the data coordinates of `image`."""
    rectangles = [
        [
            image.data_to_world((*start[:-2], y, x))
            for y, x in (start[-2:], (start[-2], stop[1]), stop, (stop[0], start[-1]))
        ]
        for start, stop in corner_pairs
    ]
    return viewer.add_shapes(rectangles, shape_type="polygon", units=image.units, **options)


def test_selected_layer_is_denoised_with_its_geometry_and_estimates(viewer, widget, model, noisy):
    image = viewer.add_image(noisy, name="cell", scale=(4, 4, 4), translate=(1, 2, 3), units="nm")
    viewer.add_image(noisy[::-1], name="other", units="nm")
    viewer.layers.selection.active = image
    message, result = run_widget(widget), viewer.layers["cell denoised"]
    assert compute_max_error(result.data, model.run(noisy)) < 0.1  # the widget may use 16-bit arithmetic
    assert (list(result.scale), list(result.translate), result.units) == ([4, 4, 4], [1, 2, 3], image.units)
    assert f"contrast: {result.metadata['jvs']['estimates']['contrast']}" in message
    assert "Warning: the input's voxel size is 40 Å" in message
    assert widget.input_box.currentText() == "cell"


def test_region_of_lazy_multiscale_series_overlays_full_result(viewer, widget, noisy):
    series = dask.array.from_array(np.stack([noisy, 2 * noisy[::-1]]), (1, 8, 32, 32))
    affine = np.diag([1.0, 1, 2, 3, 1])
    image = viewer.add_image(
        [series, series[:, ::2, ::2, ::2]], scale=(1, 2, 2, 2), translate=(0, 4, 5, 6), affine=affine
    )
    message, full = run_widget(widget, model_path=STORED_MODEL), viewer.layers[-1]
    assert full.data.shape == series.shape and "voxel size" not in message
    shapes = add_rectangles(viewer, image, ((0, 3, 9.5, 20), (15, 25)), ((0, 8, 12, 22), (19.4, 90)))
    run_widget(widget, model_path=STORED_MODEL, region_layer=shapes)
    part = viewer.layers[-1]
    assert compute_max_error(part.data, full.data[:, 3:9, 10:20, 20:]) < 0.1
    assert part.data_to_world((1, 1, 1, 1)) == pytest.approx(image.data_to_world((1, 4, 11, 21)))


def test_restored_region_has_outline_layer(viewer, widget, noisy):
    image = viewer.add_image(noisy, name="cell", scale=(10, 10, 10), units="angstrom")
    shapes = viewer.add_shapes([[(4, 8), (35, 47)]], units="nm")
    widget.outline_box.setChecked(True)
    assert run_widget(widget, Operation.RESTORE, region_layer=shapes).startswith("Done")
    result, outline = viewer.layers["cell restored"], viewer.layers["cell restored outline"]
    assert outline.data.shape == result.data.shape == (24, 32, 40) and 0 < outline.data.mean() < 0.5
    assert list(outline.translate) == list(result.translate) == [0, 40, 80] and outline.units == image.units


def test_failed_outline_keeps_result(viewer, widget):
    viewer.add_image(np.ones((8, 8, 8)), name="blank")
    widget.outline_box.setChecked(True)
    assert "Warning: there is no outline" in run_widget(widget, model_path=STORED_MODEL)
    assert [layer.name for layer in viewer.layers] == ["blank", "blank denoised"]


@pytest.mark.parametrize("unit, pixel_size, expected_scale", [("um", 0.5, [1, 0.5, 0.5]), ("pixel", 3, [6, 3, 3])])
def test_light_field_result_has_model_voxel_shape(viewer, widget, unit, pixel_size, expected_scale):
    views = np.random.default_rng(0).poisson(20, (4, 24, 32))
    viewer.add_image(
        views, name="views", scale=(1, pixel_size, pixel_size), translate=(1, 2, 3), units=("pixel", unit, unit)
    )
    assert "offset: 0.1" in run_widget(widget, Operation.RECONSTRUCT, VIEWS_MODEL)
    result = viewer.layers["views reconstructed"]
    assert result.data.shape == (5, 24, 32) and list(result.translate) == [0, 2, 3]
    assert result.scale == pytest.approx(expected_scale)


def test_raw_light_field_frame_is_reconstructed(viewer, widget):
    frame = make_point_frame(0, 8, 8)
    viewer.add_image(frame, name="raw")
    assert run_widget(widget, Operation.RECONSTRUCT, LENSLET_MODEL).startswith("Done")
    result = viewer.layers["raw reconstructed"]
    with Model.load(LENSLET_MODEL) as lenslet_model:
        assert compute_max_error(result.data, lenslet_model.run(frame)) < 1e-3
    assert result.scale[1:] * result.data.shape[1:] == pytest.approx(frame.shape)


@pytest.mark.parametrize(
    "shape, operation, model_path, expected",
    [
        (None, Operation.DENOISE, "", "no image layer"),
        ((40, 40, 3), Operation.DENOISE, "", "is RGB"),
        ((8, 8), Operation.DENOISE, STORED_MODEL, "expected a 3D volume"),
        ((8, 8, 8), Operation.DENOISE, "missing.onnx", "missing.onnx"),
        ((8, 8, 8), Operation.DENOISE, VIEWS_MODEL, "cannot denoise a tomogram"),
        ((8, 8, 8), Operation.RECONSTRUCT, "", "no light-field model"),
    ],
)
def test_error_is_one_line_and_adds_no_layer(viewer, widget, shape, operation, model_path, expected):
    if shape:
        viewer.add_image(np.zeros(shape, np.uint8))
    message = run_widget(widget, operation, model_path)
    assert message.startswith("Error: ") and expected in message and "\n" not in message
    assert len(viewer.layers) == bool(shape)


def start_blocked_run(viewer, widget, array):
    blocking_array = BlockingArray(array)
    viewer.add_image(blocking_array, name="cell")
    widget.model_edit.setText(str(STORED_MODEL))
    widget.run_button.click()
    wait_until(lambda: QApplication.processEvents() or blocking_array.read_event.is_set())
    return blocking_array.resume_event


def test_cancelled_run_adds_no_layer_and_next_run_survives_layer_removal(viewer, widget, noisy):
    resume_event = start_blocked_run(viewer, widget, noisy)
    assert widget.progress_bar.isVisibleTo(widget) and not widget.run_button.isEnabled()
    widget.cancel_button.click()
    resume_event.set()
    assert wait_until_idle(widget) == "Cancelled." and len(viewer.layers) == 1
    widget.run_button.click()
    viewer.layers.clear()
    assert wait_until_idle(widget).startswith("Done") and viewer.layers[0].name == "cell denoised"


@pytest.mark.parametrize("is_deleted", [False, True])
def test_closing_widget_cancels_run(viewer, widget, noisy, is_deleted):
    resume_event, worker = start_blocked_run(viewer, widget, noisy), widget.worker
    if is_deleted:
        widget.deleteLater()
    else:
        viewer.window.remove_dock_widget(widget)
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    resume_event.set()
    assert isinstance(worker.future.exception(30), CancelledError)
    QApplication.processEvents()
    assert len(viewer.layers) == 1
