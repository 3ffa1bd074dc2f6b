"""The `torch` backend. It needs PyTorch and nothing else of the `train` extra, and is imported only if selected."""

from jvs.runtime.backends.base import Backend, BackendConfig
from jvs.runtime.errors import import_optional
from jvs.runtime.models.file import ModelFile


def create_backend(file: ModelFile, config: BackendConfig) -> Backend:
    """Open the backend, or raise `UnavailableError` if PyTorch is not installed."""
    import_optional("torch", "train")
    from jvs.runtime.backends.torch.backend import TorchBackend

    return TorchBackend(file, config)
