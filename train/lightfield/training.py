"""The light-field training task: builds a preset's network from the PSF, and creates its objective."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from jvs.runtime.arrays import format_shape
from jvs.runtime.batch.inputs import find_sources
from jvs.runtime.batch.sources import Source
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.results.saving import save_array
from jvs.runtime.tasks.lightfield.calibration import MicroscopeCalibration
from jvs.runtime.tasks.lightfield.lenslets import LensletArray
from jvs.runtime.tasks.lightfield.offset import estimate_offset
from jvs.runtime.tasks.lightfield.residual import CoarsePsf, list_residual_warnings
from jvs.runtime.volumes.base import Volume
from jvs.train.core.devices import DistributedContext
from jvs.train.core.digests import compute_array_digest
from jvs.train.core.inputs import OpenInput, add_error_context, exclude_auxiliary_files
from jvs.train.core.network import Network
from jvs.train.core.objective import Objective
from jvs.train.core.optimiser import Schedule
from jvs.train.core.options import SCRATCH, RunOptions, require_finite
from jvs.train.core.resume import check_method, parse_task_settings, resolve_resumed_option
from jvs.train.core.run_config import RunConfig
from jvs.train.core.run_directory import RunDirectory
from jvs.train.core.training import RunArtifact, TaskDefaults, TrainingTask, reject_flags
from jvs.train.core.weights import StoredNetwork
from jvs.train.lightfield import choices
from jvs.train.lightfield.camera import estimate_offset_from_gaps, estimate_offset_from_views, read_dark_statistics
from jvs.train.lightfield.choices import Alignment, Fusion, Preset
from jvs.train.lightfield.data import TrainingFrame, list_training_frames, validate_views
from jvs.train.lightfield.lenslets.calibration import calibrate_from_flat, calibrate_from_frames, measure_gap_level
from jvs.train.lightfield.lenslets.calibration_io import (
    GRID_FIGURE_FILENAME,
    LENSLETS_FILENAME,
    create_lenslet_artifact,
    read_run_lenslets,
    resolve_resumed_lenslets,
)
from jvs.train.lightfield.lenslets.optics import DEFAULT_VOXELS_PER_LENSLET, read_optics
from jvs.train.lightfield.networks import registry
from jvs.train.lightfield.networks.v2v3d import V2v3dNet
from jvs.train.lightfield.objectives import FastObjective, LossWeights, PaperObjective
from jvs.train.lightfield.phantoms import PhantomSampler
from jvs.train.lightfield.psf import PSF_FILENAME, Psf
from jvs.train.lightfield.run_psf import get_subdivisions, read_run_psf, resolve_resumed_psf
from jvs.train.lightfield.stencils import coarsen_kernels, select_solver_bin_size, trim_kernels

log = logging.getLogger("jvs")
_METHOD = "view-to-view"
ARCHITECTURES: dict[Preset, Mapping[str, Any]] = {"fast": {"name": "guided", "clear": True}, "paper": {"name": "v2v3d"}}
"""The architecture of a new network, by preset."""
_SUBDIVIDED_ARCHITECTURE = {"subdivided": True, "cell": 2, "steps": 3}
_FAST_SCHEDULE = Schedule(5e-3)
_PAPER_SCHEDULE = Schedule(8e-5, "adam", (0.9, 0.999), decay_factor=0.3)  # as published


@dataclass(frozen=True)
class LightfieldSettings:
    """The run configuration's `settings`. The field names are stored keys."""

    offset: float | None = None
    """The camera offset. None in stored runs that estimate it for each file."""
    dark: float | None = None
    """The dark frame's mean, if `--dark` was passed."""
    simulated: float = choices.VIEW_PHANTOM_FRACTION
    """For the fast preset: the fraction of steps on phantoms."""
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    """For the paper preset: the fields of `LossWeights`."""


@dataclass(frozen=True)
class LightfieldTraining(TrainingTask):
    """The arguments of `jvs-train lightfield`. `alignment`, `view_to_view` and `loss_weights` are for ablations."""

    task: ClassVar[str] = "lightfield"
    default_minutes: ClassVar[float] = 10

    views: Sequence[str] = ()
    """Files, directories and glob patterns."""
    psf: Psf | None = None
    preset: Preset | None = None
    offset: float | None = None
    voxel_size: tuple[float, ...] | None = None
    """(Z, Y, X) in ångström; by default the PSF's."""
    width: int | None = None
    simulated: float | None = None
    split: list[int] | None = None
    fusion: Fusion | None = None
    alignment: Alignment | None = None
    view_to_view: bool | None = None
    loss_weights: LossWeights | None = None
    dark: Path | None = None
    flat: Path | None = None
    optics: Path | None = None
    lenslets: LensletArray | None = None
    """Set by `apply_calibration`, or read from a run. If set, the inputs are raw frames."""
    save_grid_figure: Callable[[Path], None] | None = None

    def __post_init__(self) -> None:
        voxel_size_sum = sum(self.voxel_size or ())
        require_finite({"--offset": self.offset, "--simulated": self.simulated, "--voxel-size": voxel_size_sum})
        if self.dark:
            reject_flags({"--offset": self.offset}, "and --dark both set the camera offset; pass only one")
        if self.flat and not self.optics:
            raise UsageError("--flat is for raw lenslet frames, which also need --optics")

    def apply_calibration(self, options: RunOptions) -> Self:
        """Return a copy with `lenslets` and `psf` computed from `optics`, if it is set."""
        if not self.optics:
            return self
        reject_flags({"--psf": self.psf, "--voxel-size": self.voxel_size}, "conflicts with --optics, which sets it")
        optics = read_optics(self.optics)
        optics = replace(
            optics, voxels_per_lenslet=optics.voxels_per_lenslet or self._get_default_subdivisions(options)
        )
        if self.flat:
            calibration = calibrate_from_flat(self.flat, optics)
        else:
            sources, _ = exclude_auxiliary_files(self.find_sources(None), [self.dark] if self.dark else [])
            calibration = calibrate_from_frames(sources, optics)
        lenslets, grid = calibration.lenslets, calibration.lenslets.grid
        log.info("%s lenslets, pitch %.2f pixels, %d views", format_shape(grid.shape), grid.pitch, len(lenslets.angles))
        return replace(
            self, psf=calibration.compute_psf(), lenslets=lenslets, save_grid_figure=calibration.save_grid_figure
        )

    def _get_default_subdivisions(self, options: RunOptions) -> int:
        """A resumed run and a network from `--init` keep their voxels per lenslet."""
        run = RunDirectory(options.output_directory)
        if run.has_config:
            return get_subdivisions(run.read_config().architecture)
        if options.init not in (None, SCRATCH):
            return get_subdivisions(StoredNetwork.read(Path(options.init)).architecture)
        return 1 if self.preset == "paper" else DEFAULT_VOXELS_PER_LENSLET

    @classmethod
    def from_run(cls, run: RunDirectory) -> Self:
        return cls(psf=read_run_psf(run, run.read_config()), lenslets=read_run_lenslets(run))

    @property
    def _required_psf(self) -> Psf:
        if self.psf is None:
            raise UsageError("a new run needs --psf, or --optics for raw lenslet frames")
        return self.psf

    def _get_network_arguments(self) -> dict[str, Any]:
        names = ("width", "split", "fusion", "alignment", "view_to_view")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def get_architecture_flags(self) -> dict[str, object]:
        return {"--preset": self.preset} | {f"--{name}": value for name, value in self._get_network_arguments().items()}

    def resolve_resumed_flags(self, config: RunConfig, run: RunDirectory) -> Self:
        check_method(config, [_METHOD])
        settings = parse_task_settings(config, LightfieldSettings)
        is_paper = config.architecture["name"] == ARCHITECTURES["paper"]["name"]
        resolve_resumed_option("--preset", self.preset, "paper" if is_paper else "fast")
        for name, value in self._get_network_arguments().items():
            resolve_resumed_option(f"--{name}", value, config.architecture.get(name))
        if "simulated" in config.settings:
            resolve_resumed_option("--simulated", self.simulated, settings.simulated)
        resolve_resumed_option("--voxel-size", _format_microns(self.voxel_size), _format_microns(config.voxel_size))
        resolve_resumed_option("--dark", self.dark and read_dark_statistics(self.dark).mean, settings.dark)
        offset = resolve_resumed_option("--offset", self.offset, settings.offset)
        lenslets = resolve_resumed_lenslets(self.lenslets, run, config)
        psf = resolve_resumed_psf(self.psf, "--optics" if self.optics else "--psf", run, config)
        return replace(self, psf=psf, lenslets=lenslets, offset=offset, dark=None, voxel_size=config.voxel_size)

    def build_network(self, architecture: Mapping[str, Any] | None = None) -> Network:
        psf = self._required_psf
        if architecture is None:
            if self.preset != "paper":
                self._reject_paper_options()
            architecture = {**ARCHITECTURES[self.preset or "fast"], **self._get_network_arguments()}
            if self.preset != "paper" and psf.view_bin_size > 1:
                architecture |= _SUBDIVIDED_ARCHITECTURE
        if (subdivisions := get_subdivisions(architecture)) != psf.view_bin_size:
            raise JvsError(f"this network needs raw lenslet frames with voxels_per_lenslet = {subdivisions}")
        return registry.build_network(architecture, psf.kernels)

    def _reject_paper_options(self) -> None:
        options = {"--split": self.split, "--fusion": self.fusion}
        ablations = {"loss_weights": self.loss_weights, "alignment": self.alignment, "view_to_view": self.view_to_view}
        reject_flags(options | ablations, "is for --preset paper")

    def validate_flags(self, network: Network) -> None:
        if isinstance(network, V2v3dNet):
            reject_flags({"--simulated": self.simulated}, "is for --preset fast")
        else:
            self._reject_paper_options()

    def find_sources(self, config: RunConfig | None) -> list[Source]:
        return find_sources(self.views, is_tomogram=False, include_images=bool(self.lenslets or self.optics))

    def get_auxiliary_files(self) -> Sequence[Path]:
        return [*self._required_psf.source_paths, *filter(None, (self.dark, self.flat))]

    def get_artifacts(self) -> dict[str, RunArtifact]:
        if self.psf is None:
            return {}
        kernels, voxel_size = self.psf.kernels, self.voxel_size or self.psf.voxel_size
        psf_artifact = RunArtifact(compute_array_digest(kernels), lambda path: save_array(path, kernels, voxel_size))
        artifacts = {PSF_FILENAME: psf_artifact}
        if self.lenslets:
            artifacts[LENSLETS_FILENAME] = create_lenslet_artifact(self.lenslets)
        if self.save_grid_figure:
            artifacts[GRID_FIGURE_FILENAME] = RunArtifact(artifacts[LENSLETS_FILENAME].digest, self.save_grid_figure)
        return artifacts

    def get_metadata_fields(self, config: RunConfig) -> dict[str, Any]:
        offset = parse_task_settings(config, LightfieldSettings).offset
        return {} if offset is None else {"offset": offset, "calibration": self.calibration.to_dict()}

    @cached_property
    def calibration(self) -> MicroscopeCalibration:
        if self.lenslets:
            return MicroscopeCalibration(lenslets=self.lenslets)
        bin_size = select_solver_bin_size(self._required_psf)
        coarse_kernels = trim_kernels(coarsen_kernels(self._required_psf.kernels, bin_size)[0])
        return MicroscopeCalibration(CoarsePsf(coarse_kernels, bin_size))

    def _extract_views(self, source: OpenInput, network: Network, offset: float) -> Volume:
        """Return the views of `source`, preprocessed as for inference."""
        with add_error_context(source.label):
            views = self.calibration.extract_views(source.volume, offset, flat_offset=offset)
            validate_views(views, self._required_psf, network.step)
        return views

    def _estimate_camera_settings(self, network: Network, inputs: list[OpenInput]) -> dict[str, float]:
        """Return the `offset` and `dark` fields of `LightfieldSettings`."""
        stacks = [self._extract_views(source, network, 0) for source in inputs]  # Report shape errors first.
        if self.offset is not None:
            return {"offset": self.offset}
        dark = read_dark_statistics(self.dark) if self.dark else None
        if self.lenslets:
            gap_mean = min(measure_gap_level(source.volume, self.lenslets.grid) for source in inputs)
            offset = estimate_offset_from_gaps(gap_mean, dark)
        else:
            offset = estimate_offset_from_views(stacks, dark)
        return {"offset": offset, "dark": dark.mean} if dark else {"offset": offset}

    def resolve_defaults(self, network: Network, inputs: list[OpenInput], from_scratch: bool) -> TaskDefaults:
        voxel_size = self.voxel_size or self._required_psf.voxel_size
        if not voxel_size:
            log.warning("the PSF has no voxel size, so the outputs will have no slice spacing; pass --voxel-size")
        camera_settings = self._estimate_camera_settings(network, inputs)
        if isinstance(network, V2v3dNet):
            weights = asdict(self.loss_weights or LossWeights())
            return TaskDefaults(_METHOD, _PAPER_SCHEDULE, {**camera_settings, "loss_weights": weights}, voxel_size)
        default_fraction = choices.LENSLET_PHANTOM_FRACTION if self.lenslets else choices.VIEW_PHANTOM_FRACTION
        phantom_fraction = default_fraction if self.simulated is None else self.simulated
        return TaskDefaults(_METHOD, _FAST_SCHEDULE, {**camera_settings, "simulated": phantom_fraction}, voxel_size)

    def create_objective(
        self, config: RunConfig, network: Network, inputs: list[OpenInput], worker: DistributedContext
    ) -> Objective:
        psf = replace(self._required_psf, voxel_size=config.voxel_size)
        settings = parse_task_settings(config, LightfieldSettings)
        frames: list[TrainingFrame] = []
        for source in inputs:
            offset = estimate_offset(source.volume) if settings.offset is None else settings.offset
            views = self._extract_views(source, network, offset)
            with add_error_context(source.label):
                frames += list_training_frames(views, offset)
            if coarse_psf := self.calibration.psf:
                middle_frame = views.get_frame(views.frame_count // 2)
                for warning in list_residual_warnings(coarse_psf.measure_residual(middle_frame, offset)):
                    log.warning("%s: %s", source.label, warning)
        log.info("%d frame(s), camera offset %.4g", len(frames), frames[0].params.offset)
        if isinstance(network, V2v3dNet):
            return PaperObjective(frames, psf, network, worker.device, LossWeights(**settings.loss_weights))
        phantoms = PhantomSampler(psf, config.seed + worker.rank)
        return FastObjective(frames, psf, network, worker.device, phantoms, settings.simulated)


def _format_microns(voxel_size: tuple[float, ...] | None) -> str | None:
    """Format as for `--voxel-size`, with fewer digits than a file header stores, so that rounding is ignored."""
    if voxel_size is None:
        return None
    return " ".join(f"{size / choices.ANGSTROMS_PER_MICRON:.5g}" for size in voxel_size)
