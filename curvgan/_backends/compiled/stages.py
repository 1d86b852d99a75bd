"""Traced passes as machine code."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from curvgan._backends.compiled import tracing
from curvgan._backends.compiled.cuda_graph import Capturing, Function, capture_on, obstacle_in
from curvgan._backends.compiled.rewriting import Rewriter
from curvgan._errors import warn
from curvgan._evaluation.program import is_alias
from curvgan._torch_internals import compile_graph


class Fused:
    """A graph, compiled for the strides of the given inputs. Results that are mere inputs are passed through."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Tensor], *, generate: bool = True) -> None:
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
        used = [inputs[place] for place in self._used]
        used = on_one_device([tensor.detach() for tensor in used]) if generate else used
        capture = capture_on(used[0].device) if used else None
        self.capturing = None if capture is None else Capturing(capture, obstacle_in(graph, used))
        self._function: Function = _interpreted(module)
        self.is_generated = generate
        if generate and any(node.op == "call_function" and not _only_moves(node) for node in graph.nodes):
            try:
                self._function = compile_graph(module, used)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.is_generated, cause = False, str(error).strip().partition("\n")[0]
                warn(
                    f"No machine code could be generated ({type(error).__name__}: {cause}), so this traced pass runs "
                    "without it. That needs a C++ compiler, Triton on a GPU, and shapes that do not depend on values."
                )

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = [*inputs, *self._function(*on_one_device([inputs[place] for place in self._used]))]
        return [values[place] for place in self._order]


def _interpreted(module: fx.GraphModule) -> Function:
    """Eager kernels do not always choose the strides that the trace foresaw."""
    twin = tracing.copied(module)
    for node in twin.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    twin.recompile()
    return twin.forward


def on_one_device(tensors: list[Tensor]) -> list[Tensor]:
    """Eager kernels take a scalar from the host, but a graph would keep its first value."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return tensors if device is None else [t.to(device) if t.is_cpu and not t.dim() else t for t in tensors]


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
