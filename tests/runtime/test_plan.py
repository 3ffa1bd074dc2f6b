"""Sharding, output paths and planning complexity, without any files."""

import os
from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from jvs.runtime.batch.inputs import InputSelection
from jvs.runtime.batch.plan import OutputConfig, get_shard_index
from jvs.runtime.batch.sources import Source

PATHS = st.sets(st.builds("{}/{}.mrc".format, st.sampled_from("aé"), st.integers(0, 20)), max_size=12)


def make_plan(paths, output="out"):
    return OutputConfig(Path(output)).plan_batch(InputSelection([Source(Path(path), (Path(path),)) for path in paths]))


@given(PATHS, st.lists(PATHS, min_size=1, max_size=5))
def test_shards_with_different_listings_assign_each_file_once(paths, extras):
    job_counts = Counter()
    for index, extra in enumerate(extras):
        mount = f"/mount{index}/"
        jobs = make_plan(mount + path for path in paths | extra).select_shard(index, len(extras)).jobs
        job_counts.update(str(job.source.name).removeprefix(mount) for job in jobs)
    assert all(job_counts[path] == 1 for path in paths)


def test_shards_of_sequential_names_are_balanced():
    for pattern in ("in/TS_{:03}.mrc", "runs/{}/t.mrc"):
        sizes = Counter(get_shard_index(Path(pattern.format(index)), 8) for index in range(800))
        assert len(sizes) == 8 and max(sizes.values()) < 130


@given(PATHS)
def test_plan_assigns_unique_outputs_inside_output_directory(paths):
    jobs = make_plan(paths).jobs
    assert len({job.output for job in jobs}) == len(paths)
    assert all(
        job.output.parts[0] == "out" and ".." not in job.output.parts and not job.source.error_message for job in jobs
    )


def test_plan_of_same_named_inputs_takes_linear_time(monkeypatch):
    compared = []
    commonpath = os.path.commonpath
    monkeypatch.setattr(os.path, "commonpath", lambda paths: compared.extend(paths) or commonpath(paths))
    jobs = make_plan(f"runs/{index}/t.mrc" for index in range(200)).jobs
    assert jobs[7].output == Path("out/7/t.mrc") and len(compared) <= len(jobs)
