"""Measures the time spent in each stage of the pipeline."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator


class StageTimer:
    """`seconds` holds the wall time of each stage, summed over threads."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to `seconds[stage]`."""
        start_time = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] += time.perf_counter() - start_time
