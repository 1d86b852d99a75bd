"""Lets a custom Function skip the gradients that the running pass would throw away.

``ctx.needs_input_grad`` ignores the ``inputs=`` of ``autograd.grad``, so the engine is asked instead.
"""

from typing import Any

import torch
from torch import Tensor

from curvgan._torch.private.engine import Need, engine_need_of


def apply(function: type[torch.autograd.Function], *args: object) -> Any:
    """Call ``function.apply`` so that its backward may use ``wanted``."""
    # Asking the engine about a leaf is slow, so each leaf goes in behind an alias.
    return function.apply(*[a[...] if isinstance(a, Tensor) and a.requires_grad and a.is_leaf else a for a in args])


def wanted(ctx: Any) -> list[bool]:
    """For each tensor argument, in order, whether its gradient will be used."""
    return [engine_need_of(node) is not Need.NONE for node, _ in ctx.next_functions]
