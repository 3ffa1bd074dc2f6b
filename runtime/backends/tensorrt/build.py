"""Builds strongly typed engines, with one code path for TensorRT 10, 11 and TensorRT-RTX."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jvs.runtime.arrays import Shape, format_shape
from jvs.runtime.backends.base import TextGraph
from jvs.runtime.backends.cuda import CudaContext
from jvs.runtime.backends.nvidia import TURING
from jvs.runtime.backends.tensorrt import library
from jvs.runtime.backends.tensorrt.cache import CacheEntry
from jvs.runtime.backends.tensorrt.library import RTX, STANDARD, create_instance, create_logged_error, get_logger
from jvs.runtime.backends.tensorrt.progress import run_monitored_build
from jvs.runtime.errors import JvsError
from jvs.runtime.models.file import INPUT, Engine, ModelFile

_MIN_OPSET, _MAX_OPSET = 17, 22
ShapeRanges = Mapping[str, tuple[Shape, Shape]]
"""The minimum and maximum shape of each dynamic input."""


def build_engine(
    trt: ModuleType,
    file: ModelFile,
    tile: Shape,
    fp32: bool,
    context: CudaContext | None = None,
    timings: CacheEntry | None = None,
) -> Engine:
    """Build a network's engine, tuned for `tile` and valid for any smaller one. `timings` is the timing cache.

    Only TensorRT-RTX builds without a `context`, and then for every GPU that it supports from Ampere on.
    Raises `DeviceMemoryError` where a smaller tile may succeed.
    """
    metadata = file.metadata
    _check_build_limits(file, tile)
    is_fp32_3d = fp32 and metadata.slice_count is None
    if is_fp32_3d and trt.__name__ == RTX and context and context.properties.capability == TURING:
        name = context.properties.name
        raise JvsError(f"TensorRT-RTX has no FP32 3D convolution for the {name}; remove --precision fp32")
    min_shape, max_shape = (
        metadata.get_tensor_shape(metadata.get_input_shape(each)) for each in (metadata.min_tile_shape, tile)
    )
    plan = _build_plan(trt, file.serialise(fp32), {INPUT: (min_shape, max_shape)}, fp32, context, timings)
    return Engine(plan, tile, trt.__name__, trt.__version__, "fp32" if fp32 else metadata.precision)


def build_graph_engine(
    trt: ModuleType, graph: TextGraph, context: CudaContext | None = None, timings: CacheEntry | None = None
) -> Engine:
    """Build the FP32 engine of a pre- or post-processing graph."""
    shape_ranges = {name: ((1,) * len(shape), shape) for name, shape in graph.max_input_shapes.items()}
    plan = _build_plan(trt, graph.serialise(), shape_ranges, True, context, timings)
    return Engine(plan, (), trt.__name__, trt.__version__, "fp32")


def _build_plan(
    trt: ModuleType,
    content: bytes,
    shape_ranges: ShapeRanges,
    fp32: bool,
    context: CudaContext | None,
    timings: CacheEntry | None,
) -> bytes:
    if context:
        context.make_current()
    builder = create_instance(trt, "Builder")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, get_logger(trt))
    if not parser.parse(content):
        raise create_logged_error(trt, "parse the model")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, (min_shape, max_shape) in shape_ranges.items():
        profile.set_shape(name, min_shape, max_shape, max_shape)  # tuned for the maximum
    config.add_optimization_profile(profile)
    if fp32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if context and trt.__name__ == RTX:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(library.get_rtx_compute_capability(trt, context.properties), 0):
            raise create_logged_error(trt, f"build for the {context.properties.name}")
    timing_cache = None
    if timings and trt.__name__ == STANDARD:
        timing_cache = _attach_timing_cache(config, timings.read_bytes())

    def build_network() -> Any:
        if context:
            context.make_current()
        return builder.build_serialized_network(network, config)

    plan = run_monitored_build(trt, config, build_network)
    if plan is None:
        raise create_logged_error(trt, "build the engine")
    get_logger(trt).clear_errors()  # tactics that the builder skipped do not explain a later failure
    if timings and timing_cache is not None:
        timings.write_bytes(bytes(timing_cache.serialize()))
    return bytes(plan)


def _check_build_limits(file: ModelFile, tile: Shape) -> None:
    """Raise if a tensor of `tile` is too large or the opset is unsupported. The builder detects neither."""
    if not file.metadata.is_indexable(tile):
        raise JvsError(f"a tile of {format_shape(tile)} needs a tensor of over 2³¹ elements; choose a smaller --tile")
    opset = file.get_opset_version()
    if not _MIN_OPSET <= opset <= _MAX_OPSET:
        raise JvsError(f"ONNX opset {opset} is outside TensorRT's range, {_MIN_OPSET} to {_MAX_OPSET}")


def _attach_timing_cache(config: Any, stored: bytes) -> Any:
    """Return the cache that the build will fill. `stored` is discarded if it is corrupt or from another GPU."""
    cache = config.create_timing_cache(stored)
    if cache is None or not config.set_timing_cache(cache, False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    return cache
