"""A trace's phases as separate functions, the first of which hands over what the others read."""

import weakref
from collections.abc import Mapping, Sequence

from torch import Tensor, fx

from curvgan._compiler.codegen.inductor import PhaseFunction, on_one_device
from curvgan._compiler.codegen.splitting import Handed, split
from curvgan._compiler.phases import Phase, Rereads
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
        parts = split(whole, phases)
        self.is_generated, self._handed = generate, [part.handed for part in parts[1:]]
        self._functions: list[PhaseFunction] = []
        # Generated code is built for the strides that the earlier phases really give.
        examples: dict[int, Sequence[Tensor]] = {}
        givers = {own.phase for part in parts for own in part.handed}
        for number, (part, phase) in enumerate(zip(parts, phases, strict=True)):
            given = [*_picked(examples, part.handed), *phase.inputs.values()] if generate else []
            self._functions.append(PhaseFunction(part.module, given, generate=generate))
            if generate and number in givers:
                examples[number] = self._functions[-1](*given)
        self._capturing = [_capturing(part.module) for part in parts]
        values = tensors_in([node.meta.get("val") for node in whole.graph.nodes])
        gains = lasting and all(tensor.numel() * tensor.element_size() <= _MOST_CAPTURED for tensor in values)
        self._first = Replayed(
            self._functions[0], (), self._capturing[0] if gains else None, copied=len(phases[0].results)
        )
        self._lasting: list[Replayed] = []
        self._holder: weakref.ref[SplitCall] | None = None

    def rereads(self, phase: int) -> Rereads:
        """The inputs are those of all later phases. Results are always copied, since this code does not own them."""
        return Rereads(self._functions[0].passed_through, set())

    def start(self, inputs: Sequence[Tensor]) -> "SplitCall":
        is_free = self._holder is None or self._holder() is None
        is_replayed = is_free and self._first.is_captured
        first = list((self._first if is_free else self._functions[0])(*on_one_device(list(inputs))))
        if is_replayed and self._lasting:
            later = self._lasting
        else:
            parts = zip(self._functions[1:], self._handed, self._capturing[1:], strict=True)
            later = [
                Replayed(code, _picked({0: first}, handed), own, after=0 if is_replayed else 2)
                for code, handed, own in parts
            ]
        call = SplitCall(first, later, self._handed)
        if is_replayed:
            self._lasting, self._holder = later, weakref.ref(call)
        return call


def _picked(results: Mapping[int, Sequence[Tensor]], handed: Sequence[Handed]) -> list[Tensor]:
    """What is handed over by the phases whose results are given."""
    return [results[phase][position] for phase, position in handed if phase in results]


def _capturing(module: fx.GraphModule) -> Capturing | None:
    inputs = on_one_device(tensors_in([node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]))
    capture = cuda_graph.capture_on(inputs[0].device) if inputs else None
    return None if capture is None else Capturing(capture, cuda_graph.obstacle_in(module.graph, inputs))


class SplitCall:
    """What the first phase hands over is fixed in each of the ``later`` ones. What others hand over is an argument."""

    def __init__(self, first: list[Tensor], later: Sequence[Replayed], handed: Sequence[Sequence[Handed]]) -> None:
        self.first, self._later, self._handed, self._workspace = first, later, handed, workspace()
        self._results: dict[int, Sequence[Tensor]] = {}

    def is_spent_for(self, number: int) -> bool:
        return False

    def __call__(self, number: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        results = self._later[number - 1](*_picked(self._results, self._handed[number - 1]), *inputs)
        if any(own.phase == number for handed in self._handed for own in handed):
            self._results[number] = results
        return results
