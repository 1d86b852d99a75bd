"""The two uses of a loss that is compiled with its forward pass: a backend for steps, and ``curvgan.compile``."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._backends.compiled.front_end import FrontEnd
from curvgan._backends.compiled.passes import Request, UntraceableError
from curvgan._backends.compiled.sessions import Session
from curvgan._backends.protocol import Backend, Derivatives
from curvgan._errors import CurvganError, UnsupportedError, first_line
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Snapshot, storage_of
from curvgan._layout import Pieces
from curvgan._rules.pruning import apply, wanted
from curvgan._rules.routing import Rules
from curvgan._torch_internals import compiler_stance, hooks_of, in_transform, keeps_graph, load_dynamo


class TracedLosses:
    """A way to run a backend's evaluations. The calls of the loss go through ``call``."""

    def __init__(self, generate: bool) -> None:
        self._sessions: list[Session] | None = None  # while the front end is to be used
        self.generates = generate
        self._front_ends: dict[tuple[str, ...], FrontEnd] = {}  # by turn, so that none computes another's gradients

    def _keep(self, session: Session) -> Sequence[Tensor]:
        assert self._sessions is not None
        if any(tensor.requires_grad and (tensor.grad_fn or hooks_of(tensor)) for tensor in session.inputs):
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
        return self._front_ends[turn](part.func, part.args, part.keywords)

    def backend(self, otherwise: Backend) -> Backend:
        return otherwise if self.is_given_up else otherwise._replace(run=partial(self._run, otherwise))

    def _run(self, otherwise: Backend, evaluation: Evaluation, rules: Rules) -> Derivatives:
        sessions = self._sessions = []
        try:
            if not self.is_given_up:
                evaluation.run_unwatched()
                if len(sessions) == 1:
                    return _Derivatives(sessions[0], evaluation)
        except UntraceableError:
            pass
        finally:
            self._sessions = None
        evaluation.rewind()
        return otherwise.run(evaluation, rules)


class _Derivatives:
    def __init__(self, session: Session, evaluation: Evaluation) -> None:
        self._session = session
        indices = {id(parameter): index for index, parameter in enumerate(evaluation.parameters)}
        self._index = {place: indices[id(t)] for place, t in enumerate(session.inputs) if id(t) in indices}
        self._place = {index: place for place, index in self._index.items()}
        outputs = {
            (storage_of(t), t.storage_offset()): place for place, t in enumerate(session.outputs) if t.numel() == 1
        }
        self._output = [outputs.get((storage_of(loss), loss.storage_offset())) for loss in evaluation.losses]
        if any(
            place is None and loss.requires_grad for place, loss in zip(self._output, evaluation.losses, strict=True)
        ):
            raise UntraceableError("it returns a tensor that it did not compute")
        reach = (set() if output is None else session.reach[output] for output in self._output)
        self._reach = evaluation.reach = [{self._index[p] for p in places if p in self._index} for places in reach]
        evaluation.dtypes = session.dtypes

    def _places(self, loss: int, indices: Any) -> tuple[int, ...]:
        return tuple(self._place[index] for index in indices if index in self._reach[loss])

    def _derivative(self, request: Request, vectors: Sequence[Tensor] = ()) -> Pieces:
        return {self._index[place]: piece for place, piece in derivative(self._session, request, vectors).items()}

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        places, output = self._places(loss, wrt), self._output[loss]
        return self._derivative(Request("gradient", ((output, ()),), places)) if places and output is not None else {}

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.gradient(loss, columns)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        covered = {loss: places for loss, vector in vectors.items() if (places := self._places(loss, vector))}
        rows = tuple(self._place[index] for index in wrt if any(index in self._reach[loss] for loss in covered))
        if not rows:
            return {}
        if len({self._output[loss] for loss in covered}) < len(covered):  # two players share one loss
            parts = [self.hessian_product({loss: vectors[loss]}, wrt) for loss in covered]
            return {i: torch.stack([p[i] for p in parts if i in p]).sum(0) for i in wrt if any(i in p for p in parts)}
        sources: Any = tuple((self._output[loss], places) for loss, places in covered.items())
        pieces = [vectors[loss][self._index[place]] for loss, places in covered.items() for place in places]
        return self._derivative(Request("product", sources, rows), pieces)


def derivative(session: Session, request: Request, vectors: Sequence[Tensor]) -> Mapping[int, Tensor]:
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
        request = Request("pullback", tuple((place, ()) for place in given), wrt)
        found = derivative(session, request, list(given.values())) if given and wrt else {}
        if not keeps_graph():
            del ctx.session
        # A result may be a tensor that the session keeps, and .grad is later added to in place.
        return None, *(found[place].clone() if place in found else None for place in range(len(session.inputs)))


class CompiledLoss:
    def __init__(self, function: Callable[..., Any], generate: bool) -> None:
        self._function, self._front_end = function, FrontEnd(generate, _differentiable)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if not self._front_end.is_given_up and not in_transform():
            load_dynamo()
            if compiler_stance().stance == "force_eager":  # inside a Game, which applies its own rules
                return self._function(*args, **keywords)
            start = Snapshot(device=torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"))
            try:
                return self._front_end(self._function, args, keywords)
            except UntraceableError:
                start.restore()
        with _rules.fast_double_backward():
            return self._function(*args, **keywords)


def _differentiable(session: Session) -> Sequence[Tensor]:
    return apply(_Compiled, session, *session.inputs)
