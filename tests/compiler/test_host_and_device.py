"""Compiled code on a GPU that meets the host's tensors, another GPU, or operators that only CUDA has."""

import pytest
import torch
from torch import nn

import curvgan
from curvgan._torch import cuda_graphs
from tests.helpers.launching import normal
from tests.helpers.steps import assert_agree

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning"),
]


def layers():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh()))).cuda().double()


class Around(nn.Module):
    """Calls ``middle(self, h)`` between layers, and has a scalar and a vector on the host for it."""

    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.first, self.last = layers(), layers()
        self.scalar, self.vector = (nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in ((), 6))
        self.register_buffer("level", torch.tensor(0.5, dtype=torch.float64))

    def forward(self, x):
        h, *others = torch.utils._pytree.tree_leaves(self.middle(self, self.first(x).clone()))
        return self.last(h), *others


def run(module, shape=(5, 6)):
    """Return the results and gradients of some steps with a penalty, and the replays of the last."""
    ends = []
    for _ in range(5):
        replays = cuda_graphs.Captured.replays
        module.zero_grad()
        results = module(x := normal(*shape).requires_grad_())
        (slope,) = torch.autograd.grad(results[0].sum(), x, create_graph=True)
        (slope.square().sum() + sum(result.sin().sum().cuda() for result in results)).backward()
        ends.append([[result.detach() for result in results], [p.grad for p in module.parameters()]])
        with torch.no_grad():
            [parameter.mul_(1.1) for parameter in module.parameters()]
    return (ends, list(module.buffers())), cuda_graphs.Captured.replays - replays


def compared(make, shape=(5, 6), **options):
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=False):  # Its recurrent layers have no second derivative.
        expected, _ = run(make(), shape)
    torch.manual_seed(0)
    found, replays = run(compiled := curvgan.compile(make(), **options), shape)
    assert_agree(found, expected)
    return curvgan.explain(compiled), replays


def assigning(index, value):
    def middle(_, h):
        h[index(h)] = value
        return h

    return middle


def averaging(own, h):
    result = h * own.level.clone()
    own.level.mul_(0.9)
    return result


WHOLE = {
    "a number into a column": assigning(lambda h: (slice(None), 0), 0.5),
    "a number under a mask": assigning(lambda h: h > 0, 0),
    "a number under a mask of rows": assigning(lambda h: h[:, 0] > 0, 0.25),
    "a number under a mask of columns": assigning(lambda h: (slice(None), h[0] > 0), 0.25),
    "a number at positions": assigning(lambda h: h[:2].argmax(1) % 5, 0.25),
    "a row under a mask": lambda own, h: h.index_put((h[:, 0] > 0,), torch.arange(6.0).to(h)),
    "indices on the host": lambda own, h: h[torch.randperm(5)],
    "a constant of the same kind": lambda own, h: h * h.new_tensor([1, 2, 3, 4, 5, 6]),
    "numbers on the host": lambda own, h: h + torch.randn(6).type_as(h),
    "a trained scalar on the host": lambda own, h: h * own.scalar.exp(),
    "a result of that scalar alone": lambda own, h: (h * own.scalar, own.scalar.exp()),
    "a trained vector on the host": lambda own, h: h * own.vector.cuda(),
    "a scalar that is written": averaging,
}


@pytest.mark.parametrize("generate", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_what_the_host_contributes_is_replayed_and_each_result_lies_where_it_would(name, generate):
    report, replays = compared(lambda: Around(WHOLE[name]), generate=generate, strict=True)
    assert report.obstacles == []
    if name == "a result of that scalar alone":
        # A result on the host gets its gradient in another thread, so a race decides which pullbacks run. The values
        # must agree whoever wins, but the count is fixed only in one thread.
        with torch.autograd.set_multithreading_enabled(False):
            _, replays = compared(lambda: Around(WHOLE[name]), generate=generate, strict=True)
    assert replays == 3


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (lambda own, h: (h.cpu() * own.vector).cuda(), "moves a tensor off its GPU"),
        (lambda own, h: h * own.vector.softmax(0).cuda(), "works on another device"),
        (lambda own, h: (h, h.mean(0).cpu()), "moves a tensor off its GPU"),
    ],
)
def test_work_on_the_host_is_reported_and_the_graphs_around_it_are_replayed(middle, cause):
    report, replays = compared(lambda: Around(middle))
    assert any(cause in obstacle.cause for obstacle in report.obstacles)
    assert replays >= 3


def test_a_network_across_two_gpus_has_graphs_on_each(gpu):
    def make():
        module = Around(lambda own, h: h.to("cuda:1"))
        module.last.to("cuda:1")
        return module

    assert compared(make)[1] >= 3


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.to("cuda", torch.float64)

    def forward(self, x):
        is_cell = isinstance(self.layer, nn.RNNCellBase)
        return torch.utils._pytree.tree_leaves(self.layer(x[0] if is_cell else x))


RECURRENT = {
    "LSTM": lambda: nn.LSTM(6, 3, 2, bidirectional=True),
    "GRU": lambda: nn.GRU(6, 3, 2, batch_first=True),
    "GRU without biases": lambda: nn.GRU(6, 3, bias=False),
    "GRU with dropout": lambda: nn.GRU(6, 3, 2, dropout=0.3),
    "RNN": lambda: nn.RNN(6, 3),
    "GRU cell": lambda: nn.GRUCell(6, 3),
    "LSTM cell": lambda: nn.LSTMCell(6, 3),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_compile_whole(name):
    report, replays = compared(lambda: Recurrent(RECURRENT[name]()), (3, 2, 6), generate=False, strict=True)
    assert report.obstacles == []
    assert replays >= 3


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_they_do_so_without_gradients_too(kind):
    layer, x = kind(6, 3, 2, dropout=0.3).to("cuda", torch.float64).eval(), normal(3, 2, 6)
    compiled = curvgan.compile(lambda: layer(x), generate=False, strict=True)
    with torch.no_grad():
        for _ in range(3):
            assert_agree(compiled(), layer(x))
    assert curvgan.explain(compiled).compiled_calls == 2


def test_after_a_failed_capture_the_same_pool_takes_the_next():
    x, pool = torch.ones(1, device="cuda"), cuda_graphs.GraphPool()
    with pytest.raises(RuntimeError):
        cuda_graphs.capture(lambda: [x * x.item()], x.device, pool)
    assert torch.rand(2, device="cuda").isfinite().all()
    assert cuda_graphs.capture(lambda: [x + 1], x.device, pool).replay()[0].item() == 2


def test_explain_tells_of_a_graph_that_cannot_be_captured():
    def middle(_, h):
        return h * torch.linalg.inv_ex(h.T @ h + torch.eye(6, device=h.device))[0][0]

    with pytest.warns(curvgan.CurvganWarning, match="waits for the host"):
        report, replays = compared(lambda: Around(middle), generate=False, strict=True)
    assert replays == 0
    assert "launched one by one, since linalg_inv_ex waits" in report.obstacles[0].cause
