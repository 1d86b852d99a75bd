"""Logarithms of a sigmoid that has saturated, computed from its logits.

In float32 a sigmoid rounds to 1 from a logit of 17, and the derivative of ``BCELoss`` or ``log(1 - p)`` is then zero or
NaN. So each probability remembers its logits, also through functions that only rearrange values. They are noted on its
autograd node, which any change in place replaces.

Only saturated entries get their gradient from the logits, and only if the user does not look at the probability's own
gradient.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.errors import warn
from curvgan._core.types import RuleResult
from curvgan._rules.cures.criteria import reduced
from curvgan._rules.graph import notes_on
from curvgan._rules.marks import Kind, mark
from curvgan._rules.pruning import apply, wanted
from curvgan._rules.routing import Rules
from curvgan._rules.speculation import usually
from curvgan._torch.private.hooks import hooks_of
from curvgan._torch.private.tensors import version
from curvgan._torch.private.transforms import is_batched
from curvgan._torch.private.trees import tensors_in, tree_map_only

_MOVES = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t contiguous clone expand
    expand_as repeat select narrow chunk split unbind cat concat concatenate stack hstack vstack float double to
    __getitem__
""".split()  # noqa: SIM905
_LOST = (
    "A probability that goes into BCELoss or a log has rounded to 0 or 1, so its derivatives are lost. They cannot "
    "come from the logits, since the probability is hooked, differentiated, edited or of unknown origin. Pass logits "
    "to BCEWithLogitsLoss or logsigmoid."
)


@dataclass
class _Note:
    logits: Callable[[], Tensor | None]  # This recomputes the logits, or returns None if they have been overwritten.
    tensor: Callable[[], Tensor | None]
    parents: Sequence["_Note"]
    watched: bool = False

    def is_watched(self) -> bool:
        tensor = self.tensor()
        hooked = tensor is not None and (tensor.retains_grad or bool(hooks_of(tensor)))
        return self.watched or hooked or any(parent.is_watched() for parent in self.parents)


def _noted(probability: Tensor, logits: Callable[[], Tensor | None], *parents: _Note) -> Tensor:
    node = probability.grad_fn
    if node is not None:
        notes_on(node)[__name__, probability.output_nr] = _Note(logits, weakref.ref(probability), parents)
    return probability


def _note_on(tensor: Any) -> _Note | None:
    node = getattr(tensor, "grad_fn", None)
    if node is None:
        return None
    number = tensor.output_nr
    # A tensor subclass adds these alias nodes.
    while type(tensor) is not Tensor and node is not None and node.name() == "AliasBackward0":
        node, number = node.next_functions[0]
    return None if node is None else notes_on(node).get((__name__, number))


def remembers_logits(tensor: Tensor) -> bool:
    return _note_on(tensor) is not None


def has_saturated(p: Tensor) -> bool:
    """Whether a logarithm of this probability, or of its complement, would need the logits."""
    return bool((p * (1 - p) < _floor(p)).any())


def _watch(*args: object, **kwargs: object) -> NotImplementedType:
    for note in filter(None, map(_note_on, tensors_in((args, kwargs)))):
        note.watched = True
    return NotImplemented


def _sigmoid(input: Tensor) -> Tensor:
    seen = version(input)
    return _noted(torch.sigmoid(input), lambda: input if version(input) == seen else None)


def _sigmoid_in_place(input: Tensor) -> Tensor:
    logits = input.clone()
    return _noted(torch.sigmoid_(input), lambda: logits)


def _one_minus(input: Tensor, other: object) -> RuleResult:
    note = _note_on(input)
    if note is None or not isinstance(other, int | float) or other != 1:
        return NotImplemented
    return _noted(1 - input, lambda: None if (logits := note.logits()) is None else -logits, note)


def _moved(function: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    is_list = bool(args) and isinstance(args[0], list | tuple)
    if not args or _note_on(next(iter(args[0]), None) if is_list else args[0]) is None:
        return NotImplemented
    notes = [_note_on(tensor) for tensor in tensors_in(args[0])]
    rest = tree_map_only(Tensor, Tensor.detach, args[1:])

    def replay(position: int) -> Tensor | None:
        logits = [note and note.logits() for note in notes]
        if any(tensor is None for tensor in logits):
            return None
        return tensors_in(function(logits if is_list else logits[0], *rest, **kwargs))[position]

    result = function(*args, **kwargs)
    for position, tensor in enumerate(tensors_in(result)):
        if tensor is not args[0]:
            _noted(tensor, partial(replay, position), *filter(None, notes))
    return result


class _Either(torch.autograd.Function):
    """Sends the gradient to ``cured``.

    It goes to ``plain`` instead if the user has since asked for the probability's own gradient.
    """

    @staticmethod
    def forward(ctx: Any, cured: Tensor, plain: Tensor, p: Tensor, logits: Tensor, note: _Note) -> Tensor:
        ctx.note = note
        return cured.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *_, for_p, for_logits = wanted(ctx)
        if ctx.note.is_watched() or (for_p and not for_logits and not is_batched(grad)):
            warn(_LOST)
            return None, grad, None, None, None
        return grad, None, None, None, None


def _floor(p: Tensor) -> float:
    """Below this, BCELoss clamps its derivative, and a third derivative of the log overflows."""
    return max(1e-12, torch.finfo(p.dtype).max ** (-1 / 3))


def _rescued(
    p: Tensor, lost: Tensor, of_p: Callable[[Tensor], Tensor], of_logits: Callable[[Tensor], Tensor]
) -> RuleResult:
    note = _note_on(p)
    logits = None if note is None or note.is_watched() else note.logits()
    if logits is None:
        return NotImplemented
    # A probability that no longer matches its logits was edited through .data.
    lost = lost & ((logits.detach().sigmoid() - p.detach()).abs() < 0.01)
    if usually(~lost.any()):
        return NotImplemented
    plain = of_p(p)
    cured = torch.where(lost, of_logits(logits).to(plain.dtype), of_p(torch.where(lost, 0.5, p)))
    # PyTorch's own value is kept wherever rounding has not destroyed it.
    cured.data.copy_(torch.where(lost & ((p == 0) | (p == 1)) & (plain != 0), cured, plain).detach())
    result = apply(_Either, cured, plain, p, logits, note)
    mark(result.grad_fn, Kind.SATURATED, "a saturated sigmoid")
    return result


def _log(input: Tensor) -> RuleResult:
    if _note_on(input) is None or not input.is_floating_point():
        return NotImplemented
    return _rescued(input, input < _floor(input), torch.log, F.logsigmoid)


def _binary_cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None = None, **reduction: Any) -> RuleResult:
    if input.shape != target.shape or usually(~(lost := input.detach() * (1 - input.detach()) < _floor(input)).any()):
        return NotImplemented
    of_p, of_logits = (
        partial(function, target=target, weight=weight, reduction="none")
        for function in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
    )
    losses = _rescued(input, lost, of_p, of_logits)
    if losses is not NotImplemented:
        return reduced(losses, **reduction)
    if (((input == 0) | (input == 1)) & (input != target)).any():
        warn(_LOST)
    return NotImplemented


# These rules change no derivative. They only follow a probability from its sigmoid to its logarithm.
FOLLOWING: Rules = {
    **{
        function: partial(_moved, function)
        for name in _MOVES
        for owner in (torch, Tensor)
        if callable(function := getattr(owner, name, None))
    },
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid, torch.special.expit], _sigmoid),
    **dict.fromkeys([torch.sigmoid_, Tensor.sigmoid_], _sigmoid_in_place),
    **dict.fromkeys([Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad], _watch),
    Tensor.__rsub__: _one_minus,
}
RULES: Rules = {**FOLLOWING, torch.log: _log, Tensor.log: _log, F.binary_cross_entropy: _binary_cross_entropy}
