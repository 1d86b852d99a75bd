"""Run by test_distributed.py on two gloo ranks. Each compares itself with one process on the joined batch."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists, which it would otherwise keep alive into the shutdown
from torch import nn

import curvgan
from tests.helpers import games, oracles
from tests.helpers.methods import OPTIMIZERS, ZERO_SUM_ONLY

dist.init_process_group("gloo")
rank = dist.get_rank()


def build(zero_sum=True, seed=0, wrap=lambda module: module, **options):
    torch.manual_seed(seed)
    G, D = (wrap(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, out)).double()) for out in (2, 1))
    objective = curvgan.losses.minimax if zero_sum else curvgan.losses.non_saturating
    return curvgan.Game(
        {"G": G, "D": D}, lambda x, z: objective(D(x), D(G(z))), maximize="G" if zero_sum else None, **options
    )


whole = torch.randn(2, 6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
share = whole[:, 3 * rank : 3 * rank + 3]

for zero_sum in (True, False):
    for name, make in OPTIMIZERS.items():
        if name in ZERO_SUM_ONLY and not zero_sum:
            continue
        alone, joint = build(zero_sum, distributed=False), build(zero_sum, seed=rank)
        expected, info = make(alone).step(*whole), make(joint).step(*share)
        assert oracles.error(oracles.weights(joint), oracles.weights(alone)) < 1e-10, name
        torch.testing.assert_close(info.losses, expected.losses)

alone, joint = build(distributed=False), build()
OPTIMIZERS["acgd"](alone).step(*whole)
OPTIMIZERS["acgd"](joint).step(curvgan.Microbatches([tuple(share[:, [i]]) for i in range(3)]))
assert oracles.error(oracles.weights(joint), oracles.weights(alone)) < 1e-10

unequal = whole[:, :5] if rank == 0 else whole[:, 5:]
pieces = [tuple(unequal[:, [i]]) for i in range(unequal.shape[1])]
weighed = curvgan.Microbatches([tuple(unequal)], weights=[unequal.shape[1]])
for batch in (unequal, [curvgan.Microbatches(pieces)], [weighed]):
    alone, joint = build(distributed=False), build()
    expected, info = OPTIMIZERS["acgd"](alone).step(*whole), OPTIMIZERS["acgd"](joint).step(*batch)
    assert oracles.error(oracles.weights(joint), oracles.weights(alone)) < 1e-10
    torch.testing.assert_close(info.losses, expected.losses)
with pytest.raises(curvgan.CurvganError, match="ranks' batches have no one size"):
    build().linearize(unequal[0], whole[1, : 2 + rank])

wrapped = build(wrap=nn.parallel.DistributedDataParallel)
for _ in range(2):
    with wrapped.linearize(*share) as point:
        assert oracles.error(point.jacobian().to_dense(), oracles.dense_jacobian(build(), *whole)) < 1e-10

for names, kind in ((("D", "D"), "gauss-newton"), (("G.0", "D.2"), "hessian")):
    with build(distributed=False).linearize(*whole) as alone, build().linearize(*share) as joint:
        assert oracles.error(*(point.block(*names, kind=kind).to_dense() for point in (joint, alone))) < 1e-10
game = build()
with pytest.raises(curvgan.CurvganError, match="distributed=False"):
    curvgan.mixed_hvp(lambda: game.loss(*share), *games.modules(game), create_graph=True)

with pytest.raises(curvgan.CurvganError, match="different weights"):
    build(seed=rank).linearize(*share)

game = build()
optimizer, before = OPTIMIZERS["acgd"](game), oracles.weights(game)
with pytest.raises(curvgan.CurvganError, match="not finite"):
    optimizer.step(*share * (torch.nan if rank else 1))
with pytest.raises(RuntimeError if rank else curvgan.CurvganError, match="shapes" if rank else "Rank 1 failed"):
    optimizer.step(*share[..., rank:])
assert torch.equal(oracles.weights(game), before)
assert optimizer.step(*share).converged

games.modules(game)[1][1] = nn.SyncBatchNorm(3).double()
with pytest.raises(curvgan.CurvganError, match="Use plain BatchNorm"):
    game.linearize(*share)

if rank == 0:
    alone = build(distributed=False)
    G, D = games.modules(alone)
    product = curvgan.mixed_hvp(lambda: alone.loss(*whole), G, D, distributed=False)
    gradient = oracles.grad(alone.loss(*whole), list(D.parameters()), create_graph=True)
    assert (
        oracles.error(oracles.flat(product), oracles.grad(gradient @ gradient.detach(), list(G.parameters()))) < 1e-10
    )

assert rank or curvgan.check(build(), *whole).ok
print(f"rank {rank} is done", flush=True)
dist.destroy_process_group()
# This script's DistributedDataParallel modules keep the group alive, and its threads now and then abort a normal exit.
os._exit(0)
