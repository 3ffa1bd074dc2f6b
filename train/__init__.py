"""Networks, objectives, the training loop, simulators and metrics."""

import jvs.runtime  # noqa: F401  (disables telemetry before torch's exporter can import ONNX Runtime)
