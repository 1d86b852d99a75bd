"""Collects the work of a trace in order: loops, our kernels, and PyTorch's operators."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp.instructions import End, Instruction, KernelCall, Loop, Origin, Reduction, Store
from curvgan._compiler.codegen.cpp.values import (
    Buffer,
    Form,
    Formula,
    Value,
    View,
    cast,
    restrided,
    sum_of,
    viewed,
    views_in,
    working_type,
)
from curvgan._compiler.ir.timing import OUR_OWN
from curvgan._core.text import shape as as_text
from curvgan._kernels.native import LEAST_SIDE, Library, transposition

_UNROLLED = 4  # A sum of up to this many terms is written out as a formula, and needs no loop.
_LEAST_TURNED = 1 << 16  # From this many entries on, a matrix is worth transposing with a kernel of its own.


class Declined(Exception):
    """A rule raises this to leave a call to PyTorch. It may say what the call does, for a profile."""

    def __init__(self, title: str = "", flops: int = 0) -> None:
        self.title = title
        self.flops = flops


def require(condition: object) -> None:
    if not condition:
        raise Declined


class Builder(list[Instruction]):
    """The list of instructions that rules add to. ``origin`` names the operator that is being lowered."""

    origin = Origin("copy", (OUR_OWN,))

    def __init__(self) -> None:
        self._made: dict[Hashable, View] = {}
        self._lasting: dict[Hashable, View] = {}
        self._is_first_phase = True

    def end(self, given: Sequence[View], results: Sequence[View]) -> None:
        self.append(End(given, results))
        self._is_first_phase = False
        # A later phase may run without this one, so it cannot reuse what this one has stored. The first always runs.
        self._made = dict(self._lasting)

    def once(self, key: Hashable, make: Callable[[], View], *, is_worth_keeping: bool = False) -> View:
        """Return what ``make`` stores. Within a phase, it is called once for each key."""
        if key not in self._made:
            self._made[key] = make()
            if is_worth_keeping and self._is_first_phase:
                self._lasting[key] = self._made[key]
        return self._made[key]

    def write(self, target: Any, value: Value) -> None:
        if not math.prod(target.shape):
            return
        (store,) = Loop((Store(target, value),), ()).in_order_of(target).outputs
        target = store.target
        value = store.value
        if (
            isinstance(value, View)
            and target.form == Form.ordered(target.shape, target.dtype)
            and _can_be_turned(value)
        ):
            self._turned(value, target)
        else:
            turned = {view: self._turned(view) for view in views_in(value) if _can_be_turned(view)}
            value = restrided(value, value.shape, lambda view: turned.get(view, view))
            self.append(Loop((Store(target, value),), (self.origin,)))

    def _turned(self, view: View, target: View | None = None) -> View:
        """Copy a transposed view into row-major order.

        Our kernel moves whole squares, where a loop would fetch each entry from another cache line.
        """
        target = target or Form.ordered(view.shape, view.dtype).new()
        fields = transposition(view.shape, view.strides, target.strides)
        title = f"transpose {as_text(view.shape)}"
        self.run(Library("layout", view.dtype), "transposed", fields, (view, target, view), 1, title, 0)
        return target

    def stored(self, value: Value, form: Form | None = None) -> View:
        """Return the value as a view on memory. That has the dense ``form`` if one is given, and else any layout."""
        if isinstance(value, View) and (form is None or form.matches(value.strides)):
            return value._replace(strides=form.strides) if form else value
        form = form or natural_form(value)

        def make() -> View:
            self.write(target := form.new(), value)
            return target

        return self.once((value, form), make)

    def broadcast(self, value: Value, shape: Sequence[int]) -> Value:
        """Expand a value to this shape. A formula is stored first, or it would be computed again for each repeat."""
        if value.shape == tuple(shape):
            return value
        if math.prod(shape) > math.prod(value.shape) and views_in(value):
            value = self.stored(value)
        return viewed(value, lambda tensor: tensor.expand(shape))

    def reshaped(self, value: Value, form: Form) -> Value:
        """Give a value the shape of ``form``. If that needs a copy, the copy also gets its strides where possible."""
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
        """Make a new tensor, and write each value into its window of that tensor, in turn."""
        whole = form.new()
        for window, value in parts:
            target = viewed(whole, window)
            self.write(target, self.broadcast(cast(value, form.dtype), target.shape))
        return whole

    def summed(self, value: Value, axes: Sequence[int], divisor: int = 1) -> Value:
        """Sum over these axes, which are kept with size 1."""
        if math.prod(value.shape[axis] for axis in axes) > _UNROLLED:
            return self.reduced(value, axes, "sum", divisor)
        total = cast(value, working_type(value.dtype))
        for axis in axes:
            total = _unrolled(total, axis)
        if divisor != 1:
            total = Formula(f"{{0}} / {divisor}", total.shape, total.dtype, (total,))
        return cast(total, value.dtype)

    def reduced(self, value: Value, axes: Sequence[int], kind: Literal["sum", "max"], divisor: int = 1) -> View:
        """Add a loop that sums, or takes the maximum, over these axes. A maximum ignores NaN."""

        def make() -> View:
            shape = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
            result = Form.ordered(shape, value.dtype, natural_form(value).strides).new()
            spread: Any = viewed(result, lambda tensor: tensor.expand(value.shape))
            leader = max([*views_in(value), spread], key=lambda view: view.footprint)
            self.append(Loop((Reduction(spread, value, kind, divisor),), (self.origin,)).in_order_of(leader))
            return result

        return self.once((value, tuple(axes), kind, divisor), make)

    def run(
        self,
        library: Library,
        symbol: str,
        fields: Sequence[int],
        operands: Sequence[View],
        place: int,
        title: str,
        flops: int,
    ) -> None:
        size = library.scratch_for(symbol, fields)
        scratch = View(Buffer(size), (size,), (1,), torch.uint8, 0)
        self.append(KernelCall(library, symbol, fields, operands, place, scratch, title, flops, self.origin))


def _can_be_turned(view: View) -> bool:
    """Whether the view is a large stack of matrices that each lie transposed in memory."""
    if not 2 <= len(view.shape) <= 5 or view.footprint < _LEAST_TURNED or min(view.strides) < 1:
        return False
    contiguous = [axis for axis, stride in enumerate(view.strides) if stride == 1]
    is_transposed = len(contiguous) == 1 and view.strides[-1] != 1
    is_large = is_transposed and min(view.shape[contiguous[0]], view.shape[-1]) >= LEAST_SIDE
    return is_large and Library("layout", view.dtype).load() is not None


def natural_form(value: Value) -> Form:
    """Return the dense form in whose memory order most of the value's operands lie."""
    votes = Counter[Form]()
    for view in views_in(value):
        votes[Form.ordered(value.shape, value.dtype, view.strides)] += view.footprint
    return max(votes, key=votes.__getitem__, default=Form.ordered(value.shape, value.dtype))


def _unrolled(value: Value, axis: int) -> Value:
    terms = [viewed(value, partial(Tensor.narrow, dim=axis, start=at, length=1)) for at in range(value.shape[axis])]
    return terms[0] if len(terms) == 1 else sum_of(terms, value.dtype)
