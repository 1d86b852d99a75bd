"""Switches of the whole process, which several threads may hold at once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from curvgan._torch_internals.modes import Entry

_UNSET = object()
_INHERITED = object()
_lock = threading.RLock()
_holders: dict[object, tuple["SharedSetting", int]] = {}  # Each open hold, with its setting and its thread.


class SharedSetting:
    """A switch of the whole process. The first holder sets it, and the last one, in whatever thread, puts it back."""

    def __init__(self, read: Callable[[], object], write: Callable[[Any], object], value: object) -> None:
        self._read = read
        self._write = write
        self._value = value
        self._before = _UNSET
        _all.append(self)

    @contextmanager
    def held(self) -> Iterator[None]:
        token = object()
        try:
            _holders[token] = self, threading.get_ident()
            self.settle()
            yield
        finally:
            _holders.pop(token, None)
            self.settle()

    def settle(self) -> None:
        with _lock:
            if any(setting is self for setting, _ in _holders.copy().values()):
                self._before = self._read() if self._before is _UNSET else self._before
                self._write(self._value)
            elif self._before is not _UNSET:
                self._write(self._before)
                self._before = _UNSET


_all: list[SharedSetting] = []


def current_holds() -> set[object]:
    """Return a token for each ``held`` block that is open now, in any thread."""
    return set(_holders.copy())


def release_holds_since(earlier: set[object]) -> None:
    """End this thread's holds that are not among the ``earlier`` ones, and put their switches back."""
    for token, (_, thread) in _holders.copy().items():
        if token not in earlier and thread == threading.get_ident():
            del _holders[token]
    for setting in _all:
        setting.settle()


def replaced_entries(entries: Sequence[Entry], replacements: Sequence[object]) -> SharedSetting:
    """While it is held, these functions of PyTorch's are replaced."""

    def read() -> list[object]:
        return [vars(owner).get(name, _INHERITED) for owner, name in entries]

    def write(values: Sequence[object]) -> None:
        for (owner, name), value in zip(entries, values, strict=True):
            if value is not _INHERITED:
                setattr(owner, name, value)
            elif name in vars(owner):  # Ctrl-C may have interrupted an earlier write.
                delattr(owner, name)

    return SharedSetting(read, write, replacements)
