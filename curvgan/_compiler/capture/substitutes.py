"""Functions whose own code reads a tensor's values, though their result's shape does not depend on them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._compiler.graph import Function


def _one_hot(input: Tensor, num_classes: int) -> Tensor:
    """``scatter_`` refuses a class that is out of range, as ``F.one_hot`` does."""
    zeros = torch.zeros((*input.shape, num_classes), dtype=input.dtype, device=input.device)
    return zeros.scatter_(-1, input.unsqueeze(-1), 1)


def _for_one_hot(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
    return _one_hot if args and args[0].dtype == torch.int64 and classes > 0 else F.one_hot


# Each chooses the function to defer, from a call's arguments.
SUBSTITUTES: dict[Function, Callable[[Sequence[Any], Mapping[str, Any]], Function]] = {F.one_hot: _for_one_hot}
