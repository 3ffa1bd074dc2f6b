"""TensorRT: building engines, caching them, and running them."""

from jvs.runtime.backends.tensorrt.backend import TensorRtBackend as create_backend

__all__ = ["create_backend"]
