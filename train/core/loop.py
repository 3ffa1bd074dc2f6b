"""The training loop of every method: budget, mixed precision, prefetching and checkpoint timing."""

import contextlib
import logging
import time
import warnings
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from jvs.train.core.devices import DistributedContext
from jvs.train.core.network import Network
from jvs.train.core.objective import Batch, Objective
from jvs.train.core.run_config import RunConfig
from jvs.train.core.run_directory import ArtifactWriters, RunDirectory
from jvs.train.core.trainer import Trainer, TrainingState

log = logging.getLogger("jvs")
CHECKPOINT_INTERVAL_FRACTION = 0.1
"""The fraction of the budget between checkpoints."""
_MAX_CHECKPOINT_INTERVAL_SECONDS = 120  # bounds the work lost if the process is killed
_MAX_CHECKPOINT_OVERHEAD = 0.15
"""As a fraction of a time budget. Slower checkpoints are written less often."""
_LOADER_THREAD_COUNT = 6
_PREFETCH_BATCH_COUNT = 8
_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


def run_training_loop(
    network: Network,
    objective: Objective,
    run: RunDirectory,
    config: RunConfig,
    context: DistributedContext,
    *,
    resume: bool = True,
    writers: ArtifactWriters | None = None,
) -> TrainingState:
    """Train until `config.budget` is exhausted, starting from the checkpoint in `run` if there is one.

    Every rank of a distributed run calls this. Only rank 0 validates, writes files and returns a history.
    """
    assert config.schedule, "the caller must supply the schedule of a format 1 run"
    with contextlib.ExitStack() as stack:
        context.run_on_rank_zero(lambda: stack.enter_context(run.lock_for_training(config, resume, writers or {})))
        context.move_network(network)
        trainer = Trainer(network, config.schedule, run)
        module: nn.Module = network
        if context.world_size > 1:
            # Later releases deprecate `broadcast_buffers`, but torch 2.11 accepts no other name.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                module = nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
        if context.rank == 0:
            log.info("training on %s", context.description)
        _run_steps(trainer, module, objective, config, context)
    return trainer.state


def _run_steps(
    trainer: Trainer, module: nn.Module, objective: Objective, config: RunConfig, context: DistributedContext
) -> None:
    state = trainer.state
    start_time = time.monotonic() - state.seconds
    if context.rank == 0 and not state.history:
        trainer.validate_and_save(objective, [])
    progress = context.broadcast_scalar(config.budget.get_progress_fraction(state.step, state.seconds))
    if progress >= 1 and state.step and context.rank == 0:
        log.warning("the budget is already exhausted; increase --minutes or --steps to continue")
    saved_progress, saved_seconds, min_interval = progress, state.seconds, 0.0
    losses: list[Tensor] = []
    disable_bar = True if context.rank > 0 else None  # None disables the bar unless stderr is a terminal
    with (
        tqdm(total=1.0, initial=min(progress, 1), bar_format=_BAR_FORMAT, disable=disable_bar) as bar,
        contextlib.closing(_generate_batches(objective, context, config.seed, state.step)) as batches,
    ):
        while progress < 1:
            batch = next(batches)
            with context.autocast():
                loss = objective.compute_loss(module, batch)
            loss.backward()
            trainer.apply_gradients(progress)
            losses.append(loss.detach())
            state.seconds = context.broadcast_scalar(time.monotonic() - start_time)
            progress = min(config.budget.get_progress_fraction(state.step, state.seconds), 1)
            bar.update(progress - bar.n)
            interval = state.seconds - saved_seconds
            is_due = progress >= saved_progress + CHECKPOINT_INTERVAL_FRACTION and interval >= min_interval
            if progress >= 1 or interval > _MAX_CHECKPOINT_INTERVAL_SECONDS or is_due:
                if context.rank == 0:
                    _report_progress(bar, progress, state.step, trainer.validate_and_save(objective, losses))
                if config.budget.minutes:  # a run with only a step budget must be exactly reproducible
                    min_interval = (time.monotonic() - start_time - state.seconds) / _MAX_CHECKPOINT_OVERHEAD
                saved_progress, saved_seconds, losses = progress, state.seconds, []


def _report_progress(bar: tqdm, progress: float, step: int, validation_loss: float) -> None:
    if bar.disable:
        log.info("%3.0f%%: step %d, validation loss %.5g", 100 * progress, step, validation_loss)
    else:
        bar.set_postfix({"step": step, "validation loss": validation_loss})


def _generate_batches(
    objective: Objective, context: DistributedContext, seed: int, first_step: int
) -> Generator[Batch]:
    """Each step has its own random generator, so a resumed run samples the same batches as an uninterrupted one."""

    def load_batch(step: int) -> Batch:
        arrays = objective.sample_batch(np.random.default_rng([seed, context.rank, step]))
        return {name: torch.as_tensor(array, device=context.device) for name, array in arrays.items()}

    if context.device.type == "cpu":  # training occupies every core, so prefetching gains nothing
        yield from map(load_batch, count(first_step))
    with ThreadPoolExecutor(_LOADER_THREAD_COUNT) as pool:
        steps = count(first_step)
        futures = deque(pool.submit(load_batch, next(steps)) for _ in range(_PREFETCH_BATCH_COUNT))
        for step in steps:
            futures.append(pool.submit(load_batch, step))
            yield futures.popleft().result()
