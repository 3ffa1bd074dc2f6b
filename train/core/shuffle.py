"""Pixel shuffles built from reshape and permute, which export as Reshape and Transpose of rank 8 or less.

A block is the f×f or f×f×f pixels of one coarse pixel. Shuffled channels are ordered by position in the block,
then by original channel. Comments show the 2D case: y and x index within a block, Y and X index the blocks.
"""

from collections.abc import Iterable

from torch import Tensor


def interleave_values(firsts: Iterable[int], seconds: Iterable[int]) -> list[int]:
    """Return [firsts[0], seconds[0], firsts[1], seconds[1], ...]."""
    return [number for pair in zip(firsts, seconds) for number in pair]


def space_to_depth(x: Tensor, factor: int) -> Tensor:
    """Pixel-unshuffle (N, C, *spatial_shape) to (N, fⁿ·C, *spatial_shape / f), in 2D or 3D."""
    batch_size, channels, *spatial_shape = x.shape
    ndim = len(spatial_shape)
    coarse_shape = [length // factor for length in spatial_shape]
    x = x.reshape(batch_size, channels, *interleave_values(coarse_shape, [factor] * ndim))  # N C Y y X x
    outer_axes, inner_axes = range(2, x.ndim, 2), range(3, x.ndim, 2)
    x = x.permute(0, *inner_axes, 1, *outer_axes)  # N y x C Y X
    return x.reshape(batch_size, channels * factor**ndim, *coarse_shape)


def depth_to_space(x: Tensor, factor: int) -> Tensor:
    """Invert `space_to_depth`. A channels-last tensor stays channels-last, which saves three copies in training."""
    batch_size, channels, *spatial_shape = x.shape
    ndim = len(spatial_shape)
    channels //= factor**ndim
    fine_shape = [length * factor for length in spatial_shape]
    block_shape = [factor] * ndim
    if x.stride(1) == 1:
        x = x.movedim(1, -1).reshape(batch_size, *spatial_shape, *block_shape, channels)  # N Y X y x C
        outer_axes, inner_axes = range(1, 1 + ndim), range(1 + ndim, 1 + 2 * ndim)
        x = x.permute(0, *interleave_values(outer_axes, inner_axes), -1)  # N Y y X x C
        return x.reshape(batch_size, *fine_shape, channels).movedim(-1, 1)
    x = x.reshape(batch_size, *block_shape, channels, *spatial_shape)  # N y x C Y X
    inner_axes, outer_axes = range(1, 1 + ndim), range(2 + ndim, 2 + 2 * ndim)
    x = x.permute(0, 1 + ndim, *interleave_values(outer_axes, inner_axes))  # N C Y y X x
    return x.reshape(batch_size, channels, *fine_shape)
