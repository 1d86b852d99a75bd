"""Runs generated code."""

import ctypes
import itertools
import math
from array import array
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, fields
from functools import partial
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp.values import Form
from curvgan._compiler.ir.graph import without_repeats
from curvgan._compiler.ir.phases import Rereads
from curvgan._compiler.ir.timing import STOPWATCH, Stopwatch, Workload
from curvgan._core.types import Args
from curvgan._kernels.building import load_cpp
from curvgan._kernels.native import Library
from curvgan._torch.memory import HUGE_PAGE, is_in_memory, pool, with_huge_pages
from curvgan._torch.private.operators import AtenOperator
from curvgan._torch.private.tensors import form_check
from curvgan.measure import HOST, timed

KEPT = 0
SCRATCH = 1  # KEPT and SCRATCH are the slots of the arena's two parts in the table of addresses.
CLOCK = 2  # This slot points to where a segment writes its times, if a profile wants them.
_HOST = torch.device("cpu")

Slots = dict[int, Any]  # KEPT and SCRATCH hold leases, and the other slots hold tensors.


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
        base = base.memory.view(dtype) if self.slot <= SCRATCH else base
        if base.dtype != dtype:  # It is the real view of a complex tensor, or the like.
            start = base.storage_offset() * base.itemsize // dtype.itemsize + self.offset
            return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)
        return base.as_strided(shape, strides, base.storage_offset() + self.offset)


class Segment(NamedTuple):
    symbol: str | None
    fresh: Sequence[tuple[int, Form]]
    freed: Sequence[int]
    work: Sequence[Workload]


class Operation(NamedTuple):
    operator: AtenOperator
    args: Args
    kwargs: dict[str, object]
    results: Sequence[tuple[int, int, Form]]  # This has each result's position, slot and form.
    freed: Sequence[int]
    work: Workload


class PhaseCode(NamedTuple):
    given: Sequence[tuple[int, Form]]
    parts: Sequence[Segment | Operation]
    results: Sequence[Window]
    freed: Sequence[int]
    scratch: int  # This is a size in bytes.
    touched: Set[int]  # These are the slots that the phase uses.


class _Maker:
    """Allocates a segment's fresh tensors, which is most of the work of calling it."""

    def __init__(self, segment: Segment) -> None:
        self.slots = [slot for slot, _ in segment.fresh]
        self._calls = [
            partial(torch.empty_strided, shape, strides, dtype=dtype, device=_HOST)
            for _, (shape, strides, dtype) in segment.fresh
        ]
        self._is_large = any(math.prod(form.shape) * form.dtype.itemsize > HUGE_PAGE for _, form in segment.fresh)

    def __call__(self) -> list[Tensor]:
        tensors = list(map(call, self._calls))
        return list(map(with_huge_pages, tensors)) if self._is_large else tensors


class _Part(NamedTuple):
    code: Segment | Operation
    maker: _Maker | None  # This is `None` for an operation.
    freed: Slots


class _Phase:
    """A phase's code, with the tables that let a call of it loop in C.

    Attributes:
        whole_results: The slots of the results, unless one of those is a view.
        has_its_forms: A quick test of whether the inputs are as they were traced, once some have been.
    """

    def __init__(self, code: PhaseCode) -> None:
        self.code = code
        self.given = [slot for slot, _ in code.given]
        self.parts = [
            _Part(part, _Maker(part) if isinstance(part, Segment) else None, dict.fromkeys(part.freed))
            for part in code.parts
        ]
        self.freed = dict.fromkeys(code.freed)
        are_whole = all(window.form is None for window in code.results)
        self.whole_results = [window.slot for window in code.results] if are_whole else None
        self.has_its_forms: Callable[..., bool] | None = None


@dataclass
class Program:
    """Generated code with its plan of memory. Each call has an arena of its own, so threads may share a program."""

    sources: Sequence[str]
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
        self.ready = list(map(_Phase, self.phases))

    @property
    def source(self) -> str:
        return "\n".join(self.sources)

    def _loaded(self) -> tuple[Any, dict[str, Any]]:
        """Return the table of addresses with our kernels filled in, and each segment's function."""
        symbols = [
            part.symbol for phase in self.phases for part in phase.parts if isinstance(part, Segment) and part.symbol
        ]
        library = load_cpp(*self.sources) if symbols else None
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
        self._slots: Slots = {}
        self._lease(KEPT, program.kept)
        self.first = self(0, [*inputs, *program.constants])

    def is_spent_for(self, number: int) -> bool:
        return number <= self._done and not self._program.repeats

    def __call__(self, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        phase = self._program.ready[number]
        slots = self._slots
        self._done = number
        if not (phase.has_its_forms and phase.has_its_forms(*inputs) and all(map(Tensor.data_ptr, inputs))):
            inputs = [_conformed(tensor, form) for tensor, (_, form) in zip(inputs, phase.code.given, strict=True)]
            phase.has_its_forms = phase.has_its_forms or form_check(inputs)
        self._place(phase.given, inputs)
        stopwatch = STOPWATCH.get()
        try:
            self._lease(SCRATCH, phase.code.scratch)
            for part in phase.parts:
                if stopwatch is None:
                    self._run(part)
                else:
                    self._run_timed(part, stopwatch)
                slots.update(part.freed)
        finally:
            slots[SCRATCH] = None
        if phase.whole_results is None:
            results = [window.on(slots) for window in phase.code.results]
        else:
            results = list(map(slots.__getitem__, phase.whole_results))
        if self.is_spent_for(len(self._program.phases) - 1):
            slots.clear()
        else:
            slots.update(phase.freed)
        return results

    def _lease(self, slot: int, size: int) -> None:
        lease = self._program.pool.take(size)
        self._slots[slot] = lease
        self._table[slot] = lease.data_ptr()

    def _place(self, slots: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self._slots.update(zip(slots, tensors, strict=True))
        list(map(self._table.__setitem__, slots, map(Tensor.data_ptr, tensors)))

    def _run(self, part: _Part) -> None:
        code: Any = part.code
        if part.maker is None:
            self._run_operation(code)
            return
        self._place(part.maker.slots, part.maker())
        if code.symbol:
            self._program.functions[code.symbol](self._table.buffer_info()[0])

    def _run_timed(self, part: _Part, stopwatch: Stopwatch) -> None:
        if isinstance(part.code, Operation):
            stopwatch.on_lap(part.code.work, timed(partial(self._run, part), HOST)[1])
            return
        clock = array("q", [0] * (len(part.code.work) + 1))
        self._table[CLOCK] = clock.buffer_info()[0]
        try:
            self._run(part)
        finally:
            self._table[CLOCK] = 0
        for work, (before, after) in zip(part.code.work, itertools.pairwise(clock), strict=True):
            stopwatch.on_lap(work, (after - before) / 1e6)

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
        leases = self._slots[KEPT], self._slots[SCRATCH]
        return any(0 <= address - own.data_ptr() < own.end - own.start for own in leases)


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
