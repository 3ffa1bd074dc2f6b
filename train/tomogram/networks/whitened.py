"""The bundled models: a learned backbone between filters that the runtime estimates once per volume."""

from torch import Tensor, nn

from jvs.runtime.tasks.normalisation import (
    LOCAL_GAIN,
    LOCAL_GAIN_RESTORING,
    WHITENED_FULL_RANK,
    WHITENED_FULL_RANK_RESTORING,
    WHITENED_LOW_RANK,
    WHITENED_LOW_RANK_RESTORING,
)
from jvs.runtime.tasks.tomogram import whitened_params
from jvs.runtime.tasks.tomogram.kernels import KERNEL_HALF_WIDTH
from jvs.train.core.network import Network
from jvs.train.core.shuffle import depth_to_space, space_to_depth
from jvs.train.tomogram.networks.backbone import DENOISED_OUTPUT, RESTORED_OUTPUT, Backbone, CubicBackbone
from jvs.train.tomogram.networks.background import Background
from jvs.train.tomogram.networks.block_filter import BlockFilter
from jvs.train.tomogram.networks.local_gain import LocalGain
from jvs.train.tomogram.ops import crop_border

_INPUT_CONTEXT = 24  # 19 voxels for the background, 4 for the whitening kernel, and 1 for the backbone's stem


class WhitenedNet(Network):
    """Subtracts a smooth background, whitens, runs the backbone, inverts the whitening, and adds the background.

    With `restores`, the target is the object, so a contrast gain replaces the inverse filter. The bundled models set
    `factored` (for both filters and backbone) and `local_gain`. Other values are for loading stored runs and models.
    """

    input_context = _INPUT_CONTEXT
    step = Backbone.step
    trunk: nn.Module  # the backbone

    def __init__(self, restores: bool = False, factored: bool = False, local_gain: bool = False) -> None:
        super().__init__()
        self.architecture = {"name": "whitened", "restores": restores, "factored": factored}
        self.restores = restores
        self.halo = Backbone.halo if restores else Backbone.halo + KERNEL_HALF_WIDTH
        if factored:
            self.normalisation = WHITENED_LOW_RANK_RESTORING if restores else WHITENED_LOW_RANK
            kernel, inverse = whitened_params.WHITENING_FACTORS, whitened_params.INVERSE_WHITENING_FACTORS
        else:
            self.normalisation = WHITENED_FULL_RANK_RESTORING if restores else WHITENED_FULL_RANK
            kernel, inverse = whitened_params.WHITENING_KERNEL, whitened_params.INVERSE_WHITENING_KERNEL
        self.trunk = Backbone() if factored else CubicBackbone()
        names = [kernel, whitened_params.CONTRAST_GAIN if restores else inverse, whitened_params.BLEND_WEIGHTS]
        self.local_gain = LocalGain() if local_gain else None
        if local_gain:
            self.architecture["local_gain"] = True
            self.normalisation = LOCAL_GAIN_RESTORING if restores else LOCAL_GAIN
            names.append(whitened_params.NOISE_LEVEL)
        self.auxiliary_inputs = {name: whitened_params.AUXILIARY_INPUT_SHAPES[name] for name in names}
        self.filter = BlockFilter(factored)
        self.background = Background()

    def forward(
        self, volume: Tensor, kernel: Tensor, inverse: Tensor, blend_weights: Tensor, noise_level: Tensor | None = None
    ) -> Tensor:
        """Map (N, 1, Z + 48, Y + 48, X + 48) to (N, 1, Z, Y, X).

        `kernel` whitens. `inverse` is its inverse kernel or, with `restores`, one contrast gain.
        """
        confidence, passthrough = blend_weights[:, :, None, None, None].split(1, dim=1)
        blur, background = self.background(volume)
        detail = space_to_depth(crop_border(volume, _INPUT_CONTEXT - KERNEL_HALF_WIDTH - 1), 2)
        detail = detail - self.background.upsample_to_offset_grid(background)
        gain = self.local_gain(volume, noise_level) if self.local_gain else None
        if gain is not None:
            detail = detail / self.background.upsample_to_offset_grid(gain)

        blocks = self.trunk(self.filter(detail, kernel), RESTORED_OUTPUT if self.restores else DENOISED_OUTPUT)
        if self.restores:
            blocks = blocks * (confidence * inverse[:, :, None, None, None])
        else:
            blocks = self.filter(blocks, inverse, gain=confidence * (1 - passthrough), zero_pad=True)
        if gain is not None:
            blocks = blocks * self.background.upsample_to_blocks(gain)

        smooth = confidence * background + (1 - confidence) * blur
        if self.restores:
            return depth_to_space(blocks + self.background.upsample_to_blocks(smooth), 2)
        blocks = blocks + self.background.upsample_to_blocks((1 - passthrough) * smooth)
        output: Tensor = depth_to_space(blocks, 2) + passthrough * crop_border(volume, _INPUT_CONTEXT)
        return output
