"""Simulates training examples, in this process or in workers, and keeps the latest on the training device."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils import data

from jvs.runtime.arrays import Array
from jvs.train.tomogram.pretraining.examples import Example, make_example
from jvs.train.tomogram.pretraining.molecules import MoleculeSet
from jvs.train.tomogram.pretraining.tomograms import generate_tomograms

INITIAL_EXAMPLE_COUNT = 40
_CPU_USES_PER_VOXEL = 7
"""How often a CPU trains on each voxel, on average. Simulating one costs about as much as two uses."""
_CPU_POOL_BYTES = 2.7e9
_GPU_POOL_FRACTION = 0.35  # of the free device memory
_VALIDATION_SEED = 2


@dataclass(frozen=True)
class ExampleSource:
    """Simulates examples in `worker_count` processes or, if that is 0, in the calling process."""

    molecules: MoleculeSet
    patch_length: int
    """The edge length of the cubes that are cropped from the examples, in voxels."""
    worker_count: int = 0

    def generate_examples(self, seed: Sequence[int]) -> Iterator[Example]:
        """Yield an infinite sequence that `seed` determines."""
        rng = np.random.default_rng(seed)
        tomograms = generate_tomograms(self.molecules.generate_libraries(rng), self.patch_length, rng)
        examples = (make_example(tomogram, rng) for tomogram in tomograms)
        return (example for example in examples if torch.from_numpy(example.volumes).isfinite().all())

    def create_validation_examples(self, count: int) -> list[Example]:
        """Return one example of each of `count` scenes. They are the same for any seed and `worker_count`."""
        dataset = _ValidationDataset(self, count)
        return list(data.DataLoader(dataset, batch_size=None, num_workers=self.worker_count))


@dataclass(frozen=True)
class _ValidationDataset(data.Dataset[Example]):
    source: ExampleSource
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        # Training seeds have four entries, and trailing zeros do not change a seed, so a fifth makes these distinct.
        return next(self.source.generate_examples([_VALIDATION_SEED, index, 0, 0, 1]))


@dataclass(frozen=True)
class _TrainingDataset(data.IterableDataset[Example]):
    source: ExampleSource
    seed: Sequence[int]

    def __iter__(self) -> Iterator[Example]:
        worker = data.get_worker_info()
        return self.source.generate_examples([*self.seed, 1 + worker.id if worker else 0])


class SamplePool:
    """The latest examples, as (volumes, expected errors). Threads may share it.

    A CPU simulates in proportion to what it trains on. A GPU trains faster than any number of cores simulate, so it
    never waits: a thread adds each example as it arrives.
    """

    def __init__(self, source: ExampleSource, seed: Sequence[int], device: torch.device) -> None:
        self._device, self._is_throttled = device, device.type == "cpu"
        self._max_bytes = _CPU_POOL_BYTES
        if not self._is_throttled:
            self._max_bytes = _GPU_POOL_FRACTION * torch.cuda.mem_get_info(device)[0]
        dataset = _TrainingDataset(source, seed)
        loader = data.DataLoader(dataset, batch_size=None, num_workers=source.worker_count, in_order=self._is_throttled)
        self._stream = iter(loader)
        self._examples: deque[tuple[Tensor, Array]] = deque()
        self._draw_weights: deque[float] = deque()
        self._byte_count, self._voxel_deficit = 0, 0.0
        self._lock = threading.RLock()
        self._error: Exception | None = None
        self.simulated_voxel_count = 0
        for example in islice(self._stream, INITIAL_EXAMPLE_COUNT):
            self._add_example(example)
        if not self._is_throttled:
            threading.Thread(target=self._receive_examples, name="jvs-examples", daemon=True).start()

    def draw_examples(self, count: int, patch_voxels: int, rng: Generator) -> list[tuple[Tensor, Array]]:
        """Return examples for `count` patches, with probabilities proportional to the square root of their size."""
        with self._lock:
            if self._error:
                raise self._error
            self._voxel_deficit += count * patch_voxels / _CPU_USES_PER_VOXEL
            while self._is_throttled and self._voxel_deficit > 0:
                self._voxel_deficit -= self._add_example(next(self._stream))
            weights = np.array(self._draw_weights)
            return [self._examples[index] for index in rng.choice(len(weights), count, p=weights / weights.sum())]

    def _receive_examples(self) -> None:
        try:
            for example in self._stream:
                self._add_example(example)
        except Exception as error:
            self._error = error

    def _add_example(self, example: Example) -> int:
        """Add `example`, evict the oldest ones above the size limit, and return its voxel count."""
        volumes, voxel_count = torch.from_numpy(example.volumes).to(self._device), int(example.volumes[0].size)
        with self._lock:
            self._examples.append((volumes, example.expected_errors))
            self._draw_weights.append(math.sqrt(voxel_count))
            self._byte_count += volumes.nbytes
            self.simulated_voxel_count += voxel_count
            while self._byte_count > self._max_bytes and len(self._examples) > 1:
                self._byte_count -= self._examples.popleft()[0].nbytes
                self._draw_weights.popleft()
        return voxel_count
