"""Loss functions that lack a second derivative in PyTorch, rewritten in elementary operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._rules.cures.grafting import cure
from curvgan._rules.routing import Rules

_IMPOSSIBLE = -1e30  # This stands for the logarithm of zero, since minus infinity would give NaN derivatives.


def reduced(losses: Tensor, size_average: bool | None, reduce: bool | None, reduction: str) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _multi_margin(input: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, **how: Any) -> Tensor:
    scores = torch.atleast_2d(input)
    classes = target.view(-1, 1)
    hinges = (margin - scores.gather(1, classes) + scores).relu().pow(p).scatter(1, classes, 0.0).mean(1)
    return reduced((hinges if weight is None else hinges * weight[classes[:, 0]]).view(target.shape), **how)


def _multilabel_margin(input: Tensor, target: Tensor, **how: Any) -> Tensor:
    scores = torch.atleast_2d(input)
    labels = torch.atleast_2d(target)
    listed = (labels < 0).cumsum(1) == 0
    labels = labels * listed
    is_other = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    hinges = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = (hinges * (listed[:, :, None] & is_other[:, None])).sum(1).mean(1)
    return reduced(losses.view(input.shape[:-1]), **how)


def _ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    stock = F.ctc_loss(log_probs.detach(), targets, input_lengths, target_lengths, blank, "none")
    device = log_probs.device
    frames, lengths = (torch.as_tensor(n, device=device).view(-1).long() for n in (input_lengths, target_lengths))
    rows = targets if targets.dim() == 2 else targets[: int(lengths.sum())].split(lengths.tolist())
    # States alternate between a blank and a label.
    states = torch.full((len(lengths), 2 * int(lengths.max()) + 1), blank, device=device)
    for sample, (row, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        states[sample, 1 : 2 * length : 2] = row[:length]
    may_skip = states != F.pad(states, (2, 0), value=blank)[:, :-2]

    alpha = log_probs.new_full(states.shape, _IMPOSSIBLE)
    alpha[:, 0] = 0
    for time, frame in enumerate(log_probs.reshape(len(log_probs), len(lengths), -1)):
        earlier = F.pad(alpha, (2, 0), value=_IMPOSSIBLE)
        paths = torch.stack([alpha, earlier[:, 1:-1], earlier[:, :-2].masked_fill(~may_skip, _IMPOSSIBLE)])
        stepped = paths.logsumexp(0) + frame.gather(1, states).clamp_min(_IMPOSSIBLE)
        alpha = torch.where((time < frames)[:, None], stepped, alpha)
    ends = F.pad(alpha, (1, 0), value=_IMPOSSIBLE).gather(1, torch.stack([2 * lengths, 2 * lengths + 1], 1))
    losses = torch.where(stock.isinf(), 0.0 if zero_infinity else torch.inf, -ends.logsumexp(1))
    return reduced(
        losses / lengths.clamp_min(1) if reduction == "mean" else losses.view(stock.shape), None, None, reduction
    )


RULES: Rules = {
    F.multi_margin_loss: cure(_multi_margin),
    F.multilabel_margin_loss: cure(_multilabel_margin),
    F.ctc_loss: cure(_ctc),
}
