"""Encodes arrays for model metadata: a .npy file, compressed by zlib, in base64."""

import base64
import io
import zlib

import numpy as np

from jvs.runtime.arrays import Array


def encode_array(array: Array) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(zlib.compress(buffer.getvalue())).decode()


def decode_array(text: str) -> Array:
    """Raises ValueError if `text` is not an encoded array."""
    try:
        array: Array = np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))))
    except (zlib.error, EOFError) as error:
        raise ValueError(error) from None
    return array
