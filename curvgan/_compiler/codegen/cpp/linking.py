"""Joins instructions into C++ functions, and makes the program that calls them."""

from collections.abc import Container, Sequence
from importlib.resources import files
from typing import Any

from torch import fx

from curvgan._compiler.codegen.cpp.fusing import optimised
from curvgan._compiler.codegen.cpp.instructions import (
    End,
    Instruction,
    KernelCall,
    Loop,
    OperatorCall,
    Routine,
    arguments_in,
)
from curvgan._compiler.codegen.cpp.loops import routine_of
from curvgan._compiler.codegen.cpp.lowering import Lowering
from curvgan._compiler.codegen.cpp.memory import Memory
from curvgan._compiler.codegen.cpp.operators.products import build_kernels_for
from curvgan._compiler.codegen.cpp.ordering import postponed
from curvgan._compiler.codegen.cpp.program import CLOCK, KEPT, SCRATCH, Operation, PhaseCode, Program, Segment, Window
from curvgan._compiler.codegen.cpp.values import C_TYPES, Buffer, View
from curvgan._compiler.ir.phases import Phase
from curvgan._compiler.ir.timing import Workload
from curvgan._core.text import shape
from curvgan._kernels.native import Library

_LEAST_IN_A_FILE = 6000  # This many characters of loops take longer to build than a compiler takes to start.
_MOST_FILES = 8
_LOOP_HEAD = '__attribute__((noinline, visibility("hidden"))) void'
_MOST_NAMES = 3  # A profile names at most this many of the operators in one loop.


def program_of(module: fx.GraphModule, phases: Sequence[Phase], *, repeats: bool = False) -> Program:
    """Generate a trace's program.

    Without ``repeats``, each phase runs at most once and in order, so it may reuse the memory of those before it.
    """
    build_kernels_for(module.graph)
    lowering = Lowering(module, phases, repeats)
    ordered = postponed(optimised(lowering.instructions))
    instructions = [routine_of(own) if isinstance(own, Loop) else own for own in ordered]
    linker = _Linker(instructions, repeats)
    return Program(
        linker.sources(), linker.kept, linker.size, list(linker.kernels), lowering.constants, linker.phases, repeats
    )


class _Linker:
    """Writes the C++ functions.

    Each takes a table of addresses, which holds the arena's two parts, a clock, each tensor, and then our kernels.
    """

    def __init__(self, instructions: Sequence[Instruction], repeats: bool) -> None:
        self._memory = Memory(instructions, repeats)
        given = [
            view.buffer for instruction in instructions if isinstance(instruction, End) for view in instruction.given
        ]
        tensors = dict.fromkeys([*given, *(own for own in self._memory.lives if own.form)])
        self._slots = {buffer: slot for slot, buffer in enumerate(tensors, CLOCK + 1)}
        self._made = set(given)
        self._loops: dict[str, str] = {}
        self._functions: list[str] = []
        self.size = len(tensors) + CLOCK + 1
        self.kernels: dict[tuple[Library, str], int] = {}
        self.phases: list[PhaseCode] = []
        self.kept = self._memory.kept
        parts: list[Segment | Operation] = []
        pending: dict[int, Any] = {}
        touched: set[int] = set()
        for number, instruction in enumerate(instructions):
            touched.update(self._place(view)[0] for view in arguments_in(instruction))
            if isinstance(instruction, Routine | KernelCall):
                pending[number] = instruction
                continue
            parts += self._segment(pending, number - isinstance(instruction, OperatorCall))
            pending = {}
            if isinstance(instruction, OperatorCall):
                parts.append(self._operation(number, instruction))
            elif isinstance(instruction, End):
                inputs = [(self._slots[view.buffer], view.form) for view in instruction.given]
                results = [*map(self._window, instruction.reads)]
                scratch = self._memory.scratch[len(self.phases)]
                self.phases.append(PhaseCode(inputs, parts, results, self._freed([number]), scratch, touched))
                parts = []
                touched = set()

    def sources(self) -> list[str]:
        """Return the C++ as files that can be built side by side. The last holds the functions that call the loops."""
        heads = {code: f"{_LOOP_HEAD} {name}" for code, name in self._loops.items()}
        pieces = [head + code for code, head in heads.items()]
        count = min(sum(map(len, pieces)) // _LEAST_IN_A_FILE, _MOST_FILES) or 1
        count -= count % 2 if count > 1 else 0  # Processors have an even number of cores.
        parts = [pieces[start::count] for start in range(count)]
        parts[-1] += [f"{head}{code.partition(' {')[0]};" for code, head in heads.items()] + self._functions
        header = files(__package__).joinpath("functions.h").read_text("utf-8")
        return ["\n".join([header, *part]) for part in parts]

    def _segment(self, instructions: dict[int, Routine | KernelCall], last: int) -> list[Segment]:
        """Join a run of instructions into one C++ function. An empty tensor is made too, though nothing writes it."""
        due = [own for own in self._slots if own not in self._made and self._memory.lives[own][0] <= last]
        self._made.update(due)
        fresh: Any = [(self._slots[buffer], buffer.form) for buffer in due]
        if not instructions:
            return [Segment(None, fresh, [], [])] if fresh else []
        name = f"segment{len(self._functions)}"
        head = f'extern "C" void {name}(char** at) {{ int64_t* clock = (int64_t*)at[{CLOCK}]; lap(clock);'
        statements = (f"{self._statement(own)} lap(clock);" for own in instructions.values())
        self._functions.append("\n".join([head, *statements, "}"]))
        return [Segment(name, fresh, self._freed(instructions), [*map(_work_of, instructions.values())])]

    def _statement(self, instruction: Routine | KernelCall) -> str:
        pointers = ", ".join(map(self._pointer, arguments_in(instruction)))
        if isinstance(instruction, Routine):
            return f"{self._loops.setdefault(instruction.code, f'loop{len(self._loops)}')}({pointers});"
        slot = self.size + self.kernels.setdefault((instruction.library, instruction.symbol), len(self.kernels))
        fields = ", ".join(map(str, instruction.fields))
        return f"{{ static const int64_t fields[] = {{{fields}}}; ((Kernel)at[{slot}])(fields, {pointers}); }}"

    def _operation(self, number: int, call: OperatorCall) -> Operation:
        def windows(value: object) -> Any:
            if isinstance(value, View):
                return self._window(value)
            return [windows(entry) for entry in value] if isinstance(value, list | tuple) else value

        results = [(place, self._slots[view.buffer], view.form) for place, view in enumerate(call.results) if view]
        self._made.update(view.buffer for view in call.results if view)
        kwargs = {name: windows(value) for name, value in call.kwargs.items()}
        return Operation(call.operator, windows(call.args), kwargs, results, self._freed([number]), _work_of(call))

    def _freed(self, numbers: Container[int]) -> list[int]:
        return [self._slots[own] for own, (_, last) in self._memory.lives.items() if own.form and last in numbers]

    def _place(self, view: View) -> tuple[int, int]:
        """Return the view's slot in the table of addresses, and its first entry's distance from that address."""
        home: Buffer = self._memory.home(view.buffer)
        if home.form is None:
            offset = self._memory.offsets[home]
            slot, offset = (KEPT, offset) if offset < self.kept else (SCRATCH, offset - self.kept)
            return slot, offset // view.dtype.itemsize + view.offset
        return self._slots[home], view.offset

    def _pointer(self, view: View) -> str:
        slot, offset = self._place(view)
        return f"({C_TYPES[view.dtype]}*)at[{slot}] + {offset}"

    def _window(self, view: View) -> Window:
        slot, offset = self._place(view)
        is_all = not offset and view.form == self._memory.home(view.buffer).form
        return Window(slot, None if is_all else view.form, offset)


def _work_of(instruction: Routine | KernelCall | OperatorCall) -> Workload:
    views = [*instruction.reads, *instruction.writes]
    traffic = sum(view.footprint * view.dtype.itemsize for view in views)
    if isinstance(instruction, KernelCall):
        return Workload("kernel", instruction.title, instruction.flops, traffic, instruction.origin.sources[:1])
    if isinstance(instruction, OperatorCall):
        return Workload("pytorch", instruction.title, instruction.flops, traffic, instruction.origin.sources[:1])
    names = list(dict.fromkeys(origin.operator for origin in instruction.origins))
    sources = tuple(dict.fromkeys(source for origin in instruction.origins for source in origin.sources))
    listed = "+".join(names[:_MOST_NAMES]) + "+..." * (len(names) > _MOST_NAMES)
    return Workload("loop", f"{listed} {shape(max(views, key=lambda view: view.footprint).shape)}", 0, traffic, sources)
