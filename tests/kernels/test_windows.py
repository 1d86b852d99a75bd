"""No kernel lets a pixel reach a result whose window does not hold it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._kernels import choice, native
from curvgan._kernels.problem import Problem
from tests.helpers import compiling

# Each has the batch, the channels of a group, the groups, and the size, kernel, stride and padding.
GEOMETRIES = {
    "3x3": (3, (16, 32), 1, (15, 18), (3, 3), (1, 1), (1, 1)),
    "3x3 in groups, unpadded": (2, (16, 16), 2, (14, 18), (3, 3), (1, 1), (0, 0)),
    "3x3 with windows of padding": (2, (16, 16), 1, (12, 12), (3, 3), (1, 1), (3, 3)),
    "3x3, wide": (2, (64, 96), 1, (8, 8), (3, 3), (1, 1), (1, 1)),
    "4x4 by 2, with unread pixels": (3, (16, 16), 1, (19, 35), (4, 4), (2, 2), (0, 0)),
    "4x4 by 2, wide": (2, (64, 96), 1, (16, 16), (4, 4), (2, 2), (1, 1)),
    "5x5 by 2": (2, (16, 16), 1, (24, 32), (5, 5), (2, 2), (2, 2)),
}
WITHOUT_WINOGRAD = {
    "depthwise": (2, (1, 1), 20, (14, 14), (3, 3), (2, 2), (0, 0)),
    "5x5 by 2, thin": (2, (3, 5), 1, (14, 15), (5, 5), (2, 2), (2, 2)),
    "4x1 by 3x2": (2, (6, 16), 1, (20, 15), (4, 1), (3, 2), (1, 0)),
    "1x1 by 2": (2, (64, 7), 1, (14, 14), (1, 1), (2, 2), (0, 0)),
    "one filter": (2, (16, 1), 1, (13, 15), (3, 3), (1, 1), (1, 1)),
    "thin": (2, (3, 16), 1, (13, 15), (4, 4), (2, 2), (0, 0)),
}
GEOMETRIES |= WITHOUT_WINOGRAD


def with_a_black_background(image):
    kept = torch.zeros_like(image)
    kept[..., 3:6, 2:5] = image[..., 3:6, 2:5]
    return kept


def with_a_faint_half(image):
    return torch.cat([image[..., :3] * 1e-6, image[..., 3:]], -1)


def filled(value, place):
    def change(image):
        image = image.clone()
        image[place] = value
        return image

    return change


CHANGES = {
    "black": with_a_black_background,
    "faint": with_a_faint_half,
    **{f"one {value}": filled(value, (0, -1, 3, 2)) for value in (math.nan, math.inf, 1e30)},
    **{f"corner of {value}": filled(value, (-1, ..., -1, -1)) for value in (math.nan, -9999.0, 1e34)},
}


def by_pairs(direction, x, g, w, stride, padding, groups):
    """A derivative of ``<conv(x, w), g>`` in float64, tap by tap, from the pairs of pixels that really meet."""
    x, g = (t.double().unflatten(1, (groups, -1)) for t in (x, g))
    w = w.double().unflatten(0, (groups, -1))
    result = torch.zeros_like({"to_small": g, "to_large": x, "to_weight": w}[direction])
    for i in range(w.shape[-2]):
        for j in range(w.shape[-1]):
            ys, xs = (torch.arange(g.shape[a]) * stride[a] - padding[a] + tap for a, tap in ((-2, i), (-1, j)))
            rows, columns = ((at >= 0) & (at < x.shape[a]) for a, at in ((-2, ys), (-1, xs)))
            large = ..., ys[rows, None], xs[columns]
            small = ..., rows.nonzero(), columns.nonzero()[:, 0]
            if direction == "to_small":
                result[small] += torch.einsum("ngcyx,gfc->ngfyx", x[large], w[..., i, j])
            elif direction == "to_large":
                result[large] += torch.einsum("ngfyx,gfc->ngcyx", g[small], w[..., i, j])
            else:
                result[..., i, j] = torch.einsum("ngfyx,ngcyx->gfc", g[small], x[large])
    return result.flatten(0, 1) if direction == "to_weight" else result.flatten(1, 2)


def assert_local(direction, x, g, w, stride, padding, groups):
    """Each entry's error is small beside the terms of that very entry, so it is zero where they all are."""
    expected = by_pairs(direction, x, g, w, stride, padding, groups)
    x_sizes, g_sizes = (t.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).expand_as(t) for t in (x, g))
    terms = by_pairs(direction, x_sizes, g_sizes, w != 0, stride, padding, groups)
    x, g = (t.contiguous(memory_format=torch.channels_last) for t in (x, g))
    operands = {"to_small": (x, w), "to_large": (g, w), "to_weight": (x, g)}[direction]
    problem = Problem(direction, *(tuple(t.shape) for t in (x, g, w)), stride, padding, (1, 1), groups)
    libraries = native.candidates(problem, x.dtype)
    for name, library in libraries.items():
        found = choice.solver_from(library, problem, *operands)(*operands)
        finite = expected.isfinite()
        assert torch.equal(found.isfinite(), finite), name
        assert ((found - expected).abs()[finite] <= 1e-4 * terms[finite]).all(), name
    return {name.split()[0] for name in libraries}


def operands_of(batch, channels, groups, size, kernel, stride, padding):
    x = torch.randn(batch, groups * channels[0], *size)
    w = torch.randn(groups * channels[1], channels[0], *kernel)
    g = torch.randn_like(F.conv2d(x, w, None, stride, padding, 1, groups))
    return x, g, w, (stride, padding, groups)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_pixel_reaches_only_its_own_windows(geometry, change):
    x, g, w, rest = operands_of(*GEOMETRIES[geometry])
    used = assert_local("to_small", CHANGES[change](x), g, w, *rest)
    used |= assert_local("to_large", x, CHANGES[change](g), w, *rest)
    used |= assert_local("to_weight", CHANGES[change](x), g, w, *rest)
    if geometry not in WITHOUT_WINOGRAD:
        assert ("winograd_wide" if "wide" in geometry else "winograd") in used


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_fill_value_that_the_loss_masks_does_not_reach_the_weights(geometry):
    x, g, w, (stride, padding, groups) = operands_of(*GEOMETRIES[geometry])
    is_missing = torch.zeros_like(x[:, :1])
    is_missing[0, 0, 5:7, 3:6] = 1
    sees_it = F.conv2d(is_missing, torch.ones_like(w[:1, :1]), None, stride, padding) > 0
    assert_local("to_weight", x + 1e20 * is_missing, g * ~sees_it, w, stride, padding, groups)


def test_an_outlier_in_one_channel_does_not_hide_that_in_another():
    x, g, w, rest = operands_of(*GEOMETRIES["3x3"])
    x[0, 1, 7, 7] = x[1, 2, 0, 0] = 1e20
    expected = by_pairs("to_weight", x, g, w, *rest)[:, 2, 2]  # This row of taps never meets the corner.
    x, g = (t.contiguous(memory_format=torch.channels_last) for t in (x, g))
    problem = Problem("to_weight", *(tuple(t.shape) for t in (x, g, w)), *rest[:2], (1, 1), 1)
    for library in native.candidates(problem, x.dtype).values():
        found = choice.solver_from(library, problem, x, g)(x, g)[:, 2, 2]
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-3)


def test_a_masked_convolution_is_blind_where_its_mask_is():
    x, g, w, rest = operands_of(*GEOMETRIES["3x3"])
    w[..., 1, 1:] = w[..., 2, :] = 0
    for direction in ("to_small", "to_large"):
        assert "winograd" in assert_local(direction, x, g, w, *rest)
        assert_local(direction, with_a_black_background(x), with_a_black_background(g), w, *rest)


def test_a_critics_input_gradient_on_black_backgrounds(monkeypatch):
    compiling.let_win(monkeypatch, "winograd")
    layers = [layer for width in (1, 32, 32) for layer in (nn.Conv2d(width, 32, 3, padding=1), nn.LeakyReLU(0.2))]
    D = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 28 * 28, 1))
    for convolution in layers[::2]:
        nn.init.zeros_(convolution.bias)
    plain = D.forward
    curvgan.compile(D, strict=True)
    with compiling.built_plans() as plans:
        for x in ((curvgan.data.fashion_mnist(12, size=28)[0] + 1) / 2).split(4):
            expected, found = (torch.autograd.grad(net(x.requires_grad_()).sum(), x)[0] for net in (plain, D))
            assert (found - expected).norm() < 2e-3 * expected.norm()
    assert any(library.name.startswith("winograd") for library, _ in plans[-1].code.kernels)
