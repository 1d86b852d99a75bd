"""The kinds of work in generated code. Each says which windows on memory it reads and writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from curvgan._compiler.codegen.cpp.values import Sizes, Value, View, restrided, views_in
from curvgan._compiler.ir.timing import Source
from curvgan._core.types import Args, Kwargs
from curvgan._kernels.native import Library


class Origin(NamedTuple):
    """What a profile says of an instruction: its operator, that operator's source, and the sources fused into it."""

    operator: str
    sources: tuple[Source, ...]


class Store(NamedTuple):
    """Writes a value into a view.

    Without ``is_written``, only the rest of its own loop reads the target, which then needs no memory.
    """

    target: View
    value: Value
    is_written: bool = True


class Reduction(NamedTuple):
    """Sums a value, or takes its maximum.

    The target has the value's shape, with a stride of zero along reduced axes.
    """

    target: View
    value: Value
    kind: Literal["sum", "max"]
    divisor: int


class Loop(NamedTuple):
    """One pass over a shape, the last axis innermost. An output may read what an earlier one stores at its place."""

    outputs: tuple[Store | Reduction, ...]
    origins: tuple[Origin, ...]

    @property
    def shape(self) -> Sizes:
        return self.outputs[0].target.shape

    @property
    def reads(self) -> list[View]:
        return list(dict.fromkeys(view for output in self.outputs for view in views_in(output.value)))

    @property
    def writes(self) -> list[View]:
        return [output.target for output in self.outputs]

    def over(self, shape: Sizes, strides_of: Callable[[View], Sizes]) -> "Loop":
        """Return the same work with other axes."""

        def moved(view: View) -> View:
            return view._replace(shape=shape, strides=strides_of(view))

        outputs = (
            own._replace(target=moved(own.target), value=restrided(own.value, shape, moved)) for own in self.outputs
        )
        return self._replace(outputs=tuple(outputs))

    def in_order_of(self, leader: View) -> "Loop":
        """Order the axes as they lie in the ``leader``'s memory.

        Neighbouring axes that every view runs through evenly become one axis.
        """
        views = [*self.reads, *self.writes]
        runs: list[list[int]] = []
        for axis in sorted(range(len(self.shape)), key=lambda axis: -(leader.strides[axis] or math.inf)):
            if (size := self.shape[axis]) == 1:
                continue
            if runs and all(view.strides[runs[-1][-1]] == size * view.strides[axis] for view in views):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if not runs:
            return self.over((1,), lambda _: (0,))
        shape = tuple(math.prod(self.shape[axis] for axis in run) for run in runs)
        return self.over(shape, lambda view: tuple(view.strides[run[-1]] for run in runs))


class Routine(NamedTuple):
    """A C++ function's parameters and body. It takes the views that it writes, those that it reads, and its scratch.

    Attributes:
        in_place: The written views that may lie over a read one with the same strides.
    """

    code: str
    writes: Sequence[View]
    reads: Sequence[View]
    origins: tuple[Origin, ...]
    scratch: Sequence[View] = ()
    in_place: Sequence[View] = ()


class KernelCall(NamedTuple):
    """Takes a description, three operands and scratch memory. It writes the operand at ``place``."""

    library: Library
    symbol: str
    fields: Sequence[int]
    operands: Sequence[View]
    place: int
    scratch: View
    title: str
    flops: int
    origin: Origin

    @property
    def reads(self) -> list[View]:
        return list(dict.fromkeys(view for place, view in enumerate(self.operands) if place != self.place))

    @property
    def writes(self) -> list[View]:
        return [self.operands[self.place]]


class OperatorCall(NamedTuple):
    operator: Any
    args: Args
    kwargs: Kwargs
    reads: Sequence[View]  # These are the views among the arguments.
    results: Sequence[View | None]
    title: str
    flops: int
    origin: Origin

    @property
    def writes(self) -> list[View]:
        return [view for view in self.results if view]


class End(NamedTuple):
    """The end of a phase, which took the ``given`` tensors and returns those that it ``reads``."""

    given: Sequence[View]
    reads: Sequence[View]
    writes: Sequence[View] = ()


Instruction = Loop | Routine | KernelCall | OperatorCall | End


def arguments_in(instruction: Instruction) -> list[View]:
    """List all the memory that an instruction touches, in the order in which its C++ function takes it."""
    if isinstance(instruction, KernelCall):
        return [*instruction.operands, instruction.scratch]
    scratch = instruction.scratch if isinstance(instruction, Routine) else ()
    return [*instruction.writes, *instruction.reads, *scratch]
