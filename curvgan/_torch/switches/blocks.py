"""Blocks in which the caller's grad mode, autocast or function modes do not apply."""

from contextlib import ExitStack

import torch

from curvgan._torch.private.hooks import suspend_saved_tensor_hooks
from curvgan._torch.private.modes import (
    are_function_modes_off,
    function_modes,
    replace_function_modes,
    with_function_modes,
)
from curvgan._torch.private.threads import (
    is_any_autocast_on,
    outside_inference_mode,
    set_grad_mode,
    set_multithreading,
)


class PlainState:
    """A block without gradients or autocast. PyTorch's own two contexts take several times as long."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._had_cast = is_any_autocast_on() and torch.is_autocast_enabled(self._device.type)
        if self._had_grad:
            set_grad_mode(False)
        if self._had_cast:
            torch.set_autocast_enabled(self._device.type, False)

    def __exit__(self, *_: object) -> None:
        if self._had_grad != torch.is_grad_enabled():
            set_grad_mode(self._had_grad)
        if self._had_cast:
            torch.set_autocast_enabled(self._device.type, True)


class Differentiable:
    """A block that records gradients, also under the caller's inference mode, and runs backward passes in this thread.

    A GPU's backward thread has its own numbering of nodes, so the order of later passes would change between runs.
    """

    def __enter__(self) -> None:
        # Leaving inference mode turns gradients and multithreading on, and its end puts both back.
        self._block = outside_inference_mode()
        self._block.__enter__()
        set_multithreading(False)

    def __exit__(self, *_: object) -> None:
        self._block.__exit__(None, None, None)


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
        if self._resume is not None:
            self._resume()
