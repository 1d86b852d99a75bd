"""Custom autograd Functions, and a game to put them in."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

import curvgan
from tests.helpers import oracles
from tests.helpers.awkward import Apply

BACKENDS = "autograd", "fast", "func", "finite-difference"


def game_with(layer, dtype=torch.float64, backend="auto"):
    torch.manual_seed(0)
    G = nn.Linear(3, 4).to(dtype)
    D = nn.Sequential(nn.Linear(4, 4), layer if isinstance(layer, nn.Module) else Apply(layer), nn.Linear(4, 1))
    D, z = D.to(dtype), torch.randn(5, 3, dtype=dtype)
    return curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).sin().mean(), maximize="G", backend=backend)


def point_of(game, way):
    if way != "computed":
        return game.linearize(backend=way)
    return curvgan.linearize(game.loss(), dict(game.members), maximize="G")


def assert_product_of(plain, layer, way):
    """The oracle is plain double backward, with no Function."""
    game = game_with(plain)
    vector = torch.ones(sum(p.numel() for p in game.parameters("D")), dtype=torch.float64)
    slope = torch.autograd.grad(game.loss(), game.parameters("D"), create_graph=True)
    expected = -oracles.grad(sum(piece.sum() for piece in slope), game.parameters("G"))
    with point_of(game_with(layer), way) as point:
        assert oracles.error(point.block("G", "D") @ vector, expected) < 1e-6


class GateBackward(Function):
    """This pair is built as StyleGAN's fused activation is, with a Function for each order."""

    @staticmethod
    def forward(ctx, gradient, y, slope):
        ctx.save_for_backward(y)
        ctx.slope = slope
        gradient = gated(gradient, y, slope)
        return gradient, gradient.sum(0)

    @staticmethod
    def backward(ctx, for_input, for_bias):
        return gated(for_input + for_bias, *ctx.saved_tensors, ctx.slope), None, None


def gated(values, signs, slope, gain=2**0.5):
    return torch.where(signs > 0, values, slope * values) * gain


class Gate(Function):
    @staticmethod
    def forward(ctx, x, bias, slope):
        ctx.save_for_backward(y := F.leaky_relu(x + bias, slope) * math.sqrt(2))
        ctx.slope = slope
        return y

    @staticmethod
    def backward(ctx, gradient):
        return *GateBackward.apply(gradient, *ctx.saved_tensors, ctx.slope), None


class Reversal(Function):
    forward = staticmethod(lambda x, strength: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (-ctx.strength * gradient, None))

    @staticmethod
    def setup_context(ctx, inputs, _):
        ctx.strength = inputs[1]


class InPlaceWithSigns(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        ctx.mark_dirty(x.tanh_())
        ctx.mark_non_differentiable(signs := x > 0)
        ctx.save_for_backward(x)
        return x, signs

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient, _):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)
