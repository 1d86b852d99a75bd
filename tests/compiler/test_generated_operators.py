"""Each operator that the generator for CPUs takes, against PyTorch's own."""

import copy
import platform
import re
import shutil
import subprocess
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._backends.compiled.backend import shared_compiler
from curvgan._compiler.codegen.cpp.program import Program
from tests.helpers import compiling, oracles
from tests.helpers.generating import assert_as_eager, generate, left_to_pytorch, run, work_in

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def arithmetic(a, b):
    return [
        *(a + b, torch.add(a, b, alpha=3), torch.sub(a, b, alpha=0.5), 2 - a, a * b, a / b, a / 3, -a, a.abs()),
        *(a.sign(), a.reciprocal(), a.relu(), F.leaky_relu(a), torch.addcmul(a, a, b, value=2), a * torch.inf),
        *(a**power for power in (0, 0.5, 1, 2, 3, 4, -0.5, -1, -2)),
        *(a < b, a <= 0, a == b, a != 1, a > 0.1, a >= b, a.isnan()),
        *((a < b) & (a > 0), (a < b) | (a > 0), ~(a < b), a.logical_and(b), a.logical_or(b), a.logical_not()),
        *((a < b).all(), ((a < b) | ~(a < b)).all(), (a < b).any(1), torch.cat([a < b, b > a])),
        *(torch.where(a > b, a, 2 * b), a.masked_fill(b < 0, -torch.inf), a.maximum(b), a.minimum(b)),
        *(a.clamp(-1, 0.5), a.clamp(min=0), a.clamp(max=b), a.clamp_min(0.5), torch.addcdiv(a, a, b, value=2)),
        *(aten.leaky_relu_backward(a, b, 0.2, False), aten.threshold_backward(a, b, 0), aten.tanh_backward(a, b)),
        *(aten.sigmoid_backward(a, b), a.bool(), (a > 0) * b, a.float(), a.double(), torch.full_like(a, torch.nan)),
        *(a.exp(), a.expm1(), a.log(), a.log1p(), a.sqrt(), a.rsqrt(), a.erf(), a.sin(), a.cos(), a.tanh()),
        *(a.sigmoid(), F.softplus(a), F.softplus(a, 3, 2), aten.softplus_backward(a, b, 3, 2), F.elu(a), F.hardtanh(a)),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_on_every_pair_of_special_values(dtype):
    values = torch.tensor([0, -0.0, 1, -1, 0.1, -2.5, 1e30, 1e-30, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    program = assert_as_eager(arithmetic, values[:, None], values[None], tolerance=10 * torch.finfo(dtype).eps)
    assert not left_to_pytorch(program)


def test_our_functions_are_within_a_few_roundings():
    sizes = torch.cat(
        [torch.logspace(-44, 38, 50_000), torch.linspace(0, 110, 50_000), torch.arange(999) * torch.pi / 2]
    )
    x = torch.cat([sizes, -sizes, 1 + torch.logspace(-7, 0, 999), torch.logspace(-7, 0, 999) - 1])
    names = "exp", "expm1", "log", "log1p", "erf", "sin", "cos", "tanh", "sigmoid"
    program = generate(lambda x: [getattr(x, name)() for name in names], x)
    assert not left_to_pytorch(program)
    for name, found in zip(names, run(program, x), strict=True):
        expected = getattr(x.double(), name)().float()
        torch.testing.assert_close(
            found, expected, rtol=5e-7, atol=3e-39, equal_nan=True, msg=partial("{} {}".format, name)
        )


def activations(x, g):
    slopes = torch.ones_like(x[0]) / 4
    plain = ["silu", "mish", "hardswish", "gelu"]
    return [
        *(getattr(aten, name)(x) for name in plain),
        *(getattr(aten, f"{name}_backward")(g, x) for name in plain),
        *(F.gelu(x, approximate="tanh"), aten.gelu_backward(g, x, approximate="tanh")),
        *(F.elu(x, 0.7), F.selu(x), F.celu(x, 2.0), F.softplus(x), aten.softplus_backward(g, x, 2, 5)),
        *(aten.elu_backward(g, 0.7, 1.1, 0.5, is_result, x) for is_result in (False, True)),
        *(
            F.relu6(x),
            F.hardsigmoid(x),
            aten.hardtanh_backward(g, x, -1, 2),
            F.threshold(x, 0.5, 2.0),
            F.hardshrink(x),
            F.softshrink(x),
        ),
        *(aten.hardshrink_backward(g, x, 0.5), aten.softshrink_backward(g, x, 0.5), torch.lerp(x, g, 0.25)),
        *(F.prelu(x, slopes), *aten._prelu_kernel_backward(g, x, slopes), torch.lerp(x, g, 0.75)),
        *(F.logsigmoid(x), aten.log_sigmoid_backward(g, x, aten.log_sigmoid_forward(x)[1])),
        *(F.glu(x), aten.glu_backward(g[:, :24], x, 1), x.sqrt(), x.rsqrt(), x.sin(), x.log1p(), x.expm1()),
    ]


def across_the_kinks(dtype):
    return (torch.arange(-480, 480) / 40).view(20, 48).to(dtype), torch.randn(20, 48).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.float64, 1e-13), (torch.bfloat16, 3e-2)]
)
def test_activations_and_their_derivatives(dtype, tolerance):
    assert not left_to_pytorch(assert_as_eager(activations, *across_the_kinks(dtype), tolerance=tolerance))


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"), reason="asks GCC"
)
@pytest.mark.parametrize("processor", ["haswell", "skylake-avx512"])
def test_loops_with_choices_and_functions_in_them_are_vectorised(processor, tmp_path):
    def gates(x, g):
        return [*activations(x, g), (aten.softplus_backward(g, x, 1, 20) * (x < 3)).sum(0), x.softmax(1)]

    source = generate(gates, *across_the_kinks(torch.float32)).source
    (tmp_path / "loops.cpp").write_text(source)
    flags = "-O3", "-fno-tree-loop-vectorize", "-fno-math-errno", "-fopenmp", "-std=c++20", f"-march={processor}"
    command = ["g++", *flags, "-fopt-info-vec-optimized", "-c", "loops.cpp"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    vectorised = {int(line) for line in re.findall(r":(\d+):\d+: optimized: loop vectorized", report)}
    lines = enumerate(source.splitlines(), 1)
    bodies = {number: line for number, line in lines if line.startswith("{ const") and re.search(r" \? |_of\(", line)}
    assert len(bodies) >= 4
    assert not [line for number, line in bodies.items() if not vectorised & {number - 2, number - 1, number}]


def test_bfloat16_is_rounded_after_each_operator_as_pytorch_rounds_it():
    def chain(a, b):
        return [(a * b + a) / 3, (a.float() * 1.001).bfloat16(), a > 0.1, a.float() + b, F.leaky_relu(a - b, 0.2)]

    special = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 3.38e38, 0.1, 1e-39])
    a, b = (torch.cat([special, torch.randn(5000)]).bfloat16() for _ in range(2))
    assert not left_to_pytorch(assert_as_eager(chain, a, b, tolerance=0))


def reductions(x, g):
    mask = (g > 1) | (g[..., :1] > 0)
    return [
        *(own(x, axis) for own in (F.softmax, F.log_softmax) for axis in (0, 1, -1)),
        aten._safe_softmax(x.masked_fill(mask, -torch.inf), -1),
        *(own(g, x, 1, x.dtype) for own in (aten._softmax_backward_data, aten._log_softmax_backward_data)),
        *(x.var(), x.var(0, correction=0), x.std((0, 2), keepdim=True), *torch.var_mean(x + 50, 2)),
        *(x.norm(), x.norm(dim=(1, 2)), x.sum(1), x.mean((0, 2)), x.sum((0, 1))),
        *(F.mse_loss(x, g, reduction=own) for own in ("none", "mean", "sum")),
        *(aten.mse_loss_backward(x[0, 0, 0], x, g, 1), F.binary_cross_entropy_with_logits(x, g.abs(), g[0])),
    ]


@pytest.mark.parametrize(
    ("dtype", "shape", "tolerance"),
    [
        (torch.float64, (7, 3, 40), 1e-12),
        (torch.float32, (130, 90, 3), 1e-4),
        (torch.float32, (3, 5, 2600), 1e-4),
        (torch.bfloat16, (7, 6, 40), 5e-2),
    ],
)
def test_softmaxes_moments_and_losses(dtype, shape, tolerance):
    assert not left_to_pytorch(assert_as_eager(reductions, *torch.randn(2, *shape).to(dtype), tolerance=tolerance))


def test_a_variance_keeps_its_digits_far_from_zero():
    x = torch.cat([1e6 + torch.randn(5000, 20), torch.full((5000, 1), 3e7)], 1)
    (found,) = run(generate(lambda x: [x.var(0)], x), x)
    torch.testing.assert_close(found, x.double().var(0).float(), rtol=1e-6, atol=0)


def resamplings(axes):
    linear = ("linear", "bilinear", "trilinear")[axes - 1]
    average, adaptive = (getattr(F, f"{kind}_pool{axes}d") for kind in ("avg", "adaptive_avg"))
    found = [
        *(partial(F.pad, pad=(2, 3, 1, 0, 0, 2)[: 2 * axes], mode=mode) for mode in ("reflect", "replicate")),
        *(partial(F.interpolate, scale_factor=scale) for scale in (2, 3, 0.5, 1.5)),
        partial(F.interpolate, size=7, mode="nearest-exact"),
        partial(F.interpolate, scale_factor=2, mode=linear),
        partial(F.interpolate, size=5, mode=linear, align_corners=True),
        *(
            partial(average, kernel_size=2),
            partial(average, kernel_size=3, stride=2, padding=1, count_include_pad=False),
        ),
        *(partial(adaptive, output_size=size) for size in (2, 5)),
    ]
    in_the_plane = [
        partial(F.interpolate, scale_factor=(1.7, 1), mode="bicubic"),
        partial(F.interpolate, size=(3, 4), mode="bilinear", antialias=True),
        partial(F.pad, pad=(-1, 2, 3, -2), value=0.5),
        partial(F.pixel_shuffle, upscale_factor=2),
        partial(F.pixel_unshuffle, downscale_factor=2),
        partial(F.max_pool2d, kernel_size=(3, 2)),
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        lambda x: x.flip(1, -1).roll((2, -13), (2, 3)).repeat(2, 1, 1, 2),
    ]
    return found + in_the_plane * (axes == 2)


@pytest.mark.parametrize(
    ("axes", "dtype"), [(1, torch.float64), (2, torch.float64), (2, torch.float32), (3, torch.float64)]
)
def test_resampling_and_its_adjoint(axes, dtype):
    def both_ways(x):
        results = []
        for resample in resamplings(axes):
            y, adjoint = torch.func.vjp(resample, 2 * x)
            results += [y, *adjoint(y * y)]
        return results

    x = torch.randn(2, 4, *(6, 10, 8)[:axes], dtype=dtype)
    program = assert_as_eager(both_ways, x, tolerance=1e3 * torch.finfo(dtype).eps)
    assert left_to_pytorch(program) <= {"max_pool2d_with_indices"}


def test_padding_does_not_smear_what_is_not_finite():
    x = torch.randn(1, 3, 6, 6).index_fill(2, torch.tensor(0), torch.inf)
    assert_as_eager(lambda x: [F.pad(x, (2, 2, 2, 2), "reflect"), F.avg_pool2d(x, 3, 2, 1)], x, tolerance=1e-6)


@pytest.mark.parametrize("threads", [1, 3])
def test_batches_of_products(threads, request):
    def products(a, b, c):
        shared = b[0].expand(b.shape)
        return [
            a @ b,
            a @ a.mT,
            b.mT @ a.mT,
            a.mT @ a[..., :3],
            a[:2] @ b[:2],
            torch.bmm(a, shared),
            torch.baddbmm(c, a, b, beta=2, alpha=3),
        ]

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    inputs = (torch.randn(shape).double() for shape in ((7, 150, 70), (7, 70, 53), (53,)))
    assert not left_to_pytorch(assert_as_eager(products, *inputs))


def test_channels_are_filled_up_for_winograds_kernel(monkeypatch):
    compiling.let_win(monkeypatch, "winograd")

    def three_ways(x, w):
        y = F.conv2d(x, w, padding=1)
        for_weight = aten.convolution_backward(
            y, x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False]
        )
        return [y, F.conv_transpose2d(y, w, padding=1), for_weight[1]]

    program = assert_as_eager(
        three_ways, torch.randn(4, 30, 12, 12).double(), torch.randn(45, 30, 3, 3).double(), tolerance=1e-9
    )
    assert sum(work.title.startswith("winograd") for work in work_in(program)) == 3


LAYERS = {
    "volumes": lambda: [nn.Conv3d(4, 5, (3, 2, 3), (2, 1, 1), (2, 0, 1)), nn.Tanh(), nn.Conv3d(5, 3, (4, 5, 4))],
    "transposed volumes": lambda: [
        nn.ConvTranspose3d(4, 3, 3, (2, 1, 2), (1, 0, 0), (1, 0, 1)),
        nn.Tanh(),
        nn.ConvTranspose3d(3, 2, (2, 1, 1), (3, 1, 1), (3, 0, 0)),
    ],
    "circular padding": lambda: [nn.Flatten(3), nn.Conv2d(4, 3, 3, padding=2, padding_mode="circular"), nn.ELU()],
    "global average": lambda: [
        nn.Flatten(3),
        nn.Conv2d(4, 3, 3).to(memory_format=torch.channels_last),
        nn.AdaptiveAvgPool2d(1),
    ],
    "whole volumes": lambda: [nn.Conv3d(4, 5, (5, 6, 4)), nn.Tanh(), nn.ConvTranspose3d(5, 2, 3)],
    "group norm": lambda: [
        nn.Conv3d(4, 6, 1),
        nn.GroupNorm(2, 6),
        nn.SiLU(),
        nn.Flatten(2),
        nn.GroupNorm(1, 6, affine=False),
    ],
    "layer norm": lambda: [nn.Linear(4, 4), nn.LayerNorm((6, 4)), nn.GELU(), nn.LayerNorm(4), nn.PReLU(4), nn.Mish()],
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_penalty_through_whole_layers(name, monkeypatch):
    compiling.let_win(monkeypatch, "direct")
    network, x = nn.Sequential(*LAYERS[name]()).double(), torch.randn(2, 4, 5, 6, 4).double()
    parameters = [nn.init.normal_(own, 0.3, 0.2) for own in network.parameters()]

    def penalty(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(network(x).pow(3).mean(), x, create_graph=True)[0].square().sum()

    compiled = curvgan.compile(penalty, strict=True)
    with compiling.built_plans() as plans:
        found = [oracles.grad(compiled(x), parameters) for _ in range(3)][-1]
    assert curvgan.explain(compiled).compiled_calls
    assert oracles.error(found, oracles.grad(penalty(x), parameters)) < 1e-9
    operators = {
        part.operator.name() for phase in plans[-1].code.phases for part in phase.parts if hasattr(part, "operator")
    }
    assert not [own for own in operators if re.search("convolution|_norm|scatter", own)]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["direct", "pytorch"])
def test_a_step_under_autocast_is_generated_and_as_near_to_float64_as_pytorchs(kernel, monkeypatch):
    compiling.let_win(monkeypatch, kernel)
    shared_compiler.cache_clear()
    G = nn.Sequential(nn.ConvTranspose2d(8, 32, 4), nn.BatchNorm2d(32), nn.SiLU(), nn.ConvTranspose2d(32, 16, 4, 2, 1))
    D = nn.Sequential(nn.Conv2d(16, 32, 3), nn.GroupNorm(4, 32), nn.Tanh(), nn.Flatten(), nn.Linear(36 * 32, 1))
    z, wide = torch.randn(32, 8, 1, 1), nn.Sequential(copy.deepcopy(G), copy.deepcopy(D)).double()
    loss = torch.autocast("cpu", torch.bfloat16)(lambda: F.softplus(D(G(z)).float()).mean())
    game = curvgan.Game({"G": G, "D": D}, loss, maximize="D", backend="compiled")

    def by_hand(value, parameters):
        slope = oracles.grad(value, parameters, create_graph=True)
        return oracles.grad(slope @ vector.to(slope), parameters)

    vector = torch.randn(sum(own.numel() for own in wide.parameters()))
    expected = by_hand(F.softplus(wide(z.double())).mean(), list(wide.parameters()))
    with compiling.built_plans() as plans:
        for _ in range(2):
            with game.linearize() as point:
                found = (point.jacobian() @ vector) * point.join({"G": 1, "D": -1})
    assert isinstance(plans[-1].code, Program)
    assert (
        oracles.error(found, expected) < 1.5 * oracles.error(by_hand(loss(), list(game.parameters())), expected) < 0.1
    )
