"""Knows which layer is running, and which one made each autograd node."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from torch import nn
from torch.autograd.graph import Node

from curvgan._rules.penalties import function_name
from curvgan._torch.intercept import on_each_module
from curvgan._torch.private.engine import next_node_number, node_number


class Layer(NamedTuple):
    name: str
    type: str


def describe(operator: str, layer: Layer | None) -> str:
    return operator if layer is None else f"{operator} in layer {layer.name} ({layer.type})"


class LayerTracker:
    """``names`` maps a module's ``id`` to its path. A module that no player owns is named after its class."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names
        self._others: dict[int, str] = {}  # These are the names of the modules that no player owns.
        self._thread = threading.get_ident()
        # A module stands for its layer, whose name is looked up only when somebody asks.
        self._stack: list[nn.Module | Layer | None] = [None]
        self._starts: list[int] = []
        self._makers: list[nn.Module | Layer | None] = [None]

    @property
    def current(self) -> Layer | None:
        return self._named(self._stack[-1])

    def maker(self, node: Node) -> Layer | None:
        return self._named(self._makers[bisect_right(self._starts, node_number(node))])

    def place(self, what: str) -> str:
        return describe(what, self.current)

    def name_of(self, node: Node) -> str:
        return describe(function_name(node), self.maker(node))

    @contextmanager
    def inside(self, layer: Layer | None) -> Iterator[None]:
        self._push(layer)
        try:
            yield
        finally:
            self._pop()

    def tracking(self, on_call: Callable[[nn.Module], None]) -> AbstractContextManager[None]:
        def before(module: nn.Module, _: object) -> None:
            self.enter(module)
            on_call(module)

        return on_each_module(before, self._pop)

    def enter(self, module: nn.Module) -> None:
        self._push(self.layer_of(module))

    def move_to(self, module: nn.Module | None, is_in_function: bool) -> None:
        """Without ``tracking``, note that this module is now the innermost one."""
        self._stack[-1] = module
        # A custom Function gets its node before its forward makes the call that shows the module.
        self._starts.append(next_node_number() - is_in_function)
        self._makers.append(module)

    def _named(self, entry: nn.Module | Layer | None) -> Layer | None:
        return self.layer_of(entry) if isinstance(entry, nn.Module) else entry

    def _push(self, layer: Layer | None) -> None:
        self._stack.append(layer)
        self._note_change()

    def _pop(self) -> None:
        if len(self._stack) > 1:  # The stack may be empty, since tracking may have begun inside this module.
            self._stack.pop()
        self._note_change()

    def layer_of(self, module: nn.Module) -> Layer:
        kind = type(module).__name__
        if id(module) in self._names:
            return Layer(self._names[id(module)], kind)
        if id(module) not in self._others:
            for path, child in module.named_modules(prefix=kind):
                self._others.setdefault(id(child), path)
        return Layer(self._others[id(module)], kind)

    def _note_change(self) -> None:
        if threading.get_ident() == self._thread:  # Each thread has its own numbering of autograd nodes.
            self._starts.append(next_node_number())
            self._makers.append(self.current)
