"""Ends the pending graph where tensors are about to enter C++ without a function mode's notice.

Custom Functions and ``torch.func`` wrap their arguments before any call that a mode sees. ``DistributedDataParallel``
broadcasts buffers, and reads its output's graph. PyTorch offers no hook there. So while a capture runs, in any thread,
those few entries first tell the capture of their own thread.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, Protocol

from torch.autograd import Function

from curvgan._settings import SharedSetting
from curvgan._torch_internals import apply_custom_function, function_modes, unannounced_entries

_ABSENT = object()


class Listener(Protocol):
    def before_transform(self) -> None: ...

    def custom_function(self, function: type[Function], args: Any, kwargs: Any) -> Any: ...

    def between_graphs(self, work: Callable[[], Any]) -> Any: ...


def _listener() -> Listener | None:
    """A mode is off the stack while it handles a call, so our own rules' Functions pass unannounced."""
    return next((mode for mode in function_modes() if hasattr(type(mode), "custom_function")), None)


def _apply(function: type[Function], *args: Any, **kwargs: Any) -> Any:
    listener = _listener()
    if listener is None:
        return apply_custom_function(function, *args, **kwargs)
    return listener.custom_function(function, args, kwargs)


def _announced(entry: Callable[..., Any]) -> Callable[..., Any]:
    def enter(*args: Any) -> Any:
        if (listener := _listener()) is not None:
            listener.before_transform()
        return entry(*args)

    return enter


def _between_graphs(entry: Callable[..., Any]) -> Callable[..., Any]:
    def enter(*args: Any, **kwargs: Any) -> Any:
        listener, work = _listener(), partial(entry, *args, **kwargs)
        return work() if listener is None else listener.between_graphs(work)

    return enter


@cache
def _setting() -> SharedSetting:
    applying, transforming, distributing = unannounced_entries()
    entries = [applying, *transforming, *distributing]

    def read() -> list[Any]:
        return [vars(owner).get(name, _ABSENT) for owner, name in entries]

    def write(values: Sequence[Any]) -> None:
        for (owner, name), value in zip(entries, values, strict=True):
            if value is not _ABSENT:
                setattr(owner, name, value)
            elif name in vars(owner):  # Ctrl-C may have cut an earlier write short
                delattr(owner, name)

    announced = [_announced(getattr(*entry)) for entry in transforming]
    separated = [_between_graphs(getattr(*entry)) for entry in distributing]
    return SharedSetting(read, write, [classmethod(_apply), *announced, *separated])


def announcing_entries() -> AbstractContextManager[None]:
    return _setting().held()
