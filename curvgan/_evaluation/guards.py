"""Turns what would be an obscure error or a wrong number into a message with the cause and the fix."""

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, once_differentiable
from torch.autograd.graph import Node

from curvgan._errors import CurvganError, UnsupportedError
from curvgan._evaluation.layers import Layer, describe
from curvgan._torch_internals import function_of, in_custom_forward

_ONCE = once_differentiable(id).__code__
# The second derivatives of these take the saved statistics as constants, so a third derivative is wrong.
_STOCK_NORM_GRADIENT = re.compile(r"(Batch|Layer)Norm\w*BackwardBackward")
_REENTRANT = "Reentrant checkpointing has no second derivative. Pass use_reentrant=False to checkpoint()."

_SLIPS = {
    "modified by an inplace operation": (
        "A tensor that the loss used was changed in place, inside the loss or after it ran. Use an out-of-place "
        "operation or a copy, or linearize again after changing the batch."
    ),
    "Inference tensors cannot be saved": (
        "The loss uses a tensor that was made under torch.inference_mode, which cannot be differentiated. Make fakes "
        "inside the loss with gradients on, and clone() data that was loaded in inference mode."
    ),
    "through the graph a second time": (
        "Part of the loss's graph has been freed. Give every autograd.grad inside the loss create_graph=True, and "
        "make fakes inside the loss, not before it."
    ),
    "use_reentrant=True": _REENTRANT,
}


def _refuse_backward(*_: Any, **__: Any) -> None:
    raise CurvganError(
        "The loss calls .backward() itself, which would change .grad and free the graph. Return the loss instead; "
        "for a gradient penalty use torch.autograd.grad(..., create_graph=True)."
    )


RULES: dict[Any, Any] = dict.fromkeys([Tensor.backward, torch.autograd.backward], _refuse_backward)


def vet_module(module: nn.Module, layer: Layer | None) -> None:
    if isinstance(module, nn.SyncBatchNorm) and module.training and dist.is_initialized() and dist.get_world_size() > 1:
        raise CurvganError(
            f"{describe('Sharing statistics between ranks', layer)} has no second derivative. Use plain BatchNorm, "
            "which normalises each rank's share, or GroupNorm."
        )
    # A reentrant region whose inputs need no gradient leaves no node behind, and its parameters would get zeros.
    frames = traceback.walk_stack(None) if in_custom_forward() else ()
    if any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames):
        raise CurvganError(f"{describe('A checkpoint', layer)}: {_REENTRANT}")


def refusal_of_third_derivative(nodes: Iterable[Node]) -> str | None:
    for node in nodes:
        if not isinstance(node, BackwardCFunction) and _STOCK_NORM_GRADIENT.search(node.name()):
            return (
                f"The loss holds a gradient through a stock normalisation layer ({node.name()}), and PyTorch's third "
                "derivative of it is wrong. Use backend='fast', with the layer called inside the loss and not "
                "scripted, or else backend='finite-difference'."
            )
    return None


def custom_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Those of custom Functions other than ours."""
    custom = (node for node in nodes if isinstance(node, BackwardCFunction))
    return [node for node in custom if not function_of(node).__module__.startswith("curvgan.")]


def is_once_differentiable(node: Node) -> bool:
    return getattr(function_of(node).backward, "__code__", None) is _ONCE


@contextmanager
def explaining_slips() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        for symptom, message in _SLIPS.items():
            if symptom in str(error):
                raise CurvganError(message) from error
        if "support saved tensor hooks" in str(error):
            raise UnsupportedError(
                "torch.func inside the loss cannot be compiled or checkpointed. Use backend='fast'."
            ) from error
        if missing := re.search(r"derivative for '?([\w:.]+)'?.* is not implemented", str(error)):
            raise UnsupportedError(
                f"PyTorch has no derivative for {missing[1]}, which this loss needs. Write that operator in "
                "primitives, or use backend='finite-difference', which needs only the gradient."
            ) from error
        raise
