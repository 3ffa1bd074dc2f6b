"""Whether upload, compute and download overlap on each GPU backend, on a fake device that simulates their latencies.

    python -m benchmarks.overlap

The real backend code runs on the tests' fake driver. The fake has one engine for uploads, one for kernels and one for
downloads, and each stream runs its work in order. It moves no data: waiting for a stream sleeps until its work would
have finished. Nothing here is a measurement of a GPU.
"""

import contextlib
import math
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.common import report_table
from jvs.runtime import Model
from jvs.runtime.backends.torch.graph import Graph
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, INPUT, OUTPUT, ModelFile
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import ArrayVolume, VolumeWriter
from tests.runtime import fake_gpu
from tests.runtime.fake_torch_cuda import install_fake_torch_cuda

TILE_SHAPE, VOLUME_SHAPE = (72, 128, 128), (1640, 128, 128)  # 50 tiles
CASES = ((3, 3, 3), (3, 1, 1), (1, 3, 1), (1, 1, 3))
"""The simulated seconds per volume in each of `ENGINES`."""
ENGINES = ("upload", "compute", "download")
MIN_TIMED_BYTES = 2**19
"""Smaller copies, of indices and statistics, take no time."""


class Timeline:
    """Tracks the time at which each engine and each stream becomes idle."""

    def __init__(self):
        self.seconds_per_unit, self.busy_seconds = defaultdict(float), defaultdict(float)
        self._idle_time, self._lock = defaultdict(float), threading.Lock()

    def queue_work(self, stream, engine, unit_count):
        with self._lock:
            duration = unit_count * self.seconds_per_unit[engine]
            start = max(time.perf_counter(), self._idle_time[stream], self._idle_time[engine])
            self._idle_time[stream] = self._idle_time[engine] = start + duration
            self.busy_seconds[engine] += duration

    def queue_copy(self, stream, engine, byte_count):
        if byte_count >= MIN_TIMED_BYTES:
            self.queue_work(stream, engine, byte_count)

    def wait_for_stream(self, stream):
        time.sleep(max(0, self._idle_time[stream] - time.perf_counter()))


class TimedDriver(fake_gpu.Driver):
    def __init__(self, timeline):
        super().__init__()
        self.timeline = timeline

    def cuEventRecord(self, hEvent, hStream):
        self.events[hEvent] = hStream
        return (fake_gpu.OK,)

    def cuEventSynchronize(self, hEvent):
        self.timeline.wait_for_stream(self.events[hEvent])
        return (fake_gpu.OK,)

    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        self.timeline.queue_copy(hStream, "upload", ByteCount)
        return (fake_gpu.OK,)

    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        self.timeline.queue_copy(hStream, "download", ByteCount)
        return (fake_gpu.OK,)

    def cuMemcpy3DAsync(self, pCopy, hStream):
        return (fake_gpu.OK,)

    def queue_graph(self, stream, session, addresses, shapes, output_gain=1):
        self.timeline.queue_work(stream, "compute", {INPUT, OUTPUT} <= addresses.keys())


def install_timed_torch(monkeypatch, timeline):
    """Tensors of the fake device are slices of uint8 buffers, and those of the host come from NumPy."""

    class DelayedStream:
        def __init__(self, device, priority=0):
            pass

        def record_event(self, event):
            return SimpleNamespace(synchronize=lambda: timeline.wait_for_stream(self))

    def copy_tensor(target, source, non_blocking=False):
        if non_blocking:
            engine = "upload" if target.untyped_storage().resizable() else "download"
            timeline.queue_copy(cuda_state.stream, engine, source.nbytes)

    def compute_outputs(graph, inputs):
        timeline.queue_work(cuda_state.stream, "compute", INPUT in inputs)
        return {}

    cuda_state = install_fake_torch_cuda(monkeypatch, DelayedStream)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_tensor)
    monkeypatch.setattr(Graph, "compute_outputs", compute_outputs)


class NullWriter(VolumeWriter):
    def write(self, region, values):
        pass


def measure_case(model: Model, timeline, stage_seconds):
    volume, task = ArrayVolume(np.broadcast_to(np.float32(1), VOLUME_SHAPE)), model.task
    params = PreprocessingParams(auxiliary_inputs=dict(task.generate_auxiliary_inputs()))
    job = FrameJob(task, volume, params, NullWriter(), TILE_SHAPE)
    volume_bytes = 4 * math.prod(VOLUME_SHAPE)
    unit_counts = (volume_bytes, sum(1 for _ in job.generate_tiles()), volume_bytes)
    timeline.seconds_per_unit.update(zip(ENGINES, np.divide(stage_seconds, unit_counts)))
    timeline.busy_seconds.clear()
    start_time = time.perf_counter()
    model._pipeline.run_frames([job], lambda voxel_count: None)
    seconds = time.perf_counter() - start_time
    row = {f"{engine}, s": timeline.busy_seconds[engine] for engine in ENGINES}
    return row | {"wall, s": seconds, "over the slowest stage": seconds / max(row.values())}


def main():
    rows = []
    for backend in ("tensorrt", "onnxruntime", "torch"):
        with pytest.MonkeyPatch.context() as monkeypatch, contextlib.ExitStack() as stack:
            monkeypatch.setenv("JVS_CACHE", stack.enter_context(tempfile.TemporaryDirectory()))
            timeline = Timeline()
            model_file = ModelFile.read(BUNDLED_DENOISING_MODEL)
            environment = fake_gpu.install_fake_gpu(monkeypatch, model_file, TimedDriver(timeline))
            environment.hardware = replace(environment.hardware, total_bytes=2**33)
            install_timed_torch(monkeypatch, timeline)
            for name in ("check_parity", "tensorrt.backend.check_parity", "tensorrt.backend.check_graph_parity"):
                monkeypatch.setattr(f"jvs.runtime.backends.{name}", lambda *_: None)  # the fake computes no values
            monkeypatch.setattr("jvs.runtime.streaming.device_tile.DeviceTile.merge_statistics", lambda _: None)
            model = stack.enter_context(Model.load(backend=backend, device="cuda"))
            measure_case(model, timeline, (0, 1e-3, 0))  # compiles the wrapper graphs
            rows += [{"backend": backend} | measure_case(model, timeline, case) for case in CASES]
    report_table("overlap", rows)


if __name__ == "__main__":
    main()
