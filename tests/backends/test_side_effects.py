import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan.measure import peak_bytes
from tests.helpers import games, oracles

BACKENDS = (*oracles.EXACT, "finite-difference")


def stateful():
    G, D, (_, z) = games.mini_pair()
    D = nn.Sequential(D[0], D[1], nn.Dropout(0.3), nn.utils.parametrizations.spectral_norm(D[3]))
    G[0].weight.grad = torch.ones_like(G[0].weight)
    return G, D, lambda G, D: D(G(z + torch.randn_like(z))).square().mean() + D(G(z)).mean()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_point_leaves_what_one_plain_call_leaves(backend):
    G, D, loss = stateful()
    twins = copy.deepcopy((G, D))
    twins[0][0].weight.grad = G[0].weight.grad.clone()
    torch.manual_seed(1)
    value = loss(*twins)
    expected = oracles.snapshot(*twins)
    torch.manual_seed(1)
    with curvgan.Game({"G": G, "D": D}, loss, maximize="G", backend=backend).linearize(G, D) as point:
        point.jacobian() @ (point.jacobian().T @ point.field())
    assert point.losses["D"] == value
    assert oracles.same(oracles.snapshot(G, D), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_that_raises_changes_nothing(backend):
    G, D, loss = stateful()
    before = oracles.snapshot(G, D)
    with pytest.raises(ZeroDivisionError):
        curvgan.mixed_hvp(lambda: loss(G, D) + 1 / 0, G, D, backend=backend)
    assert oracles.same(oracles.snapshot(G, D)[1:], before[1:])
    assert type(D[0](torch.ones(1, 1, 4, 4).double()).grad_fn).__name__ == "ConvolutionBackward0"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_that_the_user_holds_stays_valid(backend):
    G, D, (_, z) = games.mini_pair()
    held = D(G(z)).square().mean()
    expected = oracles.grad(held, list(G.parameters()))
    curvgan.mixed_hvp(lambda: D(G(z)).square().mean(), G, D, backend=backend)
    assert torch.equal(oracles.grad(held, list(G.parameters())), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_leaving_the_block_frees_the_graph(backend):
    G, D, (_, z) = games.mini_pair()
    curvgan.mixed_hvp(lambda: D(G(z)).sum(), G, D, backend=backend)  # PyTorch's lazy imports hold on to frames
    storages = []
    G.register_forward_hook(lambda _, __, y: storages.append(weakref.ref(y.untyped_storage())))
    gc.disable()
    try:
        game = curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).square().mean(), maximize="G", backend=backend)
        with game.linearize() as point:
            operator = point.jacobian()
            operator @ point.field()
            assert storages[0]() is not None
        assert storages[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("swap", [False, True])
def test_fast_needs_no_more_memory_than_stock(swap, request):
    # This keeps PyTorch's kernels. Whether one of ours is faster, and brings its workspace, depends on the machine.
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    G, D = curvgan.models.dcgan(size=32, width=16)
    z = torch.randn(32, *G.latent_shape)
    players = (D, G) if swap else (G, D)
    fast, stock = (
        peak_bytes(lambda b=b: curvgan.mixed_hvp(lambda: F.softplus(D(G(z))).mean(), *players, backend=b), z.device)
        for b in ("fast", "autograd")
    )
    assert 0 < fast <= stock
