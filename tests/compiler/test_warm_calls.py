"""What a call that has been made before costs, and what it still notices."""

import gc
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import _global_forward_pre_hooks

import curvgan
from curvgan._kernels import choice
from tests.helpers import compiling

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
PACKAGE = str(Path(curvgan.__file__).parent)


def our_calls(work):
    """The number of calls of curvgan's Python functions, once the work is warm."""
    for _ in range(4):
        work()
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        work()
    finally:
        sys.setprofile(None)
    return sum(file.startswith(PACKAGE) for file in calls)


def ring_game(backend="auto"):
    G, D = curvgan.models.mlp()
    real, z = torch.randn(4, 2), torch.randn(4, 16)
    players = {"G": G, "D": D}
    return curvgan.Game(players, lambda: curvgan.losses.minimax(D(real), D(G(z))), maximize="G", backend=backend)


def consensus(game):
    return curvgan.optim.Consensus(game, torch.optim.RMSprop(game.parameters(), 1e-4))


def test_the_calls_of_a_warm_step():
    optimizer = consensus(ring_game())
    optimizer.compile(strict=True)
    assert our_calls(optimizer.step) <= 550


def test_the_calls_of_a_warm_point():
    game = ring_game("compiled")

    def product():
        with game.linearize() as point:
            point.block("G", "D") @ point.grad("D")

    assert our_calls(product) <= 555


def test_the_calls_of_a_warm_module():
    D, x = curvgan.compile(curvgan.models.mlp()[1], strict=True), torch.randn(4, 2)
    assert our_calls(lambda: D(x).sum().backward()) <= 340


def test_the_calls_of_an_eager_step():
    assert our_calls(consensus(ring_game()).step) <= 880


def test_each_further_pytorch_call_takes_four_of_ours():
    def calls_at(depth):
        D = curvgan.compile(nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))), strict=True)
        return our_calls(torch.no_grad()(lambda: D(torch.ones(3, 2))))

    assert calls_at(12) - calls_at(2) == 10 * 4


@pytest.mark.parametrize("mark", ["attribute", "weak reference"])
def test_a_result_that_the_users_code_has_marked_never_comes_back(mark):
    layer, known, recognised = nn.Linear(2, 2), weakref.WeakValueDictionary(), []

    def loss(x):
        hidden = layer(x)
        recognised.append(hasattr(hidden, "seen") or bool(known))
        if mark == "attribute":
            hidden.seen = True
        else:
            known[0] = hidden
        return hidden.sum()

    compiled = curvgan.compile(loss, generate=False)
    for _ in range(4):
        x = torch.randn(3, 2)
        torch.testing.assert_close(compiled(x), layer(x).sum())
    assert recognised == [False] * 4


def test_a_result_that_was_switched_is_not_switched_in_the_next_call():
    weight, flags = torch.randn(2, 2), []

    def loss(x, switches):
        hidden = x @ weight
        flags.append(hidden.requires_grad)
        return (hidden.requires_grad_() if switches else hidden).sum().detach()

    compiled = curvgan.compile(loss, generate=False)
    for switches in (False, False, True, True, False):
        compiled(torch.randn(3, 2), switches)
    assert flags == [False] * 5


def test_threads_that_are_inside_one_warm_function_get_their_own_results():
    layer, barrier, found = nn.Linear(2, 2), threading.Barrier(2), {}

    def function(x, waits):
        hidden = layer(x)
        if waits:
            barrier.wait(timeout=60)
        return hidden.tanh()

    compiled, batches = curvgan.compile(function, generate=False), torch.randn(2, 3, 2)
    for _ in range(3):
        compiled(batches[0].clone(), False)
    threads = [threading.Thread(target=lambda n=n: found.update({n: compiled(batches[n], True)})) for n in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(torch.stack([found[0], found[1]]), layer(batches).tanh())


def test_a_warm_function_holds_no_input():
    layer = nn.Linear(2, 2)
    compiled = curvgan.compile(lambda own, x: own(x).tanh().sum(), generate=False)
    for _ in range(4):
        compiled(layer, x := torch.randn(3, 2)).backward()
    held = weakref.ref(layer.weight), weakref.ref(x)
    del layer, x
    gc.collect()
    assert [own() for own in held] == [None, None]


def test_a_warm_write_into_memory_that_another_input_shares_reaches_both():
    def function(weight, written, read):
        first = weight * read
        written.add_(first.detach())
        return (first + read * weight).sum()

    compiled, weight = curvgan.compile(function, generate=False), torch.tensor(2.0, requires_grad=True)
    for _ in range(3):
        compiled(weight, torch.ones(3), torch.ones(3))
    shared = torch.ones(3)
    assert compiled(weight, shared, shared[:]).item() == 3 * (2 + 3 * 2)


def test_weights_that_are_frozen_while_a_penalty_is_taken_get_its_gradient():
    def gradients(wrap):
        torch.manual_seed(0)
        D = wrap(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1, bias=False)))
        for _ in range(3):
            score = D(x := torch.randn(4, 2, requires_grad=True))
            D.requires_grad_(False)
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            assert not any(p.requires_grad for p in D.parameters())
            D.requires_grad_(True)
            slope.square().sum().backward()
        return [p.grad for p in D.parameters()]

    torch.testing.assert_close(gradients(lambda D: curvgan.compile(D, generate=False)), gradients(lambda D: D))


@pytest.mark.parametrize(("layers", "rows", "plans"), [(1, 4, 1), (3, 4, 2), (1, 1024, 2)])
def test_a_small_piece_between_obstacles_runs_eagerly(layers, rows, plans):
    first, second = nn.Linear(2, 4), nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(4, 4), nn.Tanh())))

    def loss(x):
        hidden = first(x)
        hidden[0, 0].item()
        return second(hidden)[0, 0].item()

    compiled, x = curvgan.compile(loss, generate=False), torch.randn(rows, 2)
    with compiling.built_plans() as built:
        assert [compiled(x) for _ in range(3)] == pytest.approx([loss(x)] * 3, rel=1e-5)
    assert len(built) == plans


def test_batch_norm_counts_in_generated_code():
    D = curvgan.compile(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), strict=True)
    calls = []
    profile = curvgan.profile_compiled(lambda: calls.append(D(torch.randn(4, 2)).square().sum().backward()))
    assert D[1].num_batches_tracked == len(calls)
    assert [own.name for own in profile.kernels if own.kind == "pytorch"] == []


def test_only_the_first_eager_step_hooks_every_module():
    G, D, hooked = nn.Linear(2, 2), nn.Linear(2, 1), []

    def loss():
        hooked.append(bool(_global_forward_pre_hooks))
        return D(G(torch.randn(3, 2))).tanh().mean()

    optimizer = consensus(curvgan.Game({"G": G, "D": D}, loss, maximize="G"))
    for _ in range(3):
        optimizer.step()
    assert hooked == [True, False, False]


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)
        self.mean = nn.Buffer(torch.zeros(()))

    def forward(self, scores):
        self.mean = 0.9 * self.mean + 0.1 * scores.detach().mean()
        return self.norm(scores) + self.mean


def test_a_module_that_a_later_step_first_calls_is_rolled_back():
    G, D, stranger = nn.Linear(2, 2), nn.Linear(2, 1), Averaging()
    game = curvgan.Game({"G": G, "D": D}, lambda z, after: after(D(G(z))).tanh().mean(), maximize="G")
    optimizer, before = consensus(game), {name: own.clone() for name, own in stranger.state_dict().items()}
    for _ in range(3):
        optimizer.step(torch.randn(3, 2), torch.sin)
    for _ in range(2):
        with pytest.raises(curvgan.CurvganError, match="not finite"):
            optimizer.step(torch.full((3, 2), torch.nan), stranger)
        torch.testing.assert_close(stranger.state_dict(), before, rtol=0, atol=0)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Faulty(nn.Module):
    fault = staticmethod(torch.sin)

    def forward(self, x):
        return self.fault(x)


def hooked(x):
    x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize("fault", [Reversed.apply, hooked, lambda x: (x - x.detach()).abs().pow(0.3)])
def test_a_fault_that_a_later_step_first_has_is_named_by_its_layer(fault):
    G, D = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), Faulty(), nn.Linear(2, 1))
    optimizer = consensus(curvgan.Game({"G": G, "D": D}, lambda: D(G(torch.randn(3, 2))).tanh().mean(), maximize="G"))
    for _ in range(3):
        optimizer.step()
    D[1].fault = fault
    with pytest.raises(curvgan.CurvganError, match=r"in layer D\.1 \(Faulty\)"):
        optimizer.step()


def test_a_product_takes_the_fastest_kernels_and_a_step_takes_pytorchs(monkeypatch):
    compiling.let_win(monkeypatch, "direct")
    monkeypatch.setattr(choice, "LEAST_EAGER_FLOPS", 0)
    monkeypatch.setattr(choice, "_solvers", {})
    G, D = nn.ConvTranspose2d(4, 8, 4, 2, 1).double(), nn.Conv2d(8, 8, 3).double()
    z = torch.randn(2, 4, 4, 4, dtype=torch.float64)

    def loss():
        return F.softplus(D(G(z))).mean()

    consensus(curvgan.Game({"G": G, "D": D}, loss, maximize="G")).step()
    assert not choice._solvers
    gradient = torch.autograd.grad(loss(), list(D.parameters()), create_graph=True)
    expected = torch.autograd.grad(gradient, list(G.parameters()), [own.detach() for own in gradient])
    torch.testing.assert_close(curvgan.mixed_hvp(loss, G, D), expected, rtol=1e-9, atol=1e-12)
    assert any(choice._solvers.values())
