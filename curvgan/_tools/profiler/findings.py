"""Turns measurements into causes. No rule here looks at a layer's type."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from curvgan._core.text import shape
from curvgan._tools.profiler.attribution import ACCUMULATION, FLAT_VECTORS, UNATTRIBUTED
from curvgan._tools.profiler.records import SWAPPED, Finding, Machine, Row, TimedConvolution

NOTABLE_SHARE = 0.01
SLOW_RATE = 1 / 3  # A convolution is slow if it reaches less than this share of the machine's rate.
SWARM_KERNELS = 45  # A layer has many small kernels if one call of it launches this many.
SLOW_SECOND_RATIO = 5  # A second derivative is slow if it takes this many times as long as both earlier passes.
LAUNCH_BOUND_SHARE = 0.5
_LEAST_NAMED = 0.001  # A layer with a smaller share is only counted in the text of a finding.


class Subject(NamedTuple):
    """What was profiled: its name, the time that a row spends on it, and the advice that fits it."""

    name: str
    ms_of: Callable[[Row], float]
    use_fast: str
    use_compiled: str
    skip_unread: str = ""


_FUSES = "which fuses small kernels and replays them as one graph on a GPU."
PRODUCT = Subject(
    "product",
    lambda row: row.hvp_ms,
    "Use backend='fast', or run the forward pass inside fast_double_backward().",
    f"Use backend='compiled', {_FUSES}",
)
WHOLE_STEP = Subject(
    "step",
    lambda row: row.all_passes_ms,
    "Compile the network with curvgan.compile, or run its forward pass inside fast_double_backward().",
    f"Use curvgan.compile or optimizer.compile(), {_FUSES}",
    " A gradient that nobody reads, such as the images', is left out by backward(inputs=list(D.parameters())).",
)


def diagnose(
    rows: Sequence[Row], machine: Machine, *, backend: str, total_ms: float, subject: Subject = PRODUCT
) -> list[Finding]:
    """The findings, most costly first. One that rests on a time has to hold at the low end of that time's interval."""
    measured = sum(map(subject.ms_of, rows))
    # No change to the user's code could mend the other rows.
    theirs = [row for row in rows if row.name not in (FLAT_VECTORS.name, ACCUMULATION.name, UNATTRIBUTED.name)]
    if any(row.compiled_ms for row in rows):
        return sorted(_left_eager(theirs, subject, measured), key=lambda finding: -finding.share)
    findings = [finding for row in theirs for finding in _about(row, machine, backend != "fast", measured, subject)]
    kernels = sum(row.kernels for row in rows)
    share = min(kernels * machine.launch_ms / total_ms, 1.0)
    if share >= LAUNCH_BOUND_SHARE and theirs:
        busiest = max(theirs, key=lambda row: row.kernels)
        evidence = (
            f"The {subject.name} launches {kernels:,} kernels, {busiest.kernels:,} of them here, and even an empty one "
            f"takes {machine.launch_ms * 1e3:.0f} microseconds in a backward pass."
        )
        findings.append(
            Finding(
                busiest.name, "bound by launches", share, evidence, f"{subject.use_compiled} Or raise the batch size."
            )
        )
    return sorted(findings, key=lambda finding: -finding.share)


def _left_eager(rows: Sequence[Row], subject: Subject, measured: float) -> Iterator[Finding]:
    for row in rows:
        ms = subject.ms_of(row) - row.compiled_ms
        if (ms - row.below_ms) / measured >= 5 * NOTABLE_SHARE:
            evidence = f"It spends {ms:,.2f} ms in Python and in PyTorch's own operators."
            advice = "Compile that part too. If it is compiled already, curvgan.explain tells what is in the way."
            yield Finding(row.name, "outside compiled code", ms / measured, evidence, advice)


def _about(row: Row, machine: Machine, stock: bool, measured: float, subject: Subject) -> Iterator[Finding]:
    share = subject.ms_of(row) / measured
    certain = 1 - row.below_ms / (subject.ms_of(row) or 1)
    if row.wasted_flops or certain * row.wasted_ms / measured >= NOTABLE_SHARE:
        amount = f"{row.wasted_flops / 1e6:,.1f} MFLOP" if row.wasted_flops else f"{row.wasted_ms:.2f} ms of work"
        advice = subject.use_fast if stock else "Make its backward skip the gradients that go unused."
        evidence = f"It computes {amount} that nothing uses."
        yield Finding(row.name, "discarded terms", row.wasted_ms / measured, evidence, advice + subject.skip_unread)

    slow = [c for c in row.convolutions if _is_slow(c, machine)]
    slow_share = min(sum(c.ms for c in slow) / measured, share)
    if min(slow_share, certain * share) >= 2 * NOTABLE_SHARE:
        worst = max(slow, key=lambda c: c.ms)
        evidence = (
            f"One {worst.kind} convolution with kernel {shape(worst.kernel)} and dilation {shape(worst.dilation)} "
            f"runs at {worst.flops_per_second / 1e9:,.0f} GFLOP/s, where this machine reaches "
            f"{machine.flops_per_second / 1e9:,.0f}."
        )
        advice = subject.use_fast if worst.kind == SWAPPED else "This shape suits the library badly. Try compiling."
        yield Finding(row.name, "slow convolution", slow_share, evidence, advice)

    swarming = row.kernels >= SWARM_KERNELS * max(row.calls, 1) and not (row.flops or row.hvp_flops)
    if swarming and row.calls:
        evidence = f"It launches {row.kernels:,} elementwise kernels and reductions."
        yield Finding(
            row.name, "many small kernels", share, evidence, subject.use_fast if stock else subject.use_compiled
        )

    earlier = row.forward_ms + row.backward_ms
    unexplained = row.hvp_ms - max(row.wasted_ms, slow_share * measured, row.kernels * machine.launch_ms)
    least = unexplained - row.below_ms
    if least / measured >= 10 * NOTABLE_SHARE and least > SLOW_SECOND_RATIO * earlier:
        evidence = (
            f"It takes {row.hvp_ms:,.1f} ms in the second backward pass, and {earlier:,.2f} ms in both earlier passes."
        )
        advice = "Look at the backward of its backward: write it with fewer, larger tensor operations."
        yield Finding(row.name, "slow second derivative", unexplained / measured, evidence, advice)


def _is_slow(convolution: TimedConvolution, machine: Machine) -> bool:
    more_than_a_launch = convolution.ms > 50 * machine.launch_ms
    rate = machine.reliable_flops_per_second or machine.flops_per_second
    return more_than_a_launch and convolution.flops_per_second < SLOW_RATE * rate


def _grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.cause, finding.advice), []).append(finding)
    return sorted(groups.values(), key=lambda group: -sum(finding.share for finding in group))


def describe_minor(findings: Sequence[Finding]) -> Iterator[str]:
    for group in _grouped(findings):
        if sum(finding.share for finding in group) < NOTABLE_SHARE:
            layers = ", ".join(finding.layer for finding in group)
            yield f"Too small to matter at this size: {group[0].cause} in {layers}. {group[0].advice}"


def describe(findings: Sequence[Finding], shown: int | None) -> Iterator[str]:
    """Describe each cause that is worth a notable share of the time."""
    notable = [group for group in _grouped(findings) if sum(f.share for f in group) >= NOTABLE_SHARE]
    for position, group in enumerate(notable, 1):
        worst = group[0]
        named = [finding for finding in group[:shown] if finding.share >= _LEAST_NAMED]
        places = [f"{finding.layer} ({finding.share:.1%})" for finding in named]
        places += [f"{len(group) - len(places)} more"] * (len(group) > len(places))
        yield (
            f"{position}. {worst.cause.capitalize()}, {sum(f.share for f in group):.0%} of the time, in "
            f"{', '.join(places)}.\n{worst.layer}: {worst.evidence}\n{worst.advice}"
        )
