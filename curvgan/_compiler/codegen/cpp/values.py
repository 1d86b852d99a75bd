"""A tensor as a formula over windows on memory. It is computed only when something needs it stored."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sizes = tuple[int, ...]

COMPUTED_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "uint16_t",
    torch.bool: "uint8_t",
    **{getattr(torch, name): f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")},
}
# Loops only copy the entries of these dtypes, and PyTorch does all arithmetic on them.
C_TYPES = COMPUTED_TYPES | {torch.float16: "uint16_t", torch.complex64: "Pair<float>", torch.complex128: "Pair<double>"}
FLOATS = torch.float32, torch.float64, torch.bfloat16


def working_type(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which arithmetic is done. A bfloat16 result is rounded afterwards, as PyTorch rounds it."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


@dataclass(eq=False)
class Buffer:
    """Memory that is written once. With a ``form`` it is a tensor of its own, and without one it lies in the arena."""

    size: int  # This is a size in bytes.
    form: "Form | None" = None


class Form(NamedTuple):
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def ordered(cls, shape: Sequence[int], dtype: torch.dtype, like: Sequence[int] = ()) -> "Form":
        """Return a dense form whose axes lie in the order of the strides ``like``. By default it is row-major."""
        strides = [0] * len(shape)
        step = 1
        for axis in sorted(range(len(shape)), key=lambda axis: ((like[axis] or math.inf) if like else 0, -axis)):
            strides[axis] = step
            step = step * max(shape[axis], 1)
        return cls(tuple(shape), tuple(strides), dtype)

    @classmethod
    def channels_last(cls, shape: Sequence[int], dtype: torch.dtype) -> "Form":
        return cls.ordered(shape, dtype, (len(shape), 1, *range(len(shape) - 1, 1, -1)))

    def dense(self) -> "Form":
        packed = Form.ordered(self.shape, self.dtype, self.strides)
        return self if self.matches(packed.strides) else packed

    def matches(self, strides: Sizes) -> bool:
        return all(a == b or size == 1 for size, a, b in zip(self.shape, self.strides, strides, strict=True))

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")

    def new(self) -> "View":
        return View(Buffer(math.prod(self.shape) * self.dtype.itemsize), *self, 0)

    def given(self) -> "View":
        """Return a view on a tensor of its own, as an input is, or a result of one of PyTorch's operators."""
        return View(Buffer(math.prod(self.shape) * self.dtype.itemsize, self), *self, 0)


class View(NamedTuple):
    buffer: Buffer
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    offset: int

    @property
    def form(self) -> Form:
        return Form(self.shape, self.strides, self.dtype)

    @property
    def footprint(self) -> int:
        """The number of distinct entries that the view covers."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def is_whole(self) -> bool:
        return self.form.dense() == self.form and math.prod(self.shape) * self.dtype.itemsize == self.buffer.size


class Formula(NamedTuple):
    """A C++ expression, with ``{0}``, ``{1}`` and so on for its operands, which all have this shape."""

    code: str
    shape: Sizes
    dtype: torch.dtype
    operands: tuple[Any, ...] = ()


Value = View | Formula


def terms_of(value: Value) -> Iterator[Value]:
    """Yield every term of a value, with operands before their users."""
    if isinstance(value, Formula):
        for operand in value.operands:
            yield from terms_of(operand)
    yield value


def views_in(value: Value) -> list[View]:
    return list(dict.fromkeys(term for term in terms_of(value) if isinstance(term, View)))


def is_costly(value: Value) -> bool:
    """Whether the value calls one of the functions in ``functions.h``, whose names all end in ``_of``."""
    return any(isinstance(term, Formula) and "_of(" in term.code for term in terms_of(value))


def sum_of(terms: Sequence[Value], dtype: torch.dtype) -> Formula:
    return Formula(" + ".join(f"{{{place}}}" for place in range(len(terms))), terms[0].shape, dtype, tuple(terms))


def constant(number: float, shape: Sizes, dtype: torch.dtype) -> Formula:
    number = float(bool(number) if dtype == torch.bool else number)
    special = '__builtin_nan("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inf()"
    return Formula(number.hex() if math.isfinite(number) else special, shape, dtype)


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if (
        isinstance(value, Formula)
        and value.code == "{0}"
        and (value.operands[0].dtype, value.dtype) == (dtype, working_type(dtype))
    ):
        return value.operands[0]  # The value was only widened, so casting it back gives the original.
    return Formula("{0} != 0" if dtype == torch.bool else "{0}", value.shape, dtype, (value,))


def viewed(value: Value, view: Callable[[Tensor], Tensor]) -> Value:
    """Apply a view operation to a value.

    PyTorch works out the new strides, and raises ``RuntimeError`` if an operand's memory allows no such view.
    """
    shape = tuple(view(torch.empty(value.shape, device="meta")).shape)
    anywhere = torch.empty(2**56, dtype=torch.uint8, device="meta")

    def changed(term: View) -> View:
        seen = view(anywhere.as_strided(term.shape, term.strides, term.offset))
        return term._replace(shape=shape, strides=seen.stride(), offset=int(seen.storage_offset()))

    return restrided(value, shape, changed)


def restrided(value: Value, shape: Sizes, change: Callable[[View], View]) -> Value:
    """Return the same formula over other views, which have this shape."""
    if isinstance(value, View):
        return change(value)
    return value._replace(shape=shape, operands=tuple(restrided(own, shape, change) for own in value.operands))
