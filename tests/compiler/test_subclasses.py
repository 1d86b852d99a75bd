"""Subclasses of ``Tensor`` under ``curvgan.compile``. The plain run is the judge."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


class Noise(torch.Tensor):
    def doubled(self):
        return 2 * self

    def to(self, *args):
        return super().to(*args) + 1


class Louder(Noise):
    pass


class Unrelated(torch.Tensor):
    pass


class Weight(nn.Parameter):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is F.linear else result


class Steeper(torch.Tensor):
    def tanh(self):
        return 3 * super().tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.first.weight = Weight(self.first.weight.detach())

    def forward(self, z, x):
        h, other = self.norm(self.first(z)).relu_(), self.first(x)
        inside = [isinstance(own, Noise) for own in (h, other)]
        if isinstance(h, Noise):
            h = h.doubled().to(h.dtype)
        before, cast = other, self.last.bias.type_as(h)
        other += F.normalize(h)
        left, right = other.chunk(2, 1)
        tensors = self.last(other.tanh()), before, other, cast, left * right, h.as_subclass(torch.Tensor).sin(), z[0]
        return tensors, inside


def trained(wrap, kinds, calls=4):
    torch.manual_seed(0)
    network, seen = wrap(Network().double()), []
    for call in range(calls):
        z, x = (torch.randn(5, 3).double().as_subclass(kind).requires_grad_() for kind in kinds[call % len(kinds)])
        tensors, inside = network(z, x)
        (slope,) = torch.autograd.grad(tensors[0], z, torch.ones_like(tensors[0]), create_graph=True)
        network.zero_grad()
        (slope.square().sum() + sum(own.sum().as_subclass(torch.Tensor) for own in tensors)).backward()
        kept = *tensors, slope, z.grad, x.grad, *(weight.grad for weight in network.parameters()), *network.buffers()
        values = [own.detach().as_subclass(torch.Tensor).clone() for own in kept]
        seen.append(([type(own) for own in (*tensors, slope)], inside, values))
    return network, seen


def assert_as_plain(kinds, calls=4, **options):
    (_, expected), (network, found) = (
        trained(wrap, kinds, calls) for wrap in (lambda own: own, lambda own: curvgan.compile(own, **options))
    )
    assert [own[:2] for own in found] == [own[:2] for own in expected]
    torch.testing.assert_close([own[2] for own in found], [own[2] for own in expected], rtol=1e-9, atol=1e-10)
    return curvgan.explain(network)


@pytest.mark.parametrize("generate", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kinds", [(Noise, torch.Tensor), (Noise, Louder), (torch.Tensor, Noise)])
def test_a_subclass_without_arithmetic_compiles_and_its_results_keep_their_class(kinds, generate):
    report = assert_as_plain([kinds], generate=generate, strict=True)
    assert (report.calls, report.compiled_calls) == (4, 3)


def test_derivatives_along_vectors_of_a_subclass_are_compiled_too():
    network, _ = trained(lambda own: curvgan.compile(own, generate=False), [(Noise, torch.Tensor)], calls=1)
    [(path, ending)] = [(path, ending) for (_, ending), path in network._call_impl.compiler.tree._recent.items()]
    assert len(path[-1].endings[ending].requests) >= 2


def test_the_classes_may_change_from_call_to_call():
    kinds = [(Noise, torch.Tensor), (torch.Tensor, Noise), (torch.Tensor, torch.Tensor), (Louder, torch.Tensor)]
    assert assert_as_plain(kinds, calls=16, generate=False, strict=True).compiled_calls == 12


def test_unrelated_classes_are_refused_as_in_plain_pytorch():
    for wrap in (lambda own: own, lambda own: curvgan.compile(own, generate=False)):
        with pytest.raises(TypeError):
            trained(wrap, [(Noise, Unrelated)])


@pytest.mark.parametrize(("kind", "override"), [(Doubling, "__torch_function__"), (Steeper, "tanh")])
def test_any_other_subclass_keeps_its_meaning_and_is_one_obstacle(kind, override):
    [obstacle] = assert_as_plain([(kind, torch.Tensor)], generate=False).obstacles
    assert f"`z` is a {kind.__name__}" in obstacle.cause
    assert override in obstacle.cause


def test_a_foreign_buffer_is_named():
    layer = nn.BatchNorm1d(3).eval()
    layer.running_var = layer.running_var.as_subclass(Doubling)
    with pytest.raises(curvgan.CurvganError, match=r"`1\.running_var` is a Doubling"):
        curvgan.compile(nn.Sequential(nn.Linear(3, 3), layer), strict=True)(torch.ones(2, 3))


def test_a_constructor_is_refused_with_the_way_around_it():
    with pytest.raises(curvgan.CurvganError, match="as_subclass"):
        curvgan.compile(lambda x: Noise(nn.Linear(3, 3)(x).detach()), generate=False)(torch.ones(2, 3))


def test_torchscript_treats_a_subclass_as_it_does_without_compiling():
    layer = nn.Linear(3, 3, bias=False)
    del layer.weight
    layer.weight = nn.Buffer(torch.randn(3, 3).as_subclass(Doubling))
    first, script = nn.Linear(3, 3), torch.jit.script(layer)
    for kind in (torch.Tensor, Noise):
        x = torch.randn(2, 3).as_subclass(kind)
        compiled = curvgan.compile(plain := lambda x: script(first(x)), generate=False)
        found, expected = compiled(x), plain(x)
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected)


def test_a_games_step_takes_noise_of_a_subclass():
    ends = []
    for kind in (torch.Tensor, Noise):
        torch.manual_seed(0)
        G, D = nn.Linear(3, 3).double(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        game = curvgan.Game({"G": G, "D": D}, lambda z, G=G, D=D: D(G(z)).sin().mean(), maximize="G")
        optimizer = curvgan.optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.1))
        if kind is Noise:
            optimizer.compile(generate=False, strict=True)
        for _ in range(4):
            optimizer.step(torch.randn(5, 3).double().as_subclass(kind))
        ends.append(list(game.parameters()))
    torch.testing.assert_close(*ends, rtol=1e-10, atol=1e-12)
    assert curvgan.explain(optimizer).compiled_calls == 3
