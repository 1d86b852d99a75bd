"""Collects the work of a trace in order: loops, our kernels, and PyTorch's operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp import loops
from curvgan._compiler.codegen.cpp.values import Buffer, Form, Formula, Value, View, cast, viewed, views_in
from curvgan._kernels.native import Library

_UNROLLED = 4  # terms of a sum, up to which it is a formula


class Loop(NamedTuple):
    """Writes the first view. If ``is_elementwise``, it may do so over an operand that lies alike."""

    code: str
    views: Sequence[View]
    is_elementwise: bool


class KernelCall(NamedTuple):
    """Takes a description, three operands and scratch memory."""

    library: Library
    symbol: str
    fields: Sequence[int]
    views: Sequence[View]


class OperatorCall(NamedTuple):
    operator: Any
    args: Any
    kwargs: Any
    views: Sequence[View]  # those in the arguments
    results: Sequence[View | None]


class End(NamedTuple):
    """Of a phase. It took the ``given`` tensors, and returns the ``views``."""

    given: Sequence[View]
    views: Sequence[View]


Instruction = Loop | KernelCall | OperatorCall | End


class Instructions(list[Instruction]):
    def __init__(self) -> None:
        self._stored: dict[tuple[Value, Form], View] = {}
        self._sums: dict[tuple[Value, tuple[int, ...], int], View] = {}

    def end(self, given: Sequence[View], results: Sequence[View]) -> None:
        self.append(End(given, results))
        self._stored.clear()  # a later phase may run without this one
        self._sums.clear()

    def needed(self) -> list[Instruction]:
        kept, read = list[Instruction](), set[Buffer]()
        for instruction in reversed(self):
            if not isinstance(instruction, Loop) or instruction.views[0].buffer in read:
                kept.append(instruction)
                read.update(view.buffer for view in instruction.views)
        return kept[::-1]

    def write(self, target: Any, value: Value) -> None:
        if math.prod(target.shape):
            self.append(Loop(*loops.storing(target, value), is_elementwise=target.is_whole))

    def stored(self, value: Value, form: Form | None = None) -> View:
        """In a dense ``form``, or else as it lies."""
        if isinstance(value, View) and (form is None or form.matches(value.strides)):
            return value._replace(strides=form.strides) if form else value
        form = form or _natural_form(value)
        if (value, form) not in self._stored:
            self.write(self._stored.setdefault((value, form), form.new()), value)
        return self._stored[value, form]

    def broadcast(self, value: Value, shape: Sequence[int]) -> Value:
        """A formula is stored first, or it would be computed again for each repeat."""
        if value.shape == tuple(shape):
            return value
        if math.prod(shape) > math.prod(value.shape) and views_in(value):
            value = self.stored(value)
        return viewed(value, lambda tensor: tensor.expand(shape))

    def reshaped(self, value: Value, form: Form) -> Value:
        """If that needs a copy, it has this form where it can."""
        try:
            return viewed(value, lambda tensor: tensor.view(form.shape))
        except RuntimeError:
            pass
        try:
            source = viewed(target := form.new(), lambda tensor: tensor.view(value.shape))
        except RuntimeError:
            source = viewed(target := Form.ordered(form.shape, form.dtype).new(), lambda t: t.view(value.shape))
        self.write(source, value)
        return target

    def assembled(self, form: Form, parts: Sequence[tuple[Callable[[Tensor], Tensor], Value]]) -> View:
        """Each value is written into its window of a new tensor, in turn."""
        whole = form.new()
        for window, value in parts:
            target = viewed(whole, window)
            self.write(target, self.broadcast(cast(value, form.dtype), target.shape))
        return whole

    def summed(self, value: Value, axes: Sequence[int], divisor: int = 1) -> Value:
        """Over these axes, which stay with size 1. Long sums are taken and divided in float64, and so rounded once."""
        if math.prod(value.shape[axis] for axis in axes) <= _UNROLLED:
            for axis in axes:
                value = _unrolled(value, axis)
            return _divided(value, divisor)
        if (key := (value, tuple(axes), divisor)) not in self._sums:
            self._sums[key] = self._long_sum(value, axes, divisor)
        return self._sums[key]

    def _long_sum(self, value: Value, axes: Sequence[int], divisor: int) -> View:
        shape = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
        sums = Form.ordered(shape, torch.float64, _natural_form(value).strides).new()
        spread: Any = viewed(sums, lambda tensor: tensor.expand(value.shape))
        parts = torch.get_num_threads() if math.prod(value.shape) >= loops.PARALLEL else 1
        copies, count = loops.copies_of(spread, value, parts), math.prod(shape)
        sums.buffer.size *= copies
        self.append(Loop(*loops.adding(spread, value, parts), is_elementwise=False))
        terms = [sums._replace(offset=copy * count) for copy in range(copies)]
        return self.stored(cast(_divided(_sum_of(terms, torch.float64), divisor), value.dtype))

    def run(self, library: Library, symbol: str, fields: Sequence[int], *operands: View) -> None:
        size = library.scratch_for(symbol, fields)
        self.append(KernelCall(library, symbol, fields, [*operands, View(Buffer(size), (size,), (1,), torch.uint8, 0)]))


def _natural_form(value: Value) -> Form:
    largest = max(views_in(value), key=lambda view: view.footprint, default=None)
    return Form.ordered(value.shape, value.dtype, largest.strides if largest else ())


def _unrolled(value: Value, axis: int) -> Value:
    terms = [viewed(value, lambda t, at=at: t.narrow(axis, at, 1)) for at in range(value.shape[axis])]  # type: ignore[misc]
    return terms[0] if len(terms) == 1 else _sum_of(terms, value.dtype)


def _divided(value: Value, divisor: int) -> Value:
    return value if divisor == 1 else Formula(f"{{0}} / {divisor}", value.shape, value.dtype, (value,))


def _sum_of(terms: Sequence[Value], dtype: torch.dtype) -> Formula:
    return Formula(" + ".join(f"{{{place}}}" for place in range(len(terms))), terms[0].shape, dtype, tuple(terms))
