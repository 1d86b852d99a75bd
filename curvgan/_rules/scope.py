"""The scope in which calls to PyTorch's functions go to our rules."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from curvgan._rules import (
    composed,
    convolution,
    criteria,
    indexing,
    normalization,
    roots,
    sampling,
    saturation,
    unfused,
)
from curvgan._rules.checkpointing import keep_saved_tensors, recompute_within
from curvgan._torch_internals import Hooks, in_transform

# A rule takes its function's arguments, and returns NotImplemented to leave the call to PyTorch.
Rules = Mapping[Any, Callable[..., Any]]

# For operators whose stock second derivative is missing or wrong. Every backend applies these.
CURES: Rules = {
    function: rule
    for module in (composed, criteria, indexing, roots, sampling, saturation, unfused)
    for function, rule in module.RULES.items()
}
FAST: Rules = {**CURES, **convolution.RULES, **normalization.RULES}
# Those that are plain tensor code. They alone apply under torch.func and dual numbers, whatever the backend.
_UNDER_TRANSFORMS: Rules = {
    function: rule
    for module in (composed, normalization, roots, sampling, unfused)
    for function, rule in module.RULES.items()
}

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "A": "input", "self": "input"}
_signature = cache(inspect.signature)


class Routing(TorchFunctionMode):
    """Sends differentiable calls on plain tensors to ``rules``."""

    def __init__(self, rules: Rules, keep: Hooks | None) -> None:
        super().__init__()
        self._rules = rules
        self._keep = keep
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._keep is None:
            recompute_within(self)
        else:
            keep_saved_tensors(self._keep)
        transformed = in_transform()
        rule, result = (_UNDER_TRANSFORMS if transformed else self._rules).get(func), NotImplemented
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
def routed(rules: Rules, keep: Hooks | None) -> Iterator[Routing]:
    """Apply ``rules`` in this thread. Checkpointed regions save through ``keep``, or else are recomputed under them."""
    with ExitStack() as stack:
        # A compiled module has no second derivative. None exists before Dynamo, a slow import, is loaded.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # a fused TorchScript graph has none either
        yield stack.enter_context(Routing(rules, keep))


@contextmanager
def fast_double_backward() -> Iterator[None]:
    """Make whatever runs its forward pass in this block cheap to differentiate twice.

    Differentiate with plain ``torch.autograd.grad`` or ``.backward()``, inside the block or after it::

        with curvgan.fast_double_backward():
            scores = D(images)
        (slope,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
        slope.square().sum().backward()

    The block holds for the thread that enters it. It also works as a decorator.
    """
    with routed(FAST, keep=None):
        yield
