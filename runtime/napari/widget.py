"""The dock widget: a form that starts an `InferenceWorker`, shows its progress, and adds its result as layers."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from napari.layers import Image, Shapes
from qtpy.QtCore import QEvent, Qt, QTimer
from qtpy.QtWidgets import (
    QApplication,
    QCheckBox,
    QComboBox,
    QDoubleSpinBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QProgressBar,
    QPushButton,
    QWidget,
)

from jvs.runtime.errors import UsageError, format_error
from jvs.runtime.napari.layers import (
    METADATA_KEY,
    LayerSnapshot,
    create_outline_layer,
    create_result_layer,
    get_shape_bounds,
)
from jvs.runtime.napari.worker import InferenceWorker, Operation, Request, Response
from jvs.runtime.settings import AXIS_CHOICES, CONTRASTS

log = logging.getLogger("jvs")
_POLL_INTERVAL_MS = 50
_MAX_SPIN_BOX_VALUE = 1e6


class InferenceWidget(QWidget):
    """napari passes its viewer to the parameter that is named `napari_viewer`."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self._viewer = napari_viewer
        self.worker: InferenceWorker | None = None
        self._timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        self._timer.timeout.connect(self._poll_worker)

        self.input_box, self.region_box = _create_combo_box(), _create_combo_box()
        self.region_box.setToolTip("The bounding box of a shapes layer. Shapes on two slices also limit Z.")
        self.operation_box = _create_combo_box(*Operation)
        self.model_edit, self._browse_button = QLineEdit(), QPushButton("Browse…")
        self.contrast_box = _create_combo_box(*CONTRASTS)
        self.beam_axis_box, self.tilt_axis_box = _create_combo_box(*AXIS_CHOICES), _create_combo_box(*AXIS_CHOICES)
        self.voxel_size_box = _create_spin_box(0, "from the layer", " Å")
        self.offset_box = _create_spin_box(-1, "from the model")
        self.outline_box = QCheckBox("Outline what exceeds noise")
        self.run_button, self.cancel_button = QPushButton("Run"), QPushButton("Cancel")
        self.progress_bar = QProgressBar()
        self.message_label = QLabel()
        self.message_label.setWordWrap(True)
        self.message_label.setTextFormat(Qt.TextFormat.PlainText)
        self.message_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._form = self._create_form()

        self.operation_box.currentIndexChanged.connect(self._show_operation_fields)
        self._browse_button.clicked.connect(self._browse_model)
        self.run_button.clicked.connect(self.start_run)
        self.cancel_button.clicked.connect(self.cancel_run)
        if application := QApplication.instance():
            application.aboutToQuit.connect(self.cancel_run)
        layers = napari_viewer.layers
        for event in (layers.events.inserted, layers.events.removed, layers.events.renamed):
            event.connect(self._update_layer_choices)
        layers.selection.events.active.connect(self._select_active_layer)
        self._update_layer_choices()
        self._select_active_layer()
        self._show_operation_fields()
        self._set_worker(None)

    def _create_form(self) -> QFormLayout:
        form = QFormLayout(self)
        form.addRow("Layer", self.input_box)
        form.addRow("Operation", self.operation_box)
        form.addRow("Model", _create_row(self.model_edit, self._browse_button))
        form.addRow("Region", self.region_box)
        form.addRow("Voxel size", self.voxel_size_box)
        form.addRow("Contrast", self.contrast_box)
        form.addRow("Beam axis", self.beam_axis_box)
        form.addRow("Tilt axis", self.tilt_axis_box)
        form.addRow("Offset", self.offset_box)
        form.addRow(self.outline_box)
        form.addRow(_create_row(self.run_button, self.cancel_button))
        form.addRow(self.progress_bar)
        form.addRow(self.message_label)
        return form

    @property
    def _operation(self) -> Operation:
        return Operation(self.operation_box.currentText())

    def _show_operation_fields(self) -> None:
        is_tomogram = self._operation != Operation.RECONSTRUCT
        for field in (self.voxel_size_box, self.contrast_box, self.beam_axis_box, self.tilt_axis_box, self.outline_box):
            self._form.setRowVisible(field, is_tomogram)
        self._form.setRowVisible(self.offset_box, not is_tomogram)
        self.model_edit.setPlaceholderText("bundled" if is_tomogram else "required")

    def _browse_model(self) -> None:
        path, _ = QFileDialog.getOpenFileName(self, "Choose a model", "", "Models (*.onnx *.engine)")
        if path:
            self.model_edit.setText(path)

    def _update_layer_choices(self) -> None:
        for box, layer_type in ((self.input_box, Image), (self.region_box, Shapes)):
            selected_id = box.currentData()
            box.clear()
            if box is self.region_box:
                box.addItem("whole volume")
            for layer in self._viewer.layers:
                if isinstance(layer, layer_type):
                    box.addItem(layer.name, str(layer.unique_id))
            box.setCurrentIndex(max(0, box.findData(selected_id)))

    def _select_active_layer(self) -> None:
        """napari selects each new layer, so a result is ignored: the next run should not denoise it again."""
        layer = self._viewer.layers.selection.active
        if isinstance(layer, Image) and METADATA_KEY not in layer.metadata:
            self._update_layer_choices()  # a new layer is selected before its `inserted` event arrives here
            self.input_box.setCurrentIndex(self.input_box.findData(str(layer.unique_id)))

    def _find_layer(self, box: QComboBox) -> Any:
        return next((layer for layer in self._viewer.layers if str(layer.unique_id) == box.currentData()), None)

    def _create_request(self) -> Request:
        image, shapes = self._find_layer(self.input_box), self._find_layer(self.region_box)
        if image is None:
            raise UsageError("there is no image layer; open a volume first")
        is_tomogram, model_text = self._operation != Operation.RECONSTRUCT, self.model_edit.text().strip()
        options: dict[str, Any] = {"offset": _get_optional_value(self.offset_box)}
        if is_tomogram:
            options = {
                "voxel_size": _get_optional_value(self.voxel_size_box),
                "contrast": self.contrast_box.currentText(),
                "beam_axis": self.beam_axis_box.currentText(),
                "tilt_axis": self.tilt_axis_box.currentText(),
            }
        return Request(
            LayerSnapshot.from_layer(image),
            self._operation,
            Path(model_text).expanduser() if model_text else None,
            options,
            (None, None, None) if shapes is None else get_shape_bounds(shapes, image),
            is_tomogram and self.outline_box.isChecked(),
        )

    def start_run(self) -> None:
        try:
            worker = InferenceWorker(self._create_request())
        except Exception as error:
            self._show_error(error)
            return
        self.destroyed.connect(worker.cancel)
        self._set_worker(worker)
        self._show_progress(worker)

    def cancel_run(self) -> None:
        if self.worker:
            self.worker.cancel()

    def event(self, event: QEvent) -> bool:
        """napari closes a dock widget by removing its parent."""
        is_detached = event.type() == QEvent.Type.ParentChange and self.parent() is None
        if is_detached or event.type() == QEvent.Type.Close:
            self.cancel_run()
        return super().event(event)

    def _set_worker(self, worker: InferenceWorker | None) -> None:
        self.worker = worker
        self.run_button.setEnabled(worker is None)
        self.cancel_button.setEnabled(worker is not None)
        self._form.setRowVisible(self.progress_bar, worker is not None)
        if worker:
            self._timer.start()
        else:
            self._timer.stop()

    def _poll_worker(self) -> None:
        if not (worker := self.worker):
            return
        if not worker.future.done():
            self._show_progress(worker)
            return
        self.destroyed.disconnect(worker.cancel)
        self._set_worker(None)
        if worker.is_cancelled:
            self.message_label.setText("Cancelled.")
            return
        try:
            self._add_layers(worker.request.source, worker.future.result())
        except Exception as error:
            self._show_error(error)

    def _show_progress(self, worker: InferenceWorker) -> None:
        fraction = worker.completed_fraction
        self.progress_bar.setMaximum(0 if fraction is None else 100)  # 0 shows a busy indicator
        self.progress_bar.setValue(round(100 * (fraction or 0)))
        self.message_label.setText("Cancelling…" if worker.is_cancelled else f"{worker.stage}…")

    def _show_error(self, error: Exception) -> None:
        log.debug("the napari run failed", exc_info=error)
        self.message_label.setText(f"Error: {format_error(error)}")

    def _add_layers(self, source: LayerSnapshot, response: Response) -> None:
        name, result, geometry = response.name, response.result, response.geometry
        self._viewer.add_layer(create_result_layer(name, result, geometry, source.colormap))
        if response.outline_mask is not None:
            self._viewer.add_layer(create_outline_layer(f"{name} outline", response.outline_mask, result, geometry))
        self.message_label.setText("\n".join(_format_report_lines(response)))


def _format_report_lines(response: Response) -> Iterator[str]:
    """Where the frames of a series differ, an estimate is shown as its range or as its distinct values."""
    result = response.result
    yield f"Done on {response.backend_description}."
    if result.voxel_size:
        yield f"voxel size: {' × '.join(f'{size:.5g}' for size in result.voxel_size)} Å"
    frames = result.estimates.get("frames", [result.estimates])
    for name in dict.fromkeys(name for estimates in frames for name in estimates):
        values = [estimates[name] for estimates in frames if name in estimates]
        label = name.replace("_", " ")
        if isinstance(values[0], str):
            yield f"{label}: {', '.join(dict.fromkeys(values))}"
        elif isinstance(values[0], int | float):
            yield f"{label}: {' to '.join(dict.fromkeys(f'{limit:.4g}' for limit in (min(values), max(values))))}"
    yield from (f"Warning: {warning}" for warning in result.warnings)


def _create_combo_box(*items: str) -> QComboBox:
    """A long layer name does not widen the dock."""
    box = QComboBox()
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.addItems([str(item) for item in items])
    return box


def _create_spin_box(unset_value: float, unset_text: str, suffix: str = "") -> QDoubleSpinBox:
    """The box's minimum is `unset_value`, which it shows as `unset_text`."""
    box = QDoubleSpinBox()
    box.setRange(unset_value, _MAX_SPIN_BOX_VALUE)
    box.setValue(unset_value)
    box.setSpecialValueText(unset_text)
    box.setSuffix(suffix)
    return box


def _get_optional_value(box: QDoubleSpinBox) -> float | None:
    return None if box.value() == box.minimum() else box.value()


def _create_row(*widgets: QWidget) -> QHBoxLayout:
    row = QHBoxLayout()
    for widget in widgets:
        row.addWidget(widget)
    return row
