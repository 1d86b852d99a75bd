"""Unrolled GANs, against closed forms and against plain autograd through functional steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import curvgan
from curvgan import optim
from tests.helpers import games, oracles
from tests.helpers.dense import sgd
from tests.helpers.oracles import error


def losses_of(G, D, real, z, *, kind):
    real = real.detach().requires_grad_()
    fake, scores = D(G(z + 0.1 * torch.randn_like(z))), D(real)
    of_critic = F.softplus(-scores).mean() + F.softplus(fake).mean()
    if kind == "penalty":
        of_critic = of_critic + torch.autograd.grad(scores.sum(), real, create_graph=True)[0].square().mean()
    return {"G": -of_critic if kind == "zero-sum" else F.softplus(-fake).mean(), "D": of_critic}


def build(kind, backend="auto"):
    G, D, batch = games.mini_pair()
    D = nn.Sequential(*D[:3], nn.Dropout(0.2), nn.utils.parametrizations.spectral_norm(D[3]))
    D[0].weight.data = D[0].weight.data.contiguous(memory_format=torch.channels_last)
    if kind == "zero-sum":
        loss = lambda *batch: losses_of(G, D, *batch, kind=kind)["D"]  # noqa: E731
        return curvgan.Game({"G": G, "D": D}, loss, maximize="G", backend=backend), batch
    return curvgan.Game({"G": G, "D": D}, lambda *batch: losses_of(G, D, *batch, kind=kind), backend=backend), batch


def oracle(game, batch, kind, steps, rate):
    """Return the direction, and the state that one plain call leaves. Every call starts from the same state."""
    G, D = games.modules(game)
    start = torch.get_rng_state()

    def losses_at(weights):
        torch.set_rng_state(start)
        critic, generator = copy.deepcopy(D), copy.deepcopy(G)
        own = dict(G.named_parameters())
        calls = (lambda z: functional_call(generator, own, (z,))), (lambda x: functional_call(critic, weights, (x,)))
        return losses_of(*calls, *batch, kind=kind), [*generator.buffers(), *critic.buffers(), torch.get_rng_state()]

    weights = dict(D.named_parameters())
    first, left = losses_at(weights)
    for _ in range(steps):
        gradients = torch.autograd.grad(losses_at(weights)[0]["D"], list(weights.values()), create_graph=True)
        weights = {name: w - rate * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
    parts = (
        oracles.grad(losses_at(weights)[0]["G"], list(G.parameters())),
        oracles.grad(first["D"], list(D.parameters())),
    )
    torch.set_rng_state(start)
    return torch.cat(parts), left


@pytest.mark.parametrize("way", ["autograd", "func", "finite-difference", "fast", "compile", "compiled modules"])
@pytest.mark.parametrize("kind", ["zero-sum", "general-sum"])
def test_the_direction_is_the_total_derivative_and_the_inner_steps_leave_no_trace(kind, way):
    game, batch = build(kind, "auto" if "compile" in way else way)
    plain = build(kind)[0]
    optimizer = optim.Unrolled(game, sgd(game, 0.1), steps=3, inner_lr=0.3)
    if way == "compile":
        optimizer.compile(generate=False, strict=True)
    for module in games.modules(game) if way == "compiled modules" else ():
        curvgan.compile(module, generate=False)
    for _ in range(3):
        for source, target in zip(games.modules(game), games.modules(plain), strict=True):
            target.load_state_dict(source.state_dict())
        (direction, left), start = oracle(plain, batch, kind, 3, 0.3), oracles.weights(game)
        assert optimizer.step(*batch).products == 3
        assert error(start - oracles.weights(game), 0.1 * direction) < (1e-5 if way == "finite-difference" else 1e-10)
        found = [*(buffer for module in games.modules(game) for buffer in module.buffers()), torch.get_rng_state()]
        torch.testing.assert_close(found, left, rtol=1e-10, atol=1e-12)
    assert way != "compile" or curvgan.explain(optimizer).compiled_calls == 2


@pytest.mark.parametrize("steps", [0, 1, 2, 4])
def test_generated_code_unrolls_a_loss_with_a_penalty(steps):
    game, batch = build("penalty")
    # Stock BatchNorm has a wrong third derivative, so the oracle could not be trusted with it.
    games.modules(game)[1][1] = nn.Tanh()
    games.modules(game)[1][2] = nn.Identity()
    optimizer = optim.Unrolled(game, sgd(game, 0.1), steps=steps, inner_lr=0.3)
    optimizer.compile(generate=steps == 2, strict=True)
    for _ in range(3):
        (direction, _), start = oracle(game, batch, "penalty", steps, 0.3), oracles.weights(game)
        optimizer.step(*batch)
        assert error(start - oracles.weights(game), 0.1 * direction) < 1e-10


@pytest.mark.parametrize("steps", [1, 5, 1200])
def test_the_closed_form_on_a_quadratic_game(steps):
    """On a x²/2 + b x y - c y²/2, each inner step shrinks the follower's distance from b x / c by 1 - lr c."""
    a, b, c, rate = 0.5, 2.0, 3.0, 0.1
    game = games.scalar_game(lambda x, y: a * x**2 / 2 + b * x * y - c * y**2 / 2)
    optim.Unrolled(game, sgd(game, 1.0), steps=steps, inner_lr=rate).step()
    left = (1 - rate * c) ** steps
    y, slope = b / c + left * (1 - b / c), b / c * (1 - left)
    assert oracles.weights(game).tolist() == pytest.approx([1 - (a + b * y + (b - c * y) * slope), 1 + b - c])


def test_a_hypergradient_where_the_leaders_loss_never_reads_its_own_weights():
    strength, w = nn.Parameter(torch.tensor(0.5).double()), nn.Parameter(torch.tensor(0.0).double())
    losses = {"model": lambda: (w - 1) ** 2 / 2 + strength * w**2 / 2, "decay": lambda: (w - 0.2) ** 2 / 2}
    game = curvgan.Game({"model": w, "decay": strength}, losses)
    optim.Unrolled(game, sgd(game, 1.0), follower="model", steps=100, inner_lr=0.4).step()
    assert 0.5 - strength.item() == pytest.approx((1 / 1.5 - 0.2) * -1 / 1.5**2)


def test_microbatches_give_the_step_of_their_mean():
    def step(split):
        torch.manual_seed(0)
        G, D = (nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, width)).double() for width in (2, 1))
        game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.non_saturating(D(x), D(G(z))))
        x, z = torch.randn(2, 7, 2).double()
        batch = [curvgan.Microbatches(zip(x.split(4), z.split(4), strict=True))] if split else (x, z)
        optim.Unrolled(game, sgd(game, 1.0), steps=3, inner_lr=0.5).step(*batch)
        return oracles.weights(game)

    assert error(step(True), step(False)) < 1e-12


def test_a_loss_that_clips_the_weights_leaves_them_as_one_call_does():
    x, y = (nn.Parameter(torch.tensor(value).double()) for value in (1.0, 5.0))

    def loss():
        y.data.clamp_(-2, 2)
        return x * y

    game = curvgan.Game({"x": x, "y": y}, loss, maximize="y")
    optim.Unrolled(game, sgd(game, 0.0), steps=3).step()
    assert (x.item(), y.item()) == (1.0, 2.0)


def test_inner_steps_that_blow_up_change_nothing():
    game, batch = build("general-sum")
    before = oracles.snapshot(*games.modules(game))
    with pytest.raises(curvgan.CurvganError, match="nothing has changed"):
        optim.Unrolled(game, sgd(game, 0.1), inner_lr=1e300).step(*batch)
    assert oracles.same(before, oracles.snapshot(*games.modules(game)))


@pytest.mark.parametrize("options", [{"steps": -1}, {"steps": 2.5}, {"inner_lr": -1}, {"follower": "critic"}])
def test_bad_settings_are_refused(options):
    game, _ = games.zero_sum()
    with pytest.raises(curvgan.CurvganError, match=r"must be|Unknown player"):
        optim.Unrolled(game, sgd(game, 0.1), **options)


def test_train_offers_unrolling_and_turns_and_resumes_both(tmp_path):
    options = {"data": "ring", "width": 4, "in_turns": True, "critic_steps": 2, "inner_steps": 3, "quiet": True}
    whole = curvgan.train("mlp", "unrolled", steps=4, out=tmp_path / "whole", **options)
    curvgan.train("mlp", "unrolled", steps=2, out=tmp_path / "parts", **options)
    parts = curvgan.train(out=tmp_path / "parts", resume=True, steps=4, quiet=True)
    assert torch.equal(oracles.weights(whole.game), oracles.weights(parts.game))
    assert [line["products"] for line in parts.metrics] == [3] * 4
    sga = curvgan.train(
        "mlp", "sga", steps=1, out=tmp_path / "sga", data="ring", align=False, in_turns=True, critic_steps=2
    )
    assert sga.metrics[0]["products"] == 6
    with pytest.raises(curvgan.CurvganError, match=r"without .*in.turns"):
        curvgan.train("mlp", "sga", steps=1, out=tmp_path / "no", data="ring", critic_steps=2)


def gradient_in(output, x):
    return torch.autograd.grad(output.sum(), x, create_graph=True)[0]


def mixed_up(G, D, x, z):
    between = (0.3 * x + 0.7 * G(z)).detach().requires_grad_()
    return gradient_in(D(between), between).norm(dim=1).sub(1).square().mean()


def written_into_the_fakes(G, D, x, z):
    fake = G(z) * 1
    fake += D(x)
    return D(fake).square().mean()


def fakes_that_change_between_two_calls(G, D, x, z):
    fake = G(z) * 1
    first = D(fake * 2)
    fake[:, 0] *= 3
    return (first * D(fake)).mean()


def with_a_running_score(G, D, x, z):
    scores = D(G(z))
    with torch.no_grad():
        D.level.add_(scores.mean())
    return (scores - D.level.sum()).square().mean()


# Each is a term of both losses, with whether the critic's weights stay inside one compiled graph.
TERMS = {
    "R2": (lambda G, D, x, z: gradient_in(D(fake := G(z)), fake).square().mean(), True),
    "WGAN-GP": (mixed_up, True),
    "a gradient in the leader's weights": (lambda G, D, x, z: gradient_in(D(G(z)), G[0].weight).square().sum(), True),
    "a gradient in the follower's": (lambda G, D, x, z: gradient_in(D(G(z)), D[0].weight).square().sum(), True),
    "written into the fakes": (written_into_the_fakes, True),
    "fakes that change between two calls": (fakes_that_change_between_two_calls, True),
    "a running score": (with_a_running_score, True),
    "probabilities": (lambda G, D, x, z: -D(G(z)).sigmoid().log().mean(), True),
    "detached weights": (lambda G, D, x, z: D[0].weight.detach().norm() * D(G(z)).mean(), False),
    "a number from the weights": (lambda G, D, x, z: D[0].weight.sum().item() * D(G(z)).mean(), False),
}


@pytest.mark.parametrize("name", TERMS)
def test_compiled_code_repeats_just_what_depends_on_the_follower(name):
    term, is_one_graph = TERMS[name]

    def run(compiles):
        torch.manual_seed(0)
        G, D = (nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, width)).double() for width in (2, 1))
        D.register_buffer("level", torch.zeros(2).double())
        x, z = torch.randn(2, 6, 2).double()
        calls = []

        def loss():
            calls.append(1)
            return F.softplus(-D(x)).mean() + F.softplus(D(G(z))).mean() + term(G, D, x, z)

        game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
        optimizer = optim.Unrolled(game, sgd(game, 0.1), steps=3)
        if compiles:
            optimizer.compile(generate=False)
        for rate in (0.3, 0.3, 0.28):
            calls.clear()
            optimizer.inner_lr = rate
            optimizer.step()
        return torch.cat([oracles.weights(game), D.level]), len(calls)

    (compiled, calls), (eager, eager_calls) = run(True), run(False)
    assert error(compiled, eager) < 1e-12
    assert (calls, eager_calls) == (1 if is_one_graph else 4, 4)


def test_a_cure_that_only_an_inner_step_needs_is_applied():
    """The follower's first step ends on a zero norm, which compiled code has assumed not to occur."""
    x, y = nn.Parameter(torch.ones(2).double()), nn.Parameter(torch.zeros(2).double())
    game = curvgan.Game(
        {"x": x, "y": y}, lambda: {"x": (x * y).sum() + (x - y).norm(), "y": (x - y).square().sum() / 2}
    )
    optimizer = optim.Unrolled(game, sgd(game, 0.0), steps=1, inner_lr=0.9)
    optimizer.compile(generate=False)
    for _ in range(3):
        optimizer.step()
    optimizer.inner_lr = optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    assert x.tolist() == [-1.0, -1.0]
