"""From a graph to a pure trace in phases. One pass a file, and all of them here, in order."""

from collections.abc import Callable

from curvgan._compiler.passes.choose_layouts import choose_layouts
from curvgan._compiler.passes.differentiate import differentiate
from curvgan._compiler.passes.drop_zeros import drop_zeros
from curvgan._compiler.passes.functionalize import functionalize
from curvgan._compiler.passes.merge_repeats import merge_repeats
from curvgan._compiler.passes.partition import partition
from curvgan._compiler.passes.share_sweeps import share_sweeps
from curvgan._compiler.passes.to_one_device import to_one_device
from curvgan._compiler.passes.trace import Job, TracedGraph

# The first pass, ``differentiate``, makes the trace that these change.
PASSES: tuple[Callable[[TracedGraph], TracedGraph], ...] = (
    to_one_device,
    functionalize,
    drop_zeros,
    merge_repeats,
    share_sweeps,
    choose_layouts,
    partition,
)


def run_passes(job: Job, show: Callable[[str, object], None]) -> TracedGraph:
    show(differentiate.__name__, trace := differentiate(job))
    for change in PASSES:
        show(change.__name__, trace := change(trace))
    return trace
