from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import curvgan
from tests.helpers import games, oracles
from tests.helpers.oracles import error, flat

# The layer and its input's shape.
LAYERS = [
    (lambda: nn.Conv1d(2, 2, 3), (2, 2, 5)),
    (lambda: nn.Conv1d(2, 4, 2, stride=3, padding=2, dilation=2, groups=2), (2, 8)),
    (lambda: nn.Conv1d(1, 2, 4, padding="same"), (2, 1, 5)),
    (lambda: nn.Conv2d(2, 1, 4, 2, 1, bias=False), (2, 2, 4, 5)),
    (lambda: nn.Conv2d(2, 2, (1, 3), (2, 1), (0, 2), (1, 2), groups=2), (1, 2, 4, 3)),
    (lambda: nn.Conv2d(1, 2, (2, 3), padding="same", dilation=(1, 2)), (1, 3, 3)),
    (lambda: nn.Conv2d(1, 1, 2, padding="valid"), (2, 1, 3, 3)),
    *[
        (lambda m=m: nn.Conv2d(1, 1, 3, 2, 1, padding_mode=m), (1, 1, 4, 4))
        for m in ("reflect", "replicate", "circular")
    ],
    (lambda: nn.Conv3d(1, 2, 2, (1, 2, 1), (1, 0, 0)), (1, 1, 2, 3, 2)),
    (lambda: nn.ConvTranspose1d(2, 2, 3, 3, 1, output_padding=2, groups=2), (2, 2, 3)),
    (lambda: nn.ConvTranspose1d(1, 2, 2, 1, output_padding=1, dilation=2), (1, 4)),
    (lambda: nn.ConvTranspose2d(2, 1, 4, bias=False), (2, 2, 1, 1)),
    (lambda: nn.ConvTranspose2d(1, 2, (2, 3), (2, 1), (1, 1), (1, 0), dilation=(2, 1)), (1, 1, 3, 2)),
    (lambda: nn.Conv2d(1, 16, 4, 2, 1), (1, 1, 2, 4)),
    (lambda: nn.ConvTranspose3d(1, 1, 2, 2, output_padding=(1, 0, 1)), (1, 2, 1, 2)),
    (lambda: nn.BatchNorm1d(3), (4, 3)),
    (lambda: nn.BatchNorm1d(2, affine=False), (2, 2, 3)),
    (lambda: nn.BatchNorm2d(2, track_running_stats=False), (2, 2, 2, 2)),
    (lambda: nn.BatchNorm2d(2).eval(), (2, 2, 2, 1)),
    (lambda: nn.BatchNorm3d(1, momentum=None), (2, 1, 2, 1, 2)),
    (lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True), (2, 2, 2, 2)),
    (lambda: nn.LayerNorm((2, 2)), (3, 2, 2)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("make", "shape"), LAYERS, ids=[f"{make()}" for make, _ in LAYERS])
def test_three_derivatives_match_finite_differences(make, shape, device):
    layer, twin = make().to(device, torch.float64), make().to(device, torch.float64)
    names = [name for name, _ in layer.named_parameters()]
    shapes = shape, *(p.shape for p in layer.parameters())
    inputs = [torch.randn(size, dtype=torch.float64, device=device, requires_grad=True) for size in shapes]

    def call(module, x, *parameters):
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), x)

    @curvgan.fast_double_backward()
    def ruled(*tensors):
        return call(layer, *tensors)

    def first(*tensors):
        return oracles.grad(ruled(*tensors).sin().sum(), tensors, create_graph=True)

    torch.testing.assert_close(ruled(*inputs), call(twin, *inputs))
    torch.testing.assert_close(list(layer.buffers()), list(twin.buffers()))
    assert gradcheck(ruled, inputs, nondet_tol=1e-12)
    assert gradgradcheck(ruled, inputs, nondet_tol=1e-12)
    assert gradgradcheck(first, inputs, fast_mode=True, nondet_tol=1e-10)


def penalised(D, x, scope, run=lambda D, x: D(x)):
    x = x.clone().requires_grad_()
    with scope():
        scores = run(D, x)
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    D.zero_grad()
    slope.square().sum().backward()
    return [p.grad for p in D.parameters()]


@pytest.mark.parametrize("run", [lambda D, x: D(x), lambda D, x: checkpoint(D, x, use_reentrant=False)])
def test_the_added_line_leaves_a_penalty_unchanged(run):
    _, D, (real, _) = games.mini_pair()
    stock, ours = penalised(D, real, torch.enable_grad), penalised(D, real, curvgan.fast_double_backward, run)
    assert error(flat(g for g in ours if g is not None), flat(g for g in stock if g is not None)) < 1e-10


def test_the_added_line_reaches_the_floor():
    G, D = curvgan.models.dcgan()
    with curvgan.fast_double_backward():
        loss = F.softplus(D(G(torch.randn(2, 100, 1, 1)))).mean()
    for row, column in ((G, D), (D, G)):
        gradient = oracles.grad(loss, list(column.parameters()), create_graph=True)
        inner = gradient @ gradient.detach()
        assert oracles.convolution_flops(lambda i=inner, r=row: oracles.grad(i, list(r.parameters()))) / 2e6 <= 1250


def test_the_added_line_works_under_autocast():
    _, D, (real, _) = games.mini_pair(torch.float32)
    exact = penalised(D, real, torch.enable_grad)[0]
    ours = penalised(D, real, curvgan.fast_double_backward, torch.autocast("cpu")(lambda D, x: D(x)))[0]
    assert ours.dtype == torch.float32
    assert 0 < error(ours, exact) < 0.1


def test_the_added_line_leaves_torch_func_working():
    conv, x = nn.Conv1d(1, 1, 2), torch.randn(3, 1, 4)
    per_sample = torch.func.vmap(torch.func.grad(lambda x: conv(x).square().sum()))
    with curvgan.fast_double_backward():
        ours = per_sample(x)
    torch.testing.assert_close(ours, per_sample(x))


def test_the_added_line_works_under_a_vectorised_hessian():
    _, D, (real, _) = games.mini_pair()
    hessian = partial(torch.autograd.functional.hessian, inputs=real[:2])
    ours = hessian(curvgan.fast_double_backward()(lambda x: D(x).sin().sum()), vectorize=True)
    assert error(ours, hessian(lambda x: D(x).sin().sum())) < 1e-10


def test_the_rules_keep_autograds_safety_checks():
    conv, x = nn.Conv1d(1, 1, 2), torch.randn(3, 1, 4)
    with curvgan.fast_double_backward():
        freed, stale = conv(x).sum(), conv(x).sum()
    freed.backward()
    with pytest.raises(RuntimeError, match="second time"):
        freed.backward()
    x.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def derivatives_up_to_the_third(function, x):
    found = [y := function(x)]
    for _ in range(3):
        found.append(y := torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0])
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("function", "is_ruled"),
    [
        (nn.AvgPool2d(2), True),
        (nn.AvgPool2d((2, 2), ceil_mode=True), True),
        (nn.Upsample(scale_factor=2), True),
        (nn.AvgPool2d(2, 1), False),
        (nn.AvgPool2d(2, padding=1), False),
        (nn.AvgPool2d(2, divisor_override=3), False),
        (lambda x: F.avg_pool2d(x[..., 1:].contiguous(), 2), False),
        (nn.Upsample(scale_factor=(2, 1)), False),
        (nn.Upsample(scale_factor=2, mode="bilinear"), False),
    ],
)
def test_resampling_has_pytorchs_bits_and_derivatives(function, is_ruled, dtype):
    x = torch.randn(3, 7, 54, 62, dtype=dtype)
    x[0, 0], x[0, 1] = -0.0, 1e-40 * x[0, 1]
    ruled = curvgan.fast_double_backward()(function)
    found, expected = (derivatives_up_to_the_third(own, x.requires_grad_()) for own in (ruled, function))
    assert ("Resampling" in found[0].grad_fn.name()) == is_ruled
    assert found[0].stride() == expected[0].stride()
    assert found[0].detach().numpy().tobytes() == expected[0].detach().numpy().tobytes()
    torch.testing.assert_close(found, expected, **({"rtol": 1e-4, "atol": 1e-3} if dtype == torch.float32 else {}))
    seeds = torch.randn(2, *found[0].shape, dtype=dtype)
    torch.testing.assert_close(*(torch.autograd.grad(y[0], x, seeds, is_grads_batched=True) for y in (found, expected)))


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d])
def test_a_kernel_of_one_tap_is_a_product_for_each_sample(kind):
    layer = kind(3, 5, 1).double()
    x = torch.randn(2, 3, *[4] * (layer.weight.dim() - 2)).double().requires_grad_()
    results = []
    for function in (curvgan.fast_double_backward()(layer), layer):
        y = function(x)
        with FlopCounterMode(display=False) as counter:
            (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
            results.append(torch.autograd.grad(slope.mul_(2).square().sum(), [x, *layer.parameters()]))
        assert (set(counter.get_flop_counts()["Global"]) == {torch.ops.aten.bmm}) == (function is not layer)
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_the_zeros_that_relus_send_back_from_a_penalty_cost_no_convolution():
    D = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()).double()
    x, results, flops = torch.randn(2, 8, 32, 32).double().requires_grad_(), [], []
    for function in (curvgan.fast_double_backward()(D), D):
        scores = function(x)
        penalty = torch.autograd.grad(scores.sum(), x, create_graph=True)[0].square().sum()
        with FlopCounterMode(display=False) as counter:
            results.append(torch.autograd.grad(penalty, [x, *D.parameters()], retain_graph=True))
        flops.append(counter.get_total_flops())
        results[-1] += torch.autograd.grad(penalty + scores[1].sum(), list(D.parameters()))  # only one sample is zero
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
    assert 2 * flops[0] == flops[1]
