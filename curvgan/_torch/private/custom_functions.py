"""How PyTorch applies a custom ``torch.autograd.Function``."""

import sys
from functools import cache
from typing import Any

import torch

from curvgan._torch.private.modes import Entry

# What a native ``apply`` reads from its Function's class, in this order, before it reads ``forward``.
ASKED_BEFORE_THE_ARGUMENTS = "setup_context"
ASKED_FOR_THE_NODE = "_backward_cls"
_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]


def in_custom_forward() -> bool:
    """Whether a custom Function's ``forward`` is running: unlike ``no_grad``, it turns forward mode off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def custom_function_entry() -> Entry:
    """Return the function through which every custom Function is applied. Function modes do not see its calls."""
    return torch.autograd.Function if is_apply_native() else torch.autograd.function._SingleLevelFunction, "apply"


@cache
def is_apply_native() -> bool:
    """Whether ``Function.apply`` is itself written in C++, as it is from torch 2.14 on."""
    return not isinstance(vars(torch.autograd.Function)["apply"], classmethod)


def only_saves_checkpoint_inputs(function: type) -> bool:
    """Whether torch 2.11 applies this custom Function at the start of a checkpoint. Its result is never used."""
    return function is getattr(sys.modules.get("torch.utils.checkpoint"), "_NoopSaveInputs", None)


def apply_custom_function(function: type, *args: object, **kwargs: object) -> Any:
    """Apply a custom Function as the unwrapped ``custom_function_entry`` does."""
    return _NATIVE_APPLY.__get__(None, function)(*args, **kwargs)


def function_of(node: Any) -> type[torch.autograd.Function]:
    """The custom Function that made this node."""
    return node._forward_cls
