"""Times one model, backend, precision and tile in a subprocess, to isolate its startup time and peak memory."""

import json
import sys
import time

import numpy as np

from jvs.export.diagnostics.timing import time_tile
from jvs.runtime import Model


def main(model_path, backend, device, precision, edge_length, duration_seconds, launch_time, output_path):
    model = Model.load(model_path, backend=backend, device=device, precision=precision, tile=(edge_length,) * 3)
    load_seconds = time.time() - launch_time
    tile = model.select_tile_shape(model.task.make_input_shape(edge_length))
    timings = time_tile(model, tile, duration_seconds, max_run_count=200)
    np.save(output_path, timings.result)
    durations = timings.compute_seconds
    row = {"backend": model.backend.description, "tile": tile}
    row |= {"cold start, s": load_seconds + timings.warm_up_seconds, "build, s": model.backend.build_seconds}
    row |= {f"p{percentile}, ms": 1e3 * np.percentile(durations, percentile) for percentile in (50, 95, 99)}
    print(json.dumps(row | {"runs": len(durations), "Mvoxel/s": timings.result.size / np.median(durations) / 1e6}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
