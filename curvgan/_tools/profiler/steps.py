"""The profile of a plain function, such as a critic's step with a gradient penalty."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from curvgan._compiler.entry import CompiledFunction, compiler_of
from curvgan._compiler.ir.timing import Shares, switched_off
from curvgan._compiler.modules import compile_in_place
from curvgan._core.errors import CurvganError, first_line
from curvgan._core.types import Result
from curvgan._rules import fast_double_backward
from curvgan._tools.profiler import kernels
from curvgan._tools.profiler.attribution import STEP, Attribution, Span
from curvgan._tools.profiler.findings import WHOLE_STEP, diagnose
from curvgan._tools.profiler.machine import Yardstick
from curvgan._tools.profiler.records import Measurement
from curvgan._tools.profiler.report import AS_WRITTEN, StepProfile
from curvgan._tools.profiler.rounds import Budget
from curvgan._tools.profiler.rows import DIVIDED, fill_rows
from curvgan._tools.profiler.surroundings import Surroundings
from curvgan._tools.profiler.timeline import Timeline
from curvgan._tools.profiler.warming import warm_up
from curvgan._torch.patches import EachBackward, Uncompiled
from curvgan._torch.private.engine import in_backward
from curvgan._torch.private.trees import tensors_in, tree_map_only
from curvgan.measure import Clock, timed

if TYPE_CHECKING:
    from curvgan._compiler.invocation import Compiler

WAYS = AS_WRITTEN, "autograd", "fast", "compiled"


@dataclass
class _Way:
    """One way to run the step.

    Attributes:
        shares: The table for ``Stopwatch``, or ``None`` if no compiled code can run.
        compilers: The compilers that were made for this profile.
    """

    run: Measurement
    call: Callable[[], object]
    shares: Shares | None = None
    compilers: Sequence["Compiler"] = ()
    timelines: list[list[Span]] = field(default_factory=list)
    recordings: list[list[kernels.TimedOperator]] = field(default_factory=list)


def profile_step(
    step: Callable[..., object], batch: Sequence[object], ways: Sequence[Any] | None, budget: Budget
) -> StepProfile:
    for way in ways or ():
        if way not in WAYS:
            raise CurvganError(f"A step has no backend {way!r}. Choose among {', '.join(map(repr, WAYS))}.")
    return _StepSession(step, batch).profile(ways, budget)


class _StepSession:
    """Every call of the step starts from the same state, so all of them do the same work."""

    def __init__(self, step: Callable[..., object], batch: Sequence[object]) -> None:
        self._batch = batch
        self._surroundings = Surroundings(step, batch)
        self._step = partial(_with_a_penalty, step) if isinstance(step, nn.Module) else step
        self._subject = "One step"
        if isinstance(step, nn.Module):
            self._subject = f"One step of {type(step).__name__} with a penalty on its gradient"
        self._adds_backward = False
        self._advice = ""  # This says how the step was compiled for this profile.
        self._has_compiled_parts = self._watch_first_call()
        tensors = [own for own in (*self._surroundings.parameters, *tensors_in(batch)) if own.is_floating_point()]
        self._like = max(tensors, key=lambda own: not own.is_cpu, default=torch.zeros(()))

    def _watch_first_call(self) -> bool:
        """Call the step once to learn what it touches, and return whether parts of it are compiled."""
        has_finished = False

        def note(
            run: Callable[[], Result], _outputs: Sequence[Tensor], _seeds: Sequence[Tensor], creates_graph: bool
        ) -> Result:
            nonlocal has_finished
            has_finished |= not (creates_graph or in_backward())
            return run()

        watching = self._surroundings.watching()
        with self._one_call(), switched_off() as asked, Uncompiled(), watching, EachBackward(note):
            loss = _loss_in(self._step(*self._batch))
            if loss is not None and not has_finished:
                loss.backward()
                self._adds_backward = True
                self._subject = "One call, and the backward pass of the loss that it returns"
        return bool(asked)

    @contextmanager
    def _one_call(self) -> Iterator[None]:
        # A GPU's own backward thread would hide its work from the instruments.
        with self._surroundings.snapshot, torch.autograd.set_multithreading_enabled(False):
            yield

    def profile(self, wanted: Sequence[str] | None, budget: Budget) -> StepProfile:
        names = wanted or (AS_WRITTEN, "autograd" if self._has_compiled_parts else "compiled")
        ways = []
        for name in dict.fromkeys(names):
            try:
                ways.append(self._warmed(self._way(name)))
            except Exception as error:
                if wanted or not ways or isinstance(error, Warning):
                    raise
                ways[0].run.notes.append(f"The step could not be run with backend={name!r}: {first_line(error)}")
        yardstick = Yardstick(self._like.device, self._like.dtype)
        clock = Clock(self._like.device)
        watched = [(way, Attribution(self._surroundings.module_names(), clock, STEP, way.shares)) for way in ways]
        turns = [partial(self._take_turn, way, attribution, clock) for way, attribution in watched]
        budget.spend([yardstick.take_turn, *turns], [way.run.rounds_ms for way in ways])
        machine = yardstick.machine()
        trace = Timeline()
        for way, attribution in watched:
            run = way.run
            launched = kernels.fastest(way.recordings)
            trace.add(run.backend, {"step": way.timelines[-1]}, launched)
            fill_rows(run, WHOLE_STEP, way.timelines, launched, attribution.calls)
            run.findings = diagnose(run.layers, machine, backend=run.backend, total_ms=run.high_ms, subject=WHOLE_STEP)
        return StepProfile(self._subject, self._advice, machine, [way.run for way in ways], trace)

    def _way(self, name: str) -> _Way:
        run = Measurement(name)
        if name == AS_WRITTEN:
            return _Way(run, partial(self._call, self._step), {} if self._has_compiled_parts else None)
        if name != "compiled":
            rules = fast_double_backward if name == "fast" else nullcontext
            return _Way(run, partial(self._call_uncompiled, rules))
        return self._compiled_way(run)

    def _compiled_way(self, run: Measurement) -> _Way:
        """Compile the step as the manual advises: its game optimizers if it has any, else its networks, else the
        function itself.
        """
        methods = self._surroundings.methods
        networks = {name: own for name, own in self._surroundings.roots().items() if list(own.parameters())}
        if not methods and not networks:
            compiled = CompiledFunction(self._step, generate=True, strict=False)
            self._advice = "curvgan.compile on the step"
            return _Way(run, partial(self._call, compiled), {}, [compiled.compiler])
        self._advice = "optimizer.compile()" if methods else f"curvgan.compile on {', '.join(networks)}"
        owners: list[object] = [*methods] or [part for network in networks.values() for part in network.modules()]
        with self._one_call():
            for method in methods:
                method.compile()
            for network in () if methods else networks.values():
                compile_in_place(network, generate=True, strict=False)
            compiled_attributes = [dict(vars(owner)) for owner in owners]
            compilers = [compiler_of(own) for own in methods or networks.values()]

        def with_compiled_parts(*batch: object) -> object:
            """Call the step with the compiled parts in place.

            They are removed after each call, along with the step's other effects.
            """
            for owner, attributes in zip(owners, compiled_attributes, strict=True):
                vars(owner).update(attributes)
            return self._step(*batch)

        return _Way(run, partial(self._call, with_compiled_parts), {}, compilers)

    def _call(self, step: Callable[..., object]) -> object:
        result = step(*self._batch)
        if self._adds_backward and (loss := _loss_in(result)) is not None:
            loss.backward()
        # A graph would keep the step's own leaves alive, and their unread gradients would then count as used.
        return tree_map_only(Tensor, Tensor.detach, result)

    def _call_uncompiled(self, rules: Callable[[], AbstractContextManager[object]]) -> object:
        with switched_off(), rules():
            return self._call(self._step)

    def _timed(self, call: Callable[[], object]) -> float:
        with self._one_call():
            return timed(call, self._like.device)[1]

    def _warmed(self, way: _Way) -> _Way:
        def call() -> None:
            way.run.setup_ms += self._timed(way.call)

        if way.shares is None:
            call()
        elif not warm_up(call, way.shares):
            way.run.notes.append("No compiled code ran. curvgan.explain tells why.")
        way.run.notes += [DIVIDED] if way.shares else []
        way.run.notes += [str(own) for compiler in way.compilers for own in compiler.ledger.explanation().obstacles]
        return way

    def _take_turn(self, way: _Way, attribution: Attribution, clock: Clock) -> None:
        def watched(spans: list[Span]) -> object:
            attribution.calls.clear()
            with Uncompiled(), attribution.naming_optimizers():
                return attribution.forward(way.call, spans)

        way.run.add_round(self._timed(way.call))
        way.timelines.append([])
        with self._one_call():
            watched(way.timelines[-1])
        if way.shares is None and len(way.recordings) < kernels.RECORDINGS:
            with self._one_call():
                way.recordings.append(kernels.record(partial(watched, []), attribution, clock, (), is_step=True)[0])


def _loss_in(result: object) -> Tensor | None:
    """The scalar with a graph that a function returns, alone or first."""
    first = result[0] if isinstance(result, tuple | list) and result else result
    return first if isinstance(first, Tensor) and first.numel() == 1 and first.grad_fn is not None else None


def _with_a_penalty(module: nn.Module, *batch: object) -> None:
    """A step with R1. A network without real-valued inputs gets the penalty on its weights' gradient."""
    given = [
        own.detach().requires_grad_() if torch.is_tensor(own) and own.is_floating_point() else own for own in batch
    ]
    outputs = [own.sum() for own in tensors_in(module(*given)) if own.requires_grad]
    sources = [own for own in tensors_in(given) if own.requires_grad]
    sources = sources or [own for own in module.parameters() if own.requires_grad]
    if not outputs or not sources:
        raise CurvganError(
            f"{type(module).__name__} returned nothing that can be differentiated. Pass a function that takes the step."
        )
    gradients = torch.autograd.grad(outputs, sources, create_graph=True, materialize_grads=True)
    torch.stack([*outputs, *(gradient.square().sum() for gradient in gradients)]).sum().backward()
