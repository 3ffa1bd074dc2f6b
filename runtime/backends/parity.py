"""Compares a backend with the CPU, since GPU libraries have returned wrong values without an error."""

import contextlib
from collections.abc import Mapping

import numpy as np

from jvs.runtime.arrays import Array, AuxiliaryInputs, Shape, make_full_region
from jvs.runtime.backends.base import Backend, Device, GraphRunner, TextGraph
from jvs.runtime.backends.reference import run_reference
from jvs.runtime.errors import JvsError
from jvs.runtime.models.file import INPUT, OUTPUT, ModelFile
from jvs.runtime.models.metadata import ModelMetadata, Precision
from jvs.runtime.tasks import get_task

TOLERANCE = {"fp16": 0.03, "fp32": 0.002}
"""RMS difference from the CPU's FP32 result, relative to that result's RMS."""
_COMPARED_EDGE_LENGTH = 32
"""The compared corner's edge length in voxels, excluding two halos: enough for an RMS, and fast on a CPU."""
_PROBE_EDGE_LENGTH = 37
"""The length of each dynamic dimension in `check_graph_parity`. It is prime, to exercise kernels' remainder loops."""


def check_parity(file: ModelFile, backend: Backend, precision: Precision, tile_shape: Shape | None = None) -> None:
    """Run one tile, by default a small one, and raise if its error exceeds the `TOLERANCE` of `precision`."""
    if tile_shape is None:
        task = get_task(file.metadata)
        tile_shape = file.metadata.get_padded_shape(task.make_input_shape(task.probe_edge_length))
        tile_shape = tuple(map(min, tile_shape, backend.max_tile_shape or tile_shape))
    _check_error(measure_parity_error(file, backend, tile_shape), TOLERANCE[precision])


def measure_parity_error(file: ModelFile, backend: Backend, tile_shape: Shape) -> float:
    """Run one whole tile, and return the relative RMS error of a corner of it."""
    metadata, task = file.metadata, get_task(file.metadata)
    compared_shape = task.apply_fixed_axes(tuple(2 * halo + _COMPARED_EDGE_LENGTH for halo in metadata.halo))
    corner_shape = tuple(map(min, tile_shape, metadata.get_padded_shape(compared_shape)))
    corner = task.generate_probe(metadata.get_input_shape(corner_shape))
    auxiliary_inputs = task.generate_auxiliary_inputs()
    reference_inputs = {INPUT: corner.reshape(metadata.get_tensor_shape(corner.shape)), **auxiliary_inputs}
    (expected,) = run_reference(file.serialise(fp32=True), reference_inputs, [OUTPUT])

    input_shape = metadata.get_input_shape(tile_shape)
    padding = [(0, length - corner_length) for length, corner_length in zip(input_shape, corner.shape)]
    actual = run_tile(backend, metadata, np.pad(corner, padding, mode="wrap"), auxiliary_inputs)
    if not all(np.isfinite(plane).all() for plane in actual):
        return np.inf

    # Where the corner ends inside the tile, the two results differ within the halo.
    valid_shape = list(metadata.get_result_shape(corner_shape))
    for axis in task.tiled_axes:
        if corner_shape[axis] < tile_shape[axis]:
            valid_shape[axis] -= metadata.halo[axis]
    region = make_full_region(tuple(valid_shape))
    return _compute_relative_error(actual[region], expected.reshape(expected.shape[-3:])[region])


def check_graph_parity(graph: TextGraph, run_graph: GraphRunner, device: Device) -> None:
    """Run `graph` on seeded random inputs, and raise if any output differs from the CPU's."""
    import onnx

    content, rng = graph.serialise(), np.random.default_rng(0)
    inputs: dict[str, Array] = {}
    graph_proto = onnx.load_from_string(content).graph
    for value in graph_proto.input:
        shape = tuple(min(length, _PROBE_EDGE_LENGTH) for length in graph.max_input_shapes.get(value.name, ()))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if dtype.kind == "i":
            inputs[value.name] = rng.integers(min(next(iter(inputs.values())).shape), size=shape, dtype=dtype)
        else:
            inputs[value.name] = np.array(rng.standard_normal(shape), dtype)
    inputs |= {name: np.array(value, np.float32) for name, value in graph.probe_scalars.items()}
    output_names = [value.name for value in graph_proto.output]
    expected = dict(zip(output_names, run_reference(content, inputs, output_names)))
    actual = {name: np.empty_like(array) for name, array in expected.items()}
    _run_on_device(device, run_graph, inputs, actual)
    for name in expected:
        _check_error(_compute_relative_error(actual[name], expected[name]), TOLERANCE["fp32"])


def run_tile(backend: Backend, metadata: ModelMetadata, values: Array, auxiliary_inputs: AuxiliaryInputs) -> Array:
    """Return the network's 3D output for a 3D float32 input, without pre- or post-processing."""
    tile_shape = tuple(length - 2 * context for length, context in zip(values.shape, metadata.input_context))
    result = np.empty(metadata.get_result_shape(tile_shape), np.float32)
    inputs = {INPUT: values.reshape(metadata.get_tensor_shape(values.shape)), **auxiliary_inputs}
    outputs = {OUTPUT: result.reshape(metadata.get_tensor_shape(result.shape))}
    backend.prepare_network(inputs[INPUT].shape)
    if backend.device:
        _run_on_device(backend.device, backend.run_network, inputs, outputs)
    else:
        backend.run_network(inputs | outputs)
    return result


def _run_on_device(
    device: Device, run_graph: GraphRunner, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> None:
    with contextlib.ExitStack() as buffers:
        tensors = {}
        for name, array in {**inputs, **outputs}.items():
            buffer = device.allocate_buffer(array.nbytes)
            buffers.callback(device.free_buffer, buffer)
            tensors[name] = device.view_buffer(buffer, array.shape, array.dtype)
        for name, array in inputs.items():
            device.upload_array(tensors[name], array)
        try:
            run_graph(tensors)
        finally:
            device.synchronize_compute()
        for name, array in outputs.items():
            device.download_array(array, tensors[name])


def _compute_relative_error(actual: Array, expected: Array) -> float:
    expected = expected.astype(np.float64)
    return float(np.sqrt(np.mean((actual - expected) ** 2) / (np.mean(expected**2) + 1e-12)))


def _check_error(error: float, tolerance: float) -> None:
    if not np.isfinite(error):
        raise JvsError("it returns NaN or infinite values where the CPU does not")
    if error > tolerance:
        raise JvsError(f"its result differs from the model's on the CPU by {error:.1%} (tolerance {tolerance:.1%})")
