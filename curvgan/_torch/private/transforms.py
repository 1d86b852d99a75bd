"""The state of ``torch.func`` transforms and of forward-mode differentiation."""

import threading
from typing import Any

import torch
from torch import Tensor

_jvp_lock = threading.Lock()
_jvp_turn = 0  # This is odd while a jvp is running.


def in_transform() -> bool:
    """Whether a torch.func transform or a forward-mode level is active."""
    return torch._C._are_functorch_transforms_active() or in_forward_mode()


def in_forward_mode() -> bool:
    """Whether the user has forward mode on.

    PyTorch keeps one level for the whole process, so a level that our ``jvp`` opened does not count.
    """
    turn = _jvp_turn
    return torch.autograd.forward_ad._current_level >= 0 and turn % 2 == 0 and turn == _jvp_turn


def jvp(*args: Any, **kwargs: Any) -> Any:
    """Call ``torch.func.jvp`` under a lock, since two threads must not run it at once."""
    global _jvp_turn
    with _jvp_lock:
        try:
            _jvp_turn |= 1
            return torch.func.jvp(*args, **kwargs)
        finally:
            _jvp_turn += _jvp_turn % 2


def is_batched(*tensors: Tensor | None) -> bool:
    """Whether a backward pass runs under either ``vmap``. Custom Functions lose their graph there."""
    if torch._C._are_functorch_transforms_active():
        return True
    return any(map(torch._C._functorch.is_legacy_batchedtensor, [tensor for tensor in tensors if tensor is not None]))
