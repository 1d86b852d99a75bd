"""TorchScript under ``curvgan.compile``. TorchScript's own interpreter is the judge."""

import copy
import io
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import curvgan
from tests.helpers import awkward, compiling, oracles

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def gate(x: Tensor, width: int, gain: float = 2.0):
    return torch.tanh(x[:, :width]) * torch.sigmoid(x[:, width:]) * gain


def pooled(x: Tensor, rows: Tensor, sizes: list[int], scale: Tensor | None = None) -> dict[str, Tensor]:
    sizes.append(x.size(1))
    total = torch.zeros(sizes, dtype=x.dtype, device=x.device).index_add(0, rows, x)
    if scale is not None:
        total *= scale
    parts: list[Tensor] = []
    for power in range(1, 9):
        if power > len(sizes) + 1:
            break
        parts.append(total.sin() ** power)
    first, second = torch.stack(parts[-2:]).unbind(0)
    return {"sum": first + second, "half": (total / 2).max(1)[0]}


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate, self.pooled = nn.Linear(48, 8), torch.jit.script(gate), torch.jit.script(pooled)

    def forward(self, x):
        h, sizes = self.gate(self.layer(x.flatten(1)), 4, gain=3), [2]
        found = self.pooled(h, torch.arange(len(x)) % 2, sizes, scale=h.mean())
        return found["sum"].sum(1) + found["half"] * len(sizes)


class Tail(nn.Module):
    def forward(self, x):
        return F.normalize(x.view(x.size(0), x.size(1) // 2, -1).type_as(x)).view_as(x).to(torch.float64) / x.size(1)


def layers():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True), nn.Upsample(scale_factor=2.0)),
        *(nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 3, 2, 1), nn.Dropout(0.2), nn.AdaptiveAvgPool2d(2), nn.SiLU()),
        *(nn.Flatten(), nn.LayerNorm(8), Tail(), nn.Linear(8, 1)),
    )


def reloaded():
    torch.jit.save(torch.jit.script(layers()), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def trained(make, wrap, calls=4):
    awkward.seed(0)
    with awkward.default_dtype(torch.float64), torch.jit.optimized_execution(False):
        D, seen = wrap(make()), []
        for _ in range(calls):
            score = D(x := torch.randn(4, 3, 4, 4, requires_grad=True))
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            D.zero_grad()
            (score.square().sum() + slope.square().sum()).backward()
            seen.append(copy.deepcopy([score.detach(), [weight.grad for weight in D.parameters()], D.state_dict()]))
    return D, seen


def assert_as_plain(make, **options):
    D, found = trained(make, lambda own: curvgan.compile(own, **options))
    torch.testing.assert_close(found, trained(make, lambda own: own)[1], rtol=1e-8, atol=1e-10)
    return curvgan.explain(D)


NETWORKS = {
    "helpers": Helped,
    "a module": lambda: torch.jit.script(layers()),
    "a submodule": lambda: nn.Sequential(nn.Conv2d(3, 3, 1), torch.jit.script(layers()), nn.Tanh()),
    "a traced module": lambda: awkward.jit_trace(layers(), torch.randn(4, 3, 4, 4), check_trace=False),
    "a loaded module": reloaded,
}


@pytest.mark.parametrize("generate", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NETWORKS)
def test_torchscript_compiles_with_the_code_around_it(name, generate):
    report = assert_as_plain(NETWORKS[name], generate=generate, strict=True)
    assert (report.calls, report.compiled_calls) == (4, 3)


def all_work(plan):
    parts = [part for phase in plan.code.phases for part in phase.parts]
    return [work for part in parts for work in (part.work if isinstance(part.work, list) else [part.work])]


@pytest.mark.slow
@pytest.mark.parametrize("convert", [torch.jit.script, lambda own: awkward.jit_trace(own, torch.ones(2, 3, 8, 8))])
def test_its_convolutions_get_the_rules(convert):
    def work(D):
        for _ in range(2):
            score = D(x := torch.ones(2, 3, 8, 8, requires_grad=True))
            torch.autograd.grad(score.sum(), x, create_graph=True)[0].square().sum().backward()

    network = nn.Sequential(nn.Conv2d(3, 4, 4, 2), nn.Tanh(), nn.Conv2d(4, 1, 3))
    with compiling.built_plans() as plans:
        for own in (network, convert(copy.deepcopy(network))):
            work(curvgan.compile(own))
    expected, found = ([own.title for own in all_work(plan) if own.flops] for plan in plans)
    assert found == expected != []


def test_a_branch_on_values_and_an_error_behave_as_in_torchscript():
    def signed(x: Tensor):
        if x.size(0) > 4:
            raise ValueError("{} rows are too many".format(x.size(0)))  # noqa: UP032
        y = x.sin()
        return y * x if bool(y.sum() > 0) else -y

    layer, script = nn.Linear(3, 3), torch.jit.script(signed)
    compiled = curvgan.compile(plain := lambda x: layer(script(layer(x))).sum(), generate=False)
    for x in torch.randn(8, 2, 3):
        torch.testing.assert_close(*(oracles.grad(own(x), [layer.weight]) for own in (compiled, plain)))
    assert ["values" in own.cause for own in curvgan.explain(compiled).obstacles] == [True]
    for function in (compiled, plain):
        with pytest.raises(torch.jit.Error, match="5 rows are too many"):
            function(torch.ones(5, 3))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x.sin() * self.count


class Remembering(nn.Module):
    sizes: list[int]

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x):
        self.sizes.append(x.size(0))
        return x.sin() * len(self.sizes)


class Pair(NamedTuple):
    left: Tensor
    right: Tensor


def paired(x: Tensor):
    return Pair(x.sin(), x.cos())


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.jit.script(Counting()), "SetAttr"),
        (lambda: torch.jit.script(Remembering()), "list or dict"),
        (lambda: Calling(lambda x: torch.jit.script(paired)(x).right), "named tuple"),
        (lambda: Calling(lambda x: torch.jit.script(gate)(x, torch.tensor(2)).repeat(1, 2)), "another type"),
    ],
)
def test_what_cannot_be_followed_runs_in_torchscript_and_is_one_obstacle(make, cause):
    report = assert_as_plain(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(48, 4), make(), nn.Linear(4, 1)), generate=False
    )
    [obstacle] = report.obstacles
    assert "TorchScript" in obstacle.cause
    assert cause in obstacle.cause
    assert report.compiled_calls == 3


def test_a_gradient_inside_torchscript():
    def force(x: Tensor, weight: Tensor):
        slope = torch.autograd.grad([F.linear(x.requires_grad_(), weight).tanh().sum()], [x], create_graph=True)[0]
        assert slope is not None
        return slope.square().sum()

    weight, script = torch.randn(2, 3, requires_grad=True), torch.jit.script(force)
    compiled = curvgan.compile(script, generate=False, strict=True)
    for x in torch.randn(3, 4, 3):
        torch.testing.assert_close(*(oracles.grad(own(x.clone(), weight), [weight]) for own in (compiled, force)))
    assert curvgan.explain(compiled).compiled_calls == 2
