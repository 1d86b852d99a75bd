"""The hooks of tensors, autograd nodes and optimizers, and the hooks on saved tensors."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
# A function mode sees this when a tensor gets its first hook, and when autograd moves the hooks of a tensor that a
# custom Function has changed in place.
SET_HOOKS: object = Tensor._backward_hooks.__set__  # type: ignore[union-attr]
# This gives the dict that holds a tensor's gradient hooks, and not a copy, or `None`.
hooks_of: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
# This gives the innermost active pair of `saved_tensors_hooks`.
saved_tensor_hooks: Callable[[], Hooks | None] = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


def hooks_on(node: Node) -> tuple[Any, Any]:
    """Return the dicts that hold the hooks which run before this node and after it, and not copies."""
    try:
        handles = node.register_prehook(print), node.register_hook(print)
    except RuntimeError:  # Torch 2.11 raises this for a custom Function's node whose results have all been freed.
        return None, None
    before, after = (handle.hooks_dict_ref() for handle in handles)
    for handle in handles:
        handle.remove()
    return before, after


def module_of_hook(hook: Callable[..., object]) -> torch.nn.Module | None:
    """If this hook of a node runs a module's backward hooks, return that module."""
    if isinstance(hook, torch.nn.modules.module._WrappedHook):
        return hook.module() if hook.with_module else None
    if getattr(hook, "__module__", None) == "torch.utils.hooks":
        return inspect.getclosurevars(hook).nonlocals["self"].module
    return None


def future_hooks_of(tensor: Tensor) -> Mapping[int, object]:
    """The dict that its gradient hooks will go into, which is made now if need be. The tensor must have a history."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    return tensor._backward_hooks


def has_any_hook(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """Return the hooks that ``register_<kind>_hook`` added."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer has step hooks, or has had its ``step`` replaced.

    A scheduler's wrapper does not count once it has been called.
    """
    own = vars(optimizer)
    is_wrapped = "step" in own and not (hasattr(own["step"], "_wrapped_by_lr_sched") and own.get("_opt_called"))
    return is_wrapped or _has_hooks(optimizer)


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or PyTorch's profiler wants to be told of an optimizer's steps."""
    return _has_hooks(optimizer) or torch._C._autograd._profiler_enabled()


def _has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    shared = sys.modules["torch.optim.optimizer"]
    hooks = shared._global_optimizer_pre_hooks, shared._global_optimizer_post_hooks
    return any((*hooks, optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks))


def replace_saved_tensor_hooks(hooks: Hooks) -> None:
    """Swap the innermost pair. Whoever installed the old pair removes the new one in its place."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def suspend_saved_tensor_hooks() -> Callable[[], None] | None:
    """Remove this thread's saved-tensor hooks, and lift a transform's ban on new ones.

    Return a function that undoes this, or ``None`` if there was nothing to do.
    """
    pairs = []
    ban = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    if ban is None and saved_tensor_hooks() is None:
        return None
    if ban is not None:
        torch._C._autograd._saved_tensors_hooks_enable()
    while (pair := saved_tensor_hooks()) is not None:
        pairs.append(pair)
        torch._C._autograd._pop_saved_tensors_default_hooks()

    def resume() -> None:
        for pair in reversed(pairs):
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)
        if ban is not None:
            torch._C._autograd._saved_tensors_hooks_disable(ban)

    return resume
