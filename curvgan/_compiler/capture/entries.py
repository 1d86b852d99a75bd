"""Ends the pending graph where tensors are about to enter C++ without a function mode's notice.

Custom Functions and ``torch.func`` wrap their arguments before any call that a mode sees, and PyTorch offers no hook
there. So while a capture runs, in any thread, those few entries first tell the capture of their own thread.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

from curvgan._settings import SharedSetting
from curvgan._torch_internals import apply_custom_function, function_modes, unannounced_entries

_ABSENT = object()


class Listener(Protocol):
    def before_transform(self) -> None: ...

    def custom_function(self, name: str, apply: Callable[[], Any]) -> Any: ...


def _listener() -> Listener | None:
    """A mode is off the stack while it handles a call, so our own rules' Functions pass unannounced."""
    return next((mode for mode in function_modes() if hasattr(type(mode), "custom_function")), None)


def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    listener = _listener()
    if listener is None:
        return apply_custom_function(function, *args, **kwargs)
    return listener.custom_function(function.__name__, lambda: apply_custom_function(function, *args, **kwargs))


def _announced(entry: Callable[..., Any]) -> Callable[..., Any]:
    def enter(*args: Any) -> Any:
        if (listener := _listener()) is not None:
            listener.before_transform()
        return entry(*args)

    return enter


@cache
def _setting() -> SharedSetting:
    entries = unannounced_entries()

    def read() -> list[Any]:
        return [vars(owner).get(name, _ABSENT) for owner, name in entries]

    def write(values: Sequence[Any]) -> None:
        for (owner, name), value in zip(entries, values, strict=True):
            if value is not _ABSENT:
                setattr(owner, name, value)
            elif name in vars(owner):  # Ctrl-C may have cut an earlier write short
                delattr(owner, name)

    return SharedSetting(read, write, [classmethod(_apply), *map(_announced, read()[1:])])


def announcing_entries() -> AbstractContextManager[None]:
    return _setting().held()
