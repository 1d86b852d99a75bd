"""Tells which nodes of a trace share memory."""

from operator import getitem
from typing import Any

from torch import fx

from curvgan._torch.private.operators import family, is_alias


def shares_memory(node: fx.Node) -> bool:
    """Whether the node shows its operand's memory as it is. A lazy conjugate or negation counts as computed."""
    is_operator = hasattr(node.target, "tags")
    return is_operator and is_alias(node.target) and family(node.target) not in ("_conj", "_neg_view")


def owner_of(node: Any) -> Any:
    """Return the node that made the memory which this one shows."""
    is_piece = node.target is getitem and shares_memory(node.args[0])
    return owner_of(node.args[0]) if is_piece or shares_memory(node) else node
