"""Notices hooks that change a gradient: those of tensors, of modules and of autograd's nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._backends.evaluation.layers import LayerTracker, describe
from curvgan._torch.private.hooks import hooks_of, hooks_on, module_of_hook
from curvgan._torch.private.tensors import version
from curvgan._torch.private.trees import tensors_in
from curvgan._torch.undo.snapshot import Snapshot

Hook = Callable[..., Any]


class GradientHooks:
    """Watches the user's backward hooks. One that only looks does no harm, and one that does more sets ``refusal``."""

    def __init__(self, layers: LayerTracker, parameters: Sequence[Tensor]) -> None:
        self._layers = layers
        self._parameters = parameters
        # Each dict of hooks is kept with a description of its owner.
        self._tables: dict[int, tuple[dict[int, Hook], str]] = {}
        # These nodes' hooks are looked up later, since they may not have been added yet.
        self._nodes: dict[Node, None] = {}
        self.refusal: str | None = None

    def note_tensor(self, tensor: Tensor, place: str) -> None:
        if table := hooks_of(tensor):
            self._tables[id(table)] = table, place

    def note_node(self, node: Node | None) -> None:
        if node is not None:
            self._nodes[node] = None

    def watching(self) -> AbstractContextManager[None]:
        """Wrap the hooks for one backward pass, to see whether they change a gradient."""
        for parameter in filter(hooks_of, self._parameters):
            self.note_tensor(parameter, "a parameter")
        while self._nodes:
            node, _ = self._nodes.popitem()
            for table in filter(None, hooks_on(node)):
                self._tables[id(table)] = table, describe("a result", self._layers.maker(node))
        return self._wrapping() if self._tables else nullcontext()

    @contextmanager
    def _wrapping(self) -> Iterator[None]:
        with Snapshot() as originals:
            for table, place in self._tables.values():
                originals.keep_entries(table)
                for key, hook in list(table.items()):
                    if not _is_ours(hook):
                        table[key] = _Watched(hook, partial(self._refuse, hook, place))
            yield

    def _refuse(self, hook: Hook, place: str) -> None:
        if (module := module_of_hook(hook)) is not None:
            layer = self._layers.layer_of(module)
            what = f"A backward hook of layer {layer.name} ({layer.type}) changes a gradient"
        else:
            what = f"A hook changes the gradient of {place}"
        self.refusal = (
            f"{what}. With hooks that change gradients, the gradient is not the derivative of the loss, and double "
            "backward would apply them twice. Remove the hook: weight the term in the loss, give each player its own "
            "loss, or clip with max_grad_norm."
        )


class _Watched:
    """A wrapped hook. Each kind of hook may replace its first argument, which is a gradient or a tuple of them."""

    def __init__(self, hook: Hook, on_change: Callable[[], None]) -> None:
        self._hook = hook
        self._on_change = on_change

    def __call__(self, gradients: object, *others: object) -> object:
        if gradients is None:
            return None
        seen = tensors_in((gradients, others))
        versions = list(map(version, seen))
        result = self._hook(gradients, *others)
        if versions != list(map(version, seen)) or not (result is None or _are_equal(result, gradients)):
            self._on_change()
        return result


def _is_ours(hook: Hook) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("curvgan.")


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or (first.requires_grad == second.requires_grad and torch.equal(first, second))
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return first is second
