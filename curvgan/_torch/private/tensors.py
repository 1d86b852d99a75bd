"""A tensor's private state, and operations on whole lists of tensors."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from curvgan._torch.private.modes import without_subclass_overrides

# These work on whole lists of tensors in one call, which on a GPU takes only a few kernels.
copy_each: Any = torch._foreach_copy_
add_to_each: object = torch._foreach_add_
scale_each: Any = torch._foreach_mul
# Descriptors, whose __get__ and __set__ are the functions that a mode sees.
DATA: Any = Tensor.data
REQUIRES_GRAD: Any = Tensor.requires_grad
GRAD_FN: Any = Tensor.grad_fn
# These are no Python functions, so they map quickly over many tensors. A version counts the changes in place.
requires_grad: Callable[[Tensor], bool] = attrgetter("requires_grad")
version: Callable[[Tensor], int] = attrgetter("_version")


def blank_subclass(
    kind: type[Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> Tensor:
    """A tensor of this class that has no memory. Operators on it go to the class's ``__torch_dispatch__``."""
    blank = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device, requires_grad=requires_grad)
    torch._C._set_throw_on_mutable_data_ptr(blank)
    return blank


def bare(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return detached aliases of the class ``Tensor`` itself. No code of a subclass runs."""
    with without_subclass_overrides():
        return list(map(Tensor.detach, tensors))


def exchange(first: Tensor, second: Tensor) -> None:
    """Each Python object takes the other's class, memory and history. Their Python attributes stay where they are."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def dispatch_keys(tensor: Tensor) -> int:
    """Return a number that tells tensors apart by layout, by a lazy negation or conjugation, and by inference mode."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def views_by_their_operators() -> AbstractContextManager[object]:
    """In this block autograd follows a write into a view through the operators that made it, and not its strides."""
    return torch.autograd.grad_mode._force_original_view_tracking(True)


def is_autograd_view(tensor: Tensor) -> bool:
    """Whether a change in place to this tensor enters the history of the one whose memory it shares."""
    return tensor._is_view()


def base_of(view: Any) -> Tensor:
    """The tensor whose memory an autograd view shares."""
    return view._base


def form_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a test of whether its arguments are distinct tensors that differ from these only in their values.

    It compares classes, shapes, strides, dtypes, devices, ``requires_grad`` and dispatch keys in one call of C++, and
    holds none of the tensors. It may also fail because autocast or inference mode has changed since.
    """
    sizes = [list(tensor.shape) for tensor in tensors]
    strides = [list(tensor.stride()) for tensor in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """Dense tensors, joined in one call. A single one gives a view."""
    return torch._utils._flatten_dense_tensors(tensors)


def unflattened(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views in the shapes of these tensors, made in one call."""
    return torch._utils._unflatten_dense_tensors(flat, like)
