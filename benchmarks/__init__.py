"""Run each benchmark from the repository root, as `python -m benchmarks.NAME`."""

import jvs.runtime  # noqa: F401  (disables telemetry)
