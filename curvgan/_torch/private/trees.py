"""Nested lists, tuples and dicts, through PyTorch's private ``pytree`` module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def tree_leaves(tree: object) -> list[object]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kinds: Any, function: Callable[[Any], Any], tree: object) -> Any:
    if kinds is Tensor and isinstance(tree, Tensor):
        return function(tree)
    return torch.utils._pytree.tree_map_only(kinds, function, tree)


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
