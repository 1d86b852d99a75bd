"""The calls that have been seen, as a tree. A known call is found by its key, and one that recurs by a quick test.

It keeps no tensor alive, and every table in it is bounded.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor
from torch.autograd import Function

from curvgan._compiler.capture.sizes import FREE_SIZES, Sizes, SizeWatch
from curvgan._compiler.capture.stock import Made, Stock
from curvgan._compiler.ir.custom_functions import CustomFunction
from curvgan._compiler.ir.graph import Call
from curvgan._compiler.ir.notes import Notes
from curvgan._compiler.ir.obstacles import STATEFUL_FUNCTION, Reason
from curvgan._compiler.ir.purity import ImpureError
from curvgan._core.types import Args, Kwargs, TorchFunction

MOST_GRAPHS = 512
# This many calls of the function may add to the tree. After that, new work must first show that it recurs.
FREELY_LEARNED_CALLS = 16
SIGHTINGS_TO_LEARN = 3
_MOST_CHANGES = 3
_MOST_STOCKED = 1 << 15
_MOST_TESTS = 6  # Beyond this many, trying each test would take longer than the look-up by key does.

# A test takes the pending graph and a call. It returns the tensors that become inputs, or `None` for another call.
Test = Callable[[Any, TorchFunction, Args, Kwargs | None], tuple[Tensor, ...] | None]
_serials = count()


class Branch:
    """The state after a sequence of calls.

    Attributes:
        state: The thread's state in which the last call was made.
        site: The last call's key without its Python numbers.
        sizes: The sizes of the inputs that the last call brought.
        recurring: The children that have been reached more than once. Each has a ``test``.
        made: The new results of the last call.
        only_result: That result, if the call returns nothing else and has no other effect.
        endings: What the runtime keeps for each graph that ends here.
        savings: By its outputs, how many launches a plan saves for each graph that ends here on a GPU.
    """

    __slots__ = (
        "call",
        "children",
        "endings",
        "key",
        "made",
        "only_result",
        "recurring",
        "savings",
        "serial",
        "site",
        "sizes",
        "state",
        "test",
    )

    def __init__(
        self,
        key: Hashable = None,
        site: Hashable = None,
        state: Hashable = None,
        call: Call | None = None,
        sizes: Sizes | None = None,
    ) -> None:
        self.key = key
        self.site = site
        self.sizes = sizes
        self.state = state
        self.serial = next(_serials)
        self.call: Any = call
        self.test: Any = None
        self.children: dict[Hashable, Branch] = {}
        self.recurring: tuple[Branch, ...] = ()
        self.made = [] if call is None else [Made(number, form, call.kind) for number, form in call.made.items()]
        is_simple = call is not None and call.container is None and not call.has_effects
        self.only_result = self.made[0] if is_simple and self.made else None
        self.endings: dict[Hashable, Any] = {}
        self.savings: dict[tuple[int, ...], int] = {}

    def expect(self, child: Branch) -> None:
        """Try this child's test first from now on."""
        self.recurring = child, *[other for other in self.recurring if other is not child][: _MOST_TESTS - 1]

    def remove(self, child: Branch) -> None:
        if self.children.get(child.key) is child:
            del self.children[child.key]
        self.recurring = tuple(other for other in self.recurring if other is not child)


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
        calls: How many calls of the function have been captured.
        learning_calls: How many of those have added to the tree.
        stocks: The placeholders that no capture is using now.
    """

    def __init__(self, *, is_rationed: bool) -> None:
        self.root = Branch()
        self._is_rationed = is_rationed
        self.barred = Notes[Reason]()
        self.numbers = Notes[tuple[float, ...] | None]()
        self.volatile: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.checkpoints_write: bool | None = None
        self.calls = 0
        self.learning_calls = 0
        self.stocks: list[Stock] = []
        self._functions = Notes[_Version]()
        self._watches = Notes[SizeWatch]()
        self._sightings = Notes[int]()
        self._recent: OrderedDict[tuple[int, Hashable], Sequence[Branch]] = OrderedDict()
        self._lock = threading.RLock()

    def take_stock(self) -> Stock:
        """Begin a capture."""
        with self._lock:
            self.calls += 1
            stock = self.stocks.pop() if self.stocks else Stock()
        # A stock that is too large holds mostly the results of branches that have been dropped.
        return stock if len(stock) <= _MOST_STOCKED else Stock()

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

    def admits(self, branch: Branch, key: Hashable, sizes: Sizes) -> bool:
        """Whether a new call may be learned.

        Learning costs more than an eager run, and compiling far more. So after the first few calls, and after the
        first few sizes, only those that come back are learned.
        """
        if not self._is_rationed:
            return True
        rivals = [own for own in list(branch.children.values()) if own.sizes and own.sizes.layer == sizes.layer]
        known = {own.sizes for own in rivals}
        watch = self._watches.get(place := (branch.serial, sizes.layer))
        if watch is None and sizes not in known and len(known) >= FREE_SIZES:
            self._watches.note(place, watch := SizeWatch())
            # The first sizes must prove themselves too, or they would be compiled when they came again by chance.
            for rival in set(rivals).difference(self._on_the_way_to_plans()):
                branch.remove(rival)
        if watch is not None and sizes not in known:
            is_admitted = watch.admits(sizes, self.calls, len(known))
        elif not (is_admitted := self.learning_calls < FREELY_LEARNED_CALLS):
            sighting = branch.serial, key
            self._sightings.note(sighting, self._sightings.get(sighting, 0) + 1)
            is_admitted = self._sightings[sighting] >= SIGHTINGS_TO_LEARN
        self.learning_calls += is_admitted
        return is_admitted

    def _on_the_way_to_plans(self) -> set[Branch]:
        with self._lock:
            graphs = [(path, path[-1].endings.get(ending)) for (_, ending), path in self._recent.items()]
        return {branch for path, graph in graphs if graph is not None and graph.has_a_plan for branch in path}

    def use(self, path: Sequence[Branch], ending: Hashable) -> None:
        """Mark a graph as just used. If there are too many, drop the one that has gone unused for longest."""
        with self._lock:
            key = path[-1].serial, ending
            self._recent.setdefault(key, path)
            self._recent.move_to_end(key)
            if len(self._recent) > MOST_GRAPHS:
                (_, oldest), oldest_path = self._recent.popitem(last=False)
                self._drop(oldest_path, oldest)

    def _drop(self, path: Sequence[Branch], ending: Hashable) -> None:
        path[-1].endings.pop(ending, None)
        for parent, branch in reversed(list(zip([self.root, *path], path, strict=False))):
            if branch.children or branch.endings:
                return
            parent.remove(branch)
