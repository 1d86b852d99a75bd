"""From timelines and kernels to one row for each layer."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from curvgan._backends.evaluation.layers import Layer
from curvgan._compiler.ir.timing import Stage
from curvgan._tools.profiler.attribution import UNATTRIBUTED, Span
from curvgan._tools.profiler.findings import Subject
from curvgan._tools.profiler.kernels import TimedOperator
from curvgan._tools.profiler.records import Measurement, Row
from curvgan._tools.profiler.rounds import Estimate

DIVIDED = (
    "This code cannot be timed kernel by kernel. Each phase's measured time is divided among the layers in proportion "
    "to their operators' times when those run one by one."
)


def fill_rows(
    run: Measurement,
    subject: Subject,
    timelines: Sequence[Sequence[Span]],
    launched: Sequence[TimedOperator],
    calls: Mapping[Layer, int],
    *,
    setup: Sequence[Span] = (),
    kept: Mapping[Layer, int] | None = None,
) -> None:
    """Add one row for each layer to ``run``.

    There is a timeline for each repeat, and the rows hold their medians. ``setup`` ran once, before them.
    """
    repeats = [_by_layer(spans) for spans in timelines]
    before = _by_layer(setup)
    launched_by = defaultdict(list)
    for kernel in launched:
        launched_by[kernel.layer].append(kernel)
    for layer in dict.fromkeys([*before, *(layer for spans in repeats for layer in spans)]):
        own = [spans[layer] for spans in repeats]
        row = Row(layer.name, layer.type, calls.get(layer, 0))
        row.forward_ms, row.backward_ms, row.hvp_ms = (
            _ms(before[layer], stage) + statistics.median(_ms(spans, stage) for spans in own) for stage in Stage
        )
        spread = Estimate.of([sum(span.ms for span in spans) for spans in own])
        row.below_ms = min(spread.median - spread.low, subject.ms_of(row))
        row.above_ms = spread.high - spread.median
        row.kept_bytes = kept.get(layer, 0) if kept else 0
        row.compiled_ms = statistics.median(sum(span.ms for span in spans if span.work) for spans in own)
        for span in own[-1]:
            if span.work and span.work.sources:
                _count(row, span.stage, span.work.flops)
        for kernel in launched_by[layer]:
            _count(row, kernel.stage, kernel.flops)
            row.wasted_flops += kernel.wasted_flops
            row.convolutions += [convolution for *_, convolution in kernel.parts if convolution]
        if kernel_ms := sum(kernel.ms for kernel in launched_by[layer]):
            row.wasted_ms = subject.ms_of(row) * sum(kernel.wasted_ms for kernel in launched_by[layer]) / kernel_ms
            # Watched operators run on PyTorch's kernels and on cold memory. They cannot take longer than their row.
            factor = min(subject.ms_of(row) / kernel_ms, 1) or 1
            for convolution in row.convolutions:
                convolution.ms *= factor
                convolution.flops_per_second /= factor
        run.layers.append(row)
    run.layers.sort(key=lambda row: -subject.ms_of(row))
    run.instrumented_ms = sum(map(subject.ms_of, run.layers))
    timed = launched or timelines[-1]
    unattributed = sum(own.ms for own in timed if own.layer == UNATTRIBUTED)
    run.attributed_fraction = 1 - unattributed / (sum(own.ms for own in timed) or 1)


def _count(row: Row, stage: Stage, flops: int) -> None:
    row.kernels += 1
    row.flops += flops
    row.hvp_flops += flops if stage is Stage.SECOND_BACKWARD else 0


def _by_layer(spans: Sequence[Span]) -> dict[Layer, list[Span]]:
    found = defaultdict(list)
    for span in spans:
        found[span.layer].append(span)
    return found


def _ms(spans: Sequence[Span], stage: Stage) -> float:
    return sum(span.ms for span in spans if span.stage is stage)
