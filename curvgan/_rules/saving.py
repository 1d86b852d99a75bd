"""Tensors that autograd saves, and activation checkpointing under our rules.

A checkpoint reruns its region during the backward pass, when our scope is no longer active, and would then save
other tensors than the first run did. Both remedies swap the checkpoint's saved-tensor hooks for the rest of its region.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from curvgan._torch.private.hooks import Hooks, replace_saved_tensor_hooks, saved_tensor_hooks
from curvgan._torch.private.modes import without_function_modes
from curvgan._torch.private.tensors import version


def recompute_within(scope: Callable[[], AbstractContextManager[object]]) -> None:
    """Make the enclosing checkpoint, if any, recompute inside ``scope``."""
    hooks = _checkpoint_hooks()
    if hooks is None:
        return
    pack, unpack = hooks

    def unpack_in_scope(packed: object) -> Tensor:
        with scope():
            return unpack(packed)

    replace_saved_tensor_hooks((pack, unpack_in_scope))


def keep_saved_tensors(hooks: Hooks) -> None:
    """Make the enclosing checkpoint, if any, keep its tensors.

    A kept second-order graph would hold the recomputed ones anyway, and each rerun would advance the buffers again.
    """
    if _checkpoint_hooks() is not None:
        replace_saved_tensor_hooks(hooks)


def is_checkpointing() -> bool:
    """Whether the innermost hooks are a checkpoint's, or those that ``keep_saved_tensors`` put in their place."""
    return _checkpoint_hooks() is not None or saved_tensor_hooks() == KEEP


def checkpoint_now() -> object:
    """The same object throughout one checkpointed region, and ``None`` outside any."""
    pack = (saved_tensor_hooks() or (None,))[0]
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


def _checkpoint_hooks() -> Hooks | None:
    hooks = saved_tensor_hooks()
    if hooks is not None and getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint":
        return hooks
    return None


class Box:
    """One saved tensor and its version.

    Saved-tensor hooks turn autograd's own check for changes in place off, so this repeats it.
    """

    def __init__(self, tensor: Tensor) -> None:
        with without_function_modes():
            # An output that held its own node would never be freed.
            self.tensor = tensor.detach() if tensor.requires_grad else tensor
            self.version = version(tensor)

    def open(self) -> Tensor:
        if version(self.tensor) != self.version:
            raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
        return self.tensor


KEEP: Hooks = (Box, Box.open)
