"""Training patches, read from disk on demand so that memory use does not grow with the dataset."""

import logging
import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from tqdm import tqdm

from jvs.runtime.arrays import (
    Array,
    Region,
    Shape,
    format_shape,
    get_region_shape,
    intersect_regions,
    make_full_region,
    permute_axes,
    unpermute_axes,
)
from jvs.runtime.errors import JvsError
from jvs.runtime.models.metadata import Padding
from jvs.runtime.settings import Options
from jvs.runtime.tasks import get_task
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.volumes.base import DerivedVolume, MeanVolume, Volume
from jvs.runtime.volumes.resampling import DownsampledVolume, compute_nearest_indices
from jvs.runtime.volumes.sampling import find_constant_voxels
from jvs.train.core.backend import create_model_metadata
from jvs.train.core.inputs import OpenInput, add_error_context
from jvs.train.core.network import Network

log = logging.getLogger("jvs")
_MIN_THICKNESS, _MIN_WIDTH = 4, 12
"""In voxels, for a volume's shortest axis and for the other two. A smaller patch contains no structure."""
_TOTAL_VALIDATION_REGION_COUNT = 24
"""Divided among all tomograms, so that validation time does not depend on their number."""
_VALIDATION_FRACTION, _MIN_VALIDATION_REGION_COUNT, _VALIDATION_LENGTH_RANGE = 0.08, 4, (4, 24)
"""A region's edge length makes the minimum count of regions hold this fraction of the voxels, clipped to the range."""
_STRICT_ATTEMPT_COUNT, _MAX_ATTEMPT_COUNT = 4, 200
"""The first attempts require a mostly valid patch. Later ones accept any valid voxel, which a thin mask needs."""
_MAX_HALF_DIFFERENCE = 8
"""In standard deviations. Without clipping, an outlier in one half would dominate a step's gradient."""
_MIN_HALF_DIFFERENCE_STD = 1e-3
"""Relative to the volume's. Halves that differ by less are copies of one volume, up to rounding."""
_ANCHOR_COUNT, _ANCHORS_PER_PLANE = 2048, 32


@dataclass(frozen=True)
class Patch:
    """The arrays of one region, normalised and in the network's axis order."""

    noisy: Array
    valid_mask: Array
    """True for voxels that are inside the mask and not a constant fill value."""
    difference: Array | None
    """(even - odd) / 2, which is noise with the same spectrum as the noise in `noisy`."""
    source_indices: tuple[Array, ...]
    """For each axis, each voxel's index in the unpadded patch. A padding voxel has that of the voxel it mirrors."""


class Tomogram:
    """A source of patches, with up to `max_validation_count` regions held out for validation.

    Its shape, regions and patches are in `network`'s axis order, which may be a permutation of the stored one.
    """

    def __init__(
        self, volume: Volume, mask: Volume | None, network: Network, max_validation_count: int, label: str = ""
    ) -> None:
        (thickness, width, _), shape_text = sorted(volume.shape), format_shape(volume.shape)
        if thickness < _MIN_THICKNESS or width < _MIN_WIDTH:
            min_shape = format_shape((_MIN_THICKNESS, _MIN_WIDTH, _MIN_WIDTH))
            raise JvsError(f"shape {shape_text} is too small to train on; the minimum is {min_shape}, in any order")
        if mask and mask.shape != volume.shape:
            raise JvsError(f"mask shape {format_shape(mask.shape)} differs from volume shape {shape_text}")
        self.params = estimate_params(network, volume)
        if self.params.transform:
            volume, mask = _downsample_inputs(volume, mask, self.params.transform.shape)
            self.params = get_task(create_model_metadata(network)).estimate_direct_params(volume)
        self.volume, self.mask, self.label = volume, mask, label
        self.shape = permute_axes(volume.shape, self.params.axes)
        if self.params.scale == 0:
            raise JvsError("the volume is constant")
        rng, voxel_count = np.random.default_rng(0), math.prod(self.shape)
        self._anchors: Array | None = None  # (N, 3) points in the mask, around which patches are drawn
        if mask:
            anchors, voxel_count = _draw_anchors(mask, rng)
            self._anchors = anchors[:, self.params.axes]
        validation_voxels = _VALIDATION_FRACTION * voxel_count
        length = int(np.clip((validation_voxels / _MIN_VALIDATION_REGION_COUNT) ** (1 / 3), *_VALIDATION_LENGTH_RANGE))
        region_count = min(max_validation_count, max(1, int(validation_voxels / length**3)))
        self.validation_regions = [self.draw_patch((length,) * 3, rng)[0] for _ in range(region_count)]

    def read_patch(self, region: Region) -> Patch:
        voxels = self._read_voxels(self.volume, region)
        noisy, difference = self.params.normalise(voxels), None
        if isinstance(self.volume, MeanVolume):
            difference = ((self._read_voxels(self.volume.even, region) - voxels) / self.params.scale).astype(np.float32)
            difference = (difference - difference.mean()).clip(-_MAX_HALF_DIFFERENCE, _MAX_HALF_DIFFERENCE)
        valid_mask = ~find_constant_voxels(voxels)
        if self.mask:
            valid_mask &= self._read_voxels(self.mask, region) > 0
        return Patch(noisy, valid_mask, difference, tuple(map(np.arange, noisy.shape)))

    def read_padded_patch(self, region: Region, shape: Shape, context: int, padding: Padding) -> Patch:
        """Pad `region` to `shape` plus `context` on each side: with real context, then as the runtime pads."""
        expanded = tuple(slice(span.start - context, span.stop + context) for span in region)
        available = intersect_regions(expanded, make_full_region(self.shape))
        widths = [
            (inside.start - (span.start - context), span.start + length + context - inside.stop)
            for span, inside, length in zip(region, available, shape)
        ]

        def pad_array(values: Array) -> Array:
            return np.pad(values, widths, "symmetric") if padding == "reflect" else np.pad(values, widths)

        patch = self.read_patch(available)
        difference = None if patch.difference is None else pad_array(patch.difference)
        indices = tuple(np.pad(each, width, "symmetric") for each, width in zip(patch.source_indices, widths))
        return Patch(pad_array(patch.noisy), np.pad(patch.valid_mask, widths), difference, indices)

    def _read_voxels(self, volume: Volume, region: Region) -> Array:
        return volume.read(unpermute_axes(region, self.params.axes)).transpose(self.params.axes)

    def draw_patch(self, shape: Shape, rng: Generator) -> tuple[Region, Patch]:
        """Return a random patch that is mostly valid, or else the most valid of several attempts."""
        best, best_fraction, size = None, 0.0, np.minimum(shape, self.shape)
        for attempt in range(_MAX_ATTEMPT_COUNT):
            point = rng.integers(self.shape) if self._anchors is None else rng.choice(self._anchors)
            region = self._clamp_region(point - rng.integers(size // 4, size - size // 4), size)  # in its central half
            patch = self.read_patch(region)
            if (valid_fraction := float(patch.valid_mask.mean())) > best_fraction:
                best, best_fraction = (region, patch), valid_fraction
            if best and (best_fraction > 1 / 2 or attempt >= _STRICT_ATTEMPT_COUNT):
                return best
        raise JvsError(f"all {_MAX_ATTEMPT_COUNT} sampled patches are constant or outside the mask")

    def resize_region(self, region: Region, shape: Shape) -> Region:
        """Return a region of `shape` with the same centre, shifted and clipped to lie inside the volume."""
        size = np.minimum(shape, self.shape)
        starts = np.array([(span.start + span.stop - length) // 2 for span, length in zip(region, size)])
        return self._clamp_region(starts, size)

    def _clamp_region(self, starts: Array, size: Array) -> Region:
        starts = np.clip(starts, 0, self.shape - size)
        return tuple(slice(int(start), int(start + length)) for start, length in zip(starts, size))

    def make_training_mask(self, region: Region) -> Array:
        return ~make_region_mask(region, self.validation_regions)


class _DownsampledMask(DerivedVolume):
    """Nearest-neighbour sampling, which preserves a mask's values."""

    def __init__(self, source: Volume, shape: Shape) -> None:
        super().__init__(source)
        self.shape = shape

    def read_into(self, region: Region, out: Array) -> None:
        indices = list(map(compute_nearest_indices, self.source.shape, self.shape, region))
        voxels = self.source.read(tuple(slice(int(each[0]), int(each[-1]) + 1) for each in indices))
        out[...] = voxels[np.ix_(*(each - each[0] for each in indices))]


def _downsample_inputs(volume: Volume, mask: Volume | None, shape: Shape) -> tuple[Volume, Volume | None]:
    """Return `volume` and `mask` at `shape`, as in inference. Only the first frame of a series is kept."""
    if shape == volume.get_frame(0).shape:
        return volume, mask
    parts = [DownsampledVolume(part.get_frame(0), shape) for part in volume.parts]
    return MeanVolume(*parts) if len(parts) == 2 else parts[0], mask and _DownsampledMask(mask.get_frame(0), shape)


def estimate_params(network: Network, volume: Volume) -> PreprocessingParams:
    """Return the preprocessing parameters that inference with `network` would use for `volume`'s first frame."""
    return next(get_task(create_model_metadata(network)).estimate_frame_params(volume, Options()))


def prepare_tomograms(inputs: list[OpenInput], network: Network) -> list[Tomogram]:
    """Estimate each input's preprocessing parameters, and assign the validation regions round-robin."""
    tomograms = []
    for index, each in enumerate(tqdm(inputs, "estimating parameters", disable=None, delay=2)):
        region_count = len(range(index, _TOTAL_VALIDATION_REGION_COUNT, len(inputs)))
        with add_error_context(each.label):
            tomograms.append(Tomogram(each.volume, each.mask, network, region_count, each.label))
        for warning in tomograms[-1].params.warnings:
            log.warning("%s: %s", each.label, warning)
    return tomograms


def check_halves_differ(tomograms: list[Tomogram]) -> None:
    """Reject identical halves, from which a network would learn the identity."""
    for tomogram in tomograms:
        difference = tomogram.draw_patch((32, 32, 32), np.random.default_rng(0))[1].difference
        if difference is None or difference.std() < _MIN_HALF_DIFFERENCE_STD:
            raise JvsError(f"{tomogram.label}: the even and odd halves are the same volume")


def make_region_mask(outer: Region, regions: list[Region]) -> Array:
    """Return a boolean array of `outer`'s shape that is True inside any of `regions`."""
    mask = np.zeros(get_region_shape(outer), bool)
    for inner in regions:
        mask[tuple(slice(max(0, i.start - o.start), max(0, i.stop - o.start)) for i, o in zip(inner, outer))] = True
    return mask


def _draw_anchors(mask: Volume, rng: Generator) -> tuple[Array, int]:
    """Return (N, 3) points distributed uniformly over the mask, and its voxel count. Reads one plane at a time."""
    points, counts = [], []
    for z in range(mask.shape[0]):
        indices = np.flatnonzero(mask.read_plane(z) > 0)
        if indices.size:
            points.append([(z, *divmod(int(i), mask.shape[2])) for i in rng.choice(indices, _ANCHORS_PER_PLANE)])
            counts.append(indices.size)
    if not counts:
        raise JvsError("the mask is empty: no voxel is above 0")
    planes = rng.choice(len(counts), _ANCHOR_COUNT, p=np.divide(counts, sum(counts)))
    return np.array(points, np.int32)[planes, rng.integers(_ANCHORS_PER_PLANE, size=_ANCHOR_COUNT)], sum(counts)
