"""The network attributes that the training loop and the exporter read."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import nn

from jvs.runtime.arrays import Shape
from jvs.runtime.models.metadata import Padding
from jvs.runtime.tasks.normalisation import ZSCORE


class Network(nn.Module):
    """Has a finite receptive field. Tomograms are (N, 1, Z, Y, X); light fields (N, views, Y, X) -> (N, Z, Y, X)."""

    architecture: dict[str, Any]
    """The network's `name` and its constructor's arguments."""
    halo: int
    """The distance from a tile's edge, in voxels, within which its output may differ from the untiled output."""
    step: int
    """Tile edge lengths and origins must be multiples of this."""
    input_context = 0
    """Input voxels that are cropped from the output at each end of every tiled axis. A multiple of `step`."""
    normalisation = ZSCORE
    padding: Padding = "reflect"
    auxiliary_inputs: Mapping[str, Shape] = MappingProxyType({})
    """The names of `forward`'s remaining arguments, in order, with their shapes at batch size 1."""
    channel_counts: tuple[int, int] | None = None
    """(input views, output slices), for a network that treats the first axis as channels."""
    restores = False
    """Whether the output includes unmeasured information, such as the missing wedge."""
    gain = 1.0
    """Multiplies the output."""

    @property
    def task(self) -> str:
        """A key of `jvs.runtime.tasks.TASKS`."""
        return "tomogram" if self.channel_counts is None else "lightfield"
