"""What one forward pass leaves for its derivatives: the saved tensors, and a signature of everything else.

Two passes with one signature have the same derivative code, which then differs only in the saved tensors' values.
"""

import inspect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, saved_tensors_hooks

from curvgan._evaluation.program import family
from curvgan._intercept import on_each_operator
from curvgan._rules.saving import Box
from curvgan._torch_internals import (
    Hooks,
    function_of,
    node_number,
    tensors_in,
    tree_leaves,
    version,
)

# For these operators, the positions of numbers that no derivative depends on.
_FREE_NUMBERS = {"add": 1, "sub": 1, "rsub": 1, "fill": 1, "masked_fill": 2, "new_full": 2, "full_like": 1}


_NUMBERS = int, float, complex


def window(tensor: Tensor) -> Hashable:
    """Equal for two tensors exactly when they are the same elements of the same memory."""
    return tensor.data_ptr(), *_geometry(tensor)


def _geometry(tensor: Tensor) -> tuple[Hashable, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return tensor.dtype, tensor.device, tensor.shape, strides, tensor.is_conj(), tensor.is_neg()


class Saved:
    """The tensors that autograd saves while this is recording, in order."""

    def __init__(self) -> None:
        self._boxes: list[Box] = []
        self._unpacked: list[Box] | None = None
        self.hooks: Hooks = self._pack, self._unpack

    def recording(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(*self.hooks)

    def tensors(self) -> list[Tensor]:
        return [self._unpack(box) for box in self._boxes]

    def make_channels_last(self, nodes: Iterable[Any], parameters: Sequence[Tensor]) -> None:
        """Replace the feature maps that these nodes saved, one by one, so that each is never held twice for long."""
        self._unpacked = []
        for node in nodes:
            _ = node.saved_tensors
        boxes, self._unpacked = self._unpacked, None
        weights = set(map(window, parameters))
        groups: dict[Hashable, list[Box]] = {}
        for box in boxes:
            if box.tensor.dim() == 4 and len(box.tensor) > 1 and window(box.tensor) not in weights:
                groups.setdefault(window(box.tensor), []).append(box)
        for group in groups.values():
            copy = group[0].tensor.contiguous(memory_format=torch.channels_last)
            for box in group:
                box.tensor, box.version = copy, version(copy)

    def _pack(self, tensor: Tensor) -> Box:
        self._boxes.append(Box(tensor))
        return self._boxes[-1]

    def _unpack(self, box: Box) -> Tensor:
        if self._unpacked is not None:
            self._unpacked.append(box)
        return box.open()


class Signature(NamedTuple):
    structure: tuple[Hashable, Hashable]  # the operators and the parameters; then the shapes and the graph
    numbers: Hashable  # the Python numbers that derivative formulas hold


def _logged(log: list[Any], op: Any, args: Any, kwargs: Any) -> Any:
    """Logs the differentiable operators of a forward pass. Those inside a custom Function are not."""
    result = op(*args, **kwargs)
    differentiable = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in((args, kwargs)))
    if differentiable and any(t.is_floating_point() or t.is_complex() for t in tensors_in(result)):
        free = _FREE_NUMBERS.get(family(op))
        kept = [arg for position, arg in enumerate(args) if position != free or isinstance(arg, Tensor)]
        log += [op, *map(_described, tree_leaves((kept, kwargs)))]
    return result


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _geometry(value)
    return value if isinstance(value, Hashable) and not isinstance(value, torch.Generator) else type(value)


def attached_tensors(nodes: Iterable[Node]) -> list[Tensor]:
    """Those that custom Functions keep as plain attributes."""
    return [tensor.detach() for node in nodes for tensor in tensors_in(vars(node))]


def signature(
    log: Sequence[Any],
    losses: Sequence[Tensor],
    nodes: Sequence[Any],
    parameters: Sequence[Tensor],
    saved: Sequence[Tensor],
) -> Signature:
    numbers = {node: number for number, node in enumerate(nodes)}
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    entries = [*log, *((numbers.get(loss.grad_fn), loss.output_nr) for loss in losses), *map(_geometry, parameters)]
    for node in nodes:
        edges = tuple((numbers.get(child), slot) for child, slot in node.next_functions)
        entries.append((node.name(), edges, indices.get(id(node.variable)) if hasattr(node, "variable") else None))
        if isinstance(node, BackwardCFunction):
            entries += [function_of(node), *map(_described, _constants_of(node))]
    # The engine takes nodes by their numbers, and those made by another thread's backward pass fall in anywhere.
    ranks = {number: rank for rank, number in enumerate(sorted(set(map(node_number, nodes))))}
    entries.append(tuple(ranks[node_number(node)] for node in nodes))
    first: dict[Hashable, int] = {}
    entries += [(first.setdefault(window(tensor), number), *_geometry(tensor)) for number, tensor in enumerate(saved)]
    operators: Any = (*(entry for entry in log if callable(entry)), *map(_geometry, parameters))
    shapes: Any = tuple(type(entry) if type(entry) in _NUMBERS else entry for entry in entries)
    return Signature((operators, shapes), tuple(entry for entry in entries if type(entry) in _NUMBERS))


def _constants_of(node: Any) -> Iterator[Any]:
    """What a custom backward can read besides its saved tensors: attributes, and numbers in its scope."""
    yield from tree_leaves(vars(node))
    function = function_of(node)
    if not function.__module__.startswith("curvgan."):
        scope = inspect.getclosurevars(inspect.unwrap(function.backward))
        owners = [value for value in tree_leaves(vars(node)) if hasattr(value, "__dict__")]
        for values in (scope.nonlocals, scope.globals, *map(vars, (function, *owners))):
            yield from (value for value in tree_leaves(dict(values)) if isinstance(value, int | float))


@contextmanager
def recording(saved: Saved, log: list[Any]) -> Iterator[None]:
    with saved.recording(), on_each_operator(partial(_logged, log)):
        yield
