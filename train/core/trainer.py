"""The in-memory state of a run, and its checkpoints."""

import copy
import logging
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from jvs.runtime.errors import JvsError
from jvs.train.core.network import Network
from jvs.train.core.objective import Objective
from jvs.train.core.optimiser import Optimiser, Schedule
from jvs.train.core.plots import draw_loss_curves, draw_preview
from jvs.train.core.run_directory import RunDirectory

log = logging.getLogger("jvs")
_EMA_WINDOW_DIVISOR = 12
"""The exponential moving average (EMA) spans about `step / 12` steps, so it adapts to a budget of any length."""
_MAX_EMA_WINDOW_STEPS = 1000


@dataclass
class TrainingState:
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    """One row per checkpoint: `step`, `seconds`, `score` (validation loss) and `loss` (mean since the previous row)."""


class Trainer:
    """Holds the online weights, the optimiser, and the EMA weights, which are the ones validated and exported."""

    def __init__(self, network: Network, schedule: Schedule, run: RunDirectory) -> None:
        self.state = TrainingState()
        self._run = run
        self._ema_network = copy.deepcopy(network).requires_grad_(False).eval()
        self._optimiser = Optimiser(network, schedule)
        self._networks = nn.ModuleDict({"live": network, "average": self._ema_network})  # checkpoint key prefixes
        self._online_weights: list[Tensor] = list(network.parameters())
        self._ema_weights: list[Tensor] = list(self._ema_network.parameters())
        try:
            self._restore_checkpoint()
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError):
            raise JvsError(f"the checkpoints in {run.path} do not match its run.json") from None

    def _restore_checkpoint(self) -> None:
        if self._run.has_checkpoint("last"):
            tensors, metadata = self._run.load_checkpoint("last")
            self._networks.load_state_dict({key: tensors.pop(key) for key in self._networks.state_dict()})
            self._optimiser.load_state_dict(tensors)
            self.state = TrainingState(**metadata)
        elif self._run.has_checkpoint("best"):
            weights, row = self._run.load_checkpoint("best")
            for network in self._networks.values():
                network.load_state_dict(weights)
            self.state = TrainingState(row["step"], row["seconds"], [row])
            log.warning("%s has no last.safetensors; resuming from best.safetensors", self._run.path)

    def apply_gradients(self, progress: float) -> None:
        """Take one optimiser step at the learning rate for the budget fraction `progress`, and update the EMA."""
        if not self._optimiser.step(progress):
            raise JvsError(
                f"the loss is not finite at step {self.state.step}; {self._run.path} keeps the last valid checkpoint"
            )
        self.state.step += 1
        update_weight = max(1 / _MAX_EMA_WINDOW_STEPS, min(1, _EMA_WINDOW_DIVISOR / self.state.step))
        get_ema_multi_avg_fn(1 - update_weight)(self._ema_weights, self._online_weights, self.state.step)

    def validate_and_save(self, objective: Objective, losses: list[Tensor]) -> float:
        """Return the EMA network's validation loss. Save the `last` checkpoint, and `best` if that loss is lowest."""
        validation_loss, images = objective.validate(self._ema_network)
        row = {"step": self.state.step, "seconds": self.state.seconds, "score": validation_loss}
        if losses:
            row["loss"] = float(torch.stack(losses).mean())
        if all(validation_loss < earlier["score"] for earlier in self.state.history):
            self._run.save_checkpoint("best", self._ema_network.state_dict(), row)
            draw_preview(images, self._run.path / "preview.png")
        self.state.history.append(row)
        tensors = self._networks.state_dict() | self._optimiser.state_dict()
        self._run.save_checkpoint("last", tensors, asdict(self.state))
        draw_loss_curves(self.state.history, self._run.path / "loss.png")
        return validation_loss
