"""Look-ups and scatters whose stock derivative is missing or is not that of their value."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.types import RuleResult
from curvgan._rules.cures.grafting import cure
from curvgan._rules.routing import Rule, Rules


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """The padding row has no gradient, so every backend must take it as a constant."""
    rows = F.embedding(input, weight, padding_idx, **options)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


def _embedding_bag(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    indices = input.flatten()
    padding = options["padding_idx"]
    scales = options["per_sample_weights"]
    positions = torch.arange(len(indices), device=input.device)
    if input.dim() == 2:
        bags = positions // input.shape[1]
        count = len(input)
    else:
        bags = torch.bucketize(positions, options["offsets"].contiguous(), right=True) - 1
        count = len(options["offsets"]) - options["include_last_offset"]
    rows = F.embedding(indices, weight, scale_grad_by_freq=options["scale_grad_by_freq"], sparse=options["sparse"])
    rows = rows if scales is None else rows * scales.reshape(-1, 1)
    if padding is not None:
        # Padding entries go into an extra bag, which is dropped.
        bags = bags.masked_fill(indices == padding % len(weight), count)
    return _by_segment(rows, 0, bags[:, None], count, options["mode"], 0.0, include_initial=False)


def _segment_reduce(
    data: Tensor, reduce: str, *, lengths: Any = None, offsets: Tensor | None = None, axis: int = 0, **options: Any
) -> Tensor:
    stock = torch.segment_reduce(data.detach(), reduce, lengths=lengths, offsets=offsets, axis=axis, **options)
    axis = axis % data.dim()
    initial = options.get("initial")
    edges = F.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets
    positions = torch.arange(data.shape[axis], device=data.device).expand(*edges.shape[:-1], -1)
    segments = (torch.searchsorted(edges.contiguous(), positions.contiguous(), right=True) - 1) % edges.shape[-1]
    segments, counts = (t.view(*t.shape, *[1] * (data.dim() - axis - 1)) for t in (segments, edges.diff()))
    how = "sum" if reduce == "mean" else reduce
    result = _by_segment(data, axis, segments, stock.shape[axis], how, initial or 0, initial is not None)
    return torch.where(counts == 0, stock, result / counts.clamp_min(1) if reduce == "mean" else result)


def _by_segment(
    values: Tensor, axis: int, segments: Tensor, count: int, how: str, initial: float, include_initial: bool
) -> Tensor:
    start = values.new_full((*values.shape[:axis], count + 1, *values.shape[axis + 1 :]), initial)
    how = {"max": "amax", "min": "amin"}.get(how, how)
    reduced = start.scatter_reduce(axis, segments.expand_as(values), values, how, include_self=include_initial)
    return reduced.narrow(axis, 0, count).contiguous()


def _max_unpool(function: Callable[..., Tensor], input: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Unpool with the right gradient where windows overlap.

    Only one value lands at a repeated index, but PyTorch sends the gradient to all of them.
    """
    dtype = torch.float32 if input.numel() < 2**24 else torch.float64
    numbers = torch.arange(1, input.numel() + 1, dtype=dtype, device=input.device).view(input.shape)
    return F.pad(input.flatten(), (1, 0))[function(numbers, *args, **kwargs).long()]


def _as_strided_scatter(
    input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> RuleResult:
    if not input.is_contiguous() or input.storage_offset():
        return NotImplemented
    result = input.clone()
    result.as_strided(size, stride, storage_offset).copy_(src)
    return result


def _dense(rule: Rule) -> Rule:
    return lambda *args, **options: rule(*args, **(options | {"sparse": False}))


# For backends that cannot follow a sparse gradient.
DENSE_RULES: Rules = {F.embedding: _dense(_embedding), F.embedding_bag: cure(_dense(_embedding_bag))}

SCATTERS: Rules = {
    **{f: cure(partial(_max_unpool, f)) for f in (F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)},
    **dict.fromkeys([torch.as_strided_scatter, Tensor.as_strided_scatter], cure(_as_strided_scatter)),
}
RULES: Rules = {
    F.embedding: _embedding,
    F.embedding_bag: cure(_embedding_bag),
    torch.segment_reduce: cure(_segment_reduce),
    **SCATTERS,
}
