"""Switches of the whole process, which several threads may hold at once."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from curvgan._torch.private.modes import Entry

_UNSET = object()
_INHERITED = object()
_lock = threading.RLock()
_open: dict["Hold", int] = {}  # Each open hold, with its thread.


class SharedSetting:
    """A switch of the whole process. The first holder sets it, and the last one, in whatever thread, puts it back."""

    def __init__(self, read: Callable[[], object], write: Callable[[Any], object], value: object) -> None:
        self._read = read
        self._write = write
        self._value = value
        self._before = _UNSET
        self._holds: set[Hold] = set()

    def held(self) -> "Hold":
        return Hold(self)

    def take(self, hold: "Hold") -> None:
        self._holds.add(hold)
        if self._before is _UNSET:
            self._before = self._read()
        self._write(self._value)

    def release(self, hold: "Hold") -> None:
        """End a hold. This may be repeated, and may follow a ``take`` that Ctrl-C has cut short."""
        self._holds.discard(hold)
        if not self._holds and self._before is not _UNSET:
            self._write(self._before)
            self._before = _UNSET


class Hold:
    """A block in which these settings are set."""

    def __init__(self, *settings: SharedSetting) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        try:
            _open[self] = threading.get_ident()
            with _lock:
                for setting in self._settings:
                    setting.take(self)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        with _lock:
            for setting in self._settings:
                setting.release(self)
        _open.pop(self, None)


def current_holds() -> set[Hold]:
    """Return the holds that are open now, in any thread."""
    return set(_open)


def release_holds_since(earlier: set[Hold]) -> None:
    """End this thread's holds that are not among the ``earlier`` ones, and put their switches back."""
    for hold, thread in reversed(_open.copy().items()):
        if hold not in earlier and thread == threading.get_ident():
            hold.__exit__()


def replaced_entries(entries: Sequence[Entry], replacements: Sequence[object]) -> SharedSetting:
    """While it is held, these functions of PyTorch's are replaced."""
    tables = [(vars(owner), name) for owner, name in entries]

    def read() -> list[object]:
        return [table.get(name, _INHERITED) for table, name in tables]

    def write(values: Sequence[object]) -> None:
        for (owner, name), value in zip(entries, values, strict=True):
            if value is not _INHERITED:
                setattr(owner, name, value)
            elif name in vars(owner):  # Ctrl-C may have interrupted an earlier write.
                delattr(owner, name)

    return SharedSetting(read, write, replacements)
