"""Exports a run directory or a torch module to a validated ONNX file, and builds TensorRT engines from that."""

from jvs.runtime import make_lazy_getattr

__all__ = ["build_engine_file", "export_module", "export_run"]
__getattr__ = make_lazy_getattr(__name__, build_engine_file="engine", export_module="modules", export_run="modules")
