"""One call of a loss's graph. Its derivatives all refer to the same draws and the same buffers.

A graph runs eagerly until it has shown which derivatives are asked of it. So it is traced once, with all of them, and
one that is never used again costs no trace.
"""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from curvgan._backends.compiled import tracing
from curvgan._backends.compiled.passes import (
    WRITES_A_PARAMETER,
    Passes,
    Request,
    UntraceableError,
)
from curvgan._backends.compiled.plans import Graph, Plan
from curvgan._backends.compiled.reuse import generated_plan
from curvgan._evaluation.state import Snapshot
from curvgan._settings import PlainState, kernel_choices


class Session(Protocol):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    reach: tuple[tuple[int, ...], ...]  # for each output, the inputs that it depends on
    dtypes: set[torch.dtype]
    copied: Collection[int]  # the inputs that may change before a derivative is taken

    def derivative(self, request: Request, vectors: Sequence[Tensor]) -> Sequence[Any]: ...


def session_of(graph: Graph, inputs: Sequence[Any], snapshot: Snapshot | None) -> Session:
    if graph.obstacle:
        raise UntraceableError(graph.obstacle)
    kind = graph.device.type
    cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    try:
        return (_Planned if graph.requests else _Rehearsal)(graph, inputs, cast, snapshot)
    except (UntraceableError, Warning, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the eager run then raises whatever is the user's to see
        raise UntraceableError(f"tracing it failed with {type(error).__name__}: {error}") from error


def _as_leaves(values: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [value.detach().requires_grad_(given.requires_grad) for value, given in zip(values, inputs, strict=True)]


class _Rehearsal(Session):
    _last = -1

    def __init__(
        self, graph: Graph, inputs: Sequence[Tensor], cast: torch.dtype | None, snapshot: Snapshot | None
    ) -> None:
        self.inputs, self._graph, self._device = inputs, graph, graph.device
        leaves, start = _as_leaves(inputs, inputs), (snapshot or Snapshot()).nested()
        start.keep(leaf for leaf in leaves if not leaf.requires_grad)
        try:
            with PlainState(self._device):
                self._passes = Passes(graph.module, leaves, cast, start, twice=True)
            if any(leaf.requires_grad and start.holds(leaf) for leaf in leaves):
                raise UntraceableError(WRITES_A_PARAMETER)
        except BaseException:
            start.restore()
            raise
        self.outputs, self.reach, self.dtypes = self._passes.outputs, self._passes.reach, self._passes.dtypes
        # Its own graph checks those.
        self.copied = {place for place, leaf in enumerate(leaves) if not leaf.requires_grad}

    def derivative(self, request: Request, vectors: Sequence[Tensor]) -> Sequence[Any]:
        with PlainState(self._device):
            found = request.work(self._passes, vectors)
        self._graph.note(request, vectors)
        if vectors:
            self._graph.repeats |= (place := list(self._graph.requests).index(request.key)) <= self._last
            self._last = place
        return found


class _Planned(Session):
    def __init__(
        self, graph: Graph, inputs: Sequence[Tensor], cast: torch.dtype | None, snapshot: Snapshot | None
    ) -> None:
        self.inputs, self._graph, self._cast, self._values = inputs, graph, cast, [*map(Tensor.detach, inputs)]
        self._device, plan = graph.device, graph.plans.get(kernel_choices())
        if plan is None or not plan.is_final or graph.repeats > plan.code.repeats:
            plan = self._new_plan(graph.generate)
        self._draws = [draw() for draw in plan.draws]
        for place in plan.written:
            self._values[place] = tracing.alike(self._values[place])
        self._start(plan)
        self.outputs, (holds, *new) = (
            self._run.first[: plan.count],
            self._run.first[plan.count :][: 1 + len(plan.written)],
        )
        if plan.assumes and not holds:
            raise UntraceableError("a root is zero or a sigmoid has saturated, step after step", is_passing=True)
        if snapshot is not None:
            snapshot.keep(inputs[place] for place in plan.written)
        for place, value in zip(plan.written, new, strict=True):
            inputs[place].data.copy_(value)
        self.reach, self.dtypes, self.copied = plan.reach, plan.dtypes, plan.written

    def _new_plan(self, generate: bool) -> Plan:
        arguments = self._graph, _as_leaves(self._values, self.inputs), self._cast
        plan = generated_plan(*arguments) if generate else Plan(*arguments, generate=False)
        self._graph.plans[kernel_choices()] = plan
        return plan

    def _start(self, plan: Plan) -> None:
        with PlainState(self._device):
            self._plan, self._run = plan, plan.code.start([*self._values, *self._draws])

    def derivative(self, request: Request, vectors: Sequence[Tensor]) -> Sequence[Any]:
        key = request.key
        if key not in self._plan.places:  # code is generated at the next call, since more may be asked in this one
            self._graph.note(request, vectors)
            try:
                plan = self._graph.plans.get(kernel_choices())
                self._start(plan if plan is not None and key in plan.places else self._new_plan(generate=False))
            except BaseException:
                del self._graph.requests[key]
                raise
        phase, taken = self._plan.places[key]
        if phase and self._run.is_spent_for(phase):  # the next call's code keeps its memory
            self._graph.repeats = True
            self._start(self._plan)
        results: Sequence[Tensor] = self._run.first[taken]
        if phase:
            with PlainState(self._device):
                results = self._run(phase, [vector.detach().contiguous() for vector in vectors])
        tensors = iter(results)
        return [next(tensors) if value is ... else value for value in self._plan.forms[key]]
