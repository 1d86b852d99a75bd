"""Traced passes as machine code."""

import pickle
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._backends.compiled import tracing
from curvgan._backends.compiled.agreement import Function, computes
from curvgan._backends.compiled.cpu.linking import program_of
from curvgan._backends.compiled.cpu.lowering import Phase, is_supported
from curvgan._backends.compiled.cpu.program import Program
from curvgan._backends.compiled.cuda_graph import Capturing, Replayed, capture_on, obstacle_in
from curvgan._backends.compiled.passes import device_of
from curvgan._backends.compiled.rewriting import Rewriter
from curvgan._errors import first_line, warn
from curvgan._evaluation.program import is_alias
from curvgan._kernels.native import workspace
from curvgan._torch_internals import code_as_bytes, code_from_bytes, compile_graph, tensors_in

_MOST_CAPTURED = 128 << 20  # bytes of a tensor. Kernels on larger ones hide their launches, and graphs keep memory.


class Fused:
    """A graph, compiled for the strides of the given inputs. Results that are mere inputs are passed through."""

    _has_code = False

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Tensor], *, generate: bool = True, storable: bool = False
    ) -> None:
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
        used = _for_kernels([tensor.detach() for tensor in used]) if generate else used
        capture = capture_on(used[0].device) if used else None
        self.capturing = None if capture is None else Capturing(capture, obstacle_in(graph, used))
        works = any(node.op == "call_function" and not _only_moves(node) for node in graph.nodes)
        self._function: Function = (
            self._generated(module, used, storable) if generate and works else _interpreted(module).forward
        )
        self.is_generated = generate and self._has_code == works

    def _generated(self, module: fx.GraphModule, inputs: list[Tensor], storable: bool) -> Function:
        try:
            code = generated(module, inputs, storable)
            is_sound = isinstance(code, Program) or computes(code, _interpreted(module), inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _explain(error)
            return _interpreted(module).forward
        if not is_sound:
            warn(
                "PyTorch's generated code gave other results than the operators that it stands for, so this traced "
                "pass runs without it. The results are right, and slower."
            )
        self._has_code = is_sound
        return code if is_sound else module.forward

    def __getstate__(self) -> dict[str, Any]:
        try:
            return vars(self) | {"_function": code_as_bytes(self._function)}
        except Exception as error:  # it is interpreted, or PyTorch's caches are off
            raise pickle.PicklingError from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _function=code_from_bytes(state["_function"]))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = [*inputs, *self._function(*_for_kernels([inputs[place] for place in self._used]))]
        return [values[place] for place in self._order]


class Stages:
    """A graph's phases as separate passes, the first of which hands over what the others read.

    On a GPU each becomes a CUDA graph that lasts from call to call. One run at a time has those, since what is handed
    over lies in their memory.
    """

    repeats = True

    def __init__(self, whole: fx.GraphModule, phases: Sequence[Phase], generate: bool) -> None:
        first, later, self._handed = list(phases[0].results), [], []
        for inputs, results in phases[1:]:
            handed = tracing.handed_over(whole, list(inputs), results)
            later.append(tracing.part(whole, [*handed, *inputs], results))
            self._handed.append(slice(len(first), len(first) + len(handed)))
            first += handed
        given = list(phases[0].inputs.values())
        self._passes = [
            Fused(tracing.part(whole, list(phases[0].inputs), first), given, generate=generate, storable=True)
        ]
        # Generated code is tried on real values.
        examples = self._passes[0](*given) if later and generate else [node.meta["val"] for node in first]
        for module, part, (inputs, _) in zip(later, self._handed, phases[1:], strict=True):
            generate = self._passes[-1].is_generated
            self._passes.append(Fused(module, [*examples[part], *inputs.values()], generate=generate, storable=True))
        values = tensors_in([node.meta.get("val") for node in whole.graph.nodes])
        gains = all(tensor.numel() * tensor.element_size() <= _MOST_CAPTURED for tensor in values)
        capturing = self._passes[0].capturing if gains else None
        self._first = Replayed(self._passes[0], (), capturing, copied=len(phases[0].results))
        self._lasting: list[Replayed] = []
        self._holder: weakref.ref[StagesRun] | None = None

    def start(self, inputs: Sequence[Tensor]) -> "StagesRun":
        is_free = self._holder is None or self._holder() is None
        is_replayed = is_free and self._first.is_captured
        first = list((self._first if is_free else self._passes[0])(*on_one_device(list(inputs))))
        if is_replayed and self._lasting:
            later = self._lasting
        else:
            pairs = zip(self._passes[1:], self._handed, strict=True)
            later = [Replayed(code, first[part], code.capturing, after=0 if is_replayed else 2) for code, part in pairs]
        run = StagesRun(first, later)
        if is_replayed:
            self._lasting, self._holder = later, weakref.ref(run)
        return run


class StagesRun:
    def __init__(self, first: list[Tensor], later: Sequence[Replayed]) -> None:
        self.first, self._later, self._workspace = first, later, workspace()

    def is_spent_for(self, _number: int) -> bool:
        return False

    def __call__(self, number: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._later[number - 1](*inputs)


def code_for(whole: fx.GraphModule, phases: Sequence[Phase], *, generate: bool, repeats: bool) -> Program | Stages:
    if generate and is_supported(whole.graph):
        try:
            return program_of(whole, phases, repeats=repeats)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _explain(error)
        generate = False
    return Stages(whole, phases, generate)


def _explain(error: Exception) -> None:
    warn(
        f"No machine code could be generated ({type(error).__name__}: {first_line(error)}), so this traced "
        "pass runs without it. That needs a C++ compiler, Triton on a GPU, and shapes that no value decides."
    )


def generated(module: fx.GraphModule, inputs: list[Tensor], storable: bool) -> Function:
    """By our own generator on a CPU, which is many times quicker, and else by that of ``torch.compile``."""
    if is_supported(module.graph):
        given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        return program_of(module, [Phase(given, module.graph.output_node().args[0])])  # type: ignore[arg-type]
    return compile_graph(tracing.copied(module), inputs, storable)


def _interpreted(module: fx.GraphModule) -> fx.GraphModule:
    """Eager kernels do not always choose the strides that the trace foresaw."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    module.recompile()
    return module


def on_one_device(tensors: list[Tensor]) -> list[Tensor]:
    """Eager kernels take a scalar from the host, but a graph would keep its first value."""
    device = device_of(tensors)
    return tensors if device.type == "cpu" else [t.to(device) if t.is_cpu and not t.dim() else t for t in tensors]


def _for_kernels(tensors: list[Tensor]) -> list[Tensor]:
    """Generated code reads raw memory, which lacks the sign of a view such as ``z.conj().imag``."""
    return on_one_device([tracing.alike(tensor) if tensor.is_neg() else tensor for tensor in tensors])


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
