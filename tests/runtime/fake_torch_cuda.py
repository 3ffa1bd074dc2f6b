"""Lets the torch backend's CUDA code run on CPU tensors. Streams and events are fakes that complete immediately."""

import contextlib
import threading
from types import SimpleNamespace

import torch


def install_fake_torch_cuda(monkeypatch, stream_type=None):
    """Return the thread-local state, whose `stream` is the current one."""
    thread_state, create_tensor = threading.local(), torch.empty

    class ImmediateStream:
        def __init__(self, device, priority=0):
            pass

        def record_event(self, event):
            return event

    @contextlib.contextmanager
    def use_stream(stream):
        thread_state.stream = stream
        yield
        thread_state.stream = None

    monkeypatch.setattr("jvs.runtime.backends.torch.backend._select_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(torch, "empty", lambda *sizes, pin_memory=False, **options: create_tensor(*sizes, **options))
    monkeypatch.setattr(torch.cuda, "Stream", stream_type or ImmediateStream)
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Fake GPU")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**33, 2**33))
    return thread_state
