"""Compiled code that has been verified on ordinary values gives plain PyTorch's results on special ones too."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F

import curvgan

CALLS, LATE = 6, 4
INF, NAN = math.inf, math.nan


def derivatives(result, x, order):
    """The result and its first derivatives. One that PyTorch leaves without a graph is the last."""
    found = [result]
    while len(found) <= order and found[-1].requires_grad:
        found += torch.autograd.grad(found[-1].sum(), x, create_graph=True, materialize_grads=True)
    return found


def assert_as_plain(function, arguments, *, order=0, generate=False, **tolerances):
    compiled = curvgan.compile(lambda *given: function(*given), generate=generate)
    for call in range(CALLS):
        found = []
        for version in (compiled, function):
            torch.manual_seed(call)
            given = arguments(call)
            found.append(derivatives(version(*given), given[0], order))
        torch.testing.assert_close(*found, equal_nan=True, **tolerances)
    return curvgan.explain(compiled).compiled_calls


def starting_with(call, values, shape):
    x = torch.rand(shape) + 0.5
    if call >= LATE:
        x.view(-1)[: len(values)] = torch.tensor(values)
    return x.requires_grad_()


OUTSIDE = torch.tensor([[[[-1.8, -1.8], [0.6, 0.6]]]])
FUNCTIONS = {
    "cdist": lambda x: torch.cdist(x[2:], x),
    "pdist": F.pdist,
    "norm": lambda x: x.norm(3, dim=1),
    "normalize": F.normalize,
    "cosine": lambda x: F.cosine_similarity(x, x.flip(1)),
    "prod": lambda x: x.prod(1),
    "cumprod": lambda x: x.cumprod(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "grid_sample": lambda x: F.grid_sample(x[None, None], OUTSIDE, align_corners=False),
    "rms_norm": lambda x: F.rms_norm(x, [4]),
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "hypot": lambda x: torch.hypot(x, x.flip(0)),
    "a product with zeros": lambda x: x.new_zeros(2, 4) @ x + torch.zeros_like(x)[:2] * x[:2],
    "a quotient of zeros": lambda x: torch.zeros_like(x) / x,
    "negated zeros": lambda x: torch.atan2(-torch.zeros_like(x), x),
}
VALUES = [INF, INF], [-INF, -INF], [NAN], [1e15, 1e-15, -1.0], [0.0] * 4


@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_values(name):
    compiled = curvgan.compile(FUNCTIONS[name], generate=False)
    for call, values in [(0, [])] * 3 + [(LATE, own) for own in VALUES]:
        x = starting_with(call, values, (4, 4))
        torch.testing.assert_close(compiled(x), FUNCTIONS[name](x), equal_nan=True)
    assert curvgan.explain(compiled).compiled_calls >= len(VALUES)


def test_the_users_zeros_pass_nan_to_a_gradient():
    def arguments(call):
        return torch.randn(3, 3, requires_grad=True), starting_with(call, [NAN], (2, 3)).detach()

    assert assert_as_plain(lambda weight, x: (torch.zeros_like(x) @ weight + x).sin(), arguments, order=1)


def test_true_is_one_whatever_its_byte():
    def arguments(call):
        mask = torch.randint(2, (64,), dtype=torch.uint8) * (255 if call >= LATE else 1)
        return torch.randn(64, requires_grad=True), mask.view(torch.bool), (mask.flip(0) // 3 * 2).view(torch.bool)

    def masked(x, mask, other):
        return x * mask + x * (mask & other) + mask.float() + x.masked_fill(~mask, 2)

    def as_ones(x, *masks):
        return masked(x, *(mask.view(torch.uint8) != 0 for mask in masks))

    compiled = curvgan.compile(masked, strict=True)
    for call in range(CALLS):
        given = arguments(call)
        torch.testing.assert_close(compiled(*given), as_ones(*given))


def test_numbers_are_rounded_to_bfloat16_where_pytorch_rounds_them():
    tenth = torch.tensor(0.1)

    def results(x, y):
        sums = x + 0.1, 0.1 - x, x + 257, tenth + x, torch.sub(x, y, alpha=0.1), x + (300 * y).long()
        products = x * 0.1, x / 0.1, x * tenth, tenth * x, tenth / x, x**3, x**-2
        return *sums, *products, F.hardshrink(x, 0.1), F.leaky_relu(x, 0.1), 0.1 - x.clamp(max=0.1)

    compiled = curvgan.compile(results, strict=True)
    for _ in range(3):
        x, y = torch.randn(2, 256).bfloat16()
        x[:8] = 0.1
        torch.testing.assert_close(compiled(x.requires_grad_(), y), results(x, y), rtol=0, atol=0)


ANNEALED = 0.3, 0.28, 0.26, 0.24, 0.22, 0.2
CHANGING = {
    "a whole exponent": (lambda x, k: x**k * x.sin(), (4, 5, 3, 6, 1, 2)),
    "a whole exponent after others": (lambda x, k: x.abs().pow(k) * x.sin(), (4.1, 4.2, 4.3, 4.4, 1.0, 2.0)),
    "a base": (lambda x, k: k**x, ANNEALED),
    "a slope": (F.leaky_relu, ANNEALED),
    "a slope in place": (lambda x, k: F.leaky_relu(x.sin(), k, inplace=True), ANNEALED),
    "a bound": (lambda x, k: x.clamp(max=k).exp(), (*ANNEALED[:4], 0.0, 0.5)),
    "bounds that cross": (lambda x, k: x.clamp(k, 0.5).exp(), (*ANNEALED[:4], 0.5, 0.7)),
    "a threshold": (lambda x, k: x.exp() * (x < k), (*ANNEALED[:4], sys.float_info.max, INF)),
    "a factor": (lambda x, k: x.exp() * k, (*ANNEALED[:4], 1e300, -0.0)),
    "a fill value": (lambda x, k: x.exp().masked_fill(x > 0, k), (*ANNEALED[:4], -INF, NAN)),
    "a weight": (lambda x, k: torch.lerp(x.sin(), x.exp(), k), (*ANNEALED[:4], 0, 1)),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_changing_number_behaves_as_a_number(name):
    function, numbers = CHANGING[name]
    compiled_calls = assert_as_plain(
        function, lambda call: (torch.linspace(-1, 1, 5, requires_grad=True), numbers[call]), order=3
    )
    assert compiled_calls or name == "a whole exponent"


def test_a_changing_fill_value_can_make_a_leaf():
    def time_derivative(x, now):
        t = torch.full_like(x, now, requires_grad=True)
        return torch.autograd.grad((x * t).sin().sum(), t, create_graph=True)[0]

    assert assert_as_plain(time_derivative, lambda call: (torch.randn(5, requires_grad=True), ANNEALED[call]), order=1)
