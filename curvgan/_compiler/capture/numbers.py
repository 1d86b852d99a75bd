"""Turns a Python number that keeps changing, such as an annealed weight, into an input of the graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._compiler.ir.graph import Function
from curvgan._core.types import Args, Kwargs

NUMBER_TYPES = frozenset({int, float, np.float64, np.float32, np.int64, np.int32})


class LiftedCall(NamedTuple):
    function: Function
    args: tuple[object, ...]
    kwargs: dict[str, object]


class Lift(NamedTuple):
    """How to *lift* a call, which is to replace its Python numbers by tensors.

    ``function`` makes the same call with a tensor for each number, or only for the one named ``keyword``. It has
    the same values and the same derivatives of every order.
    """

    function: Function
    keyword: str | None = None

    def numbers_in(self, args: Args, kwargs: Kwargs) -> tuple[float, ...]:
        if kwargs.get("training") is False:  # In eval mode the momentum is not used.
            return ()
        values: list[Any] = [kwargs.get(self.keyword)] if self.keyword else [*args, *kwargs.values()]
        return tuple(value for value in values if type(value) in NUMBER_TYPES)

    def keeps_its_number(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether this is a power whose exponent is whole or one half.

        The derivatives of those are finite at zero, which they would not be with a tensor for the exponent.
        """
        if self.function not in _POWERS:
            return False
        exponent: Any = args[1] if len(args) > 1 else kwargs.get("exponent")
        return type(exponent) in NUMBER_TYPES and (exponent % 1 == 0 or exponent == 0.5)

    def lifted(self, args: Args, kwargs: Kwargs) -> LiftedCall | None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        numbers = self.numbers_in(args, kwargs)
        dtype = self._dtype_beside(tensors, numbers)
        if dtype is None or "out" in kwargs or "dtype" in kwargs or self.keeps_its_number(args, kwargs):
            return None
        # PyTorch decides for each function whether a number beyond its range is an error.
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if any(limits.max < abs(number) < math.inf for number in numbers):
            return None
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)

        def as_tensor(name: str, value: Any) -> object:
            is_meant = type(value) in NUMBER_TYPES and self.keyword in (None, name)
            return torch.full((), value, dtype=dtype, device=device) if is_meant else value

        new_kwargs = {name: as_tensor(name, value) for name, value in kwargs.items()}
        return LiftedCall(self.function, tuple(as_tensor("", value) for value in args), new_kwargs)

    def _dtype_beside(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> torch.dtype | None:
        """Choose the dtype of a lifted number.

        Return ``None`` if any tensor in its place would change the result's dtype, or change its rounding by much.
        """
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        promotes = self.function in _PROMOTING or self.keyword is not None
        if not tensors or any(tensor.is_complex() for tensor in tensors):
            return None
        if not floats and all(isinstance(number, float) for number in numbers):
            return torch.get_default_dtype() if promotes or self.function is torch.where else None
        if not floats:
            are_whole = all(isinstance(number, int) for number in numbers)
            return torch.int64 if promotes and are_whole and all(t.dtype == torch.int64 for t in tensors) else None
        dtype = torch.promote_types(floats[0].dtype, torch.float32)
        # In plain arithmetic a float32 scalar leaves a tensor of half precision as it is.
        fits = all(t.dtype == dtype or (promotes and t.dim() and t.dtype.itemsize < dtype.itemsize) for t in floats)
        return dtype if fits else None


class RollLift:
    """Lifts the shifts of ``torch.roll``, since a random shift is a common augmentation.

    With tensors for its shifts, a roll becomes an indexing operation.
    """

    def numbers_in(self, args: Args, kwargs: Kwargs) -> tuple[float, ...]:
        shifts = self._named(args, kwargs).get("shifts", ())
        return tuple(shifts) if isinstance(shifts, tuple | list) else (shifts,)

    def keeps_its_number(self, args: Args, kwargs: Kwargs) -> bool:
        return False

    def lifted(self, args: Args, kwargs: Kwargs) -> LiftedCall | None:
        named = self._named(args, kwargs)
        shifts = self.numbers_in(args, kwargs)
        input = named["input"]
        dims = named.get("dims")
        dims = tuple(dims) if isinstance(dims, tuple | list) else () if dims is None else (dims,)
        are_whole = all(isinstance(shift, int | np.integer) for shift in shifts)
        if len(dims) != len(shifts) or not are_whole or not input.is_contiguous() or not input.numel():
            return None
        return LiftedCall(_roll, (input, torch.tensor(shifts, device=input.device), dims), {})

    @staticmethod
    def _named(args: Args, kwargs: Kwargs) -> dict[str, Any]:
        return dict(zip(("input", "shifts", "dims"), args, strict=False), **kwargs)


def _roll(input: Tensor, shifts: Tensor, dims: Sequence[int]) -> Tensor:
    for shift, dim in zip(shifts.unbind(), dims, strict=True):
        input = input.index_select(
            dim, (torch.arange(input.shape[dim], device=input.device) - shift) % input.shape[dim]
        )
    return input


def _add(input: Tensor, other: Tensor, *, alpha: Tensor | None = None) -> Tensor:
    return input + (other if alpha is None else alpha * other)


def _add_(input: Tensor, other: Tensor, *, alpha: Tensor | None = None) -> Tensor:
    return input.add_(other if alpha is None else alpha * other)


def _sub(input: Tensor, other: Tensor, *, alpha: Tensor | None = None) -> Tensor:
    return input - (other if alpha is None else alpha * other)


def _sub_(input: Tensor, other: Tensor, *, alpha: Tensor | None = None) -> Tensor:
    return input.sub_(other if alpha is None else alpha * other)


def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Tensor) -> Tensor:
    return input + value * tensor1 * tensor2


def _leaky_relu(input: Tensor, negative_slope: Tensor, inplace: bool = False) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):  # Autocast rounds a PReLU, but not a leaky ReLU.
        result = F.prelu(input.clone() if inplace else input, negative_slope.view(1))
    return input.copy_(result) if inplace else result


def _full_like(input: Tensor, fill_value: Tensor, *, requires_grad: bool = False, **options: Any) -> Tensor:
    return torch.empty_like(input, **options).copy_(fill_value).requires_grad_(requires_grad)


def _batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, *, momentum: Tensor, **options: Any
) -> Tensor:
    """Run batch norm with a tensor as its momentum.

    A layer with ``momentum=None`` passes a new number at every call.
    """
    if running_mean is None or running_var is None:
        return F.batch_norm(input, running_mean, running_var, **options)
    mean = torch.zeros_like(running_mean)
    variance = torch.ones_like(running_var)
    result = F.batch_norm(input, mean, variance, momentum=1.0, **options)
    running_mean.data.lerp_(mean, momentum)
    running_var.data.lerp_(variance, momentum)
    return result


# PyTorch's own functions of these names take a tensor wherever they take a number.
_EITHER = """
    mul mul_ multiply div div_ divide true_divide __rsub__ __rdiv__ __rtruediv__ pow pow_ __pow__ __rpow__ lerp lerp_
    clamp clamp_ clip clamp_min clamp_max where masked_fill masked_fill_ fill_ lt le gt ge eq ne __eq__
"""
_OWNERS = torch, Tensor
_POWERS = {torch.pow, Tensor.pow, Tensor.pow_, Tensor.__pow__}
_PROMOTING = {torch.mul, Tensor.mul, Tensor.mul_, torch.div, Tensor.div, Tensor.div_, _add, _add_, _sub, _sub_}
LIFTS: dict[Function, Lift | RollLift] = {
    **{f: Lift(f) for name in _EITHER.split() for owner in _OWNERS if (f := getattr(owner, name, None))},
    **{owner.add: Lift(_add) for owner in _OWNERS},
    **{owner.sub: Lift(_sub) for owner in _OWNERS},
    **{owner.addcmul: Lift(_addcmul) for owner in _OWNERS},
    **{owner.roll: RollLift() for owner in _OWNERS},
    Tensor.add_: Lift(_add_),
    Tensor.sub_: Lift(_sub_),
    torch.full_like: Lift(_full_like),
    F.leaky_relu: Lift(_leaky_relu),
    F.batch_norm: Lift(_batch_norm, "momentum"),
    F.gumbel_softmax: Lift(F.gumbel_softmax, "tau"),
}
