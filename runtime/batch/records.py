"""The per-input record: the return value of `denoise_file`, and one line of `--json`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

JobStatus = Literal["done", "skipped", "failed", "left_out"]


@dataclass
class JobRecord(Mapping[str, Any]):
    """The outcome for one input or one pair of halves. Each field is also readable by its --json key."""

    input: list[str]
    output: str
    """Empty for an excluded file."""
    status: JobStatus
    seconds: float = 0.0
    shape: tuple[int, ...] | None = None
    """Of the output: (Z, Y, X), or (T, Z, Y, X) for a series."""
    tile: tuple[int, ...] | None = None
    backend: str | None = None
    error: str | None = None
    reason: str | None = None
    """The `ExclusionReason`, if `status` is `left_out`."""
    findings: dict[str, object] = field(default_factory=dict)
    """Estimates from the input that were used in preprocessing."""
    notes: list[str] = field(default_factory=list)
    """Warnings about the input."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))
