"""Tells whether weights have changed, also through ``.data`` or a fused optimizer, which bump no version."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._torch.private.modes import without_function_modes
from curvgan._torch.private.tensors import flattened, version

_LARGE = 1 << 16  # On a CPU, copying a tensor with this many entries takes longer than one more call does.
_SAMPLED = 256  # This many entries of such a tensor are joined with the small ones all the same.
_MOST_COPIED = 1 << 17  # Up to this many 64-bit words, it is quicker to keep them than to add them up.
_MOST_COPIED_ON_A_DEVICE = 1 << 22  # There a sum would also take five more launches.


class Checksum:
    """A digest of these tensors' bits, as they are now."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._parts = self._current()

    def holds(self) -> bool:
        return all(map(torch.equal, self._parts, self._current()))

    def holds_on_device(self) -> Tensor:
        """Give the answer of ``holds`` as a tensor, without waiting for the device. All tensors must lie on one."""
        return torch.stack([(then == now).all() for then, now in zip(self._parts, self._current(), strict=True)]).all()

    def shortened(self) -> Tensor:
        """Return a few integers that other processes can compare with their own."""
        return torch.cat([_digest(part) for part in self._parts])

    def _current(self) -> list[Tensor]:
        sums = []
        to_join: defaultdict[object, list[Tensor]] = defaultdict(list)
        with without_function_modes(), torch.no_grad():
            for tensor in self._tensors:
                tensor = tensor if tensor.is_contiguous() else _in_memory_order(tensor)
                if tensor.numel() >= _LARGE and tensor.is_cpu:
                    sums.append(_words(tensor.view(-1)).sum())
                    tensor = tensor.view(-1)[:_SAMPLED]
                to_join[tensor.dtype, tensor.device].append(tensor)
            joined = [_words(flattened(own) if len(own) > 1 else own[0].flatten().clone()) for own in to_join.values()]
            parts = [words if _is_kept_whole(words) else _digest(words) for words in joined]
            return [*parts, torch.stack(sums)] if sums else parts


def _is_kept_whole(words: Tensor) -> bool:
    return words.numel() <= (_MOST_COPIED if words.is_cpu else _MOST_COPIED_ON_A_DEVICE)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor with the same entries. It is a view wherever the memory has no gaps."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).contiguous()


def _words(stretch: Tensor) -> Tensor:
    """Return the bit patterns as integers, whose sum is exact whatever the order or the number of threads."""
    size = stretch.nbytes
    if size % 8 or not size or stretch.data_ptr() % 8 or stretch.is_conj() or stretch.is_neg():
        stretch = F.pad(stretch.resolve_conj().resolve_neg().view(torch.uint8), (0, 8 - size % 8))
    return stretch.view(torch.int64)


def _digest(words: Tensor) -> Tensor:
    # Changes of sign may cancel in a plain sum. In a product they depend on the other bits too.
    return torch.stack([words.sum(), (words >> 32).mul_(words).sum()])


class Likeness:
    """Does what ``Checksum`` does, but lets the values change by rounding. It keeps a copy of them for that."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._values = self._current().clone()

    def holds(self) -> bool:
        rounding = 16 * max(torch.finfo(tensor.dtype).eps for tensor in self._tensors)
        return torch.allclose(self._current(), self._values, rtol=rounding, atol=0, equal_nan=True)

    def _current(self) -> Tensor:
        with without_function_modes(), torch.no_grad():
            return flattened(self._tensors)


class Fingerprint:
    """Tells whether parameters have changed, in their values or in anything else that a point relies on."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._marks = self._current_marks()
        self.checksum = Checksum(parameters)

    def has_the_same_versions(self) -> bool:
        return self._marks == self._current_marks()

    def _current_marks(self) -> list[tuple[object, ...]]:
        return [(version(p), p.dtype, p.device, p.requires_grad) for p in self._parameters]
