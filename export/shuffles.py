"""Rewrites ONNX's 2D pixel shuffle operators as Reshape, Transpose, Reshape, the form that 3D shuffles have."""

import copy
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

_BATCH, _CHANNELS, _ROWS, _COLUMNS, _ONE = range(5)
"""Indices into the input's shape with a constant 1 appended."""


class _DynamicDim(NamedTuple):
    """The length `shape[shape_index] * multiplier // divisor`, which the graph computes at run time."""

    shape_index: int
    multiplier: int = 1
    divisor: int = 1


def rewrite_shuffles(model: onnx.ModelProto) -> None:
    """Replace each DepthToSpace and SpaceToDepth node of `model` in place."""
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        is_shuffle = node.op_type in ("DepthToSpace", "SpaceToDepth")
        nodes.extend(_decompose_shuffle(node) if is_shuffle else [copy.deepcopy(node)])
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def _get_shuffle_layout(node: onnx.NodeProto) -> tuple[dict[str, _DynamicDim], str, list[_DynamicDim]]:
    """Return the axes that the input is split into, by letter; their order after the transpose; and the output shape.

    The letters are n for the batch, c for channels, y and x for the block index, and i and j for the offset in a block.
    """
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    block_size = attributes["blocksize"]
    batch, block = _DynamicDim(_BATCH), _DynamicDim(_ONE, multiplier=block_size)
    if node.op_type == "SpaceToDepth":
        rows, columns = _DynamicDim(_ROWS, divisor=block_size), _DynamicDim(_COLUMNS, divisor=block_size)
        dims = {"n": batch, "c": _DynamicDim(_CHANNELS), "y": rows, "i": block, "x": columns, "j": block}
        return dims, "nijcyx", [batch, _DynamicDim(_CHANNELS, multiplier=block_size**2), rows, columns]
    channels = _DynamicDim(_CHANNELS, divisor=block_size**2)
    dims = {"n": batch, "c": channels, "i": block, "j": block, "y": _DynamicDim(_ROWS), "x": _DynamicDim(_COLUMNS)}
    input_order = "ncijyx" if attributes.get("mode") == b"CRD" else "nijcyx"
    rows, columns = _DynamicDim(_ROWS, multiplier=block_size), _DynamicDim(_COLUMNS, multiplier=block_size)
    return {letter: dims[letter] for letter in input_order}, "ncyixj", [batch, channels, rows, columns]


def _decompose_shuffle(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def add_node(operator: str, *inputs: str, **attributes: Any) -> str:
        output_name = f"{node.output[0]}/{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output_name], **attributes))
        return output_name

    def add_constant(values: tuple[int, ...]) -> str:
        return add_node("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    input_shape = add_node("Concat", add_node("Shape", node.input[0]), add_constant((1,)), axis=0)

    def add_shape(dims: list[_DynamicDim]) -> str:
        indices, multipliers, divisors = map(add_constant, zip(*dims))
        return add_node("Div", add_node("Mul", add_node("Gather", input_shape, indices), multipliers), divisors)

    split_dims, output_order, output_dims = _get_shuffle_layout(node)
    blocks = add_node("Reshape", node.input[0], add_shape(list(split_dims.values())))
    transposed_blocks = add_node("Transpose", blocks, perm=[list(split_dims).index(letter) for letter in output_order])
    add_node("Reshape", transposed_blocks, add_shape(output_dims))
    nodes[-1].output[0] = node.output[0]
    return nodes
