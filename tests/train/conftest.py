import numpy as np
import pytest

from jvs.train.core import loop
from jvs.train.core.trainer import Trainer
from jvs.train.tomogram.networks import registry


@pytest.fixture
def few_checkpoints(monkeypatch):
    """Validates only at 0%, 50% and 100% of the budget."""
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_FRACTION", 0.5)


@pytest.fixture
def fast_training(monkeypatch, few_checkpoints, no_ending):
    """Few checkpoints, no export, and a tiny network for `--init scratch`."""
    monkeypatch.setattr(
        registry, "SCRATCH_ARCHITECTURE", {"name": "fast", "width": 8, "deep": 8, "depth": 1, "head": 8}
    )


@pytest.fixture
def train_until_interrupt(cli, monkeypatch):
    """Runs jvs-train, and raises KeyboardInterrupt after `step_count` steps."""

    def train_until_interrupt(*arguments, step_count):
        original = Trainer.apply_gradients

        def apply_gradients(trainer, progress):
            if trainer.state.step == step_count:
                raise KeyboardInterrupt
            original(trainer, progress)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "apply_gradients", apply_gradients)
            cli("jvs-train", *arguments, status=130)

    return train_until_interrupt


@pytest.fixture
def make_noise():
    """Returns a function that creates a new small volume of Gaussian noise on each call."""
    rng = np.random.default_rng(0)
    return lambda shape=(12, 16, 16): rng.standard_normal(shape, np.float32)
