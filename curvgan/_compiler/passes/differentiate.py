"""Records the operators of a graph's calls and of its derivatives, as PyTorch's engine runs them under our rules."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._compiler.eager.replay import Replay, pull_back
from curvgan._compiler.ir.graph import Call, alike, in_order_of
from curvgan._compiler.ir.sources import Marker
from curvgan._compiler.passes.recording import recorded
from curvgan._compiler.passes.trace import Answer, Job, Signature, TracedGraph
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._rules.routing import Routing, apply_rule
from curvgan._rules.speculation import speculating
from curvgan._torch import cuda_graphs
from curvgan._torch.private.tensors import views_by_their_operators
from curvgan._torch.private.trees import tensors_in


def differentiate(job: Job) -> TracedGraph:
    graph = job.graph
    contract = job.contract
    # The inputs are copied, since the tracer would take two identical tensors for one input.
    inputs = [alike(job.inputs[number]) for number in contract.inputs]
    vectors = [vector for example in job.examples for vector in example.vectors]
    assumptions: list[Tensor] = []
    written = graph.written
    replay = _TracedReplay(len(graph.calls), job.is_cautious)

    def replayed(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        for number, form in contract.inputs.items():
            source = next(given).detach().requires_grad_(form.requires_grad)
            with torch.enable_grad():  # A write goes into a copy, which is then a result like any other.
                replay.take(number, source.clone() if number in written else source, source)
        with speculating(is_cautious=job.is_cautious) as assumed:
            replay.run_for(graph, [example.request for example in job.examples])
        assumptions.extend(assumed)
        results = [replay.values[number].detach() for number in contract.results]
        results += [torch.cat([own.to(graph.device).view(1) for own in assumed]).all()] if assumed else []
        twice = dict.fromkeys(pair for example in job.examples for pair in example.request.twice)
        replay.differentiates_twice = bool(twice)
        # These gradients are taken first, so that one graph of each serves every request.
        for output, sources in twice:
            replay.gradient(output, sources)
            replay.marker.end_section()
        for example in job.examples:
            found = example.request.work(replay, list(islice(given, len(example.vectors))))
            replay.marker.end_section()
            pairs = zip(found, example.answer, strict=True)
            results += [_or_zeros(own, eager) for own, eager in pairs if isinstance(eager, Tensor)]
        return results

    with views_by_their_operators():  # The traced strides will not hold once the layouts are chosen.
        module = recorded(replayed, [*inputs, *vectors], replay.marker.mark, keeps_values=False)
    replay.marker.finish()
    signature = _signature(job, assumes=bool(assumptions))
    answers = [value for example in job.examples for value in example.answer if isinstance(value, Tensor)]
    # On a CPU an output with the plain call's strides is handed out as it is. Elsewhere it is copied anyway.
    strides = [form.strides if form.device.type == "cpu" else None for form in contract.results.values()]
    strides += [None] * signature.assumes + [answer.stride() for answer in answers]
    devices = [form.device for form in contract.results.values()]
    devices += [graph.device] * signature.assumes + [answer.device for answer in answers]
    on_host = [device != graph.device and cuda_graphs.has_graphs(graph.device) for device in devices]
    return TracedGraph(module, [*inputs, *vectors], signature, strides, job.product_dtype, graph.device, on_host)


def _signature(job: Job, *, assumes: bool) -> Signature:
    answers: dict[Hashable, Answer] = {}
    in_first_phase = len(job.contract.results) + assumes
    phases = 1
    for request, vectors, answer in job.examples:
        form = [... if isinstance(value, Tensor) else value for value in answer]
        count = sum(isinstance(value, Tensor) for value in answer)
        if vectors:
            after = frozenset(answers[key].phase for key in request.after)
            answers[request.key] = Answer(phases, len(vectors), slice(0, count), form, after)
            phases += 1
        else:
            answers[request.key] = Answer(0, 0, slice(in_first_phase, in_first_phase + count), form)
            in_first_phase += count
    return Signature(len(job.contract.inputs), len(job.contract.results), assumes, answers)


def _or_zeros(found: Tensor | None, like: Any) -> Tensor:
    """Replace a missing gradient by zeros. Our rule for ReLUs leaves it out, where a plain call gives a tensor."""
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device) if found is None else found


class _TracedReplay(Replay):
    def __init__(self, calls: int, is_cautious: bool) -> None:
        self._is_cautious = is_cautious
        routing = Routing(_rules.TRACED, _rules.UNDER_TRANSFORMS, keep=None)

        def handler(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
            if func is torch.autograd.grad:
                return _lenient_grad(*args, **kwargs)
            rule = _rules.ALWAYS_TRACED.get(func)
            result = NotImplemented if rule is None else apply_rule(rule, func, args, kwargs)
            return routing(func, args, kwargs) if result is NotImplemented else result

        super().__init__(handler)
        # A cycle would keep all the trace's tensors until the garbage collector runs.
        replay = weakref.proxy(self)
        self.marker = Marker(lambda: replay.done if replay.done < calls else None)

    @contextmanager
    def branching(self, values: dict[int, Tensor], sources: dict[int, Tensor]) -> Iterator[None]:
        self.marker.end_section()
        with super().branching(values, sources), speculating(is_cautious=self._is_cautious) as assumed:
            yield
        self.assumed += assumed

    def record(self, call: Call, results: Sequence[Tensor | None]) -> None:
        self.marker.end_section()
        super().record(call, results)

    def conformed(self, call: Call, results: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Give each result the strides that the capture saw, since later calls such as ``view`` were made for those."""
        conformed = []
        for number, result in zip(call.results, results, strict=True):
            if number is not None and number in call.made and not call.is_view:
                form = call.made[number]
                result = _or_zeros(result, form)
                with torch.enable_grad():
                    result = result.to(form.dtype)  # Autocast treats cuDNN's recurrent layers unlike PyTorch's own.
                    result = result if result.stride() == form.strides else in_order_of(result, form.strides)
            conformed.append(result)
        return conformed


def _lenient_grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    """Stand in for ``autograd.grad``, and allow unused inputs.

    Our rule for ReLUs may have cut off a tensor that a plain call leaves connected through zeros.
    """
    seeds = [None] * len(outputs) if grad_outputs is None else grad_outputs
    seeds = tensors_in(seeds) if isinstance(seeds, Tensor) else seeds
    with torch.set_grad_enabled(options["create_graph"]):
        return tuple(pull_back(outputs, seeds, inputs))
