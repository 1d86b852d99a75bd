"""Whether two runs of one graph differ by more than their rounding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from curvgan._backends.compiled.tracing import alike, distinct
from curvgan._torch_internals import tensors_in

Function = Callable[..., Sequence[Tensor]]


def is_replay_of(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Kernels that add atomically differ in their rounding from run to run."""
    gaps, sizes = _gaps(found, expected)
    return not len(gaps) or bool((gaps <= 1e-2 * sizes + 1e-4 * sizes.median()).all())


def computes(code: Function, module: fx.GraphModule, inputs: Sequence[Tensor]) -> bool:
    """Whether ``code`` gives what the module's own operators do.

    How far rounding moves a result depends on its dtype, on TF32 and on the kinks before it. So that is measured, by a
    run on inputs that differ in their last digits.
    """
    values = tensors_in([node.meta.get("val") for node in module.graph.nodes])
    eps = max((torch.finfo(value.dtype).eps for value in values if _is_inexact(value)), default=0.0)

    def run(function: Function, given: Sequence[Tensor]) -> list[Tensor]:
        return list(filter(_is_inexact, function(*given)))  # a mask or an index may differ at a tie

    expected = run(module.forward, inputs)
    noise, _ = _gaps(run(module.forward, [_scaled(tensor, 1 + 2 * eps) for tensor in inputs]), expected)
    gaps, sizes = _gaps(run(code, inputs), expected)
    one_kink = min(100 * eps**0.5, 0.03)
    return not (gaps > 10 * noise + one_kink * sizes + 30 * eps * sizes.nanmedian()).any()


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    """By the same factor throughout, so that ties remain."""
    if not _is_inexact(tensor):
        return tensor
    distinct(twin := alike(tensor.conj() if tensor.is_conj() else tensor)).mul_(factor)
    return twin.conj() if tensor.is_conj() else twin


def _gaps(found: Sequence[Tensor], expected: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The lengths of the differences, and of the finite part of what is expected."""
    lengths = torch.empty(2, len(expected), dtype=torch.float64, device="cpu")
    for place, (a, b) in enumerate(zip(map(_wide, found), map(_wide, expected), strict=True)):
        gap, finite = a.nan_to_num() - b.nan_to_num(), b.nan_to_num(posinf=0.0, neginf=0.0)
        lengths[:, place] = torch.stack([gap.norm(), finite.norm()]).cpu()
    return lengths[0], lengths[1]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
