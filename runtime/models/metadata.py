"""The model metadata: all that the runtime needs to know about a network. It is stored as JSON in the ONNX file."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self, get_args

from jvs.runtime.arrays import Axes, Shape, unpermute_axes
from jvs.runtime.errors import JvsError, UsageError
from jvs.runtime.stored_keys import StoredKeys

FORMAT_VERSION = 2
"""The version that is written, and the highest that is read."""
Padding = Literal["reflect", "zeros"]
Precision = Literal["fp16", "fp32"]
TrainingInputs = tuple[tuple[str | None, ...], ...]
"""The content hash of each training volume, or of each of its halves. None marks an unrecorded hash."""
_SIMULATED_METHOD = "supervised on simulated tomograms"
_MAX_TENSOR_ELEMENTS = 2**31 - 1
"""GPU kernels index tensors with signed 32-bit integers."""
STORED_METADATA_KEYS = StoredKeys(
    min_tile_shape="minimum",
    auxiliary_inputs="side_inputs",
    input_context="margin",
    slice_count="slices",
    calibration="instrument",
    peak_activations_per_voxel="live_values",
    context_activations_per_voxel="margin_values",
    max_tensor_elements_per_voxel="largest_tensor",
)


@dataclass(frozen=True)
class ModelMetadata:
    """Per-axis sizes are in voxels, in the network's axis order.

    A tile is the output region of one run of the graph. The graph's input is the tile and its `input_context`.
    """

    task: str
    """A key of `jvs.runtime.tasks.TASKS`."""
    halo: Shape
    """The distance from a tile's edge within which its result may differ from the untiled result."""
    step: Shape
    """A tile's size and origin are multiples of this."""
    min_tile_shape: Shape
    """The smallest valid tile shape."""
    normalisation: str = "zscore"
    """Selects the task's estimator of preprocessing parameters."""
    padding: Padding = "reflect"
    """How a volume is padded to a valid shape. `reflect` repeats the edge voxel, as NumPy's `symmetric` does."""
    precision: Precision = "fp16"
    bf16: bool = True
    """Whether bfloat16 arithmetic passed the export's parity check."""
    auxiliary_inputs: dict[str, Shape] = field(default_factory=dict)
    """The full shape of each float32 graph input besides the tile. Their values are constant within a volume."""
    input_context: Shape = (0, 0, 0)
    """Extra input at both ends of each axis, which the graph crops after an inexpensive first stage."""
    restores: bool = False
    """Whether the result includes inferred data, such as the missing wedge, besides measured data."""
    slice_count: int | None = None
    """The number of output planes, for a task where it differs from the number of input planes."""
    gain: float = 1.0
    """Multiplies the graph's output, so that the values within the graph can stay small."""
    offset: float | None = None
    """The camera offset. Some stored light-field models have none."""
    calibration: dict[str, Any] = field(default_factory=dict)
    """The microscope's parameters that the task needs."""
    peak_activations_per_voxel: float = 64.0
    """The peak number of activation elements in memory, per tile voxel."""
    context_activations_per_voxel: float = 4.0
    """The same per voxel of `input_context`."""
    max_tensor_elements_per_voxel: float = 32.0
    """The number of elements in the largest activation, per input voxel."""
    voxel_size: tuple[float, ...] | None = None
    """In ångström: of the training tomograms, or of a light-field result."""
    checksum: str = ""
    architecture: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        """Validate the fields. Messages name the JSON keys."""
        for key, value, choices in (("padding", self.padding, Padding), ("precision", self.precision, Precision)):
            if value not in get_args(choices):
                raise ValueError(f"{key} must be one of {', '.join(get_args(choices))}, not {value!r}")
        shapes = {"halo": self.halo, "step": self.step, "minimum": self.min_tile_shape, "margin": self.input_context}
        for key, sizes in shapes.items():
            min_size = 0 if key in ("halo", "margin") else 1
            if len(sizes) != 3 or not _has_only_integers(sizes, min_size):
                raise ValueError(f"{key} must be three integers of {min_size} or more, not {sizes}")
        if any(context % step for context, step in zip(self.input_context, self.step)):
            raise ValueError(f"margin {self.input_context} must be a multiple of step {self.step}")
        if any(self.input_context) and self.padding != "reflect":
            raise ValueError(f"a non-zero margin requires reflect padding, not {self.padding}")
        for name, shape in self.auxiliary_inputs.items():
            if not _has_only_integers(shape, 1):
                raise ValueError(f"the shape of {name} must be positive integers, not {shape}")
        if self.slice_count is not None and not _has_only_integers((self.slice_count,), 1):
            raise ValueError(f"slices must be a positive integer, not {self.slice_count!r}")
        factors = (
            self.peak_activations_per_voxel,
            self.context_activations_per_voxel,
            self.max_tensor_elements_per_voxel,
            self.gain,
        )
        for key, factor in zip(("live_values", "margin_values", "largest_tensor", "gain"), factors):
            if not factor > 0:
                raise ValueError(f"{key} must be positive, not {factor}")

    @property
    def training_inputs(self) -> TrainingInputs:
        """A stored model that lists none counts as trained on one unrecorded volume, unless it used simulations."""
        if "inputs" in self.provenance:
            return tuple(map(tuple, self.provenance["inputs"]))
        return () if self.provenance.get("method") == _SIMULATED_METHOD else ((None,),)

    def require_restoration_model(self) -> None:
        """Raise if the model only denoises."""
        if not self.restores:
            raise UsageError("this model does not restore; use --restore without --model for the bundled one that does")

    def get_padded_shape(self, shape: Shape) -> Shape:
        """Return the smallest valid tile shape that contains `shape`."""
        axes = zip(shape, self.step, self.min_tile_shape)
        return tuple(max(min_length, math.ceil(length / step) * step) for length, step, min_length in axes)

    def get_input_shape(self, tile_shape: Shape) -> Shape:
        """Return the 3D shape of the graph's input for a tile."""
        return tuple(length + 2 * context for length, context in zip(tile_shape, self.input_context))

    def get_result_shape(self, shape: Shape) -> Shape:
        """Return the 3D shape of the result for a tile or a whole frame."""
        return shape if self.slice_count is None else (self.slice_count, *shape[1:])

    def get_tensor_shape(self, shape: Shape) -> Shape:
        """Return the graph's shape for a 3D input or output: a volume has one channel, and planes are channels."""
        return (1, 1, *shape) if self.slice_count is None else (1, *shape)

    def count_effective_voxels(self, tile_shape: Shape) -> float:
        """Return the voxels of a tile and its `input_context`, the latter weighted by its activation memory."""
        tile_voxels = math.prod(tile_shape)
        context_voxels = math.prod(self.get_input_shape(tile_shape)) - tile_voxels
        return tile_voxels + context_voxels * self.context_activations_per_voxel / self.peak_activations_per_voxel

    def is_indexable(self, tile_shape: Shape) -> bool:
        """Return whether 32-bit indices can address every tensor of a tile."""
        return math.prod(self.get_input_shape(tile_shape)) * self.max_tensor_elements_per_voxel <= _MAX_TENSOR_ELEMENTS

    def to_stored_order(self, axes: Axes) -> Self:
        """Return a copy with per-axis sizes in the volume's axis order, if the network takes `transpose(axes)`."""
        sizes = self.halo, self.step, self.min_tile_shape, self.input_context
        halo, step, min_shape, context = (unpermute_axes(each, axes) for each in sizes)
        return replace(self, halo=halo, step=step, min_tile_shape=min_shape, input_context=context)

    def to_json(self) -> str:
        return json.dumps(STORED_METADATA_KEYS.encode_fields(asdict(self)), indent=2)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the metadata of a stored model of any format version up to `FORMAT_VERSION`."""
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT_VERSION:
                raise JvsError(f"model format {fields['format']} is newer than {FORMAT_VERSION}; upgrade jvs-denoise")
            if fields["format"] == 1 and fields.pop("conditioned", False):
                fields["side_inputs"] = {"spectrum": [1, 4, 4, 4]}
            fields["side_inputs"] = _convert_lists_to_tuples(fields.get("side_inputs", {}))
            return cls(**STORED_METADATA_KEYS.decode_keys(_convert_lists_to_tuples(fields)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise JvsError(f"the model's metadata is damaged ({error})") from None


Card = ModelMetadata
"""The public name, `jvs.runtime.Card`."""


def _has_only_integers(values: Shape, min_value: int) -> bool:
    return all(isinstance(value, int) and value >= min_value for value in values)


def _convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
