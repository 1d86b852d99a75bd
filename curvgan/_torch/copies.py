"""Copies many tensors at once, so that on a GPU each dtype takes one launch and not each tensor."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from curvgan._torch.private.tensors import copy_each


def takes_launches(tensor: Tensor) -> bool:
    """Whether work on this tensor is launched on a device. On a CPU, sorting copies into batches would save nothing."""
    return not tensor.is_cpu


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target.

    No target may overlap a source. The pairs are grouped by kind, since one odd pair would put a whole list on
    PyTorch's slow path.
    """
    if targets and not takes_launches(targets[0]):
        _copy_batch(targets, sources)
        return
    kinds: defaultdict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        if _are_twins(target, source):
            own_targets, own_sources = kinds[target.dtype, target.device]
            own_targets.append(target)
            own_sources.append(source)
        else:
            target.copy_(source)
    for own_targets, own_sources in kinds.values():
        _copy_batch(own_targets, own_sources)


def _copy_batch(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    copy_each(targets, sources)
    # Under a dispatch mode, the call above does not count these changes.
    torch.autograd.graph.increment_version(targets)


def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Do what ``clone`` does for each tensor. They must have no history."""
    if not (tensors and takes_launches(tensors[0])):
        return list(map(Tensor.clone, tensors))
    copies = list(map(torch.empty_like, tensors))
    copy_all(copies, tensors)
    return copies


def _are_twins(target: Tensor, source: Tensor) -> bool:
    """Whether one stretch of memory can be copied over the other as it is."""
    return (
        type(target) is type(source) is Tensor
        and (target.dtype, target.device, target.shape) == (source.dtype, source.device, source.shape)
        and target.stride() == source.stride()
        and not (source.is_neg() or source.is_conj() or target.is_neg() or target.is_conj() or source.is_quantized)
        and (target.is_contiguous() or is_dense(target.shape, target.stride()))
    )


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether such a tensor fills one stretch of memory, with no gaps and no repeats."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
