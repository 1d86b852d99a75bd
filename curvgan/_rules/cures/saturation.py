"""Logarithms of a sigmoid, computed from its logits.

In float32 a sigmoid rounds to 1 from a logit of 17, and ``BCELoss`` or ``log(1 - p)`` then has zero or NaN for a
derivative. So a probability remembers its logits, also through functions that only move values about. The note hangs
on its autograd node, which any change in place replaces.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._errors import warn
from curvgan._torch_internals import tensors_in, tree_map_only, version

# Recomputes the logits, or gives None if they have been overwritten.
Source = Callable[[], Tensor | None]

_MOVES = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t contiguous clone expand
    expand_as repeat select narrow chunk split unbind cat concat concatenate stack hstack vstack float double to
    __getitem__
""".split()  # noqa: SIM905


def _note(probability: Tensor, source: Source) -> Tensor:
    node: Any = probability.grad_fn
    if node is not None:
        node.metadata[__name__, probability.output_nr] = source
    return probability


def _source(tensor: Any) -> Source | None:
    node = getattr(tensor, "grad_fn", None)
    return None if node is None else node.metadata.get((__name__, tensor.output_nr))


def _logits(tensor: Any) -> Tensor | None:
    source = _source(tensor)
    return None if source is None else source()


def _sigmoid(input: Tensor) -> Any:
    seen = version(input)
    return _note(torch.sigmoid(input), lambda: input if version(input) == seen else None)


def _sigmoid_in_place(input: Tensor) -> Any:
    logits = input.clone()
    return _note(torch.sigmoid_(input), lambda: logits)


def _one_minus(input: Tensor, other: Any) -> Any:
    source = _source(input)
    if source is None or not isinstance(other, int | float) or other != 1:
        return NotImplemented
    return _note(1 - input, lambda: None if (logits := source()) is None else -logits)


def _moved(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not args or _source(args[0][0] if isinstance(args[0], list | tuple) else args[0]) is None:
        return NotImplemented
    sources, rest = [_source(tensor) for tensor in tensors_in(args[0])], tree_map_only(Tensor, Tensor.detach, args[1:])
    is_list = isinstance(args[0], list | tuple)

    def replay(position: int) -> Tensor | None:
        logits = [source and source() for source in sources]
        if any(tensor is None for tensor in logits):
            return None
        return tensors_in(function(logits if is_list else logits[0], *rest, **kwargs))[position]

    result = function(*args, **kwargs)
    for position, tensor in enumerate(tensors_in(result)):
        if tensor is not args[0]:
            _note(tensor, partial(replay, position))
    return result


def _log(input: Tensor) -> Any:
    logits = _logits(input)
    return NotImplemented if logits is None else F.logsigmoid(logits)


def _binary_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Any:
    logits = _logits(input)
    if logits is not None and logits.shape == target.shape:
        return F.binary_cross_entropy_with_logits(logits, target, **options)
    if input.shape == target.shape and (((input == 0) | (input == 1)) & (input != target)).any():
        warn(
            "A probability that goes into BCELoss is exactly 0 or 1, so its derivatives are lost in rounding. "
            "Pass logits to BCEWithLogitsLoss."
        )
    return NotImplemented


RULES: dict[Any, Any] = {
    **{
        function: partial(_moved, function)
        for name in _MOVES
        for owner in (torch, Tensor)
        if callable(function := getattr(owner, name, None))
    },
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid, torch.special.expit], _sigmoid),
    **dict.fromkeys([torch.sigmoid_, Tensor.sigmoid_], _sigmoid_in_place),
    **dict.fromkeys([torch.log, Tensor.log], _log),
    Tensor.__rsub__: _one_minus,
    F.binary_cross_entropy: _binary_cross_entropy,
}
