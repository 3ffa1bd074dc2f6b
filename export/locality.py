"""Measures a module's step (size multiple) and halo (receptive field radius), which exact tiling requires."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from jvs.runtime.arrays import Shape
from jvs.runtime.errors import JvsError

_CANDIDATE_STEPS = (1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 16, 18, 24, 25, 27, 32, 36, 48, 64)  # products of common strides
_PROBE_LENGTHS = (61, 157, 421, 1201)
"""In voxels, along the measured axis. The next length is tried if a perturbation reaches the probe's ends."""
_MIN_PROBE_WIDTH = 9  # voxels along the other axes
_PERTURBATIONS = (math.nan, 1e3, -1e3)
"""NaN propagates through any weight, however small, but not through a comparison. A large value of one sign does."""
_RELATIVE_TOLERANCE = 1e-4
"""Outputs are equal if they differ by at most this fraction of the maximum magnitude."""


def measure_locality(module: nn.Module, view_count: int | None = None) -> tuple[Shape, Shape]:
    """Return the (Z, Y, X) halo and step of a module whose input is (N, 1, Z, Y, X), or (N, `view_count`, Y, X)."""
    axes = (0, 1, 2) if view_count is None else (1, 2)
    error_message = "the module's output must be as large as its input, but differs for every probe shape"
    for step in _CANDIDATE_STEPS:
        try:
            halos = {axis: _measure_halo(module, view_count, axis, step) for axis in axes}
        except (RuntimeError, ValueError, AssertionError) as error:
            if step == _CANDIDATE_STEPS[-1]:
                error_message = f"the module fails on a probe input: {error}"
            continue
        if None not in halos.values():
            halo = tuple(halos.get(axis) or 0 for axis in range(3))
            return halo, tuple(step if axis in axes else 1 for axis in range(3))
    raise JvsError(f"{error_message}; check that it is fully convolutional")


def _measure_halo(module: nn.Module, view_count: int | None, axis: int, step: int) -> int | None:
    """Return the receptive field radius along `axis` in voxels, or None if `step` is not the module's step."""
    dim = axis - 3

    def run_module(planes: Tensor) -> Tensor:
        """The measured axis is dimension 0 of both the input and the output."""
        with torch.no_grad():
            result: Tensor = module(planes.movedim(0, dim).clone(memory_format=torch.contiguous_format))
        return result.movedim(dim, 0)

    for length in _PROBE_LENGTHS:
        step_count = math.ceil(length / step) | 1  # odd, so that twice the step does not divide the length
        image = _create_noise_probe(view_count, axis, step, step_count)
        planes = image.movedim(dim, 0)
        baseline = run_module(planes)
        if len(baseline) != len(planes) or baseline.movedim(0, dim).shape[2:] != image.shape[2:]:
            return None
        centre = step * (step_count // 2)
        radius = max(_measure_radius(run_module, planes, baseline, index) for index in range(centre, centre + step))
        if radius + 2 * step < centre:
            shifted_result = run_module(planes.roll(step, 0)).roll(-step, 0)
            return None if _find_changed_planes(shifted_result, baseline)[centre : centre + step].any() else radius
    raise JvsError(
        "the module is not local: one voxel affects the whole tile, as with GroupNorm, InstanceNorm or global "
        "pooling, so its output would depend on the tile size"
    )


def _create_noise_probe(view_count: int | None, axis: int, step: int, step_count: int) -> Tensor:
    """Return Gaussian noise that is `step_count` steps long on `axis`, and narrow on the other axes."""
    shape = [step * max(2, math.ceil(_MIN_PROBE_WIDTH / step))] * 3
    shape[axis] = step * step_count
    tensor_shape = (1, 1, *shape) if view_count is None else (1, view_count, *shape[1:])
    return torch.randn(tensor_shape, generator=torch.Generator().manual_seed(0))


def _measure_radius(run_module: Callable[[Tensor], Tensor], planes: Tensor, baseline: Tensor, index: int) -> int:
    """Return the distance to the farthest output plane that depends on input plane `index`."""
    radius = 0
    for perturbation in _PERTURBATIONS:
        perturbed_planes = planes.clone()
        perturbed_planes[index] = perturbation
        for changed_index in _find_changed_planes(run_module(perturbed_planes), baseline).nonzero().flatten().tolist():
            radius = max(radius, abs(changed_index - index))
    return radius


def _find_changed_planes(result: Tensor, baseline: Tensor) -> Tensor:
    """Return a mask of the planes of `result` that differ from `baseline`. NaN counts as a difference."""
    is_close = (result - baseline).abs() <= _RELATIVE_TOLERANCE * baseline.abs().max()
    return ~is_close.flatten(1).all(1)
