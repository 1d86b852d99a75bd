"""A table that cannot grow without limit."""

from collections.abc import Hashable
from typing import TypeVar

_MOST_NOTES = 4096


Value = TypeVar("Value")


class Notes(dict[Hashable, Value]):
    """A bounded table of facts that can be found out again. When it is full, it starts afresh."""

    def note(self, key: Hashable, value: Value) -> None:
        if len(self) >= _MOST_NOTES:
            self.clear()
        self[key] = value
