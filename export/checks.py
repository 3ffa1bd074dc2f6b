"""Export checks of a module: output shape, activation memory, overflow, rounding error, and parity with torch."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from jvs.export.probes import compute_relative_error, create_probe_inputs, select_probe_tile
from jvs.export.profiler import ActivationProfiler, profile_module
from jvs.runtime.backends import open_backend
from jvs.runtime.backends.parity import run_tile
from jvs.runtime.errors import JvsError
from jvs.runtime.models.file import ModelFile
from jvs.runtime.models.metadata import ModelMetadata
from jvs.runtime.tasks import get_task
from jvs.runtime.tasks.base import Task

_TOLERANCES = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.02}
"""The maximum RMS error of each precision, relative to the RMS of the FP32 output."""
_MAX_FP16_MAGNITUDE = torch.finfo(torch.float16).max / 2
"""Half the FP16 range, since real data may give larger activations than a probe."""


def validate_module(module: nn.Module, metadata: ModelMetadata) -> ModelMetadata:
    """Check the module's output and FP16 safety. Return `metadata` with its activation memory and `bf16` measured."""
    task = get_task(metadata)
    tile = select_probe_tile(task)
    inputs = create_probe_inputs(task, tile)
    input_shape, expected_shape = tuple(inputs[0].shape), metadata.get_tensor_shape(metadata.get_result_shape(tile))
    try:
        reference, profiler = profile_module(module, inputs)
    except RuntimeError as error:
        raise JvsError(f"the module fails on input shape {input_shape}: {error}") from error
    if reference.shape != expected_shape:
        raise JvsError(f"the module maps shape {input_shape} to {tuple(reference.shape)}; expected {expected_shape}")
    if not reference.isfinite().all():
        raise JvsError("the module's output contains NaN or infinite values")
    metadata = _measure_activation_memory(module, task, profiler)
    if metadata.precision == "fp32":
        return replace(metadata, bf16=False)
    _check_fp16(module, task, inputs, reference)
    bf16_error = compute_relative_error(profile_module(module, inputs, torch.bfloat16)[0], reference)
    return replace(metadata, bf16=bf16_error <= _TOLERANCES["bf16"])


def _measure_activation_memory(module: nn.Module, task: Task, profiler: ActivationProfiler) -> ModelMetadata:
    """Return the task's metadata with activation counts per voxel. `profiler` has recorded the probe tile."""
    metadata, tile = task.metadata, select_probe_tile(task)
    if not any(metadata.input_context):
        voxel_count = math.prod(tile)
        peak_size, max_size = max([voxel_count, *profiler.live_sizes]), max([voxel_count, *profiler.tensor_sizes])
        return replace(
            metadata,
            peak_activations_per_voxel=peak_size / voxel_count,
            max_tensor_elements_per_voxel=max_size / voxel_count,
        )
    # Only some activations include the input context. Two tile sizes give a linear system for both coefficients.
    large_tile = task.apply_fixed_axes(tuple(2 * length for length in tile))
    large_profiler = profile_module(module, create_probe_inputs(task, large_tile))[1]
    voxel_counts = [
        [math.prod(shape), math.prod(metadata.get_input_shape(shape)) - math.prod(shape)]
        for shape in (tile, large_tile)
    ]
    live_per_voxel = np.linalg.solve(voxel_counts, [profiler.live_sizes, large_profiler.live_sizes])
    tile_peak, context_peak = map(float, live_per_voxel.max(axis=1, initial=1))
    max_per_voxel = np.linalg.solve(voxel_counts, [profiler.tensor_sizes, large_profiler.tensor_sizes]).max(initial=1)
    return replace(
        metadata,
        peak_activations_per_voxel=tile_peak,
        context_activations_per_voxel=context_peak,
        max_tensor_elements_per_voxel=float(max_per_voxel),
    )


def _check_fp16(module: nn.Module, task: Task, inputs: list[Tensor], reference: Tensor) -> None:
    saturated_inputs = create_probe_inputs(task, select_probe_tile(task), saturate=True)
    peak = profile_module(module, saturated_inputs)[1].max_magnitude
    for tensor in [*module.state_dict().values(), *saturated_inputs]:
        if tensor.is_floating_point() and tensor.numel():
            peak = max(peak, float(tensor.abs().max()))
    if not peak < _MAX_FP16_MAGNITUDE:
        raise JvsError(f"values reach {peak:.3g} (limit {_MAX_FP16_MAGNITUDE}) and may overflow; use --precision fp32")
    error = compute_relative_error(profile_module(module, inputs, torch.float16)[0], reference)
    if not error <= (tolerance := _TOLERANCES["fp16"]):
        raise JvsError(f"FP16 rounding error is {error:.1%} (tolerance {tolerance:.0%}); use --precision fp32")


def check_torch_parity(module: nn.Module, file: ModelFile) -> float:
    """Return the relative error of `file` on the CPU backend against `module`, at a shape other than the traced one."""
    task = get_task(file.metadata)
    inputs = create_probe_inputs(task, select_probe_tile(task, variant=1))
    backend = open_backend(file, device="cpu", precision="fp32")
    input_tile = inputs[0].reshape(inputs[0].shape[-3:]).numpy()
    result = run_tile(backend, file.metadata, input_tile, task.generate_auxiliary_inputs())
    with torch.no_grad():
        error = compute_relative_error(torch.from_numpy(result).flatten(), module(*inputs).flatten())
    if not error <= (tolerance := _TOLERANCES[file.metadata.precision]):
        raise JvsError(f"the exported model differs from the module by {error:.1%} (tolerance {tolerance:.1%})")
    return error
