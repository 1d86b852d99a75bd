"""The switches that PyTorch keeps for each thread, such as grad mode and autocast."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from curvgan._torch_internals.hooks import saved_tensor_hooks
from curvgan._torch_internals.modes import function_modes, replace_function_modes


class ThreadState(NamedTuple):
    grad: bool
    casts: object
    default_dtype: torch.dtype
    inference: bool
    transformed: bool
    saving: str | None  # The module that defines the active saved-tensor hooks.
    is_watched: bool  # Whether a dispatch mode is active.


def thread_state() -> ThreadState:
    """Return this thread's grad mode, autocast, inference mode, transforms and saved-tensor hooks, in a form that can
    be compared.
    """
    C = torch._C
    hooks = C._autograd._top_saved_tensors_default_hooks(False)
    return ThreadState(
        C.is_grad_enabled(),
        C._is_any_autocast_enabled() and current_casts(),
        C.get_default_dtype(),
        C.is_inference_mode_enabled(),
        C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0,
        hooks and str(getattr(hooks[1], "__module__", None)),
        C._len_torch_dispatch_stack() > 0,
    )


def current_casts() -> tuple[tuple[str, torch.dtype], ...]:
    """Each kind of device on which autocast is on, with its dtype."""
    kinds = ("cpu", "cuda", "mps", "xpu") if torch._C._is_any_autocast_enabled() else ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def thread_settings() -> Callable[[], None]:
    """A function that returns this thread's modes, hooks and autograd switches to what they are now."""
    C = torch._C
    hooks = torch.nn.modules.module
    grad = torch.is_grad_enabled()
    saving = saved_tensor_hooks()
    optimizing = C._get_graph_executor_optimize()
    functions = function_modes()
    operators = C._len_torch_dispatch_stack()
    threads = torch.autograd.is_multithreading_enabled()
    casts = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    torch.autocast_increment_nesting()
    nesting = torch.autocast_decrement_nesting()
    tables = hooks._global_forward_pre_hooks, hooks._global_forward_hooks
    known = {key for table in tables for key in list(table)}

    def restore() -> None:
        replace_function_modes(functions)
        while C._len_torch_dispatch_stack() > operators:
            C._pop_torch_dispatch_stack(None)
        while saved_tensor_hooks() not in (None, saving):
            C._autograd._pop_saved_tensors_default_hooks()
        for device, enabled in casts.items():
            torch.set_autocast_enabled(device, enabled)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > nesting:
            pass
        for table in tables:
            for key, hook in list(table.items()):
                if key not in known and getattr(hook, "thread", None) == threading.get_ident():
                    del table[key]
        C._set_graph_executor_optimize(optimizing)
        torch.autograd.set_multithreading_enabled(threads)
        torch.set_grad_enabled(grad)

    return restore
