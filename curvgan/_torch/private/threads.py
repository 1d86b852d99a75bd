"""The switches that PyTorch keeps for each thread, such as grad mode and autocast."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad

from curvgan._torch.private.hooks import saved_tensor_hooks
from curvgan._torch.private.modes import function_modes, replace_function_modes

C = torch._C
# These do what PyTorch's context managers do, in a fifth of the time.
set_grad_mode: Callable[[bool], None] = C._set_grad_enabled
set_multithreading: Callable[[bool], None] = C._set_multithreading_enabled
is_multithreading: Callable[[], bool] = C._is_multithreading_enabled
set_script_fusion: Callable[[bool], None] = C._set_graph_executor_optimize
is_script_fusing: Callable[[], bool] = C._get_graph_executor_optimize
is_any_autocast_on: Callable[[], bool] = C._is_any_autocast_enabled
_in_func_transform = C._are_functorch_transforms_active
_count_dispatch_modes = C._len_torch_dispatch_stack
_MODULE_HOOKS = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks


def thread_state() -> tuple[object, ...]:
    """Return this thread's grad mode, autocast, default dtype, inference mode, transforms, saved-tensor hooks and
    whether it has a dispatch mode, in a form that can be compared.
    """
    hooks = saved_tensor_hooks()
    return (
        is_grad_enabled(),
        is_any_autocast_on() and current_casts(),
        get_default_dtype(),
        is_inference_mode_enabled(),
        _in_func_transform() or forward_ad._current_level >= 0,
        hooks and str(getattr(hooks[1], "__module__", None)),
        _count_dispatch_modes() > 0,
    )


def outside_inference_mode() -> AbstractContextManager[object]:
    return C._InferenceMode(False)


def current_casts() -> tuple[tuple[str, torch.dtype], ...]:
    """Each kind of device on which autocast is on, with its dtype."""
    kinds = ("cpu", "cuda", "mps", "xpu") if torch._C._is_any_autocast_enabled() else ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def thread_settings() -> Callable[[], None]:
    """A function that returns this thread's modes, hooks and autograd switches to what they are now."""
    grad = torch.is_grad_enabled()
    saving = saved_tensor_hooks()
    optimizing = is_script_fusing()
    functions = function_modes()
    operators = C._len_torch_dispatch_stack()
    threads = is_multithreading()
    casts = dict(current_casts()) if C._is_any_autocast_enabled() else {}
    torch.autocast_increment_nesting()
    nesting = torch.autocast_decrement_nesting()
    known = {*_MODULE_HOOKS[0], *_MODULE_HOOKS[1]}

    def restore() -> None:
        replace_function_modes(functions)
        while C._len_torch_dispatch_stack() > operators:
            C._pop_torch_dispatch_stack(None)
        while saved_tensor_hooks() not in (None, saving):
            C._autograd._pop_saved_tensors_default_hooks()
        for device in ("cpu", "cuda"):
            torch.set_autocast_enabled(device, device in casts)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > nesting:
            pass
        for table in _MODULE_HOOKS:
            for key, hook in list(table.items()):
                if key not in known and getattr(hook, "thread", None) == threading.get_ident():
                    del table[key]
        set_script_fusion(optimizing)
        set_multithreading(threads)
        torch.set_grad_enabled(grad)

    return restore
