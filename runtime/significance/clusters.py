"""Cluster-mass inference: connected components of high contrast, and a threshold on their mass."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from jvs.runtime.arrays import Array, Shape

FALSE_DISCOVERY_RATE = 0.05
SAFETY_FACTOR = 3
"""Multiplies the estimated count of false clusters, which is based on one or two null clusters."""
_TAIL_CLUSTER_COUNT = 30
_MIN_TAIL_SCALE, _PRIOR_CLUSTER_COUNT = 1.5, 5
"""The scale is approximately that of a smooth Gaussian field, and is as certain as a fit to this many clusters."""


@dataclass(frozen=True)
class Clusters:
    """The 6-connected components of the voxels at which an array is positive."""

    shape: Shape
    voxel_indices: Array
    """Flat, in ascending order."""
    labels: Array
    """The index into `masses` for each of `voxel_indices`."""
    masses: Array
    """The sum of the array over each component."""

    @classmethod
    def from_excess(cls, excess: Array) -> Self:
        indices = np.flatnonzero(excess > 0)
        labels = _label_components(indices, excess.shape)
        return cls(excess.shape, indices, labels, np.bincount(labels, excess.ravel()[indices]))

    def compute_maxima(self, values: Array) -> Array:
        """Return the maximum of `values`, an array of `shape`, in each component."""
        maxima = np.full(len(self.masses), -np.inf)
        np.maximum.at(maxima, self.labels, values.ravel()[self.voxel_indices])
        return maxima

    def compute_means(self, values: Array) -> Array:
        """Return the mean of `values`, an array of `shape`, in each component."""
        means: Array = np.bincount(self.labels, values.ravel()[self.voxel_indices]) / np.bincount(self.labels)
        return means

    def select_components(self, is_selected: Array) -> Self:
        is_kept, new_labels = is_selected[self.labels], np.cumsum(is_selected) - 1
        labels = new_labels[self.labels[is_kept]]
        return type(self)(self.shape, self.voxel_indices[is_kept], labels, self.masses[is_selected])

    def create_mask(self) -> Array:
        mask = np.zeros(self.shape, bool)
        mask.flat[self.voxel_indices] = True
        return mask


def select_min_mass(
    masses: Array, null_masses: Array, null_ratio: float, volume_ratio: float, safety_factor: float
) -> float:
    """Return the lowest cluster mass at which the expected false discovery rate is below `FALSE_DISCOVERY_RATE`.

    `masses` are those of a sample of the result. The null sample has `null_ratio` times its voxel count, and the whole
    result `volume_ratio` times. The null sample has few clusters above the threshold, so an exponential distribution
    is fitted to the square roots of its largest masses.
    """
    scores, null_scores = (np.sqrt(np.sort(values)[::-1]) for values in (masses, np.append(null_masses, 0)))
    tail_count = max(1, min(_TAIL_CLUSTER_COUNT, len(null_masses)))
    tail_start = null_scores[min(tail_count, len(null_masses))]
    tail_scale = max(_MIN_TAIL_SCALE, float(null_scores[:tail_count].mean() - tail_start))

    def find_score(false_count: float) -> float:
        """Return the score that `false_count` null clusters are expected to exceed in a sample of the result."""
        null_count = false_count * null_ratio / safety_factor
        if null_count <= tail_count:
            count = tail_count + _PRIOR_CLUSTER_COUNT  # The predictive tail is heavier, since the scale is uncertain.
            return float(tail_start + tail_scale * count * math.expm1(math.log(tail_count / null_count) / count))
        return float(null_scores[min(int(null_count), len(null_masses))])

    # The Benjamini-Hochberg step-up procedure. Without a discovery in the sample, assume one in the whole result.
    passing_ranks = (rank for rank, score in enumerate(scores, 1) if score >= find_score(FALSE_DISCOVERY_RATE * rank))
    return find_score(FALSE_DISCOVERY_RATE * max(passing_ranks, default=1 / volume_ratio)) ** 2


def _label_components(indices: Array, shape: Shape) -> Array:
    """Return consecutive component labels for sorted flat `indices`, by a vectorised union-find."""
    edges = []
    for axis, length in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        neighbours = np.searchsorted(indices, indices + stride).clip(max=len(indices) - 1)
        is_linked = (indices[neighbours] == indices + stride) & (indices // stride % length < length - 1)
        edges.append(np.stack([np.flatnonzero(is_linked), neighbours[is_linked]]))
    roots, parents = np.concatenate(edges, axis=1), np.arange(len(indices))
    while roots.size:
        np.minimum.at(parents, roots.max(axis=0), roots.min(axis=0))
        while not np.array_equal(grandparents := parents[parents], parents):
            parents = grandparents
        roots = parents[roots]
        roots = roots[:, roots[0] != roots[1]]
    return np.unique(parents, return_inverse=True)[1]
