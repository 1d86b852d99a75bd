"""A loss's graph with the derivatives that are asked of it, as a few pure programs.

The first program runs the forward pass, the gradients and whatever else no vector enters. Each kind of product has
another. A plan is interpreted at first, and gets machine code once it has proved to be the one that is needed.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from curvgan import _rules
from curvgan._backends.compiled import tracing, winograd
from curvgan._backends.compiled.cuda_graph import Replayed
from curvgan._backends.compiled.drawing import Draw, hoist_draws
from curvgan._backends.compiled.stages import Fused, rewritten
from curvgan._backends.eager import Eager
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Snapshot
from curvgan._rules.speculation import speculating
from curvgan._settings import kernel_choices
from curvgan._torch_internals import make_fx

aten = torch.ops.aten
COMPILER = threading.RLock()  # tracing and code generation change settings of the whole process

_log = logging.getLogger("curvgan")


class UntraceableError(Exception):
    """The loss must run eagerly. A passing cause holds for this call alone."""

    def __init__(self, cause: str, *, is_passing: bool = False) -> None:
        super().__init__(cause)
        self.is_passing = is_passing


class Request(NamedTuple):
    """A derivative in the inputs ``wrt``. Outputs and inputs go by their positions in the graph."""

    kind: str  # the "gradient" of one output, the "pullback" of cotangents, or a Hessian "product"
    sources: tuple[tuple[int, tuple[int, ...]], ...]  # each output, with the inputs that its vector covers
    wrt: tuple[int, ...]


class Graph:
    def __init__(self, module: fx.GraphModule, generate: bool, obstacle: str | None) -> None:
        self.module, self.generate, self.obstacle = module, generate, obstacle
        self.requests: list[Request] = []
        self.like_outputs: Sequence[Tensor] = ()
        self.plans: dict[Any, Plan] = {}  # by the choice of kernels


class Plan:
    def __init__(self, graph: Graph, inputs: Sequence[Tensor], cast: torch.dtype | None) -> None:
        self.requests, self._like_outputs, self.uses = tuple(graph.requests), graph.like_outputs, 0
        self.found: dict[Request, list[int]] = {}  # the inputs in which a derivative is not known to be zero
        self._device = next((t.device for t in inputs if not t.is_cpu), torch.device("cpu"))
        with COMPILER, Snapshot(device=self._device), _plain_state(self._device):
            whole, self.draws, examples = self._traced(graph.module, inputs, cast)
            self.written = _writes_as_results(whole)
            if any(place >= len(inputs) or inputs[place].requires_grad for place in self.written):
                raise UntraceableError("it writes into a trainable parameter")
            self._split(rewritten(whole, examples, None, 0), len(inputs) + len(self.draws))
        self._examples = [tracing.placeholders_of(stage) for stage in self._modules]
        self.stages = [Fused(module, examples, generate=False) for module, examples in self._copies()]
        self._is_generated = not graph.generate

    def _copies(self) -> Iterator[tuple[fx.GraphModule, list[Tensor]]]:
        return (
            (tracing.copied(module), examples) for module, examples in zip(self._modules, self._examples, strict=True)
        )

    def _traced(
        self, module: fx.GraphModule, inputs: Sequence[Tensor], cast: Any
    ) -> tuple[Any, list[Draw], list[Tensor]]:
        own = [tracing.alike(tensor).requires_grad_(tensor.requires_grad) for tensor in inputs]
        self.trainable = [place for place, tensor in enumerate(inputs) if tensor.requires_grad]
        shapes = {r: self._vector_shapes(r, inputs) for r in self.requests}
        vectors = [
            torch.ones(shape, dtype=like.dtype, device=like.device) for r in self.requests for shape, like in shapes[r]
        ]
        self._vector_counts = [len(shapes[request]) for request in self.requests]

        def work(*tensors: Tensor) -> list[Tensor]:
            return self._passes(module, tensors[: len(own)], iter(tensors[len(own) :]), cast)

        traced = make_fx(work)(*own, *vectors)
        draws = hoist_draws(traced, len(own))
        if draws is None:
            raise UntraceableError("it draws random numbers that depend on a tensor")
        tracing.loosen_views(traced.graph)
        traced.recompile()
        examples = [*(tensor.detach() for tensor in own), *(draw() for draw in draws), *vectors]
        return tracing.purified(traced, examples), draws, examples

    def _vector_shapes(self, request: Request, inputs: Sequence[Tensor]) -> list[tuple[Any, Any]]:
        if request.kind == "pullback":
            return [(like.shape, like) for output, _ in request.sources for like in [self._like_outputs[output]]]
        return [
            (inputs[i].shape, inputs[i]) for _, covered in request.sources for i in covered if request.kind == "product"
        ]

    def _passes(self, module: Any, inputs: Sequence[Tensor], vectors: Iterator[Tensor], cast: Any) -> list[Tensor]:
        """The graph's outputs, whether the rules' assumptions hold, and then each request's results."""

        def forward() -> Sequence[Tensor]:
            with torch.autocast(self._device.type, cast, enabled=cast is not None):
                return module(*inputs)

        number = {place: index for index, place in enumerate(self.trainable)}
        evaluation = Evaluation(forward, [inputs[place] for place in self.trainable], Snapshot(), {})
        twice = any(request.kind == "product" for request in self.requests)
        with speculating() as assumed:
            eager = Eager(evaluation, _rules.TRACED, twice=twice, keeps_graph=True)
        outputs = evaluation.losses
        self.dtypes, self.count = evaluation.dtypes, len(outputs)
        self.reach = [{self.trainable[index] for index in reach} for reach in evaluation.reach]
        results = [output.detach() for output in outputs]
        results.append(torch.stack(assumed).all() if assumed else torch.ones((), dtype=torch.bool))
        for output in range(len(outputs)) if twice else ():  # one graph of the gradient serves every request
            needed = [
                r.wrt if r.kind == "gradient" else own for r in self.requests for o, own in r.sources if o == output
            ]
            eager.gradient(output, sorted({number[place] for places in needed for place in places}))
        for request in self.requests:
            wrt = [number[place] for place in request.wrt]
            if request.kind == "gradient":
                pieces = eager.gradient(request.sources[0][0], wrt)
            elif request.kind == "pullback":
                sources = [outputs[output] for output, _ in request.sources]
                pieces = eager.backward(sources, [next(vectors) for _ in sources], wrt, create_graph=False)
            else:
                given = {output: {number[place]: next(vectors) for place in own} for output, own in request.sources}
                pieces = eager.hessian_product(given, wrt)
            self.found[request] = [self.trainable[index] for index in pieces]
            results += [piece.contiguous() for piece in pieces.values()]
        return results

    def _split(self, whole: fx.GraphModule, fixed: int) -> None:
        inputs = list(whole.graph.find_nodes(op="placeholder"))
        results: Any = whole.graph.output_node().args[0]
        vectors, remaining = iter(inputs[fixed:]), iter(results[self.count + 1 : len(results) - len(self.written)])
        first, later = [*results[: self.count + 1], *results[len(results) - len(self.written) :]], []
        self.places: dict[Request, tuple[int, slice]] = {}  # its stage, and what it takes from the first one's results
        for request, count in zip(self.requests, self._vector_counts, strict=True):
            own, vector = [next(remaining) for _ in self.found[request]], [next(vectors) for _ in range(count)]
            handed = tracing.handed_over(whole, vector, own) if request.kind != "gradient" else own
            later += [tracing.part(whole, [*handed, *vector], own)] if request.kind != "gradient" else []
            self.places[request] = (
                len(later) * (request.kind != "gradient"),
                slice(len(first), len(first) + len(handed)),
            )
            first += handed
        self._modules = [tracing.part(whole, inputs[:fixed], first), *later]

    def note_use(self) -> None:
        self.uses += 1
        if self.uses > 1 and self.requests and not self._is_generated:
            self._is_generated = True
            with COMPILER, Snapshot(device=self._device), _plain_state(self._device):
                for number, (module, examples) in enumerate(self._copies()):
                    _log.warning(
                        "curvgan: compiling part %d of %d; later steps reuse it.", number + 1, len(self.stages)
                    )
                    self.stages[number] = Fused(module, [tracing.alike(example, blank=True) for example in examples])
                    if not self.stages[number].is_generated:
                        break


@contextmanager
def _plain_state(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False), torch.no_grad():
        yield


def _writes_as_results(module: fx.GraphModule) -> list[int]:
    """New values of inputs become the last results, to be written once they are known to be right."""
    inputs, output, written = list(module.graph.find_nodes(op="placeholder")), module.graph.output_node(), {}
    for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        written[inputs.index(node.args[0])] = node.args[1]
        node.replace_all_uses_with(node.args[1])
        module.graph.erase_node(node)
    output.args = ([*output.args[0], *written.values()],)  # type: ignore[misc]
    module.recompile()
    return list(written)


class Session:
    """One call of a graph. Its derivatives all refer to the same draws and the same buffers."""

    outputs: Sequence[Tensor]
    _first: Sequence[Tensor]
    _like_outputs: Sequence[Tensor]

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        dense = all(type(t) in (Tensor, torch.nn.Parameter) and t.layout == torch.strided for t in inputs)
        if graph.obstacle or not dense:
            raise UntraceableError(graph.obstacle or "it takes a sparse tensor or a tensor subclass")
        self.inputs, self._graph, self._values = inputs, graph, [tensor.detach() for tensor in inputs]
        self._device = next((t.device for t in inputs if not t.is_cpu), torch.device("cpu"))
        kind = self._device.type
        self._cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._workspace = winograd.workspace()
        try:
            plan = self._graph.plans.get(kernel_choices()) or self._new_plan()
        except (UntraceableError, Warning, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the eager run then raises whatever is the user's to see
            raise UntraceableError(f"tracing it failed with {type(error).__name__}: {error}") from error
        plan.note_use()
        self._draws = [draw() for draw in plan.draws]
        for place in plan.written:
            self._values[place] = tracing.alike(self._values[place])
        self._start(plan)
        self.outputs, (holds, *new) = self._first[: plan.count], self._first[plan.count :][: 1 + len(plan.written)]
        if not holds:
            raise UntraceableError("a root is zero or a sigmoid has saturated, step after step", is_passing=True)
        for place, value in zip(plan.written, new, strict=True):
            inputs[place].data.copy_(value)
        self._like_outputs = [output.new_empty(()).expand(output.shape) for output in self.outputs]

    def _new_plan(self) -> Plan:
        _log.warning("curvgan: tracing the loss and %d kinds of derivative.", len(self._graph.requests))
        values = [
            value.detach().requires_grad_(t.requires_grad) for value, t in zip(self._values, self.inputs, strict=True)
        ]
        plan = self._graph.plans[kernel_choices()] = Plan(self._graph, values, self._cast)
        return plan

    def _start(self, plan: Plan) -> None:
        self.plan, self._later = plan, dict[Request, Callable[..., Sequence[Tensor]]]()
        with _plain_state(self._device):
            self._first = plan.stages[0](*self._values, *self._draws)

    def derivative(self, request: Request, vectors: Sequence[Tensor] = ()) -> Mapping[int, Tensor]:
        """By the input's position. One that is known to be zero is left out."""
        if request not in self.plan.places:
            graph, self._first = self._graph, []
            graph.like_outputs = self._like_outputs
            graph.requests += [] if request in graph.requests else [request]
            try:
                plan = graph.plans.get(kernel_choices())
                self._start(plan if plan is not None and request in plan.places else self._new_plan())
            except BaseException:
                graph.requests.remove(request)
                raise
            self.plan.uses = 1
        stage, taken = self.plan.places[request]
        results: Sequence[Tensor] = self._first[taken]
        if stage:
            if request not in self._later:
                self._later[request] = Replayed(code := self.plan.stages[stage], results, code.capturing)
            with _plain_state(self._device):
                results = self._later[request](*(vector.detach().contiguous() for vector in vectors))
        return dict(zip(self.plan.found[request], results, strict=True))
