"""Our C++ kernels against PyTorch's, and the choice between them."""

import copy
import sys
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import curvgan
from curvgan._kernels import choice, disk_cache, native, races
from curvgan._kernels.problem import Problem
from curvgan._torch.layout import Layout
from curvgan.optim._updates import Updates
from tests.helpers import compiling, games, oracles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def cases(batch, channels, groups, size, kernel, stride, padding, dilation=(1, 1), dtype=torch.float64):
    """Each direction's problem, its operands, and the result by autograd in float64."""
    x = torch.randn(batch, groups * channels[0], *size).double().requires_grad_()
    w = torch.randn(groups * channels[1], channels[0], *kernel).double().requires_grad_()
    g = torch.randn_like(y := torch.conv2d(x, w, None, stride, padding, dilation, groups))
    dx, dw = torch.autograd.grad(y, (x, w), g)
    x, g = (t.detach().to(dtype).contiguous(memory_format=torch.channels_last) for t in (x, g))
    w = w.detach().to(dtype)
    turned = w.mT.contiguous().mT  # any strides will do for a weight
    for direction, operands, expected in (
        ("to_small", (x, w), y.detach()),
        ("to_small", (x, turned), y.detach()),
        ("to_large", (g, w), dx),
        ("to_large", (g, turned), dx),
        ("to_weight", (x, g), dw),
    ):
        yield (
            Problem(direction, *(tuple(t.shape) for t in (x, g, w)), stride, padding, dilation, groups),
            operands,
            expected,
        )


def assert_all_kernels_right(problems, threads, tolerance=1e-12):
    used, before = set(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for problem, operands, expected in problems:
            assert (choice.by_pytorch(problem, *operands) - expected).norm() <= tolerance * expected.norm()
            for name, library in native.candidates(problem, operands[0].dtype).items():
                found = choice.solver_from(library, problem, *operands)(*operands)
                assert (found - expected).norm() <= tolerance * expected.norm(), (name, problem)
                used.add(name.split()[0])
    finally:
        torch.set_num_threads(before)
    return used


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    batch=st.integers(1, 3),
    layout=st.sampled_from(
        [((1, 1), 16), ((1, 1), 48), ((3, 17), 1), ((17, 2), 1), ((4, 24), 3), ((5, 64), 2), ((16, 1), 1), ((36, 7), 1)]
    ),
    extra=pairs(0, 11),
    kernel=pairs(1, 5),
    stride=pairs(1, 3),
    padding=pairs(0, 3),
    dilation=pairs(1, 2),
    threads=st.integers(1, 3),
)
def test_any_geometry(batch, layout, extra, kernel, stride, padding, dilation, threads):
    size = [max(d * (k - 1) + 1 - 2 * p, 1) + e for d, k, p, e in zip(dilation, kernel, padding, extra, strict=True)]
    assert assert_all_kernels_right(cases(batch, *layout, size, kernel, stride, padding, dilation), threads)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("few", [1, 2, 3, 4])
def test_a_few_channels_beside_many(few, dtype, tolerance):
    for channels, groups, stride in (((32, few), 1, (1, 1)), ((few, 16), 2, (1, 1)), ((few, 16), 1, (1, 2))):
        problems = cases(3, channels, groups, (7, 11), (3, 2), stride, (1, 0), dtype=dtype)
        assert "direct" in assert_all_kernels_right(problems, 2, tolerance)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    "geometry",
    [
        (4, (3, 32), 1, (16, 110), (4, 4), (2, 2), (1, 1)),
        (1, (20, 3), 1, (13, 60), (9, 9), (1, 1), (4, 4)),
        (2, (7, 1), 1, (5, 4), (2, 3), (1, 1), (3, 3)),
        (1, (1, 5), 1, (1, 200), (1, 2), (1, 5), (0, 0)),
    ],
)
def test_patches_are_spread_over_a_thin_result(geometry, threads):
    assert "spread" in assert_all_kernels_right(cases(*geometry, dtype=torch.float32), threads, 1e-5)


@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize(
    "geometry",
    [
        ((37, 19), (4, 4), (1, 1), (0, 0)),
        ((40, 21), (3, 5), (2, 3), (4, 6), (2, 1)),
        ((1, 70), (1, 7), (1, 2), (0, 9), (1, 2)),
    ],
)
def test_depthwise_in_several_bands_and_with_a_part_of_a_vector(channels, geometry):
    assert assert_all_kernels_right(cases(2, (1, 1), channels, *geometry), 3) == {"depthwise"}


@pytest.mark.parametrize(("kernel", "stride"), [((3, 3), (2, 2)), ((5, 4), (2, 2)), ((4, 5), (3, 2)), ((1, 2), (2, 3))])
def test_phases_that_lack_a_tap(kernel, stride):
    assert "direct" in assert_all_kernels_right(cases(2, (64, 5), 1, (11, 12), kernel, stride, (1, 0)), 2)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    "geometry",
    [
        (30, (32, 16), 1, (11, 14), (3, 3), (1, 1), (1, 1)),
        (1, (16, 48), 6, (66, 64), (3, 3), (1, 1), (0, 3)),
        (1, (16, 16), 7, (16, 16), (3, 3), (1, 1), (1, 1)),
        (70, (16, 32), 1, (16, 15), (4, 4), (2, 2), (1, 1)),
        (70, (16, 16), 2, (17, 17), (3, 3), (2, 2), (0, 0)),
        (3, (16, 16), 1, (1, 6001), (1, 8), (1, 4), (0, 2)),
    ],
)
def test_winograd(geometry, threads):
    assert assert_all_kernels_right(cases(*geometry), threads) == {"winograd", "direct"}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "geometry",
    [
        (2, (80, 48), 1, (7, 6), (4, 4), (2, 2), (1, 1)),
        (1, (160, 144), 1, (6, 9), (3, 3), (1, 1), (1, 0)),
        (2, (48, 64), 1, (23, 3), (5, 1), (3, 1), (2, 0)),
    ],
)
def test_winograd_on_wide_layers(geometry, threads):
    assert "winograd_wide" in assert_all_kernels_right(cases(*geometry), threads)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's BLAS is looked for under its name on Linux")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("channels", [(5, 9), (1, 4), (4, 1), (6, 6)])
def test_a_kernel_of_one_tap_as_a_matrix_product(channels, dtype, tolerance):
    problems = list(cases(3, channels, 1, (2, 7), (1, 1), (1, 1), (0, 0), dtype=dtype))
    for problem, (image, weight), expected in problems[:4]:
        turned, spread = weight.transpose(0, 1).contiguous().transpose(0, 1), weight.repeat_interleave(2, 1)[:, ::2]
        problems += [(problem, (image, other), expected) for other in (turned, spread)]
    assert {"blas", "matrix"} <= assert_all_kernels_right(problems, 2, tolerance)


@pytest.mark.parametrize(
    ("pixels", "channels", "threads"),
    [(701, (20, 64), 2), (197, (300, 131), 1), (197, (131, 300), 3), (1, (260, 32), 2), (3, (2, 2), 5)],
)
def test_the_matrix_kernel_across_its_blocks_and_with_idle_threads(pixels, channels, threads):
    problems = cases(pixels, channels, 1, (1, 1), (1, 1), (1, 1), (0, 0))
    assert "matrix" in assert_all_kernels_right(problems, threads)


def test_float32_rounds_little():
    geometry = 30, (32, 64), 1, (12, 12), (3, 3), (1, 1), (1, 1)
    assert assert_all_kernels_right(cases(*geometry, dtype=torch.float32), 2, 1e-5) == {"winograd", "direct"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 16, 4, 4), (2, 35, 9, 61), (1, 300, 1, 17), (2, 272, 20, 13), (2, 3, 8, 8)])
def test_a_change_of_layout_is_pytorchs(shape, dtype):
    layouts, whole = (torch.contiguous_format, torch.channels_last), torch.randn(shape).to(dtype)
    for image in (*(whole.contiguous(memory_format=layout) for layout in layouts), whole[..., 1:], whole.mT):
        for layout in layouts:
            found = native.laid_out(image, layout)
            assert torch.equal(found, image)
            assert found.is_contiguous(memory_format=layout)


def fix_times(monkeypatch, seconds, was_quiet=True):
    monkeypatch.setattr(races, "race", lambda contestants: races.Times(seconds(contestants), was_quiet))


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(choice, "_solvers", {})
    return tmp_path


@pytest.mark.parametrize(("ours", "uses_ours"), [(0.5, True), (0.99, False), (2.0, False)])
def test_a_kernel_is_used_only_where_it_wins_and_is_timed_once(ours, uses_ours, fresh_cache, monkeypatch):
    timings, calls, bound = [], [], native.bound
    fix_times(monkeypatch, lambda own: timings.append(1) or dict.fromkeys(own, ours) | {choice.STOCK: 1})
    monkeypatch.setattr(native, "bound", lambda *a: lambda *o, kernel=bound(*a): calls.append(kernel(*o)))  # noqa: B008
    problem, operands, expected = next(cases(8, (32, 32), 1, (16, 16), (1, 1), (1, 1), (0, 0)))
    for _ in range(2):
        assert oracles.error(choice.solve(problem, *operands), expected) < 1e-13
        choice._solvers.clear()  # as in another process
    assert (len(timings), len(calls)) == (1, 2 * uses_ours)
    (entry,) = fresh_cache.glob("kernel-*")
    entry.write_bytes(entry.read_bytes()[:-1])
    choice.solve(problem, *operands)
    assert len(timings) == 2


@pytest.mark.parametrize(
    ("was_quiet", "hours", "is_timed_again"),
    [(False, 0.5, False), (False, 2, True), (True, 48, False), (True, 800, True)],
)
def test_a_choice_expires_and_soon_if_the_machine_was_busy(was_quiet, hours, is_timed_again, fresh_cache, monkeypatch):
    now = time.time()
    assert races.winner("key", lambda: races.Times({"a": 1, "b": 2}, was_quiet), 1) == "a"
    monkeypatch.setattr(time, "time", lambda: now + hours * 3600)
    assert races.winner("key", lambda: races.Times({"a": 2, "b": 1}, True), 1) == ("b" if is_timed_again else "a")


def test_a_choice_is_not_changed_for_noise(fresh_cache, monkeypatch):
    now = time.time()
    races.winner("key", lambda: races.Times({"a": 1, "b": 2}, False), 1)
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    assert races.winner("key", lambda: races.Times({"a": 1, "b": 0.97}, True), 1) == "a"


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_race_is_quiet_only_if_the_thread_had_its_core(share, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(time, "thread_time", lambda: share * clock[0])
    contestants = {name: lambda cost=cost: clock.__setitem__(0, clock[0] + cost) for name, cost in (("a", 2), ("b", 5))}
    assert races.race(contestants) == ({"a": 2, "b": 5}, share == 1)


def test_a_stored_plan_expires_with_its_kernels(fresh_cache, monkeypatch):
    timings, now, layer, x = [], time.time(), nn.Conv2d(16, 16, 3), torch.randn(4, 16, 16, 16)
    fix_times(monkeypatch, lambda own: timings.append(1) or dict.fromkeys(own, 1), was_quiet=False)

    def races_in_a_new_compilation(hours):
        monkeypatch.setattr(time, "time", lambda: now + hours * 3600)
        compiled, before = curvgan.compile(lambda x: layer(x).square().sum(), strict=True), len(timings)
        for _ in range(3):
            compiled(x).backward()
        return len(timings) - before

    assert [races_in_a_new_compilation(hours) for hours in (0, 0.5, 2)] == [2, 0, 2]


def test_without_a_compiler_pytorchs_kernels_do_the_work(fresh_cache, monkeypatch):
    monkeypatch.setattr(native, "library_of", native.library_of.__wrapped__)
    monkeypatch.setenv("CXX", "no-such-compiler")
    for problem, operands, expected in cases(8, (32, 32), 1, (16, 16), (3, 3), (1, 1), (1, 1)):
        assert oracles.error(choice.solve(problem, *operands), expected) < 1e-13


def test_a_compiled_step_on_our_kernels_is_the_plain_one(fresh_cache, monkeypatch):
    winners = set()

    def ours_win(solvers, *_):
        winners.add([*solvers][1].split()[0])
        return {name: -1.0 if place == 1 else 1.0 for place, name in enumerate(solvers)}

    fix_times(monkeypatch, ours_win)
    monkeypatch.setattr(choice, "LEAST_FLOPS", 0)
    G = nn.Sequential(
        nn.ConvTranspose2d(3, 16, 4, 2, 1), nn.Tanh(), nn.Conv2d(16, 16, 3, padding=1, groups=16)
    ).double()
    D = nn.Sequential(
        nn.Conv2d(16, 16, 3, padding=1), nn.Tanh(), nn.Flatten(2), nn.Conv1d(16, 4, 7, 3, groups=2)
    ).double()
    z = torch.randn(17, 3, 8, 8).double()
    game = curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).sin().mean(), maximize="G")
    optimizer = curvgan.optim.Consensus(game, torch.optim.SGD(game.parameters(), 1.0), gamma=1.0)
    optimizer.compile(generate=False, strict=True)
    optimizer.step()
    start, slope = oracles.weights(game), oracles.grad(game.loss(), game.parameters(), create_graph=True)
    expected = oracles.field(game) + oracles.grad(slope @ slope / 2, game.parameters())
    optimizer.step()
    assert oracles.error(start - oracles.weights(game), expected) < 1e-11
    assert winners >= {"winograd", "direct", "depthwise"}


def test_generated_float32_code_for_a_dcgan_with_winograd_linked_in(fresh_cache, monkeypatch):
    def winograd_wins(solvers, *_):
        return {name: 0.0 if name.startswith("winograd") else 1.0 for name in solvers}

    fix_times(monkeypatch, winograd_wins)
    monkeypatch.setattr(choice, "LEAST_FLOPS", 0)
    G, D = curvgan.models.dcgan(size=32, width=16)
    real, z = torch.randn(16, 3, 32, 32), torch.randn(16, 100, 1, 1)
    game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.minimax(D(x), D(G(z))), maximize="G")
    base = torch.optim.SGD(game.parameters(), 0.0)
    optimizer = curvgan.optim.Consensus(game, base, gamma=1.0)
    optimizer.compile(strict=True)
    with compiling.built_plans() as plans:
        optimizer.step(real, z)
        base.param_groups[0]["lr"], start = 1.0, oracles.weights(game)
        wide = copy.deepcopy(nn.ModuleList([G, D])).double()
        optimizer.step(real, z)
    loss = curvgan.losses.minimax(wide[1](real.double()), wide[1](wide[0](z.double())))
    slope = oracles.grad(loss, list(wide.parameters()), create_graph=True)
    signs = torch.ones_like(slope).index_fill(0, torch.arange(sum(p.numel() for p in G.parameters())), -1)
    expected = signs * slope + oracles.grad(slope @ slope / 2, list(wide.parameters()))
    assert oracles.error(start - oracles.weights(game), expected.detach()) < 5e-3  # a few ReLUs flip in float32
    assert curvgan.explain(optimizer).compiled_calls == 1
    assert any(library.name == "winograd" for library, _ in plans[0].code.kernels)


def test_a_grouped_weight_gradient_is_right_where_the_batch_stride_is_ambiguous():
    """A view from samples to groups leaves such a stride, and PyTorch's own kernel then misreads the image."""
    x = torch.randn(1, 6, 4, 4).double().contiguous(memory_format=torch.channels_last).view(2, 3, 4, 4).view(1, 6, 4, 4)
    weight, grad = torch.randn(6, 3, 3, 3).double().requires_grad_(), torch.randn(1, 6, 4, 4).double()
    (expected,) = torch.autograd.grad(F.conv2d(x.contiguous(), weight, padding=1, groups=2), weight, grad)
    problem = Problem("to_weight", x.shape, grad.shape, weight.shape, (1, 1), (1, 1), (1, 1), 2)
    assert x.stride(0) != x.numel()
    assert oracles.error(choice.solve(problem, x, grad), expected) < 1e-13


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_added_line_on_our_kernels_keeps_values_and_layouts(layout, fresh_cache, monkeypatch):
    timed = []
    fix_times(monkeypatch, lambda own: timed.append(1) or dict.fromkeys(own, 0) | {choice.STOCK: 1})
    monkeypatch.setattr(choice, "LEAST_EAGER_FLOPS", 0)
    D = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.Tanh(), nn.Flatten(2))
    D, x = (
        D.append(nn.Conv1d(16, 2, 7, 3)).double(),
        torch.randn(70, 3, 10, 10).double().contiguous(memory_format=layout),
    )
    results = []
    for block in (torch.enable_grad, curvgan.fast_double_backward):
        with block():
            scores = D(x.requires_grad_())
        assert not timed
        (slope,) = torch.autograd.grad(scores.sin().sum(), x, create_graph=True)
        results.append((slope, oracles.grad(slope.square().sum(), list(D.parameters()))))
        assert slope.is_contiguous() or layout == torch.channels_last  # or the user's .view would fail
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-11)
    assert len(timed) >= 9  # three derivatives of three layers, in each layout that arises


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("last", [torch.abs, torch.sgn])
def test_our_kernels_get_no_gradient_that_lacks_memory(last, layout, fresh_cache, monkeypatch):
    """The derivative of ``sgn``, and so the second of ``abs``, is a tensor of zeros with no storage."""
    fix_times(monkeypatch, lambda own: dict.fromkeys(own, 0) | {choice.STOCK: 1})
    monkeypatch.setattr(choice, "LEAST_EAGER_FLOPS", 0)
    D, results = nn.Conv2d(16, 16, 3).double(), []
    x = torch.randn(2, 16, 6, 6).double().contiguous(memory_format=layout).requires_grad_()
    for block in (torch.enable_grad, curvgan.fast_double_backward):
        with block():
            score = last(D(x)).sum() + D(x).sin().sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        results.append(oracles.grad(slope.square().sum(), list(D.parameters())))
    torch.testing.assert_close(*results)


def test_large_matrix_products_are_right_in_a_compiled_loss():
    D, x = nn.Sequential(nn.Linear(160, 200), nn.Tanh(), nn.Linear(200, 170), nn.Tanh()), torch.randn(150, 160)
    loss, parameters = (
        curvgan.compile(partial(curvgan.losses.r1_penalty, D), generate=False, strict=True),
        list(D.parameters()),
    )
    expected = oracles.grad(curvgan.losses.r1_penalty(D, x), parameters)
    for _ in range(2):
        assert oracles.error(oracles.grad(loss(x), parameters), expected) < 1e-5


BASES = [
    partial(torch.optim.SGD, lr=0.1),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    partial(torch.optim.SGD, lr=torch.tensor(0.125), momentum=0.9, nesterov=True),
    partial(torch.optim.RMSprop, lr=0.01),
    partial(torch.optim.RMSprop, lr=0.01, alpha=0.9, momentum=0.5, centered=True, weight_decay=0.1),
    partial(torch.optim.Adam, lr=0.01, betas=(0.0, 0.9), weight_decay=0.1),
    partial(torch.optim.AdamW, lr=0.01, betas=(0.9, 0.5), amsgrad=True),
]


def update_of(base, weights, gradient, natively=True):
    return Updates().of(base, Layout({"x": weights}), ("x",), set(range(len(weights))), gradient, natively=natively)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("make", BASES)
def test_the_fused_update_is_pytorchs_and_all_or_nothing(make, dtype):
    theirs = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((), (3, 7), (40_003,))]
    ours = copy.deepcopy(theirs)
    bases = [make([{"params": own[:1], "weight_decay": 0.5}, {"params": own[1:]}]) for own in (theirs, ours)]
    for step in range(5):
        for first, second in zip(theirs, ours, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        bases[0].step()
        if step == 0:
            bases[1].step()
            continue
        gradient = torch.cat([p.grad.flatten() for p in ours])
        for place in (30, -1):
            assert not update_of(bases[1], ours, gradient.index_fill(0, torch.tensor(place), torch.inf)).make()
        assert update_of(bases[1], ours, gradient).make()
    tolerance = 1e-13 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(
        *([own, base.state_dict()["state"]] for own, base in zip((ours, theirs), bases[::-1], strict=True)),
        rtol=tolerance,
        atol=tolerance,
    )


@pytest.mark.parametrize("make", BASES)
def test_the_joined_update_is_pytorchs(make):
    theirs = [nn.Parameter(torch.randn(shape)) for shape in ((), (3, 7), (5,), (1003,))]
    theirs[1].data = theirs[1].data.T
    ours = copy.deepcopy(theirs)
    bases = [make([{"params": own[2:3], "weight_decay": 0.5}, {"params": own[:2] + own[3:]}]) for own in (theirs, ours)]
    for step in range(5):
        for first, second in zip(theirs, ours, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        bases[0].step()
        with torch.no_grad():
            gradient = torch.cat([p.grad.flatten() for p in ours])
            update_of(bases[1], ours, gradient, natively=False).make() if step else bases[1].step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(base.state_dict()["state"] for base in bases))


def lag(base, weights):
    base.state[weights[0]]["step"] -= 1


CHANGES = {
    "new data": lambda base, weights: setattr(weights[0], "data", weights[0].data + 1),
    "transposed data": lambda base, weights: setattr(weights[0], "data", weights[0].data.T),
    "new state": lambda base, weights: base.state[weights[0]].update(exp_avg=torch.ones(3, 3).double()),
    "new state data": lambda base, weights: setattr(base.state[weights[1]]["exp_avg"], "data", torch.ones(2).double()),
    "loaded state": lambda base, weights: base.load_state_dict(copy.deepcopy(base.state_dict())),
    "cleared state": lambda base, weights: base.state.clear(),
    "a count that lags": lag,
    "another group": lambda base, weights: base.add_param_group({"params": base.param_groups[0]["params"].pop(), "lr": 1}),
    "a setting": lambda base, weights: base.param_groups[0].update(betas=(0.1, 0.2)),
}  # fmt: skip


@pytest.mark.parametrize("natively", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_kept_table_follows_every_change(name, natively):
    ends = []
    for is_ours in (False, True):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(shape).double()) for shape in ((3, 3), (2,))]
        base, updates, layout, made = torch.optim.Adam(weights, 0.1), Updates(), Layout({"x": weights}), 0
        for step in range(5):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).double()
            with torch.no_grad():
                gradient = torch.cat([weight.grad.flatten() for weight in weights])
                update = is_ours and updates.of(base, layout, ("x",), {0, 1}, gradient, natively=natively)
                made += update.make() if update else bool(base.step())
            step == 2 and CHANGES[name](base, weights)
        assert made >= 2 * is_ours
        ends.append((weights, base.state_dict()["state"]))
    torch.testing.assert_close(*ends, rtol=1e-12, atol=1e-12)


def test_a_base_that_does_more_steps_itself():
    weight = nn.Parameter(torch.ones(2))
    hooked, subclassed = torch.optim.SGD([weight]), type("Own", (torch.optim.SGD,), {})([weight])
    assert update_of(hooked, [weight], torch.ones(2))
    hooked.register_step_post_hook(print)
    for base in (hooked, subclassed, torch.optim.Adagrad([weight]), torch.optim.Adam([weight])):
        assert update_of(base, [weight], torch.ones(2)) is None


def test_a_compiled_step_that_overflows_changes_nothing():
    game = games.scalar_game(lambda x, y: 1e3 * x * y)
    optimizer = curvgan.optim.Simultaneous(game, torch.optim.SGD(game.parameters(), 1e-3))
    optimizer.compile()
    optimizer.step()
    before, optimizer.param_groups[0]["lr"] = oracles.weights(game), 1e308
    with pytest.raises(curvgan.CurvganError, match="step is not finite"):
        optimizer.step()
    assert torch.equal(oracles.weights(game), before)
