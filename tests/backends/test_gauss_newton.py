"""Gauss-Newton matrices, against dense Jacobians and the closed forms of Fisher matrices."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import curvgan
from curvgan import optim
from tests.helpers import games, oracles
from tests.helpers.oracles import error

KIND = {"kind": "gauss-newton"}
EAGER = "autograd", "func", "finite-difference", "fast"


def tolerance(backend):
    return 1e-6 if backend == "finite-difference" else 1e-11


def dense(network, results_of, loss_of):
    """``results_of`` calls a copy of the network and returns a list, of which ``loss_of`` takes the entries."""
    start = torch.get_rng_state()
    twin = copy.deepcopy(network)
    results = results_of(twin)
    torch.set_rng_state(start)
    trained = [parameter for parameter in twin.parameters() if parameter.requires_grad]
    J = torch.stack([oracles.grad(entry, trained) for entry in oracles.flat(results)])

    def of_flat(values):
        parts = values.split([own.numel() for own in results])
        return loss_of(*(part.view(own.shape) for part, own in zip(parts, results, strict=True)))

    return J.T @ torch.autograd.functional.hessian(of_flat, oracles.flat(results).detach()) @ J


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:])).double()


@pytest.mark.parametrize("backend", curvgan.BACKENDS)
def test_it_is_the_fisher_matrix_of_a_softmax(backend):
    network, x, labels = mlp(2, 4, 3), torch.randn(5, 2).double(), torch.tensor([0, 2, 1, 1, 0])
    fisher = 0
    for sample in x:
        logs = network(sample).log_softmax(0)
        for log in logs:
            score = oracles.grad(log, list(network.parameters()))
            fisher = fisher + log.exp().item() * torch.outer(score, score) / len(x)
    matrix = curvgan.hessian(lambda: F.cross_entropy(network(x), labels), network, backend=backend, **KIND)
    assert matrix.is_symmetric
    assert error(matrix.to_dense(), fisher) < tolerance(backend)


def critic_loss(real, fake):
    return F.softplus(-real).mean() + F.softplus(fake).mean()


@pytest.mark.parametrize("backend", curvgan.BACKENDS)
@pytest.mark.parametrize("build", [games.zero_sum, games.general_sum])
def test_both_players_blocks_in_a_game(build, backend):
    game, (real, z) = build(backend)
    G, D = games.modules(game)
    fake = copy.deepcopy(G)(z).detach()
    of_critic = dense(D, lambda own: [own(real), own(fake)], critic_loss)
    sign = 1 if game.maximize is None else -1
    of_generator = dense(G, lambda own: [own(z)], lambda x: sign * F.softplus(-sign * copy.deepcopy(D)(x)).mean())
    with game.linearize(real, z) as point:
        assert error(point.block("D", "D", **KIND).to_dense(), of_critic) < tolerance(backend)
        assert error(point.block("G", "G", **KIND).to_dense(), of_generator) < tolerance(backend)
        between = point.block("D.3", "D.0", **KIND)
        assert error(between.T.to_dense(), of_critic[:18, -9:]) < tolerance(backend)


@dataclasses.dataclass
class Output:
    features: torch.Tensor
    scores: torch.Tensor


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.unused = mlp(2, 3, 2), nn.Linear(2, 1).double(), nn.Linear(1, 1).double()
        self.scale = nn.Parameter(torch.ones(1).double())
        self.body[0].bias.requires_grad_(False)

    def forward(self, x):
        features = self.body(x)
        return {"output": Output(features, self.head(features.tanh())), "again": features, "scale": self.scale}


def of_heads(network, x):
    found = network(x)
    return [found["output"].features, found["output"].scores, found["scale"]]


# Each has a network, its results for a batch, and a loss of those.
SPLITS = {
    "several heads, one behind the other": (Heads, of_heads, lambda f, s, c: (f.sin() * s * c.exp()).mean() + f.sum()),
    "called on its own output": (lambda: mlp(2, 3, 2), lambda D, x: [y := D(x), D(y)], lambda y, w: (y * w).cos().sum()),
    "linear in one result": (lambda: mlp(2, 3, 1), lambda D, x: [D(x), D(2 * x)], lambda y, w: y.sum() + w.exp().sum()),
    "changed in place afterwards": (lambda: mlp(2, 3, 1), lambda D, x: [D(x)], None),
    "dropout": (lambda: nn.Sequential(mlp(2, 3, 3), nn.Dropout()), lambda D, x: [D(x)], lambda y: y.logsumexp(1).sum()),
    "a list of networks": (lambda: nn.ModuleList([mlp(2, 2, 1), mlp(2, 2, 1)]), lambda D, x: [D[0](x), D[1](x)], critic_loss),
}  # fmt: skip


@pytest.mark.parametrize("way", [*EAGER, "compiled", "compiled module", "compiled function", "compiled in parts"])
@pytest.mark.parametrize("name", SPLITS)
def test_it_splits_at_all_that_the_calls_return(name, way):
    make, results_of, loss_of = SPLITS[name]
    network, x = make(), torch.randn(4, 2).double()
    plain = copy.deepcopy(network)
    backend = way if way in curvgan.BACKENDS else "compiled" if way == "compiled in parts" else "fast"

    def loss():
        results = results_of(network, x)
        if way == "compiled in parts":
            results[0].sum().item()
        return loss_of(*results) if loss_of else results[0].mul_(2).sigmoid_().square().sum()

    if way == "compiled module":
        curvgan.compile(network, generate=False)
    function = curvgan.compile(loss, generate=False) if way == "compiled function" else loss
    for _ in range(1 if way in EAGER else 4):
        expected = dense(plain, lambda own: results_of(own, x), loss_of or (lambda y: (2 * y).sigmoid().square().sum()))
        vectors = torch.linspace(-1, 2, 2 * len(expected)).double().view(-1, 2)
        with curvgan.hessian(function, network, backend=backend, **KIND) as matrix:
            assert error(matrix @ vectors, expected @ vectors) < tolerance(way)
    if way in ("compiled module", "compiled function"):
        assert curvgan.explain(network if way == "compiled module" else function).compiled_calls


def test_a_product_takes_four_convolutions_a_layer_and_compiled_code_runs_it():
    D, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3)).double(), torch.randn(2, 4, 5, 5).double()
    matrix = curvgan.hessian(lambda: D(x).exp().sum(), D, **KIND)
    vector = torch.ones(matrix.shape[1]).double()
    expected = matrix @ vector
    first, second = (oracles.convolution_flops(work) for work in (lambda: D[0](x), lambda: D[2](x[..., :3, :3])))
    assert oracles.convolution_flops(lambda: matrix @ vector) == 2 * first + 4 * second
    for _ in range(2):
        compiled = curvgan.hessian(lambda: D(x).exp().sum(), D, backend="compiled", **KIND)
        assert error(compiled @ vector, expected) < 1e-12
    with torch.profiler.profile() as profiler:
        compiled @ vector
    assert not any("Backward" in event.name for event in profiler.events())


def penalty(D, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(D(x).sum(), x, create_graph=True)[0].square().sum()


def stored_activation(D, x):
    kept = []
    with D[1].register_forward_hook(lambda *call: kept.append(call[-1])):
        return D(x).exp().sum() + kept[0].square().sum()


REFUSED = {
    "penalty": (lambda D, x: D(x).exp().sum() + penalty(D, x), r"also reaches Sequential\.0\.weight"),
    "weight decay": (lambda D, x: D(x).exp().sum() + D[2].bias.square().sum(), r"also reaches Sequential\.2\.bias"),
    "stored activation": (stored_activation, "also reaches"),
    "forward": (lambda D, x: D.forward(x).exp().sum(), "Call the module itself"),
    "functional weights": (lambda D, x: functional_call(D, {"2.bias": D[2].bias * 2}, (x,)).sum() * D[2].bias, "also"),
}


@pytest.mark.parametrize("backend", curvgan.BACKENDS)
@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_that_goes_round_the_results_is_refused(name, backend):
    (loss, message), D, x = REFUSED[name], mlp(2, 3, 1), torch.randn(4, 2).double()
    for _ in range(3):
        with pytest.raises(curvgan.CurvganError, match=message):
            curvgan.hessian(loss, D, D, x, backend=backend, **KIND)


def test_other_refusals_name_their_cause_and_change_nothing():
    game, batch = games.zero_sum()
    _, D = games.modules(game)
    before = oracles.snapshot(D)
    whole = nn.Sequential(D, nn.Flatten(0))
    whole.register_forward_hook(lambda *call: call[-1].exp().mean())
    with pytest.raises(curvgan.CurvganError, match="that is the loss itself"):
        curvgan.hessian(lambda: whole(batch[0]), whole, **KIND)
    with pytest.raises(curvgan.CurvganError, match="kind must be"):
        curvgan.hessian(lambda: D(batch[0]).sum(), D, kind="fisher")
    assert oracles.same(before, oracles.snapshot(D))
    with game.linearize(*batch) as point, pytest.raises(curvgan.CurvganError, match="belongs to one player"):
        point.block("G", "D", **KIND)
    point = curvgan.linearize(game.loss(*batch), dict(game.members), maximize="G")
    with pytest.raises(curvgan.CurvganError, match="inside the loss's function"):
        point.block("D", "D", **KIND)
    saturated = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    x = torch.tensor([[1e4], [-1e4]])
    with pytest.raises(curvgan.CurvganError, match="Return logits"):
        curvgan.hessian(lambda: F.binary_cross_entropy(saturated(x), torch.ones(2, 1)), saturated, **KIND)


def test_a_backward_that_autograd_cannot_follow_is_refused_also_at_a_minimum():
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: torch.from_numpy(2 * g.detach().numpy()))

    D, x = mlp(2, 3, 1), torch.randn(4, 2).double()
    D.register_forward_hook(lambda *call: Opaque.apply(call[-1]))
    target = D(x).detach()
    with pytest.raises(curvgan.CurvganError, match="Opaque"):
        curvgan.hessian(lambda: F.mse_loss(D(x), target), D, **KIND).to_dense()


def test_a_linear_loss_has_a_matrix_of_zeros():
    D, x = mlp(2, 3, 1), torch.randn(4, 2).double()
    assert not curvgan.hessian(lambda: D(x).mean(), D, **KIND).to_dense().any()


@pytest.mark.parametrize("backend", ["fast", "compiled"])
def test_microbatches_give_the_mean_and_each_is_vetted(backend):
    D, x = mlp(2, 3, 1), torch.randn(7, 2).double()
    parts = curvgan.Microbatches(x.split(4))
    matrix = curvgan.hessian(lambda x: D(x).exp().mean(), D, parts, backend=backend, **KIND)
    assert error(matrix.to_dense(), dense(D, lambda own: [own(x)], lambda y: y.exp().mean())) < 1e-12
    lazy = curvgan.hessian(lambda x: D(x).exp().mean() + (len(x) == 3 and penalty(D, x)), D, parts, **KIND)
    with pytest.raises(curvgan.CurvganError, match="also reaches"):
        lazy.to_dense()


@pytest.mark.parametrize(("backend", "calls"), [("fast", [1, 1]), ("compiled", [2, 1])])
def test_the_point_stays_one_sample_of_randomness_and_one_update_of_buffers(backend, calls):
    G, D, (real, _) = games.mini_pair()
    counts = []

    def loss(G, D):
        counts[-1] += 1
        return critic_loss(D(real), D(G(torch.randn(5, 2, 1, 1).double())))

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G", backend=backend)
    for _ in calls:
        start, twins = torch.get_rng_state(), copy.deepcopy((G, D))
        fake = twins[0](torch.randn(5, 2, 1, 1).double()).detach()
        expected = dense(D, lambda own, fake=fake: [own(real), own(fake)], critic_loss)
        twins[1](real), twins[1](fake)
        after = oracles.snapshot(*twins)
        torch.set_rng_state(start)
        counts.append(0)
        with game.linearize(G, D) as point:
            assert error(point.block("D", "D", **KIND).to_dense(), expected) < 1e-11
        torch.testing.assert_close(oracles.snapshot(G, D), after)
    assert counts == calls


@pytest.mark.parametrize("compiles", [False, True])
def test_a_method_may_take_a_natural_gradient(compiles):
    class Natural(optim.DirectionOptimizer):
        def direction(self, point):
            fisher = point.block("D", "D", **KIND)
            return point.join(
                {"D": self.solve(fisher + curvgan.linalg.identity(fisher), point.grad("D"), curvgan.linalg.cg)}
            )

    game, (real, z) = games.zero_sum()
    G, D = games.modules(game)
    optimizer = Natural(game, torch.optim.SGD(game.parameters(), 1.0), rtol=1e-12)
    if compiles:
        optimizer.compile(generate=False, strict=True)
    for _ in range(4):
        fisher = dense(D, lambda own: [own(real), own(G(z).detach())], critic_loss)
        span = oracles.slices(game)["D"]
        expected = torch.linalg.solve(fisher + torch.eye(len(fisher)), oracles.field(game, real, z)[span])
        start = oracles.weights(game)
        optimizer.step(real, z)
        assert error((start - oracles.weights(game))[span], expected) < 1e-9
    assert not compiles or curvgan.explain(optimizer).compiled_calls >= 2


@pytest.mark.parametrize("backend", EAGER)
def test_closing_frees_the_graph_without_the_collector(backend):
    D, seen = mlp(2, 3, 1), []
    D[1].register_forward_hook(lambda *call: seen.append(weakref.ref(call[-1].untyped_storage())))
    gc.disable()
    try:
        with curvgan.hessian(lambda: D(torch.ones(4, 2).double()).exp().sum(), D, backend=backend, **KIND) as matrix:
            matrix.to_dense()
        assert backend in ("func", "finite-difference") or seen[0]() is None
    finally:
        gc.enable()
    gc.collect()
    assert seen[0]() is None
