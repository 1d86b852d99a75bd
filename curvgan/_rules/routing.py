"""Sends calls of PyTorch's functions to our rules."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from curvgan._intercept import OnEachCall
from curvgan._rules.saving import keep_saved_tensors, recompute_within
from curvgan._torch_internals import Hooks, in_transform

# A rule takes its function's arguments, and returns NotImplemented to leave the call to PyTorch.
Rules = Mapping[Any, Callable[..., Any]]

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "A": "input", "self": "input"}
_signature = cache(inspect.signature)


class Routing:
    """Handles differentiable calls on plain tensors. Checkpointed regions save through ``keep``, or else are rerun."""

    def __init__(self, rules: Rules, under_transforms: Rules, keep: Hooks | None) -> None:
        self._rules, self._under_transforms, self._keep = rules, under_transforms, keep
        self.dtypes: set[torch.dtype] = set()

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._keep is None:
            recompute_within(lambda: OnEachCall(self))
        else:
            keep_saved_tensors(self._keep)
        transformed = in_transform()
        rule, result = (self._under_transforms if transformed else self._rules).get(func), NotImplemented
        if rule is not None and (transformed or _differentiable(*args, *kwargs.values())):
            result = _call(rule, args, kwargs) if kwargs else rule(*args)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            self.dtypes.add(result.dtype)
        return result


def _call(rule: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Calls with ``out=``, and those that the rule's signature does not fit, are left to PyTorch."""
    if kwargs.get("out") is not None:
        return NotImplemented
    signature = _signature(rule, follow_wrapped=False)
    named = {
        name if name in signature.parameters else _SYNONYMS.get(name, name): value
        for name, value in kwargs.items()
        if name != "out"
    }
    try:
        signature.bind(*args, **named)
    except TypeError:
        return NotImplemented
    return rule(*args, **named)


def _differentiable(*args: Any) -> bool:
    tensors = [t for arg in args for t in (arg if type(arg) in (list, tuple) else (arg,)) if isinstance(t, Tensor)]
    return (
        torch.is_grad_enabled()
        and any(t.requires_grad for t in tensors)
        and all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and not t.is_nested for t in tensors)
    )


@contextmanager
def uncompiled() -> Iterator[None]:
    with ExitStack() as stack:
        # A compiled module has no second derivative. None exists before Dynamo, a slow import, is loaded.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # a fused TorchScript graph has none either
        yield
