"""Simulates reduced precision on the CPU, and records the sizes and magnitudes of a module's activations."""

import copy
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_IGNORED_OPERATORS = ("empty", "unsafe_view")
"""Substrings of operator names. `unsafe_view` completes a reshape whose copy has already been counted."""


class ActivationProfiler(TorchDispatchMode):
    """Rounds every operator's output to `dtype`, and records it.

    Torch documents this base class only under its private path. The public `TorchFunctionMode` would miss the
    temporaries inside composite functions, and so underestimate the memory by up to half.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype, self.max_magnitude = dtype, 0.0
        self.tensor_sizes: list[int] = []
        """The element count of each activation, in allocation order."""
        self.live_sizes: list[int] = []
        """The total element count of the live activations after each allocation."""
        self._live_size = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or any(substring in func.__name__ for substring in _IGNORED_OPERATORS):
            return result
        tensor = next(_find_float_tensors([result]), None)  # further outputs are auxiliary, such as batch statistics
        if tensor is not None:
            self.max_magnitude = max(self.max_magnitude, float(tensor.abs().max().nan_to_num(math.inf)))
            tensor.copy_(tensor.to(self.dtype))
            if not any(tensor is argument for argument in args):  # an in-place operator allocates nothing
                self._record_allocation(tensor)
        return result

    def _record_allocation(self, tensor: Tensor) -> None:
        self._live_size += tensor.numel()
        self.tensor_sizes.append(tensor.numel())
        self.live_sizes.append(self._live_size)
        weakref.finalize(tensor.untyped_storage(), self._record_release, tensor.numel())

    def _record_release(self, element_count: int) -> None:
        self._live_size -= element_count


def _find_float_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _find_float_tensors(value)
        elif isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            yield value


def profile_module(
    module: nn.Module, inputs: list[Tensor], dtype: torch.dtype = torch.float32
) -> tuple[Tensor, ActivationProfiler]:
    """Return the module's output and its profile, with weights, inputs and activations rounded to `dtype`."""
    rounded_module = copy.deepcopy(module).to(dtype).float()
    rounded_inputs = [tensor.to(dtype, copy=True).float() for tensor in inputs]
    with torch.no_grad(), ActivationProfiler(dtype) as profiler:
        return rounded_module(*rounded_inputs), profiler
