"""Makes a graph's calls again, on real tensors, and differentiates the results with PyTorch's engine."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.ir.graph import Call, Function, Graph, Modes, Ref, Request, alike
from curvgan._core.types import Args, Kwargs
from curvgan._rules.graph import blocking
from curvgan._rules.kept_gradients import KeptGradients
from curvgan._torch.intercept import Handler, OnEachCall, on_each_operator
from curvgan._torch.layout import Pieces
from curvgan._torch.private.operators import AtenOperator, arguments_of, family, schema_names
from curvgan._torch.private.tensors import version
from curvgan._torch.private.trees import tree_map_only

aten = torch.ops.aten
Drawing = Callable[[Call], AbstractContextManager[object]]


class State(NamedTuple):
    """What tells that a tensor has been changed in place."""

    version: int
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "State":
        return cls(version(tensor), tensor.requires_grad)


class Log(NamedTuple):
    """What a replay has to note if some of its calls are to be made again.

    Attributes:
        before_writes: A copy of each input that the calls write into.
        found: For each call, the state in which it found its operands.
    """

    calls: Sequence[Call]
    before_writes: dict[int, Tensor]
    found: list[dict[int, State]]


class Replay(KeptGradients):
    """Makes a graph's calls, each through ``handler``, which applies the rules.

    The calls' random numbers are among the inputs, unless ``drawing`` returns a block in which a call draws its own.

    Attributes:
        values: The values that are still needed, by number.
        sources: For each input that requires a gradient, the tensor to differentiate in.
        done: How many calls have been made.
        assumed: The conditions on values under which the calls that were made again are right.
    """

    log: Log | None = None

    def __init__(self, handler: Handler, drawing: Drawing | None = None) -> None:
        super().__init__()
        self._handler = handler
        self._drawing = drawing
        self.values: dict[int, Tensor] = {}
        self.sources: dict[int, Tensor] = {}
        self.done = 0
        self.assumed: list[Tensor] = []
        self._viewed: set[int] = set()
        self._inputs: set[int] = set()
        self.differentiates_twice = True

    def take(self, number: int, value: Tensor, source: Tensor | None = None) -> None:
        self.values[number] = value
        self._inputs.add(number)
        if source is not None:
            self.sources[number] = source

    def take_seed(self, number: int, vector: Tensor, *, is_source: bool) -> None:
        source = vector.detach().requires_grad_() if is_source else None
        self.take(number, vector if source is None else source, source)

    def extending(self, name: int) -> AbstractContextManager[None]:
        """A hook for subclasses, around a pullback whose results become values."""
        return nullcontext()

    def run(self, calls: Sequence[Call], keep: Collection[int]) -> None:
        """Make the calls that are not done yet. Values are dropped after their last use, except those to ``keep``."""
        last_use = {number: call for call in calls[self.done :] for number in (*call.made, *call.operands)}
        for call in calls[self.done :]:
            self.make(call)
            self.forget(n for n in (*call.made, *call.operands) if last_use[n] is call and n not in keep)

    def run_for(self, graph: Graph, requests: Iterable[Request]) -> None:
        """Make all the calls. If a request will repeat some, keep every value and the ``log``."""
        calls = graph.calls
        if not any(request.reruns for request in requests):
            self.run(calls, keep=graph.outputs)
            return
        self.log = Log(calls, {number: alike(self.values[number]) for call in calls for number in call.written}, [])
        for call in calls:
            self.log.found.append({number: State.of(self.values[number]) for number in call.operands})
            self.make(call)

    def make(self, call: Call) -> None:
        # Autocast is always entered anew, which turns its cache of weights off.
        modes = call.modes.entered() if call.modes.casts or call.modes != Modes.current() else nullcontext()
        with self._with_draws_of(call) if call.draws else nullcontext(), modes:
            found = self.invoke(call.function, call.args, call.kwargs)
        self.record(call, self.conformed(call, [found] if call.container is None else found))

    @contextmanager
    def branching(self, values: dict[int, Tensor], sources: dict[int, Tensor]) -> Iterator[None]:
        """Open a block in which calls are made on other values."""
        before = self.values, self.sources, self.done
        self.values = values
        self.sources = sources
        try:
            yield
        finally:
            self.values, self.sources, self.done = before

    def _with_draws_of(self, call: Call) -> AbstractContextManager[object]:
        if self._drawing is not None:
            return self._drawing(call)
        return _in_place_of_draws([self.values[draw.number] for draw in call.draws])

    def invoke(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = self.resolved((args, kwargs))
        # A GPU's backward thread has its own numbering of autograd nodes, and the contract relies on those numbers.
        with torch.autograd.set_multithreading_enabled(False), OnEachCall(self._handler):
            return function(*args, **kwargs)

    def conformed(self, call: Call, results: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """A hook for subclasses whose rules may give other forms than the capture saw."""
        return results

    def record(self, call: Call, results: Sequence[Tensor | None]) -> None:
        for number, result in zip(call.results, results, strict=True):
            if number is not None and number in call.made and result is not None:
                self.values.setdefault(number, result)
        if call.is_view:
            self._viewed.update(call.operands)
        self.done += 1

    def forget(self, numbers: Iterable[int]) -> None:
        """Drop these values.

        Inputs stay, and so does the base of a view, since an output may have to be made from it.
        """
        for number in numbers:
            if number not in self._inputs and number not in self._viewed:
                self.values.pop(number, None)

    def source(self, number: int) -> Tensor:
        return self.sources[number] if number in self.sources else self.values[number]

    def resolved(self, arguments: object) -> Any:
        """Return the arguments with a tensor in the place of each ``Ref``."""
        return tree_map_only(Ref, self._resolve, arguments)

    def _resolve(self, ref: Ref) -> Tensor:
        return self.source(ref.number) if ref.is_source else self.values[ref.number]

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        """Return the rows ``wrt`` of the sum of each scalar output's Hessian times its vector."""
        return _present(wrt, pull_back(*self.heads_and_seeds(vectors), [self.source(number) for number in wrt]))

    def _new_gradient(self, scalar: int, wrt: Sequence[int]) -> Pieces:
        with torch.set_grad_enabled(self.differentiates_twice):
            return gradient_of(self.values[scalar], {number: self.source(number) for number in wrt})


def gradient_of(head: Tensor, sources: Mapping[int, Tensor]) -> Pieces:
    """Return a scalar's gradient in these tensors, by their numbers. In grad mode it gets a graph."""
    return _present(list(sources), pull_back([head], [torch.ones_like(head)], list(sources.values())))


def pull_back(
    heads: Sequence[Tensor], seeds: Sequence[Tensor | None], wrt: Sequence[Tensor], stops: Sequence[Tensor] = ()
) -> list[Tensor | None]:
    """Return the gradients in ``wrt`` and then in ``stops``, past which nothing flows.

    In grad mode they get a graph.
    """
    pairs = [(head, seed) for head, seed in zip(heads, seeds, strict=True) if head.requires_grad]
    targets = [target for target in (*wrt, *stops) if target.requires_grad]
    if not pairs or not targets:
        return [None] * (len(wrt) + len(stops))
    with ExitStack() as hooks, torch.autograd.set_multithreading_enabled(False):
        for stop in stops:
            if stop.grad_fn is not None:
                hooks.enter_context(blocking(stop.grad_fn, stop.output_nr))
        heads, seeds = zip(*pairs, strict=True)
        options = {"create_graph": torch.is_grad_enabled(), "retain_graph": True, "allow_unused": True}
        found = iter(torch.autograd.grad(heads, targets, seeds, **options))
    return [next(found) if target.requires_grad else None for target in (*wrt, *stops)]


def _present(numbers: Sequence[int], gradients: Sequence[Tensor | None]) -> Pieces:
    return {number: piece for number, piece in zip(numbers, gradients, strict=True) if piece is not None}


def is_draw(operator: AtenOperator, args: Args, kwargs: Kwargs) -> bool:
    """Whether an operator draws random numbers.

    Fused attention and cuDNN's recurrent layers are tagged as random even where they drop nothing.
    """
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    if "attention" not in family(operator) and "rnn" not in family(operator):
        return True
    named = dict(zip(schema_names(operator), arguments_of(operator, args, kwargs), strict=True))
    rate = next((value for value in named.values() if isinstance(value, float)), 0.0)
    return rate > 0 and bool(named.get("train", True))


@contextmanager
def _in_place_of_draws(drawn: Sequence[Tensor]) -> Iterator[None]:
    """Make each random operator in the block give the next of these tensors, and leave the generators alone."""
    remaining = iter(drawn)

    def handler(operator: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        if not is_draw(operator, args, kwargs):
            return operator(*args, **kwargs)
        numbers = next(remaining)
        if operator is aten.native_dropout.default:
            scale = 1 / (1 - args[1]) if args[1] < 1 else 0.0
            return aten.native_dropout_backward(args[0], numbers, scale), numbers.clone()
        return args[0].copy_(numbers) if operator.overloadpacket.__name__.endswith("_") else numbers.clone()

    with on_each_operator(handler):
        yield
