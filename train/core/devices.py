"""Device selection, CPU threads, mixed precision, and the process group that torchrun launches."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import distributed, nn

from jvs.runtime.errors import UnavailableError, UsageError
from jvs.runtime.settings import parse_device, resolve_thread_count

_MALLOPT_THRESHOLDS = {-1: 2**30, -3: 2**25}
"""M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes. The second is glibc's maximum."""


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware supports bfloat16 natively. Emulation is far slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@dataclass(frozen=True)
class DistributedContext:
    """This process's device, and its rank among the `world_size` processes that train one network."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def description(self) -> str:
        """For example `cpu, 8 thread(s), float32`."""
        is_cuda = self.device.type == "cuda"
        hardware = torch.cuda.get_device_name(self.device) if is_cuda else f"{torch.get_num_threads()} thread(s)"
        text = f"{self.device}, {hardware}, {'bfloat16' if has_bfloat16(self.device) else 'float32'}"
        return f"{text}, in each of {self.world_size} processes" if self.world_size > 1 else text

    def autocast(self, enabled: bool = True) -> torch.autocast:
        """Autocast to bfloat16, which needs no loss scaling, if the hardware supports it."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled and has_bfloat16(self.device))

    def move_network(self, network: nn.Module) -> None:
        """Move `network` to the device, and store its convolution weights channels-last."""
        network.to(self.device)
        for parameter in network.parameters():
            if parameter.ndim in (4, 5) and parameter[0, 0].numel() > 1:  # a 1×1 kernel has only one layout
                channels_last = parameter.data.movedim(1, -1).clone(memory_format=torch.contiguous_format)
                parameter.data = channels_last.movedim(-1, 1)

    def broadcast_scalar(self, value: float) -> float:
        """Return rank 0's `value`, so that all ranks take the same branch."""
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.broadcast(tensor, 0)
        return float(tensor)

    def run_on_rank_zero(self, action: Callable[[], object]) -> None:
        """Call `action` on rank 0 only, between two barriers."""
        self._wait_at_barrier()
        if self.rank == 0:
            action()
        self._wait_at_barrier()

    def _wait_at_barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()


@contextlib.contextmanager
def open_distributed_context(device_name: str = "auto", threads: int | None = None) -> Iterator[DistributedContext]:
    """Configure this process for training, and join the process group if torchrun's WORLD_SIZE exceeds 1.

    `device_name` is auto, cpu, cuda or cuda:N. Without `threads`, torch uses the cores allocated to the job.
    """
    device = _select_device(device_name)
    _raise_malloc_thresholds()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        # torch defaults to one thread per physical core, which trains faster than one per hardware thread.
        threads = resolve_thread_count(threads) if threads else min(resolve_thread_count(), torch.get_num_threads())
        torch.set_num_threads(threads)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield DistributedContext(device)
            return
        if device.type == "cuda":
            distributed.init_process_group("nccl", device_id=device)  # from torch 2.15, NCCL ignores set_device
        else:
            distributed.init_process_group("gloo")
        cleanup.callback(distributed.destroy_process_group)
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())


def _select_device(name: str) -> torch.device:
    device_type, first_gpu_index = parse_device(name)
    if device_type == "mps":
        raise UsageError("training supports --device cpu, cuda or cuda:N; only jvs-infer supports mps")
    if device_type == "cpu" or (device_type == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpu = torch.device("cuda", first_gpu_index + int(os.environ.get("LOCAL_RANK", 0)))
    if gpu.index >= torch.cuda.device_count():
        raise UnavailableError(f"{gpu} is unavailable: PyTorch detects {torch.cuda.device_count()} GPU(s)")
    torch.cuda.set_device(gpu)
    torch.backends.cudnn.benchmark = True
    return gpu


def _raise_malloc_thresholds() -> None:
    """Stop glibc from returning freed activations to the kernel: the page faults cost 1/8 of each CPU step."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, byte_count in _MALLOPT_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(parameter, byte_count)
