"""Every operator that one product or step launches: its time, its work, and whether anything uses its result."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef

from curvgan._backends.evaluation.layers import Layer
from curvgan._compiler.ir.timing import Stage
from curvgan._core.types import Args, Kwargs
from curvgan._tools.profiler.attribution import Attribution
from curvgan._tools.profiler.records import SWAPPED, TimedConvolution
from curvgan._torch.intercept import on_each_operator
from curvgan._torch.private.engine import saved_weight
from curvgan._torch.private.operators import AtenOperator, family, flop_formula, is_alias, written_tensors
from curvgan._torch.private.trees import tensors_in
from curvgan.measure import Clock

aten = torch.ops.aten
Storages = set[StorageWeakRef]
RECORDINGS = 3  # The operators are timed in this many of a profile's rounds.


@dataclass
class TimedOperator:
    name: str
    layer: Layer
    reads: Storages
    writes: Storages
    stage: Stage = Stage.FORWARD
    stamps: tuple[object, object] | None = (
        None  # This is None for an entry that only records which storages depend on which.
    )
    parts: list[tuple[Storages, int, TimedConvolution | None]] = field(
        default_factory=list
    )  # The FLOPs of each result.
    start_ms: float = 0.0
    ms: float = 0.0
    flops: int = 0
    wasted_flops: int = 0
    wasted_ms: float = 0.0


def record(
    work: Callable[[], object], attribution: Attribution, clock: Clock, given: Iterable[Tensor], *, is_step: bool
) -> tuple[list[TimedOperator], Counter[Layer]]:
    """Run the work, and return its operators and the bytes that each layer keeps, not counting the ``given`` tensors.

    An operator is wasted if nothing uses its result. A product uses only what it returns. A step also uses whatever
    outlives it, and any value of its forward pass, since Python can read those unnoticed, as ``numpy()`` does.
    """
    recorder = _OperatorLog(attribution, clock, _storages(given))
    attribution.after_node = recorder.after_node
    with on_each_operator(recorder.on_operator):
        result = work()
    attribution.after_node = None

    needed = _storages(tensors_in(result))
    for kernel in recorder.kernels if is_step else ():
        needed.update(own for own in kernel.writes if kernel.stage is Stage.FORWARD or not own.expired())
    for kernel in reversed(recorder.kernels):
        used = not kernel.writes or bool(kernel.writes & needed)
        if kernel.stamps is not None:
            kernel.start_ms, end = map(clock.ms, kernel.stamps)
            kernel.ms = end - kernel.start_ms
            _share_out(kernel, used, needed)
        if used:
            needed |= kernel.reads
    return [kernel for kernel in recorder.kernels if kernel.stamps is not None], recorder.kept


def fastest(recordings: Sequence[list[TimedOperator]]) -> list[TimedOperator]:
    """Return the first recording, with each operator's best time. Another process can only have slowed one down."""
    first, *others = recordings or [[]]
    for other in others:
        if [own.name for own in other] == [own.name for own in first]:
            for kept, own in zip(first, other, strict=True):
                if own.ms < kept.ms and own.flops == kept.flops:
                    kept.ms = own.ms
                    kept.wasted_ms = own.wasted_ms
                    kept.parts = own.parts
    return first


def _share_out(kernel: TimedOperator, used: bool, needed: Storages) -> None:
    kernel.flops = sum(flops for _, flops, _ in kernel.parts)
    for storages, flops, convolution in kernel.parts:
        wasted = not storages & needed
        kernel.wasted_flops += flops * wasted
        if convolution is not None:
            convolution.ms = kernel.ms * flops / max(kernel.flops, 1)
            convolution.wasted = wasted
            convolution.flops_per_second = flops / max(convolution.ms, 1e-6) * 1e3
    kernel.wasted_ms = kernel.ms * (kernel.wasted_flops / max(kernel.flops, 1) if used else 1)


def _storages(tensors: Iterable[Tensor]) -> Storages:
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided}


class _OperatorLog:
    def __init__(self, attribution: Attribution, clock: Clock, given: Storages) -> None:
        self.kernels: list[TimedOperator] = []
        self.kept: Counter[Layer] = Counter()
        self._attribution = attribution
        self._clock = clock
        self._known = given
        self._node_start = 0
        self._imported = False

    def on_operator(self, op: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        start = self._clock.stamp()
        result = op(*args, **kwargs)
        stamps = start, self._clock.stamp()
        # No operator computed the contents of these tensors.
        if op is aten.lift_fresh.default or "empty" in family(op):
            self._known |= _storages(tensors_in(result))
            self._imported = True
        elif not is_alias(op):
            self._note(op, args, kwargs, result, stamps)
        return result

    def _note(
        self, op: AtenOperator, args: Args, kwargs: Kwargs, result: object, stamps: tuple[object, object]
    ) -> None:
        layer = self._attribution.owner(self._attribution.current)
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            if not _storages([tensor]) <= self._known:
                self._known |= _storages([tensor])
                self.kept[layer] += tensor.untyped_storage().nbytes()
        writes = _storages([*tensors_in(result), *written_tensors(op, args, kwargs)])
        self._known |= writes
        reads = set() if family(op).endswith("_like") else _storages(inputs)
        parts = _parts(op, args, kwargs, result)
        self.kernels.append(TimedOperator(family(op), layer, reads, writes, self._attribution.stage, stamps, parts))

    def after_node(self, node: Node, results: list[Tensor], received: list[Tensor]) -> None:
        own = self.kernels[self._node_start :]
        imported = self._imported
        self._node_start = len(self.kernels)
        self._imported = False
        if node.name() == "ConvolutionBackwardBackward0":
            weight = list(saved_weight(node).shape)
            for *_, convolution in (part for kernel in own for part in kernel.parts):
                if convolution is not None and convolution.kind == "forward" and convolution.kernel != weight:
                    convolution.kind = SWAPPED
        elif isinstance(node, BackwardCFunction) and results and (imported or not _storages(results) <= self._known):
            # A custom backward that brings values in from outside PyTorch may have used anything that it saw.
            seen = _storages(received).union(*(kernel.writes for kernel in own))
            layer = self._attribution.owner(None)
            stage = self._attribution.stage
            self.kernels.append(TimedOperator("link", layer, seen, _storages(results), stage))


def _parts(
    op: AtenOperator, args: Args, kwargs: Kwargs, result: Any
) -> list[tuple[Storages, int, TimedConvolution | None]]:
    count = flop_formula(op)
    if count is None:
        return []
    if op is aten.convolution.default:
        flops = count(*args, out_val=result)
        kind = "transposed" if args[6] else "forward"
        return [(_storages([result]), flops, _convolution(kind, args[0], args[1], args[3], args[5], flops))]
    if op is aten.convolution_backward.default:
        parts: list[tuple[Storages, int, TimedConvolution | None]] = []
        for position, kind in enumerate(("input grad", "weight grad")):
            if args[10][position]:
                flops = count(*args[:10], [position == 0, position == 1, False], out_val=result)
                convolution = _convolution(kind, args[1], args[2], args[4], args[6], flops)
                parts.append((_storages([result[position]]), flops, convolution))
        return parts
    return [(_storages(tensors_in(result)), count(*args, **kwargs, out_val=result), None)]


def _convolution(
    kind: str, x: Tensor, kernel: Tensor, stride: Sequence[int], dilation: Sequence[int], flops: int
) -> TimedConvolution:
    return TimedConvolution(kind, list(x.shape), list(kernel.shape), list(stride), list(dilation), flops)
