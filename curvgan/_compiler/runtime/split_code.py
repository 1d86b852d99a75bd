"""A trace's phases as separate functions, the first of which hands over what the others read."""

import weakref
from collections.abc import Sequence

from torch import Tensor, fx

from curvgan._compiler.codegen.inductor import PhaseFunction, on_one_device
from curvgan._compiler.codegen.splitting import split
from curvgan._compiler.graph import Phase
from curvgan._compiler.runtime import cuda_graph
from curvgan._compiler.runtime.cuda_graph import Capturing, Replayed
from curvgan._kernels.native import workspace
from curvgan._torch_internals import tensors_in

_MOST_CAPTURED = 128 << 20  # bytes of a tensor. Kernels on larger ones hide their launches, and graphs keep memory.


class SplitCode:
    """On a GPU each phase becomes a CUDA graph. If they are to be ``lasting``, they serve call after call.

    One call at a time has those, since what is handed over lies in their memory. Otherwise a later phase is captured at
    its third use in a call, and freed with that call.
    """

    repeats, owns_results = True, False

    def __init__(self, whole: fx.GraphModule, phases: Sequence[Phase], *, generate: bool, lasting: bool) -> None:
        first, later = split(whole, phases)
        given = list(phases[0].inputs.values())
        self.is_generated, self._handed = generate, [phase.handed for phase in later]
        self._functions = [PhaseFunction(first, given, generate=generate)]
        self.rereads = self._functions[0].passed_through
        # Generated code is built for the strides that the first phase really gives.
        examples = self._functions[0](*given) if later and generate else []
        for (module, handed), phase in zip(later, phases[1:], strict=True):
            self._functions.append(
                PhaseFunction(module, [*examples[handed], *phase.inputs.values()], generate=generate)
            )
        self._capturing = [_capturing(module) for module in (first, *(phase.module for phase in later))]
        values = tensors_in([node.meta.get("val") for node in whole.graph.nodes])
        gains = lasting and all(tensor.numel() * tensor.element_size() <= _MOST_CAPTURED for tensor in values)
        self._first = Replayed(
            self._functions[0], (), self._capturing[0] if gains else None, copied=len(phases[0].results)
        )
        self._lasting: list[Replayed] = []
        self._holder: weakref.ref[SplitCall] | None = None

    def start(self, inputs: Sequence[Tensor]) -> "SplitCall":
        is_free = self._holder is None or self._holder() is None
        is_replayed = is_free and self._first.is_captured
        first = list((self._first if is_free else self._functions[0])(*on_one_device(list(inputs))))
        if is_replayed and self._lasting:
            later = self._lasting
        else:
            parts = zip(self._functions[1:], self._handed, self._capturing[1:], strict=True)
            later = [Replayed(code, first[handed], own, after=0 if is_replayed else 2) for code, handed, own in parts]
        call = SplitCall(first, later)
        if is_replayed:
            self._lasting, self._holder = later, weakref.ref(call)
        return call


def _capturing(module: fx.GraphModule) -> Capturing | None:
    inputs = on_one_device(tensors_in([node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]))
    capture = cuda_graph.capture_on(inputs[0].device) if inputs else None
    return None if capture is None else Capturing(capture, cuda_graph.obstacle_in(module.graph, inputs))


class SplitCall:
    def __init__(self, first: list[Tensor], later: Sequence[Replayed]) -> None:
        self.first, self._later, self._workspace = first, later, workspace()

    def is_spent_for(self, number: int) -> bool:
        return False

    def __call__(self, number: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._later[number - 1](*inputs)
