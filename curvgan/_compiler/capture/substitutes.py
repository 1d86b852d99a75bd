"""Calls that would end a graph as they are written, and the equal calls that do not."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._compiler.capture.placeholders import as_subclass
from curvgan._compiler.capture.subclasses import class_of_results, override_in
from curvgan._compiler.ir.graph import Function
from curvgan._core.types import Args, Kwargs
from curvgan._torch.private.modes import without_subclass_overrides


def _one_hot(input: Tensor, num_classes: int) -> Tensor:
    """Compute ``F.one_hot`` without reading values. ``scatter_`` still refuses a class that is out of range."""
    zeros = torch.zeros((*input.shape, num_classes), dtype=input.dtype, device=input.device)
    return zeros.scatter_(-1, input.unsqueeze(-1), 1)


def _for_one_hot(args: Args, kwargs: Kwargs) -> Function:
    classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
    return _one_hot if args and args[0].dtype == torch.int64 and classes > 0 else F.one_hot


def alias(tensor: Tensor, _kind: type[Tensor]) -> Tensor:
    """Stand for ``as_subclass`` inside a graph, where all tensors have the same class."""
    with without_subclass_overrides():
        return torch.ops.aten.alias.default(tensor)


def _for_as_subclass(args: Args, _kwargs: Kwargs) -> Function:
    return alias if class_of_results(args[1:]) is args[1] and not override_in(args[1]) else as_subclass


# Each entry chooses the function to defer, from a call's arguments.
SUBSTITUTES: dict[Function, Callable[[Args, Kwargs], Function]] = {
    F.one_hot: _for_one_hot,
    as_subclass: _for_as_subclass,
}


_NAMES = "view", "reshape", "repeat", "expand", "unflatten", "narrow", "split", "chunk", "__getitem__", "__setitem__"
SIZE_TAKING = frozenset(getattr(owner, name) for name in _NAMES for owner in (Tensor, torch) if hasattr(owner, name))


def with_usual_sizes(function: Function, args: Args, is_known: Callable[[Tensor], bool]) -> tuple[object, ...] | None:
    """Return the arguments in the form in which a graph takes them, or ``None`` if they have it already.

    A size that is a tensor of known value becomes an integer. An index that is a list or a NumPy array becomes a
    tensor, so that its entries may change from call to call.
    """
    rewriter = _UsualSizes(is_known, args)
    if function in (Tensor.__getitem__, Tensor.__setitem__):
        changed = args[0], rewriter.usual(args[1], is_index=True), *args[2:]
    else:
        changed = *args[:1], *(rewriter.usual(value, is_index=False) for value in args[1:])
    return changed if rewriter.has_changed else None


class _UsualSizes:
    """Rewrites nested arguments.

    It is a class because a recursive closure would form a reference cycle, which would keep placeholders alive and so
    make them outputs of the graph.
    """

    def __init__(self, is_known: Callable[[Tensor], bool], args: Args) -> None:
        self._is_known = is_known
        self._args = args
        self.has_changed = False

    def usual(self, value: Any, *, is_index: bool) -> object:
        if type(value) is slice:
            return slice(*(self.usual(end, is_index=False) for end in (value.start, value.stop, value.step)))
        if type(value) is Tensor and _is_whole_number(value) and self._is_known(value):
            self.has_changed = True
            return int(value)
        if is_index and _is_list_of_positions(value):
            self.has_changed = True
            return torch.tensor(np.array(value, dtype=np.int64), device=self._args[0].device)
        if type(value) in (tuple, list):
            return type(value)(self.usual(entry, is_index=is_index and type(value) is tuple) for entry in value)
        return value


def _is_whole_number(tensor: Tensor) -> bool:
    return not tensor.dim() and tensor.is_cpu and tensor.dtype in (torch.int64, torch.int32)


def _is_list_of_positions(value: object) -> bool:
    if type(value) is list:
        return bool(value) and all(type(entry) in (int, np.int64) for entry in value)
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind == "i"


def one_from_each_row(input: Tensor, columns: Tensor) -> Tensor:
    """Pick one entry from each row.

    Since the rows are made inside the graph, a pass can see that samples stay apart.
    """
    return input[torch.arange(len(input), device=input.device), columns]


def columns_if_one_from_each_row(args: Args, is_known: Callable[[Tensor], bool]) -> Tensor | None:
    """Return the columns if the call is ``input[arange(n), columns]``, as when a critic picks each class's logit."""
    input, index = args
    if type(index) is not tuple or len(index) != 2 or not all(isinstance(part, Tensor) for part in index):
        return None
    rows, columns = index
    fits = rows.dtype == columns.dtype == torch.int64 and rows.shape == columns.shape == input.shape[:1]
    is_readable = type(rows) is Tensor and rows.is_cpu and is_known(rows)
    return columns if fits and is_readable and input.dim() and rows.tolist() == [*range(len(input))] else None
