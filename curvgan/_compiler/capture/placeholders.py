"""A tensor whose values are not computed yet. Once they are, the very same Python object is an ordinary tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.capture.functions import FACTS
from curvgan._compiler.ir.graph import TensorForm
from curvgan._core.errors import CurvganError
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.private.modes import without_function_modes, without_subclass_overrides
from curvgan._torch.private.operators import written_tensors
from curvgan._torch.private.tensors import blank_subclass, exchange
from curvgan._torch.private.trees import tensors_in, tree_map_only

LINK = "_curvgan_link"
_NEVER_COMPUTED = "This tensor has no values, since the compiled call that was to compute it raised an error."
_UNSEEN = (
    "An extension changed or differentiated a tensor that a compiled function had not computed yet. "
    "Call it inside a torch.autograd.Function, or outside the compiled function."
)


@dataclass(slots=True)
class Link:
    """Where a placeholder's values come from.

    Attributes:
        end_graph: Runs the graph that it waits for. It is the same object for all placeholders of one stock.
        real: Its tensor, if that has been computed but the placeholder has not been turned into it yet.
        remains: After that exchange, the object that was left with the placeholder's empty shell.
        place: Its key in its stock.
    """

    end_graph: Callable[[], None] | None
    number: int
    real: Tensor | None = None
    remains: Tensor | None = None
    place: Any = None


class Placeholder(Tensor):
    """A tensor with a shape and no values.

    The capture sees nearly every use of one first, and the methods here serve the uses that it does not see.
    """

    _curvgan_class: type[Tensor] = Tensor  # This is the class that it will have.

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func in FACTS:
            with without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        for tensor in tensors_in((args, kwargs)):
            settle(tensor)
        return func(*args, **(kwargs or {}))

    def as_subclass(self, cls: Any) -> Any:
        return torch.overrides.handle_torch_function(as_subclass, [self], self, cls)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: TorchFunction, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        """Handle an operator that C++ has called. Autograd has already linked its result to the empty shell."""
        kwargs = kwargs or {}
        with torch.overrides.enable_reentrant_dispatch(), without_function_modes():
            args, kwargs = tree_map_only(Placeholder, _real_behind, (args, kwargs))
            is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in((args, kwargs)))
            if is_tracked and func is not torch.ops.aten.detach.default:
                if any(True for _ in written_tensors(func, args, kwargs)):
                    raise CurvganError(_UNSEEN)
                # That link is wrong. So the right result waits behind another shell, and takes its place when Python
                # next sees it.
                return tree_map_only(Tensor, _shell_of, func(*args, **kwargs))
        with without_function_modes():
            return func(*args, **kwargs)


_shells: list[weakref.ref[Tensor]] = []


def as_subclass(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """Stands for the method of this name, which PyTorch shows to no function mode."""
    return Tensor.as_subclass(tensor, kind)


def class_of(tensor: Tensor) -> type[Tensor]:
    """Return a tensor's class, or the one that a placeholder will have."""
    return getattr(type(tensor), "_curvgan_class", type(tensor))


@lru_cache(256)
def _placeholder_class(kind: type[Tensor]) -> type[Tensor]:
    """A placeholder inherits from the user's class, so that ``isinstance`` and that class's methods work on it."""
    return Placeholder if kind is Tensor else type(kind.__name__, (kind, Placeholder), {"_curvgan_class": kind})


def placeholder(form: TensorForm, link: Link, kind: type[Tensor] = Tensor) -> Tensor:
    blank = blank_subclass(
        _placeholder_class(kind), form.shape, form.strides, form.dtype, form.device, form.requires_grad
    )
    blank.__dict__[LINK] = link
    return blank


def link_of(blank: Tensor) -> Link:
    return blank.__dict__[LINK]


def become(blank: Tensor, tensor: Tensor) -> Tensor:
    """Turn the object ``blank`` into ``tensor``, and return it.

    Whoever else holds the object ``tensor`` gets an alias at its next use.
    """
    link = blank.__dict__.pop(LINK)
    kind = class_of(blank)
    other = type(tensor)
    exchange(blank, tensor)
    if kind is not Tensor:
        blank.__class__ = kind
        tensor.__class__ = _placeholder_class(other)
    link.remains = tensor
    tensor.__dict__[LINK] = Link(None, link.number, real=blank)
    return blank


def settle(tensor: Tensor) -> None:
    """Turn a placeholder into an ordinary tensor, which may end its graph. Any other tensor is left alone."""
    if isinstance(tensor, Placeholder):
        real = _real_behind(tensor)
        if real is not tensor:
            with without_function_modes(), torch.enable_grad():
                become(tensor, real[...] if real.requires_grad else real.detach())


def abandon(blank: Tensor) -> None:
    """Note that a placeholder's graph has ended. If that gave it no values, any use of it now raises an error."""
    if isinstance(blank, Placeholder):
        blank.__dict__[LINK].end_graph = None


def settle_shells() -> None:
    while _shells:
        if (shell := _shells.pop()()) is not None:
            settle(shell)


def _real_behind(blank: Tensor) -> Tensor:
    link: Link = blank.__dict__[LINK]
    if link.real is not None:
        return link.real
    if link.end_graph is not None:
        link.end_graph()
    if link.remains is None:
        raise CurvganError(_NEVER_COMPUTED)
    with without_function_modes():
        if link.remains.requires_grad:
            link.remains.register_hook(_refuse_gradient)
    return blank


def _refuse_gradient(_: Tensor) -> None:
    raise CurvganError(_UNSEEN)


def _shell_of(tensor: Tensor) -> Tensor:
    shell = placeholder(TensorForm.of(tensor)._replace(requires_grad=False), Link(None, -1, real=tensor))
    _shells.append(weakref.ref(shell))
    return shell
