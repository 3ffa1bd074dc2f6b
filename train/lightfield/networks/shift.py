"""A per-channel integer shift, as two gathers, which export for any image size."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ChannelShift(nn.Module):
    """`out[:, c](y, x) = image[:, source_channels[c]]((y, x) + offsets[c])`, with zeros outside the image."""

    source_channels: Tensor
    starts: Tensor

    def __init__(self, source_channels: Tensor, offsets: Tensor) -> None:
        super().__init__()
        self.max_offset = int(offsets.abs().max())
        self.register_buffer("source_channels", source_channels.clone(), persistent=False)
        self.register_buffer("starts", offsets + self.max_offset, persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        image = functional.pad(image, [self.max_offset] * 4)
        output_channels = torch.arange(len(self.source_channels), device=image.device)
        image = _gather_rows(image, self.source_channels, self.starts[:, 0], height).transpose(2, 3)
        return _gather_rows(image, output_channels, self.starts[:, 1], width).transpose(2, 3)


def _gather_rows(image: Tensor, channels: Tensor, starts: Tensor, row_count: int) -> Tensor:
    """For each of `channels` of (N, C, Y, X), return `row_count` rows from its entry in `starts`."""
    batch_size, _, height, width = image.shape
    indices = (channels * height + starts)[:, None] + torch.arange(row_count, device=image.device)
    rows = image.reshape(batch_size, -1, width).index_select(1, indices.flatten())
    return rows.reshape(batch_size, -1, row_count, width)
