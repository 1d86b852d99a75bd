"""Lets a custom Function skip the gradients that the running pass would throw away.

``ctx.needs_input_grad`` ignores the ``inputs=`` of ``autograd.grad``, so the engine is asked instead.
"""

from typing import Any

import torch
from torch import Tensor

from curvgan._torch.private.engine import engine_needs


def apply(function: type[torch.autograd.Function], *args: object) -> Any:
    """Call ``function.apply`` so that its backward may use ``wanted``."""
    # The engine cannot be asked about a leaf, so each leaf goes in behind an alias.
    return function.apply(*[a[...] if isinstance(a, Tensor) and a.requires_grad and a.is_leaf else a for a in args])


def wanted(ctx: Any) -> list[bool]:
    """For each tensor argument, in order, whether its gradient will be used."""
    return [node is not None and engine_needs(node) for node, _ in ctx.next_functions]
