"""Runs an ONNX graph node by node in PyTorch.

A model file holds the complete graph but not the `nn.Module`: rebuilding a light-field module needs its PSF, and
rebuilding a custom module needs its source code.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from jvs.runtime.backends.torch.operators import OPERATORS
from jvs.runtime.errors import UnavailableError

_HOST_ARGUMENT_OPERATORS = ("Pad", "Resize")
"""Their inputs after the first are read as Python numbers, which would synchronise the stream for a device tensor."""


@dataclass
class _GraphNode:
    function: Callable[..., Any]
    inputs: list[str]
    """An empty name marks an omitted optional input."""
    outputs: list[str]
    names_to_free: list[str] = field(default_factory=list)
    """The values that no later operation uses."""


class Graph:
    """Floating-point tensors are on the device. Integers, which are sizes and indices, stay on the host."""

    def __init__(self, content: bytes, device: torch.device) -> None:
        graph = onnx.load_from_string(content).graph
        if unsupported := {node.op_type for node in graph.node} - OPERATORS.keys():
            raise UnavailableError(f"the torch backend has no operator {', '.join(sorted(unsupported))}")
        self._device = device
        self.input_names = [value.name for value in graph.input]
        self._output_names = [value.name for value in graph.output]
        self._operations = [_create_operation(node) for node in graph.node]
        last_consumers = {
            name: operation for operation in self._operations for name in (*operation.outputs, *operation.inputs)
        }
        for name, operation in last_consumers.items():
            if name not in ("", *self._output_names):
                operation.names_to_free.append(name)
        host_arguments = _find_host_argument_names(graph)
        self.constants: dict[str, Tensor] = {}
        for initializer in graph.initializer:
            if initializer.name in host_arguments:
                self.constants[initializer.name] = _convert_to_tensor(initializer)
            elif initializer.name in last_consumers:
                self.constants[initializer.name] = self._move_floats_to_device(_convert_to_tensor(initializer))

    def compute_outputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the graph's outputs by name, on the device."""
        values = {**self.constants, **inputs}
        for operation in self._operations:
            values.update(self._run_operation(operation, values))
            for name in operation.names_to_free:
                values.pop(name, None)  # an unused output, such as MaxPool's indices, is never computed
        return {name: values[name] for name in self._output_names}

    def _run_operation(self, operation: _GraphNode, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = operation.function(*(values[name] if name else None for name in operation.inputs))
        if isinstance(results, Tensor):
            results = [results]
        return dict(zip(operation.outputs, map(self._move_floats_to_device, results)))

    def _move_floats_to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device) if tensor.is_floating_point() else tensor


def _find_host_argument_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the values that are only read as Python numbers, and are never tensor operands."""
    host_arguments: set[str] = set()
    operands: set[str] = set()
    for node in graph.node:
        operand_count = 1 if node.op_type in _HOST_ARGUMENT_OPERATORS else len(node.input)
        operands.update(node.input[:operand_count])
        host_arguments.update(node.input[operand_count:])
    return host_arguments - operands


def _create_operation(node: onnx.NodeProto) -> _GraphNode:
    attributes = {attribute.name: _get_attribute_value(attribute) for attribute in node.attribute}
    return _GraphNode(partial(OPERATORS[node.op_type], **attributes), list(node.input), list(node.output))


def _get_attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _convert_to_tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def _convert_to_tensor(proto: onnx.TensorProto) -> Tensor:
    return torch.tensor(numpy_helper.to_array(proto))
