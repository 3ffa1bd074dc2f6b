"""Feeds the work items of frames from any number of threads to one tile executor."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from jvs.runtime.arrays import Shape, count_voxels
from jvs.runtime.backends.base import Backend
from jvs.runtime.errors import JvsError
from jvs.runtime.streaming.executor import TileExecutor
from jvs.runtime.streaming.host_executor import HostExecutor
from jvs.runtime.streaming.job import FrameJob

_QUEUED_ITEMS_PER_WORKER = 2
"""One running and one waiting, so that no worker idles and a failure cancels the rest promptly."""


class Pipeline:
    """The executor's buffers have one layout at a time, so a frame with another layout waits for running items."""

    _inference_pid: int | None = None
    """The process that first ran any model. The threads that libraries started there do not survive a fork."""

    def __init__(self, backend: Backend) -> None:
        self.executor = _create_executor(backend)
        self._workers = ThreadPoolExecutor(self.executor.worker_count, "jvs-tile")
        self._submit_lock = threading.Lock()
        self._submitted: list[Future[Any]] = []
        """The unfinished work of all frames."""
        self._layout: Hashable = None
        self._is_started = self._is_closed = False
        if backend.has_run_inference:
            Pipeline._inference_pid = os.getpid()

    @classmethod
    def reject_fork(cls) -> None:
        """Raise in a forked child of a process that has run a model, where a backend would deadlock."""
        if cls._inference_pid not in (None, os.getpid()):
            raise JvsError(
                "a model cannot run in a process that was forked after its parent ran one; "
                'use multiprocessing.get_context("spawn"), and load the model in each process'
            )

    def check_usable(self) -> None:
        """Raise if the pipeline is closed, or was inherited through a fork."""
        self.reject_fork()
        if self._is_closed:
            raise JvsError("the model is closed; load it again")

    def start_preparation(self, input_shape: Shape) -> None:
        """Before the first frame, let the backend specialise for `input_shape` while the caller estimates parameters.

        An error is ignored here. It recurs, and is raised, when the frame runs.
        """
        self._record_process()
        if not self._is_started and self._submit_lock.acquire(blocking=False):
            try:
                if not self._is_started:
                    self._submit_work(lambda: self.executor.backend.prepare_network(input_shape))
            finally:
                self._submit_lock.release()

    def run_frames(self, jobs: Iterable[FrameJob], report_voxels: Callable[[int], object]) -> None:
        """Write the result of each frame. `report_voxels` gets the number of input voxels as they are completed."""
        self._record_process()
        pending: deque[Future[int]] = deque()

        def limit_pending_items(max_count: int) -> None:
            while len(pending) > max_count:
                report_voxels(pending[0].result())
                pending.popleft()

        try:
            for job in jobs:
                if job.params.scale == 0:
                    job.write_constant_result()
                    report_voxels(count_voxels(job.required_region))
                    continue
                with self._submit_lock:  # one frame's items are queued together, so the layout seldom changes
                    self.check_usable()
                    self._apply_layout(job)
                    for work_item in self.executor.generate_work_items(job):
                        limit_pending_items(_QUEUED_ITEMS_PER_WORKER * self.executor.worker_count)
                        self.check_usable()
                        pending.append(self._submit_work(work_item))
            limit_pending_items(0)
        finally:
            wait([future for future in pending if not future.cancel()])

    def close(self) -> None:
        """Finish the queued items, then free the threads, the buffers and the backend."""
        self._is_closed = True
        with self._submit_lock:
            self._workers.shutdown()
            self.executor.close()
            self.executor.backend.close()

    def _record_process(self) -> None:
        self.check_usable()
        Pipeline._inference_pid = os.getpid()

    def _submit_work[T](self, work: Callable[[], T]) -> Future[T]:
        self._is_started = True
        future = self._workers.submit(work)
        self._submitted = [*(each for each in self._submitted if not each.done()), future]
        return future

    def _apply_layout(self, job: FrameJob) -> None:
        layout = self.executor.get_layout(job)
        if layout == self._layout:
            return
        wait([future for future in self._submitted if not future.cancelled()])
        self._is_started, self._layout = True, None
        self.executor.free_buffers()  # first, so that two sets of buffers are never allocated together
        input_shape = job.metadata.get_input_shape(job.network_tile_shape)
        self.executor.backend.prepare_network(job.metadata.get_tensor_shape(input_shape))
        self.executor.allocate_buffers(job)
        self._layout = layout


def _create_executor(backend: Backend) -> TileExecutor:
    if backend.device is None:
        return HostExecutor(backend)
    from jvs.runtime.streaming.device_executor import DeviceExecutor  # a run on the CPU starts sooner without it

    return DeviceExecutor(backend, backend.device)
