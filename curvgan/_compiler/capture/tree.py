"""The calls that have been seen, as a tree. A known sequence costs one dictionary look-up a call.

It keeps no tensor alive, and every table in it is bounded.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor
from torch.autograd import Function

from curvgan._compiler.custom_functions import CustomFunction
from curvgan._compiler.graph import Call
from curvgan._compiler.obstacles import STATEFUL_FUNCTION, Reason
from curvgan._compiler.purity import ImpureError

MOST_GRAPHS = 512
# This many calls of the function may add to the tree. After that, new work must first show that it recurs.
FREELY_LEARNED_CALLS = 16
SIGHTINGS_TO_LEARN = 3
_MOST_CHANGES = 3
_MOST_NOTES = 4096

Value = TypeVar("Value")
_serials = count()


class Branch:
    """The state after a sequence of calls. ``site`` is the last call's key without its Python numbers."""

    __slots__ = "call", "children", "endings", "key", "serial", "site"

    def __init__(self, key: Hashable = None, site: Hashable = None, call: Call | None = None) -> None:
        self.key = key
        self.site = site
        self.serial = next(_serials)
        self.call: Any = call
        self.children: dict[Hashable, Branch] = {}
        self.endings: dict[Hashable, Any] = {}  # This holds what the runtime keeps for each graph that ends here.


class Notes(dict[Hashable, Value]):
    """A bounded table of facts that can be found out again. When it is full, it starts afresh."""

    def note(self, key: Hashable, value: Value) -> None:
        if len(self) >= _MOST_NOTES:
            self.clear()
        self[key] = value


class _Version(NamedTuple):
    """The latest reading of a custom Function, and how often a name that it uses has changed its value."""

    function: CustomFunction | Reason | None
    changes: int


class Tree:
    """The known sequences of calls of one compiled function.

    Attributes:
        barred: By branch and key, the calls that turned out not to be deferrable.
        numbers: By line of the user's code, the Python numbers first seen there, or ``None`` once they have changed.
        volatile: By id, the tensors that the function changes through ``.data``. They are held weakly.
        checkpoints_write: Whether a checkpointed region has changed a tensor, or ``None`` before the first region.
        learning_calls: How many calls of the function have added to the tree.
    """

    def __init__(self, *, is_rationed: bool) -> None:
        self.root = Branch()
        self._is_rationed = is_rationed
        self.barred = Notes[Reason]()
        self.numbers = Notes[tuple[float, ...] | None]()
        self.volatile: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.checkpoints_write: bool | None = None
        self.learning_calls = 0
        self._functions = Notes[_Version]()
        self._sightings = Notes[int]()
        self._recent: OrderedDict[tuple[int, Hashable], Sequence[Branch]] = OrderedDict()
        self._lock = threading.RLock()

    def custom_function(self, function: type[Function]) -> CustomFunction | Reason:
        """Return the Function in the form in which a graph can hold it, or else the reason why no graph can."""
        known, changes = self._functions.get(function, _Version(None, -1))
        if isinstance(known, Reason) or (known is not None and known.is_current()):
            return known
        try:
            known = CustomFunction(function)
            if changes >= _MOST_CHANGES:
                raise ImpureError("a number that keeps changing")
        except ImpureError as error:
            known = STATEFUL_FUNCTION.about(function.__name__, state=str(error))
        self._functions.note(function, _Version(known, changes + 1))
        return known

    def admits(self, branch: Branch, key: Hashable) -> bool:
        """Whether a new call may be learned.

        Learning costs more than an eager run, so if shapes keep changing, only those that come back are learned.
        """
        if self._is_rationed and self.learning_calls >= FREELY_LEARNED_CALLS:
            sighting = branch.serial, key
            self._sightings.note(sighting, self._sightings.get(sighting, 0) + 1)
            if self._sightings[sighting] < SIGHTINGS_TO_LEARN:
                return False
        self.learning_calls += 1
        return True

    def use(self, path: Sequence[Branch], ending: Hashable) -> None:
        """Mark a graph as just used. If there are too many, drop the one that has gone unused for longest."""
        with self._lock:
            self._recent[path[-1].serial, ending] = path
            self._recent.move_to_end((path[-1].serial, ending))
            if len(self._recent) > MOST_GRAPHS:
                (_, oldest), oldest_path = self._recent.popitem(last=False)
                self._drop(oldest_path, oldest)

    def _drop(self, path: Sequence[Branch], ending: Hashable) -> None:
        path[-1].endings.pop(ending, None)
        for parent, branch in reversed(list(zip([self.root, *path], path, strict=False))):
            if branch.children or branch.endings:
                return
            if parent.children.get(branch.key) is branch:
                del parent.children[branch.key]
