"""Where the time of a compiled step goes, kernel by kernel."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from curvgan._compiler.ir.timing import Stopwatch, Workload
from curvgan._core.errors import CurvganError
from curvgan._core.text import Block, Record, Table, TableReport, milliseconds
from curvgan._tools.profiler.machine import measure_peaks
from curvgan._tools.profiler.records import Peaks
from curvgan._tools.profiler.sides import Sides
from curvgan._tools.profiler.warming import MOST_WARMUPS, warm_up
from curvgan.measure import HOST, timed

_ROWS = 20
_KINDS = {"kernel": "curvgan's kernels", "loop": "generated loops", "pytorch": "PyTorch's operators"}


class KernelTime(NamedTuple):
    """All the calls of one kernel on one shape, in one step.

    Attributes:
        kind: ``"kernel"`` for one of curvgan's matrix products or convolutions, ``"loop"`` for a generated loop, or
            ``"pytorch"`` for a PyTorch operator.
        name: The operation and its shapes.
        calls: How often it runs in a step.
        ms: Its milliseconds in a step.
        flops: The floating-point operations of a direct algorithm. Winograd's algorithm needs fewer, so its rate can
            appear to exceed the machine's.
        bytes: The bytes that it reads and writes.
    """

    kind: str
    name: str
    calls: float
    ms: float
    flops: float
    bytes: float


@dataclass(repr=False)
class CompiledProfile(TableReport):
    """The result of ``profile_compiled``. Print it to see the slowest kernels and how near they are to the machine's
    limits.

    Attributes:
        step_ms: The mean time of a step, in milliseconds.
        kernels: A ``KernelTime`` for each kernel, with the slowest first.
        machine: The processor's measured ``flops_per_second`` and ``bytes_per_second``.
        curvgan_ms: The time in curvgan's code around the kernels: following your calls, its checks, and an
            optimizer's direction and update.

    Examples:
        >>> optimizer = curvgan.optim.CGD(game)
        >>> optimizer.compile()
        >>> report = curvgan.profile_compiled(lambda: optimizer.step(real, z))
        >>> slowest = report.kernels[0]
    """

    step_ms: float
    kernels: Sequence[KernelTime]
    machine: Peaks
    curvgan_ms: float

    @property
    def outside_ms(self) -> float:
        """The time outside the kernels, which is the sum of ``curvgan_ms`` and ``user_ms``."""
        return max(self.step_ms - sum(kernel.ms for kernel in self.kernels), 0.0)

    @property
    def user_ms(self) -> float:
        """The time in your own Python, and in whatever PyTorch ran eagerly."""
        return max(self.outside_ms - self.curvgan_ms, 0.0)

    def _blocks(self, full: bool) -> Iterable[Block]:
        yield (
            f"A step takes {milliseconds(self.step_ms)} ms. This machine multiplies matrices at "
            f"{self.machine.flops_per_second / 1e9:,.0f} GFLOP/s, "
            f"and adds tensors at {self.machine.bytes_per_second / 1e9:,.0f} GB/s."
        )
        kinds = [(title, [own for own in self.kernels if own.kind == kind]) for kind, title in _KINDS.items()]
        totals = [[title, *self._cost(sum(k.calls for k in own), sum(k.ms for k in own))] for title, own in kinds]
        around = {"outside compiled code: curvgan": self.curvgan_ms, "outside compiled code: yours": self.user_ms}
        totals += [[title, "", *self._cost(0, ms)[1:]] for title, ms in around.items()]
        yield Table(["part", "calls", "ms", "share"], totals)
        yield "The slowest:"
        shown = self.kernels if full else self.kernels[:_ROWS]
        rows = [[f"{own.kind}: {own.name}", *self._cost(own.calls, own.ms), *self._rate(own)] for own in shown]
        yield Table(["kernel", "calls", "ms", "share", "rate", "of machine"], rows)
        if len(shown) < len(self.kernels):
            yield f"{len(self.kernels) - len(shown)} more are in `.kernels` and in `.text(full=True)`."

    def _records(self) -> Iterable[Record]:
        return (kernel._asdict() for kernel in self.kernels)

    def _cost(self, calls: float, ms: float) -> list[str]:
        return [f"{calls:g}", milliseconds(ms), f"{ms / self.step_ms:.0%}"]

    def _rate(self, kernel: KernelTime) -> list[str]:
        seconds = max(kernel.ms / 1e3, 1e-9)
        if kernel.flops:
            return [
                f"{kernel.flops / seconds / 1e9:,.0f} GFLOP/s",
                f"{kernel.flops / seconds / self.machine.flops_per_second:.0%}",
            ]
        return [
            f"{kernel.bytes / seconds / 1e9:,.0f} GB/s",
            f"{kernel.bytes / seconds / self.machine.bytes_per_second:.0%}",
        ]


def profile_compiled(step: Callable[[], object], *, steps: int = 5) -> CompiledProfile:
    """Time each kernel of the code that curvgan has generated for a CPU, and compare its rate with the machine's.

    Args:
        step: A function without arguments that runs compiled code. Its effects are not undone, so it trains. It is
            called until its code is compiled, and then ``steps`` more times.
        steps: The number of calls that the times are averaged over.

    Returns:
        A report that prints as a table.

    Examples:
        >>> optimizer = curvgan.optim.CGD(game)
        >>> optimizer.compile()
        >>> report = curvgan.profile_compiled(lambda: optimizer.step(real, z))
    """
    if not callable(step) or not isinstance(steps, int) or steps < 1:
        raise CurvganError(
            "profile_compiled takes a function without arguments, such as `lambda: optimizer.step(batch)`, "
            "and steps of at least 1."
        )
    if not warm_up(step):
        raise CurvganError(
            f"{MOST_WARMUPS} calls of the step ran no code that curvgan has generated for a CPU. "
            "Call `optimizer.compile()` or `curvgan.compile` first; `curvgan.explain` tells why a call is not "
            "compiled. On a GPU, use curvgan.profile or torch.profiler."
        )
    laps: list[tuple[Workload, float]] = []
    sides = Sides()
    with Stopwatch(lambda work, ms: laps.append((work, ms))).running(), sides.counting():
        times = [timed(step, HOST)[1] for _ in range(steps)]
    curvgan_ms = max(sides.ms - sum(ms for _, ms in laps), 0.0) / steps
    return CompiledProfile(statistics.fmean(times), _summed_up(laps, steps), measure_peaks(), curvgan_ms)


def _summed_up(laps: Sequence[tuple[Workload, float]], steps: int) -> list[KernelTime]:
    by_work: dict[Workload, list[float]] = defaultdict(list)
    for work, ms in laps:
        by_work[work._replace(sources=())].append(ms)
    kernels = []
    for work, times in by_work.items():
        calls = len(times) / steps
        kernels.append(
            KernelTime(work.kind, work.title, calls, sum(times) / steps, calls * work.flops, calls * work.traffic)
        )
    return sorted(kernels, key=lambda kernel: -kernel.ms)
