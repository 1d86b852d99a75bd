"""What a profile concludes on a machine whose speed is scripted. No test here reads a real clock for its answer."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import curvgan
from curvgan._backends import with_timed_kernels
from curvgan._tools.profiler import products, rounds, steps
from curvgan._tools.profiler.findings import describe, diagnose
from curvgan._tools.profiler.records import Finding, Machine, Row, TimedConvolution
from tests.helpers import games


def scripted(monkeypatch, module, times, *, skipped):
    """Let the timed calls take these milliseconds in turn, after some that belong to the set-up."""
    times = itertools.chain([1.0] * skipped, times)
    clock = SimpleNamespace(seconds=0.0, elapsed_ms=lambda: 1e3 * (clock.seconds - clock.start))

    def timed(work, _):
        ms = next(times)
        clock.seconds += ms / 1e3
        return work(), ms

    monkeypatch.setattr(module, "timed", timed)
    monkeypatch.setattr(rounds, "Clock", lambda: setattr(clock, "start", clock.seconds) or clock)


def report_of(monkeypatch, times, **options):
    scripted(monkeypatch, products, times, skipped=2)
    game, batch = games.zero_sum()
    return curvgan.profile(game, *batch, backend=["autograd", "fast"], **options)


def totals(report):
    first = report.to_dict()
    return [first, *first["compared"]]


def test_a_drift_cannot_turn_the_order_round(monkeypatch):
    """The machine grows ten times as slow. Timed after the other, the faster backend would lose."""
    times = [ms * slowdown for slowdown in np.geomspace(1, 10, 9) for ms in (20.0, 10.0)]
    report = report_of(monkeypatch, times, repeats=9)
    assert [run["rounds_ms"] for run in totals(report)] == [times[::2], times[1::2]]
    text = report.text(width=200)
    assert "Beside autograd, fast is 2.00 times as fast" in text
    assert "not steady" in text
    assert "not steady" in report.figure().axes[0].get_xlabel()


@pytest.mark.parametrize(
    ("times", "options", "count"),
    [
        ([20.0, 10.0], {}, 5),
        ([20.0, 10.0, 50.0, 40.0], {}, 40),
        ([2e3, 1e3, 5e3, 4e3], {"seconds": 25}, 5),
        ([1e5], {}, 3),
    ],
)
def test_rounds_go_on_until_they_are_steady_or_late(monkeypatch, times, options, count):
    runs = totals(report_of(monkeypatch, itertools.cycle(times), **options))
    assert [len(run["rounds_ms"]) for run in runs] == [count, count]
    assert runs[0]["is_steady"] == (len(times) == 2)
    assert (runs[0]["low_ms"], runs[0]["high_ms"]) == (min(times[::2]), max(times[::2]))


@pytest.mark.parametrize(("times", "repeats"), [([10.0, 14.0, 20.0, 11.0, 15.0, 9.0], 9), ([20.0, 10.0], 1)])
def test_no_winner_is_named_where_the_noise_does_not_allow_it(monkeypatch, times, repeats):
    text = report_of(monkeypatch, itertools.cycle(times), repeats=repeats).text(width=200)
    assert "The noise does not allow to tell 'fast' from 'autograd'" in text
    assert "times as fast" not in text


@pytest.mark.parametrize(("times", "is_clear"), [([20.0, 10.0], True), ([10.0, 14.0, 20.0, 11.0], False)])
def test_the_ways_of_a_step_take_turns_too(monkeypatch, times, is_clear):
    scripted(monkeypatch, steps, itertools.cycle(times), skipped=2)
    report = curvgan.profile(nn.Linear(2, 1), torch.ones(3, 2), backend=["as written", "fast"], repeats=6)
    assert ("fast is 2.00 times as fast" in report.text(width=200)) == is_clear
    for axes, run in zip(report.figure().axes, totals(report), strict=True):
        assert sum(bar.get_width() for bar in axes.patches) == pytest.approx(run["total_ms"])


def test_the_bars_add_up_to_the_legend(monkeypatch):
    plot = report_of(monkeypatch, itertools.cycle([200.0, 100.0]), repeats=3).figure()
    widths = [bar.get_width() for bar in plot.axes[0].patches]
    assert [sum(widths[: len(widths) // 2]), sum(widths[len(widths) // 2 :])] == pytest.approx([200, 100])
    assert [text.get_text() for text in plot.legends[0].texts][:2] == [
        "autograd: 200 ms (200 to 200)",
        "fast: 100 ms (100 to 100)",
    ]


@pytest.mark.parametrize("count", [5, 12, 40])
def test_the_interval_holds_the_true_median_of_skewed_times(count):
    samples = np.random.default_rng(0).lognormal(0, 1, (2000, count))
    held = np.mean([own.low <= 1 <= own.high for own in map(rounds.Estimate.of, samples.tolist())])
    assert 0.92 < held < 0.999


def test_fast_is_profiled_on_the_kernels_that_linearize_uses(monkeypatch):
    used = []
    point = products.Point
    monkeypatch.setattr(products, "Point", lambda *given: used.append(given[2].rules) or point(*given))
    game, batch = games.zero_sum()
    curvgan.profile(game, *batch, backend="fast", repeats=1)
    assert used == [with_timed_kernels("fast").rules] * 3


def causes(row, machine=None):
    machine = machine or Machine(1e11, 1e-6)
    return [finding.cause for finding in diagnose([row], machine, backend="autograd", total_ms=10.0)]


def test_our_own_rows_and_noisy_ones_get_no_blame():
    assert causes(Row("D.0", "Custom", 1, hvp_ms=10.0)) == ["slow second derivative"]
    assert causes(Row("D.0", "Custom", 1, hvp_ms=10.0, below_ms=9.5)) == []
    for name in ("(flat vectors)", "(gradient accumulation)", "(unattributed)"):
        assert causes(Row(name, "curvgan", hvp_ms=10.0, wasted_ms=5.0, kernels=10**7)) == []


def test_a_convolution_is_slow_only_beside_the_rate_that_the_machine_reaches_reliably():
    convolution = TimedConvolution("forward", [1], [1], [1], [1], 10**8, ms=5.0, flops_per_second=2e10)
    row = Row("D.0", "Conv2d", 1, forward_ms=5.0, hvp_ms=10.0, convolutions=[convolution])
    assert causes(row, Machine(1e11, 1e-6, 9e10)) == ["slow convolution"]
    assert causes(row, Machine(1e11, 1e-6, 3e10)) == []


def test_no_printed_finding_is_worth_nothing():
    shares = {"a": 0.2, "b": 0.0001}
    findings = [Finding(layer, "large", share, "", "") for layer, share in shares.items()]
    (text,) = describe([*findings, Finding("c", "small", 0.004, "", "")], None)
    assert text.startswith("1. Large, 20% of the time, in a (20.0%), 1 more.")
    game, batch = games.zero_sum()
    assert not re.search(r"[ (]0(\.0)?%", curvgan.profile(game, *batch, repeats=1).text(full=True, width=300))
