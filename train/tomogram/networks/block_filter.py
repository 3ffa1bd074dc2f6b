"""Convolves volumes in block layout (2×2×2 voxels as 8 channels) with full-resolution kernels."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.kernels import KERNEL_HALF_WIDTH, KERNEL_LENGTH, KERNEL_RANK
from jvs.train.tomogram.networks.backbone import BLOCK_VOXELS


class BlockFilter(nn.Module):
    """Each volume of a batch has its own kernel: a `KERNEL_LENGTH`³ cube or, if `factored`, its low-rank factors.

    The buffers are index maps that gather the convolution weights of each stage from the flattened kernel.
    """

    def __init__(self, factored: bool) -> None:
        super().__init__()
        if factored:
            tap_count = KERNEL_RANK * (KERNEL_LENGTH + 1) * KERNEL_LENGTH
            indices = np.arange(tap_count).reshape(KERNEL_RANK, KERNEL_LENGTH + 1, KERNEL_LENGTH)
            across = [_make_index_map(each[:KERNEL_LENGTH, None, :], tap_count) for each in indices]
            along = [_make_index_map(each[None, KERNEL_LENGTH, :, None], tap_count) for each in indices]
            index_maps = {"across": np.concatenate(across, 0), "along": np.concatenate(along, 1)}
        else:
            tap_count = KERNEL_LENGTH**3
            index_maps = {"cube": _make_index_map(np.arange(tap_count).reshape((KERNEL_LENGTH,) * 3), tap_count)}
        for name, index_map in index_maps.items():
            self.register_buffer(name, torch.from_numpy(index_map), persistent=False)

    def forward(self, blocks: Tensor, kernels: Tensor, gain: Tensor | None = None, zero_pad: bool = False) -> Tensor:
        """`gain` is (N, 1, 1, 1, 1). Without `zero_pad`, each end loses `KERNEL_HALF_WIDTH` voxels."""
        batch_size = len(blocks)
        taps = functional.pad(kernels.flatten(1), (0, 1))
        stages = [taps[:, index_map] for index_map in self.buffers()]
        if gain is not None:
            stages[0] = stages[0] * gain[..., None]
        grouped = blocks.reshape(1, batch_size * BLOCK_VOXELS, *blocks.shape[2:])
        for weights in stages:
            padding = [length // 2 if zero_pad else 0 for length in weights.shape[3:]]
            grouped = functional.conv3d(grouped, weights.flatten(0, 1), padding=padding, groups=batch_size)
        return grouped.reshape(batch_size, BLOCK_VOXELS, *grouped.shape[2:])


def _make_index_map(kernel: Array, zero_index: int) -> Array:
    """Rearrange a `kernel` of indices, with edges of `KERNEL_LENGTH` or 1, into (8, 8, ...) block weights."""
    shape = tuple(2 * (KERNEL_HALF_WIDTH // 2) + 1 if length > 1 else 1 for length in kernel.shape)
    index_map = np.full((BLOCK_VOXELS, BLOCK_VOXELS, *shape), zero_index)
    limits = np.reshape(kernel.shape, (3, 1, 1, 1))
    offsets = np.array(list(itertools.product((0, 1), repeat=3)))
    for (out_channel, out_offset), (in_channel, in_offset) in itertools.product(enumerate(offsets), repeat=2):
        positions = 2 * np.indices(shape) + (in_offset - out_offset)[:, None, None, None]
        is_inside = ((positions >= 0) & (positions < limits)).all(axis=0)
        index_map[out_channel, in_channel][is_inside] = kernel[tuple(positions[:, is_inside])]
    return index_map
