"""The profile of generated code."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._compiler.capture.pending import Pending
from tests.helpers import compiling

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def test_each_kind_of_work_is_counted(monkeypatch):
    compiling.let_win(monkeypatch, "direct")
    layer, x = nn.Conv2d(8, 16, 3, bias=False), torch.randn(8, 8, 18, 18)
    loss = curvgan.compile(lambda: F.gelu(layer(x)).cumsum(1).sum(), strict=True)
    profile = curvgan.profile_compiled(lambda: loss().backward(), steps=3)

    kernels = {own.name: own for own in profile.kernels if own.kind == "kernel"}
    assert kernels.keys() == {f"direct to_{end} 8x8x18x18 * 16x8x3x3" for end in ("small", "weight")}
    for own in kernels.values():
        assert (own.calls, own.flops) == (1, 2 * (8 * 16 * 16 * 16) * (8 * 3 * 3))
        assert own.bytes == x.nbytes + layer.weight.nbytes + 4 * 8 * 16 * 16 * 16
    assert any(own.kind == "loop" and "gelu" in own.name for own in profile.kernels)
    assert any(own.kind == "pytorch" and own.name.startswith("cumsum") for own in profile.kernels)
    times = [own.ms for own in profile.kernels]
    assert times == sorted(times, reverse=True)
    assert 0 < sum(times) < profile.step_ms
    assert all(word in profile.text(full=True) for word in ("GFLOP/s", "GB/s", "outside compiled code", "cumsum"))


def test_our_time_is_told_from_the_users(monkeypatch):
    """The clock stands still, except where the user's code or a check of ours moves it."""
    now, layer, x = [0.0], nn.Linear(3, 3), torch.randn(2, 3)

    def taking(ms, function):
        return lambda *args: now.append(now.pop() + ms / 1e3) or function(*args)

    monkeypatch.setattr(Pending, "require_unchanged", taking(2000, Pending.require_unchanged))
    loss = curvgan.compile(taking(3000, lambda: layer(x).tanh().sum()), strict=True)
    clock = SimpleNamespace(perf_counter=lambda: now[0])
    monkeypatch.setattr("curvgan.measure.time", clock)
    monkeypatch.setattr("curvgan._tools.profiler.compiled.measure_peaks", lambda: None)
    profile = curvgan.profile_compiled(taking(4000, lambda: loss().backward()))
    kernels_ms = sum(kernel.ms for kernel in profile.kernels)
    assert (profile.curvgan_ms + kernels_ms, profile.user_ms) == pytest.approx((2000, 7000))


def test_a_profiled_step_is_the_same_step():
    def trained(steps_of):
        torch.manual_seed(0)
        (G, D), z, calls = curvgan.models.mlp(), torch.randn(64, 16), []
        game = curvgan.Game({"G": G, "D": D}, lambda: calls.append(1) or D(G(z)).square().mean(), maximize="G")
        optimizer = curvgan.optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.01))
        optimizer.compile(strict=True)
        steps_of(optimizer.step)
        return len(calls), list(game.parameters())

    count, profiled = trained(curvgan.profile_compiled)
    _, plain = trained(lambda step: [step() for _ in range(count)])
    torch.testing.assert_close(profiled, plain, rtol=0, atol=0)


def test_a_step_that_is_not_compiled_is_refused():
    with pytest.raises(curvgan.CurvganError, match=r"optimizer\.compile\(\)"):
        curvgan.profile_compiled(lambda: torch.ones(3).sum())
    for step, steps in ((None, 1), (print, 0)):
        with pytest.raises(curvgan.CurvganError, match="a function without arguments"):
            curvgan.profile_compiled(step, steps=steps)
