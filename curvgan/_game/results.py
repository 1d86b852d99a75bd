"""Notes what the players' networks return during a call of the loss, which is where a Gauss-Newton matrix splits it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from curvgan._backends.gauss_newton import Flaw
from curvgan._compiler.calling import running_capture
from curvgan._compiler.capture.placeholders import Placeholder
from curvgan._game.outputs import map_tensors
from curvgan._game.players import Players
from curvgan._torch.private.modes import without_function_modes
from curvgan._torch.private.transforms import in_transform

_NOTING: ContextVar["Results | None"] = ContextVar("noting_results", default=None)


class Results:
    """The results of one call of the loss.

    An eager result costs nothing to note. One inside compiled code has to become an output of its graph, so it is
    noted only if the players ``hold_results``.

    Attributes:
        by_player: Each player's results, in the order of the players.
        are_complete: Whether none was left out.
    """

    def __init__(self, members: Players) -> None:
        self.by_player: list[list[Tensor | GradientEdge]] = [[] for _ in members.names]
        self.are_complete = True
        self._holds = members.hold_results
        self._lists = {
            network: self.by_player[members.names.index(player)]
            for player, _, module in members.named_members()
            for network in _networks_in(module)
        }

    @contextmanager
    def noting(self) -> Iterator[None]:
        self._is_one_capture = running_capture() is not None
        for results in self.by_player:
            results.clear()
        with ExitStack() as stack:
            stack.callback(_NOTING.reset, _NOTING.set(self))
            for network in self._lists:
                # A scripted module overrides this method to refuse, though it calls its hooks like any other.
                stack.enter_context(nn.Module.register_forward_hook(network, _after_call))
            yield

    def after_call(self, network: nn.Module, output: object) -> object:
        """Return what the caller gets in the output's place, or ``None`` for the output itself."""
        if (results := self._lists.get(network)) is None or in_transform():
            return None
        count = len(results)
        note = partial(self._note, results)
        noted = note(output) if isinstance(output, Tensor) else map_tensors(note, output)
        return noted if any(isinstance(own, Tensor) for own in results[count:]) else None

    def _note(self, results: list[Tensor | GradientEdge], tensor: Tensor) -> Tensor:
        if (capture := running_capture()) is not None:
            if not self._holds:
                self.are_complete = False
                return tensor
            if not self._is_one_capture:
                capture.end_graph()  # Compiled code shows autograd only its outputs, so the result has to be one.
            elif tensor.requires_grad:
                # The first copy puts a bare parameter into the graph. The loss may change the second in place, which
                # must not move the split.
                results.append(tensor if isinstance(tensor, Placeholder) else tensor.clone())
                return cast(Tensor, results[-1]).clone()
        with without_function_modes():
            if tensor.grad_fn is not None:
                results.append(GradientEdge(tensor.grad_fn, tensor.output_nr))
            elif tensor.requires_grad and tensor.layout == torch.strided:
                results.append(get_gradient_edge(tensor))
        return tensor


def _after_call(network: nn.Module, _: object, output: object) -> object:
    """This is a plain function, since a loss that copies a network copies its hooks too."""
    results = _NOTING.get()
    return None if results is None else results.after_call(network, output)


def _networks_in(module: nn.Module) -> list[nn.Module]:
    """Return a module itself, or the members of a container, which cannot be called."""
    is_container = type(module).forward is nn.Module.forward and "forward" not in vars(module)
    return [network for child in module.children() for network in _networks_in(child)] if is_container else [module]


def why_not_split(flaw: Flaw, name: str, paths: Sequence[str], *, is_saturated: bool) -> str:
    start = f"The Gauss-Newton matrix splits the loss at what the calls of {name} return, but "
    if not flaw.bypassed:
        return (
            start
            + "that is the loss itself, so the matrix would be zero. Return the scores, and take the loss outside."
        )
    if not flaw.uses_results:
        return start + (
            "the loss has used no such result. Call the module itself inside the loss's function, and not its forward "
            "or its parts, and return tensors, or tuples, dicts or dataclasses of them. Parts that are called alone "
            "can be given as a list of modules."
        )
    if is_saturated:
        return (
            start + "those are probabilities that have rounded to 0 or 1. Return logits, and take the loss from those."
        )
    return start + (
        f"the loss also reaches {paths[flaw.bypassed[0]]} in another way, as a gradient penalty, weight decay or a "
        "stored activation does. Leave that term out, and add its own Hessian, or use kind='hessian'."
    )
