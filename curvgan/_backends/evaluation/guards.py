"""Turns what would be an obscure error or a wrong number into a message with the cause and the fix."""

import re
import traceback
from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from curvgan._backends.evaluation.layers import LayerTracker
from curvgan._core.errors import CurvganError, UnsupportedError
from curvgan._core.origins import users_frame_in
from curvgan._core.ranks import has_process_group
from curvgan._torch.private.custom_functions import in_custom_forward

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
    "call numpy() on Tensor that requires grad": (
        "The loss, or a custom backward in it, passes a tensor to NumPy, which autograd cannot follow. Write that part "
        "in PyTorch operations; a value that is meant as a constant needs .detach() first."
    ),
}


def vet_module(module: nn.Module, layers: LayerTracker) -> None:
    if isinstance(module, nn.SyncBatchNorm) and module.training and has_process_group() and dist.get_world_size() > 1:
        raise CurvganError(
            f"{layers.place('Sharing statistics between ranks')} has no second derivative. Use plain BatchNorm, "
            "which normalises each rank's share, or GroupNorm."
        )
    # A reentrant region whose inputs need no gradient leaves no node behind, and its parameters would get zeros.
    if in_custom_forward():
        homes = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if "torch.utils.checkpoint" in homes:
            raise CurvganError(f"{layers.place('A checkpoint')}: {_REENTRANT}")


def is_stock_norm_gradient(name: str) -> bool:
    return _STOCK_NORM_GRADIENT.search(name) is not None


def refusal_of_third_derivative(nodes: Iterable[Node]) -> str | None:
    for node in nodes:
        if not isinstance(node, BackwardCFunction) and is_stock_norm_gradient(node.name()):
            return (
                f"The loss holds a gradient through one of PyTorch's own normalisation layers ({node.name()}), and "
                "PyTorch's third derivative of it is wrong. Use backend='fast', with the layer called inside the "
                "loss and not scripted, or else backend='finite-difference'. Compute a loss for curvgan.linearize or "
                "curvgan.compat inside `with curvgan.fast_double_backward():`."
            )
    return None


class ExplainingSlips:
    """A block that replaces PyTorch's errors for the usual slips with ones that name the fix."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, RuntimeError):
            _explain_slip(error)


def _explain_slip(error: RuntimeError) -> None:
    for symptom, message in _SLIPS.items():
        if symptom in str(error):
            raise CurvganError(message) from error
    if "support saved tensor hooks" in str(error):
        raise UnsupportedError(
            "torch.func inside the loss cannot be checkpointed. Call it outside the checkpoint."
        ) from error
    if missing := re.search(r"derivative for '?([\w:.]+)'?.* is not implemented", str(error)):
        raise UnsupportedError(
            f"PyTorch has no derivative for {missing[1]}, which this loss needs. Write that operator in simpler "
            "operations, or use backend='finite-difference', which needs only the gradient."
        ) from error


def explain_backward(error: Exception, way_out: str) -> str:
    if (own := users_frame_in(error)) is None:
        return f"Double backward failed: {error}\nIf plain PyTorch has this gradient, use backend={way_out!r}."
    return (
        f"{own.name} ({own.filename}, line {own.lineno}) raised {type(error).__name__}: {error}\n"
        "It runs as a hook or a custom backward, and second derivatives take several backward passes for one forward "
        "pass. Remove hooks that count on a single one, as those for per-sample gradients do."
    )
