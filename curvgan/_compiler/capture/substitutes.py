"""Calls that read a tensor's values, rewritten so that they need not end a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._compiler.graph import Function, map_arguments


def _one_hot(input: Tensor, num_classes: int) -> Tensor:
    """``scatter_`` refuses a class that is out of range, as ``F.one_hot`` does."""
    zeros = torch.zeros((*input.shape, num_classes), dtype=input.dtype, device=input.device)
    return zeros.scatter_(-1, input.unsqueeze(-1), 1)


def _for_one_hot(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
    return _one_hot if args and args[0].dtype == torch.int64 and classes > 0 else F.one_hot


# Each chooses the function to defer, from a call's arguments.
SUBSTITUTES: dict[Function, Callable[[Sequence[Any], Mapping[str, Any]], Function]] = {F.one_hot: _for_one_hot}


_NAMES = "view", "reshape", "repeat", "expand", "unflatten", "narrow", "split", "chunk", "__getitem__", "__setitem__"
SIZE_TAKING = frozenset(getattr(owner, name) for name in _NAMES for owner in (Tensor, torch) if hasattr(owner, name))


def with_plain_sizes(
    args: tuple[Any, ...], real: Sequence[Tensor], is_written: Callable[[Tensor], bool]
) -> tuple[Any, ...] | None:
    """The arguments with an integer for each size or index that is a tensor of known value, or ``None`` if none is."""
    known = {
        id(tensor)
        for tensor in real
        if type(tensor) is Tensor and not tensor.dim() and tensor.is_cpu and tensor.dtype in (torch.int64, torch.int32)
        if tensor is not args[0] and not is_written(tensor)
    }

    def plain(value: Any) -> Any:
        if type(value) is slice:
            return slice(plain(value.start), plain(value.stop), plain(value.step))
        return int(value) if id(value) in known else value

    return map_arguments(plain, args) if known else None
