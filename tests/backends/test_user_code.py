"""Losses that take gradients, change the model or lean on other libraries, and steps that share a process."""

import copy
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import optim
from tests.helpers import awkward, games, oracles
from tests.helpers.oracles import error, flat

BACKENDS = (*oracles.EXACT, "finite-difference")


def pair(dtype=torch.float64):
    G, D = (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, out)).to(dtype) for out in (3, 1))
    return G, D, torch.randn(5, 3, dtype=dtype)


def sgd(game, rate=0.1):
    return torch.optim.SGD(game.parameters(), rate)


def slope_of(score, x, **options):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(score(x).sum(), x, **{"create_graph": True} | options)[0]


@pytest.mark.parametrize("function", [awkward.OnceCube, awkward.NumpyCube])
def test_a_penalty_through_a_backward_that_cannot_be_differentiated_is_refused(function):
    G, D, z = pair()

    def score(x):
        return function.apply(D(x)) + D(x)

    game = curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).mean() + slope_of(score, z).square().sum(), maximize="G")
    for attempt in [*(partial(game.linearize, backend=b) for b in BACKENDS), optim.Alternating(game, sgd(game)).step]:
        with pytest.raises(curvgan.CurvganError, match=f"{function.__name__}.*would drop its terms"):
            attempt()
    x = z.clone().requires_grad_()
    with curvgan.fast_double_backward():
        scores = score(x)
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    torch.testing.assert_close(slope, slope_of(score, z))
    with pytest.raises(curvgan.CurvganError, match="would drop its terms"):
        torch.autograd.grad(slope.square().sum(), D[0].weight)


def test_a_penalty_through_a_sound_function_is_left_alone():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    G, D, z = pair()
    game = curvgan.Game(
        {"G": G, "D": D},
        lambda: slope_of(lambda x: Twice.apply(awkward.Cube.apply(D(x))), G(z)).square().sum(),
        maximize="G",
    )
    assert error(game.linearize().jacobian().to_dense(), oracles.dense_jacobian(game)) < 1e-12


def test_a_penalty_without_a_graph_is_named():
    G, D, z = pair()

    def loss():
        return D(G(z)).mean() + 10 * (slope_of(D, z, create_graph=False).norm(dim=1) - 1).square().mean()

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    for attempt in (game.linearize, optim.Alternating(game, sgd(game)).step, curvgan.fast_double_backward()(loss)):
        with pytest.warns(curvgan.CurvganWarning, match="without create_graph=True.*trains nothing"):
            attempt()
    assert "trains nothing" in curvgan.check(game).problems[0]


def adaptive_weight(G, D, z):
    """VQGAN's."""
    fake, last = G(z), G[2].weight
    terms = (fake - z).abs().mean(), -D(fake).mean()
    try:
        first, second = (torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in terms)
    except RuntimeError:
        first = second = torch.zeros(())
    weight = first / (second + 1e-4)
    return {"G": terms[0] + weight * terms[1], "D": weight * F.softplus(D(fake)).mean()}


def path_length(G, D, z):
    styles = G[0](z)
    fake = G[2](G[1](styles))
    (slope,) = torch.autograd.grad((fake * torch.randn_like(fake)).sum(), styles, create_graph=True)
    return {"G": slope.norm(dim=1).mean() - D(fake).mean(), "D": F.softplus(D(fake)).mean()}


def perturbed(G, D, z):
    nudged = G(z) + 0.1 * slope_of(D, z, create_graph=False).sign()
    return {"G": -D(nudged).mean(), "D": F.softplus(D(nudged)).mean()}


def retained(G, D, z):
    hidden = G[0](z)
    hidden.register_hook(lambda _: None)
    return {"G": -D(G[2](hidden)).mean(), "D": F.softplus(D(G[2](hidden))).mean()}


@pytest.mark.parametrize("loss", [adaptive_weight, path_length, perturbed, retained])
def test_alternating_equals_a_loop_by_hand_where_the_loss_needs_the_waiting_player(loss):
    G, D, z = pair()
    twins = copy.deepcopy((G, D))
    game = curvgan.Game({"G": G, "D": D}, partial(loss, G, D, z))
    optimizer = optim.Alternating(game, sgd(game))
    torch.manual_seed(1)
    for _ in range(2):
        optimizer.step()
    torch.manual_seed(1)
    for player, module in 2 * list(zip("GD", twins, strict=True)):
        oracles.shift(own := list(module.parameters()), -0.1 * oracles.grad(loss(*twins, z)[player], own))
    assert error(oracles.weights(game), flat(p.detach() for m in twins for p in m.parameters())) < 1e-12
    assert all(p.requires_grad for p in (*G.parameters(), *D.parameters()))


def frozen_midway(G, D, z):
    D.requires_grad_(False)
    return D(G(z)).square().mean() + sum(p.requires_grad_(True).sum() for p in D[0].parameters())


def clamped_through_data(G, D, z):
    fake = G(z).tanh()
    fake.data.clamp_(-0.1, 0.1)
    return D(fake).square().mean()


def reversed_by_a_hook(G, D, z):
    fake = G(z)
    fake.register_hook(torch.neg)
    return D(fake).square().mean()


def clipped_by_a_parameter_hook(G, D, z):
    G[0].weight._backward_hooks or G[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return D(G(z)).square().mean()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("message", "loss"),
    [
        (r"freezes a parameter in layer D\.0", frozen_midway),
        ("through .data", clamped_through_data),
        ("hook changes the gradient of a result", reversed_by_a_hook),
        ("hook changes the gradient of a parameter", clipped_by_a_parameter_hook),
    ],
)
def test_a_gradient_that_is_no_slope_is_the_plain_one_and_has_no_product(message, loss, backend):
    G, D, z = pair()
    game = curvgan.Game({"G": G, "D": D}, partial(loss, G, D, z), maximize="G", backend=backend)
    with game.linearize() as point:
        gradient = point.grad("G")
        with pytest.raises(curvgan.CurvganError, match=message):
            point.block("G", "D") @ point.grad("D")
    assert not curvgan.check(game).ok
    assert all(p.requires_grad for p in D.parameters())
    assert error(gradient, -oracles.grad(loss(G, D, z), list(G.parameters()))) < 1e-12


@pytest.mark.parametrize("backend", BACKENDS)
def test_hooks_and_data_that_only_look_do_no_harm(backend):
    G, D, z = pair()
    seen = []

    def loss():
        fake = G(z)
        fake.register_hook(lambda gradient: seen.append(fake.data.mean()) or gradient.clone())
        return D(fake).square().mean()

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G", backend=backend)
    assert error(game.linearize().jacobian().to_dense(), oracles.dense_jacobian(game)) < 1e-6
    assert seen


class Writing(nn.Module):
    """ActNorm's first call, a masked weight, a moving-average codebook and a table of bounded rows."""

    def __init__(self):
        super().__init__()
        self.shift, self.scale, self.weight = (nn.Parameter(torch.randn(s).double()) for s in (3, 3, (3, 3)))
        self.codebook = nn.Parameter(torch.randn(2, 3).double(), requires_grad=False)
        self.table, self.totals, self.started = nn.Embedding(5, 3, max_norm=0.5).double(), torch.zeros(2, 3), False

    def forward(self, x):
        if not self.started:
            self.shift.data = -x.detach().mean(0)
            with torch.no_grad():
                self.scale[:] = 1 / x.std(0)
            self.started = True
        self.weight.data *= torch.ones(3, 3).tril()
        torch.lerp(self.codebook, x[:2].detach(), 0.1, out=self.codebook.detach())
        self.totals += 1
        return ((x + self.shift) * self.scale) @ self.weight + self.codebook.sum(0) + self.table(torch.arange(5))


@pytest.mark.parametrize("use", ["check", "profile", "linearize", "Alternating", "Extragradient", "Consensus", "ACGD"])
def test_weights_that_a_forward_pass_writes_are_put_back(use):
    G, D, z = pair()
    D.insert(0, Writing())
    game = curvgan.Game({"G": G, "D": D}, lambda factor: factor * D(G(z)).sin().mean(), maximize="G")
    before = [*oracles.snapshot(G, D), D[0].totals.clone()]
    if use == "check":
        report = curvgan.check(game, 1.0)
        assert report.ok, report.problems
    elif use == "profile":
        curvgan.profile(game, 1.0, repeats=1)
    else:
        optimizer = optim.ACGD(game) if use in ("ACGD", "linearize") else getattr(optim, use)(game, sgd(game))
        with pytest.raises(curvgan.CurvganError, match="not finite"):
            (game.linearize if use == "linearize" else optimizer.step)(torch.nan)
    assert oracles.same([*oracles.snapshot(G, D), D[0].totals], before)
    assert not D[0].started


def test_a_replaced_parameter_is_refused():
    G, D, z = pair()
    old = D[0].bias

    def loss():
        D[0].bias = nn.Parameter(torch.zeros(4).double())
        return D(G(z)).mean()

    with pytest.raises(curvgan.CurvganError, match="replaces a parameter"):
        curvgan.mixed_hvp(loss, G, D)
    assert D[0].bias is old


@pytest.mark.parametrize("kind", [optim.CGD, optim.FollowTheRidge])
def test_an_outer_autocast_reaches_the_loss_and_not_the_solve(kind):
    steps = []
    for scope in (torch.enable_grad, partial(torch.autocast, "cpu")):
        torch.manual_seed(0)
        (G, D, z), dtypes = pair(torch.float32), []

        def loss(G=G, D=D, z=z, dtypes=dtypes):
            dtypes.append((fake := D(G(z))).dtype)
            return curvgan.losses.non_saturating(D(z).float(), fake.float())

        game = curvgan.Game({"G": G, "D": D}, loss)
        start, optimizer = oracles.weights(game), kind(game, lr=0.1, rtol=1e-2)
        optimizer.damping = 1.0
        with scope():
            optimizer.step()
        steps.append(oracles.weights(game) - start)
    assert dtypes == [torch.bfloat16]
    assert error(*steps) < 0.05


@pytest.mark.parametrize("backend", ["autograd", "fast"])
def test_hooks_for_per_sample_gradients_are_named(backend):
    G, D, z = pair()
    inputs = []
    D[2].register_forward_hook(lambda _, args, __: inputs.append(args[0].detach()))
    D[2].register_full_backward_hook(lambda *_: inputs.pop() is None or None)
    with pytest.raises(curvgan.CurvganError, match=r"IndexError(.|\n)*per-sample gradients"):
        curvgan.mixed_hvp(lambda: D(G(z)).square().mean(), G, D, backend=backend)


def test_a_grad_scaler_is_told_what_to_do():
    (G, D, z), scaler = pair(torch.float32), torch.amp.GradScaler("cpu")
    game = curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).mean(), maximize="G")
    optimizer = optim.Consensus(game, sgd(game))
    scaler.scale(game.loss())
    with pytest.raises(curvgan.CurvganError, match="GradScaler does not apply"):
        scaler.step(optimizer)
    assert optimizer.step().products == 1


def test_float16_weights_are_named():
    G, D, z = pair(torch.float16)
    game = curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).mean() * 1e-3, maximize="G")
    with pytest.raises(curvgan.CurvganError, match=r"weights are float16.*float32"):
        optim.Simultaneous(game, torch.optim.Adam(game.parameters(), 1e-9)).step()


def process_settings():
    hooks = torch.nn.modules.module
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._get_graph_executor_optimize(),
        torch._dynamo.eval_frame._stance.stance,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.mkldnn.enabled,
        "apply" in vars(torch.autograd.function._SingleLevelFunction),
        len(hooks._global_forward_hooks) + len(hooks._global_forward_pre_hooks),
    )


@pytest.mark.parametrize("backend", [*BACKENDS, "compiled"])
def test_two_threads_step_their_own_games(backend):
    import torch._dynamo

    def build(seed, meet):
        torch.manual_seed(seed)
        G, D, z = pair()
        D.insert(1, nn.BatchNorm1d(4).double())

        def loss():
            fake = G(z)[None, None]
            meet()
            return D(F.scaled_dot_product_attention(fake, fake, fake)[0, 0]).relu().sin().mean()

        game = curvgan.Game({"G": G, "D": D}, loss, maximize="G", backend=backend)
        return game, optim.Consensus(game, sgd(game), gamma=0.1)

    def train(game, optimizer):
        for _ in range(5):
            optimizer.step()
        return oracles.weights(game)

    before, barrier = process_settings(), threading.Barrier(2, timeout=60)
    expected = [train(*build(seed, lambda: None)) for seed in (0, 1)]
    jobs = [build(seed, barrier.wait) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        found = [future.result() for future in [pool.submit(train, *job) for job in jobs]]
    torch.testing.assert_close(found, expected)
    assert process_settings() == before
    assert torch._dynamo.eval_frame._stance.stance == "default"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("kind", "backend", "stride"),
    [
        ("Alternating", "fast", 1013),
        ("Consensus", "fast", 499),
        ("Consensus", "func", 14983),
        pytest.param("Consensus", "compile", 41, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_at_any_line_leaves_everything_as_it_was(kind, backend, stride):
    import torch._dynamo

    game, batch = games.zero_sum("fast" if backend == "compile" else backend)
    optimizer = getattr(optim, kind)(game, torch.optim.Adam(game.parameters()))
    if backend == "compile":
        optimizer.compile(generate=False, strict=True)
        optimizer.step(*batch)
    optimizer.step(*batch)
    settings = process_settings()
    for target in itertools.count(1, stride):
        before, lines = (oracles.snapshot(*games.modules(game)), optimizer.state_dict()["state"]), itertools.count()

        def trace(frame, event, _, target=target, lines=lines):
            if event == "line" and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            optimizer.step(*batch)
        except KeyboardInterrupt:
            pass
        else:
            if next(lines) <= target:
                break
            continue  # it landed in a finaliser, where Python drops it
        finally:
            sys.settrace(None)
        assert process_settings() == settings, target
        assert len(game.parameters()) == 10
        after = oracles.snapshot(*games.modules(game)), optimizer.state_dict()["state"]
        if after[1][0]["step"] == before[1][0]["step"]:  # or it came just after a whole step
            torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert target > 5 * stride


def test_ctrl_c_that_breaks_a_context_is_still_an_interrupt():
    game, batch = games.zero_sum()

    def cut_short(*_):
        torch.overrides._pop_mode()  # as between PyTorch's own pop and push
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        optim.Consensus(game.replace(loss=cut_short), sgd(game)).step(*batch)
    assert not torch.overrides._get_current_function_mode_stack()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:  # one from before the call is not taken for its cause
        with pytest.raises(ZeroDivisionError):
            game.replace(loss=lambda: 1 / 0).linearize()
