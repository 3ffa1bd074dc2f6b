"""A Gaussian blur without SciPy. Parameter estimation for stored models depends on its exact weights."""

import functools

import numpy as np

from jvs.runtime.arrays import Array

_KERNEL_RADIUS_SIGMAS = 4


def blur_array(values: Array, sigma: float) -> Array:
    """Blur a (Z, Y, X) array, with the kernel renormalised at the faces. `sigma` is in voxels."""
    z_matrix, y_matrix, x_matrix = (build_gaussian_matrix(length, sigma) for length in values.shape)
    # Products of single planes are too small for BLAS to start threads, which would spin against the backend's.
    blurred: Array = (z_matrix @ (y_matrix @ values @ x_matrix.T).swapaxes(0, 1)).swapaxes(0, 1)
    return blurred


@functools.lru_cache(32)
def build_gaussian_matrix(length: int, sigma: float) -> Array:
    positions = np.arange(length, dtype=np.float32)
    distances = np.abs(positions[:, None] - positions) / np.float32(sigma)
    weights: Array = np.exp(-0.5 * distances**2) * (distances < _KERNEL_RADIUS_SIGMAS)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights
