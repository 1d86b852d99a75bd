"""The pool that compiled code takes its memory from, and what a compiled trainer holds beside a plain one."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import curvgan
from curvgan._compiler.codegen.cpp import lowering
from curvgan._torch.memory import Pool
from curvgan.measure import peak_bytes
from tests.helpers import compiling

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(5))
def test_leases_never_overlap(seed):
    choices, pool, held = random.Random(seed), Pool(), {}
    for turn in range(600):
        if held and choices.random() < 0.55:
            lease = choices.choice(list(held))
            assert (lease.memory == held.pop(lease)).all()
            del lease
        else:
            lease = pool.take(size := 64 * choices.randrange(20))
            assert len(lease.memory) == size
            held[lease] = turn % 251
            lease.memory.fill_(held[lease])


def test_a_step_that_repeats_uses_one_block_which_shrinks_with_the_steps():
    pool = Pool()

    def storages(*sizes):
        leases = [pool.take(size) for size in sizes]
        return {(own.data_ptr(), own.nbytes()) for own in (lease.memory.untyped_storage() for lease in leases)}

    assert len(storages(640, 1280)) == 2
    [(_, size)] = block = storages(640, 1280)
    assert (size, storages(640, 1280)) == (1920, block)
    [(_, size)] = [storages(64) for _ in range(70)][-1]
    assert size == 64


def normed_critic():
    layers = ((nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(0.2)) for _ in range(3))
    return nn.Sequential(*(layer for group in layers for layer in group), nn.Conv2d(8, 1, 1)).double()


@pytest.mark.slow
def test_a_call_that_waits_keeps_one_side_of_each_normalisation(monkeypatch):
    compiling.without_the_cache(monkeypatch)
    x, kept = torch.randn(4, 8, 32, 32).double(), []
    for recomputes in (True, False):
        if not recomputes:
            monkeypatch.setattr(lowering, "worth_recomputing", lambda *_: {})
        D = normed_critic()
        expected = torch.autograd.grad(D(x).square().sum(), list(D.parameters()))
        curvgan.compile(D, strict=True)
        with compiling.built_plans() as plans:
            for _ in range(2):
                found = torch.autograd.grad(D(x).square().sum(), list(D.parameters()))
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
        kept.append(plans[0].code.kept // x.nbytes)
    assert kept[0] == kept[1] - 3


class Deep(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        layers = [layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.Tanh())]
        self.block, self.is_checkpointed = nn.Sequential(*layers), is_checkpointed

    def forward(self, x):
        for _ in range(6):
            x = checkpoint(self.block, x, use_reentrant=False) if self.is_checkpointed else self.block(x)
        return x


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_trace_holds_only_a_few_activations_more_than_a_plain_pass(is_checkpointed):
    """A plain pass holds 25 of them, or 10 with checkpoints."""
    x, plain = torch.randn(2048, 16), Deep(is_checkpointed)
    D = curvgan.compile(Deep(is_checkpointed), generate=False, strict=True)
    peaks = [peak_bytes(lambda net=net: net(x).sum().backward(), CPU) for net in (D, D, D, D, plain)]
    assert curvgan.explain(D).compiled_calls
    assert peaks[-2] < peaks[-1] + 6 * x.nbytes
