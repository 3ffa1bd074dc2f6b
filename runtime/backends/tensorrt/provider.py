"""Provides engines from the cache, and builds each missing one once."""

import logging
import math
import os
import time
from collections.abc import Callable
from types import ModuleType

from jvs.runtime.arrays import Shape, format_shape
from jvs.runtime.backends.base import TextGraph
from jvs.runtime.backends.cuda import CudaContext
from jvs.runtime.backends.tensorrt import sizes
from jvs.runtime.backends.tensorrt.build import build_engine, build_graph_engine
from jvs.runtime.backends.tensorrt.cache import CacheEntry, EntryKind
from jvs.runtime.errors import DeviceMemoryError, JvsError
from jvs.runtime.models.file import Engine, ModelFile, read_engine, write_engine
from jvs.runtime.models.metadata import Precision

log = logging.getLogger("jvs")
BUILDER_BYTES = 3 * 2**30
"""The approximate host memory of TensorRT's builder."""
_MAX_BUILD_ATTEMPTS = 4
"""Each attempt halves the tile's voxel count, so the last needs an eighth of the GPU memory of the first."""
EngineLoader = Callable[[Engine], None]


class EngineProvider:
    """For one TensorRT version and one GPU model. A new engine is cached only after its `check_engine` passes."""

    def __init__(self, trt: ModuleType, context: CudaContext) -> None:
        self._trt, self._context = trt, context
        self._timings = self.get_entry("timings")
        self.build_seconds = 0.0
        self._is_cache_writable = True

    def get_entry(self, kind: EntryKind, *key: object) -> CacheEntry:
        """Return the cache entry for `key` on this TensorRT version and GPU model."""
        trt, properties = self._trt, self._context.properties
        return CacheEntry(kind, *key, trt.__name__, trt.__version__, properties.name, properties.capability)

    def load_model_engine(
        self,
        file: ModelFile,
        precision: Precision,
        requested_tile: Shape | None,
        load_engine: EngineLoader,
        check_engine: Callable[[], None],
    ) -> None:
        """Pass a network's engine to `load_engine`. If the GPU lacks memory, one for a smaller tile is built."""
        metadata, total_bytes = file.metadata, self._context.properties.total_bytes
        max_tile = sizes.select_engine_tile(metadata, precision, total_bytes, requested_tile)

        def build_with_retries() -> Engine:
            tile, attempt_count = max_tile, 0
            message = "building an engine for tiles up to %s; this is done once, and can take minutes and %d GB"
            log.info(message + " besides --memory", format_shape(tile), BUILDER_BYTES // 2**30)
            while True:
                attempt_count += 1
                try:
                    start_time = time.perf_counter()
                    engine = build_engine(self._trt, file, tile, precision == "fp32", self._context, self._timings)
                    self.build_seconds += time.perf_counter() - start_time
                    load_engine(engine)
                    check_engine()
                    return engine
                except DeviceMemoryError:
                    tile = sizes.shrink_tile(tile, metadata, math.prod(tile) / 2)
                    is_within_halo = any(length <= 2 * halo for length, halo in zip(tile, metadata.halo))
                    if attempt_count == _MAX_BUILD_ATTEMPTS or is_within_halo:
                        raise
                    log.warning("out of GPU memory; building an engine for tiles up to %s", format_shape(tile))

        # GPUs of one model report slightly different memory sizes, so the default tile is not part of the key.
        is_default = max_tile == sizes.select_engine_tile(metadata, precision, total_bytes)
        entry = self.get_entry("engine", file.digest, precision, None if is_default else max_tile)
        self._load_or_build_engine(entry, load_engine, build_with_retries)

    def load_graph_engine(self, graph: TextGraph, load_engine: EngineLoader, check_engine: Callable[[], None]) -> None:
        """Pass the engine of a pre- or post-processing graph to `load_engine`."""

        def build_and_check() -> Engine:
            start_time = time.perf_counter()
            engine = build_graph_engine(self._trt, graph, self._context, self._timings)
            self.build_seconds += time.perf_counter() - start_time
            load_engine(engine)
            check_engine()
            return engine

        self._load_or_build_engine(self.get_entry("engine", graph), load_engine, build_and_check)

    def _load_or_build_engine(
        self, entry: CacheEntry, load_engine: EngineLoader, create_engine: Callable[[], Engine]
    ) -> None:
        if _load_cached_engine(entry, load_engine, logging.DEBUG):
            return
        with entry.lock_entry():
            if not _load_cached_engine(entry, load_engine, logging.WARNING):
                engine = create_engine()
                if self._is_cache_writable:  # warn only once for all of a model's engines
                    self._is_cache_writable = entry.store_file(lambda path: write_engine(engine, path))


def _load_cached_engine(entry: CacheEntry, load_engine: EngineLoader, log_level: int) -> bool:
    if not os.path.exists(entry.path):
        return False
    try:
        load_engine(read_engine(entry.path))
    except DeviceMemoryError:
        raise  # the GPU is the cause, so another build would fail too
    except JvsError as error:
        log.log(log_level, "rebuilding a cached engine: %s", error)
        return False
    entry.mark_used()
    return True
