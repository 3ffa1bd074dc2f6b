"""Computes the checksum of a model file, as its format version defines it."""

import hashlib
import json

from jvs.runtime.models.onnx_schema import parse_envelope, parse_model


def compute_model_checksum(content: bytes, metadata_json: str) -> str:
    """Return the SHA-256 of the parts of an ONNX file that affect a result, and of its metadata except `checksum`."""
    fields = json.loads(metadata_json)
    if fields["format"] == 1:
        return _compute_format_1_checksum(content)
    # The fields are hashed as stored, so adding a field to the metadata class changes no stored file's checksum.
    fields.pop("checksum", None)
    envelope = parse_envelope(content)
    hasher = hashlib.sha256(json.dumps([fields, envelope.ir_version], sort_keys=True).encode())
    for part in (envelope.graph, *envelope.opset_import, *envelope.functions):
        hasher.update(hashlib.sha256(part).digest())
    return hasher.hexdigest()


def _compute_format_1_checksum(content: bytes) -> str:
    """Verifies stored format 1 models, whose checksum covers only the graph's topology and weights."""
    graph = parse_model(content).graph
    hasher = hashlib.sha256()
    for node in graph.node:
        attributes = [(attribute.name, attribute.i, list(attribute.ints)) for attribute in node.attribute]
        hasher.update(json.dumps([node.op_type, *node.input, *node.output, attributes]).encode())
    for tensor in graph.initializer:
        hasher.update(tensor.raw_data)
    return hasher.hexdigest()
