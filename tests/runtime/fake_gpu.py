"""Fakes of the CUDA driver, the TensorRT runtime and ONNX Runtime's CUDA session, which assert correct API usage.

They do not verify GPU behaviour: graphs run on ONNX Runtime's CPU provider. Classes and methods have the real names.
Queued work runs only on synchronisation, and only as far as the awaited event.
So a missing synchronisation gives stale data, as it may on a GPU.
"""

import ctypes
import json
import math
import threading
from collections import deque
from dataclasses import asdict
from types import ModuleType, SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx as real_trt
from cuda.bindings import driver as real_driver

from jvs.runtime.backends.base import TextGraph
from jvs.runtime.backends.nvidia import DeviceProperties
from jvs.runtime.errors import DeviceMemoryError
from jvs.runtime.models.file import Engine
from tests.runtime.numpy_device import create_cpu_session

OK, OUT_OF_MEMORY = real_driver.CUresult.CUDA_SUCCESS, real_driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
DTYPES = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(int32)": "i4"}


class Driver:
    CUresult, CUmemorytype, CUDA_MEMCPY3D = real_driver.CUresult, real_driver.CUmemorytype, real_driver.CUDA_MEMCPY3D
    CUstream_flags, CUevent_flags = real_driver.CUstream_flags, real_driver.CUevent_flags

    def __init__(self):
        self.device_buffers, self.pinned_buffers, self.streams, self.events = {}, {}, {}, {}
        self.max_allocation_bytes, self.last_handle = 2**33, 0
        self.thread_state, self.lock = threading.local(), threading.RLock()
        self.copy_streams = set()

    def _assert_current_context(self):
        assert getattr(self.thread_state, "context", None) == "primary", "no current context on this thread"

    def _create_handle(self, table, value):
        self._assert_current_context()
        with self.lock:
            self.last_handle += 1
            table[self.last_handle] = value
            return OK, self.last_handle

    def _allocate_memory(self, table, size):
        self._assert_current_context()
        block = np.full(size, 0xFF, np.uint8) if size < 2**24 else np.empty(size, np.uint8)
        table[block.ctypes.data] = block
        return OK, block.ctypes.data

    def _free_resource(self, table, handle):
        self._assert_current_context()
        busy_streams = {stream for stream, work in list(self.streams.items()) if work}
        if table is self.device_buffers:  # a workspace may be replaced while other threads copy
            busy_streams -= self.copy_streams
        assert not busy_streams, "freed while work is queued"
        del table[handle]
        return (OK,)

    def _queue_work(self, stream, work):
        self._assert_current_context()
        with self.lock:
            self.streams[stream].append(work)
        return (OK,)

    def _run_stream_until(self, stream, marker):
        with self.lock:
            while marker in self.streams[stream]:
                self.streams[stream].popleft()()

    def _view_memory(self, address, size):
        """Return the bytes at a device address, which must lie within one allocation."""
        with self.lock:
            (start,) = (
                start for start, block in list(self.device_buffers.items()) if start <= address < start + len(block)
            )
            assert address - start + size <= len(self.device_buffers[start])
            return self.device_buffers[start][address - start :][:size]

    def _queue_copy(self, target, source, size, stream, device_address):
        self._view_memory(device_address, size)
        self.copy_streams.add(stream)
        return self._queue_work(stream, lambda: ctypes.memmove(target, source, size))

    def _view_pitched(self, address, pitch, height, shape):
        assert shape[2] <= pitch and shape[1] <= height
        size = ((shape[0] - 1) * height + shape[1] - 1) * pitch + shape[2]
        return np.lib.stride_tricks.as_strided(self._view_memory(int(address), size), shape, (pitch * height, pitch, 1))

    def queue_graph(self, stream, session, addresses, shapes, output_gain=1):
        """Queue a run of a CPU session on the device buffers at `addresses`."""
        assert stream and stream not in self.copy_streams

        def run_session():
            inputs = {}
            for value in session.get_inputs():
                dtype, shape = np.dtype(DTYPES[value.type]), shapes.get(value.name, ())
                size = math.prod(shape) * dtype.itemsize
                inputs[value.name] = self._view_memory(addresses[value.name], size).view(dtype).reshape(shape)
            for value, result in zip(session.get_outputs(), session.run(None, inputs)):
                self._view_memory(addresses[value.name], result.nbytes).view(result.dtype)[:] = (
                    result.ravel() * output_gain
                )

        self._queue_work(stream, run_session)

    def cuInit(self, Flags):
        return (OK,)

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDevicePrimaryCtxRetain(self, dev):
        return OK, "primary"

    def cuCtxSetCurrent(self, ctx):
        self.thread_state.context = ctx
        return (OK,)

    def cuMemGetInfo(self):
        return OK, 2**33, 2**33

    def cuMemAlloc(self, bytesize):
        if bytesize > self.max_allocation_bytes:
            return OUT_OF_MEMORY, None
        return self._allocate_memory(self.device_buffers, bytesize)

    def cuMemHostAlloc(self, bytesize, Flags):
        return self._allocate_memory(self.pinned_buffers, bytesize)

    def cuMemFree(self, dptr):
        return self._free_resource(self.device_buffers, dptr)

    def cuMemFreeHost(self, p):
        return self._free_resource(self.pinned_buffers, p)

    def cuStreamCreate(self, Flags):
        assert Flags == 1, "a blocking stream would synchronise with the default stream"
        return self._create_handle(self.streams, deque())

    def cuStreamDestroy(self, hStream):
        return self._free_resource(self.streams, hStream)

    def cuEventCreate(self, Flags):
        return self._create_handle(self.events, None)

    def cuEventDestroy(self, hEvent):
        return self._free_resource(self.events, hEvent)

    def cuEventRecord(self, hEvent, hStream):
        self.events[hEvent] = (hStream, lambda: None)
        return self._queue_work(*self.events[hEvent])

    def cuEventSynchronize(self, hEvent):
        self._run_stream_until(*self.events[hEvent])
        return (OK,)

    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        return self._queue_copy(dstDevice, srcHost, ByteCount, hStream, dstDevice)

    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        return self._queue_copy(dstHost, srcDevice, ByteCount, hStream, srcDevice)

    def cuMemcpy3DAsync(self, pCopy, hStream):
        assert pCopy.srcMemoryType == pCopy.dstMemoryType == self.CUmemorytype.CU_MEMORYTYPE_DEVICE
        shape = (pCopy.Depth, pCopy.Height, pCopy.WidthInBytes)
        source = self._view_pitched(pCopy.srcDevice, pCopy.srcPitch, pCopy.srcHeight, shape)
        target = self._view_pitched(pCopy.dstDevice, pCopy.dstPitch, pCopy.dstHeight, shape)
        return self._queue_work(hStream, lambda: np.copyto(target, source))


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses, self._shapes, self._workspace = engine, {}, {}, None

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return all(length <= limit for length, limit in zip(shape[-3:], self._engine._max_shapes.get(name, ())))

    def update_device_memory_size_for_shapes(self):
        return 16 * max(map(math.prod, self._shapes.values()))

    def set_device_memory(self, memory, size):
        assert (
            len(self._engine._environment.driver.device_buffers[memory])
            >= size
            >= self.update_device_memory_size_for_shapes()
        )
        self._workspace = memory

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        engine = self._engine
        assert self._workspace in engine._environment.driver.device_buffers
        gain = engine._environment.network_gain if engine._is_network else engine._environment.wrapper_gain
        engine._environment.driver.queue_graph(
            stream_handle, engine._session, dict(self._addresses), dict(self._shapes), gain
        )
        return True


class IRuntimeCache:
    def __init__(self, environment):
        self._environment = environment

    def deserialize(self, blob):
        self._environment.loaded_kernel_caches.append(blob)
        return True

    def serialize(self):
        return b"kernels"


class IRuntimeConfig:
    def __init__(self, environment):
        self._environment, self._strategy, self._cache = environment, None, None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._environment)

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine:
    """Its plan is JSON: a network's maximum tile, or the fields of a `TextGraph`."""

    def __init__(self, environment, plan):
        self._environment, self._is_network = environment, isinstance(plan, list)
        if self._is_network:
            content, self._max_shapes = (
                environment.file.serialise(fp32=True),
                {"input": environment.file.metadata.get_input_shape(plan)},
            )
        else:
            content, self._max_shapes = TextGraph(**plan).serialise(), plan["max_input_shapes"]
        self._session = create_cpu_session(content)

    def get_tensor_mode(self, name):
        is_input = name in [value.name for value in self._session.get_inputs()]
        return real_trt.TensorIOMode.INPUT if is_input else real_trt.TensorIOMode.OUTPUT

    def create_runtime_config(self):
        assert self._environment.trt.__name__ == "tensorrt_rtx"
        return IRuntimeConfig(self._environment)

    def create_execution_context(self, strategy):
        if isinstance(strategy, IRuntimeConfig):  # the second overload
            assert strategy._cache
            strategy = strategy._strategy
        assert strategy == real_trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class Runtime:
    def __init__(self, environment):
        self._environment = environment

    def deserialize_cuda_engine(self, serialized_engine):
        plan = json.loads(serialized_engine)
        return ICudaEngine(self._environment, plan) if plan else None


class IOBinding:
    def __init__(self):
        self.addresses, self.shapes = {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert device_type == "cuda"
        self.addresses[name], self.shapes[name] = buffer_ptr, shape

    bind_output = bind_input


class InferenceSession:
    def __init__(self, driver, cpu_session, providers):
        ((self._provider, options),) = providers
        self._driver, self._session, self._stream = driver, cpu_session, int(options["user_compute_stream"])

    def get_providers(self):
        return [self._provider]

    def get_outputs(self):
        return self._session.get_outputs()

    def disable_fallback(self):
        pass

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, iobinding, run_options):
        self._driver.queue_graph(self._stream, self._session, iobinding.addresses, iobinding.shapes)


def install_fake_gpu(monkeypatch, file, driver=None):
    """Patch in the fakes, and return a namespace of their settings and recorded calls."""
    environment = SimpleNamespace(
        driver=driver or Driver(), file=file, network_gain=1, wrapper_gain=1, max_built_voxels=math.inf
    )
    environment.built_tiles, environment.built_graphs, environment.loaded_kernel_caches = [], [], []
    # With so little memory, the engine's tile is small, so its parity check is fast.
    environment.hardware = DeviceProperties(0, "Fake GPU", (8, 6), 2**25, (13, 0))
    environment.trt = ModuleType("tensorrt_rtx")
    for name in ("__version__", "ILogger", "ExecutionContextAllocationStrategy", "TensorIOMode"):
        setattr(environment.trt, name, getattr(real_trt, name))
    environment.trt.Runtime = lambda logger: Runtime(environment)

    def build_engine(trt, file, tile, fp32, context, timings):
        environment.built_tiles.append(tile)
        if math.prod(tile) > environment.max_built_voxels:
            raise DeviceMemoryError("the builder is out of memory")
        return Engine(json.dumps(tile).encode(), tile, "tensorrt_rtx", trt.__version__, "fp32" if fp32 else "fp16")

    def build_graph_engine(trt, graph, context, timings):
        environment.built_graphs.append(graph)
        return Engine(json.dumps(asdict(graph)).encode(), (), "tensorrt_rtx", trt.__version__, "fp32")

    def create_session(content, options, providers):
        content = file.serialise(fp32=True) if content == file.content else content
        return InferenceSession(environment.driver, create_cpu_session(content), providers)

    ort = SimpleNamespace(SessionOptions=onnxruntime.SessionOptions, RunOptions=onnxruntime.RunOptions)
    ort.InferenceSession, ort.cuda_version, ort.preload_dlls = create_session, "13.0", lambda: None
    ort.get_available_providers = lambda: ["CUDAExecutionProvider"]
    environment.ort = ort
    modules = {"cuda.bindings.driver": environment.driver, "onnxruntime": ort}
    monkeypatch.setattr(DeviceProperties, "import_library", lambda _, name: modules[name])
    for module in ("tensorrt.backend", "onnxruntime"):
        monkeypatch.setattr(f"jvs.runtime.backends.{module}.query_device_properties", lambda _: environment.hardware)
    monkeypatch.setattr("jvs.runtime.backends.tensorrt.backend.import_tensorrt", lambda *_: environment.trt)
    monkeypatch.setattr("jvs.runtime.backends.tensorrt.provider.build_engine", build_engine)
    monkeypatch.setattr("jvs.runtime.backends.tensorrt.provider.build_graph_engine", build_graph_engine)
    return environment
