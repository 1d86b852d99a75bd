"""GANs of many families, in plain PyTorch. Each builder gives a ``Family``."""

import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.families.attention import attention, transformer
from benchmarks.families.generators import dcgan, five_by_five, grouped, modulated, resnet
from benchmarks.families.irregular import cloud, graph, recurrent, spectrogram
from benchmarks.families.parts import Family
from benchmarks.families.points import pinn, ring, tabular, wagered_residual
from benchmarks.families.signals import audio, tall, voxels
from benchmarks.families.translators import pixel_shuffle, unet, unet_group_norm

__all__ = ["FAMILIES", "Family", "minimax", "wagered_residual"]


def minimax(G: nn.Module, D: nn.Module, real: Tensor, noise: Tensor) -> Tensor:
    return F.softplus(-D(real)).mean() + F.softplus(D(G(noise))).mean()


_BUILDERS = (
    *(ring, pinn, tabular),
    *(dcgan, resnet, grouped, modulated, five_by_five),
    *(unet, unet_group_norm, pixel_shuffle),
    *(attention, transformer),
    *(audio, tall, voxels),
    *(graph, cloud, spectrogram, recurrent),
)
FAMILIES = {builder.__name__: builder for builder in _BUILDERS}
