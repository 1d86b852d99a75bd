"""Traced passes as machine code."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from curvgan._backends.compiled import tracing
from curvgan._backends.compiled.cuda_graph import Function, Replayed
from curvgan._backends.compiled.rewriting import Rewriter
from curvgan._evaluation.program import is_alias
from curvgan._torch_internals import compile_graph


class Fused:
    """A graph, compiled for the strides of the given inputs. Results that are mere inputs are passed through."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Tensor], steady: int = 0) -> None:
        graph = module.graph
        arguments, results = list(graph.find_nodes(op="placeholder")), list(graph.output_node().all_input_nodes)
        computed = [node for node in results if node.op != "placeholder"]
        places = {node: place for place, node in enumerate([*arguments, *computed])}
        self._order = [places[node] for node in graph.output_node().args[0]]  # type: ignore[union-attr]
        graph.output_node().args = (computed,)
        self._used = [place for place, node in enumerate(arguments) if node.users]
        for node in arguments:
            if not node.users:
                graph.erase_node(node)
        module.recompile()
        used = [inputs[place].detach() for place in self._used]
        self._function: Function = module
        if any(node.op == "call_function" and not _only_moves(node) for node in graph.nodes):
            self._function = compile_graph(module, used)
            if used and all(tensor.is_cuda for tensor in used):
                self._function = Replayed(self._function, used, sum(place < steady for place in self._used))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = [*inputs, *self._function(*(inputs[place] for place in self._used))]
        return [values[place] for place in self._order]


def _only_moves(node: fx.Node) -> bool:
    return hasattr(node.target, "tags") and is_alias(node.target)


def rewritten(
    function: fx.GraphModule, inputs: Sequence[Tensor], dtype: torch.dtype | None, flat: int
) -> fx.GraphModule:
    """The first ``flat`` results are made row-major, ready to be joined."""

    def run(*tensors: Tensor) -> list[Tensor]:
        results = Rewriter(function, dtype).run(*tensors)
        return [result.contiguous() if place < flat else result for place, result in enumerate(results)]

    return tracing.purified(run, inputs)
