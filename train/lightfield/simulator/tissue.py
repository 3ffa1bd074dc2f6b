"""Renders fluorescent scenes: vessels, dendrites, beads, cell bodies, packed nuclei, shells and neuropil."""

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage

from jvs.runtime.arrays import Array, Region, Shape
from jvs.train.core.rendering import splat_points

_REFERENCE_AREA = 192 * 192
"""Object counts are per this many pixels."""
_MIXED_FRACTION = 0.4
"""Scales the vessel, dendrite and bead counts of a mixed scene."""

# Sizes are in pixels. A pair is a sampling range.
_VESSEL_COUNT, _VESSEL_LENGTH, _VESSEL_CURVATURE, _VESSEL_WIDTHS = 4, 320, 0.02, ((1.2, 2.2), (1.8, 3.5))
_DENDRITE_COUNT, _DENDRITE_LENGTH, _DENDRITE_CURVATURE, _DENDRITE_WIDTH = 4, 260, 0.04, (0.9, 1.7)
_BRANCH_COUNT, _BRANCH_LENGTH, _BRANCH_CURVATURE = 5, (20, 110), 0.08
_SPINE_COUNT, _SPINE_LENGTH = 14, (4, 9)
_BEAD_COUNT, _BEAD_WIDTH = 70, (1.2, 3)
_CELL_COUNT, _CELL_RADIUS, _CELL_AXIS_SCALE = 55, (7, 17), (0.85, 1.2)
_EDGE_WIDTH = 3
_BOUNDING_RADIUS_FACTOR = 1.105
"""Enlarges an ellipsoid's bounding region to include its soft edge."""
_NUCLEUS_RADIUS_FRACTION, _NUCLEUS_ATTENUATION = 0.6, (0, 0.8)
_BRIGHTNESS, _PATH_BRIGHTNESS = (0.3, 1), (0.4, 1)
_SOMA_COUNT, _SOMA_RADIUS, _SOMA_BRIGHTNESS = 40, (6, 20), (0.03, 1)
_NUCLEUS_RADIUS, _NUCLEUS_AXIS_SCALE, _NUCLEUS_VOLUME_FRACTION = (7, 24), (0.7, 1.4), (0.4, 2.5)
"""The volume fraction counts all candidates, including those that are rejected for overlapping."""
_SHELL_COUNT, _SHELL_RADIUS, _SHELL_THICKNESS = 8, (10, 40), (2.5, 6)
_GRAIN_SIZE, _TEXTURE_LOG_STD = (1.5, 6), (0.05, 0.5)
_NEUROPIL_GRAIN_SIZE, _NEUROPIL_LOG_STD = (2, 20), (0.02, 0.7)
_TANGLE_GRAIN_SIZE, _TANGLE_THRESHOLD, _TANGLE_SLOPE = (5, 16), (0, 1.5), 8
_SLAB_PROBABILITY, _SLAB_DEPTH_FRACTION = 0.5, (0.15, 0.6)
"""With this probability, nuclei and neuropil are confined to a slab of this fraction of the depth."""
_MIN_AXIAL_SIGMA = (0.3, 1.1)
"""In slices."""
_DIRECTION_STD = (0.6, 1, 1)
"""Along (z, y, x), so that paths tend to be horizontal."""


def make_tissue(shape: Shape, kind: str, rng: Generator, aspect: float = 3.0, density: float = 1.0) -> Array:
    """Return a (Z, Y, X) scene whose slices are `aspect` pixels apart. `density` scales the object counts.

    The sparse kinds are vessels, dendrites, beads, mixed, somata and shells.
    The dense kinds are cells, nuclei, tangle and neuropil.
    """
    renderer = _TissueRenderer(shape, aspect, rng)
    fraction = _MIXED_FRACTION if kind == "mixed" else 1

    def scale_count(reference_count: int) -> int:
        return int(np.ceil(reference_count * fraction * density * shape[1] * shape[2] / _REFERENCE_AREA))

    if kind in ("vessels", "mixed"):
        renderer.add_vessels(scale_count(_VESSEL_COUNT))
    # These two draw a width even for a count of 0, so skipping the calls would change every seeded scene.
    renderer.add_dendrites(scale_count(_DENDRITE_COUNT) if kind in ("dendrites", "mixed") else 0)
    renderer.add_beads(scale_count(_BEAD_COUNT) if kind in ("beads", "mixed") else 0)
    if kind == "cells":
        renderer.add_cells(scale_count(_CELL_COUNT))
    if kind == "somata":
        renderer.add_somata(scale_count(_SOMA_COUNT))
    if kind == "shells":
        renderer.add_shells(scale_count(_SHELL_COUNT))
    if kind == "nuclei":
        renderer.add_nuclei(density)
    if kind == "tangle":
        renderer.add_tangle()
    if kind == "neuropil":
        renderer.add_neuropil()
    return renderer.scene


def sample_log_uniform(rng: Generator, bounds: tuple[float, float]) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))


def _compute_soft_mask(signed_distance: Array) -> Array:
    """Ramp from 0 to 1 across a surface. `signed_distance` is in pixels, and positive inside."""
    return (signed_distance / _EDGE_WIDTH + 0.5).clip(0, 1)


class _TissueRenderer:
    """Adds objects to `scene`. A path is an array of points, with the columns z, y, x and brightness."""

    def __init__(self, shape: Shape, aspect: float, rng: Generator) -> None:
        self.scene, self.spacing, self.rng = np.zeros(shape, np.float32), np.array([aspect, 1, 1]), rng

    def add_vessels(self, count: int) -> None:
        """Add `count` narrow and `count` wide vessels."""
        for width in [self.rng.uniform(*width_range) for width_range in _VESSEL_WIDTHS]:
            paths = [self._sample_path(self._sample_point(), _VESSEL_LENGTH, _VESSEL_CURVATURE) for _ in range(count)]
            self._render_paths(paths, width)

    def add_dendrites(self, count: int) -> None:
        paths = []
        for _ in range(count):
            shaft = self._sample_path(self._sample_point(), _DENDRITE_LENGTH, _DENDRITE_CURVATURE)
            paths.append(shaft)
            branch_lengths = self.rng.uniform(*_BRANCH_LENGTH, _BRANCH_COUNT)
            for length in (*branch_lengths, *self.rng.uniform(*_SPINE_LENGTH, _SPINE_COUNT)):
                origin = shaft[self.rng.integers(len(shaft)), :3]
                paths.append(self._sample_path(origin, length, _BRANCH_CURVATURE, is_centred=False))
        self._render_paths(paths, self.rng.uniform(*_DENDRITE_WIDTH))

    def add_beads(self, count: int) -> None:
        beads = [np.append(self._sample_point(), self.rng.uniform(*_BRIGHTNESS))[None] for _ in range(count)]
        self._render_paths(beads, self.rng.uniform(*_BEAD_WIDTH))

    def add_cells(self, count: int) -> None:
        """Add ellipsoids with a soft edge and a darker nucleus."""
        for _ in range(count):
            radius = self.rng.uniform(*_CELL_RADIUS)
            region, distance = self._sample_ellipsoid(self._sample_point(), radius, _CELL_AXIS_SCALE)
            body = _compute_soft_mask(radius - distance)
            nucleus_depth = (_NUCLEUS_RADIUS_FRACTION * radius - distance).clip(0, _EDGE_WIDTH)
            body -= self.rng.uniform(*_NUCLEUS_ATTENUATION) * nucleus_depth / _EDGE_WIDTH
            self.scene[region] = np.maximum(self.scene[region], self.rng.uniform(*_BRIGHTNESS) * body)

    def add_somata(self, count: int) -> None:
        """Add solid ellipsoids. Their brightness is log-uniform, so that dim ones occur next to bright ones."""
        for _ in range(count):
            radius = sample_log_uniform(self.rng, _SOMA_RADIUS)
            region, distance = self._sample_ellipsoid(self._sample_point(), radius, _CELL_AXIS_SCALE)
            body = sample_log_uniform(self.rng, _SOMA_BRIGHTNESS) * _compute_soft_mask(radius - distance)
            self.scene[region] = np.maximum(self.scene[region], body)

    def add_shells(self, count: int) -> None:
        """Add hollow ellipsoids, which model stained membranes."""
        for _ in range(count):
            radius, thickness = sample_log_uniform(self.rng, _SHELL_RADIUS), self.rng.uniform(*_SHELL_THICKNESS)
            region, distance = self._sample_ellipsoid(self._sample_point(), radius, _CELL_AXIS_SCALE)
            shell = _compute_soft_mask(thickness / 2 - abs(radius - thickness - distance))
            self.scene[region] += self.rng.uniform(*_BRIGHTNESS) * shell

    def add_nuclei(self, density: float) -> None:
        """Add textured ellipsoids of one nominal radius, which may touch but not overlap."""
        radius, (slab_centre, thickness) = sample_log_uniform(self.rng, _NUCLEUS_RADIUS), self._sample_slab()
        capacity = thickness * self.scene[0].size * self.spacing[0] / (4 / 3 * np.pi * radius**3)
        centres = np.empty((0, 3))
        for _ in range(int(np.ceil(capacity * density * self.rng.uniform(*_NUCLEUS_VOLUME_FRACTION)))):
            centre = self._sample_point()
            centre[0] = slab_centre + thickness * self.rng.uniform(-0.5, 0.5)
            if (np.linalg.norm((centres - centre) * self.spacing, axis=1) > 2 * radius).all():
                centres = np.vstack([centres, centre])
                region, distance = self._sample_ellipsoid(centre, radius, _NUCLEUS_AXIS_SCALE)
                body = self.rng.uniform(*_BRIGHTNESS) * _compute_soft_mask(radius - distance)
                self.scene[region] = np.maximum(self.scene[region], body)
        self.scene *= self._sample_texture(_GRAIN_SIZE, _TEXTURE_LOG_STD)

    def add_tangle(self) -> None:
        """Add irregular textured objects, by thresholding a Gaussian random field."""
        excess = self._sample_field(_TANGLE_GRAIN_SIZE) - self.rng.uniform(*_TANGLE_THRESHOLD)
        self.scene += _compute_soft_mask(_TANGLE_SLOPE * excess) * self._sample_texture(_GRAIN_SIZE, _TEXTURE_LOG_STD)

    def add_neuropil(self) -> None:
        """Add diffuse fluorescence, from almost uniform to strongly textured."""
        slab_centre, thickness = self._sample_slab()
        z = np.arange(len(self.scene))[:, None, None] + 0.5
        slab_mask = _compute_soft_mask(thickness / 2 + 1 - abs(z - slab_centre))
        self.scene += slab_mask * self._sample_texture(_NEUROPIL_GRAIN_SIZE, _NEUROPIL_LOG_STD)

    def _sample_slab(self) -> tuple[float, float]:
        """Return the centre and the thickness, in slices, of a slab or of the whole depth."""
        depth = len(self.scene)
        if self.rng.random() >= _SLAB_PROBABILITY:
            return depth / 2, depth
        thickness = depth * self.rng.uniform(*_SLAB_DEPTH_FRACTION)
        return self.rng.uniform(thickness / 2, depth - thickness / 2), thickness

    def _sample_field(self, grain_range: tuple[float, float]) -> Array:
        """Return Gaussian noise with a std of 1, smoothed with a sigma from `grain_range`."""
        sigma = sample_log_uniform(self.rng, grain_range) / self.spacing
        spectrum = fft.rfftn(self.rng.standard_normal(self.scene.shape, np.float32))
        field: Array = fft.irfftn(ndimage.fourier_gaussian(spectrum, sigma, self.scene.shape[2]), self.scene.shape)
        return np.asarray((field - field.mean()) / field.std())

    def _sample_texture(self, grain_range: tuple[float, float], log_std_range: tuple[float, float]) -> Array:
        """Return a log-normal random field."""
        return np.asarray(np.exp(self.rng.uniform(*log_std_range) * self._sample_field(grain_range)))

    def _sample_ellipsoid(self, centre: Array, radius: float, scale_range: tuple[float, float]) -> tuple[Region, Array]:
        """Return a bounding region, and its voxels' distances from `centre`, with a random scale per axis."""
        extents = _BOUNDING_RADIUS_FACTOR * radius / scale_range[0] / self.spacing + 2
        region = tuple(
            slice(max(0, int(position - extent)), min(length, int(position + extent) + 1))
            for position, extent, length in zip(centre, extents, self.scene.shape)
        )
        scales = self.spacing * self.rng.uniform(*scale_range, 3)
        offsets = [(grid - position) * scale for grid, position, scale in zip(np.ogrid[region], centre, scales)]
        return region, np.sqrt(sum(offset**2 for offset in offsets))

    def _sample_point(self) -> Array:
        return np.multiply(self.rng.random(3), self.scene.shape)

    def _sample_path(self, origin: Array, length: float, curvature: float, is_centred: bool = True) -> Array:
        """Return points 1 pixel apart on a smooth random curve, with `origin` at its centre or at its start."""
        count = max(2, int(length))
        initial = self.rng.standard_normal(3) * _DIRECTION_STD
        tangents = initial / np.linalg.norm(initial) + np.cumsum(self.rng.normal(0, 2 * curvature, (count, 3)), axis=0)
        points = np.cumsum(tangents / np.linalg.norm(tangents, axis=1, keepdims=True), axis=0)
        points -= points[count // 2 if is_centred else 0]
        return np.column_stack([origin + points / self.spacing, np.full(count, self.rng.uniform(*_PATH_BRIGHTNESS))])

    def _render_paths(self, paths: list[Array], width: float) -> None:
        """Add the points, blurred by a Gaussian with a sigma of `width` pixels, and scaled to a maximum of 1."""
        if not paths:
            return
        points = np.concatenate(paths)
        sigma = np.maximum(width / self.spacing, (self.rng.uniform(*_MIN_AXIAL_SIGMA), 0, 0))
        density = splat_points(points[:, :3], points[:, 3], self.scene.shape)
        blurred = ndimage.gaussian_filter(density, sigma, truncate=3)
        self.scene += blurred / (blurred.max() or 1)
