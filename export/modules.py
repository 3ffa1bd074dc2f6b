"""Exports a run directory, or any torch module with a finite receptive field, to one ONNX file with its metadata."""

import copy
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import onnx
import torch
from torch import nn

from jvs.export.checks import check_torch_parity, validate_module
from jvs.export.graph import trace_module
from jvs.export.locality import measure_locality
from jvs.export.probes import create_probe_inputs, select_probe_tile
from jvs.export.seams import EXACT_TILING_TOLERANCE, check_seams
from jvs.export.weight_replacement import replace_weights
from jvs.runtime.errors import UsageError
from jvs.runtime.models.checksum import compute_model_checksum
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, METADATA_KEY, ModelFile
from jvs.runtime.models.metadata import ModelMetadata, Padding, Precision
from jvs.runtime.results import atomic
from jvs.runtime.results.atomic import PathLike
from jvs.runtime.tasks import get_task
from jvs.runtime.tasks.normalisation import NO_NORMALISATION, VIEWS
from jvs.train.core.backend import create_model_metadata
from jvs.train.core.digests import compute_weights_digest
from jvs.train.core.network import Network
from jvs.train.core.run_directory import RunDirectory
from jvs.train.registry import load_run, load_training_task
from jvs.train.tomogram.networks import registry


def export_run(
    run: PathLike, output: PathLike, *, precision: Precision = "fp16", overwrite: bool = False
) -> ModelMetadata:
    """Export the checkpoint with the lowest validation loss."""
    run_directory, output_path = RunDirectory(Path(run)), Path(output)
    network, metadata = _load_best_network(run_directory)
    if output_path.resolve().parent == run_directory.path.resolve() and output_path.suffix != ".onnx":
        raise UsageError(f"the output {output_path} is inside the run directory, so it must be named *.onnx")
    # Only a fine-tuned run may reuse the bundled graph. Others, including the bundled model's own, must be traced.
    is_fine_tuned = run_directory.has_checkpoint("start")
    if is_fine_tuned and _is_bundled_graph_reusable(network, registry.load_network(BUNDLED_DENOISING_MODEL), precision):
        atomic.reject_existing_output(output_path, overwrite)
        return _export_with_bundled_graph(network, metadata, output_path)
    return _trace_and_export(network, metadata, output_path, precision, overwrite)


def write_run_model(run: RunDirectory) -> None:
    """Export at the end of jvs-train. A network with the bundled architecture reuses that graph without tracing."""
    network, metadata = _load_best_network(run)
    bundled_network = registry.load_network(BUNDLED_DENOISING_MODEL)
    if not _is_bundled_graph_reusable(network, bundled_network, "fp16"):
        _trace_and_export(network, metadata, run.model_file, "fp16", overwrite=True)
    elif compute_weights_digest(network.state_dict()) == compute_weights_digest(bundled_network.state_dict()):
        atomic.write_bytes(run.model_file, BUNDLED_DENOISING_MODEL.read_bytes())
    else:
        _export_with_bundled_graph(network, metadata, run.model_file)


def _is_bundled_graph_reusable(network: Network, bundled_network: Network, precision: Precision) -> bool:
    return (
        precision == ModelFile.read(BUNDLED_DENOISING_MODEL).metadata.precision
        and network.architecture == bundled_network.architecture
    )


def _export_with_bundled_graph(network: Network, metadata: ModelMetadata, output: Path) -> ModelMetadata:
    bundled_file = ModelFile.read(BUNDLED_DENOISING_MODEL)
    metadata = validate_module(network.eval(), replace(metadata, precision=bundled_file.metadata.precision))
    return _write_model(replace_weights(bundled_file, network), network, metadata, output)


def _load_best_network(run: RunDirectory) -> tuple[Network, ModelMetadata]:
    network, config = load_run(run.path), run.read_config()
    _, checkpoint_metadata = run.load_checkpoint("best")
    provenance = {"method": config.method, "seed": config.seed, "inputs": config.training_inputs} | checkpoint_metadata
    task_fields = load_training_task(run).get_metadata_fields(config)
    return network, create_model_metadata(network, voxel_size=config.voxel_size, provenance=provenance, **task_fields)


def export_module(
    module: nn.Module,
    output: PathLike,
    *,
    precision: Precision = "fp16",
    views: int | None = None,
    normalise: bool = True,
    padding: Padding = "reflect",
    overwrite: bool = False,
) -> ModelMetadata:
    """Export a module that maps (N, 1, Z, Y, X) to the same shape, or (N, `views`, Y, X) to (N, Z, Y, X).

    Its halo and step are measured. With `normalise`, its inputs are z-scored tomograms, or views scaled to mean 0.2.
    """
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    if isinstance(module, Network):
        metadata = create_model_metadata(module)
    else:
        metadata = _infer_metadata(module, views, normalise, padding)
    return _trace_and_export(module, metadata, Path(output), precision, overwrite)


def _infer_metadata(module: nn.Module, view_count: int | None, normalise: bool, padding: Padding) -> ModelMetadata:
    """Measure the metadata of a plain torch module, which does not declare it as a `Network` does."""
    if padding not in get_args(Padding):
        raise UsageError(f"padding must be reflect or zeros, not {padding!r}")
    halo, step = measure_locality(module, view_count)
    metadata = ModelMetadata("tomogram", halo, step, step, "zscore", padding)
    # A layer with reflection padding needs an input that is longer than its padding.
    metadata = replace(metadata, min_tile_shape=metadata.get_padded_shape(tuple(radius + 1 for radius in halo)))
    if view_count is not None:
        min_shape = (view_count, *metadata.min_tile_shape[1:])
        slice_count = module(torch.zeros(1, *min_shape)).shape[1]
        metadata = replace(
            metadata, task="lightfield", normalisation=VIEWS, slice_count=slice_count, min_tile_shape=min_shape
        )
    return metadata if normalise else replace(metadata, normalisation=NO_NORMALISATION)


def _trace_and_export(
    module: nn.Module, metadata: ModelMetadata, output: Path, precision: Precision, overwrite: bool
) -> ModelMetadata:
    if precision not in get_args(Precision):
        raise UsageError(f"precision must be fp16 or fp32, not {precision!r}")
    atomic.reject_existing_output(output, overwrite)
    metadata = validate_module(module.eval(), replace(metadata, precision=precision))
    task = get_task(metadata)
    check_seams(module, task, task.seam_tolerance if isinstance(module, Network) else EXACT_TILING_TOLERANCE)
    graph = trace_module(module, task, create_probe_inputs(task, select_probe_tile(task)))
    return _write_model(graph, module, metadata, output)


def _write_model(graph: onnx.ModelProto, module: nn.Module, metadata: ModelMetadata, output: Path) -> ModelMetadata:
    """Check the parity of `graph` with `module`, add provenance and a checksum to `metadata`, and write both."""
    content = graph.SerializeToString()
    provenance = {
        "jvs-denoise": version("jvs-denoise"),
        "torch": str(torch.__version__),
        "parity_error": check_torch_parity(module, ModelFile(output, content, metadata)),
    }
    metadata = replace(metadata, provenance=metadata.provenance | provenance)
    metadata = replace(metadata, checksum=compute_model_checksum(content, metadata.to_json()))
    onnx.helper.set_model_props(graph, {METADATA_KEY: metadata.to_json()})
    atomic.write_bytes(output, graph.SerializeToString())
    return metadata
