import pytest
import torch
import torch.nn.functional as F

import curvgan
from tests.helpers import oracles

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
quick = hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)


def second_difference_gap(function, inputs):
    """Our Hessian product against central differences of stock gradients."""
    v = torch.randn_like(oracles.flat(inputs))
    with curvgan.fast_double_backward():
        value = function(*inputs).sin().sum()
    ours = oracles.grad(oracles.grad(value, inputs, create_graph=True) @ v, inputs)
    sides = []
    for step in (1e-6, -2e-6):
        oracles.shift(inputs, step * v)
        sides.append(oracles.grad(function(*inputs).sin().sum(), inputs))
    return float((ours - (sides[0] - sides[1]) / 2e-6).norm() / (1 + ours.norm()))


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@quick
@hypothesis.given(st.data(), st.integers(1, 3), st.booleans(), st.integers(1, 2), st.sampled_from([(), (1,), (3,)]))
def test_any_convolution(data, dims, transposed, groups, batch):
    kernel, stride, dilation, padding, slack = (
        data.draw(st.tuples(*[st.integers(low, high)] * dims)) for low, high in ((1, 3), (1, 3), (1, 2), (0, 1), (0, 2))
    )
    size = [d * (k - 1) + 3 + extra for k, d, extra in zip(kernel, dilation, slack, strict=True)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [e % max(s, d) for e, s, d in zip(slack, stride, dilation, strict=True)]
    function = getattr(F, f"conv_transpose{dims}d" if transposed else f"conv{dims}d")
    weight = (groups, 2, *kernel) if transposed else (2 * groups, 1, *kernel)
    inputs = leaves((*batch, groups, *size), weight, 2 * groups)
    assert second_difference_gap(lambda *t: function(*t, **options), inputs) < 1e-6


@quick
@hypothesis.given(st.integers(3, 5), st.integers(1, 3), st.lists(st.integers(1, 3), max_size=3), st.floats(-20, 20))
def test_any_batch_norm(batch, channels, spatial, offset):
    inputs = leaves((batch, channels, *spatial), channels, channels)
    assert second_difference_gap(lambda x, w, b: F.batch_norm(x + offset, None, None, w, b, True), inputs) < 1e-6
