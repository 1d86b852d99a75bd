import copy
import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import curvgan
from tests.helpers import games, oracles

BACKENDS = (*oracles.EXACT, "finite-difference")


def pair():
    return nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), torch.randn(3, 2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("message", "slip"),
    [
        ("fake.detach", lambda G, D, z: D(G(z).detach()).sum()),
        ("no_grad", lambda G, D, z: D(torch.no_grad()(G)(z)).sum()),
        ("No term of the loss joins", lambda G, D, z: D(G(z).detach()).square().sum() + G(z).square().sum()),
        ("never calls . .Linear", lambda G, D, z: D(copy.deepcopy(G)(z)).sum()),
    ],
)
def test_a_disconnected_block_warns_once_and_is_zero(message, slip, swap, backend):
    G, D, z = pair()
    with pytest.warns(curvgan.CurvganWarning, match=message) as caught:
        result = curvgan.mixed_hvp(lambda: slip(G, D, z), *((D, G) if swap else (G, D)), backend=backend)
    assert [warning.filename for warning in caught] == [__file__]
    assert not oracles.flat(result).any()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("message", "slip"),
    [
        ("inference_mode", lambda G, D, z: D(torch.inference_mode()(G)(z)).sum()),
        ("calls .backward", lambda G, D, z: D(G(z)).sum().backward()),
        ("use_reentrant=False", lambda G, D, z: D(checkpoint(G, z, use_reentrant=True) + G(z)).sum()),
        ("create_graph=True", lambda G, D, z: (y := D(x := G(z)).sum()) + torch.autograd.grad(y, x)[0].sum()),
    ],
)
def test_a_slip_is_named_and_changes_nothing(message, slip, backend):
    G, D, z = pair()
    before = oracles.snapshot(G, D)
    with pytest.raises(curvgan.CurvganError, match=message):
        curvgan.mixed_hvp(lambda: slip(G, D, z), G, D, backend=backend)
    assert oracles.same(oracles.snapshot(G, D), before)


def test_fakes_made_before_the_loss_work_or_are_refused():
    G, D, z = pair()
    fake, expected = G(z), curvgan.mixed_hvp(lambda: D(G(z)).sum(), G, D)
    torch.testing.assert_close(curvgan.mixed_hvp(lambda: D(fake).sum(), G, D), expected)
    for backend in ("func", "finite-difference"):
        with pytest.raises(curvgan.CurvganError, match="outside the loss"):
            curvgan.mixed_hvp(lambda: D(fake).sum(), G, D, backend=backend)


@pytest.mark.parametrize(("backend", "count"), [("fast", 1000), *((backend, 40) for backend in BACKENDS)])
def test_memory_stays_flat(backend, count):
    game, (real, z) = games.zero_sum(backend)

    def run(times):
        for step in range(times):
            batch = real * (torch.nan if step % 5 == 0 else 1), z[:, : 1 if step % 7 == 0 else 2]
            fails = (
                pytest.raises((curvgan.CurvganError, RuntimeError)) if step % 5 == 0 or step % 7 == 0 else nullcontext()
            )
            with fails, game.linearize(*batch) as point:
                assert (point.block("G", "D") @ point.grad("D")).any()
            del fails
        gc.collect()
        objects = gc.get_objects()
        return sum(type(item) is torch.Tensor for item in objects), len(objects)

    (tensors, objects), (tensors_after, objects_after) = run(10), run(count)
    assert tensors_after <= tensors
    assert objects_after < objects + 30
