"""The differentiable filters of the JVS loss, on (N, 1, Z, Y, X) tensors, with the paper's default parameters."""

import itertools
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from jvs.train.tomogram.choices import DEFAULT_EDGE_THRESHOLD

EdgeOperator = Literal["kirsch", "sobel"]
_SPATIAL_AXES = (2, 3, 4)
_BORDER_INDICES = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]
_KIRSCH = torch.tensor([5, 5, 5, -3, -3, -3, -3, -3]) / 15
"""Clockwise around the border of a 3×3 kernel, for the first of eight directions."""
_SOBEL = torch.tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 4
_MIN_EXPONENT = -60  # avoids subnormal weights in the bilateral filter, which are slow
_SQRT_EPSILON = 1e-12  # keeps the gradient finite where there is no edge


def _pad_replicate(x: Tensor, width: int) -> Tensor:
    return functional.pad(x, [width] * 6, "replicate")


def apply_gaussian(x: Tensor, sigma: float = 1.0) -> Tensor:
    """Blur with `sigma` in voxels, truncated at 3σ."""
    radius = round(3 * sigma)
    weights = torch.softmax(-0.5 * (torch.arange(-radius, radius + 1.0) / sigma) ** 2, 0).tolist()
    x = _pad_replicate(x, radius)
    for axis in _SPATIAL_AXES:
        length = x.shape[axis] - 2 * radius
        x = torch.stack([weight * x.narrow(axis, start, length) for start, weight in enumerate(weights)]).sum(0)
    return x


def apply_bilateral(x: Tensor, kernel_size: int = 5, spatial_sigma: float = 2.0, range_sigma: float = 0.1) -> Tensor:
    """`spatial_sigma` is in voxels, and `range_sigma` in the units of `x`."""
    radius, (depth, height, width) = kernel_size // 2, x.shape[2:]
    padded = _pad_replicate(x, radius)
    weighted_sum, weight_sum = torch.zeros_like(x), torch.zeros_like(x)
    for k, j, i in itertools.product(range(kernel_size), repeat=3):
        neighbour = padded[:, :, k : k + depth, j : j + height, i : i + width]
        spatial_term = sum((index - radius) ** 2 for index in (k, j, i)) / spatial_sigma**2
        range_term = ((neighbour - x) / range_sigma) ** 2
        weight = torch.exp((-0.5 * (range_term + spatial_term)).clamp_min(_MIN_EXPONENT))
        weighted_sum, weight_sum = torch.addcmul(weighted_sum, weight, neighbour), weight_sum + weight
    return weighted_sum / weight_sum


def _make_2d_kernels(operator: EdgeOperator) -> Tensor:
    """Return (directions, 3, 3), scaled so that a unit step has a response of 1."""
    if operator == "sobel":
        return torch.stack([_SOBEL, _SOBEL.T])
    rows, columns = zip(*_BORDER_INDICES)
    kernels = torch.zeros(len(_KIRSCH), 3, 3)
    for direction, kernel in enumerate(kernels):
        kernel[rows, columns] = _KIRSCH.roll(direction)
    return kernels


def detect_edges(x: Tensor, operator: EdgeOperator = "kirsch", threshold: float = DEFAULT_EDGE_THRESHOLD) -> Tensor:
    """Return the maximum 2D edge strength over three slice orientations, or 0 below `threshold` (JVS S12, S13)."""
    kernels_2d = _make_2d_kernels(operator).to(x)
    kernels = kernels_2d.new_zeros(3, len(kernels_2d), 3, 3, 3)  # slicing axis, direction, z, y, x
    for axis in range(3):
        kernels[axis].select(1 + axis, 1).copy_(kernels_2d)
    responses = functional.conv3d(_pad_replicate(x, 1), kernels.flatten(0, 1)[:, None])
    if operator == "sobel":  # its two directions are the components of one gradient
        responses = (responses.unflatten(1, (3, 2)).square().sum(2) + _SQRT_EPSILON).sqrt()
    strength = responses.max(1, keepdim=True).values
    return strength * (strength >= threshold)


def compute_total_variation(x: Tensor) -> Tensor:
    """Return the mean absolute difference between neighbours, summed over the three axes."""
    return torch.stack([x.diff(dim=axis).abs().mean() for axis in _SPATIAL_AXES]).sum()
