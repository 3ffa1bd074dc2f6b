"""Least-squares design of small symmetric FIR kernels, whose finite support keeps tiled inference exact.

Axes are (beam, tilt axis, third axis), and frequencies are in cycles per voxel. A symmetric kernel's response is a sum
of products of cosines. Contractions run one axis at a time and the linear systems are small: for larger ones BLAS would
start threads that compete with the backend's.
"""

import numpy as np

from jvs.runtime.arrays import Array
from jvs.runtime.tasks.tomogram.spectrum import FREQUENCIES

KERNEL_HALF_WIDTH = 4
KERNEL_LENGTH = 2 * KERNEL_HALF_WIDTH + 1
KERNEL_RANK = 2
"""The number of terms in a low-rank kernel, each the outer product of a (z, x) filter and a y filter.
It fits almost as well as a full-rank kernel, and the graph applies it in under half the time."""
_TAP_COUNT = KERNEL_HALF_WIDTH + 1
_ALS_ITERATION_COUNT = 3


def compute_frequency_response(kernel: Array, kz: Array, ky: Array, kx: Array) -> Array:
    """Return the gain of a symmetric kernel on the grid `kz` × `ky` × `kx`."""
    gain = kernel[KERNEL_HALF_WIDTH:, KERNEL_HALF_WIDTH:, KERNEL_HALF_WIDTH:]
    for frequencies in (kz, ky, kx):
        gain = np.einsum("abc,ka->bck", gain, _build_cosine_basis(frequencies).astype(np.float32))
    return gain


def fit_kernel(target_gain: Array, weights: Array, is_low_rank: bool) -> Array:
    """Return the weighted least-squares fit to `target_gain`. Both arrays must be invariant to swapping z and x."""
    basis = _build_cosine_basis(FREQUENCIES)
    basis_products = basis[:, :, None] * basis[:, None, :]
    gram, rhs = weights, weights * target_gain
    for _ in range(3):
        gram = np.einsum("k...,kab->...ab", gram, basis_products)
        rhs = np.einsum("k...,ka->...a", rhs, basis)

    # The taps at (z, x) and (x, z) are tied, so the unknowns have the indices (y, pair).
    z, x = np.triu_indices(_TAP_COUNT)
    pairs = np.zeros((_TAP_COUNT, _TAP_COUNT, len(z)))
    pairs[z, x, np.arange(len(z))] = pairs[x, z, np.arange(len(z))] = 1
    gram = np.einsum("zZyYxX,zxp->ZyYXp", gram, pairs)
    gram = np.einsum("ZyYXp,ZXP->ypYP", gram, pairs)
    rhs = np.einsum("zyx,zxp->yp", rhs, pairs)
    taps = _solve_normal_equations(gram, rhs)
    if is_low_rank:
        taps = _fit_low_rank_taps(taps, gram, rhs)
    octant = np.einsum("yp,zxp->zyx", taps, pairs)
    return np.pad(octant, (KERNEL_HALF_WIDTH, 0), mode="reflect").astype(np.float32)


def factorise_kernel(kernel: Array) -> Array:
    """Return (KERNEL_RANK, KERNEL_LENGTH + 1, KERNEL_LENGTH): each term's (z, x) filter, then its y filter as a row."""
    matrix = kernel.transpose(1, 0, 2).reshape(KERNEL_LENGTH, -1)
    y_filters = _compute_leading_singular_vectors(matrix).T
    zx_filters = (y_filters @ matrix).reshape(KERNEL_RANK, KERNEL_LENGTH, KERNEL_LENGTH)
    return np.concatenate([zx_filters, y_filters[:, None]], axis=1)


def _build_cosine_basis(frequencies: Array) -> Array:
    """Return (frequencies, _TAP_COUNT): the gain of a symmetric pair of taps at each distance from the centre."""
    distances = np.arange(_TAP_COUNT)
    basis: Array = np.cos(2 * np.pi * frequencies[:, None] * distances) * np.where(distances, 2, 1)
    return basis


def _solve_normal_equations(gram: Array, rhs: Array) -> Array:
    return np.linalg.solve(gram.reshape(rhs.size, -1), rhs.ravel()).reshape(rhs.shape)


def _compute_leading_singular_vectors(matrix: Array) -> Array:
    left_vectors: Array = np.linalg.svd(matrix, full_matrices=False)[0][:, :KERNEL_RANK]
    return left_vectors


def _fit_low_rank_taps(taps: Array, gram: Array, rhs: Array) -> Array:
    """Return the solution of rank `KERNEL_RANK`, by alternating least squares from the full-rank `taps`."""
    for _ in range(_ALS_ITERATION_COUNT):
        y_basis = _compute_leading_singular_vectors(taps)
        reduced_gram = np.einsum("rpYP,YR->rpRP", np.einsum("ypYP,yr->rpYP", gram, y_basis), y_basis)
        zx_basis = _compute_leading_singular_vectors(_solve_normal_equations(reduced_gram, y_basis.T @ rhs).T)
        reduced_gram = np.einsum("yrYP,PR->yrYR", np.einsum("ypYP,pr->yrYP", gram, zx_basis), zx_basis)
        taps = _solve_normal_equations(reduced_gram, rhs @ zx_basis) @ zx_basis.T
    return taps
