"""The profile of a plain step, and of compiled code, layer by layer."""

import copy
import csv
import io
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import curvgan
from tests.helpers import compiling

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
# Of one product with each layer's weight, at a batch of 8.
FIRST, MIDDLE = 2 * 8 * 6 * 16, 2 * 8 * 16 * 32


def critic():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))


def r1(D, real):
    real = real.detach().requires_grad_()
    scores = D(real)
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    return F.softplus(-scores).mean() + slope.square().sum()


def rows_of(run):
    return {row["name"]: row for row in run["layers"]}


def as_written(step, *batch):
    return curvgan.profile(step, *batch, backend="as written", repeats=1)


@pytest.mark.parametrize("returns_its_loss", [False, True])
def test_each_layer_has_its_three_passes(returns_its_loss):
    D, real = critic(), torch.randn(8, 6)
    report = as_written(lambda x: r1(D, x) if returns_its_loss else r1(D, x).backward(), real)
    found = report.to_dict()
    rows = rows_of(found)
    assert {name for name, row in rows.items() if row["flops"]} == {"D.0", "D.2", "D.4"}
    # The forward and the first backward pass take one product each, and the second backward pass two for each of those.
    assert [(rows[name]["flops"], rows[name]["hvp_flops"]) for name in ("D.0", "D.2")] == [
        (6 * FIRST, 4 * FIRST),
        (6 * MIDDLE, 4 * MIDDLE),
    ]
    assert all(rows[f"D.{layer}"][key] > 0 for layer in range(5) for key in ("forward_ms", "backward_ms", "hvp_ms"))
    assert (rows["(step) softplus"]["backward_ms"], rows["D.0"]["calls"], found["attributed_fraction"]) == (0, 1, 1)
    # The second backward pass also gives the input its gradient, which is thrown away.
    assert [rows[name]["wasted_flops"] for name in ("D.0", "D.2")] == [FIRST, 0]
    assert ("the loss that it returns" in str(report)) == returns_its_loss


def test_the_advice_on_an_unread_gradient_works():
    D, real = critic(), torch.randn(8, 6)
    assert "backward(inputs=" in as_written(lambda x: r1(D, x), real).text(width=500, full=True)
    rows = rows_of(as_written(lambda x: r1(D, x).backward(inputs=list(D.parameters())), real).to_dict())
    assert (rows["D.0"]["wasted_flops"], rows["D.0"]["hvp_flops"]) == (0, 3 * FIRST)


def test_a_step_without_a_penalty_has_no_second_pass_also_under_a_checkpoint():
    D = critic()
    rows = rows_of(
        as_written(lambda x: checkpoint(D, x, use_reentrant=False).sum().backward(), torch.randn(8, 6)).to_dict()
    )
    assert rows["D.2"]["backward_ms"] > 0
    assert not any(row["hvp_ms"] for row in rows.values())


def test_one_network_alone_gets_a_step_with_r1():
    rows = rows_of(as_written(critic(), torch.randn(8, 6)).to_dict())
    assert rows["Sequential.2"]["hvp_flops"] == 4 * MIDDLE


def test_a_gradient_that_is_thrown_away_is_a_finding():
    D = critic()

    def step(x):
        D(x).sum().backward()
        D[2].weight.grad = None

    found = as_written(step, torch.randn(8, 6)).to_dict()
    assert {name: row["wasted_flops"] for name, row in rows_of(found).items() if row["wasted_flops"]} == {"D.2": MIDDLE}
    assert ("D.2", "discarded terms") in {(own["layer"], own["cause"]) for own in found["findings"]}


class Trainer:
    def __init__(self):
        self.G, self.D = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Dropout()), critic()
        nn.utils.parametrizations.spectral_norm(self.D[2])
        self.optimizer = torch.optim.Adam(self.D.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.average, self.replay = copy.deepcopy(self.D), torch.zeros(2**20 + 64)
        self.count, self.log, self.fails = 0, [], False

    def step(self, real):
        self.optimizer.zero_grad()
        self.G.requires_grad_(False)
        loss = r1(self.D, real.requires_grad_()) + random.random() * self.D(self.G(torch.randn(8, 2))).mean()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        for mean, weight in zip(self.average.parameters(), self.D.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.5)
        self.replay[1:9] += 1
        self.count += 1
        self.log.append(loss.item())
        assert not self.fails

    def state(self):
        modules = self.G, self.D, self.average
        weights = [(p.grad, p.requires_grad) for module in modules for p in module.parameters()]
        moments = self.optimizer.state_dict()["state"], self.optimizer.param_groups[0]["lr"], self.schedule.last_epoch
        others = self.replay, self.count, self.log, torch.get_rng_state(), random.getstate()[1]
        return copy.deepcopy([[module.state_dict() for module in modules], weights, moments, others])


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_step_that_trains_leaves_no_trace(earlier_steps, hidden, monkeypatch):
    compiling.without_machine_code(monkeypatch)
    trainer, real = Trainer(), torch.randn(8, 6)
    for _ in range(earlier_steps):
        trainer.step(real.clone())
    before = trainer.state()
    # Through an iterator, nothing is found before the step runs. Only its plain numbers are then out of reach.
    steps = iter([trainer.step] * 100)
    found = curvgan.profile((lambda x: next(steps)(x)) if hidden else trainer.step, real, repeats=1).to_dict()
    if hidden:
        trainer.count, trainer.schedule.last_epoch, trainer.log[earlier_steps:] = earlier_steps, earlier_steps, []
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)
    assert not real.requires_grad
    assert set(rows_of(found)) >= ({"Sequential.4", "Sequential#2.1"} if hidden else {"D.4", "G.1"})
    assert "(optimizer) Adam" in rows_of(found)
    assert found["compiled_speedup"] == found["total_ms"] / found["compared"][0]["total_ms"]
    with pytest.raises(curvgan.CurvganError, match="not compiled"):
        curvgan.explain(trainer.D)


def test_nor_does_one_that_raises():
    trainer, real = Trainer(), torch.randn(8, 6)
    trainer.fails, before = True, trainer.state()
    with pytest.raises(AssertionError):
        curvgan.profile(trainer.step, real)
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)


@pytest.mark.parametrize("generate", [True, False])
@pytest.mark.parametrize("what", ["module", "function"])
def test_compiled_code_is_divided_among_the_layers(what, generate):
    D, real, options = critic(), torch.randn(8, 6), {"generate": generate, "strict": True}
    compiled = curvgan.compile(D, **options) if what == "module" else curvgan.compile(lambda x: r1(D, x), **options)
    report = curvgan.profile((lambda x: r1(D, x)) if what == "module" else compiled, real, repeats=1)
    found = report.to_dict()
    rows = rows_of(found)
    assert rows["D.2"]["flops"] - rows["D.2"]["hvp_flops"] == 2 * MIDDLE
    assert rows["D.2"]["hvp_flops"] in (3 * MIDDLE, 4 * MIDDLE)
    assert all(rows["D.2"][key] > 0 for key in ("forward_ms", "backward_ms", "hvp_ms", "compiled_ms"))
    assert (rows["D.1"]["flops"], rows["D.1"]["compiled_ms"] > 0) == (0, True)
    assert ("one by one" in report.text(width=500)) != generate
    assert not any(row["compiled_ms"] for row in found["compared"][0]["layers"])
    assert not curvgan.explain(compiled).obstacles


def test_modules_that_share_a_plan_keep_their_own_rows():
    critics = curvgan.compile(nn.ModuleDict({"a": critic(), "b": critic()}), generate=False, strict=True)
    report = as_written(lambda x: r1(critics["a"], x) + r1(critics["b"], x) + r1(critics["b"], x), torch.randn(8, 6))
    rows = rows_of(report.to_dict())
    assert rows["critics.b.2"]["flops"] == 2 * rows["critics.a.2"]["flops"] > 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_compiled_backend_has_the_rows_of_the_fast_one(device):
    G, D = (network.to(device) for network in curvgan.models.dcgan(size=16, width=4))
    z = torch.randn(4, 100, 1, 1, device=device)
    game = curvgan.Game({"G": G, "D": D}, lambda z: F.softplus(D(G(z))).mean(), maximize="G")
    found = curvgan.profile(game, z, backend=["compiled", "fast"], repeats=1).to_dict()
    compiled, fast = rows_of(found), rows_of(found["compared"][0])
    for name in (name for name, row in fast.items() if "Conv" in row["type"]):
        assert compiled[name]["compiled_ms"] > 0
        # The last layer's products are so small that they are fused into loops, whose FLOPs are not counted.
        assert compiled[name]["hvp_flops"] == fast[name]["hvp_flops"] or (name == "D.main.5" and z.is_cpu), name


def test_a_game_optimizers_step_is_profiled_and_taken_back(monkeypatch):
    compiling.without_machine_code(monkeypatch)
    (G, D), z = curvgan.models.mlp(), torch.randn(8, 16)
    game = curvgan.Game({"gen": G, "critic": D}, lambda z: D(G(z)).square().mean(), maximize="gen")
    optimizer = curvgan.optim.Consensus(game, torch.optim.Adam(game.parameters()))
    optimizer.step(z)
    before = copy.deepcopy([game.parameters(), optimizer.base.state_dict()["state"]])
    report = curvgan.profile(optimizer.step, z, repeats=1)
    torch.testing.assert_close([game.parameters(), optimizer.base.state_dict()["state"]], before, rtol=0, atol=0)
    for run in (report.to_dict(), *report.to_dict()["compared"]):
        assert {name.partition(".")[0] for name, row in rows_of(run).items() if row["hvp_flops"]} == {"gen", "critic"}
    assert "optimizer.compile()" in report.text(width=500)


def test_a_profile_comes_as_a_figure_and_as_csv(tmp_path):
    critics = nn.ModuleDict({"=$x^$": critic()})
    report = as_written(critics["=$x^$"], torch.randn(8, 6))
    report.figure().savefig(tmp_path / "profile.pdf")
    assert b"/Type3" not in (tmp_path / "profile.pdf").read_bytes()
    rows = list(csv.DictReader(io.StringIO(report.to_csv(tmp_path / "profile.csv"))))
    assert [float(row["hvp_ms"]) for row in rows] == [row["hvp_ms"] for row in report.to_dict()["layers"]]
    assert "<img" in report._repr_html_()


@pytest.mark.parametrize(
    ("message", "step", "options"),
    [
        ("without calling it", torch.ones(()), {}),
        ("has no backend 'func'", print, {"backend": "func"}),
        ("a step has none", print, {"block": None}),
        ("nothing that can be differentiated", nn.Identity(), {}),
    ],
)
def test_bad_requests_are_refused(message, step, options):
    with pytest.raises(curvgan.CurvganError, match=message):
        curvgan.profile(step, torch.ones(2, dtype=torch.long), **options)
