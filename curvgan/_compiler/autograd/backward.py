"""What happens when a backward pass reaches the nodes of a graph. ``nodes.py`` describes those."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._compiler.autograd.batched import batched_pullback
from curvgan._compiler.autograd.nodes import Arrival, Part, Ports, edge_to
from curvgan._compiler.capture.subclasses import override_in
from curvgan._compiler.eager.contract import extension_of, groups_behind
from curvgan._compiler.eager.rehearsal import BASE
from curvgan._compiler.ir.graph import alike
from curvgan._compiler.runtime.execution import Execution
from curvgan._compiler.runtime.pullbacks import Pullback, Question
from curvgan._compiler.runtime.steps import Query, with_all_before
from curvgan._core.errors import CurvganError
from curvgan._kernels.digest import Digest
from curvgan._torch.private.engine import (
    after_backward_pass,
    backward_pass_number,
    keeps_graph,
    reaches_every_leaf,
    set_node_number,
)
from curvgan._torch.private.hooks import future_hooks_of
from curvgan._torch.private.transforms import is_batched
from curvgan._torch.switches.blocks import OutsideModes
from curvgan._torch.undo.checksum import Checksum, Likeness

MOST_EXTENSIONS = 20  # At most this many extensions are differentiated in one sweep.
_MOST_SHARED = 1 << 18  # An extension is shared only if its seeds and results have at most this many entries.
_FREED = (
    "Trying to backward through the graph a second time. The first pass freed what the compiled function had saved. "
    "Specify retain_graph=True in that pass."
)
_STALE = (
    "Weights have changed between a compiled forward pass and its backward pass, as a fused optimizer or a write "
    "through .data changes them. The gradient would mix old and new weights. Take the backward pass before that "
    "change, or run the forward pass again after it."
)
_LOST_HOOK = (
    "A gradient penalty passes through a result of compiled code that has a hook, but that Python no longer holds. "
    "Keep a reference to that result until the penalty's gradient has been taken."
)


class Watch(NamedTuple):
    """An output and its hooks. The hooks are held separately, since they outlive their tensor."""

    tensor: weakref.ref[Tensor]
    hooks: Mapping[int, object]

    def is_watched(self) -> bool:
        """Whether user code may see this output's gradient.

        The engine does not tell which tensors ``autograd.grad`` names, so any that is still alive may be one.
        """
        tensor = self.tensor()
        return bool(self.hooks) or (tensor is not None and (tensor.retains_grad or not reaches_every_leaf()))


class _Weights(NamedTuple):
    """Inputs that the same outputs need for their gradients, with the checksum that they had in the forward pass."""

    numbers: Sequence[int]
    checksum: Digest | Checksum | Likeness


@dataclass
class _Seed:
    """The gradient that a port has received.

    Attributes:
        owed: The parts whose sources have yet to get their share of it.
        step: The first pullback that took it.
        number: The seed's number in that pullback.
    """

    part: Part
    vector: Tensor
    owed: set[Part]
    step: Query | None = None
    number: int | None = None


class _Sweep:
    """The state of one backward pass.

    Attributes:
        checked: The weights that it has found to be unchanged.
        sinks: The sinks that it has put off, with the numbers that they get back at its end.
    """

    def __init__(self) -> None:
        self.sinks: dict[Node, int] = {}
        self.checked: set[object] = set()
        self.is_complete = reaches_every_leaf()
        self.seeds: dict[int, _Seed] = {}
        self.stand_ins: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor | None] = {}
        self.freed: dict[Part, int] = {}

    def add(self, sources: Sequence[int], gradients: Sequence[Tensor | None]) -> None:
        if not self.gradients:
            self.gradients.update(zip(sources, gradients, strict=False))
            return
        for number, gradient in zip(sources, gradients, strict=False):
            if gradient is not None:
                earlier = self.gradients.get(number)
                self.gradients[number] = gradient if earlier is None else earlier + gradient


class Backward:
    """The state that the ports and sinks of one execution share. It does not refer back to them, to avoid a cycle.

    ``orphans`` are the sources whose gradient nobody can read. ``renewed`` has the ids of the weights that the
    forward pass changes itself. Another call before the backward pass may round those anew.
    """

    def __init__(
        self, execution: Execution, inputs: Mapping[int, Tensor], orphans: Set[int], renewed: Set[int]
    ) -> None:
        self.execution: Execution | None = execution
        self._compiled = execution.compiled
        self._orphans = orphans
        contract = execution.compiled.contract
        sources = dict(zip(contract.given_sources, map(inputs.__getitem__, contract.given_sources), strict=True))
        for number in (*contract.computed_sources, *execution.compiled.named_leaves):
            sources[number] = edge_to(sources[number], is_named=True)
        self.base = Part(BASE, contract.histories, sources)
        self._weights: list[_Weights] = []
        for numbers in contract.saved_weights:
            weights = list(map(inputs.__getitem__, numbers))
            if renewed and (changing := [weight for weight in weights if id(weight) in renewed]):
                self._weights.append(_Weights(numbers, Likeness(changing)))
                weights = [weight for weight in weights if id(weight) not in renewed]
            if weights:
                is_native = execution.compiled.options.generate and Digest.suits(weights)
                self._weights.append(_Weights(numbers, Digest(weights) if is_native else Checksum(weights)))
        # The engine has a thread for each device, and some outputs may lie on the host.
        self.lock = threading.RLock()
        self._known_extensions: dict[Question, weakref.ref[Part]] = {}
        self._watches: dict[int, Watch] = {}
        # Only the engine's callback holds a sweep. So it ends with its pass, also if that is interrupted.
        self._sweeps: dict[int, weakref.ref[_Sweep]] = {}

    def _extensions(self) -> dict[Question, Part]:
        """Return the extensions that are still alive."""
        return {question: part for question, held in self._known_extensions.items() if (part := held()) is not None}

    def watch(self, number: int, tensor: Tensor) -> None:
        self._watches[number] = Watch(weakref.ref(tensor), future_hooks_of(tensor))

    def receive(self, part: Part, number: int, gradient: Tensor | None, port: Arrival) -> list[Tensor | None]:
        """Take the gradient that has reached a port, and return the gradient for each of the port's feeders."""
        history = part.histories[number]
        sweep = self._sweep()
        port.put_off_sinks(sweep.sinks)
        if gradient is None:
            return [None] * len(history.feeders)
        if self.execution is None:
            raise RuntimeError(_FREED)
        if torch.is_grad_enabled():
            sweep.stand_ins |= zip((number, *history.feeders), port.stand_ins(), strict=True)
        vector = gradient if gradient.layout == torch.strided else gradient.to_dense()
        if type(vector) is not Tensor and not override_in(type(vector)):
            vector = Tensor.as_subclass(vector, Tensor)
        seed = _Seed(part, vector, {owner for owner in (*part.before, part) if owner.sources})
        stops = tuple(
            own for place, own in enumerate(history.feeders) if self._watches[own].is_watched() and port.reaches(place)
        )
        if not stops:
            # Another port of a shared extension has already received a gradient for this value.
            if (twin := sweep.seeds.get(number)) is not None:
                seed.vector = seed.vector + twin.vector
            sweep.seeds[number] = seed
            return [None] * len(history.feeders)
        at_stops = dict(zip(stops, self._pull({number: seed}, [*part.before, part], stops, sweep), strict=True))
        return [at_stops.get(feeder) for feeder in history.feeders]

    def _require_unchanged(self, seeds: Mapping[int, _Seed], sweep: _Sweep) -> None:
        """Raise if anything that these seeds' gradients read has changed since the forward pass."""
        assert self.execution is not None
        saved = set[int]().union(*[seed.part.histories[head].saved for head, seed in seeds.items()])
        self.execution.require_unchanged(saved)
        for numbers, checksum in self._weights:
            if checksum not in sweep.checked and not saved.isdisjoint(numbers):
                if not checksum.holds():
                    raise CurvganError(_STALE)
                sweep.checked.add(checksum)

    def hand_out(self, part: Part, numbers: Sequence[int]) -> list[Tensor | None]:
        """Return the gradients of these sources of the part, which a sink asks for.

        The sources of an extension are its seeds. Their gradients may come back to the graph's other ports, so they are
        handed out first, and alone.
        """
        sweep = self._sweep()
        due = {head: seed for head, seed in sorted(sweep.seeds.items()) if part in seed.owed}
        for head, seed in due.items():
            seed.owed.remove(part)
            if not seed.owed:
                del sweep.seeds[head]
        if due:
            self._pull(due, [part], (), sweep)
        return list(map(sweep.gradients.pop, numbers, repeat(None)))

    def _pull(
        self, seeds: Mapping[int, _Seed], owners: Sequence[Part], stops: tuple[int, ...], sweep: _Sweep
    ) -> Sequence[Tensor | None]:
        """Add to the gradients of the owners' sources that this pass wants, and return the gradients at the stops."""
        reached = set[int]().union(*[seed.part.histories[head].sources for head, seed in seeds.items()])
        wanted = set[int]().union(*[self._wanted(owner, sweep) for owner in owners])
        wrt = tuple(sorted(reached.intersection(wanted).difference(self._orphans)))
        if not wrt and not stops:
            return []
        self._require_unchanged(seeds, sweep)
        if torch.is_grad_enabled():
            with OutsideModes():
                found = self._extension(seeds, wrt, stops, sweep)
        else:
            found = self._last_derivative(seeds, wrt, stops, sweep)
        sweep.add(wrt, found)
        return found[len(wrt) :]

    def _wanted(self, owner: Part, sweep: _Sweep) -> Iterable[int]:
        if sweep.is_complete:
            return owner.sources
        named: set[int] = set()
        wanted = owner.wanted(named)
        self._compiled.named_leaves |= named
        return wanted

    def _last_derivative(
        self, seeds: Mapping[int, _Seed], wrt: tuple[int, ...], stops: tuple[int, ...], sweep: _Sweep
    ) -> Sequence[Tensor | None]:
        assert self.execution is not None
        steps = [step for seed in seeds.values() for step in (seed.part.step, seed.step) if step is not None]
        after = with_all_before(steps)
        self._compiled.first_backward = None
        question = Question(tuple(seeds), tuple(seed.number for seed in seeds.values()), wrt, stops)
        pullback = self._pullback(question, seeds, after, sweep)
        # A request without vectors would be answered together with the forward pass, so it always gets at least one.
        vectors = [seed.vector for seed in seeds.values() if seed.step is None] or [self._compiled.blank_vector]
        if stops or not any(seed.owed for seed in seeds.values()):
            gradients = self.execution.derivative(pullback.request, vectors, after)
            if self.execution.is_forgetful and not stops:
                self.execution.forget()
            return gradients
        step = Query(pullback.request, vectors, after)
        for seed, number in zip(seeds.values(), pullback.seeds, strict=True):
            seed.step = seed.step or step
            seed.number = number
        return [None if found is None else found.clone() for found in self.execution.take(step)]

    def _extension(
        self, seeds: Mapping[int, _Seed], wrt: tuple[int, ...], stops: tuple[int, ...], sweep: _Sweep
    ) -> Sequence[Tensor | None]:
        """Take a pullback that creates a graph. Its results get ports of their own."""
        assert self.execution is not None
        vectors = [seed.vector for seed in seeds.values()]
        before = _parts_behind(seeds)
        if is_batched(*vectors):
            return batched_pullback(self.execution, before, dict(zip(seeds, vectors, strict=True)), wrt, stops)
        extensions = self._extensions()
        if len(extensions) >= MOST_EXTENSIONS and len(extensions) >= len(before):
            return self._fork(before)._extension(seeds, wrt, stops, sweep)  # noqa: SLF001
        question = Question(tuple(seeds), (None,) * len(seeds), wrt, stops, tuple(v.requires_grad for v in vectors))
        while (part := extensions.get(question)) is not None and not _has_seeds(part, vectors):
            question = question._replace(occurrence=question.occurrence + 1)
        after = with_all_before(own.step for own in before if own.step is not None)
        pullback = self._pullback(question, seeds, after, sweep)
        if part is not None and part.results is not None:
            part.is_shared = True
            found = part.results
        else:
            step = Query(pullback.request, [alike(vector) for vector in vectors], after)
            if not pullback.is_known:
                # Otherwise `_new_part` would take the step again, when a Function's names may mean something else.
                self.execution.rehearsal_in_this_thread(after)
            found = self.execution.take(step)
            part = self._new_part(pullback, step, vectors, before)
            self._known_extensions[question] = weakref.ref(part)
            part.results = found if len(before) == 1 and _is_worth_sharing(part, vectors, found) else None

        ports = Ports(self, part, pullback.groups)
        results: list[Tensor | None] = []
        for number, values in zip(pullback.results, found, strict=True):
            result = None if values is None else pullback.forms[number].filled(values)
            if result is not None and number in part.histories:
                result = ports.port(number, result, [self._stand_in(n, sweep) for n in part.histories[number].feeders])
            results.append(result)
        return results

    def _stand_in(self, number: int, sweep: _Sweep) -> Tensor:
        """Return a tensor with the history of an output that feeds an extension.

        The pass has met all of them but those that share an operator with one that it has met, as an LSTM's cell does.
        """
        if number in sweep.stand_ins:
            return sweep.stand_ins[number]
        watch = self._watches[number]
        if (output := watch.tensor()) is not None:
            return output
        if watch.hooks:
            raise CurvganError(_LOST_HOOK)
        return self._compiled.blank_vector

    def _new_part(self, pullback: Pullback, step: Query, seeds: Sequence[Tensor], before: Sequence[Part]) -> Part:
        assert self.execution is not None
        if not pullback.is_known:
            rehearsal = self.execution.rehearsal_in_this_thread([*step.after, step])
            pullback.forms, pullback.histories = extension_of(self._compiled.contract, rehearsal, pullback.results)
            pullback.groups = groups_behind(pullback.histories)
            pullback.is_known = True
        sources = {
            n: edge_to(seed, is_named=True)
            for n, seed in zip(pullback.seeds, seeds, strict=True)
            if n in pullback.sources
        }
        return Part(pullback.results[0], pullback.histories, sources, before, step)

    def _fork(self, kept: Sequence[Part]) -> Backward:
        """Return a copy with sweeps of its own, which knows only the ``kept`` extensions and can reuse the others'
        names.
        """
        fork = copy.copy(self)
        extensions = {question: held for question, held in self._known_extensions.items() if held() in kept}
        vars(fork).update(_known_extensions=extensions, _sweeps={})
        return fork

    def _pullback(
        self, question: Question, seeds: Mapping[int, _Seed], after: Sequence[Query], sweep: _Sweep
    ) -> Pullback:
        """Return the pullback for a question.

        As in plain autograd, raise if an earlier pass has freed what it needs.
        """
        if (pullback := self._compiled.pullbacks.known(question)) is None:
            histories = [seed.part.histories[head] for head, seed in seeds.items()]
            pullback = self._compiled.pullbacks.new(question, histories, [step.request.key for step in after])
        for part in _parts_behind(seeds):
            passed = pullback.passed.get(part.name, 0)
            if part.freed & passed and not part.is_shared:
                raise RuntimeError(_FREED)
            if not keeps_graph():
                sweep.freed[part] = sweep.freed.get(part, 0) | passed
        return pullback

    def _sweep(self) -> _Sweep:
        held = self._sweeps.get(number := backward_pass_number())
        if held is None or (sweep := held()) is None:
            sweep = _Sweep()
            self._sweeps[number] = weakref.ref(sweep)
            after_backward_pass(partial(self._end_sweep, number, sweep))
        return sweep

    def _end_sweep(self, number: int, sweep: _Sweep) -> None:
        """Let go of the memory that a plain backward pass would have freed."""
        self._sweeps.pop(number, None)
        for sink, own_number in sweep.sinks.items():
            set_node_number(sink, own_number)
        for part, nodes in sweep.freed.items():
            part.freed |= nodes
        if self.execution is not None and sweep.freed and _is_spent(self.base):
            parts = self.base, *self._extensions().values()
            is_over = all(map(_is_spent, parts)) and (sweep.is_complete or all(map(_is_exhausted, parts)))
            self.execution = None if is_over else self.execution.without_code()
            if is_over:
                self._weights = []
                for part in parts:
                    part.finish()


def _parts_behind(seeds: Mapping[int, _Seed]) -> list[Part]:
    return list({part: None for seed in seeds.values() for part in (*seed.part.before, seed.part)})


def _is_worth_sharing(part: Part, seeds: Sequence[Tensor], results: Sequence[Tensor | None]) -> bool:
    """Whether to keep an extension for a later pass with equal seeds, as ``grad(u, x)`` and ``grad(u, t)`` have.

    On a GPU, comparing the seeds would wait for the device.
    """
    tensors = [*seeds, *(result for result in results if result is not None)]
    return not part.sources and all(t.is_cpu for t in tensors) and sum(t.numel() for t in tensors) <= _MOST_SHARED


def _has_seeds(part: Part, seeds: Sequence[Tensor]) -> bool:
    return part.results is not None and part.step is not None and all(map(torch.equal, part.step.vectors, seeds))


def _is_spent(part: Part) -> bool:
    """Whether so much has been freed that no complete backward pass can start from any of the part's results."""
    return all(history.nodes.get(part.name, 0) & part.freed for history in part.histories.values())


def _is_exhausted(part: Part) -> bool:
    """Whether no backward pass is left either that asks for only some of the sources."""
    return all(
        any(nodes & owner.freed for owner in (*part.before, part) if (nodes := on_the_way.get(owner.name)))
        for history in part.histories.values()
        for on_the_way in history.nodes_by_source
    )
