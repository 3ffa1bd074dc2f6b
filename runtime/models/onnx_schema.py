"""A minimal protobuf schema for the ONNX fields that the runtime reads. Importing onnx would double start-up time.

Field numbers are those of onnx.proto, which never change. Protobuf preserves all other fields as unknown fields.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

FLOAT, FLOAT16 = 1, 10
"""Values of a tensor's `data_type`."""
EXTERNAL = 1
"""The `data_location` of a tensor that is stored in another file."""

_Field = descriptor_pb2.FieldDescriptorProto
_SCALAR_TYPES = {
    "bytes": _Field.TYPE_BYTES,
    "string": _Field.TYPE_STRING,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
}
_MESSAGES: dict[str, dict[int, str]] = {
    "Model": {7: "optional Graph graph", 8: "repeated Opset opset_import"},
    "Opset": {1: "optional string domain", 2: "optional int64 version"},
    "Graph": {1: "repeated Node node", 5: "repeated Tensor initializer", 13: "repeated bytes value_info"},
    "Node": {
        1: "repeated string input",
        2: "repeated string output",
        4: "optional string op_type",
        5: "repeated Attribute attribute",
    },
    "Attribute": {1: "optional string name", 3: "optional int64 i", 5: "optional Tensor t", 8: "repeated int64 ints"},
    "Tensor": {
        2: "optional int32 data_type",
        5: "repeated int32 int32_data",
        9: "optional bytes raw_data",
        14: "optional int32 data_location",
    },
    "Envelope": {
        1: "optional int64 ir_version",
        7: "optional bytes graph",
        8: "repeated bytes opset_import",
        14: "repeated Entry metadata_props",
        25: "repeated bytes functions",
    },
    "Entry": {1: "optional string key", 2: "optional string value"},
}


def _create_descriptor_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="jvs_onnx.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            label, type_name, name = declaration.split()
            field = message.field.add(name=name, number=number, label=_Field.Label.Value(f"LABEL_{label.upper()}"))
            if type_name in _SCALAR_TYPES:
                field.type = _SCALAR_TYPES[type_name]
            else:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{type_name}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _create_descriptor_pool()


def _parse_message(message_name: str, content: bytes) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(message_name)).FromString(content)


def parse_model(content: bytes) -> Any:
    """Parse an ONNX file's nodes, weights and opsets."""
    return _parse_message("Model", content)


def parse_envelope(content: bytes) -> Any:
    """Parse an ONNX file's metadata. Its graph, opsets and functions remain serialised, exactly as stored."""
    return _parse_message("Envelope", content)
