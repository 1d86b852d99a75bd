"""Hands every call of a PyTorch function to a handler."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


class OnEachCall(TorchFunctionMode):
    """``handler(func, args, kwargs)`` makes the call itself, and returns its result."""

    def __init__(self, handler: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})
