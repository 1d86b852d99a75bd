"""C++ for loops over formulas. Shapes and strides are constants, so the compiler vectorises them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from curvgan._compiler.codegen.cpp.instructions import Loop, Reduction, Routine, Store
from curvgan._compiler.codegen.cpp.values import (
    C_TYPES,
    Form,
    Formula,
    Value,
    View,
    is_costly,
    restrided,
    sum_of,
    terms_of,
    working_type,
)

PARALLEL = 32_768  # Below this many entries, threads cost more than they save.
_COSTLY = 8  # An entry counts this many times toward that limit if a function such as exp is taken of it.
_SHORT = 4  # If the innermost axis has at most this many entries, the vectors run along the next axis.
_MOST_PRIVATE = 4096  # A thread keeps at most this many running totals on its stack.
_SHORT_SUM = 512  # The lanes of a vector add up this many terms accurately enough in their own precision.


class Body:
    """The statements of a loop's body, which name each term once. Each view has a pointer, named by its position."""

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        self.names: dict[Value, str] = {}
        self.lines: list[str] = []

    def place(self, view: View) -> str:
        return f"p{self._views.index(view)}[{index(view.strides)}]"

    def name(self, value: Value) -> str:
        for term in terms_of(value):
            if term not in self.names:
                code = self._code(term)
                self.names[term] = f"v{len(self.lines)}"
                # A truth value is held in 32 bits, since mixing in bytes would keep the compiler from vectorising the
                # loop.
                kind = C_TYPES[torch.int32 if term.dtype == torch.bool else working_type(term.dtype)]
                self.lines.append(f"const {kind} {self.names[term]} = {code};")
        return self.names[value]

    def _code(self, term: Value) -> str:
        is_half = term.dtype == torch.bfloat16
        if isinstance(term, View) and term.dtype == torch.bool:
            return f"{self.place(term)} != 0"  # Any byte but zero is true, and Pillow writes 255.
        if isinstance(term, View):
            return f"widened({self.place(term)})" if is_half else self.place(term)
        code = term.code.format(*(self.names[operand] for operand in term.operands))
        return f"rounded({code})" if is_half else code


def index(strides: Sequence[int], letter: str = "i") -> str:
    return " + ".join(f"{letter}{axis} * {stride}" for axis, stride in enumerate(strides) if stride) or "0"


def counting(name: str, start: object, end: object) -> str:
    return f"for (int64_t {name} = {start}; {name} < {end}; {name}++)"


def in_memory(code: str, dtype: torch.dtype) -> str:
    """Return the code that converts a result of arithmetic to the way in which this dtype is stored."""
    return f"narrowed(rounded({code}))" if dtype == torch.bfloat16 else code


def function(views: Sequence[View], lines: Sequence[str]) -> str:
    parameters = ", ".join(f"{C_TYPES[view.dtype]}* p{place}" for place, view in enumerate(views))
    return "\n".join([f"({parameters}) {{", *filter(None, lines), "}"])


class _Pieces(NamedTuple):
    """The code of one reduction, for each place in its loop."""

    before_part: str = ""
    before_row: str = ""
    clause: str = ""
    entry: str = ""
    after_row: str = ""
    after_part: str = ""
    at_end: str = ""


def routine_of(loop: Loop) -> Routine:
    """Write a loop as a C++ function.

    Each thread takes a part of the outermost axis, and all of an entry's loads come before its stores.
    """
    weight = _COSTLY if any(is_costly(own.value) for own in loop.outputs) else 1
    parts = torch.get_num_threads() if weight * math.prod(loop.shape) >= PARALLEL else 1
    is_short = len(loop.shape) > 1 and loop.shape[-1] <= _SHORT
    loop = _unrolled(loop) if is_short else loop
    stores = [own for own in loop.outputs if isinstance(own, Store) and own.is_written]
    reductions = [own for own in loop.outputs if isinstance(own, Reduction)]
    targets = set(loop.writes)
    writes = [own.target for own in stores] + [own.target for own in reductions]
    reads = [view for view in loop.reads if view not in targets]
    scratch = {own: _scratch_for(own, parts) for own in reductions if not _is_by_rows(own)}
    views = [*writes, *reads, *scratch.values()]
    body = Body(views)
    for output in loop.outputs:
        name = body.name(output.value)
        if isinstance(output, Store):
            body.names[output.target] = name
    entry = [*body.lines]
    for store in stores:
        name = body.name(store.value)
        entry.append(
            f"{body.place(store.target)} = {f'narrowed({name})' if store.target.dtype == torch.bfloat16 else name};"
        )
    pieces = [
        _pieces(own, number, body, f"p{views.index(scratch[own])}" if own in scratch else "", parts)
        for number, own in enumerate(reductions)
    ]
    lines = _nest(loop.shape, parts, " ".join(entry), pieces)
    in_place = [store.target for store in stores if store.target.is_whole]
    return Routine(function(views, lines), writes, reads, loop.origins, list(scratch.values()), in_place)


def in_parallel() -> str:
    """Return the pragma for a parallel loop.

    It states the thread count, since the code may run on another OpenMP runtime than the one that
    ``torch.set_num_threads`` sets.
    """
    return f"#pragma omp parallel for num_threads({torch.get_num_threads()})"


def _nest(shape: Sequence[int], parts: int, entry: str, pieces: Sequence[_Pieces]) -> list[str]:
    loops = [counting(f"i{axis}", 0, size) for axis, size in enumerate(shape)]
    threads = in_parallel() if parts > 1 else ""
    if not pieces and len(shape) > 1:
        collapsed = threads and f"{threads} collapse({len(shape) - 1})"
        return [collapsed, *loops[:-1], "{", "#pragma omp simd", loops[-1], f"{{ {entry} }} }}"]
    if parts > 1:
        loops[0] = counting("i0", f"{shape[0]} * part / {parts}", f"{shape[0]} * (part + 1) / {parts}")
    own = _Pieces(*map(" ".join, zip(*pieces, strict=True)))
    return [
        threads,
        f"{counting('part', 0, parts)} {{ {own.before_part}",
        *loops[:-1],
        f"{{ {own.before_row}",
        f"#pragma omp simd {own.clause}",
        loops[-1],
        f"{{ {entry} {own.entry} }}",
        f"{own.after_row} }} {own.after_part} }}",
        own.at_end,
    ]


def _is_by_rows(reduction: Reduction) -> bool:
    """Whether each run of the innermost loop gives a finished result."""
    *outer, inner = reduction.target.strides
    return bool(outer) and all(outer) and not inner


def _copies(reduction: Reduction, parts: int) -> int:
    """Return how many sets of running totals are needed. Threads share one if the outermost axis is not reduced."""
    return 1 if reduction.target.strides[0] else parts


def _scratch_for(reduction: Reduction, parts: int) -> View:
    return Form.ordered([reduction.target.footprint * _copies(reduction, parts)], torch.float64).new()


def _pieces(reduction: Reduction, number: int, body: Body, scratch: str, parts: int) -> _Pieces:
    """Write the code of one reduction. Long sums are taken and divided in float64, so they are rounded only once."""
    target = reduction.target
    term = body.name(reduction.value)
    is_sum = reduction.kind == "sum"
    start = "0" if is_sum else "-__builtin_inf()"
    row = f"row{number}"
    totals = f"totals{number}"

    def taking(total: str, term: str) -> str:
        return f"{total} += {term};" if is_sum else f"{total} = {term} > {total} ? {term} : {total};"

    def finishing(total: str) -> str:
        return f"{body.place(target)} = {in_memory(f'{total} / {reduction.divisor}', target.dtype)};"

    is_short = target.shape[-1] <= _SHORT_SUM or not is_sum
    along_row = _Pieces(
        before_row=f"{C_TYPES[working_type(reduction.value.dtype)] if is_short else 'double'} {row} = {start};",
        clause=f"reduction({'+' if is_sum else 'max'} : {row})",
        entry=taking(row, term),
    )
    if not scratch:
        return along_row._replace(after_row=finishing(row))

    kept = [size if stride else 1 for size, stride in zip(target.shape, target.strides, strict=True)]
    dense = [
        step if own else 0 for step, own in zip(Form.ordered(kept, target.dtype).strides, target.strides, strict=True)
    ]
    count = target.footprint
    copies = _copies(reduction, parts)
    place = index(dense)
    first, last = (f"{kept[0]} * {part} / {parts} * {dense[0]}" for part in ("part", "(part + 1)"))
    each_total = counting("i", first, last) if dense[0] else counting("i", 0, count)
    shared = f"({scratch} + part * {count if copies > 1 else 0})"
    # If the threads' totals lay side by side, their cache lines would be fetched back and forth between cores.
    if count <= _MOST_PRIVATE:
        declaration = f"alignas(64) double {totals}[{count}];"
        after_part = f"{each_total} {shared}[i] = {totals}[i];"
    else:
        declaration = f"double* __restrict {totals} = {shared};"
        after_part = ""
    others = " ".join(taking("total", f"{scratch}[{copy * count} + {place}]") for copy in range(1, copies))
    at_end = " ".join(counting(f"i{axis}", 0, size) for axis, size in enumerate(kept))
    at_end += f" {{ double total = {scratch}[{place}]; {others} {finishing('total')} }}"
    if target.strides[-1]:
        inner = _Pieces(entry=taking(f"{totals}[{place}]", term))
    else:
        inner = along_row._replace(after_row=taking(f"{totals}[{place}]", row))
    before_part = f"{declaration} {each_total} {totals}[i] = {start};"
    return inner._replace(before_part=before_part, after_part=after_part, at_end=at_end)


def _unrolled(loop: Loop) -> Loop:
    """Return the loop without its innermost axis, and with each output repeated for every entry along that axis."""
    shape = loop.shape[:-1]
    places = range(loop.shape[-1])

    def view_at(view: View, place: int) -> View:
        return view._replace(shape=shape, strides=view.strides[:-1], offset=view.offset + place * view.strides[-1])

    def value_at(value: Value, place: int) -> Value:
        return restrided(value, shape, lambda view: view_at(view, place))

    outputs: list[Store | Reduction] = []
    for own in loop.outputs:
        values = [value_at(own.value, place) for place in places]
        if isinstance(own, Reduction) and not own.target.strides[-1]:
            outputs.append(own._replace(target=view_at(own.target, 0), value=_combined(values, own.kind)))
        else:
            outputs += [own._replace(target=view_at(own.target, place), value=values[place]) for place in places]
    return loop._replace(outputs=tuple(outputs))


def _combined(values: Sequence[Value], kind: str) -> Value:
    if kind == "sum":
        return sum_of(values, working_type(values[0].dtype))
    first, *rest = values
    return Formula("larger({0}, {1})", first.shape, first.dtype, (first, _combined(rest, kind))) if rest else first
