"""Knows which layer is running, and which one made each autograd node."""

import threading
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from curvgan._torch_internals import next_node_number, node_number

_EXTRA_HOOK_CALL = r"Using `torch.compile\(module\)` when there are global hooks"


class Layer(NamedTuple):
    name: str
    type: str


def describe(operator: str, layer: Layer | None) -> str:
    return operator if layer is None else f"{operator} in layer {layer.name} ({layer.type})"


def before_each_module(hook: Callable[[nn.Module, Any], None]) -> RemovableHandle:
    # Installed once: any change to the filters makes Python repeat the warnings that it has already shown.
    if not any(message and message.pattern == _EXTRA_HOOK_CALL for _, message, *_ in warnings.filters):
        warnings.filterwarnings("ignore", _EXTRA_HOOK_CALL)
    return register_module_forward_pre_hook(hook)


class LayerTracker:
    """``names`` maps a module's ``id`` to its path. A module that no player owns is named after its class."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = dict(names)
        self._stack: list[Layer | None] = [None]
        self._starts: list[int] = []
        self._makers: list[Layer | None] = [None]

    @property
    def current(self) -> Layer | None:
        return self._stack[-1]

    def maker(self, node: Node) -> Layer | None:
        return self._makers[bisect_right(self._starts, node_number(node))]

    @contextmanager
    def inside(self, layer: Layer | None) -> Iterator[None]:
        self._stack.append(layer)
        self._note_change()
        try:
            yield
        finally:
            self._stack.pop()
            self._note_change()

    @contextmanager
    def tracking(self, on_call: Callable[[nn.Module], None]) -> Iterator[None]:
        thread = threading.get_ident()

        def enter(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self._stack.append(self._layer(module))
                self._note_change()
                on_call(module)

        def leave(*_: Any) -> None:
            if threading.get_ident() == thread:
                self._stack.pop()
                self._note_change()

        with before_each_module(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def _layer(self, module: nn.Module) -> Layer:
        kind = type(module).__name__
        if id(module) not in self._names:
            for path, child in module.named_modules(prefix=kind):
                self._names.setdefault(id(child), path)
        return Layer(self._names[id(module)], kind)

    def _note_change(self) -> None:
        self._starts.append(next_node_number())
        self._makers.append(self.current)
