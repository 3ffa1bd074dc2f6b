"""Groups a frame's tiles into strips of whole rows, and plans which parts of the input stay on the device.

Files are read in *chunks* of whole rows. Chunks do not overlap, and each stays on the device until the last strip that
needs it, so a voxel is read and uploaded once. If that takes too much memory, the overlap along Z is read again.
For a job with a `region`, rows are limited to the columns that the region needs.
"""

import itertools
from collections import Counter
from dataclasses import dataclass

from jvs.runtime.arrays import Region, count_voxels
from jvs.runtime.streaming.job import FrameJob
from jvs.runtime.streaming.tiles import Tile


@dataclass(frozen=True)
class Strip:
    """The tiles that share a span along Z and along Y."""

    tiles: list[Tile]
    result_region: Region
    """The whole rows of the result that the tiles produce."""
    chunk_regions: list[Region]
    """The chunks that cover the tiles' input."""


@dataclass(frozen=True)
class StripPlan:
    """The strips of a frame, in the order in which they run."""

    strips: list[Strip]

    @property
    def max_chunk_voxels(self) -> int:
        return max(count_voxels(region) for strip in self.strips for region in strip.chunk_regions)

    @property
    def max_result_voxels(self) -> int:
        return max(count_voxels(strip.result_region) for strip in self.strips)

    def count_chunk_uses(self) -> Counter[Region]:
        """Return the number of strips that need each chunk."""
        return Counter(region for strip in self.strips for region in strip.chunk_regions)

    def count_resident_chunks(self) -> int:
        """Return the peak number of chunks on the device, if strips run one at a time."""
        remaining_uses, resident, peak_count = self.count_chunk_uses(), set(), 0
        for strip in self.strips:
            resident.update(strip.chunk_regions)
            peak_count = max(peak_count, len(resident))
            remaining_uses.subtract(strip.chunk_regions)
            resident -= {region for region in strip.chunk_regions if not remaining_uses[region]}
        return peak_count


def plan_strips(job: FrameJob, max_resident_voxels: float) -> StripPlan:
    """Return the plan that reads each voxel once if its chunks fit `max_resident_voxels`, otherwise the smaller one."""
    plan = _create_plan(job, retain_z_overlap=True)
    if plan.count_resident_chunks() * plan.max_chunk_voxels <= max_resident_voxels:
        return plan
    return _create_plan(job, retain_z_overlap=False)


def _create_plan(job: FrameJob, retain_z_overlap: bool) -> StripPlan:
    groups = [list(tiles) for _, tiles in itertools.groupby(job.generate_tiles(), lambda tile: tile.valid_region[:2])]
    source_regions = [job.get_source_region(tiles[0]) for tiles in groups]
    z_spans, y_spans = (_partition_axis([region[axis] for region in source_regions]) for axis in (0, 1))
    source_columns = slice(source_regions[0][2].start, job.get_source_region(groups[0][-1])[2].stop)
    columns = job.required_region[2]
    strips = []
    for tiles, (planes, rows, _) in zip(groups, source_regions):
        chunk_planes = _select_overlapping_spans(z_spans, planes) if retain_z_overlap else [planes]
        chunk_rows = _select_overlapping_spans(y_spans, rows)
        chunk_regions: list[Region] = list(itertools.product(chunk_planes, chunk_rows, [source_columns]))
        strips.append(Strip(tiles, job.to_result_region((*tiles[0].valid_region[:2], columns)), chunk_regions))
    return StripPlan(strips)


def _partition_axis(spans: list[slice]) -> list[slice]:
    """Return disjoint spans: for each of `spans`, the part that no earlier one covers."""
    return list(itertools.starmap(slice, itertools.pairwise(sorted({spans[0].start, *(span.stop for span in spans)}))))


def _select_overlapping_spans(spans: list[slice], target: slice) -> list[slice]:
    return [span for span in spans if span.start < target.stop and span.stop > target.start]
