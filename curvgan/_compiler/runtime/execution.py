"""One run of a graph. Its derivatives all refer to the same inputs, whatever has become of the user's tensors since."""

import copy
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from curvgan._compiler.eager.rehearsal import Rehearsal
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.custom_functions import are_current, as_recorded
from curvgan._compiler.ir.graph import Request, all_alike
from curvgan._compiler.ir.timing import STOPWATCH
from curvgan._compiler.runtime.compiled_graph import CompiledGraph
from curvgan._compiler.runtime.plan import Plan, PlanCall
from curvgan._compiler.runtime.steps import QueriesInEffect, Query
from curvgan._torch.intercept import is_user_watching_operators, unseen_by_the_user
from curvgan._torch.private.tensors import bare, version
from curvgan._torch.private.transforms import in_transform, is_batched
from curvgan._torch.switches.blocks import OutsideModes, PlainState

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: a {dtype} tensor "
    "of shape {shape} that a compiled function used. Change it after the backward pass, or out of place."
)
_PLAIN = frozenset([Tensor])
_NO_STEPS = QueriesInEffect()  # An execution shares this empty record until it has run.


class Execution:
    """One run of a graph, by a plan or else as a rehearsal. Neither writes into the inputs.

    Attributes:
        results: The values that the contract lists as results, once it has run.
        is_forgetful: Whether it is to hold only its inputs between backward passes, as a checkpoint does.
    """

    def __init__(
        self,
        compiled: CompiledGraph,
        inputs: Mapping[int, Tensor],
        layers: Sequence[Hashable] = (),
    ) -> None:
        self._layers = layers
        self.compiled = compiled
        contract = compiled.contract
        self._aliases = dict(zip(contract.inputs, bare(inputs.values()), strict=True))
        self._inputs = dict(self._aliases)  # Each input that may change is later replaced by a copy here.
        self._versions: list[int] = []  # These are in the order of the aliases.
        self._plan: Plan | None = None
        self._call: PlanCall | None = None
        self._rehearsal: Rehearsal | None = None
        self._in_call = _NO_STEPS
        self._in_rehearsal = _NO_STEPS
        self._asked: dict[Hashable, None] = {}
        self.results: dict[int, Tensor] = {}
        self.is_forgetful = False

    @property
    def is_planned(self) -> bool:
        return self._plan is not None

    def run_plan(self) -> bool:
        """Run the first phase of a plan. Return ``False`` if there is no plan that holds for these inputs."""
        compiled = self.compiled
        keys = (self._asked or compiled.last_asked) if compiled.options.on_demand else compiled.requests
        with PlainState(compiled.device):
            plan = compiled.plan(self._inputs, tuple(keys))
            call = None if plan is None else self._started(plan)
        if call is None:
            return False
        if not call.holds:
            del call
            return compiled.become_cautious() and self.run_plan()
        self._plan = plan
        self._call = call
        self._rehearsal = None
        self._in_call = QueriesInEffect()
        self.results = dict(zip(compiled.contract.results, call.results, strict=True))
        compiled.ledger.count_compiled_call()
        if plan is not None and (why := plan.why_uncaptured()):
            compiled.ledger.note(obstacles.UNCAPTURED.about("", why=why), compiled.place, is_eager=False)
        return True

    def rehearse(self, rehearsal: Rehearsal | None = None) -> None:
        """Run the graph eagerly, or take over a ``rehearsal`` that has made its calls on these very inputs."""
        self.copy_exposed()
        requests = [noted.request for noted in self.compiled.requests.values()]
        self._rehearsal = rehearsal or Rehearsal.of(self.compiled.graph, self.unchanged_inputs(), requests)
        self._in_rehearsal = QueriesInEffect()
        self.results = {number: self._rehearsal.values[number].detach() for number in self.compiled.contract.results}

    def output(self, number: int) -> Tensor:
        """Return a result in memory that the user's code may keep and change."""
        form = self.compiled.contract.results[number]
        found = self.results[number]
        plan = self._plan
        is_free = plan is not None and number not in plan.copied
        if is_free and found.stride() == form.strides:
            return found.detach()
        return form.filled(found)

    def seal(self, outputs: Mapping[int, Tensor]) -> None:
        """Call this once the graph's writes are made.

        From then on, a change to an input or to these outputs is noticed.
        """
        self._aliases |= outputs
        self._versions = list(map(version, self._aliases.values()))
        self.results = {}

    def forget(self) -> None:
        """Free everything but the inputs. The first derivative then runs the graph again."""
        self._call = None
        self._rehearsal = None
        self.is_forgetful = True

    def without_code(self) -> "Execution":
        """Return a copy that holds only the inputs, for results that may outlive the memory of a plan's call."""
        twin = copy.copy(self)
        vars(twin).update(_plan=None, _call=None, _rehearsal=None, _asked={}, _inputs=dict(self._inputs))
        return twin

    def require_unchanged(self, numbers: Iterable[int]) -> None:
        if list(map(version, self._aliases.values())) == self._versions:
            return
        versions = dict(zip(self._aliases, self._versions, strict=False))
        for number in numbers:
            if number in versions and version(alias := self._aliases[number]) != versions[number]:
                raise RuntimeError(_CHANGED.format(dtype=alias.dtype, shape=tuple(alias.shape)))

    def unchanged_inputs(self) -> Mapping[int, Tensor]:
        self.require_unchanged(number for number, tensor in self._inputs.items() if tensor is self._aliases[number])
        return self._inputs

    def derivative(self, request: Request, vectors: Sequence[Tensor], after: Sequence[Query] = ()) -> Sequence[Any]:
        """Answer a request. If it has no vectors, the results may be the very tensors that its last call gave."""
        return self.take(Query(request, vectors, after))

    def take(self, step: Query) -> Sequence[Any]:
        """Answer a step. Its results may lie in memory that later steps read, so they must not be changed."""
        compiled = self.compiled
        request = step.request
        vectors = step.vectors
        if compiled.functions and not are_current(compiled.functions):
            compiled.failure = obstacles.REBOUND
        is_plain = (
            _PLAIN.issuperset(map(type, vectors))
            and not (in_transform() or is_batched(*vectors) or is_user_watching_operators())
            and all(map(compiled.requests.__contains__, request.after))
            and compiled.failure is not obstacles.REBOUND
        )
        with PlainState(compiled.device):
            if is_plain and (self.is_planned_for(request.key) or self.compile_on_demand(request, vectors)):
                return self._planned_answer(step)
            with OutsideModes():
                found = request.work(self._rehearsed(step.after), vectors)
                self._in_rehearsal.note(step)
                if is_plain:
                    self.note(request, vectors)
        return found

    def rehearsal_in_this_thread(self, steps: Sequence[Query]) -> Rehearsal:
        """Return a rehearsal that belongs to this thread and has taken these steps."""
        if self._rehearsal is not None and self._rehearsal.thread != threading.get_ident():
            self._rehearsal = None
        with PlainState(self.compiled.device):
            return self._rehearsed(steps)

    def _rehearsed(self, steps: Sequence[Query]) -> Rehearsal:
        with as_recorded(self.compiled.functions), unseen_by_the_user():
            if self._rehearsal is None:
                self.rehearse()
                self.results = {}
            assert self._rehearsal is not None
            for step in self._in_rehearsal.missing(steps):
                step.request.work(self._rehearsal, step.vectors)
                self._in_rehearsal.note(step)
        return self._rehearsal

    def note(self, request: Request, vectors: Sequence[Tensor]) -> None:
        """Note a request that has been answered eagerly, so that the next plan holds it."""
        compiled = self.compiled
        if not compiled.note(request, vectors):
            return
        if vectors:
            order = [key for key, noted in compiled.requests.items() if noted.vectors]
            compiled.repeats |= any(key in self._asked for key in order[order.index(request.key) :])
        self._ask(request.key)

    def compile_on_demand(self, request: Request, vectors: Sequence[Tensor]) -> bool:
        """Try to get a plan that answers the request, and tell whether there is one.

        Only a product is worth the wait.
        """
        compiled = self.compiled
        may_wait = compiled.options.on_demand and bool(vectors) and compiled.is_worth_compiling()
        if not (may_wait and compiled.note(request, vectors)):
            return False
        for key in (*request.after, request.key):
            self._ask(key)
        self._plan = None
        self._call = None
        self._rehearsal = None
        self.unchanged_inputs()
        with OutsideModes():
            has_plan = self.run_plan()
        self.results = {}
        return has_plan

    def _ask(self, key: Hashable) -> None:
        self._asked[key] = None
        self.compiled.last_asked = self._asked

    def is_planned_for(self, key: Hashable) -> bool:
        return self._plan is not None and key in self._plan.signature.answers

    def _planned_answer(self, step: Query) -> Sequence[object]:
        assert self._plan is not None
        self._tell_layers()
        call = self._call
        due = [*self._in_call.missing(step.after), step] if step.after else [step]
        if call is None or call.is_spent_for(due):
            # The call has reused memory that is needed again, so the next plan must keep it.
            self.compiled.repeats |= call is not None
            call = self._plan.start(list(self.unchanged_inputs().values()))
            self._call = call
            self._in_call = QueriesInEffect()
            due = [*step.after, step]
        if len(due) > 2:
            due[:-1] = sorted(due[:-1], key=lambda own: call.plan.signature.answers[own.request.key].phase)
        for own in due:
            self._ask(own.request.key)
            if own is not step:
                self.require_unchanged(own.request.guarded)
            found = call.answer(own.request.key, list(map(Tensor.contiguous, map(Tensor.detach, own.vectors))))
            self._in_call.note(own)
        return found

    def _started(self, plan: Plan) -> PlanCall:
        due = self._uncopied({*self.compiled.contract.exposed, *plan.copied.intersection(self._inputs)})
        self._tell_layers()
        call = plan.start(list(self._inputs.values()), list(map(self.compiled.contract.positions.__getitem__, due)))
        self._inputs.update(zip(due, call.copies, strict=True))
        return call

    def _tell_layers(self) -> None:
        """Tell a profile which layers made the calls.

        One plan serves all modules that make the same calls, so only the execution knows that.
        """
        if (stopwatch := STOPWATCH.get()) is not None:
            stopwatch.layers = self._layers

    def copy_exposed(self) -> None:
        """Call this before any input may change. A plan or a rehearsal does so itself."""
        if due := self._uncopied(self.compiled.contract.exposed):
            self._inputs.update(zip(due, all_alike([self._inputs[number] for number in due]), strict=True))

    def copy_of(self, number: int) -> Tensor | None:
        """Return this execution's copy of an input, if it has one. Nothing ever writes into that."""
        return None if self._inputs[number] is self._aliases[number] else self._inputs[number]

    def _uncopied(self, numbers: Iterable[int]) -> list[int]:
        return [number for number in numbers if self._inputs[number] is self._aliases[number]]
