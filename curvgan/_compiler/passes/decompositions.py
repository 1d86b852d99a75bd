"""A GPU's operators that a trace records in other ones. Each returns ``NotImplemented`` for a call that may stay."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from curvgan._torch.private.operators import FUSED_GRU_CELL, FUSED_GRU_CELL_BACKWARD, UNCHECKED_PUT, AtenOperator

aten = torch.ops.aten


def _put(target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> object:
    """Compute ``target[mask] = values`` without looking for the mask's entries, for which the host would wait."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if target.is_cpu or accumulate or len(given) != 1 or given[0][1].dtype != torch.bool:
        return NotImplemented
    ((axis, mask),) = given
    later_axes = target.dim() - axis - mask.dim()
    if values.numel() == 1:
        values = values.view(())
    if values.dim() > later_axes:
        return NotImplemented
    return torch.where(mask.to(target.device)[(..., *[None] * later_axes)], values.to(target.device), target)


def _put_in_place(
    target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, _unsafe: bool = False
) -> object:
    found = _put(target, indices, values, accumulate)
    return target.copy_(found) if isinstance(found, Tensor) else found


def _gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Take a GRU's step. PyTorch cannot work out the forms of its own kernel's results without running it."""
    reset_x, update_x, candidate_x = (of_input if input_bias is None else of_input + input_bias).chunk(3, 1)
    reset_h, update_h, candidate_h = (of_hidden if hidden_bias is None else of_hidden + hidden_bias).chunk(3, 1)
    reset = (reset_x + reset_h).sigmoid()
    update = (update_x + update_h).sigmoid()
    candidate = (candidate_x + reset * candidate_h).tanh()
    return candidate + update * (hidden - candidate), torch.cat([reset, update, candidate, hidden, candidate_h], 1)


def _gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, candidate, hidden, candidate_h = workspace.chunk(5, 1)
    for_candidate = aten.tanh_backward(gradient * (1 - update), candidate)
    for_reset = aten.sigmoid_backward(for_candidate * candidate_h, reset)
    for_update = aten.sigmoid_backward(gradient * (hidden - candidate), update)
    of_input = torch.cat([for_reset, for_update, for_candidate], 1)
    of_hidden = torch.cat([for_reset, for_update, for_candidate * reset], 1)
    of_biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, gradient * update, *of_biases


DECOMPOSITIONS: dict[AtenOperator, Callable[..., object]] = {
    aten.index_put.default: _put,
    aten.index_put_.default: _put_in_place,
    UNCHECKED_PUT: _put_in_place,
    FUSED_GRU_CELL: _gru_cell,
    FUSED_GRU_CELL_BACKWARD: _gru_cell_backward,
}
