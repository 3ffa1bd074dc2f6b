"""The interface between the pipeline and the code that reads, computes and writes tiles."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from jvs.runtime.arrays import Shape
from jvs.runtime.backends.base import Backend
from jvs.runtime.errors import check_cancelled
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.timer import StageTimer

WorkItem = Callable[[], int]
"""Reads, computes and writes part of a frame, and returns the number of input voxels that it completed."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that an executor and its backend need for one tile shape."""

    host_bytes: float
    device_bytes: float = 0.0


class TileExecutor(ABC):
    """Turns stored voxels into written results. Up to `worker_count` work items run concurrently.

    In the estimates, `metadata` and all shapes are in the volume's stored axis order.
    """

    worker_count: int
    max_device_bytes = 0.0
    """The limit for `MemoryEstimate.device_bytes`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.timer = StageTimer()
        self.cancelled = threading.Event()
        self._compute_lock = threading.Lock()

    @abstractmethod
    def estimate_memory(
        self, metadata: ModelMetadata, tile_shape: Shape, frame_shape: Shape, part_count: int
    ) -> MemoryEstimate:
        """Return the memory for a frame that is read from `part_count` files: 1, or 2 for halves."""

    @abstractmethod
    def estimate_io_cost(self, metadata: ModelMetadata, tile_shape: Shape, frame_shape: Shape) -> float:
        """Return the host time for one tile that depends on its shape, in units of the network's time per voxel."""

    @abstractmethod
    def get_layout(self, job: FrameJob) -> Hashable:
        """Return a key that is equal for jobs that can share buffers."""

    @abstractmethod
    def allocate_buffers(self, job: FrameJob) -> None:
        """Prepare for jobs with the layout of `job`. The buffers of the previous layout have been freed."""

    @abstractmethod
    def free_buffers(self) -> None:
        """Free what `allocate_buffers` allocated. No work item may be running."""

    @abstractmethod
    def generate_work_items(self, job: FrameJob) -> Iterator[WorkItem]:
        """Yield the work items that produce the frame's result."""

    def close(self) -> None:
        """Free all buffers and threads."""
        self.free_buffers()

    def check_cancelled(self, job: FrameJob) -> None:
        """Raise if all of the model's inference, or the run that `job` belongs to, is cancelled."""
        check_cancelled(self.cancelled)
        check_cancelled(job.cancel_event)
