"""Nested lists, tuples and dicts, through PyTorch's private ``pytree`` module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ATOMS = frozenset({type(None), bool, int, float, str, slice, torch.dtype, torch.device, Tensor, torch.nn.Parameter})


def tree_leaves(tree: object) -> list[object]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kinds: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to the leaves of these kinds. A call's usual arguments take a quicker way than pytree."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([tree_map_only(kinds, function, entry) for entry in tree])
    if kind is dict:
        return {name: tree_map_only(kinds, function, entry) for name, entry in tree.items()}
    if isinstance(tree, kinds):
        return function(tree)
    return tree if kind in _ATOMS else torch.utils._pytree.tree_map_only(kinds, function, tree)


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
