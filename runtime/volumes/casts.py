"""Casts between float16 and float32 that are bit-identical to NumPy's, and two to four times as fast.

NumPy's casts are scalar loops. These use its vectorised integer and float32 arithmetic instead.
"""

import numpy as np

from jvs.runtime.arrays import Array

_CHUNK_VOXELS = 2**16
"""A chunk and its temporaries fit in the CPU cache."""
_EXTRA_MANTISSA_BITS = 13
"""float32 has 23 mantissa bits, and float16 has 10."""
_FLOAT32_EXPONENT_MASK = np.uint32(0x7F80_0000)
_FLOAT16_EXPONENT_MASK, _FLOAT16_SIGN_MASK = np.uint16(0x7C00), np.uint16(0x8000)
_FLOAT16_MIN_NORMALS = np.full(_CHUNK_VOXELS, np.finfo(np.float16).smallest_normal, np.float32)
"""Below this, float16's step is constant. `np.maximum` is several times faster with an array than with a scalar."""
_EXPONENT_OFFSET = np.uint16((126 << 10) % 2**16)
"""In float16's exponent field: 112 for float32's larger bias, 13 for the extra mantissa bits, 1 for the leading bit."""
_SIGN_EXTENSION_MASK = np.uint32(0x8FFF_FFFF)
"""Clears the exponent bits that the sign extension of a negative int16 sets."""
_EXPONENT_BIAS_FACTOR = np.float32(2.0**112)
_FLOAT32_MIN_SUBNORMAL = np.finfo(np.float32).smallest_subnormal


def cast_to_float16(values: Array) -> Array:
    """Return `values`, which must be in float16's range, as little-endian float16. Rounds to nearest, ties to even."""
    if values.dtype != np.float32:
        return np.ascontiguousarray(values, "<f2")
    flat = values.reshape(-1)
    bits = np.empty(flat.size, "<u2")
    for start in range(0, flat.size, _CHUNK_VOXELS):
        chunk = slice(start, start + _CHUNK_VOXELS)
        _encode_float16_bits(flat[chunk], bits[chunk])
    return bits.view("<f2").reshape(values.shape)


def _encode_float16_bits(values: Array, out: Array) -> None:
    """Adding 2^(exponent + 13) rounds a value, and leaves its float16 mantissa in the low bits of the sum."""
    powers = (values.view(np.uint32) & _FLOAT32_EXPONENT_MASK).view(np.float32)
    np.maximum(powers, _FLOAT16_MIN_NORMALS[: values.size], out=powers)
    powers *= np.float32(2**_EXTRA_MANTISSA_BITS)
    sums = np.abs(values)
    sums += powers
    bits = sums.view(np.uint32)
    bits += np.right_shift(bits, _EXTRA_MANTISSA_BITS, out=powers.view(np.uint32))  # the exponent, at float16's offset
    np.copyto(out, bits, "unsafe")
    out -= _EXPONENT_OFFSET
    signs = np.signbit(values).view(np.uint8).astype(np.uint16)
    signs *= _FLOAT16_SIGN_MASK
    out |= signs


def cast_into(values: Array, out: Array) -> None:
    """Compute `out[...] = values`, for arrays of equal shape and any dtypes."""
    if values.dtype != np.float16 or out.dtype != np.float32 or not _is_fast_upcast_exact(values):
        out[...] = values
        return
    # Shift float16's fields to float32's offsets, then correct the exponent bias with one multiplication.
    bits = out.view(np.uint32)
    np.copyto(out.view(np.int32), values.view(np.int16))
    bits <<= _EXTRA_MANTISSA_BITS
    bits &= _SIGN_EXTENSION_MASK
    out *= _EXPONENT_BIAS_FACTOR


def _is_fast_upcast_exact(values: Array) -> bool:
    """False for infinity or NaN, and in a thread where a library has enabled denormals-are-zero."""
    exponents = values.view(np.uint16) & _FLOAT16_EXPONENT_MASK
    return bool(exponents.max(initial=0) != _FLOAT16_EXPONENT_MASK and _FLOAT32_MIN_SUBNORMAL * _EXPONENT_BIAS_FACTOR)
