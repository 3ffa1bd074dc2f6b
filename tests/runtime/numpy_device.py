"""A `Device` in host memory, whose operations complete immediately."""

import functools
import math

import numpy as np

from jvs.runtime.errors import DeviceMemoryError


@functools.cache
def create_cpu_session(content):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def compile_on_cpu(content):
    session = create_cpu_session(content)
    output_names = [output.name for output in session.get_outputs()]

    def run_graph(tensors):
        inputs = {name: array for name, array in tensors.items() if name not in output_names}
        for name, result in zip(output_names, session.run(output_names, inputs)):
            assert (tensors[name].shape, tensors[name].dtype) == (result.shape, result.dtype), name
            tensors[name][...] = result

    return run_graph


class NumpyDevice:
    """New buffers hold NaN, so reading one that was never filled changes the result."""

    def __init__(self, capacity=2**33):
        self.capacity, self.buffers, self.peak_bytes = capacity, {}, 0

    def get_free_bytes(self):
        return self.capacity - sum(map(len, list(self.buffers.values())))

    def allocate_buffer(self, byte_count):
        if byte_count > self.get_free_bytes():
            raise DeviceMemoryError("the fake device is out of memory")
        buffer = np.full(byte_count, 0xFF, np.uint8)
        self.buffers[id(buffer)] = buffer
        self.peak_bytes = max(self.peak_bytes, self.capacity - self.get_free_bytes())
        return buffer

    def free_buffer(self, buffer):
        self.buffers.pop(id(buffer))[...] = 0xFF

    def view_buffer(self, buffer, shape, dtype):
        return buffer[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def allocate_pinned(self, byte_count):
        return np.empty(byte_count, np.uint8)

    def upload_array(self, target, source):
        assert target.flags.c_contiguous and source.flags.c_contiguous
        self.copy_array(target, source)

    download_array = upload_array

    def copy_array(self, target, source):
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        target[...] = source

    def synchronize_compute(self):
        pass
