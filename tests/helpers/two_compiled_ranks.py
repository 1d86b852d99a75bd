"""Run by test_distributed.py on two gloo ranks. A compiled network under DDP must train as the plain one does."""

import gc
import weakref
from contextlib import nullcontext
from itertools import product

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists, which it would otherwise keep alive into the shutdown
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import curvgan

dist.init_process_group("gloo")
torch.set_default_dtype(torch.float64)


class Critic(nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        self.spare = nn.Linear(2, 2) if has_spare else None

    def forward(self, x):
        return self.body(x)


def train(place, has_spare):
    """``place`` says what is compiled. Returns the critic's state, and that object."""

    def wrap(name, target):
        return curvgan.compile(target, generate=False, strict=name != "step") if name == place else target

    def step(x, syncs):
        with nullcontext() if syncs else D.no_sync():
            score = D(x.requires_grad_())
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            (score.square().mean() + slope.square().sum()).backward()

    torch.manual_seed(dist.get_rank())
    module = wrap("module", Critic(has_spare))
    D = wrap("wrapper", DistributedDataParallel(module, find_unused_parameters=has_spare))
    step, optimizer = wrap("step", step), torch.optim.SGD(D.parameters(), 0.01)
    for count in range(10):
        step(torch.randn(5, 2), syncs=count % 2)
        if count % 2:
            optimizer.step()
            optimizer.zero_grad()
    return D.state_dict(), step if place == "step" else D


def check(place, has_spare):
    (expected, _), (state, compiled) = train(None, has_spare), train(place, has_spare)
    torch.testing.assert_close(state, expected, rtol=1e-10, atol=1e-12)
    assert curvgan.explain(compiled).compiled_calls >= 8, (place, curvgan.explain(compiled))
    weights = [torch.empty(4, 2) for _ in range(2)]
    dist.all_gather(weights, state["module.body.0.weight"])
    assert weights[0].equal(weights[1])


for place, has_spare in product(("module", "wrapper", "step"), (False, True)):
    check(place, has_spare)

# A DDP module that is still alive keeps the group's threads running, and they can abort the process as it exits.
gc.collect()
group = weakref.ref(dist.group.WORLD)
dist.barrier()
dist.destroy_process_group()
assert group() is None
print("is done")
