"""Replaces the weights in a model file's graph, which avoids about 30 seconds of tracing."""

import numpy as np
import onnx
from onnx import numpy_helper
from torch import nn

from jvs.runtime.models.file import ModelFile
from jvs.train.core.weights import WEIGHT_PREFIX


def replace_weights(file: ModelFile, network: nn.Module) -> onnx.ModelProto:
    """Return the graph of `file`, without metadata, with the weights of a `network` of the same architecture.

    If only the first rows of a weight are used, tracing folds them into an initializer with a generated name.
    Such an initializer is matched to its source weight by value.
    """
    model = onnx.load_from_string(file.content)
    del model.metadata_props[:]
    old_weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    new_weights = network.state_dict(prefix=WEIGHT_PREFIX)
    for tensor in model.graph.initializer:
        values = old_weights[tensor.name]
        if tensor.name in new_weights:
            keys = [tensor.name]
        else:
            candidates = new_weights if values.ndim else ()
            keys = [key for key in candidates if np.array_equal(old_weights[key][: len(values)], values)]
        if keys:
            rows = new_weights[keys[0]][: len(values)].numpy().astype(values.dtype)
            tensor.CopyFrom(numpy_helper.from_array(rows, tensor.name))
    return model
