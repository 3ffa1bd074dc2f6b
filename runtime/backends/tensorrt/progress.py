"""Runs an engine build with a progress display, and cancels it on Ctrl-C."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from types import ModuleType
from typing import Any

from tqdm import tqdm

log = logging.getLogger("jvs")
_REDRAW_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 20
"""The interval between progress messages when there is no terminal, as in a cluster job."""


def run_monitored_build(trt: ModuleType, config: Any, build_network: Callable[[], Any]) -> Any:
    """Return the result of `build_network`, which must use the builder configuration `config`.

    It runs on a worker thread: on the main one, KeyboardInterrupt would be raised in a callback, and be ignored there.
    """
    config.progress_monitor = monitor = _create_monitor(trt)
    disable = None if log.isEnabledFor(logging.INFO) else True  # with None, tqdm draws only on a terminal
    with ThreadPoolExecutor(1, "jvs-build") as pool, tqdm(bar_format="{desc}", leave=False, disable=disable) as bar:
        try:
            future = pool.submit(build_network)
            start_time = last_log_time = time.monotonic()
            while not wait([future], _REDRAW_SECONDS).done:
                now = time.monotonic()
                text = f"building the engine, {now - start_time:.0f} s: {monitor.status}"
                if not bar.disable:
                    bar.set_description_str(text)
                elif now - last_log_time >= _LOG_INTERVAL_SECONDS:
                    log.info("%s", text)
                    last_log_time = now
        finally:
            monitor.stop_event.set()
    return future.result()


def _create_monitor(trt: ModuleType) -> Any:
    class BuildMonitor(trt.IProgressMonitor):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.stop_event = threading.Event()
            self.status = "starting"
            self._step_counts: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._step_counts[phase_name] = num_steps
            self.status = phase_name

        def step_complete(self, phase_name: str, step: int) -> bool:
            self.status = f"{phase_name}, step {step + 1} of {self._step_counts.get(phase_name)}"
            return not self.stop_event.is_set()

        def phase_finish(self, phase_name: str) -> None:
            self._step_counts.pop(phase_name, None)

    return BuildMonitor()
