"""Steps with unusual bases, losses and games."""

import operator
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import optim


def bilinear():
    x, y = (torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in "xy")
    return curvgan.Game({"x": x, "y": y}, lambda: x @ y, maximize="y")


def test_a_base_that_edits_its_gradients_leaves_the_methods_memory_alone():
    class Momentum(optim.DirectionOptimizer):
        def direction(self, point):
            self.memory["last"] = point.field()
            return self.memory["last"]

    class Editing(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.zero_()

    game = bilinear()
    method = Momentum(game, Editing(game.parameters()))
    method.step()
    assert method.memory["last"].tolist() == [1, 1, -1, -1]


def test_a_base_that_differentiates_its_gradients_is_refused():
    class Curved(torch.optim.SGD):
        def step(self):
            parameters = self.param_groups[0]["params"]
            torch.autograd.grad([p.grad for p in parameters], parameters, [p.grad for p in parameters])

    game = bilinear()
    with pytest.raises(curvgan.CurvganError, match="Curved differentiates its gradients"):
        optim.Simultaneous(game, Curved(game.parameters())).step()


WRITES = {
    **{name: getattr(operator, name) for name in ("ior", "iand", "ixor", "ilshift", "irshift", "iadd", "imod")},
    "inplace": lambda tensor, number: F.threshold(tensor, 9, number, inplace=True),
    "out": lambda tensor, number: torch.add(tensor, number, out=tensor),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_failed_step_undoes_each_kind_of_write(name, is_compiled):
    G, D = nn.Linear(2, 2), nn.Linear(2, 1)
    D.seen = torch.full((3, 4), 5)
    game = curvgan.Game({"G": G, "D": D}, lambda x: D(G(x)).mean() * WRITES[name](D.seen, 3).sum(), maximize="G")
    method = optim.Consensus(game, torch.optim.SGD(game.parameters()))
    if is_compiled:
        method.compile(generate=False)
    with pytest.raises(curvgan.CurvganError, match="nothing has changed"):
        method.step(torch.full((4, 2), torch.nan))
    assert (D.seen == 5).all()


def test_lookahead_runs_a_compiled_method_compiled():
    game = bilinear()
    inner = optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.01))
    outer = optim.Lookahead(game, optim.Lookahead(game, inner))
    inner.compile(generate=False, strict=True)
    for _ in range(4):
        outer.step()
    assert curvgan.explain(inner).compiled_calls == 3


SIGN, IS_REVERSED, CALLS = 1.0, False, 0
SETTINGS, TABLE, SCALE = types.SimpleNamespace(sign=1.0), {"sign": [1.0]}, torch.ones(())


def helper():
    return SIGN


class Scaled(torch.autograd.Function):
    sign = 1.0

    @staticmethod
    def forward(ctx, x):
        global CALLS
        CALLS += 1
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        factor = helper() * Scaled.sign * SETTINGS.sign * TABLE["sign"][0] * SCALE
        return gradient * (-factor if IS_REVERSED else factor)


SWITCHES = {
    "a global": lambda patch: patch.setitem(globals(), "SIGN", 0.5),
    "a flag": lambda patch: patch.setitem(globals(), "IS_REVERSED", True),
    "a tensor": lambda patch: patch.setitem(globals(), "SCALE", torch.tensor(-1.0)),
    "the class": lambda patch: patch.setattr(Scaled, "sign", -1.0),
    "an attribute": lambda patch: patch.setattr(SETTINGS, "sign", -1.0),
    "a container": lambda patch: patch.setitem(TABLE, "sign", [-1.0]),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_function_is_judged_again_when_what_it_reads_changes_and_not_at_each_count(name, monkeypatch):
    G, D, x = nn.Linear(2, 2), nn.Linear(2, 1), torch.randn(4, 2)

    def product():
        return curvgan.mixed_hvp(lambda: D(Scaled.apply(G(x))).square().mean(), G, D)

    for _ in range(12):
        product()
    with monkeypatch.context() as patch:
        patch.setattr("curvgan._rules.functions.verdicts.judge", None)
        product()
    SWITCHES[name](monkeypatch)
    with pytest.raises(curvgan.CurvganError, match="not the derivative"):
        product()


def bilevel(decay):
    rate, w = (torch.ones(1, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def losses():
        outer = (w - 3).square().sum()
        return {"rate": outer + decay * rate.square().sum() if decay else outer, "w": (w - rate).square().sum()}

    return curvgan.Game({"rate": rate, "w": w}, losses), rate


@pytest.mark.parametrize("decay", [0, 1])
def test_a_bilevel_game_is_sound(decay):
    game, rate = bilevel(decay)
    assert curvgan.check(game).ok
    with game.linearize() as point:
        assert point.jacobian().to_dense().tolist() == [[2 * decay, 0], [-2, 2]]
    optim.Stackelberg(game, torch.optim.SGD(game.parameters(), 0.1), leader="rate").step()
    assert rate.item() == pytest.approx(1.4 - 0.2 * decay)


def test_but_a_method_that_would_never_move_its_leader_says_so():
    game, _ = bilevel(0)
    with pytest.warns(curvgan.CurvganWarning, match="such as Stackelberg"):
        optim.CGD(game).step()
