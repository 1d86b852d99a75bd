"""Follows the regions under ``torch.utils.checkpoint``.

Each region is a graph of its own, which keeps only its inputs and runs again in the backward pass. PyTorch would run
the region's Python again, and so repeat whatever it writes, such as running statistics. A function whose regions write
is therefore left to PyTorch, and so is its first call, which shows whether they do.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from curvgan._compiler.capture.tree import Tree
from curvgan._rules.saving import KEEP, checkpoint_now
from curvgan._torch.memory import address_of


class Checkpoints:
    """Follows the checkpointed regions during one call of a compiled function.

    Attributes:
        region: An object that stands for the region in which the last PyTorch call was made, or ``None``.
        are_tried: Whether this is the first call, which shows whether the regions write into tensors.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.region: object = None
        self.are_tried = tree.checkpoints_write is None
        self.are_compiled = tree.checkpoints_write is False
        self._made: set[int] = set()  # These are the addresses of the storages that the region has made.

    def has_moved(self) -> bool:
        """Whether a region has begun or ended since the last call."""
        return checkpoint_now() is not self.region

    def move(self) -> None:
        self.region = checkpoint_now()
        self._made = set()
        if self.region is not None and self._tree.checkpoints_write is None:
            self._tree.checkpoints_write = False

    def note_call(self, operands: Sequence[Tensor], targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if not self._made.issuperset(map(address_of, targets)):
            self._tree.checkpoints_write = True
        self._made |= set(map(address_of, results)).difference(map(address_of, operands))

    def saving(self) -> AbstractContextManager[object]:
        """Return the context for an eager call inside a compiled region, which keeps the call's saved tensors.

        If PyTorch were left to run the region again, it would save other tensors than the first time.
        """
        return saved_tensors_hooks(*KEEP) if self.are_compiled and checkpoint_now() is not None else nullcontext()
