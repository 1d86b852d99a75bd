"""A graph and its requests as code: the passes, and then a code generator."""

import logging
import os
import sys
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp.linking import program_of
from curvgan._compiler.codegen.cpp.lowering import is_supported
from curvgan._compiler.codegen.cpp.program import Program, ProgramCall
from curvgan._compiler.ir.graph import with_copies
from curvgan._compiler.passes import run_passes
from curvgan._compiler.passes.trace import Job, Signature, TracedGraph
from curvgan._compiler.runtime.split_code import SplitCall, SplitCode
from curvgan._compiler.runtime.steps import Query
from curvgan._core.errors import NoMachineCodeWarning, first_line, warn
from curvgan._kernels.toolchain import BuildError, builds_here

SHOW_STAGES = "CURVGAN_SHOW_STAGES"
# Tracing and code generation change settings of the whole process, so only one thread compiles at a time.
COMPILING = threading.RLock()

_log = logging.getLogger("curvgan")


class Target(NamedTuple):
    """What kind of code is wanted.

    Attributes:
        generate: Whether machine code is wanted, or only a trace.
        repeats: Whether later phases may run again, or out of order. Otherwise each reuses the memory of those before.
    """

    generate: bool
    repeats: bool


@dataclass
class Plan:
    """The code for a graph and its requests.

    ``copied`` are the inputs and results that a later phase reads, and that the user's code may change before then.
    """

    code: Program | SplitCode
    signature: Signature
    copied: frozenset[int]

    def why_uncaptured(self) -> str | None:
        """Say why some of the code runs without the CUDA graph that it should have."""
        return self.code.why_uncaptured() if isinstance(self.code, SplitCode) else None

    def start(self, inputs: Sequence[Tensor], copied: Sequence[int] = ()) -> "PlanCall":
        """Run the first phase, on copies of the inputs at these positions."""
        if isinstance(self.code, SplitCode):
            call = SplitCall(self.code, inputs, copied)
            return PlanCall(self, call, call.copies)
        inputs, copies = with_copies(inputs, copied) if copied else (inputs, [])
        return PlanCall(self, self.code.start(inputs), copies)


class PlanCall:
    """One call of a plan, whose first phase has run. ``copies`` are those that it was asked to make."""

    def __init__(self, plan: Plan, call: ProgramCall | SplitCall, copies: Sequence[Tensor]) -> None:
        self.plan = plan
        self.copies = copies
        self._call = call
        self.results = call.first[: plan.signature.results]
        self.holds = not plan.signature.assumes or bool(call.first[plan.signature.results])

    def is_spent_for(self, steps: Sequence[Query]) -> bool:
        """Whether one of these steps needs memory that the call has reused."""
        for step in steps:
            if (phase := self.plan.signature.answers[step.request.key].phase) and self._call.is_spent_for(phase):
                return True
        return False

    def answer(self, key: Hashable, vectors: Sequence[Tensor]) -> list[object]:
        answer = self.plan.signature.answers[key]
        tensors = (self._call(answer.phase, vectors) if answer.phase else self._call.first)[answer.part]
        if len(tensors) == len(answer.form):
            return [*tensors]
        remaining = iter(tensors)
        return [next(remaining) if value is ... else value for value in answer.form]


def shows_stages() -> bool:
    return os.environ.get(SHOW_STAGES, "0") not in ("", "0")


def _show(stage: str, content: object) -> None:
    if shows_stages():
        print(f"\n===== {stage} =====\n{content}", file=sys.stderr)


def build_plan(job: Job, target: Target) -> Plan:
    with COMPILING:
        _log.warning(
            "curvgan: tracing a graph of %d calls, with %d derivatives.", len(job.graph.calls), len(job.examples)
        )
        _show("capture", job.graph)
        _show("contract", job.contract)
        trace = run_passes(job, _show)
        if target.generate:
            _log.warning("curvgan: compiling it; later calls and processes reuse the code.")
        code = _code_for(trace, target, len(job.contract.writes))
    if isinstance(code, Program):
        _show("code", code.source)
    return Plan(code, trace.signature, _unguarded_rereads(job, code, trace.signature))


def _unguarded_rereads(job: Job, code: Program | SplitCode, signature: Signature) -> frozenset[int]:
    contract = job.contract
    found: set[int] = set()
    for request, vectors, _ in job.examples:
        if vectors:
            rereads = code.rereads(signature.answers[request.key].phase)
            read = {number for position, number in enumerate(contract.inputs) if position in rereads.inputs}
            read |= {number for position, number in enumerate(contract.results) if position in rereads.results}
            found |= read - request.guarded - contract.guarded
    return frozenset(found)


def _code_for(trace: TracedGraph, target: Target, writes: int) -> Program | SplitCode:
    # The new values of written inputs go straight back into those, so they need no copies of their own.
    lent = range(trace.signature.results - writes, trace.signature.results)
    if target.generate:
        is_ours = builds_here() and is_supported(trace.module.graph)
        try:
            if is_ours:
                return program_of(trace.module, trace.phases, repeats=target.repeats)
            return SplitCode(trace, lent, generate=True)
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            _log.info("curvgan: the code generator failed.", exc_info=True)
            cause = _cause(error, is_ours)
            warn(f"No machine code could be generated, so the trace runs without it. {cause}", NoMachineCodeWarning)
    return SplitCode(trace, lent, generate=False)


def _cause(error: Exception, is_ours: bool) -> str:
    if isinstance(error, BuildError):
        return str(error)
    told = f"{type(error).__name__}: {first_line(error)}\nThe `curvgan` logger has the details at the level INFO."
    if is_ours:
        return f"Please report this as a bug. curvgan's code generator raised {told}"
    on_a_cpu = "a C++ compiler" if builds_here() else "Microsoft's C++ compiler `cl` on the PATH"
    return (
        f"Here PyTorch's Inductor generates it, which needs Triton on a GPU and {on_a_cpu} on a CPU. It raised {told}"
    )
