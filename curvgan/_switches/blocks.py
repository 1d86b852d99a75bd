"""Blocks in which the caller's grad mode, autocast or function modes do not apply."""

from contextlib import ExitStack

import torch

from curvgan._torch_internals.hooks import suspend_saved_tensor_hooks
from curvgan._torch_internals.modes import (
    are_function_modes_off,
    function_modes,
    replace_function_modes,
    with_function_modes,
)


class PlainState:
    """A block without gradients or autocast. PyTorch's own two contexts take several times as long."""

    def __init__(self, device: torch.device) -> None:
        self._kind = device.type

    def __enter__(self) -> None:
        self._before = torch.is_grad_enabled(), torch.is_autocast_enabled(self._kind)
        self._set(False, False)

    def __exit__(self, *_: object) -> None:
        self._set(*self._before)

    def _set(self, grad: bool, casts: bool) -> None:
        if grad != torch.is_grad_enabled():
            torch.set_grad_enabled(grad)
        torch.set_autocast_enabled(self._kind, casts)


class OutsideModes:
    """A block that the caller's function modes, saved-tensor hooks and inference mode do not reach."""

    def __enter__(self) -> None:
        self._modes = function_modes()
        self._resume = suspend_saved_tensor_hooks()
        replace_function_modes(())
        self._stack = None
        if torch.is_inference_mode_enabled() or are_function_modes_off():
            self._stack = ExitStack()
            self._stack.enter_context(torch.inference_mode(False))
            self._stack.enter_context(with_function_modes())

    def __exit__(self, *_: object) -> None:
        if self._stack is not None:
            self._stack.close()
        replace_function_modes(self._modes)
        self._resume()
