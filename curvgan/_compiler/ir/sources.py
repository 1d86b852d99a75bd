"""Marks each operator of a trace with the call that it stands for, and keeps those marks through the passes."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from curvgan._compiler.ir.timing import OUR_OWN, Source, Stage
from curvgan._torch.private.engine import next_node_number, node_number, running_autograd_node

_KEY = "curvgan_source"


def source_of(node: fx.Node) -> Source:
    return node.meta.get(_KEY, OUR_OWN)


def copy_source(origin: fx.Node, target: fx.Node) -> None:
    target.meta[_KEY] = source_of(origin)


class _Maker(NamedTuple):
    """What made some autograd nodes. ``backward`` numbers the backward pass, and is ``None`` for a forward call."""

    call: int | None
    backward: int | None


class Marker:
    """Marks the operators of a trace as they are recorded.

    One in a backward pass belongs to the call that made the running autograd node, directly or not.
    """

    def __init__(self, current_call: Callable[[], int | None]) -> None:
        self._current_call = current_call
        self._outer_node = running_autograd_node()  # A plan may be traced during the user's own backward pass.
        # The autograd nodes whose numbers are below an entry of this list were made by the maker at the same position.
        self._ends = [next_node_number()]
        self._makers = [_Maker(None, None)]
        self._section = 0
        self._second_passes: set[int] = set()
        self._marked: dict[fx.Node, _Maker] = {}

    def mark(self, node: fx.Node) -> None:
        self._marked[node] = self._claim_new_nodes()

    def end_section(self) -> None:
        """Call this after each call and each request. What one of those differentiates counts as one backward pass."""
        self._claim_new_nodes()
        self._section += 1

    def finish(self) -> None:
        """Write the marks. Only at the end is it known of each backward pass whether it was a second one."""
        for node, maker in self._marked.items():
            stage = Stage.SECOND_BACKWARD if maker.backward in self._second_passes else Stage.FIRST_BACKWARD
            node.meta[_KEY] = Source(maker.call, Stage.FORWARD if maker.backward is None else stage)

    def _claim_new_nodes(self) -> _Maker:
        running = running_autograd_node()
        maker = _Maker(self._current_call(), None)
        if running is not None and running is not self._outer_node:
            place = bisect_right(self._ends, node_number(running))
            earlier = self._makers[place] if place < len(self._makers) else maker
            if earlier.backward not in (None, self._section):
                self._second_passes.add(self._section)
            maker = _Maker(earlier.call, self._section)
        self._ends.append(next_node_number())
        self._makers.append(maker)
        return maker


class KeepingSources(fx.Interpreter):
    """An interpreter for a pass that traces the graph again. Each new operator gets the mark of the one it replaces."""

    _running: fx.Node | None = None

    def mark(self, new: fx.Node) -> None:
        if self._running is not None:
            copy_source(self._running, new)

    def run_node(self, n: fx.Node) -> object:
        self._running = None if n.op == "output" else n
        return super().run_node(n)
