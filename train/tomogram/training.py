"""Training on tomograms: selects the method, the network, the learning rate and the objective."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
import torch

from jvs.runtime.batch.inputs import find_sources
from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import UsageError
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.stored_keys import StoredKeys
from jvs.train.core.devices import DistributedContext
from jvs.train.core.inputs import OpenInput
from jvs.train.core.network import Network
from jvs.train.core.objective import Objective
from jvs.train.core.optimiser import Schedule
from jvs.train.core.options import require_finite
from jvs.train.core.resume import check_method, parse_task_settings, resolve_resumed_option
from jvs.train.core.run_config import RunConfig
from jvs.train.core.run_directory import RunDirectory
from jvs.train.core.training import TaskDefaults, TrainingTask, reject_flags
from jvs.train.tomogram.blindspot import PublishedBlindSpotObjective, WhitenedBlindSpotObjective
from jvs.train.tomogram.choices import DEFAULT_EDGE_THRESHOLD, PUBLISHED_EDGE_LOSS, EdgeLoss, Method, NetworkSize
from jvs.train.tomogram.data import check_halves_differ, prepare_tomograms
from jvs.train.tomogram.networks import registry
from jvs.train.tomogram.networks.blindspot import SIZE_PRESETS, BlindSpotNet
from jvs.train.tomogram.networks.jvs import JvsNet
from jvs.train.tomogram.networks.whitened import WhitenedNet
from jvs.train.tomogram.recorruption import RecorruptionObjective
from jvs.train.tomogram.teacher import estimate_noise_spectra
from jvs.train.tomogram.tuning import FineTuningObjective
from jvs.train.tomogram.validation_summary import (
    summarise_fine_tuning,
    summarise_without_baseline,
    write_comparison_image,
)

log = logging.getLogger("jvs")
_PUBLISHED_SCHEDULE = Schedule(2e-4, "adam", (0.5, 0.999))  # as in the JVS paper
_JVS_LEARNING_RATE, _SCRATCH_LEARNING_RATE, _TUNING_LEARNING_RATE = 3e-3, 1.5e-3, 7e-4
_FULL_RATE_VOXEL_COUNT, _RATE_EXPONENT = 2e6, 1.5
"""Below this count, the fine-tuning learning rate scales as voxel_count to this exponent: a small dataset adds little
information, and its noise estimate is imprecise."""
_BATCH_SIZES = {"cpu": 2, "cuda": 16}
_REDUCED_BATCH_SIZES = {"cpu": 1, "cuda": 8}
"""For fine-tuning, whose patches are larger, and for JVS, which computes at full resolution."""
_STORED_SETTINGS_KEYS = StoredKeys(keep_baseline="guarded")


@dataclass(frozen=True)
class TomogramSettings:
    """The `settings` stored in run.json."""

    edge: EdgeLoss = PUBLISHED_EDGE_LOSS
    edge_threshold: float = DEFAULT_EDGE_THRESHOLD
    """Only `blindspot` uses `edge` and `edge_threshold`."""
    keep_baseline: bool = False
    """Whether to keep the initial weights unless a checkpoint is significantly better."""


@dataclass(frozen=True)
class TomogramTraining(TrainingTask):
    """The arguments and options of `jvs-train tomogram`."""

    task: ClassVar[str] = "tomogram"
    default_minutes: ClassVar[float] = 5

    inputs: Sequence[str] = ()
    """Files, directories, glob patterns and RELION STAR files."""
    even: Sequence[Path] = ()
    odd: Sequence[Path] = ()
    masks: Sequence[Path] = ()
    method: Method | None = None
    """By default `halves` if every tomogram has them, and otherwise `recorrupt`."""
    size: NetworkSize | None = None
    edge: EdgeLoss | None = None
    edge_threshold: float | None = None
    published: bool | None = None
    """Whether `blindspot` uses the paper's network, loss and optimiser. Setting `size` implies it."""

    def __post_init__(self) -> None:
        require_finite({"--edge-threshold": self.edge_threshold})

    @classmethod
    def from_run(cls, run: RunDirectory) -> Self:
        return cls()

    def get_architecture_flags(self) -> dict[str, object]:
        return {"--size": self.size, "--published": self.published}

    def resolve_resumed_flags(self, config: RunConfig, run: RunDirectory) -> Self:
        check_method(config, get_args(Method))
        settings = parse_task_settings(config, TomogramSettings, _STORED_SETTINGS_KEYS)
        edge = self.edge
        if config.method == "blindspot":
            sizes = [name for name, size in SIZE_PRESETS.items() if size.items() <= config.architecture.items()]
            resolve_resumed_option("--size", self.size, next(iter(sizes), None))
            resolve_resumed_option("--published", self.published, config.architecture["name"] == "blindspot" or None)
            if config.format > 1:  # stored runs of format 1 do not record the edge settings
                edge = resolve_resumed_option("--edge", self.edge, settings.edge)
                resolve_resumed_option("--edge-threshold", self.edge_threshold, settings.edge_threshold)
        return replace(self, method=resolve_resumed_option("--method", self.method, config.method), edge=edge)

    def get_default_weights_path(self) -> Path | None:
        return None if self.method == "blindspot" else BUNDLED_DENOISING_MODEL

    def build_network(self, architecture: Mapping[str, Any] | None = None) -> Network:
        if architecture is not None:
            return registry.build_network(architecture)
        if self.method != "blindspot":
            return registry.build_network(registry.SCRATCH_ARCHITECTURE)
        if self.published or self.size:
            return BlindSpotNet(**SIZE_PRESETS[self.size or "default"])
        return JvsNet()

    def validate_flags(self, network: Network) -> None:
        if network.restores:
            raise UsageError("cannot fine-tune a model that restores the missing wedge: tomograms have no data there")
        if self.method != "blindspot":
            flags = self.get_architecture_flags() | {"--edge": self.edge, "--edge-threshold": self.edge_threshold}
            reject_flags(flags, "is for --method blindspot")
        elif not isinstance(network, BlindSpotNet | JvsNet):
            raise UsageError("--method blindspot requires --init to be a blind-spot network")
        if self._get_edge_loss(network) == "none":
            reject_flags({"--edge-threshold": self.edge_threshold}, "needs --edge kirsch or sobel")

    def _get_edge_loss(self, network: Network) -> EdgeLoss:
        return self.edge or (PUBLISHED_EDGE_LOSS if isinstance(network, BlindSpotNet) else "none")

    def find_sources(self, config: RunConfig | None) -> list[Source]:
        def find_inputs(detect_halves: bool) -> list[Source]:
            return find_sources(self.inputs, detect_halves, even=self.even, odd=self.odd)

        if config is None:
            return find_inputs(self.method in (None, "halves"))
        # Halves created in a volume's directory after the run started must not become the run's inputs.
        sources = find_inputs(detect_halves=False)
        file_count = sum(len(source.files) for source in sources)
        if file_count < sum(len(record.files) for record in config.inputs) + len(config.excluded_files):
            return find_inputs(detect_halves=True)
        return sources

    def get_mask_files(self) -> Sequence[Path]:
        return self.masks

    def resolve_defaults(self, network: Network, inputs: list[OpenInput], from_scratch: bool) -> TaskDefaults:
        method = self._select_method(inputs)
        sizes = [each.volume.geometry.voxel_size for each in inputs if each.volume.geometry.voxel_size]
        voxel_size = tuple(np.median(sizes, axis=0).tolist()) if sizes else None
        if method == "blindspot":
            threshold = DEFAULT_EDGE_THRESHOLD if self.edge_threshold is None else self.edge_threshold
            schedule = _PUBLISHED_SCHEDULE if isinstance(network, BlindSpotNet) else Schedule(_JVS_LEARNING_RATE)
            settings = {"edge": self._get_edge_loss(network), "edge_threshold": threshold}
            return TaskDefaults(method, schedule, settings, voxel_size)
        learning_rate = _SCRATCH_LEARNING_RATE
        if not from_scratch:
            voxel_count = sum(math.prod(each.volume.shape) for each in inputs)
            learning_rate = _TUNING_LEARNING_RATE * min(1, voxel_count / _FULL_RATE_VOXEL_COUNT) ** _RATE_EXPONENT
        return TaskDefaults(method, Schedule(learning_rate), {"guarded": isinstance(network, WhitenedNet)}, voxel_size)

    def _select_method(self, inputs: list[OpenInput]) -> Method:
        unpaired = [each for each in inputs if len(each.record.files) == 1]
        if self.method == "halves" and unpaired:
            raise UsageError(f"--method halves needs even and odd halves, and {unpaired[0].label} has none")
        if self.method:
            return self.method
        if unpaired and len(unpaired) < len(inputs):
            log.warning("%s has no halves, so the other inputs' halves are averaged", unpaired[0].label)
        return "recorrupt" if unpaired else "halves"

    def needs_initial_weights(self, config: RunConfig) -> bool:
        return parse_task_settings(config, TomogramSettings, _STORED_SETTINGS_KEYS).keep_baseline

    def create_objective(
        self, config: RunConfig, network: Network, inputs: list[OpenInput], context: DistributedContext
    ) -> Objective:
        tomograms = prepare_tomograms(inputs, network)
        log.info("method %s, on %d tomogram(s)", config.method, len(tomograms))
        settings = parse_task_settings(config, TomogramSettings, _STORED_SETTINGS_KEYS)
        batch_size = _REDUCED_BATCH_SIZES[context.device.type]
        if config.method == "blindspot":
            edge_settings = settings.edge, settings.edge_threshold
            if isinstance(network, JvsNet):
                estimates = estimate_noise_spectra(tomograms, context)
                return WhitenedBlindSpotObjective(tomograms, network, batch_size, estimates, *edge_settings)
            return PublishedBlindSpotObjective(tomograms, network, *edge_settings)
        if config.method == "halves":
            check_halves_differ(tomograms)
        if settings.keep_baseline:
            return FineTuningObjective(tomograms, network, batch_size, config.method == "halves", context)
        noises = None if config.method == "halves" else estimate_noise_spectra(tomograms, context)
        return RecorruptionObjective(tomograms, network, _BATCH_SIZES[context.device.type], noises)

    def summarise_validation(self, run: RunDirectory, inputs: list[OpenInput]) -> list[str]:
        is_fine_tuning = self.needs_initial_weights(run.read_config())
        write_comparison_image(run, inputs[0].volume, is_fine_tuning, torch.get_num_threads())
        summary = summarise_fine_tuning(run) if is_fine_tuning else summarise_without_baseline(run)
        return [*summary, f"{run.comparison_file} compares this run with the bundled model and a Gaussian filter."]
