"""Switches of the whole process, which several threads may hold at once."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from curvgan._torch.private.modes import Entry

_INHERITED = object()
_lock = threading.RLock()
_open: dict["Hold", int] = {}  # Each open hold, with its thread.


class SharedSetting:
    """A switch of the whole process. The first holder sets it, and the last one, in whatever thread, puts it back.

    Attributes:
        before: The value that it had when it was last taken.
    """

    def __init__(self, read: Callable[[], object], write: Callable[[Any], object], value: object) -> None:
        self._read = read
        self._write = write
        self._value = value
        self.before: object = None
        self._is_set = False
        self._holds: dict[Hold, None] = {}

    def held(self) -> "Hold":
        return Hold(self)

    def holds_of_this_thread(self) -> list["Hold"]:
        return [hold for hold in list(self._holds) if _open.get(hold) == threading.get_ident()]

    def take(self, hold: "Hold") -> None:
        self._holds[hold] = None
        if not self._is_set:
            self.before = self._read()
            self._is_set = True
        self._write(self._value)

    def release(self, hold: "Hold") -> None:
        """End a hold. This may be repeated, and may follow a ``take`` that Ctrl-C has cut short."""
        self._holds.pop(hold, None)
        if not self._holds and self._is_set:
            self._write(self.before)
            self._is_set = False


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
    # The interrupt may have landed just before the lock's release, and every other thread would then wait for ever.
    with suppress(RuntimeError):
        while True:
            _lock.release()


def replaced_entries(replacements: Mapping[Entry, object]) -> SharedSetting:
    """While it is held, these functions are replaced."""
    entries = list(replacements)
    tables = [(vars(owner), name) for owner, name in entries]

    def read() -> list[object]:
        return [table.get(name, _INHERITED) for table, name in tables]

    def write(values: Sequence[object]) -> None:
        for (owner, name), value in zip(entries, values, strict=True):
            if value is not _INHERITED:
                setattr(owner, name, value)
            elif name in vars(owner):  # Ctrl-C may have interrupted an earlier write.
                delattr(owner, name)

    return SharedSetting(read, write, list(replacements.values()))
