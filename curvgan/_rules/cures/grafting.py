"""A cure supplies derivatives alone. The value, its dtype and its strides are those of PyTorch's own call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from curvgan._core.types import Args, Kwargs, RuleResult, TorchFunction
from curvgan._rules.graph import with_history_of
from curvgan._rules.routing import Direct, Rule, call_rule
from curvgan._rules.speculation import is_speculating
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.private.trees import tensors_in, tree_map_only

# Tells from PyTorch's result and the call's arguments whether PyTorch's own derivatives are right for this call.
IsSound = Callable[[Any, Any, Any], bool]


def cure(surrogate: Rule, is_sound: IsSound | None = None, *, is_restated: bool = False) -> Direct:
    """A rule with the derivatives of ``surrogate``, which computes the same function in other operators.

    ``grafted`` explains ``is_restated``.
    """

    def rule(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if is_sound is not None and not in_transform():  # Under vmap, code cannot branch on a tensor's values.
            stock = func(*args, **kwargs)
            if is_sound(stock, args, kwargs):
                return stock
        else:
            stock = plain_value(func, args, kwargs)
        twin = call_rule(surrogate, args, kwargs)
        return twin if twin is NotImplemented else all_grafted(stock, twin, is_restated=is_restated)

    return Direct(rule)


def in_place(rule: Direct, out_of_place: TorchFunction) -> Rule:
    def edit(input: Tensor, *args: object) -> RuleResult:
        result = rule.handler(out_of_place, (input.clone(), *args), {})
        return result if result is NotImplemented else input.copy_(result)

    return edit


def plain_value(func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    return func(*args, **kwargs)


def all_grafted(stock: object, twin: object, *, is_restated: bool = False) -> object:
    twins = iter(tensors_in(twin))
    return tree_map_only(Tensor, lambda value: grafted(value, next(twins), is_restated=is_restated), stock)


def grafted(value: Tensor, twin: Tensor, *, is_restated: bool = False) -> Tensor:
    """Return a tensor that has exactly the values of ``value`` and the autograd history of ``twin``.

    A twin ``is_restated`` if it only spells out the arithmetic of PyTorch's fused kernel, and so differs from it in
    rounding alone, whatever its input. Generated code would spell that kernel out anyhow, so a trace takes its values.
    """
    if not (value.is_floating_point() or value.is_complex()):
        return value
    value = value.detach()
    twin = twin.reshape(value.shape)
    if in_transform():  # A torch.func transform forbids writing through .data.
        return value - torch.where(twin.isfinite(), twin.detach() - twin, 0).to(value.dtype)
    # A tracer does not follow a write through .data.
    if is_speculating() and not is_restated:
        return with_history_of(twin.to(value.dtype), value)
    result = torch.empty_like(value).copy_(twin)
    if not is_speculating():
        result.data.copy_(value)
    return result
