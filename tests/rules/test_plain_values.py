"""Under our rules, the user's code sees the very tensors that a plain call gives: values, dtypes and strides."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import _rules
from tests.helpers import oracles
from tests.helpers.cured import CURED

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

BACKENDS = (*oracles.EXACT, "finite-difference")
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
CLASSES = torch.tensor([0, 2, 2, 1])


def as_complex(x):
    return torch.complex(x.float(), x.flip(0).float())


def recurrent(kind, x):
    torch.manual_seed(0)
    return kind(3, 2, dtype=x.dtype)(x[:, None])[0]


def attended(x):
    heads = x.view(1, 2, 2, 3).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads)


def multi_head(x):
    torch.manual_seed(0)
    return nn.MultiheadAttention(3, 1, dtype=x.dtype)(x, x, x, need_weights=False)[0]


def one_sample(x):
    return x.view(1, 2, 2, 3).permute(0, 3, 1, 2)


CALLS = CURED | {
    "sqrt": lambda x: (x.abs().sqrt(), x.abs() ** 0.5, x.abs().pow(1.5), (x.abs() * 1).sqrt_(), x.abs() ** x.abs()),
    **{f"norm {p}": lambda x, p=p: (x.norm(p, 1), x.norm(p), torch.linalg.vector_norm(x, p, (0, 1), True)) for p in (0, 0.5, 1, 1.5, 2, 8, math.inf, -2)},
    "matrix norms": lambda x: (torch.linalg.matrix_norm(x), torch.linalg.norm(x, 1), torch.norm(x, dim=(0, 1))),
    "deviations": lambda x: (x.std(0), x.std(), x.std(1, False), x.std(dim=1, keepdim=True), *torch.std_mean(x, 1)),
    "hypot": lambda x: (torch.hypot(x, x.flip(0)), torch.atan2(x, x[:1])),
    "complex": lambda x: (abs(as_complex(x)), as_complex(x).angle(), as_complex(x).sgn(), as_complex(x).norm(dim=0)),
    **{f"cdist {p}": lambda x, p=p: (torch.cdist(x, x, p), F.pdist(x, p), x.dist(x.flip(0), p)) for p in (0, 1, 2, 3, math.inf)},
    "large cdist": lambda x: torch.cdist(x.repeat(8, 1), x.repeat(8, 1)),
    "directions": lambda x: (F.normalize(x), F.normalize(x, 1, 0), F.cosine_similarity(x, x[:1]), F.pairwise_distance(x, x, eps=0)),
    "products": lambda x: (x.prod(), x.prod(0), x.cumprod(1), x.logcumsumexp(1)),
    "hardsigmoid": lambda x: (F.hardsigmoid(x), F.hardsigmoid(x * 1, inplace=True)),
    "gates": lambda x: (x.relu(), F.leaky_relu(x * 1, 0.2, True)),
    "layer norm": lambda x: (F.layer_norm(x, (3,), x[0], x[1]), F.layer_norm(x.T, (4,)), F.rms_norm(x, (3,), x[0])),
    "batch norm": lambda x: (F.batch_norm(x, None, None, x[0], x[1], True), F.batch_norm(x, x[2].detach(), x[3].detach().abs(), x[0], x[1])),
    "one channels-last sample": lambda x: (F.batch_norm(one_sample(x), None, None, training=True), F.instance_norm(one_sample(x))),
    "convolution": lambda x: (F.conv1d(x, x[None]), F.conv_transpose1d(x[None], x[:, None], x[0, :1], 2)),
    "embedding": lambda x: F.embedding(CLASSES, x, padding_idx=2),
    "margins": lambda x: (F.multi_margin_loss(x, CLASSES, 2), F.multilabel_margin_loss(x, torch.tensor([[1, -1, 0]] * 4))),
    "scatter": lambda x: torch.as_strided_scatter(x, x[0, :2], (2,), (3,)),
    "attention": lambda x: (attended(x), multi_head(x)),
    "recurrent": lambda x: [recurrent(kind, x) for kind in (nn.LSTM, nn.GRU, nn.RNN)],
    "probabilities": lambda x: ((p := x.clamp(-5, 5).sigmoid()).log(), (1 - p).log(), F.binary_cross_entropy(p, p.detach().flip(0))),
}  # fmt: skip


@st.composite
def matrices(draw):
    """Made of few distinct entries, so that ties, zero rows and equal rows are common."""
    dtype = draw(st.sampled_from(DTYPES))
    limits = torch.finfo(dtype)
    sizes = 0.0, 1.0, 0.3, limits.tiny, limits.tiny**0.5 / 8, limits.max**0.5 * 8, limits.max / 2
    palette = draw(st.lists(st.sampled_from([*sizes, *(-size for size in sizes)]), min_size=1, max_size=3))
    return torch.tensor(draw(st.lists(st.sampled_from(palette), min_size=12, max_size=12)), dtype=dtype).view(4, 3)


def seen_by_the_loss(backend, call, x):
    seen, y = [], torch.ones((), dtype=x.dtype, requires_grad=True)

    def loss():
        seen.append(call(x * 1))
        return x.clamp(-1, 1).sum() * y

    curvgan.Game({"x": x, "y": y}, loss, maximize="y", backend=backend).linearize()
    return seen[0]


def assert_same(ours, plain):
    for found, expected in zip(*(v if isinstance(v, tuple | list) else [v] for v in (ours, plain)), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert found.requires_grad == expected.requires_grad
        assert found.is_contiguous() == expected.is_contiguous()


@pytest.mark.parametrize("name", CALLS)
@hypothesis.settings(max_examples=20, derandomize=True, deadline=None, database=None)
@hypothesis.given(x=matrices(), backend=st.sampled_from(["fast", "autograd", "func"]))
@hypothesis.example(x=torch.zeros(4, 3), backend="fast")
@hypothesis.example(x=torch.linspace(-300, 300, 12).view(4, 3).half(), backend="autograd")
@hypothesis.example(x=torch.linspace(-1, 2, 12).view(4, 3), backend="finite-difference")
def test_no_rule_changes_a_value(name, x, backend):
    x = x.clone().requires_grad_()
    try:
        plain = CALLS[name](x * 1)
    except RuntimeError:  # no kernel for this dtype, which we must not hide either
        with pytest.raises(RuntimeError):
            curvgan.fast_double_backward()(CALLS[name])(x * 1)
        return
    assert_same(curvgan.fast_double_backward()(CALLS[name])(x * 1), plain)
    replayable = name != "segment prod"
    assert_same(seen_by_the_loss(backend if replayable else "fast", CALLS[name], x), plain)


@pytest.mark.parametrize("name", CALLS)
def test_nor_under_autocast(name):
    x = torch.linspace(-1, 2, 12).view(4, 3).mul(torch.tensor([[0], [1], [1], [1]])).requires_grad_()
    with torch.autocast("cpu"):
        try:
            plain = CALLS[name](x * 1)
        except RuntimeError:
            pytest.skip("PyTorch has no such kernel for bfloat16")
        assert_same(curvgan.fast_double_backward()(CALLS[name])(x * 1), plain)


def test_those_calls_reach_every_cure():
    reached = set()

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reached.add(_rules.FAST.get(func))
            return func(*args, **(kwargs or {}))

    with Calls():
        for call in CALLS.values():
            call(torch.rand(4, 3, requires_grad=True))
    grafting = {rule: function for function, rule in _rules.CURES.items() if isinstance(rule, _rules.routing.Direct)}
    missed = {function.__name__ for rule, function in grafting.items() if rule not in reached}
    assert missed <= {"max_unpool2d", "max_unpool3d", "linear_cross_entropy", "angle", "sgn"}  # twins of tested ones


def product(function, backend, dtype=torch.float64):
    """Of ``function(a + b)`` at a fixed matrix, with the vector that the oracle uses too."""
    a, b = (torch.zeros(4, 3, dtype=dtype, requires_grad=True) for _ in "ab")
    game = curvgan.Game({"a": a, "b": b}, lambda: function(a + b), maximize="b", backend=backend)
    return game.linearize().block("a", "b") @ VECTOR.to(dtype)


GENERATOR = torch.Generator().manual_seed(0)
VECTOR, OTHER, POINT = torch.randn(3, 12, dtype=torch.float64, generator=GENERATOR)
ALIVE = torch.tensor([[0], [1], [1], [1]])


def second_difference(function, step=2e-4):
    """``OTHER H VECTOR``, from values of the plain function alone, with Richardson's extrapolation."""
    signs = [(s, t) for s in (1, -1) for t in (1, -1)]
    fine, coarse = (
        sum(s * t * function(h * (s * OTHER + t * VECTOR).view(4, 3)) for s, t in signs) / (4 * h * h)
        for h in (step / 2, step)
    )
    return (4 * fine - coarse) / 3


def dead(x):
    return (x + POINT.view(4, 3)) * ALIVE


def positive_distances(x):
    distances = torch.cdist(dead(x), dead(x))
    return distances[distances > 0].log().mean()


AT_ZERO = {
    "sqrt": lambda x: dead(x).square().sum(1).sqrt().sin().sum(),
    "sqrt in place": lambda x: dead(x).square().sum(1).sqrt_().sin().sum(),
    **{f"norm {p}": lambda x, p=p: dead(x).norm(p, 1).sin().sum() for p in (0.5, 1.5, 2, 2.5, 8)},
    "norm with a dead entry": lambda x: dead(x).norm(1.5, 0).sin().sum(),
    "std": lambda x: dead(x).std(1).sin().sum(),
    "hypot": lambda x: torch.hypot(dead(x), dead(x).sin()).sin().sum(),
    "atan2": lambda x: torch.atan2(dead(x), dead(x).square()).sin().sum(),
    "complex abs": lambda x: torch.fft.fft(dead(x)).abs().sin().sum(),
    "complex angle": lambda x: (dead(x) + 1j * dead(x).square()).angle().sin().sum(),
    "cosine": lambda x: F.cosine_similarity(dead(x), dead(x).flip(0) + 1).sin().sum(),
    "positive distances": positive_distances,
    # These roots move off zero, and are smooth only because the loss is flat in them.
    "squared norm": lambda x: x.norm(dim=1).pow(2).sum(),
    "smooth function of a norm": lambda x: (3 * x.norm()).cos() + F.mse_loss(x[0].std(), x.new_zeros(())),
    "power spectrum": lambda x: (torch.fft.fft(x).abs() ** 2 * POINT.view(4, 3)).sum(),
    "Gaussian kernel of equal points": lambda x: (-torch.cdist(x, x.flip(0) * 2).square()).exp().sum(),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", AT_ZERO)
def test_at_a_zero_the_product_is_that_of_the_plain_function(name, backend):
    found = OTHER @ product(AT_ZERO[name], backend)
    assert found.item() == pytest.approx(second_difference(AT_ZERO[name]).item(), rel=1e-4)


@pytest.mark.parametrize("name", AT_ZERO)
def test_such_games_pass_the_check(name):
    a, b = (torch.zeros(4, 3, dtype=torch.float64, requires_grad=True) for _ in "ab")
    report = curvgan.check(curvgan.Game({"a": a, "b": b}, lambda: AT_ZERO[name](a + b), maximize="b"))
    assert report.ok, report.problems


def test_a_huge_norm_beside_a_zero_one_keeps_its_gradient():
    x = torch.tensor([[3e30, 4e30], [0, 0]], requires_grad=True)
    with curvgan.fast_double_backward():
        (gradient,) = torch.autograd.grad(torch.hypot(*x.T).sum(), x)
    torch.testing.assert_close(gradient, torch.tensor([[0.6, 0.8], [0, 0]]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fractional_power_of_zero_is_named(backend):
    with pytest.raises(curvgan.CurvganError, match=r"pow, with 0\.3 for its exponent"):
        product(lambda x: dead(x).abs().pow(0.3).sum(), backend)


def hooked(p):
    p.register_hook(lambda gradient: 3 * gradient)


def edited(p):
    p.data.clamp_(0.3, 0.6)


CRITERIA = {
    "log": lambda p: -p.log().sum(),
    "log of the rest": lambda p: -(1 - p.view(-1)).log().sum(),
    "BCE": lambda p: F.binary_cross_entropy(p.flatten(), torch.zeros(4)),
}


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("use", [hooked, edited, torch.Tensor.retain_grad])
def test_a_probability_stays_on_the_gradients_path(use, after, criterion):
    def gradients(scope):
        logits = torch.tensor([[-2.0, 0.1], [1, 3]], requires_grad=True)
        with scope():
            p = logits.sigmoid()
            after or use(p)
            loss = CRITERIA[criterion](p)
        after and use(p)
        (direct,) = torch.autograd.grad(loss, p, retain_graph=True)
        loss.backward()
        return loss, direct, logits.grad, p.grad if p.retains_grad else None

    torch.testing.assert_close(gradients(curvgan.fast_double_backward), gradients(torch.enable_grad), rtol=0, atol=0)


@pytest.mark.parametrize("when", ["before", "after", "differentiated"])
def test_a_saturated_probability_that_is_watched_gets_the_plain_gradient_and_a_warning(when):
    def gradient(scope):
        logits = torch.tensor([40.0, 0.1, 1, -2], requires_grad=True)
        with scope():
            p = logits.sigmoid()
            when == "before" and hooked(p)
            loss = CRITERIA["BCE"](p)
        when == "after" and hooked(p)
        return torch.autograd.grad(loss, p if when == "differentiated" else logits)

    with pytest.warns(curvgan.CurvganWarning, match="BCEWithLogitsLoss"):
        ours = gradient(curvgan.fast_double_backward)
    torch.testing.assert_close(ours, gradient(torch.enable_grad))


@pytest.mark.parametrize("criterion", CRITERIA)
def test_saturation_changes_only_the_entries_that_were_lost(criterion):
    logits = torch.tensor([200.0, -200, 0.5, -35], requires_grad=True)
    with warnings.catch_warnings(), curvgan.fast_double_backward():
        loss = CRITERIA[criterion](logits.sigmoid())
    exact = F.softplus(logits.double() * (-1 if criterion == "log" else 1)).sum() / (4 if criterion == "BCE" else 1)
    torch.testing.assert_close(loss, exact.float())
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, exact)))


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is F.layer_norm else result


@pytest.mark.parametrize("backend", ["fast", "func", "finite-difference"])
@pytest.mark.parametrize(("kind", "factor"), [(Tagged, 1), (Doubling, 2)])
def test_a_subclass_gets_the_cures_and_keeps_its_meaning(kind, factor, backend):
    def penalty(x, kind=torch.Tensor, factor=1):
        x = dead(x).add(1).as_subclass(kind).requires_grad_()
        normalised = F.layer_norm(x * POINT[:3], (3,))
        assert type(normalised) is kind
        (slope,) = torch.autograd.grad((factor * normalised).sin().sum(), x, create_graph=True)
        return slope.norm(dim=1).sum()

    expected = second_difference(lambda x: penalty(x, factor=factor)).item()
    assert (OTHER @ product(lambda x: penalty(x, kind), backend)).item() == pytest.approx(expected, rel=1e-4)


def square(x):
    return (x + POINT.view(4, 3))[:3] + 2 * torch.eye(3)


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        torch.det,
        torch.logdet,
        lambda m: torch.linalg.slogdet(m).logabsdet,
        lambda m: torch.linalg.solve(m, m[0].sin()),
        lambda m: torch.linalg.solve(m, m.sin()[:2], left=False),
        lambda m: torch.linalg.solve_ex(m, m.sin()).result,
        lambda m: torch.linalg.tensorsolve(m, m[0].sin()),
        lambda m: torch.linalg.householder_product(m[:, :2] / 9, m[0, :2].sin()),
        lambda m: F.max_unpool1d(*F.max_pool1d(m.view(1, 9), 3, 1, return_indices=True), 3, 1) ** 2 / 99,
    ],
)
def test_a_jvp_through_a_matrix_function(function, dual):
    def loss(x):
        m = square(x) @ square(x).T
        if not dual:
            return torch.func.jvp(function, (m,), (m.cos(),))[1].sin().sum()
        with torch.autograd.forward_ad.dual_level():
            value = function(torch.autograd.forward_ad.make_dual(m, m.cos()))
            return torch.autograd.forward_ad.unpack_dual(value).tangent.sin().sum()

    assert (OTHER @ product(loss, "fast")).item() == pytest.approx(second_difference(loss, 2e-5).item(), rel=1e-3)


SPECTRAL = {
    "svdvals": lambda m: torch.linalg.svdvals(m).pow(3).sum(),
    "nuclear norm": lambda m: m.norm("nuc"),
    "eigvalsh": lambda m: torch.linalg.eigvalsh(m.T @ m).exp().sum(),
}


@pytest.mark.parametrize("name", SPECTRAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tied_singular_values_are_refused_on_every_seed(name, dtype):
    for _ in range(10):
        orthogonal = nn.init.orthogonal_(torch.empty(4, 3, dtype=dtype))
        for backend in oracles.EXACT:
            with pytest.raises(curvgan.CurvganError, match=r"equal to within rounding.*finite-difference"):
                product(lambda x, m=orthogonal: SPECTRAL[name](m + x), backend, dtype)
    x = orthogonal.clone().requires_grad_()
    with curvgan.fast_double_backward():
        loss = SPECTRAL[name](x)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(curvgan.CurvganError, match="equal to within rounding"):
        slope.square().sum().backward()


@pytest.mark.parametrize("name", SPECTRAL)
def test_the_way_out_works_and_distinct_values_need_none(name):
    orthogonal = nn.init.orthogonal_(torch.empty(4, 3, dtype=torch.float64))
    for backend, matrix in (("finite-difference", orthogonal), ("fast", POINT.view(4, 3) / 2)):
        function = lambda x, m=matrix: SPECTRAL[name](m + x)  # noqa: E731
        assert (OTHER @ product(function, backend)).item() == pytest.approx(
            second_difference(function).item(), rel=1e-4
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_complex_python_number(backend, dtype):
    def function(x):
        return ((1j * (x + POINT.view(4, 3).to(x))).exp().sum(0) / (2 - 1j) + 1j).abs().sum()

    found = OTHER @ product(function, backend, dtype).double()
    assert found.item() == pytest.approx(second_difference(function).item(), rel=5e-3)
