"""A recorded run as straight-line code, replayable at displaced parameters and in a wider dtype.

Memory is modelled as PyTorch has it: a slot is a storage and a ``Window`` is a window on one. So views are never
replayed, and in-place operations reach every alias.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from curvgan._backends.evaluation.layers import Layer, describe
from curvgan._torch.layout import Pieces
from curvgan._torch.private.operators import AtenOperator
from curvgan._torch.private.trees import tensors_in, tree_leaves, tree_map_only


@dataclass(frozen=True)
class Window:
    slot: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_complex: bool
    is_conj: bool
    is_neg: bool


@dataclass(eq=False)
class Operation:
    """One operator call. Its arguments hold a ``Window`` where a tensor depends on the parameters."""

    op: AtenOperator
    args: tuple[object, ...]
    kwargs: dict[str, object] = field(default_factory=dict)
    # This has an entry for each returned tensor, which is None if the tensor has no new storage.
    creates: Sequence[Window | None] = ()
    changes: frozenset[int] = frozenset()
    layer: Layer | None = None
    # If this is set, the operation adds this parameter's displacement to its one argument.
    parameter: int | None = None

    def __post_init__(self) -> None:
        self.reads = {leaf.slot for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Window)}
        self.writes = self.changes | {view.slot for view in self.creates if view is not None}

    def __str__(self) -> str:
        return describe(str(self.op), self.layer)


# An executor carries out an operation on real arguments.
Executor = Callable[[Operation, tuple[Any, ...], dict[str, Any]], Any]


def execute(operation: Operation, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return operation.op(*args, **kwargs)


class Recording:
    """The operations that ``outputs`` need. Parameters are displaced by index, and outputs are keyed alike."""

    def __init__(self, operations: Sequence[Operation], outputs: Mapping[int, Window]) -> None:
        self.outputs = outputs
        needed = {view.slot for view in outputs.values()}
        plan = []
        for operation in reversed(operations):
            if operation.writes & needed:
                plan.append((operation, (operation.reads | operation.writes) - needed))
                needed |= operation.reads
        self._plan = plan[::-1]  # Each operation is kept with the slots that can be freed after it.

    def affected(self, parameters: Iterable[int]) -> list[int]:
        """Return the outputs that depend on any of these parameters."""
        displaced = set(parameters)
        moved: set[int] = set()
        for operation, _ in self._plan:
            if operation.parameter in displaced or operation.reads & moved:
                moved |= operation.writes
        return [key for key, view in self.outputs.items() if view.slot in moved]

    def run(self, displacement: Pieces, at_least: torch.dtype | None = None, executor: Executor = execute) -> Pieces:
        memory: dict[int, Tensor] = {}

        def resolve(leaf: Window | Tensor | torch.dtype) -> Any:
            if isinstance(leaf, Window):
                return _window(memory[leaf.slot], leaf)
            if isinstance(leaf, Tensor):
                return leaf.to(_widen(leaf.dtype, at_least))
            return _widen(leaf, at_least)

        for operation, dead in self._plan:
            args, kwargs = tree_map_only((Window, Tensor, torch.dtype), resolve, (operation.args, operation.kwargs))
            if operation.parameter is None:
                for view, tensor in zip(operation.creates, tensors_in(executor(operation, args, kwargs)), strict=False):
                    if view is not None:
                        memory[view.slot] = _laid_out(tensor, view)
            elif operation.parameter in displacement:
                args[0].add_(displacement[operation.parameter])
            for slot in dead:
                memory.pop(slot, None)
        return {key: resolve(view) for key, view in self.outputs.items()}


def _widen(dtype: torch.dtype, at_least: torch.dtype | None) -> torch.dtype:
    inexact = dtype.is_floating_point or dtype.is_complex
    return torch.promote_types(dtype, at_least) if inexact and at_least is not None else dtype


def _laid_out(tensor: Tensor, view: Window) -> Tensor:
    """Give a result the recorded strides, since a kernel for another dtype may have chosen others."""
    if tensor.shape != view.size:  # This is a workspace, which only its own backward kernel reads.
        return tensor
    same = all(size == 1 or a == b for size, a, b in zip(view.size, view.stride, tensor.stride(), strict=True))
    if same and tensor.storage_offset() == view.offset:
        return tensor
    extent = view.offset + 1 + sum((size - 1) * stride for size, stride in zip(view.size, view.stride, strict=True))
    return tensor.new_zeros(max(extent, 0)).as_strided(view.size, view.stride, view.offset).copy_(tensor)


def _window(base: Tensor, view: Window) -> Tensor:
    base = base.conj() if base.is_conj() else base
    if view.is_complex and not base.is_complex():
        strides = (*(2 * stride for stride in view.stride), 1)
        base = torch.view_as_complex(base.as_strided((*view.size, 2), strides, 2 * view.offset))
    elif base.is_complex() and not view.is_complex:
        base = torch.view_as_real(base)
    if (base.shape, base.stride(), base.storage_offset()) != (view.size, view.stride, view.offset):
        base = base.as_strided(view.size, view.stride, view.offset)
    return base.conj() if view.is_conj else -base if view.is_neg else base
