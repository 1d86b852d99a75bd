"""Private ATen operators, and what an operator's schema declares."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.private.trees import tensors_in

AtenOperator = torch._ops.OpOverload

fused_weight_norm: object = getattr(torch, "_weight_norm", None)
# The first two exist only on a GPU. The third is what the derivative of an assignment to an index calls.
FUSED_GRU_CELL: AtenOperator = torch.ops.aten._thnn_fused_gru_cell.default
FUSED_GRU_CELL_BACKWARD: AtenOperator = torch.ops.aten._thnn_fused_gru_cell_backward.default
UNCHECKED_PUT: AtenOperator = torch.ops.aten._index_put_impl_.default


def native_norms() -> list[TorchFunction]:
    names = "native_batch_norm", "native_layer_norm", "_native_batch_norm_legit", "_batch_norm_with_update"
    return [getattr(owner, name) for owner in (torch, torch.ops.aten) for name in names if hasattr(owner, name)]


def batch_norm_with_statistics(*args: object, momentum: float, eps: float) -> tuple[Tensor, ...]:
    """Run the kernel that ``F.batch_norm`` would choose, such as cuDNN's.

    Return the result, the mean and ``1 / deviation``.
    """
    kernel: Any = torch._batch_norm_impl_index
    return kernel(*args, True, momentum, eps, torch.backends.cudnn.enabled)[:3]


def weight_norm_with_norms(v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Run the fused weight norm kernel, for filters along the first axis. Return the weight and the norms."""
    return torch._weight_norm_interface(v, g, 0)


def weight_norm_gradients(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fused weight norm kernel's gradients. PyTorch's derivatives of these gradients are wrong."""
    return torch.ops.aten._weight_norm_interface_backward(gradient.contiguous(), v, g, norms, 0)


def reads_a_number(op: AtenOperator) -> bool:
    """Whether this is the ATen operator behind ``.item()``."""
    return op is torch.ops.aten._local_scalar_dense.default


def is_a_cast(op: AtenOperator) -> bool:
    """Whether this is the ATen operator behind ``.to()`` and ``.float()``."""
    return op is torch.ops.aten._to_copy.default


def is_view_operator(op: object) -> bool:
    return op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def flop_formula(op: Any) -> Callable[..., int] | None:
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(op.overloadpacket)


def written_tensors(op: Any, args: Args, kwargs: Kwargs) -> Iterator[Tensor]:
    """The arguments that an ATen operator's schema declares as changed in place."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tensors_in(args[position] if position < len(args) else kwargs.get(argument.name))


def arguments_of(op: AtenOperator, args: Args, kwargs: Kwargs) -> list[object]:
    """Return all the arguments of an ATen operator in its schema's order, with the defaults filled in."""
    return [*args, *(kwargs.get(own.name, own.default_value) for own in op._schema.arguments[len(args) :])]


def schema_names(op: AtenOperator) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def family(op: Any) -> str:
    """Return an operator's name, without its overload or its in-place underscore."""
    return op.overloadpacket.__name__.removesuffix("_")


def is_alias(op: Any) -> bool:
    """Whether an operator only makes another window on its argument's memory."""
    undeclared = family(op) in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
    return op.is_view or torch.Tag.inplace_view in op.tags or undeclared
