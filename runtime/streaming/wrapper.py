"""The ONNX graphs that wrap a network on a GPU: stored voxels to its input, and its output to the bytes to write.

They are separate from the network's graph, so a new file type or axis order never rebuilds the network's engine, and
a stored engine file runs unchanged. They compute in FP32 whatever the network does, since an offset can be large.
`HostExecutor` does the same arithmetic in NumPy.
"""

from dataclasses import dataclass

import numpy as np

from jvs.runtime.arrays import STORED_ORDER, Array, Axes, Shape, unpermute_axes
from jvs.runtime.backends.base import TextGraph
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.variance import MAX_SAMPLE_COUNT
from jvs.runtime.tasks.preprocessing import FLOAT32_MAX

PADDING_INDICES = ("indices_z", "indices_y", "indices_x")
"""Inputs of the preprocessing graph, from `get_padding_indices` for each stored axis."""
ROW_STATISTIC_COUNT = 4
"""The minimum and maximum before the output cast, and the mean and standard deviation after it."""
_ONNX_TYPES = {"float32": "float", "float16": "float16"}
_PROBE_SCALARS = {"clip_min": -1.0, "clip_max": 1.5}


@dataclass(frozen=True)
class WrapperSpec:
    """The parameters that change the structure of the two graphs. Other parameters are scalar inputs."""

    input_dtypes: tuple[str, ...]
    """`float32` or `float16`: of the volume, or of each of its halves."""
    output_dtype: str
    axes: Axes = STORED_ORDER
    has_fill_value: bool = False

    @property
    def stored_names(self) -> list[str]:
        """The name of the graph input for each of `input_dtypes`."""
        return get_stored_names(len(self.input_dtypes))


def get_stored_names(part_count: int) -> list[str]:
    """Return the names of the graph inputs that take the stored voxels."""
    return [f"stored_{index}" for index in range(part_count)]


def compute_scalars(job: FrameJob, host_offset: float) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the scalar inputs of the two graphs, for voxels from which the host has subtracted `host_offset`."""
    params = job.params
    offset, clip_radius = params.offset - host_offset, params.clip_limit * abs(params.scale)
    clipping = {"clip_min": max(offset - clip_radius, -FLOAT32_MAX), "clip_max": min(offset + clip_radius, FLOAT32_MAX)}
    preprocess = clipping | {"offset": offset, "inverse_scale": 1 / params.scale}
    blended_offset = job.output_offset * job.strength + host_offset * (1 - job.strength)
    postprocess = {"output_gain": job.output_gain, "output_offset": blended_offset}
    if job.metadata.slice_count is None:
        postprocess |= clipping | {"strength": job.strength}
    if params.fill_value is not None:
        preprocess["fill_value"] = postprocess["fill_value"] = params.fill_value - host_offset
        postprocess["output_fill_value"] = params.fill_value
    with np.errstate(over="ignore"):
        return _to_float32(preprocess), _to_float32(postprocess)


def create_preprocess_graph(spec: WrapperSpec, metadata: ModelMetadata, max_tile_shape: Shape) -> TextGraph:
    """From the part of a tile's input that lies in the volume, in stored axis order, to the network's `input`."""
    scalars = ["clip_min", "clip_max", "offset", "inverse_scale"]
    nodes = _decode_voxels(spec)
    nodes += ["centred = Sub(clipped, offset)", "normalised = Mul(centred, inverse_scale)"]
    current = "normalised"
    if spec.has_fill_value:
        scalars.append("fill_value")
        nodes += ["zero = Constant<value = float {0}>()", f"masked = Where(fill_mask, zero, {current})"]
        current = "masked"
    if metadata.padding == "zeros":
        nodes += ["pads = Constant<value = int64[6] {0, 0, 0, 1, 1, 1}>()", f"bordered = Pad({current}, pads)"]
        current = "bordered"
    for axis in (2, 1, 0):  # the X gather is the slowest, so it gets the smallest tensor
        nodes.append(f"padded_{axis} = Gather<axis = {axis}>({current}, {PADDING_INDICES[axis]})")
        current = f"padded_{axis}"
    nodes.append(f"input = Transpose<perm = {list(spec.axes)}>({current})")

    max_shape = unpermute_axes(metadata.get_input_shape(max_tile_shape), spec.axes)
    max_input_shapes = dict.fromkeys(spec.stored_names, max_shape)
    max_input_shapes |= {name: (length,) for name, length in zip(PADDING_INDICES, max_shape)}
    inputs = [*_declare_stored_inputs(spec), *(f"int32[{name}_count] {name}" for name in PADDING_INDICES)]
    return _create_graph("preprocess", inputs, scalars, ["float[a, b, c] input"], nodes, max_input_shapes)


def create_postprocess_graph(spec: WrapperSpec, metadata: ModelMetadata, max_tile_shape: Shape) -> TextGraph:
    """From the valid region of the network's `output` to `result` and its `row_statistics`, in stored axis order.

    If the result lies on the input's grid, the graph also takes that region's stored voxels, and outputs the samples
    for `OutputVarianceCheck`.
    """
    max_shape = metadata.get_result_shape(max_tile_shape)
    max_input_shapes: dict[str, Shape] = {"output": max_shape}
    inputs = [f"float[{', '.join('zyx'[axis] for axis in spec.axes)}] output"]
    scalars = ["output_gain", "output_offset"]
    output_type = _ONNX_TYPES[spec.output_dtype]
    outputs = [f"{output_type}[z, y, x] result", f"float[z, y, {ROW_STATISTIC_COUNT}] row_statistics"]
    nodes = [f"transposed = Transpose<perm = {list(unpermute_axes(STORED_ORDER, spec.axes))}>(output)"]
    nodes += ["scaled = Mul(transposed, output_gain)", "denormalised = Add(scaled, output_offset)"]
    current = "denormalised"
    if metadata.slice_count is None:
        max_input_shapes |= dict.fromkeys(spec.stored_names, unpermute_axes(max_shape, spec.axes))
        max_input_shapes["sample_indices"] = (MAX_SAMPLE_COUNT,)
        inputs += [*_declare_stored_inputs(spec), "int32[n] sample_indices"]
        scalars += ["clip_min", "clip_max", "strength"]
        outputs += ["float[n] voxel_sample", "float[n] output_sample"]
        # `residual` holds both the clipping residual and the input weighted by 1 - strength.
        nodes += [*_decode_voxels(spec), "replaced = Mul(clipped, strength)", "residual = Sub(voxels, replaced)"]
        nodes += [f"blended = Add({current}, residual)", "flat_shape = Constant<value = int64[1] {-1}>()"]
        for source, sample in (("voxels", "voxel_sample"), ("transposed", "output_sample")):
            nodes += [f"flat_{source} = Reshape({source}, flat_shape)"]
            nodes += [f"{sample} = Gather(flat_{source}, sample_indices)"]
        current = "blended"
    if spec.has_fill_value:
        scalars += ["fill_value", "output_fill_value"]
        nodes.append(f"filled = Where(fill_mask, output_fill_value, {current})")
        current = "filled"
    nodes += _encode_result(current, spec.output_dtype)
    return _create_graph("postprocess", inputs, scalars, outputs, nodes, max_input_shapes)


def _decode_voxels(spec: WrapperSpec) -> list[str]:
    """Return nodes that define float32 `voxels`, `clipped` and, if there is a fill value, `fill_mask`."""
    if len(spec.stored_names) == 1:
        nodes = ["voxels = Cast<to = 1>(stored_0)"]
    else:
        nodes = ["even = Cast<to = 1>(stored_0)", "odd = Cast<to = 1>(stored_1)", "total = Add(even, odd)"]
        nodes += ["half = Constant<value = float {0.5}>()", "voxels = Mul(total, half)"]
    nodes.append("clipped = Clip(voxels, clip_min, clip_max)")
    if spec.has_fill_value:
        nodes.append("fill_mask = Equal(voxels, fill_value)")
    return nodes


def _encode_result(values: str, output_dtype: str) -> list[str]:
    """Return nodes that define `result` and `row_statistics`. A non-finite value makes its row's statistics NaN.

    Each row is first mapped to about 0 to 1, so that float32 sums neither overflow nor cancel.
    """
    nodes, rounded = [f"result = Cast<to = {10 if output_dtype == 'float16' else 1}>({values})"], values
    if output_dtype == "float16":
        nodes, rounded = [*nodes, "rounded = Cast<to = 1>(result)"], "rounded"
    return [
        *nodes,
        "row_axis = Constant<value = int64[1] {2}>()",
        f"row_min = ReduceMin({values}, row_axis)",
        f"row_max = ReduceMax({values}, row_axis)",
        "row_range = Sub(row_max, row_min)",
        "relative_floor = Constant<value = float {1e-3}>()",  # about float16's rounding error
        "absolute_floor = Constant<value = float {1e-37}>()",
        "magnitude = Abs(row_min)",
        "min_range = Mul(magnitude, relative_floor)",
        "row_scale = Max(row_range, min_range, absolute_floor)",
        f"above_min = Sub({rounded}, row_min)",
        "unit = Div(above_min, row_scale)",
        "unit_square = Mul(unit, unit)",
        "unit_mean = ReduceMean(unit, row_axis)",
        "unit_mean_square = ReduceMean(unit_square, row_axis)",
        "unit_square_mean = Mul(unit_mean, unit_mean)",
        "signed_variance = Sub(unit_mean_square, unit_square_mean)",
        "unit_variance = Abs(signed_variance)",
        "unit_std = Sqrt(unit_variance)",
        "row_std = Mul(unit_std, row_scale)",
        "mean_above_min = Mul(unit_mean, row_scale)",
        "row_mean = Add(mean_above_min, row_min)",
        "row_statistics = Concat<axis = 2>(row_min, row_max, row_mean, row_std)",
    ]


def _declare_stored_inputs(spec: WrapperSpec) -> list[str]:
    return [f"{_ONNX_TYPES[dtype]}[z, y, x] {name}" for name, dtype in zip(spec.stored_names, spec.input_dtypes)]


def _create_graph(
    name: str,
    inputs: list[str],
    scalars: list[str],
    outputs: list[str],
    nodes: list[str],
    max_input_shapes: dict[str, Shape],
) -> TextGraph:
    signature = ", ".join([*inputs, *(f"float {scalar}" for scalar in scalars)])
    lines = ['<ir_version: 10, opset_import: ["" : 18]>', f"{name} ({signature}) => ({', '.join(outputs)}) {{"]
    probe_scalars = {scalar: value for scalar, value in _PROBE_SCALARS.items() if scalar in scalars}
    return TextGraph("\n".join([*lines, *nodes, "}"]), max_input_shapes, probe_scalars)


def _to_float32(scalars: dict[str, float]) -> dict[str, Array]:
    return {name: np.array(value, np.float32) for name, value in scalars.items()}
