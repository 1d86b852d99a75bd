"""The stacks of function modes and dispatch modes, which intercept PyTorch's calls."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Entry = tuple[Any, str]  # A function's owner, and the function's name there.
# What a function mode sees when a block such as ``no_grad`` begins or ends.
SET_GRAD_MODE: object = torch._C._set_grad_enabled


def dispatch_mode() -> type:
    return torch.utils._python_dispatch.TorchDispatchMode


def without_function_modes() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()


def are_function_modes_off() -> bool:
    return torch._C._is_torch_function_all_disabled()


def with_function_modes() -> AbstractContextManager[object]:
    """Undoes ``without_function_modes`` for a block."""
    return torch._C._EnableTorchFunction()


def in_trace() -> bool:
    """Whether our compiler is recording, or PyTorch's ``make_fx`` is."""
    if not has_operator_modes():
        return False
    is_ours = any(getattr(mode, "is_curvgans_trace", False) for mode in dispatch_modes())
    return is_ours or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def has_operator_modes() -> bool:
    """Whether something watches each ATen operator, as a counter of operations does."""
    return torch._C._len_torch_dispatch_stack() > 0


def dispatch_modes() -> list[object]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()  # type: ignore[return-value]


def without_dispatch_modes() -> AbstractContextManager[object]:
    return torch.utils._python_dispatch._disable_current_modes()


def spreads_to_results(kind: type[Tensor]) -> bool:
    """Whether PyTorch calls this class's ``__torch_function__``. The inherited one gives the results that class."""
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def overriding_subclass(tensor: Tensor) -> bool:
    """Whether this tensor's own ``__torch_function__`` has yet to see the running call."""
    return spreads_to_results(type(tensor)) and torch._C._is_torch_function_enabled()


def function_modes() -> list[Any]:
    """Return this thread's function modes, outermost first. A mode is missing from the list while it handles a call."""
    return list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))


def is_device_context(mode: object) -> bool:
    """Whether this is the function mode behind ``with torch.device(...)`` and ``torch.set_default_device``."""
    return type(mode).__module__ == "torch.utils._device"


def replace_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def without_subclass_overrides() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunctionSubclass()


def without_innermost_mode() -> AbstractContextManager[object]:
    """Return a context manager that removes the innermost function mode, as PyTorch does while that mode handles a
    call.
    """
    return torch.overrides._pop_mode_temporarily()


# Each function of `torch.nn.functional` that is written in Python reaches a function mode through this one.
FUNCTIONAL_ENTRY: Entry = torch.nn.functional, "handle_torch_function"

# Every backward pass starts in this function.
ENGINE_ENTRY: Entry = torch.autograd, "_engine_run_backward"
# This starts a thread for each replica of `DataParallel`.
REPLICAS_ENTRY: Entry = importlib.import_module("torch.nn.parallel.data_parallel"), "parallel_apply"
# `DistributedDataParallel` runs these around its module.
DISTRIBUTED_ENTRIES = [(torch.nn.parallel.DistributedDataParallel, name) for name in ("_pre_forward", "_post_forward")]


def straight_to(kind: type[TorchFunctionMode], entry: Callable[..., object]) -> Callable[..., object]:
    """Return a replacement for the ``FUNCTIONAL_ENTRY`` that is quicker for modes of a kind that ignores ``types``.

    PyTorch's own takes as long to sort the arguments' classes as a capture takes for the whole call.
    """
    C = torch._C

    def handle(func: object, relevant: object, /, *args: object, **kwargs: object) -> object:
        if C._is_torch_function_mode_enabled():
            mode = C._pop_torch_function_stack()
            try:
                if isinstance(mode, kind):
                    return mode.__torch_function__(func, (), args, kwargs)
            finally:
                C._push_on_torch_function_stack(mode)
        return entry(func, relevant, *args, **kwargs)

    return handle


def transform_entries() -> list[Entry]:
    """Return the functions that run before a ``torch.func`` transform wraps its inputs, unseen by function modes."""
    transforms, vmap = (importlib.import_module(f"torch._functorch.{name}") for name in ("eager_transforms", "vmap"))
    nestings = [(transforms, f"{name}_increment_nesting") for name in ("grad", "jvp", "_func")]
    return [*nestings, (vmap, "vmap_increment_nesting")]
