"""Turns measurements into causes. No rule here looks at a layer's type."""

from collections.abc import Iterator, Sequence

from curvgan._profiler.records import SWAPPED, Convolution, Finding, Machine, Row
from curvgan._text import shape

NOTABLE_SHARE = 0.01
SLOW_RATE = 1 / 3  # of the machine's own
SWARM_KERNELS = 45  # in one call of a layer
SLOW_SECOND_RATIO = 5  # the product's time over both earlier passes
LAUNCH_BOUND_SHARE = 0.5

_USE_FAST = "Use backend='fast', or run the forward pass inside fast_double_backward()."
_USE_COMPILED = "Use backend='compiled', which fuses small kernels and replays them as one graph on a GPU."


def diagnose(rows: Sequence[Row], machine: Machine, *, backend: str, total_ms: float) -> list[Finding]:
    """The findings, most costly first."""
    measured = sum(row.hvp_ms for row in rows)
    findings = [finding for row in rows for finding in _about(row, machine, backend == "autograd", measured)]
    kernels = sum(row.kernels for row in rows)
    share = min(kernels * machine.launch_ms / total_ms, 1.0)
    if share >= LAUNCH_BOUND_SHARE:
        busiest = max(rows, key=lambda row: row.kernels)
        evidence = (
            f"The product launches {kernels:,} kernels, {busiest.kernels:,} of them here, and even an empty one "
            f"takes {machine.launch_ms * 1e3:.0f} microseconds in a backward pass."
        )
        findings.append(
            Finding(busiest.name, "bound by launches", share, evidence, f"{_USE_COMPILED} Or raise the batch size.")
        )
    return sorted(findings, key=lambda finding: -finding.share)


def _about(row: Row, machine: Machine, stock: bool, measured: float) -> Iterator[Finding]:
    share = row.hvp_ms / measured
    if row.wasted_flops or row.wasted_ms / measured >= NOTABLE_SHARE:
        amount = f"{row.wasted_flops / 1e6:,.1f} MFLOP" if row.wasted_flops else f"{row.wasted_ms:.2f} ms of work"
        advice = _USE_FAST if stock else "Make its backward skip the gradients that go unused."
        evidence = f"It computes {amount} that nothing uses."
        yield Finding(row.name, "discarded terms", row.wasted_ms / measured, evidence, advice)

    slow = [c for c in row.convolutions if _is_slow(c, machine)]
    slow_share = min(sum(c.ms for c in slow) / measured, share)
    if slow_share >= 2 * NOTABLE_SHARE:
        worst = max(slow, key=lambda c: c.ms)
        evidence = (
            f"A {worst.kind} convolution with kernel {shape(worst.kernel)} and dilation {shape(worst.dilation)} "
            f"runs at {worst.flops_per_second / 1e9:,.0f} GFLOP/s, where this machine reaches "
            f"{machine.flops_per_second / 1e9:,.0f}."
        )
        advice = _USE_FAST if worst.kind == SWAPPED else "This shape suits the library badly. Try backend='compiled'."
        yield Finding(row.name, "slow convolution", slow_share, evidence, advice)

    swarming = row.kernels >= SWARM_KERNELS * max(row.calls, 1) and not row.hvp_flops
    if swarming and row.calls:
        evidence = f"It launches {row.kernels:,} elementwise kernels and reductions."
        yield Finding(row.name, "many small kernels", share, evidence, _USE_FAST if stock else _USE_COMPILED)

    earlier = row.forward_ms + row.backward_ms
    unexplained = row.hvp_ms - max(row.wasted_ms, slow_share * measured, row.kernels * machine.launch_ms)
    if unexplained / measured >= 10 * NOTABLE_SHARE and unexplained > SLOW_SECOND_RATIO * earlier:
        evidence = f"It takes {row.hvp_ms:,.1f} ms in the product, and {earlier:,.2f} ms in both earlier passes."
        advice = "Look at the backward of its backward: write it with fewer, larger tensor operations."
        yield Finding(row.name, "slow second derivative", unexplained / measured, evidence, advice)


def _is_slow(convolution: Convolution, machine: Machine) -> bool:
    more_than_a_launch = convolution.ms > 50 * machine.launch_ms
    return more_than_a_launch and convolution.flops_per_second < SLOW_RATE * machine.flops_per_second
