"""The transposed convolution next to an image, which CPU libraries run at a tenth of their usual rate."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_thin(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> bool:
    doubles = (*weight.shape[2:], *stride, *padding, *dilation, *output_padding) == (4, 4, 2, 2, 1, 1, 1, 1, 0, 0)
    return transposed and doubles and groups == 1 and weight.shape[1] <= 4 <= len(weight) // 4 and x.is_cpu


def thin_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """One matrix product gives every pixel's 4x4 patch. The patches' quarters then add up without overlap."""
    batch, _, height, width = x.shape
    channels = weight.shape[1]
    patches = torch.bmm(weight.flatten(1).T.expand(batch, -1, -1), x.flatten(2))
    patches = patches.view(batch, channels, 2, 2, 2, 2, height, width)
    phases = x.new_zeros(batch, channels, 2, 2, height + 1, width + 1)
    for row in range(2):
        for column in range(2):
            phases[..., row : row + height, column : column + width] += patches[:, :, row, :, column]
    result = x.new_empty(batch, channels, 2 * height, 2 * width)
    for row in range(2):
        for column in range(2):
            phase = phases[:, :, 1 - row, 1 - column, row : row + height, column : column + width]
            result[:, :, row::2, column::2] = phase
    return result
