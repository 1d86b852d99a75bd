"""Notices a loss that works behind autograd's back, so that its gradient is not the derivative of any function."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._backends.evaluation.hooks import GradientHooks
from curvgan._core.errors import CurvganError
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.intercept import Handler
from curvgan._torch.private.custom_functions import in_custom_forward
from curvgan._torch.private.tensors import DATA, GRAD_FN, REQUIRES_GRAD, version
from curvgan._torch.private.trees import tensors_in

_SWITCHES = Tensor.requires_grad_, REQUIRES_GRAD.__set__
_WATCHED = frozenset(
    [
        *_SWITCHES,
        GRAD_FN.__get__,
        DATA.__get__,
        DATA.__set__,
        Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
        Tensor.register_hook,
    ]
)


class FrozenError(CurvganError):
    """The loss takes a gradient through something that was frozen for it."""


class Audit:
    """A handler that looks at each call before ``inner`` makes it.

    ``place`` adds the running layer to a description.
    """

    def __init__(
        self, inner: Handler, parameters: Sequence[Tensor], place: Callable[[str], str], hooks: GradientHooks
    ) -> None:
        self._inner = inner
        self._place = place
        self._frozen: set[int] = set()
        self._frozen_use: str | None = None
        # Each entry has a result's node, its .data and a description. The tensor is None where .data was replaced.
        self._aliases: list[tuple[Node, Tensor | None, str]] = []
        self._hooks = hooks
        self._ids = set(map(id, parameters))

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if func in _WATCHED:
            return self._watched(func, args, kwargs)
        result = self._inner(func, args, kwargs)
        if self._frozen and self._frozen_use is None and torch.is_grad_enabled() and tensors_in(result):
            used = not self._frozen.isdisjoint(map(id, tensors_in((args, kwargs))))
            if used and func is not Tensor.detach and func.__name__ != "__get__":
                self._frozen_use = self._place("a parameter")
        return result

    def _watched(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if func in (Tensor.backward, torch.autograd.backward):
            raise CurvganError(
                "The loss calls .backward() itself, which would change .grad and free the graph. Return the loss "
                "instead; for a gradient penalty use torch.autograd.grad(..., create_graph=True)."
            )
        if func is torch.autograd.grad and self._frozen and not all(t.requires_grad for t in tensors_in(args[:2])):
            raise FrozenError(
                "The loss takes a gradient through parameters that it froze. Remove requires_grad_(False): curvgan "
                "separates the players itself."
            )
        result = self._inner(func, args, kwargs)
        tensor = args[0]
        if func in _SWITCHES:
            if tensor.requires_grad:
                self._frozen.discard(id(tensor))
            elif id(tensor) in self._ids:
                self._frozen.add(id(tensor))
        elif func is Tensor.register_hook:
            self._hooks.note_tensor(tensor, self._place("a result"))
        elif func == GRAD_FN.__get__:  # A module reads grad_fn in order to put its backward hooks on that node.
            self._hooks.note_node(result)
        elif func is not torch.autograd.grad and tensor.grad_fn is not None and not in_custom_forward():
            self._aliases.append((tensor.grad_fn, result, self._place("a result")))
        return result

    def refusal(self, nodes: Collection[Node]) -> str | None:
        """Say why this graph has a gradient but no true second derivative, if that is so."""
        if self._frozen_use is not None:
            return (
                f"The loss freezes {self._frozen_use} with requires_grad_(False) while it uses it, which drops that "
                "term from the coupling of the players. Remove that: curvgan separates the players itself. Return a "
                "dict {player: loss} to give each player its own terms."
            )
        for node, alias, place in self._aliases:
            if (alias is None or version(alias)) and node in nodes:
                return (
                    f"The loss edits {place} through .data. Autograd does not see that, so its gradient is not the "
                    "derivative of any function, and second derivatives would be wrong. Use the out-of-place "
                    "operation, or for a straight-through estimator x + (edited - x).detach()."
                )
        return None
