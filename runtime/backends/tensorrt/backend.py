"""The TensorRT backend: one engine for the network, and a small one for each pre- or post-processing graph."""

import contextlib
import weakref

from jvs.runtime.arrays import Shape
from jvs.runtime.backends.base import WEIGHT_COPIES, Backend, BackendConfig, GraphRunner, Tensors, TextGraph
from jvs.runtime.backends.cuda import CudaContext, CudaDevice
from jvs.runtime.backends.nvidia import query_device_properties
from jvs.runtime.backends.parity import check_graph_parity, check_parity
from jvs.runtime.backends.tensorrt import sizes
from jvs.runtime.backends.tensorrt.cache import CacheEntry
from jvs.runtime.backends.tensorrt.library import import_tensorrt
from jvs.runtime.backends.tensorrt.provider import EngineProvider
from jvs.runtime.backends.tensorrt.runner import EngineRunner, Workspace
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.models.file import Engine, ModelFile
from jvs.runtime.models.metadata import Precision

_MAX_CHECKED_VOXELS = 2**25
"""The largest tile on which a new engine is compared with the CPU. The check holds it in host memory."""


class TensorRtBackend(Backend):
    """Runs an engine file, or an ONNX file through the engine cache."""

    device: CudaDevice

    def __init__(self, file: ModelFile, config: BackendConfig) -> None:
        self._file, self._precision = file, _select_precision(file, config.fp32)
        properties = query_device_properties(config.device_index)
        self._trt = trt = import_tensorrt(file.engine.tensorrt_package if file.engine else None, properties)
        context = CudaContext(properties)
        self.description = f"{trt.__name__} {trt.__version__} on {context.description}, {self._precision}"
        self.thread_count = config.thread_count
        self.fixed_host_bytes = WEIGHT_COPIES * len(file.content)
        self.activation_bytes_per_voxel = sizes.estimate_activation_bytes(file.metadata, self._precision)
        self.device = CudaDevice(context)
        self._provider, self._workspace = EngineProvider(trt, context), Workspace(self.device)
        self._input_shape: Shape | None = None
        self._runners: dict[EngineRunner, CacheEntry] = {}
        """Maps each runner to the cache entry of its run-time compiled kernels."""
        self._finalizer = weakref.finalize(self, _free_device, self.device, self._runners)
        self._finalizer.atexit = False  # the driver frees a process's memory, and may be unloaded by then
        try:
            self._open_network(config.tile_shape)
        except BaseException:
            self._finalizer()  # now, since the next backend to be tried needs the memory
            raise

    def prepare_network(self, input_shape: Shape) -> None:
        if input_shape != self._input_shape:
            self._workspace.free_buffer()
            self._input_shape = input_shape

    def run_network(self, tensors: Tensors) -> None:
        self._network.run_engine(tensors)

    def compile_graph(self, graph: TextGraph) -> GraphRunner:
        runner = self._create_runner(graph)
        self._provider.load_graph_engine(
            graph,
            lambda engine: runner.load_engine(engine, self._runners[runner].read_bytes()),
            lambda: check_graph_parity(graph, runner.run_engine, self.device),
        )
        self.build_seconds = self._provider.build_seconds
        return runner.run_engine

    def close(self) -> None:
        with contextlib.suppress(JvsError):
            self._store_kernels()
        self._finalizer()

    def _open_network(self, requested_tile: Shape | None) -> None:
        file = self._file
        self._network = self._create_runner((file.digest, self._precision))
        if file.engine:
            self._load_network(file.engine)
            self._check_network()
        else:
            self._provider.load_model_engine(
                file, self._precision, requested_tile, self._load_network, self._check_network
            )
        self.build_seconds = self._provider.build_seconds
        self._store_kernels()

    def _create_runner(self, cache_key: object) -> EngineRunner:
        runner = EngineRunner(self._trt, self.device, self._workspace)
        self._runners[runner] = self._provider.get_entry("kernels", cache_key)
        return runner

    def _load_network(self, engine: Engine) -> None:
        self._network.load_engine(engine, self._runners[self._network].read_bytes())
        self.max_tile_shape = engine.tile

    def _check_network(self) -> None:
        assert self.max_tile_shape
        tile_shape = sizes.shrink_tile(self.max_tile_shape, self._file.metadata, _MAX_CHECKED_VOXELS)
        try:
            check_parity(self._file, self, self._precision, tile_shape)
        finally:
            self._workspace.free_buffer()

    def _store_kernels(self) -> None:
        for runner, entry in self._runners.items():
            kernels = runner.serialise_kernels()
            if kernels and kernels != entry.read_bytes():
                entry.write_bytes(kernels)


def _free_device(device: CudaDevice, runners: dict[EngineRunner, CacheEntry]) -> None:
    def unload_engines() -> None:
        for runner in runners:
            runner.unload_engine()

    device.close(unload_engines)


def _select_precision(file: ModelFile, fp32: bool) -> Precision:
    if file.engine is None:
        return "fp32" if fp32 else "fp16"
    if fp32 and file.engine.precision != "fp32":
        raise UsageError("this engine is FP16; for --precision fp32 pass the ONNX file")
    return file.engine.precision
