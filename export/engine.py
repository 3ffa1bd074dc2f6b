"""Builds an engine file ahead of time, with the same builder that `jvs-infer` calls on a cache miss."""

import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from jvs.runtime.arrays import Shape
from jvs.runtime.backends.cuda import CudaContext
from jvs.runtime.backends.nvidia import has_gpu_driver, query_device_properties
from jvs.runtime.backends.tensorrt.build import build_engine
from jvs.runtime.backends.tensorrt.library import RTX, check_gpu_support, import_tensorrt
from jvs.runtime.errors import JvsError, UnavailableError
from jvs.runtime.models.file import Engine, ModelFile
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.results import atomic
from jvs.runtime.results.atomic import PathLike
from jvs.runtime.settings import parse_tile
from jvs.runtime.streaming.planner import find_fastest_tile, get_min_tile_shape, round_tile_shape
from jvs.runtime.tasks import get_task

log = logging.getLogger("jvs")


def build_engine_file(
    model: PathLike, output: PathLike, *, tile: Sequence[int] | None = None, overwrite: bool = False
) -> Engine:
    """Build an engine for tiles up to `tile`: by default 256³ or 512², or less if a tensor would be too large."""
    file, output_path = ModelFile.read(Path(model)), Path(output)
    if output_path.exists() and output_path.samefile(file.path):
        raise JvsError(f"the output {output_path} is the input model, which is never overwritten")
    atomic.reject_existing_output(output_path, overwrite)
    trt = import_tensorrt()
    max_tile = _select_max_tile(file.metadata, tile)
    engine = build_engine(trt, file, max_tile, file.metadata.precision == "fp32", _open_gpu(trt))
    with atomic.write_atomically(output_path) as temporary_path:
        file.write_engine(engine, temporary_path)
    return engine


def _open_gpu(trt: ModuleType) -> CudaContext | None:
    """Return a context on GPU 0. If it is unusable, return None for TensorRT-RTX, which can build without a GPU."""
    try:
        properties = query_device_properties(0)
        check_gpu_support(trt, properties)
        return CudaContext(properties)
    except UnavailableError as error:
        if trt.__name__ != RTX:
            raise
        if has_gpu_driver():
            log.warning("building for RTX GPUs (Ampere or later) instead of the local GPU: %s", error)
        return None


def _select_max_tile(metadata: ModelMetadata, requested_tile: Sequence[int] | None) -> Shape:
    task = get_task(metadata)
    if requested_tile is None:
        default_shape = task.make_input_shape(task.engine_edge_length)
        return find_fastest_tile(default_shape, metadata, metadata.is_indexable) or get_min_tile_shape(metadata)
    tile = task.apply_fixed_axes(parse_tile(requested_tile))
    rounded_tile = round_tile_shape(tile, metadata)
    if metadata.is_indexable(rounded_tile):
        return rounded_tile
    # The halo is too wide for tiling, so the engine supports only volumes that fit in one tile.
    return tuple(map(min, rounded_tile, metadata.get_padded_shape(tile)))
