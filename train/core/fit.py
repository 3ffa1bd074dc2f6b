"""Sets up a new or resumed run of any task, and calls the training loop."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from jvs.runtime.errors import UsageError
from jvs.train.core.devices import open_distributed_context
from jvs.train.core.digests import compute_weights_digest
from jvs.train.core.inputs import InputFiles, OpenInput, create_file_record, exclude_auxiliary_files
from jvs.train.core.loop import run_training_loop
from jvs.train.core.network import Network
from jvs.train.core.optimiser import Schedule
from jvs.train.core.options import SCRATCH, RunOptions
from jvs.train.core.resume import (
    locate_file,
    locate_recorded_sources,
    make_mismatch_error,
    match_recorded_inputs,
    resolve_resumed_option,
)
from jvs.train.core.run_config import Budget, FileRecord, RunConfig
from jvs.train.core.run_directory import INITIAL_CHECKPOINT_FILENAME, RunDirectory
from jvs.train.core.trainer import TrainingState
from jvs.train.core.training import TaskDefaults, TrainingTask, reject_flags
from jvs.train.core.weights import StoredNetwork, read_training_inputs

log = logging.getLogger("jvs")
FinishCallback = Callable[[TrainingTask, RunDirectory, list[OpenInput]], None]


@dataclass(frozen=True)
class _TrainingSetup:
    config: RunConfig
    network: Network
    inputs: list[OpenInput]


def fit(training: TrainingTask, options: RunOptions, on_finish: FinishCallback | None = None) -> TrainingState:
    """Train until the budget is exhausted, then call `on_finish` on rank 0 while the inputs are still open.

    Nothing is written to `options.output_directory` until every input has been validated.
    """
    if options.init not in (None, SCRATCH):
        architecture_flags = training.get_architecture_flags()
        reject_flags(architecture_flags, "configures a new network, so it cannot be combined with --init")
    run = RunDirectory(options.output_directory)
    with open_distributed_context(options.device, options.threads) as context, InputFiles() as files:
        training = training.apply_calibration(options)
        run.check_no_overwrite(options.resume, training.get_artifacts())
        if run.has_config:
            config = run.read_config()
            resolve_resumed_option("task", training.task, config.task)
            training = training.resolve_resumed_flags(config, run)
            setup = _set_up_resumed_run(config, training, options, files)
        else:
            setup = _set_up_new_run(training, options, files)
        objective = training.create_objective(setup.config, setup.network, setup.inputs, context)
        writers = {name: artifact.save for name, artifact in training.get_artifacts().items()}
        if training.needs_initial_weights(setup.config):
            writers[INITIAL_CHECKPOINT_FILENAME] = lambda _: run.save_checkpoint(
                "start", setup.network.state_dict(), {}
            )
        state = run_training_loop(
            setup.network, objective, run, setup.config, context, resume=options.resume, writers=writers
        )
        if context.rank == 0:
            log.info("%d steps in %.0f s", state.step, state.seconds)
            if on_finish:
                on_finish(training, run, setup.inputs)
    return state


def _set_up_new_run(training: TrainingTask, options: RunOptions, files: InputFiles) -> _TrainingSetup:
    sources, excluded_names = exclude_auxiliary_files(training.find_sources(None), training.get_auxiliary_files())
    if options.resume:
        log.info("%s contains no run to resume; starting a new one", options.output_directory)
    if not sources:
        raise UsageError("no input volumes; specify at least one to train on")
    seed = options.seed or 0
    torch.manual_seed(seed)
    network, initial_weights = _create_initial_network(training, _get_initial_weights_path(training, options))
    training.validate_flags(network)
    inputs = files.attach_masks(files.open_sources(sources), training.get_mask_files())
    defaults = training.resolve_defaults(network, inputs, from_scratch=initial_weights is None)
    config = RunConfig(
        task=training.task,
        method=defaults.method,
        architecture=network.architecture,
        budget=_get_requested_budget(options) or Budget(training.default_minutes),
        schedule=_resolve_schedule(defaults, options),
        seed=seed,
        initial_weights=initial_weights,
        pretraining_inputs=read_training_inputs(Path(initial_weights.path)) if initial_weights else (),
        inputs=tuple(each.record for each in inputs),
        excluded_files=excluded_names,
        artifacts={name: artifact.digest for name, artifact in training.get_artifacts().items()},
        settings=defaults.settings,
        voxel_size=defaults.voxel_size,
    )
    return _TrainingSetup(config, network, inputs)


def _set_up_resumed_run(
    config: RunConfig, training: TrainingTask, options: RunOptions, files: InputFiles
) -> _TrainingSetup:
    directory = options.output_directory
    torch.manual_seed(resolve_resumed_option("--seed", options.seed, config.seed))
    if config.schedule:
        resolve_resumed_option("--rate", options.learning_rate, config.schedule.learning_rate)
    network = _create_resumed_network(config, training, options)
    training.validate_flags(network)
    sources, _ = exclude_auxiliary_files(training.find_sources(config), training.get_auxiliary_files())
    inputs = files.open_sources(sources or locate_recorded_sources(config, directory))
    inputs = match_recorded_inputs(files.attach_masks(inputs, training.get_mask_files()), config, directory, files)
    records = tuple(each.record for each in inputs)  # with their current paths
    config = replace(config, budget=_get_requested_budget(options) or config.budget, inputs=records)
    if config.format == 1:
        log.warning(
            "%s has run format 1, which does not record --init, --mask, --rate, --edge, --edge-threshold or "
            "--simulated: repeat any that the run started with",
            directory,
        )
        from_scratch = _get_initial_weights_path(training, options) is None
        defaults = training.resolve_defaults(network, inputs, from_scratch=from_scratch)
        config = replace(config, schedule=_resolve_schedule(defaults, options), settings=defaults.settings)
    return _TrainingSetup(config, network, inputs)


def _create_resumed_network(config: RunConfig, training: TrainingTask, options: RunOptions) -> Network:
    """Load the run's initial weights, unless a checkpoint will overwrite them and there is no --init to verify."""
    run, has_init_record = RunDirectory(options.output_directory), config.format > 1
    if not (options.init and has_init_record):
        if run.has_checkpoint("start"):
            weights, _ = run.load_checkpoint("start")
            return StoredNetwork(run.path, config.architecture, weights).restore_network(training.build_network)
        if (run.has_checkpoint("last") or run.has_checkpoint("best")) and not training.needs_initial_weights(config):
            return training.build_network(config.architecture)
    if options.init or not has_init_record:
        path = _get_initial_weights_path(training, options)
    else:
        path = locate_file(config.initial_weights, config, run.path) if config.initial_weights else None
    network, initial_weights = _create_initial_network(training, path, config.architecture)
    if network.architecture != config.architecture:
        raise make_mismatch_error("--init", "the run started from another network architecture")
    if has_init_record and initial_weights != config.initial_weights:
        recorded = config.initial_weights
        origin = f"the weights that {recorded.path} contained at the time" if recorded else SCRATCH
        raise make_mismatch_error("--init", f"the run started from {origin}")
    return network


def _get_initial_weights_path(training: TrainingTask, options: RunOptions) -> Path | None:
    if options.init is None:
        return training.get_default_weights_path()
    return None if options.init == SCRATCH else Path(options.init)


def _create_initial_network(
    training: TrainingTask, path: Path | None, architecture: Mapping[str, Any] | None = None
) -> tuple[Network, FileRecord | None]:
    """Return the network stored at `path` and its record, or a randomly initialised network if `path` is None."""
    if path is None:
        return training.build_network(architecture), None
    network = StoredNetwork.read(path).restore_network(training.build_network)
    return network, create_file_record(path, compute_weights_digest(network.state_dict()))


def _resolve_schedule(defaults: TaskDefaults, options: RunOptions) -> Schedule:
    return replace(defaults.schedule, learning_rate=options.learning_rate or defaults.schedule.learning_rate)


def _get_requested_budget(options: RunOptions) -> Budget | None:
    return None if options.minutes is None and options.steps is None else Budget(options.minutes, options.steps)
