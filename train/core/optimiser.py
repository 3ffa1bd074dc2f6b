"""Muon for hidden convolution weights and Adam for the rest, or plain Adam as in the papers."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from jvs.train.core.muon import Muon

_WARM_UP_FRACTION = 0.02
"""The fraction of the budget over which Muon's learning rate rises, while its momentum is still mostly noise."""
_DECAY_FRACTION = 0.7
"""The final fraction of the budget, over which Muon's learning rate falls linearly."""
_MIN_MULTIPLIER = 0.02  # avoids a learning rate of zero in the first and last steps
_ADAM_DECAY_PROGRESS = 0.75
_MAX_GRADIENT_NORM = 1.0
"""Applies to Muon only, so that one outlier batch cannot dominate the momentum."""


@dataclass(frozen=True)
class Schedule:
    """The optimiser and its learning rate schedule."""

    learning_rate: float
    kind: Literal["muon", "adam"] = "muon"
    """`muon` has linear warm-up and decay; `adam` has a constant rate, multiplied once by `decay_factor`."""
    betas: tuple[float, float] = (0.9, 0.99)
    decay_factor: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in ("muon", "adam") or not 0 < self.learning_rate < math.inf:
            raise ValueError(
                f"expected muon or adam with a positive learning rate, got {self.kind} with {self.learning_rate}"
            )

    def get_multiplier(self, progress: float) -> float:
        """Return the learning rate multiplier once the fraction `progress` of the budget is used."""
        if self.kind == "adam":
            return self.decay_factor if progress > _ADAM_DECAY_PROGRESS else 1.0
        return max(_MIN_MULTIPLIER, min(progress / _WARM_UP_FRACTION, 1.0, (1 - progress) / _DECAY_FRACTION))


class Optimiser:
    """Updates a network's parameters according to a `Schedule`."""

    def __init__(self, network: nn.Module, schedule: Schedule) -> None:
        self._schedule = schedule
        self._parameters = [weight for weight in network.parameters() if weight.requires_grad]
        adam_weights: list[Tensor] = []
        muon_weights: list[Tensor] = []
        for weight in self._parameters:
            is_hidden_convolution = weight.ndim > 2 and len(weight) > 1
            (muon_weights if schedule.kind == "muon" and is_hidden_convolution else adam_weights).append(weight)
        self._optimisers: list[torch.optim.Optimizer] = []
        if adam_weights:
            self._optimisers.append(torch.optim.Adam(adam_weights, betas=schedule.betas, fused=True))
        if muon_weights:
            self._optimisers.append(Muon(muon_weights))

    def step(self, progress: float) -> bool:
        """Apply and clear the gradients. If they are not finite, change no weight and return False."""
        max_norm = _MAX_GRADIENT_NORM if self._schedule.kind == "muon" else math.inf
        if not torch.isfinite(nn.utils.clip_grad_norm_(self._parameters, max_norm, foreach=True)):
            return False
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = self._schedule.learning_rate * self._schedule.get_multiplier(progress)
            optimiser.step()
            optimiser.zero_grad()
        return True

    def state_dict(self) -> dict[str, Tensor]:
        """Return every moment and step counter, keyed `<optimiser index>.<weight index>.<name>`."""
        return {
            f"{optimiser_index}.{weight_index}.{name}": value
            for optimiser_index, optimiser in enumerate(self._optimisers)
            for weight_index, values in optimiser.state_dict()["state"].items()
            for name, value in values.items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in self._optimisers]
        for key, value in tensors.items():
            optimiser_index, weight_index, name = key.split(".")
            weight = self._optimisers[int(optimiser_index)].param_groups[0]["params"][int(weight_index)]
            if value.shape == weight.shape:
                # Fused Adam iterates over a weight and its moments in memory order, so their strides must match.
                value = torch.empty_like(weight).copy_(value)
            states[int(optimiser_index)].setdefault(int(weight_index), {})[name] = value
        for optimiser, state in zip(self._optimisers, states):
            optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
