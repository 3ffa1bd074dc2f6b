"""Muon: momentum with an orthogonalised update (Jordan et al., 2024), scaled to use Adam's learning rate.

`torch.optim.Muon` accepts only matrices and always iterates in bfloat16, which most CPUs must emulate.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from jvs.train.core.devices import has_bfloat16

WEIGHT_DECAY = 0.02
_MOMENTUM = 0.95
_ADAM_UPDATE_RMS = 0.2
"""The typical RMS of Adam's update at a learning rate of 1. Muon's update is scaled to match."""
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""The authors' odd quintic. Iterating it maps any singular value to between about 0.7 and 1.2."""
_NEWTON_SCHULZ_ITERATIONS = 5
_MIN_NORM = 1e-7  # avoids division by zero for a zero gradient


def flatten_weight(weight: Tensor) -> Tensor:
    """Reshape a convolution weight to (output channels, fan-in). A channels-last weight is not copied."""
    return weight.movedim(1, -1).reshape(len(weight), -1)


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors and all singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T  # the transpose has the smaller Gram matrix
    if has_bfloat16(matrix.device):
        matrix = matrix.bfloat16()
    matrix = matrix / matrix.norm().clamp(min=_MIN_NORM)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon(torch.optim.Optimizer):
    """Updates convolution weights of shape (outputs, inputs, *kernel), with Nesterov momentum and weight decay."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update_weight(weight, flatten_weight(weight.grad), group["lr"])

    def _update_weight(self, weight: Tensor, gradient: Tensor, learning_rate: float) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - _MOMENTUM)
        update = _orthogonalise_matrix(gradient.lerp(momentum, _MOMENTUM))
        scale = _ADAM_UPDATE_RMS * math.sqrt(max(update.shape))
        channels_last = weight.movedim(1, -1)
        channels_last.mul_(1 - learning_rate * WEIGHT_DECAY)
        channels_last.add_(update.reshape(channels_last.shape), alpha=-learning_rate * scale)
