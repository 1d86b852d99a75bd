"""A loss's graph with the derivatives that are asked of it, as a pure program in phases.

The first phase runs the forward pass, the gradients and whatever else no vector enters. Each request that
takes vectors has another.
"""

import logging
import threading
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._backends.compiled import tracing
from curvgan._backends.compiled.cpu.lowering import Phase
from curvgan._backends.compiled.drawing import Draw, hoist_draws
from curvgan._backends.compiled.passes import (
    WRITES_A_PARAMETER,
    Passes,
    Request,
    UntraceableError,
)
from curvgan._backends.compiled.stages import code_for, rewritten
from curvgan._backends.compiled.sweeps import share_sweeps
from curvgan._evaluation.state import Snapshot
from curvgan._rules.speculation import speculating
from curvgan._settings import PlainState
from curvgan._torch_internals import make_fx

aten = torch.ops.aten
COMPILER = threading.RLock()  # tracing and code generation change settings of the whole process

_log = logging.getLogger("curvgan")


class Graph:
    def __init__(self, module: fx.GraphModule, device: torch.device, generate: bool, obstacle: str | None) -> None:
        self.module, self.device, self.generate, self.obstacle = module, device, generate, obstacle
        self.requests: dict[Hashable, tuple[Request, list[Tensor]]] = {}  # each with stand-ins for its vectors
        self.plans: dict[Any, Plan] = {}  # by the choice of kernels
        self.repeats = False  # whether one call's products have come twice, or out of their first order

    def note(self, request: Request, vectors: Sequence[Tensor]) -> None:
        self.requests.setdefault(request.key, (request, [v.new_ones(()).expand(v.shape) for v in vectors]))


class Plan:
    def __init__(self, graph: Graph, inputs: Sequence[Tensor], cast: torch.dtype | None, *, generate: bool) -> None:
        self.forms: dict[Hashable, list[Any]] = {}  # each request's results, with an ellipsis for each tensor
        self.places: dict[Hashable, tuple[int, slice]] = {}  # its phase, and its part of that one's results
        self.is_final, device = generate == graph.generate, graph.device
        with COMPILER, Snapshot(device=device), PlainState(device):
            _log.warning("curvgan: tracing the loss with %d of its derivatives.", len(graph.requests))
            whole, self.draws, examples = self._traced(graph, inputs, cast)
            self.written = _writes_as_results(whole)
            if any(place >= len(inputs) or inputs[place].requires_grad for place in self.written):
                raise UntraceableError(WRITES_A_PARAMETER)
            share_sweeps(whole)
            whole = rewritten(whole, examples, None, 0)
            if generate:
                _log.warning("curvgan: compiling it; later steps and processes reuse the code.")
            phases = self._phases(whole, examples, len(inputs) + len(self.draws), graph)
            self.code = code_for(whole, phases, generate=generate, repeats=graph.repeats)

    def _traced(self, graph: Graph, inputs: Sequence[Tensor], cast: Any) -> tuple[Any, list[Draw], list[Tensor]]:
        own = [tracing.alike(tensor).requires_grad_(tensor.requires_grad) for tensor in inputs]
        requests = [request for request, _ in graph.requests.values()]
        likes = [like for _, likes in graph.requests.values() for like in likes]
        vectors = [like.clone(memory_format=torch.contiguous_format) for like in likes]

        def work(*tensors: Tensor) -> list[Tensor]:
            """The graph's outputs, whether the rules' assumptions hold, and then each request's results."""
            twice, given = dict.fromkeys(pair for r in requests for pair in r.twice), iter(tensors[len(own) :])
            with speculating() as assumed:
                passes = Passes(graph.module, tensors[: len(own)], cast, Snapshot(), twice=bool(twice))
            self.dtypes, self.reach, self.count = passes.dtypes, passes.reach, len(passes.outputs)
            self.assumes, true = bool(assumed), partial(torch.ones, (), dtype=torch.bool, device=graph.device)
            results = [*passes.outputs, torch.stack(assumed).all() if assumed else true()]
            for output, places in twice:  # one graph of each gradient then serves every request
                passes.gradient(output, places)
            for key, (request, likes) in graph.requests.items():
                found = request.work(passes, list(islice(given, len(likes))))
                self.forms[key] = [... if isinstance(value, Tensor) else value for value in found]
                results += [value.contiguous() for value in found if isinstance(value, Tensor)]
            return results

        traced = make_fx(work)(*own, *vectors)
        draws = hoist_draws(traced, len(own))
        if draws is None:
            raise UntraceableError("it draws random numbers that depend on a tensor")
        tracing.loosen_views(traced.graph)
        traced.recompile()
        examples = [*(tensor.detach() for tensor in own), *(draw() for draw in draws), *vectors]
        return tracing.purified(traced, examples), draws, examples

    def _phases(self, whole: fx.GraphModule, examples: Sequence[Tensor], fixed: int, graph: Graph) -> list[Phase]:
        inputs = list(zip(whole.graph.find_nodes(op="placeholder"), examples, strict=True))
        results: Any = whole.graph.output_node().args[0]
        vectors, remaining = iter(inputs[fixed:]), iter(results[self.count + 1 : len(results) - len(self.written)])
        first = [*results[: self.count + 1], *results[len(results) - len(self.written) :]]
        phases = [Phase(dict(inputs[:fixed]), first)]
        for key, (_, likes) in graph.requests.items():
            own = list(islice(remaining, self.forms[key].count(...)))
            if likes:
                self.places[key] = len(phases), slice(None)
                phases.append(Phase(dict(islice(vectors, len(likes))), own))
            else:
                self.places[key] = 0, slice(len(first), len(first) + len(own))
                first += own
        return phases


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
