"""One step of each method against its dense formula, and the contract that all of them keep."""

import copy
import io
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import curvgan
from curvgan import optim
from tests.helpers import games, oracles
from tests.helpers.methods import (
    OPTIMIZERS,
    RATE,
    TIGHT,
    assert_identical,
    assert_matches_formula,
    every_optimizer,
    everything,
    over,
    solving,
)

# Those of release 0.1, with the settings of their stored states. test_methods.py has the others' formulas.
RELEASED = {
    "simultaneous": over(optim.Simultaneous),
    "alternating": over(optim.Alternating),
    "extragradient": over(optim.Extragradient),
    "optimistic": over(optim.Optimistic),
    "consensus": over(optim.Consensus, gamma=0.3),
    "sga": over(optim.SGA, lam=0.7, align=False),
    "aligned sga": over(optim.SGA, lam=0.7),
    "lcgd": over(optim.LCGD),
    "lola": over(optim.LOLA),
    "cgd": solving(optim.CGD, restart=5, **TIGHT),
    "acgd": solving(optim.ACGD, eps=0.1, **TIGHT),
    "ridge": solving(optim.FollowTheRidge, damping=0.5, restart=50, **TIGHT),
}


OPTIMIZERS |= RELEASED | {"optimistic in updates": over(optim.Optimistic, extrapolate="updates")}
OPTIMIZERS["sga in turns"] = lambda game, *more, **options: optim.Alternating(
    game, OPTIMIZERS["sga"](game, *more, **options)
)
WITH_MOMENTUM = "lead", "optimistic in updates"  # they keep moving at a rate of zero
every_released_optimizer = pytest.mark.parametrize("name", RELEASED)


@every_released_optimizer
@pytest.mark.parametrize("build", games.MINIATURES)
def test_one_step_equals_the_dense_formula(name, build):
    assert_matches_formula(name, build, "fast")


@pytest.mark.parametrize("name", ["consensus", "aligned sga", "lola", "cgd"])
@pytest.mark.parametrize("backend", ["autograd", "func", "finite-difference"])
def test_other_backends_take_the_same_step(name, backend):
    assert_matches_formula(name, games.three_players, backend)


@pytest.mark.cuda
@every_released_optimizer
@pytest.mark.parametrize("build", games.MINIATURES)
def test_one_step_on_a_gpu(name, build):
    assert_matches_formula(name, build, "fast", "cuda")


def test_alignment_flips_the_adjustment_at_an_unstable_point():
    steps = []
    for align in (False, True):
        game = games.scalar_game(lambda x, y: 3 * x * y + y**2 - x**2)
        optim.SGA(game, torch.optim.SGD(game.parameters(), 1.0), align=align).step()
        steps.append(1 - oracles.weights(game))
    assert [step.tolist() for step in steps] == [[1 + 15, -5 + 3], [1 - 15, -5 - 3]]


def started(name, seed=0, build=games.zero_sum):
    torch.manual_seed(seed)
    game, batch = build()
    plain = game.loss
    game.loss = lambda real, z, factor=1.0: plain(real, z + 0.1 * torch.randn_like(z)) * factor
    optimizer = OPTIMIZERS[name](game, partial(torch.optim.Adam, betas=(0.5, 0.9)), 1e-3)
    for _ in range(2):
        optimizer.step(*batch)
    return game, batch, optimizer


@every_optimizer
def test_a_stored_state_resumes_bit_for_bit(name):
    game, batch, optimizer = started(name)
    stored, models, file = optimizer.state_dict(), copy.deepcopy(games.modules(game)), io.BytesIO()
    torch.manual_seed(5)
    optimizer.step(*batch)
    expected = everything(game, optimizer)
    torch.save(stored, file)  # only now, to show that the step left the snapshot alone

    twin, _, resumed = started(name, seed=1)
    for module, model in zip(games.modules(twin), models, strict=True):
        module.load_state_dict(model.state_dict())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.manual_seed(5)
    resumed.step(*batch)
    assert_identical(everything(twin, resumed), expected)


@every_released_optimizer
def test_states_of_format_one_still_load(name):
    stored = torch.load(Path(__file__).parents[1] / "stored" / "optimizers_v1.pt", weights_only=True)[name]
    _, batch, optimizer = started(name, seed=1)
    optimizer.load_state_dict(stored)
    loaded = optimizer.state_dict()
    assert_identical((loaded["state"], loaded["memory"]), (stored["state"], stored["memory"]))
    assert loaded["settings"] == stored["settings"]
    assert optimizer.step(*batch).converged


class SteepBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.inf


@every_optimizer
@pytest.mark.parametrize("fault", ["loss", "gradient", "step"])
def test_a_batch_that_is_not_finite_changes_nothing(name, fault):
    game, batch, optimizer = started(name)
    before, loss, rate = everything(game, optimizer), game.loss, optimizer.param_groups[-1]["lr"]
    if fault == "gradient":
        game.loss = lambda *batch: SteepBackward.apply(loss(*batch))
    optimizer.param_groups[-1]["lr"] = 1.7e308 if fault == "step" else rate
    with pytest.raises(curvgan.CurvganError, match="not finite"):
        optimizer.step(*batch, {"loss": torch.nan, "gradient": 1.0, "step": 1e160}[fault])
    assert_identical(everything(game, optimizer), before)


@every_optimizer
def test_it_behaves_as_a_torch_optimizer(name):
    G, D, (_, z) = games.mini_pair()
    G.to(memory_format=torch.channels_last)
    D.unused, D[1].bias.grad = nn.Parameter(torch.ones(()).double()), torch.ones_like(D[1].bias)
    game = curvgan.Game({"G": G, "D": D}, lambda: (D(G(z)).sin().mean(), "note"), maximize="G")
    optimizer = OPTIMIZERS[name](game, partial(torch.optim.SGD, weight_decay=0.1))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda t: 1 - t, lambda t: 1.0])
    frozen = D[1].bias.requires_grad_(False).clone()
    assert optimizer.step().aux == "note"
    scheduler.step()
    before = {player: oracles.flat(game.parameters(player)).detach() for player in "GD"}
    optimizer.step()
    assert [torch.equal(oracles.flat(game.parameters(p)), before[p]) for p in "GD"] == [
        name not in WITH_MOMENTUM,
        False,
    ]
    assert torch.equal(D[1].bias, frozen)
    assert D.unused == 1
    assert [p.grad is not None for p in (D[1].bias, D[0].weight)] == [True, False]
    with pytest.raises(curvgan.CurvganError, match="not a closure"):
        optimizer.step(lambda: 0)


def test_clipping_bounds_the_direction():
    game = games.scalar_game(lambda x, y: 30 * x + 40 * y + 0 * x * y)
    optim.Consensus(game, torch.optim.SGD(game.parameters(), 1.0), max_grad_norm=0.5).step()
    assert oracles.weights(game).tolist() == pytest.approx([0.7, 1.4])


def test_a_group_has_its_own_rate():
    game, batch = games.zero_sum()
    first = game.parameters("G")[0]
    before = oracles.weights(game)
    optim.CGD(game, groups=[{"params": first, "lr": 0.0}]).step(*batch)
    moved = oracles.weights(game) != before
    assert not moved[: first.numel()].any()
    assert moved[first.numel() :].float().mean() > 0.9


def test_critic_steps_run_in_the_given_order_and_allow_a_penalty():
    G, D, (real, z) = games.mini_pair()
    graphs = []

    def loss():
        fake = G(z)
        graphs.append(G[0].weight.requires_grad)
        return torch.autograd.grad(D(fake).sum(), fake, create_graph=True)[0].square().sum() + D(real).mean()

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    optim.Alternating(game, torch.optim.SGD(game.parameters(), RATE), steps={"D": 3}).step()
    assert graphs == [False, False, False, True]
    assert all(p.requires_grad for p in (*G.parameters(), *D.parameters()))


def test_products_are_counted_and_few():
    game, batch = games.zero_sum()
    with game.linearize(*batch) as point:
        xi, g, d = point.field(), point.grad("G"), point.grad("D")
        whole = oracles.convolution_flops(lambda: point.jacobian().T @ xi)
        both = oracles.convolution_flops(lambda: (point.block("G", "D") @ d, point.block("D", "G") @ g))
    plain = oracles.convolution_flops(lambda: OPTIMIZERS["simultaneous"](game).step(*batch))
    infos = []
    assert oracles.convolution_flops(lambda: infos.append(OPTIMIZERS["consensus"](game).step(*batch))) == plain + whole
    work = oracles.convolution_flops(lambda: infos.append(OPTIMIZERS["cgd"](game).step(*batch)))
    k = infos[1].iterations
    assert (infos[0].products, infos[1].products) == (1, 2 * k + 1)
    assert plain + k * both < work < plain + (k + 1) * both


@pytest.mark.parametrize("build", [games.zero_sum, games.general_sum])
def test_an_unconverged_step_says_so(build):
    game, batch = build()
    optimizer = optim.CGD(game, lr=0.5, rtol=1e-12, max_iter=1)
    with pytest.warns(curvgan.CurvganWarning, match="Raise max_iter"):
        optimizer.step(*batch)
    info = optimizer.step(*batch)
    assert (info.converged, info.iterations) == (False, 1)
    assert info.residual > 1e-12


def test_a_disconnected_game_warns():
    game = games.scalar_game(lambda x, y: x.detach() * y)
    for name in ("simultaneous", "cgd"):
        with pytest.warns(curvgan.CurvganWarning, match="disconnected"):
            OPTIMIZERS[name](game).step()


def sgd(game, **options):
    return torch.optim.SGD(game.parameters(), 0.1, **options)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("lr must be", lambda game: optim.CGD(game, lr=-1)),
        ("lr must be", lambda game: optim.CGD(game, lr={"x": 1, "y": float("nan")})),
        ("Give each one a rate", lambda game: optim.CGD(game, lr={"x": 1})),
        ("rtol must be", lambda game: optim.CGD(game, rtol=1)),
        ("max_iter must be", lambda game: optim.CGD(game, max_iter=2.5)),
        ("beta must be", lambda game: optim.ACGD(game, beta=1)),
        ("eps must be", lambda game: optim.ACGD(game, eps=0)),
        ("foreign", lambda game: optim.CGD(game, groups=[{"params": torch.ones(1), "lr": 1}])),
        ("Unknown player", lambda game: optim.FollowTheRidge(game, follower="z")),
        ("Pass a curvgan.Game", lambda game: optim.CGD(game.parameters())),
        ("gamma must be", lambda game: optim.Consensus(game, sgd(game), gamma="10")),
        ("steps must be", lambda game: optim.Alternating(game, sgd(game), steps={"x": 0})),
        ("maximize=True", lambda game: optim.SGA(game, sgd(game, maximize=True))),
        ("does not hold y", lambda game: optim.SGA(game, torch.optim.SGD(game.parameters("x")))),
        ("no player owns", lambda game: optim.SGA(game, torch.optim.SGD(nn.Linear(1, 1).parameters()))),
        ("needs a closure", lambda game: optim.SGA(game, torch.optim.LBFGS(game.parameters()))),
        ("one torch optimizer", lambda game: optim.SGA(game, torch.optim.Adam)),
        ("from ACGD, not CGD", lambda game: optim.CGD(game).load_state_dict(optim.ACGD(game).state_dict())),
        ("not the state of", lambda game: optim.CGD(game).load_state_dict(sgd(game).state_dict())),
        ("later curvgan", lambda game: optim.CGD(game).load_state_dict({"format_version": 2})),
        ("other parameters", lambda game: optim.CGD(game).load_state_dict(optim.CGD(games.zero_sum()[0]).state_dict())),
    ],
)
def test_bad_settings_are_refused(message, make):
    with pytest.raises(curvgan.CurvganError, match=message):
        make(games.scalar_game(lambda x, y: x * y))
