"""Rasterises points and balls. Positions are (z, y, x), in voxels."""

import itertools

import numpy as np

from jvs.runtime.arrays import Array, Region, Shape


def get_bounding_region(centre: Array, radius: float, shape: Shape) -> Region:
    """Return the ball's bounding box, clipped to `shape`. It is empty if the ball is outside the volume."""
    starts = [min(length, max(0, int(position - radius))) for position, length in zip(centre, shape)]
    stops = [min(length, int(position + radius) + 2) for position, length in zip(centre, shape)]
    return tuple(slice(start, max(start, stop)) for start, stop in zip(starts, stops))


def compute_axis_offsets(centre: Array, region: Region) -> list[Array]:
    """Return, per axis, the signed offsets of the voxels of `region` from `centre`, as broadcastable arrays."""
    return [(grid - position).astype(np.float32) for grid, position in zip(np.ogrid[region], centre)]


def add_ball(scene: Array, centre: Array, radius: float, density: float) -> None:
    """Add a uniform ball to `scene` in place, with a linear edge one voxel wide."""
    region = get_bounding_region(centre, radius + 2, scene.shape)
    distance = np.sqrt(sum(offset**2 for offset in compute_axis_offsets(centre, region)))
    scene[region] += density * (radius + 0.5 - distance).clip(0, 1)


def splat_points(points: Array, mass: Array, shape: Shape, wrap: bool = False) -> Array:
    """Distribute each point's mass trilinearly over eight voxels. Points outside `shape` are dropped unless `wrap`."""
    if not wrap:
        is_inside = ((points >= 0) & (points < np.array(shape) - 1)).all(axis=1)
        points, mass = points[is_inside], mass[is_inside]
    strides = (shape[1] * shape[2], shape[2], 1)
    neighbours = []  # per axis: (flat index offset, weight) of the lower and the upper neighbour
    for position, length, stride in zip(np.ascontiguousarray(points.T, np.float32), shape, strides):
        floor = np.floor(position)
        lower, upper_weight = floor.astype(np.int32) % length, position - floor
        neighbours.append([(lower * stride, 1 - upper_weight), ((lower + 1) % length * stride, upper_weight)])
    density = np.zeros(shape, np.float32)
    mass = mass.astype(np.float32)
    for (z, z_weight), (y, y_weight), (x, x_weight) in itertools.product(*neighbours):
        np.add.at(density.reshape(-1), z + y + x, mass * z_weight * y_weight * x_weight)
    return density
