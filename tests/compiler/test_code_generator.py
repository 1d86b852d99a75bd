"""The code generator for CPUs, against the eager run of the same function."""

import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import curvgan
from curvgan._compiler.codegen.cpp.lowering import is_supported
from curvgan._compiler.codegen.splitting import split
from curvgan._compiler.passes.recording import retraced
from curvgan._compiler.runtime import cache, captured_phases
from tests.helpers import compiling, oracles
from tests.helpers.generating import assert_as_eager, generate, left_to_pytorch, run, traced, work_in

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def shaped(x, w, m):
    pooled = F.avg_pool2d(x, (2, 4))
    return [
        *(x.sum(), x.mean(), x.sum((0, 2, 3)), x.mean((2, 3), keepdim=True), x.sum(0), x.sum(-1)),
        *((x > 0).double().mean(), (x > 0).sum(1, dtype=x.dtype)),
        *(pooled, aten.avg_pool2d_backward(pooled, x, [2, 4], [], [0, 0], False, True, None)),
        aten.upsample_nearest2d(x, [16, 48], None, 2.0),
        *(aten.upsample_bilinear2d(x, [16, 7], False, 2.0), aten.upsample_bilinear2d(x, [3, 50], True)),
        aten.upsample_bilinear2d_backward(x, [8, 24], [5, 37, 4, 49], False, 2.1, None),
        aten.upsample_bilinear2d_backward(x, [8, 24], [5, 37, 33, 5], True),
        *aten._weight_norm_interface(x.contiguous(), x[:, :1, :1, :1].contiguous()),
        *torch.var_mean(x + 100, (0, 2, -1), correction=0),
        *aten.native_batch_norm_backward(x * x, x, w[0, :37], None, None, w[1, :37], w[2, :37], True, 0.0, [True] * 3),
        aten.upsample_nearest2d_backward(x, [8, 24], [5, 37, 4, 12]),
        *(torch.cat([x, 2 * x[:, :3]], 1), aten.select_backward(w[0], w.shape, 0, -2)),
        aten.slice_backward(w[1::2], w.shape, 0, 1, 999, 2),
        *(w.select_scatter(m[:, 0], 0, 5), w.slice_scatter(m.T, 0, 3, 103, 2), m.diagonal_scatter(w[0, :49], 1)),
        *(w @ m, w.T @ w, m.T @ w.T, F.linear(w, m.T, m[0]), w @ m[:, 0], m[0] @ m[1], w[:, :2] @ m[:2], w[:1] @ m),
        *(w.T @ w[:, :3], w[:, :9].T @ w[:, 1:3]),
        *(*w.unbind(1)[:2], *(3 * w).split(17), w.diagonal(1)),
        *(w.unfold(0, 3, 2).sum(2), w.T.reshape(-1), w[0].expand(3, -1)),
        F.conv2d(x, w[:6, :37, None, None], m[0, :6], 2, 1),
    ]


@pytest.mark.parametrize(("threads", "layout"), [(1, torch.contiguous_format), (3, torch.channels_last)])
def test_sums_products_and_windows(threads, layout, request):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    torch.set_num_threads(threads)
    x, w, m = (torch.randn(shape).double() for shape in ((5, 37, 8, 24), (301, 70), (70, 50)))
    assert not left_to_pytorch(assert_as_eager(shaped, x.contiguous(memory_format=layout), w, m))


def test_what_no_rule_fits_is_left_to_pytorch():
    def others(x, counts, nothing):
        pools = F.avg_pool2d(x, 2, 1), F.avg_pool2d(x, 4), F.avg_pool2d(x, 2, divisor_override=1)
        resized = aten.upsample_nearest2d(x, [12, 12], 2.1, 2.1), aten.upsample_nearest2d(x, [9, 9])
        rounded = torch.div(x, 0.3, rounding_mode="floor"), counts * 2**60 + 1, counts > 1.5, counts.sum()
        empty = nothing + 1, nothing.sum(0), nothing.T @ nothing, torch.cat([nothing, nothing + 1])
        return [
            *pools,
            *resized,
            *rounded,
            *empty,
            x.sort(1)[1],
            (x * 2)[counts, :, counts].sin() * torch.tensor([2.0]),
            x**0.5,
        ]

    program = assert_as_eager(others, torch.rand(3, 2, 6, 6).double(), torch.tensor([0, 2]), torch.ones(0, 3))
    assert {"div.Tensor_mode", "sort", "index.Tensor"} <= left_to_pytorch(program)


MOVES = [
    lambda a, b: a + b,
    lambda a, b: a * b.transpose(0, 2),
    lambda a, b: F.leaky_relu(a - b[:, :1], 0.3),
    lambda a, b: a.transpose(1, 2).contiguous(),
    lambda a, b: a.permute(2, 0, 1),
    lambda a, b: a - b.mean(1, keepdim=True),
    lambda a, b: (a.reshape(36, 6) @ b[0]).view(6, 6, 6) / 3,
    lambda a, b: a.tanh(),
    lambda a, b: a.flip(0),
    lambda a, b: a.cumsum(1) / 3,
    lambda a, b: a * b.softmax(-1),
    lambda a, b: a - (a * b).mean((0, 1)),
    lambda a, b: (a.reshape(72, 3) - b.reshape(72, 3).mean(0)).view(6, 6, 6),
    lambda a, b: F.pad(a, (1, -1, 0, 0, -2, 2)),
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: a.sum(0).expand(6, 6, 6) / 3,
    lambda a, b: a + a.transpose(0, 1),
    lambda a, b: torch.where(a > b, a, 0.5 * b),
]


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_share_memory_safely(seed):
    def tangle(*values):
        draw, values = random.Random(seed), list(values)
        for _ in range(80):
            values.append(draw.choice(MOVES)(draw.choice(values[-3:]), draw.choice(values[-9:])))
        return [*draw.sample(values[2:], 5), values[-1]]

    torch.manual_seed(seed)
    assert_as_eager(tangle, *torch.randn(2, 6, 6, 6).double(), tolerance=1e-9)


def test_a_chain_needs_the_memory_of_two_links():
    def chain(x, w):
        for _ in range(20):
            x = (x @ w + 1).relu() / 8
        return [x.sum()]

    x = torch.randn(2000, 16).double()
    program = assert_as_eager(chain, x, torch.randn(16, 16).double())
    assert 0 < program.kept + program.phases[0].scratch < 2.2 * x.nbytes


def test_a_long_float32_sum_keeps_its_digits():
    x = torch.full((2**24 + 8, 2), 0.1)
    (total,) = run(generate(lambda x: [x.sum(0)], x), x)
    torch.testing.assert_close(total, x.double().sum(0).float(), rtol=2e-7, atol=0)


def test_raw_memory_is_read_only_as_it_was_traced():
    x = torch.randn(4, 5)
    cache._Pickler(file := io.BytesIO()).dump(generate(lambda x: [(x + 1).sin()], x))
    program = pickle.loads(file.getvalue())
    for other in (x.T.contiguous().T, torch.randn(8, 10)[::2, 1:6], torch.randn(5).expand(4, 5)):
        torch.testing.assert_close(run(program, other), [(other + 1).sin()])
    for wrong in (x[:3], x.double()):
        with pytest.raises(RuntimeError, match="was traced as"):
            run(program, wrong)


def test_a_raw_write_into_part_of_a_tensor_goes_to_pytorchs_generator():
    module = retraced(lambda x: [aten.as_strided_scatter(x[1:], x[:2], (2,), (1,))], [torch.ones(4)], lambda _: None)
    assert not is_supported(module.graph)


def test_memory_that_holds_nothing_is_not_handed_from_phase_to_phase():
    def backward(x, vector):
        return [aten.avg_pool2d_backward(vector, x.exp(), [2, 2], [], [0, 0], False, True, None)]

    inputs = torch.randn(2, 3, 4, 4), torch.randn(2, 3, 2, 2)
    trace = traced(backward, *inputs, vectors=1)
    (first, _), (second, _) = split(trace.module, trace.phases)
    assert not first(inputs[0])
    torch.testing.assert_close(second(inputs[1]), backward(*inputs))


def test_runs_agree_only_if_their_infinities_do():
    finite = torch.linspace(0, 1, 1000)
    infinite = finite.index_fill(0, torch.tensor(0), torch.inf)

    def agree(found, expected):
        return captured_phases._is_replay_of([found], [expected], lambda: [expected.clone()])

    assert agree(infinite, infinite.clone())
    assert not agree(infinite, finite)
    assert not agree(2 * infinite, infinite)


@pytest.mark.slow
def test_pytorchs_generator_gets_ragged_pooling_and_replicated_edges_right(monkeypatch):
    compiling.as_on_a_gpu(monkeypatch)
    convolution = torch.nn.Conv2d(4, 4, 3, padding=1, padding_mode="replicate").double()

    def loss(x):
        image = convolution(convolution(x).tanh())
        windows = [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1}]
        pools = (F.avg_pool1d, image.flatten(2)), (F.avg_pool2d, image), (F.avg_pool3d, image)
        return sum(pool(y, **window, ceil_mode=True).sin().sum() for pool, y in pools for window in windows)

    compiled, x = curvgan.compile(loss, strict=True), torch.randn(2, 4, 7, 6).double()
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.grad(own(x), convolution.weight) for own in (compiled, loss)))


def test_a_leaky_relu_of_slope_zero_is_no_relu():
    x = torch.tensor([-torch.inf, -1, 0, 2], requires_grad=True)
    compiled = curvgan.compile(loss := lambda: F.leaky_relu(x * 1, 0.0), strict=True)
    for _ in range(6):  # a plan is not verified on NaN at once
        torch.testing.assert_close(compiled(), loss(), equal_nan=True)
    assert curvgan.explain(compiled).compiled_calls


def test_batch_norms_weight_gradient_keeps_its_digits_far_from_zero():
    errors = {"eager": 0.0, "compiled": 0.0}
    norm, wide = torch.nn.BatchNorm2d(16), torch.nn.BatchNorm2d(16).double()
    compiled = curvgan.compile(loss := lambda norm, x, g: (norm(x) * g).sum(), strict=True)
    for call in range(6):
        x, g = torch.randn(9, 16, 7, 7) + 1e4, torch.randn(9, 16, 7, 7) + 1
        expected = oracles.grad(loss(wide, x.double(), g.double()), [wide.weight])
        for name, own in (("eager", loss), ("compiled", compiled)):
            error = oracles.error(oracles.grad(own(norm, x, g), [norm.weight]), expected)
            errors[name] += error if call else 0
    assert curvgan.explain(compiled).compiled_calls == 5
    assert errors["compiled"] <= 1.2 * errors["eager"]


def test_loops_over_the_same_memory_are_joined():
    def passes(x, y):
        gated = torch.where(y > 0, x + y, 0)
        return [gated.sum(0), (gated * y).sum(0), (gated * gated).view(10, 30, 64).mean(2)]

    x, y = torch.randn(2, 300, 64).double()
    (loop,) = [work for work in work_in(assert_as_eager(passes, x, y)) if work.traffic > x.nbytes]
    assert loop.traffic < 2.1 * x.nbytes  # both are read once, and nothing large is written


def test_a_loop_is_not_joined_with_one_whose_whole_result_it_needs():
    def passes(x, y):
        square = (x * y + x).sin()
        centred = square - square.mean(0)
        return [square, square + square.T, centred, (centred * square).sum(1), square.roll(1, 0) * square]

    assert_as_eager(passes, *torch.randn(2, 32, 32).double())


def test_a_large_tensor_that_is_read_across_its_memory_is_transposed_first():
    def crossed(x, y):
        covered = (y + 1).slice_scatter(x.mT[:1], 0, 0, 1).slice_scatter(y[:, :9], 1, 0, 9)
        return [(y * x.mT + y).contiguous(), x.mT.contiguous(), torch.cat([y, x.mT], 2), covered.sum(0)]

    program = assert_as_eager(crossed, torch.randn(2, 150, 450).double(), torch.randn(2, 450, 150).double())
    assert sum(work.title.startswith("transpose") for work in work_in(program)) >= 3


def test_a_large_product_is_put_off_until_it_is_read():
    def early_terms(x, w):
        terms = [(x + shift) @ w for shift in range(8)]
        total = terms.pop()
        while terms:
            total = (total + terms.pop()).relu() @ (w.T @ w) / 100
        return [total.sum()]

    x, w = torch.randn(500, 4).double(), torch.randn(4, 64).double()
    program = assert_as_eager(early_terms, x, w, tolerance=1e-9)
    assert program.kept + program.phases[0].scratch < 4 * (x @ w).nbytes
