import json
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import curvgan
from curvgan._tools.profiler.findings import diagnose
from curvgan._tools.profiler.records import SWAPPED, Machine, Row, TimedConvolution
from tests.helpers import games, oracles

profile = partial(curvgan.profile, repeats=1)


def fake_only(G, D, z):
    return curvgan.Game({"G": G, "D": D}, lambda: F.softplus(D(G(z))).mean(), maximize="G")


def rows(report):
    return {row["name"]: row for row in report["layers"]}


def blamed(report, cause):
    return {finding["layer"] for finding in report["findings"] if finding["cause"] == cause}


@pytest.mark.parametrize(
    ("block", "megaflops", "culprits"),
    [(("G", "D"), 201, ["D.main.1", "D.main.2", "D.main.3"]), (("D", "G"), 417, [f"G.main.{i}" for i in (1, 2, 3, 4)])],
)
def test_wasted_convolutions_are_measured_and_named(block, megaflops, culprits):
    game = fake_only(*curvgan.models.dcgan_plain(), torch.randn(2, 100, 1, 1))
    stock = profile(game, block=block, backend=["autograd", "fast"]).to_dict()
    (fast,) = stock["compared"]
    assert sum(row["wasted_flops"] for row in stock["layers"]) / 2e6 == pytest.approx(megaflops, abs=1)
    assert set(culprits) <= blamed(stock, "discarded terms")
    assert not any(row["wasted_flops"] for row in fast["layers"])
    assert round(sum(row["hvp_flops"] for row in fast["layers"]) / 2e6) == 1241
    assert min(stock["attributed_fraction"], fast["attributed_fraction"]) >= 0.95
    (swapped,) = (c for c in rows(stock)[culprits[0]]["convolutions"] if c["kind"] == SWAPPED)
    assert (swapped["dilation"], swapped["input"][1], swapped["wasted"]) == ([2, 2], 2, True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_rows_add_up_and_a_layer_called_twice_has_one(device):
    game, batch = games.zero_sum("autograd", device=device)
    report = profile(game, *batch, block=None).to_dict()
    with game.linearize(*batch) as point:
        jacobian, v = point.jacobian(), point.field()
        assert sum(row["hvp_flops"] for row in report["layers"]) == oracles.convolution_flops(lambda: jacobian @ v)
    layers = rows(report)
    assert len(layers) == len(report["layers"])
    assert (layers["D.0"]["calls"], layers["G.0"]["calls"], layers["D"]["kernels"]) == (2, 1, 0)
    assert layers["(loss) softplus"]["kernels"] > 0 < layers["(gradient accumulation)"]["kernels"]
    assert all(layers["D.1"][key] > 0 for key in ("forward_ms", "backward_ms", "hvp_ms", "kept_bytes"))
    assert blamed(report, "many small kernels") == {"G.1", "D.1"}
    assert len({(f["layer"], f["cause"]) for f in report["findings"]}) == len(report["findings"])
    assert {finding["layer"] for finding in report["findings"]} <= set(layers)
    assert not blamed(profile(game, *batch, block=None, backend="fast").to_dict(), "many small kernels")


class CostlyTwice(torch.autograd.Function):
    """The backward of a square, whose own backward does needless work in NumPy."""

    @staticmethod
    def forward(ctx, grad, x):
        ctx.save_for_backward(grad, x)
        return 2 * grad * x

    @staticmethod
    def backward(ctx, u):
        np.linalg.matrix_power(np.eye(700), 64)
        return tuple(torch.from_numpy(2 * u.numpy() * t.detach().numpy()) for t in reversed(ctx.saved_tensors))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return CostlyTwice.apply(grad, *ctx.saved_tensors)


class Planted(nn.Module):
    def forward(self, x):
        return Square.apply(x)


@pytest.mark.parametrize("name", ["D.1", "(loss) Square"])
def test_a_planted_slow_second_derivative_comes_first(name):
    G, D = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), Planted(), nn.Linear(2, 1))
    middle = D[1] if name == "D.1" else Square.apply
    game = curvgan.Game({"G": G, "D": D}, lambda: D[2](middle(D[0](G(torch.ones(4, 2))))).sum(), maximize="G")
    report = profile(game).to_dict()
    assert report["layers"][0]["name"] == report["findings"][0]["layer"] == name
    assert report["findings"][0]["cause"] == "slow second derivative"
    assert rows(report)["G"]["wasted_flops"] == 0 < rows(report)["G"]["hvp_flops"]


def test_a_penalty_lands_on_the_layers_that_it_differentiates():
    G, D, (real, z) = games.mini_pair()

    def loss():
        fake = G(z)
        return torch.autograd.grad(D(fake).sum(), fake, create_graph=True)[0].square().sum() + D(real).mean()

    report = profile(curvgan.Game({"G": G, "D": D}, loss, maximize="G"), backend="fast").to_dict()
    assert {row["name"] for row in report["layers"] if row["hvp_flops"]} == {"G.0", "G.3", "D.0", "D.3"}


def test_work_from_before_the_loss_is_not_counted_as_attributed():
    G, D, (_, z) = games.mini_pair()
    fake = G(z)
    report = profile(curvgan.Game({"G": G, "D": D}, lambda: D(fake).square().sum(), maximize="G")).to_dict()
    assert rows(report)["(unattributed)"]["hvp_flops"] > 0
    assert report["attributed_fraction"] < 1


def test_findings_follow_the_numbers():
    machine = Machine(flops_per_second=1e11, launch_ms=0.005)

    def causes(rate, kernels):
        convolution = TimedConvolution(SWAPPED, [3, 8, 8, 8], [4, 8, 4, 4], [1, 1], [2, 2], 10**6, 9.0, rate)
        row = Row("D.0", "Conv2d", 1, 5.0, 5.0, 10.0, hvp_flops=10**6, kernels=kernels, convolutions=[convolution])
        return [finding.cause for finding in diagnose([row], machine, backend="autograd", total_ms=10.0)]

    assert (causes(9e10, 5), causes(1e9, 5), causes(9e10, 1500)) == ([], ["slow convolution"], ["bound by launches"])


@pytest.mark.parametrize("fails_at", [None, 1, 3])
def test_profiling_leaves_no_trace(fails_at):
    G, D, (_, z) = games.mini_pair()
    calls = []

    def loss():
        calls.append(1)
        return F.dropout(D(G(z))).square().mean() / (1 / (len(calls) != fails_at))

    before, game = oracles.snapshot(G, D), curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    if fails_at:
        with pytest.raises(ZeroDivisionError):
            profile(game)
    else:
        profile(game, backend=["fast", "func"])
    assert oracles.same(oracles.snapshot(G, D), before)


def test_markup_in_names_stays_text(tmp_path):
    pytest.importorskip("matplotlib"), pytest.importorskip("rich")
    name = "[red]<b>$x^$:smile:[/x]"
    game = fake_only(nn.Linear(2, 2), nn.Sequential(OrderedDict({name: nn.Linear(2, 1)})), torch.ones(3, 2))
    report = profile(game, backend=["autograd", "func"])
    report.save_chart(tmp_path / "chart.svg"), report.save_trace(tmp_path / "trace.json")
    assert name in str(report)
    assert "func gives totals only" in str(report)
    assert max(map(len, str(report).splitlines())) <= 80
    assert "<b>" not in report._repr_html_()
    assert "[red]&lt;b&gt;$x^$" in report._repr_html_()
    assert "[red]&lt;b&gt;$x^$" in (tmp_path / "chart.svg").read_text()
    assert f"D.{name}" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}


def test_the_work_grows_with_the_depth_and_no_faster():
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    def operators(depth):
        D = nn.Sequential(*[layer for _ in range(depth) for layer in (nn.Linear(2, 2), nn.Tanh())])
        with Count() as count:
            profile(fake_only(nn.Linear(2, 2), D, torch.ones(3, 2)))
        return count.calls

    assert operators(40) <= 10 * operators(4)


@pytest.mark.parametrize("options", [{"block": "GD"}, {"block": ("G", "E")}, {"backend": []}, {"repeats": 0}])
def test_bad_options_are_refused(options):
    game, batch = games.zero_sum()
    with pytest.raises(curvgan.CurvganError):
        curvgan.profile(game, *batch, **options)
