"""Sends calls of PyTorch's functions to our rules."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._rules.saving import keep_saved_tensors, recompute_within
from curvgan._torch.intercept import Handler, OnEachCall
from curvgan._torch.private.hooks import Hooks, saved_tensor_hooks
from curvgan._torch.private.modes import overriding_subclass
from curvgan._torch.private.transforms import in_transform


class Direct(NamedTuple):
    """A rule that also gets the function that was called."""

    handler: Handler


class Sparing(NamedTuple):
    """A rule that is tried only if ``gains`` says so of the call's first argument."""

    gains: Callable[[Tensor], bool]
    rule: Callable[..., object]


# A rule takes its function's arguments, and returns NotImplemented to leave the call to PyTorch.
Rule = Callable[..., object]
Rules = Mapping[Any, Rule | Direct | Sparing]

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "A": "input", "self": "input"}
_PLAIN = Tensor, nn.Parameter


class Routing:
    """Sends differentiable calls on dense tensors to their rules.

    A checkpointed region saves its tensors through ``keep``, or is recomputed if that is ``None``.
    """

    def __init__(self, rules: Rules, under_transforms: Rules, keep: Hooks | None) -> None:
        self._rules = rules
        self._under_transforms = under_transforms
        self._keep = keep
        self.dtypes: set[torch.dtype] = set()

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if saved_tensor_hooks() is not None:
            self._follow_checkpoints()
        result = NotImplemented
        if func in self._rules or func in self._under_transforms:
            result = self._by_rule(func, args, kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            self.dtypes.add(result.dtype)
        return result

    def _follow_checkpoints(self) -> None:
        if self._keep is None:
            recompute_within(lambda: OnEachCall(self))
        else:
            keep_saved_tensors(self._keep)

    def _by_rule(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        transformed = in_transform()
        rule = (self._under_transforms if transformed else self._rules).get(func)
        if isinstance(rule, Sparing):
            if args and not rule.gains(args[0]):
                return NotImplemented
            rule = rule.rule
        operands = (*args, *kwargs.values())
        tensors = [
            t for arg in operands for t in (arg if type(arg) in (list, tuple) else (arg,)) if isinstance(t, Tensor)
        ]
        if rule is None or kwargs.get("out") is not None or not (transformed or _differentiable(tensors)):
            return NotImplemented
        if kinds := [type(t) for t in tensors if type(t) not in _PLAIN and overriding_subclass(t)]:
            # A subclass may give the function another meaning. The rule applies to what its override then calls.
            with OnEachCall(self):
                return kinds[0].__torch_function__(func, tuple(dict.fromkeys(kinds)), args, kwargs)
        return apply_rule(rule, func, args, kwargs)


def apply_rule(rule: Rule | Direct, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    return rule.handler(func, args, kwargs) if isinstance(rule, Direct) else call_rule(rule, args, kwargs)


def call_rule(rule: Rule, args: Args, kwargs: Kwargs) -> object:
    """Call a rule, or return ``NotImplemented`` if the arguments do not fit its signature."""
    if not kwargs:
        return rule(*args)
    names = _keywords(rule, len(args), *kwargs)
    return NotImplemented if names is None else rule(*args, **{new: kwargs[old] for old, new in names})


@cache
def _keywords(rule: Rule, positional: int, *given: str) -> list[tuple[str, str]] | None:
    signature = inspect.signature(rule, follow_wrapped=False)
    names = [(old, old if old in signature.parameters else _SYNONYMS.get(old, old)) for old in given if old != "out"]
    try:
        signature.bind(*range(positional), **{new: None for _, new in names})
    except TypeError:
        return None
    return names


def _differentiable(tensors: list[Tensor]) -> bool:
    return (
        torch.is_grad_enabled()
        and any(t.requires_grad for t in tensors)
        and all(t.layout == torch.strided and not t.is_nested for t in tensors)
    )
