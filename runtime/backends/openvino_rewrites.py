"""Replaces 3D shuffles, which a model file holds as Reshape and Transpose, by operators that OpenVINO runs faster.

OpenVINO convolves in channels-last layout, but transposes in the planar one, with a copy before and after.
"""

from typing import Any

import numpy as np
from openvino import opset13

_SHUFFLE_ORDER = [0, 4, 5, 1, 6, 2, 7, 3]
"""From (batch, dz, dy, dx, channel, z, y, x) to (batch, channel, z, dz, y, dy, x, dx)."""
_UNSHUFFLE_ORDER = [0, 3, 5, 7, 1, 2, 4, 6]
"""The inverse permutation."""
_MIN_CHANNEL_COUNT = 8
"""With fewer channels, Transpose is faster than DepthToSpace."""


def rewrite_shuffles(graph: Any, is_fp32: bool) -> None:
    """Rewrite each Reshape, Transpose, Reshape of a graph with static shapes that is a shuffle or an unshuffle."""
    for merge in graph.get_ordered_ops():
        if merge.get_type_name() != "Reshape" or not (transpose := _get_producer(merge, 0, "Transpose")):
            continue
        split, order = _get_producer(transpose, 0, "Reshape"), _get_producer(transpose, 1, "Constant")
        if split is None or order is None:
            continue
        replacement = None
        if list(order.data) == _SHUFFLE_ORDER:
            replacement = _create_shuffle(split)
        elif list(order.data) == _UNSHUFFLE_ORDER and is_fp32:  # in bfloat16 a convolution would round its input
            replacement = _create_unshuffle(split)
        if replacement is not None and replacement.output(0).shape == merge.output(0).shape:
            merge.output(0).replace(replacement.output(0))


def _create_shuffle(split: Any) -> Any:
    """Return a DepthToSpace node, or None if it does not apply."""
    source = split.input_value(0)
    _, factor, factor_y, factor_x, channel_count, *spatial_shape = split.output(0).shape
    is_shuffle = factor == factor_y == factor_x and spatial_shape == list(source.shape)[2:]
    if not is_shuffle or channel_count < _MIN_CHANNEL_COUNT:
        return None
    return opset13.depth_to_space(source, "blocks_first", factor)


def _create_unshuffle(split: Any) -> Any:
    """For one channel, return a strided convolution with one-hot kernels."""
    source = split.input_value(0)
    batch_size, channel_count, depth, factor, height, factor_y, width, factor_x = split.output(0).shape
    expected_shape = [batch_size, 1, factor * depth, factor * height, factor * width]
    if not factor == factor_y == factor_x or channel_count != 1 or list(source.shape) != expected_shape:
        return None
    kernels = np.eye(factor**3, dtype=np.float32).reshape(-1, 1, factor, factor, factor)
    return opset13.convolution(source, opset13.constant(kernels), [factor] * 3, [0] * 3, [0] * 3, [1] * 3)


def _get_producer(node: Any, input_index: int, type_name: str) -> Any:
    """Return the node that feeds an input, or None if it has another type."""
    producer = node.input_value(input_index).get_node()
    return producer if producer.get_type_name() == type_name else None
