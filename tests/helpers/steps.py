"""Compiled steps beside eager ones."""

import torch
from torch import nn

import curvgan
from curvgan import losses
from tests.helpers import awkward, games
from tests.helpers.methods import everything


def traces(caplog):
    count = sum("tracing a" in record.message for record in caplog.records)
    caplog.clear()
    return count


def assert_agree(first, second):
    torch.testing.assert_close(first, second, rtol=1e-10, atol=1e-10)


def stateful(zero_sum=True, device="cpu"):
    """With running statistics, a power iteration, dropout and noise."""
    awkward.seed(0)
    G, D, batch = games.mini_pair(device=device)
    D = nn.Sequential(*D[:3], nn.Dropout(0.3), nn.utils.parametrizations.spectral_norm(D[3]))
    objective = losses.minimax if zero_sum else losses.non_saturating

    def loss(real, z):
        return objective(D(real), D(G(z + 0.1 * torch.randn_like(z)))), {"mean": real.mean()}

    return curvgan.Game({"G": G, "D": D}, loss, maximize="G" if zero_sum else None), batch


def both_ends(make, steps=4, generate=False):
    """``make`` gives an optimizer, a batch, and what is done after each step."""
    ends = []
    for compiled in (False, True):
        torch.manual_seed(0)
        optimizer, batch, between = make()
        optimizer.compile(generate=generate, strict=True) if compiled else None
        infos = [(optimizer.step(*batch), between(step))[0] for step in range(steps)]
        reports = [(info.gradient_norms, info.products, info.iterations) for info in infos]
        ends.append((everything(optimizer.game, optimizer), reports))
    assert curvgan.explain(optimizer).compiled_calls == steps - 1
    return ends
