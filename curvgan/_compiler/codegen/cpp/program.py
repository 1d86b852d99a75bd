"""Runs generated code."""

import ctypes
import itertools
import time
from array import array
from collections.abc import Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import Tensor

from curvgan._compiler.codegen.cpp.values import Form
from curvgan._compiler.graph import without_repeats
from curvgan._compiler.phases import Rereads
from curvgan._compiler.timing import STOPWATCH, Stopwatch, Work
from curvgan._kernels.building import load_cpp
from curvgan._kernels.native import Library
from curvgan._memory import Lease, is_in_memory, pool, with_huge_pages
from curvgan._torch_internals.operators import AtenOperator
from curvgan._types import Args

KEPT = 0
SCRATCH = 1  # KEPT and SCRATCH are the slots of the arena's two parts in the table of addresses.
CLOCK = 2  # This slot points to where a segment writes its times, if a profile wants them.

Slots = list[Any]


@dataclass(slots=True)
class Window:
    """A view on the tensor in a slot. Without a form it is that whole tensor."""

    slot: int
    form: Form | None
    offset: int

    def on(self, slots: Slots) -> Tensor:
        if self.form is None:
            return slots[self.slot]
        base = slots[self.slot]
        shape, strides, dtype = self.form
        base = base.view(dtype) if self.slot <= SCRATCH else base
        return base.as_strided(shape, strides, base.storage_offset() + self.offset)


class Segment(NamedTuple):
    symbol: str | None
    fresh: Sequence[tuple[int, Form]]
    freed: Sequence[int]
    work: Sequence[Work]


class Operation(NamedTuple):
    operator: AtenOperator
    args: Args
    kwargs: dict[str, object]
    results: Sequence[tuple[int, int, Form]]  # This has each result's position, slot and form.
    freed: Sequence[int]
    work: Work


class PhaseCode(NamedTuple):
    given: Sequence[tuple[int, Form]]
    parts: Sequence[Segment | Operation]
    results: Sequence[Window]
    freed: Sequence[int]
    scratch: int  # This is a size in bytes.
    touched: Set[int]  # These are the slots that the phase uses.


@dataclass
class Program:
    """Generated code with its plan of memory. Each call has an arena of its own, so threads may share a program."""

    source: str
    kept: int  # This is a size in bytes.
    slots: int
    kernels: Sequence[tuple[Library, str]]
    constants: Sequence[Tensor]
    phases: Sequence[PhaseCode]
    repeats: bool

    is_generated = True

    def __post_init__(self) -> None:
        self.pool = pool()
        self._table, self.functions = self._loaded()

    def _loaded(self) -> tuple[Any, dict[str, Any]]:
        """Return the table of addresses with our kernels filled in, and each segment's function."""
        symbols = [
            part.symbol for phase in self.phases for part in phase.parts if isinstance(part, Segment) and part.symbol
        ]
        library = load_cpp(self.source) if symbols else None
        functions = {symbol: ctypes.CFUNCTYPE(None, ctypes.c_void_p)((symbol, library)) for symbol in symbols}  # type: ignore[arg-type]
        addresses: Any = [ctypes.cast(own.function(symbol), ctypes.c_void_p).value for own, symbol in self.kernels]
        return array("Q", [0] * self.slots + addresses), functions

    def __reduce__(self) -> tuple[object, ...]:
        return Program, tuple(getattr(self, field.name) for field in fields(self))

    def rereads(self, phase: int) -> Rereads:
        first = self.phases[0]
        touched = self.phases[phase].touched
        inputs = {position for position, (slot, _) in enumerate(first.given) if slot in touched}
        return Rereads(inputs, {position for position, own in enumerate(first.results) if own.slot in touched})

    def start(self, inputs: Sequence[Tensor]) -> "ProgramCall":
        return ProgramCall(self, self._table[:], inputs)


class ProgramCall:
    """One call of a program, from its first phase to its last. ``first`` has the results of the first phase."""

    def __init__(self, program: Program, table: Any, inputs: Sequence[Tensor]) -> None:
        self._program = program
        self._table = table
        self._done = 0
        kept = program.pool.take(program.kept)
        self._kept: Lease | None = kept
        self._slots: Slots = [kept.memory, *[None] * (program.slots - 1)]
        table[KEPT] = kept.memory.data_ptr()
        self.first = self(0, [*inputs, *program.constants])

    def is_spent_for(self, number: int) -> bool:
        return number <= self._done and not self._program.repeats

    def __call__(self, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        phase = self._program.phases[number]
        slots = self._slots
        table = self._table
        self._done = number
        for tensor, (slot, form) in zip(inputs, phase.given, strict=True):
            tensor = _conformed(tensor, form)
            slots[slot] = tensor
            table[slot] = tensor.data_ptr()
        scratch = self._program.pool.take(phase.scratch)
        stopwatch = STOPWATCH.get()
        try:
            slots[SCRATCH] = scratch.memory
            table[SCRATCH] = scratch.memory.data_ptr()
            for part in phase.parts:
                if stopwatch is not None:
                    self._run_timed(part, stopwatch)
                elif isinstance(part, Segment):
                    self._run_segment(part)
                else:
                    self._run_operation(part)
                for slot in part.freed:
                    slots[slot] = None
        finally:
            slots[SCRATCH] = None
            del scratch  # A traceback would otherwise keep it.
        results = [window.on(slots) for window in phase.results]
        for slot in phase.freed:
            slots[slot] = None
        if self.is_spent_for(len(self._program.phases) - 1):
            self._kept = None
            self._slots = []
        return results

    def _run_timed(self, part: Segment | Operation, stopwatch: Stopwatch) -> None:
        if isinstance(part, Operation):
            start = time.perf_counter_ns()
            self._run_operation(part)
            stopwatch.on_lap(part.work, (time.perf_counter_ns() - start) / 1e6)
            return
        clock = array("q", [0] * (len(part.work) + 1))
        self._table[CLOCK] = clock.buffer_info()[0]
        try:
            self._run_segment(part)
        finally:
            self._table[CLOCK] = 0
        for work, (before, after) in zip(part.work, itertools.pairwise(clock), strict=True):
            stopwatch.on_lap(work, (after - before) / 1e6)

    def _run_segment(self, segment: Segment) -> None:
        for slot, form in segment.fresh:
            tensor = with_huge_pages(form.blank())
            self._slots[slot] = tensor
            self._table[slot] = tensor.data_ptr()
        if segment.symbol:
            self._program.functions[segment.symbol](self._table.buffer_info()[0])

    def _run_operation(self, operation: Operation) -> None:
        keywords = {name: _opened(value, self._slots) for name, value in operation.kwargs.items()}
        found = operation.operator(*_opened(operation.args, self._slots), **keywords)
        for place, slot, form in operation.results:
            tensor = _conformed(found if isinstance(found, Tensor) else found[place], form)
            tensor = tensor.clone() if self._is_in_arena(tensor) else tensor
            self._slots[slot] = tensor
            self._table[slot] = tensor.data_ptr()

    def _is_in_arena(self, tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        return any(0 <= address - self._table[slot] < self._slots[slot].nbytes for slot in (KEPT, SCRATCH))


def _conformed(tensor: Tensor, form: Form) -> Tensor:
    """Return the tensor in exactly this form, with a copy if need be.

    Generated code reads raw memory, and PyTorch's kernels do not always choose the strides that the trace foresaw.
    """
    if (tensor.shape, tensor.stride(), tensor.dtype) == form and is_in_memory(tensor):
        return tensor
    if (tensor.shape, tensor.dtype) != (form.shape, form.dtype):
        raise RuntimeError(f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} was traced as {form}.")
    if form.matches(tensor.stride()) and is_in_memory(tensor):
        return tensor.as_strided(form.shape, form.strides)
    distinct = without_repeats(form.strides)
    twin = form.blank()
    twin[distinct].copy_(tensor[distinct])
    return twin


def _opened(value: Any, slots: Slots) -> Any:
    if type(value) is Window:
        return value.on(slots)
    return [_opened(entry, slots) for entry in value] if type(value) is list else value
