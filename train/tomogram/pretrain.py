"""Pretrains both bundled models: supervised training of one backbone on simulated tomograms.

DIRECTORY receives the default model's run, and DIRECTORY/restore that of --restore. Repeat the command to resume.
Without a GPU each core simulates and trains; with one, the cores only simulate.
"""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from jvs.runtime import console
from jvs.runtime.settings import MODEL_VOXEL_SIZE, resolve_thread_count
from jvs.train.core.devices import open_distributed_context
from jvs.train.core.loop import run_training_loop
from jvs.train.core.optimiser import Schedule
from jvs.train.core.run_config import Budget, RunConfig
from jvs.train.core.run_directory import RunDirectory
from jvs.train.core.weights import StoredNetwork
from jvs.train.tomogram.networks.large import LargeNet
from jvs.train.tomogram.networks.whitened import WhitenedNet
from jvs.train.tomogram.pretraining.molecules import MoleculeSet
from jvs.train.tomogram.pretraining.objective import DualOutputNet, SupervisedObjective
from jvs.train.tomogram.pretraining.sample_pool import ExampleSource, SamplePool
from jvs.train.tomogram.simulator.library import make_synthetic_molecules

log = logging.getLogger("jvs")
_BATCH_SIZES = {"cpu": 2, "cuda": 8}
_SMALL_PATCH_LENGTH, _LARGE_PATCH_LENGTH = 48, 96
"""In voxels. Only the small backbone on a CPU uses the small length."""


@dataclass(frozen=True)
class _PretrainingArguments:
    directory: Path
    molecules: tuple[Path, ...]
    ribosome: tuple[str, ...]
    trunk: str
    without: tuple[str, ...]
    minutes: float | None
    steps: int | None
    init: Path | None
    learning_rate: float
    batch_size: int | None
    seed: int


@click.command(help=__doc__, context_settings=console.CLICK_SETTINGS)
@click.argument("directory", type=Path)
@click.option("--molecules", type=Path, multiple=True, help="An .npz file of real molecules.  [default: synthetic]")
@click.option("--ribosome", multiple=True, metavar="NAME", help="Make this molecule frequent.  [default: largest]")
@click.option("--trunk", type=click.Choice(["small", "large"]), default="small", help="The backbone's size.")
@click.option("--without", multiple=True, metavar="NAME", help="Exclude this molecule.")
@click.option("--minutes", type=float)
@click.option("--steps", type=int)
@click.option("--init", type=Path, help="Initialise from this run or model.  [default: random weights]")
@click.option("--rate", "learning_rate", default=1e-3, type=click.FloatRange(0, 1, min_open=True))
@click.option("--batch", "batch_size", type=click.IntRange(1), help="Batch size per process.  [default: 2; 8 on a GPU]")
@click.option("--seed", default=0, type=click.IntRange(0))
def pretrain(**options: Any) -> int:
    arguments = _PretrainingArguments(**options)
    budget = Budget(arguments.minutes, arguments.steps)
    molecules = _read_molecules(arguments)
    if "WORLD_SIZE" not in os.environ and resolve_thread_count() > 1 and not torch.cuda.is_available():
        return _launch_process_per_core()
    _train_backbone(arguments, budget, molecules)
    return 0


def _read_molecules(arguments: _PretrainingArguments) -> MoleculeSet:
    if arguments.molecules:
        return MoleculeSet.read_files(arguments.molecules, arguments.without, arguments.ribosome)
    if arguments.without or arguments.ribosome:
        raise click.UsageError("--without and --ribosome require --molecules")
    log.warning("without --molecules, training uses synthetic molecules, which lowers the quality on real cells")
    return MoleculeSet(make_synthetic_molecules(np.random.default_rng(arguments.seed)))


def _launch_process_per_core() -> int:
    """Simulation is single-threaded, and too slow to supply multithreaded training."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher += ["--nproc-per-node", str(resolve_thread_count())]
    command = [*launcher, "-m", "jvs.train.tomogram.pretrain", *sys.argv[1:]]
    return subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False).returncode


def _train_backbone(arguments: _PretrainingArguments, budget: Budget, molecules: MoleculeSet) -> None:
    torch.manual_seed(arguments.seed)
    is_large, run = arguments.trunk == "large", RunDirectory(arguments.directory)
    network = DualOutputNet(LargeNet() if is_large else WhitenedNet(factored=True, local_gain=True))
    if arguments.init:
        StoredNetwork.read(arguments.init).restore_network(lambda _: network)
    settings = {"molecules": len(molecules.molecules), "without": list(arguments.without)}
    if arguments.ribosome:
        settings["ribosomes"] = list(arguments.ribosome)
    config = RunConfig(
        task="tomogram",
        method="supervised on simulated tomograms",
        architecture=network.architecture,
        budget=budget,
        schedule=Schedule(arguments.learning_rate),
        seed=arguments.seed,
        settings=settings,
        voxel_size=(MODEL_VOXEL_SIZE,) * 3,
    )
    with open_distributed_context() as context:
        first_step = run.load_checkpoint("last")[1]["step"] if run.has_checkpoint("last") else 0
        is_cpu = context.device.type == "cpu"
        worker_count = 0 if is_cpu else max(1, resolve_thread_count() // context.world_size - 1)
        patch_length = _SMALL_PATCH_LENGTH if is_cpu and not is_large else _LARGE_PATCH_LENGTH
        source = ExampleSource(molecules, patch_length, worker_count)
        pool = SamplePool(source, [arguments.seed, context.rank, first_step], context.device)
        batch_size = arguments.batch_size or _BATCH_SIZES[context.device.type]
        run_training_loop(network, SupervisedObjective(source, pool, batch_size), run, config, context)
        log.info("process %d simulated %.2f Gvoxel", context.rank, pool.simulated_voxel_count / 1e9)
        context.run_on_rank_zero(lambda: _write_restoration_run(run, config))


def _write_restoration_run(run: RunDirectory, config: RunConfig) -> None:
    """Save the same weights under an architecture that selects the backbone's restored output."""
    restoration_run = RunDirectory(run.path / "restore")
    restoration_config = replace(config, architecture={**config.architecture, "restores": True})
    with restoration_run.lock_for_training(restoration_config, True, {}):
        restoration_run.save_checkpoint("best", *run.load_checkpoint("best"))


if __name__ == "__main__":
    console.run_command(pretrain)
