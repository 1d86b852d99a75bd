"""The two uses of a loss that is compiled with its forward pass: a backend for steps, and ``curvgan.compile``."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._backends.compiled.front_end import FrontEnd
from curvgan._backends.compiled.passes import Passes, Request, UntraceableError
from curvgan._backends.compiled.sessions import Session
from curvgan._backends.protocol import Backend, Derivatives, Fusing, Work
from curvgan._errors import CurvganError, UnsupportedError, first_line
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Snapshot
from curvgan._layout import Pieces
from curvgan._rules.pruning import apply, wanted
from curvgan._rules.routing import Rules
from curvgan._torch_internals import compiler_stance, hooks_of, in_transform, keeps_graph, load_dynamo


class TracedLosses:
    """A way to run a backend's evaluations. The calls of the loss go through ``call``."""

    def __init__(self, generate: bool) -> None:
        self._sessions: list[Session] | None = None  # while the front end is to be used
        self._snapshot: Snapshot | None = None
        self.generates = generate
        self._front_ends: dict[tuple[str, ...], FrontEnd] = {}  # by turn, so that none computes another's gradients

    def _keep(self, session: Session) -> Sequence[Tensor]:
        assert self._sessions is not None
        if any(map(attrgetter("grad_fn"), session.inputs)) or any(map(hooks_of, session.inputs)):
            raise UntraceableError("it takes a tensor that has a hook, or that was computed with a graph outside it")
        self._sessions.append(session)
        return session.outputs

    @property
    def is_given_up(self) -> bool:
        return any(front_end.is_given_up for front_end in self._front_ends.values())

    def call(self, turn: tuple[str, ...], part: Any) -> Any:
        if self._sessions is None:
            return part()
        if turn not in self._front_ends:
            self._front_ends[turn] = FrontEnd(self.generates, self._keep)
        return self._front_ends[turn](part.func, part.args, part.keywords, self._snapshot)

    def backend(self, otherwise: Backend, before_eager: Callable[[], None]) -> Backend:
        return Backend(otherwise.name, otherwise.rules, partial(self._run, otherwise, before_eager))

    def _run(
        self, otherwise: Backend, before_eager: Callable[[], None], evaluation: Evaluation, rules: Rules
    ) -> Derivatives | Fusing:
        sessions, self._snapshot = list[Session](), evaluation.snapshot
        self._sessions = sessions
        try:
            if not self.is_given_up:
                evaluation.run_unwatched()
                if len(sessions) == 1:
                    return _fusing(sessions[0], evaluation)
        except UntraceableError:
            pass
        finally:
            self._sessions = self._snapshot = None
        evaluation.rewind()
        before_eager()
        return otherwise.run(evaluation, rules)


def _fusing(session: Session, evaluation: Evaluation) -> Fusing:
    indices = dict(zip(map(id, evaluation.parameters), count()))
    places = {output.data_ptr(): place for place, output in enumerate(session.outputs) if output.numel() == 1}
    outputs = tuple(places.get(loss.data_ptr()) for loss in evaluation.losses)
    if any(place is None and loss.requires_grad for place, loss in zip(outputs, evaluation.losses, strict=True)):
        raise UntraceableError("it returns a tensor that it did not compute")
    wiring = _wiring(tuple(map(indices.get, map(id, session.inputs))), outputs, session.reach)
    evaluation.reach, evaluation.dtypes = wiring.reach, session.dtypes

    def run(work: Work, tensors: Sequence[Tensor]) -> Sequence[Any]:
        request = Request((work.key, wiring.key), partial(wiring.run, work), wiring.losses if tensors else ())
        return derivative(session, request, tensors)

    return Fusing(run)


class _Wiring:
    """Which of a graph's inputs are the parameters, and which of its outputs the losses."""

    def __init__(self, indices: Sequence[int | None], outputs: Sequence[int | None], reach: Sequence[Sequence[int]]):
        self.key, self.output = repr((indices, outputs)), outputs
        self.index = {place: index for place, index in enumerate(indices) if index is not None}
        self.place = {index: place for place, index in self.index.items()}
        reached = [() if output is None else tuple(p for p in reach[output] if p in self.index) for output in outputs]
        self.reach = [{self.index[place] for place in places} for places in reached]
        self.losses = [(o, places) for o, places in zip(outputs, reached, strict=True) if o is not None and places]

    def run(self, work: Work, passes: Passes, tensors: Sequence[Tensor]) -> list[Any]:
        return work(_Wired(passes, self), tensors)


_wiring = lru_cache(64)(_Wiring)


class _Wired:
    def __init__(self, passes: Passes, wiring: _Wiring) -> None:
        self._passes, self._wiring = passes, wiring

    def _places(self, losses: Collection[int], indices: Iterable[int]) -> list[int]:
        reach = set[int]().union(*(self._wiring.reach[loss] for loss in losses))
        return [self._wiring.place[index] for index in indices if index in reach]

    def _by_index(self, pieces: Pieces) -> Pieces:
        return {self._wiring.index[place]: piece for place, piece in pieces.items()}

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        places, output = self._places([loss], wrt), self._wiring.output[loss]
        return self._by_index(self._passes.gradient(output, places)) if places and output is not None else {}

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.gradient(loss, columns)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        seeds: dict[Any, Pieces] = {}
        for loss, vector in vectors.items():
            for place in self._places([loss], vector):
                own, piece = seeds.setdefault(self._wiring.output[loss], {}), vector[self._wiring.index[place]]
                own[place] = own[place] + piece if place in own else piece  # two players may share one loss
        rows = self._places(vectors, wrt)
        return self._by_index(self._passes.hessian_product(seeds, rows)) if seeds and rows else {}


def derivative(session: Session, request: Request, vectors: Sequence[Tensor]) -> Sequence[Any]:
    try:
        return session.derivative(request, vectors)
    except (CurvganError, Warning, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"A derivative of this loss cannot be traced ({first_line(error)}). Leave out compile()."
        ) from error


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, session: Session, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Saved for autograd's own checks: of changes in place, and of a second pass through a freed graph.
        ctx.save_for_backward(*(t for place, t in enumerate(inputs) if place not in session.copied))
        outputs, ctx.session = [output.clone() for output in session.outputs], session
        ctx.mark_non_differentiable(*(t for t, reach in zip(outputs, session.reach, strict=True) if not reach))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "The result of curvgan.compile has no second derivative. Take the penalty inside the compiled "
                "function, or use a Game."
            )
        _, session = ctx.saved_tensors, ctx.session
        given = {place: cotangent for place, cotangent in enumerate(cotangents) if cotangent is not None}
        wrt = tuple(place for place, is_wanted in enumerate(wanted(ctx)) if is_wanted)
        request = Request(("pullback", *given, wrt), partial(_pullback, tuple(given), wrt))
        found = dict(zip(wrt, derivative(session, request, [*given.values()]), strict=True)) if given and wrt else {}
        if not keeps_graph():
            del ctx.session
        # A result may be a tensor that the session keeps, and .grad is later added to in place.
        return None, *(None if t is None else t.clone() for t in map(found.get, range(len(session.inputs))))


def _pullback(outputs: Sequence[int], wrt: Sequence[int], passes: Passes, cotangents: Sequence[Tensor]) -> list[Any]:
    return list(map(passes.pullback(dict(zip(outputs, cotangents, strict=True)), wrt).get, wrt))


class CompiledLoss:
    def __init__(self, function: Callable[..., Any], generate: bool) -> None:
        self._function, self._front_end = function, FrontEnd(generate, _differentiable)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if not self._front_end.is_given_up and not in_transform():
            load_dynamo()
            if compiler_stance().stance == "force_eager":  # inside a Game, which applies its own rules
                return self._function(*args, **keywords)
            start, device = Snapshot(), torch.accelerator.current_accelerator(check_available=True)
            start.keep_generators(device or torch.device("cpu"), numpy=False)
            try:
                return self._front_end(self._function, args, keywords)
            except UntraceableError:
                start.restore()
        with _rules.fast_double_backward():
            return self._function(*args, **keywords)


def _differentiable(session: Session) -> Sequence[Tensor]:
    return apply(_Compiled, session, *session.inputs)
