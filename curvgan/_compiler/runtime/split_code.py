"""A trace's phases as separate functions, the first of which hands over what the others read."""

import threading
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from curvgan._compiler.codegen.inductor import PhaseFunction
from curvgan._compiler.codegen.splitting import Handed, split
from curvgan._compiler.ir.graph import with_copies
from curvgan._compiler.ir.phases import Rereads
from curvgan._compiler.ir.timing import STOPWATCH, Stopwatch
from curvgan._compiler.passes.trace import TracedGraph
from curvgan._compiler.runtime.captured_phases import Capturable, CapturedPhase, first_run, obstacle_in
from curvgan._compiler.runtime.shares import OneByOne
from curvgan._kernels.native import workspace
from curvgan._torch import cuda_graphs
from curvgan._torch.private.trees import tensors_in
from curvgan.measure import timed

_MOST_LANES = 3  # A critic may see real, fake and interpolated samples before one backward pass.
_CLAIMING = threading.Lock()


class Lane:
    """One set of CUDA graphs, with a graph for each phase that is captured at its first use and then kept.

    What one phase hands to the next lies in the graphs' memory, so only one call at a time can hold a lane.
    """

    def __init__(self) -> None:
        self.graphs: dict[int, CapturedPhase] = {}
        self.pool = cuda_graphs.GraphPool()
        self.holder: weakref.ref[SplitCall] | None = None

    @property
    def is_free(self) -> bool:
        return self.holder is None or self.holder() is None


class SplitCode:
    """A function for each phase. On a GPU those are replayed as CUDA graphs.

    Attributes:
        handed: For each phase, what it reads from earlier ones.
        givers: The phases that others read from.
        operators: The operators of each phase, for a profile.
        lent: The positions of the first phase's results that are not copied out, and so last only as long as the call.
    """

    def __init__(self, trace: TracedGraph, lent: range, *, generate: bool) -> None:
        phases = trace.phases
        parts = split(trace.module, phases)
        self.device = trace.device
        self.is_generated = generate
        self.lent = lent
        self.on_host = [phase.on_host for phase in phases]
        self.handed = [part.handed for part in parts]
        self.givers = {own.phase for part in parts for own in part.handed}
        self.phases: list[Capturable] = []
        self.operators = [OneByOne(part.module) for part in parts]
        # Generated code is built for the strides that the earlier phases really give.
        examples: dict[int, Sequence[Tensor]] = {}
        for number, (part, phase) in enumerate(zip(parts, phases, strict=True)):
            given = [*_picked(examples, part.handed), *phase.inputs.values()] if generate else []
            function = PhaseFunction(part.module, given, generate=generate)
            if not number:
                self._passed_through = function.passed_through
            obstacle = obstacle_in(part.module.graph)
            self.phases.append(Capturable(function, len(phase.results), obstacle))
            if generate and number in self.givers:
                examples[number] = function(*given)
        values = tensors_in([node.meta.get("val") for node in trace.module.graph.nodes])
        self._is_small = all(value.numel() * value.element_size() <= cuda_graphs.MOST_BYTES for value in values)
        self._lanes: list[Lane] = []

    def why_uncaptured(self) -> str | None:
        return next(filter(None, (phase.failure for phase in self.phases)), None)

    def rereads(self, phase: int) -> Rereads:
        """Return what any later phase reads again. No result is among that, since a call gives out copies of those."""
        return Rereads(self._passed_through, set())

    def lane_for(self, call: "SplitCall") -> Lane | None:
        if not (self._is_small and cuda_graphs.can_replay_now(self.device) and self.phases[0].may_be_captured()):
            return None
        with _CLAIMING:
            if len(self._lanes) < _MOST_LANES and not any(lane.is_free for lane in self._lanes):
                self._lanes.append(Lane())
            if (lane := next((lane for lane in self._lanes if lane.is_free), None)) is not None:
                lane.holder = weakref.ref(call)
        return lane


def _picked(outputs: Mapping[int, Sequence[Tensor]], handed: Sequence[Handed]) -> list[Tensor]:
    return [outputs[phase][position] for phase, position in handed]


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    if not tensor.is_cpu:
        return tensor
    # Unlike a copy from the host, filling a scalar does not wait for the device.
    return tensor.to(device) if tensor.dim() else torch.full_like(tensor, tensor.item(), device=device)


class SplitCall:
    """One call of the code, from its first phase to its last.

    Attributes:
        copies: A copy of the input at each of the ``copied`` positions. Later phases never read the original.
        first: The results of the first phase.
    """

    def __init__(self, code: SplitCode, inputs: Sequence[Tensor], copied: Sequence[int]) -> None:
        self._code = code
        self._workspace = workspace()
        self._lane = code.lane_for(self)
        self._outputs: dict[int, Sequence[Tensor]] = {}
        self._in_lane: set[int] = set()  # These are the phases whose outputs lie where the lane's graphs read them.
        if self._lane is not None and (graph := self._lane.graphs.get(0)) is not None:
            self.copies = graph.load(self._uploaded(inputs), [inputs[place] for place in copied])
            self.first = self._results(0, graph.inputs)
        else:
            inputs, self.copies = with_copies(inputs, copied)
            self.first = self(0, inputs)

    def is_spent_for(self, number: int) -> bool:
        return False

    def __call__(self, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._results(number, self._uploaded(inputs))

    def _uploaded(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        device = self._code.device
        return [_on_device(tensor, device) for tensor in inputs] if cuda_graphs.has_graphs(device) else inputs

    def _results(self, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        code = self._code
        stopwatch = STOPWATCH.get()
        outputs, is_replayed = self._timed(number, inputs, stopwatch) if stopwatch else self._run(number, inputs)
        (self._in_lane.add if is_replayed else self._in_lane.discard)(number)
        if number in code.givers:
            self._outputs[number] = outputs
        results = list(outputs[: code.phases[number].results])
        # Outside a graph, a result may be one of the inputs itself, which is about to be written.
        lent = code.lent if is_replayed and not number else ()
        results, _ = with_copies(results, [place for place in range(len(results)) if place not in lent])
        for place in code.on_host[number]:
            results[place] = results[place].cpu()
        return results

    def _timed(self, number: int, inputs: Sequence[Tensor], stopwatch: Stopwatch) -> tuple[Sequence[Tensor], bool]:
        code = self._code
        operators = self._code.operators[number]
        if stopwatch.shares is None:
            return self._run(number, inputs)
        if operators not in stopwatch.shares:
            given = [*_picked(self._outputs, code.handed[number]), *inputs]
            stopwatch.shares[operators] = operators.shares(given, code.device)
        found, ms = timed(lambda: self._run(number, inputs), code.device)
        for work, fraction in stopwatch.shares[operators]:
            stopwatch.on_lap(work, fraction * ms)
        return found

    def _run(self, number: int, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], bool]:
        """Return the phase's outputs, and whether they lie in its CUDA graph's memory."""
        code = self._code
        lane = self._lane
        phase = self._code.phases[number]
        handed = self._code.handed[number]
        needed = {0, *(own.phase for own in handed)} - {number}
        if lane is not None and needed <= self._in_lane and cuda_graphs.can_replay_now(code.device):
            if number in lane.graphs:
                return lane.graphs[number](inputs), True
            if phase.may_be_captured():
                # What a later phase hands on must outlast the replays of others, so it shares no pool with them.
                pool = cuda_graphs.GraphPool() if number and number in code.givers else lane.pool
                outputs, graph = first_run(phase, _picked(self._outputs, handed), inputs, code.device, pool)
                if graph is not None:
                    lane.graphs[number] = graph
                return outputs, graph is not None
        return phase.function(*_picked(self._outputs, handed), *inputs), False
