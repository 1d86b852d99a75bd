"""Small random programs of views, writes, aliases, grouped convolutions and penalties, compiled against plain."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
SIDE = 4  # of the channels, the rows and the columns, so that any two values fit together


class World(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(SIDE, SIDE, 3, padding=1, groups=groups) for groups in (1, 2, 4))
        self.transposed = nn.ConvTranspose2d(SIDE, SIDE, 4, 2, 1, groups=2)
        self.norms = nn.ModuleList([nn.BatchNorm2d(SIDE), nn.InstanceNorm2d(SIDE, affine=True)])
        self.grouped_norm = nn.GroupNorm(2, SIDE)
        self.linear = nn.Linear(SIDE, SIDE)
        self.register_buffer("memory", torch.zeros(SIDE, SIDE))


def modulated(world, a, b, draw):
    """The batch becomes the groups."""
    kernel = draw.choice([world.convolutions[0].weight, world.linear.weight[:, :, None, None]])
    kernels = (kernel * b.mean((2, 3))[:, None, :, None, None]).flatten(0, 1)
    return F.conv2d(a.reshape(1, -1, SIDE, SIDE), kernels, padding=kernel.shape[2] // 2, groups=len(a)).view(a.shape)


def written(world, a, b, draw):
    """Through a view of a new tensor, which the program goes on to use whole."""
    new = a.clone()
    window = draw.choice([lambda t: t[:, 1], lambda t: t[..., ::2], lambda t: t.transpose(1, 3)[0], lambda t: t])
    draw.choice([torch.Tensor.add_, torch.Tensor.copy_, torch.Tensor.sub_])(window(new), window(b).tanh())
    return new


def aliased(world, a, b, draw):
    """A view that is taken before its base is written."""
    new = a + b
    view = new.transpose(2, 3)
    draw.choice([lambda: new.mul_(0.5), lambda: new[:, :2].zero_(), lambda: F.leaky_relu(new, 0.3, inplace=True)])()
    return view


def remembered(world, a, b, draw):
    with torch.no_grad():
        world.memory[draw.randrange(SIDE)].mul_(0.5).add_(b.mean((0, 1, 2))) if draw.random() < 0.3 else None
        world.memory.lerp_(a.mean((0, 1)), 0.5)
    return a + world.memory.T


def without_gradient(world, a, b, draw):
    with torch.no_grad():
        return world.norms[0](a)


def slope(world, a, b, draw):
    x = a if a.requires_grad and draw.random() < 0.5 else a.detach().requires_grad_()
    score = draw.choice(LAYERS)(world, draw.choice(LAYERS)(world, x, b, draw), b, draw)
    return torch.autograd.grad((score * b).sum(), x, create_graph=True)[0] / 4


LAYERS = [
    lambda world, a, b, draw: draw.choice(world.convolutions)(a),
    lambda world, a, b, draw: F.avg_pool2d(world.transposed(a), 2),
    lambda world, a, b, draw: F.avg_pool2d(F.interpolate(a, scale_factor=2, mode="bilinear"), 2),
    lambda world, a, b, draw: world.linear(a),
    lambda world, a, b, draw: world.grouped_norm(a.contiguous()),  # PyTorch can crash on another layout
    lambda world, a, b, draw: F.leaky_relu(a, 0.2) * b.tanh(),
    lambda world, a, b, draw: a.tanh() + b,
    modulated,
    written,
    aliased,
]
MOVES = [
    *LAYERS,
    lambda world, a, b, draw: draw.choice(world.norms)(a),
    lambda world, a, b, draw: a.permute(0, *draw.sample([1, 2, 3], 3)),
    lambda world, a, b, draw: a[:, :1].expand_as(b),
    lambda world, a, b, draw: a.contiguous(memory_format=torch.channels_last),
    lambda world, a, b, draw: torch.cat([a.chunk(2, 1)[1], b[:, ::2]], 1),
    lambda world, a, b, draw: a.detach(),
    lambda world, a, b, draw: F.dropout(a, 0.3) + 0.1 * torch.randn_like(b),
    remembered,
    without_gradient,
    slope,
    slope,
]


def program(world, seed, x):
    draw, values = random.Random(seed), [x, world.convolutions[0](x)]
    for _ in range(10):
        values.append(draw.choice(MOVES)(world, draw.choice(values[-2:]), draw.choice(values), draw))
    loss = sum(value.sin().mean() for value in (values[1], *values[-2:]))
    return loss, *draw.sample(values, 3)


def run(seed, wrap):
    torch.manual_seed(seed)
    world, function, seen = World().double(), wrap(program), []
    for _ in range(3):
        world.zero_grad()
        x = torch.randn(1 + seed % 3, SIDE, SIDE, SIDE, dtype=torch.float64, requires_grad=bool(seed % 2))
        loss, *others = function(world, seed, x)
        if others[0].requires_grad and seed % 4 < 2:
            others[0].register_hook(lambda gradient: gradient.tanh())
        (loss + others[1].square().mean()).backward()
        shared = [[a.untyped_storage() is b.untyped_storage() for a in (x, *others)] for b in others]
        results = [(t.detach().clone(), t.requires_grad) for t in (loss, *others)]
        state = [p.grad for p in world.parameters()], [buffer.clone() for buffer in world.buffers()]
        seen.append((results, shared, x.grad, state, torch.rand(1)))
    return seen, function


def assert_as_plain(seed, generate):
    # Stock autograd is the judge, but for a single channels-last sample, whose BatchNorm gradient it gets wrong.
    expected, _ = run(seed, curvgan.fast_double_backward() if seed % 3 == 0 else lambda function: function)
    found, compiled = run(seed, lambda function: curvgan.compile(function, generate=generate))
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)
    report = curvgan.explain(compiled)
    assert report.compiled_calls == 2
    assert all("through another tensor" in own.cause or "present graph" in own.cause for own in report.obstacles), (
        report
    )


@pytest.mark.parametrize("seed", range(24))
def test_without_generated_code(seed):
    assert_as_plain(seed, generate=False)


@pytest.mark.parametrize("seed", [*range(24, 28), *(pytest.param(n, marks=pytest.mark.slow) for n in range(28, 48))])
def test_with_generated_code(seed):
    assert_as_plain(seed, generate=True)


@pytest.mark.cuda
@pytest.mark.parametrize(("seed", "generate"), [*((seed, False) for seed in range(8)), (1, True), (5, True)])
def test_on_a_gpu(seed, generate):
    with torch.device("cuda"):
        assert_as_plain(seed, generate)
