"""A custom Function joins a graph if its arguments say all that it does, and else it runs eagerly."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import curvgan
from tests.helpers import awkward, compiling
from tests.helpers.functions import Gate, InPlaceWithSigns, Reversal
from tests.helpers.trainers import STEPS, assert_as_plain, descend, points, slope_of

GAIN, skips_weights, LOG = 1.5, False, []


def scaling(backward, forward=lambda x: x.clone()):
    """A new Function at every call, as StyleGAN's factories make them."""

    class Scaling(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return awkward.applying(Scaling)


def counted(gradient, _):
    LOG.append(None)
    return gradient * (1 + len(LOG) / 100)


def with_signs(x):
    y, signs = InPlaceWithSigns.apply(x + 0)
    return y + signs


@contextmanager
def rebound(name, value):
    before, globals()[name] = globals()[name], value
    try:
        yield
    finally:
        globals()[name] = before


BY_GAIN = scaling(lambda gradient, _: gradient * GAIN, lambda x: x * GAIN)
# Each with the part of the cause that is reported, if it runs eagerly.
LAYERS = {
    "two orders": (lambda x, bias, step: Gate.apply(x, bias, 0.2), None),
    "a view": (lambda x, bias, step: Reversal.apply(x, 0.5), None),
    "in place, under autocast's decorators": (lambda x, bias, step: with_signs(x), None),
    "made anew": (lambda x, bias, step: scaling(lambda gradient, x: gradient * x.cos() * np.sqrt(2))(x), None),
    "a constant": (lambda x, bias, step: BY_GAIN(x), None),
    "an annealed argument": (lambda x, bias, step: Reversal.apply(x, 1 / step), "keeps changing"),
    "a flag": (lambda x, bias, step: scaling(lambda gradient, _: gradient * (1 + skips_weights))(x), "skips_weights"),
    "a counter": (lambda x, bias, step: scaling(counted)(x), "LOG"),
    "NumPy in its forward": (
        lambda x, bias, step: scaling(lambda g, x: g * x.cos(), lambda x: torch.from_numpy(np.sin(x.detach().numpy())))(
            x
        ),
        "leaves PyTorch",
    ),
    "NumPy in its backward": (
        lambda x, bias, step: scaling(lambda g, x: g * torch.from_numpy(np.sign(x.detach().numpy())))(x),
        "leaves PyTorch",
    ),
    "a branch in its backward": (
        lambda x, bias, step: scaling(lambda g, x: g if x.sum() > 0 else -g)(x),
        "reads values",
    ),
    "noise in its backward": (lambda x, bias, step: scaling(lambda g, x: g * torch.rand_like(x))(x), "draws random"),
}


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.last, self.layer, self.step = nn.Linear(2, 4), nn.Linear(4, 1), layer, 0

    def forward(self, x):
        self.step += 1
        return self.last(self.layer(self.first(x), self.first.bias, self.step).sin())


def penalised(D):
    score = D(x := points())
    (score.square().mean() + slope_of(score, x).square().sum()).backward()
    return score, descend(D)


@pytest.mark.parametrize("generate", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_function_is_compiled_or_named(name, generate):
    layer, cause = LAYERS[name]

    def run(wrap):
        LOG.clear()
        D = wrap(Net(layer))
        return (penalised(D) for _ in range(STEPS))

    [report], eager_runs = assert_as_plain(run, generate=generate, strict=cause is None)
    assert report.compiled_calls
    assert not eager_runs
    assert cause is None or any(cause in obstacle.cause for obstacle in report.obstacles), report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("during", ["step", "forward pass", "penalty", "backward pass"])
def test_a_constant_that_is_bound_anew_is_never_stale(during, whole_step, device, monkeypatch):
    compiling.however_few_launches(monkeypatch)

    def run(wrap):
        D = Net(lambda x, *_: BY_GAIN(x))

        def step(gain):
            def meanwhile(part):
                return rebound("GAIN", gain if during in ("step", part) else GAIN)

            with meanwhile("forward pass"):
                score = D(x := points())
            with meanwhile("penalty"):
                slope = slope_of(score, x)
            with meanwhile("backward pass"):
                (score.square().mean() + slope.square().sum()).backward()

        step, D = (wrap(step), D) if whole_step else (step, wrap(D))
        for count in range(STEPS):
            step(GAIN if count < 4 else GAIN + count // 2)
            yield descend(D)

    with torch.device(device):
        assert assert_as_plain(run, generate=False)[0][0].compiled_calls


@pytest.mark.slow
def test_the_cache_tells_functions_of_one_name_apart():
    for backward in (lambda gradient, _: 2 * gradient, lambda gradient, _: 3 * gradient):
        apply = scaling(backward)

        def run(wrap):
            D = wrap(Net(lambda x, *_: apply(x)))  # noqa: B023
            return (penalised(D) for _ in range(STEPS))

        assert_as_plain(run, strict=True)


def test_a_backward_that_autograd_cannot_follow_is_still_refused():
    class Once(Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(once_differentiable(lambda ctx, gradient: gradient))

    for apply in (Once.apply, scaling(lambda gradient, _: gradient.detach())):
        D = curvgan.compile(nn.Sequential(nn.Linear(2, 4), awkward.Apply(apply), nn.Tanh(), nn.Linear(4, 1)))
        for _ in range(3):
            with pytest.raises(curvgan.CurvganError, match="double backward would drop its terms"):
                slope_of(D(x := points()), x).square().sum().backward()
