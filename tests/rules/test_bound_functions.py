"""A custom Function whose ``apply`` was bound earlier, which newer releases of PyTorch let nobody wrap."""

import pytest
import torch
from torch import nn
from torch.autograd import Function

import curvgan
from curvgan._rules.functions import applying, verdicts
from curvgan._torch.private.custom_functions import is_apply_native
from curvgan._torch.switches.holds import replaced_entries
from tests.helpers.awkward import Apply, Cube
from tests.helpers.functions import BACKENDS, assert_product_of, game_with

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _with_no_verdicts(monkeypatch):
    monkeypatch.setattr(verdicts, "_verdicts", {})


class Scaled(Function):
    """In the newer style, with an argument that has a default."""

    forward = staticmethod(lambda x, gain=2.0: gain * x.sin())
    backward = staticmethod(lambda ctx, gradient: (ctx.gain * gradient * ctx.saved_tensors[0].cos(), None))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]
        ctx.save_for_backward(inputs[0])


class Rounded(Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reversed(Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


class ReversedInPlace(Reversed):
    forward = staticmethod(lambda ctx, x: (ctx.mark_dirty(x), x.mul_(1))[1])


class Stale(Function):
    forward = staticmethod(lambda ctx, x: (setattr(ctx, "slope", x.cos()), x.sin())[1])
    backward = staticmethod(lambda ctx, gradient: gradient * ctx.slope)


SOUND = [(Cube.apply, lambda x: x**3), (Scaled.apply, lambda x: 2 * x.sin())]


def penalty_gradients(layer, wrap):
    torch.manual_seed(0)
    D = nn.Sequential(nn.Linear(2, 4), Apply(layer), nn.Linear(4, 1)).double()
    found, called = [], wrap(D)
    for _ in range(4):
        score = called(x := torch.randn(5, 2).double().requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        found.append(torch.autograd.grad(score.square().sum() + slope.square().sum(), list(D.parameters())))
    return found


@pytest.mark.parametrize("backend", [*BACKENDS, "compiled"])
@pytest.mark.parametrize(("bound", "plain"), SOUND)
def test_a_sound_one_gives_the_plain_product(bound, plain, backend):
    assert_product_of(plain, bound, backend)


@pytest.mark.parametrize(("bound", "plain"), SOUND)
def test_and_the_plain_gradients_in_a_compiled_module(bound, plain):
    modules = []
    found = penalty_gradients(bound, lambda D: modules.append(curvgan.compile(D, generate=False)) or D)
    torch.testing.assert_close(found, penalty_gradients(plain, lambda D: D))
    report = curvgan.explain(modules[0])
    assert report.compiled_calls
    assert ["bound earlier" in obstacle.cause for obstacle in report.obstacles] == [True] * is_apply_native()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_straight_through_one_is_right_or_refused(backend):
    check = lambda bound=Rounded.apply: assert_product_of(lambda x: x + (x.round() - x).detach(), bound, backend)  # noqa: E731
    if is_apply_native() and backend in ("func", "finite-difference"):
        with pytest.raises(curvgan.CurvganError, match="whose `apply` was bound"):
            check()
    else:
        check()


@pytest.mark.parametrize(
    "layer", [Reversed.apply, Stale.apply, lambda x, bound=ReversedInPlace.apply: bound((2 * x)[:, :])]
)
def test_one_without_a_true_derivative_is_refused(layer):
    with pytest.raises(curvgan.CurvganError, match="derivative"), game_with(layer).linearize(backend="fast") as point:
        point.jacobian() @ point.field()


def test_so_is_a_penalty_through_a_stale_one_in_a_compiled_module():
    with pytest.raises(curvgan.CurvganError, match="own derivative is wrong"):
        penalty_gradients(Stale.apply, lambda D: curvgan.compile(D, generate=False))


def test_a_release_of_pytorch_that_hides_its_functions_is_refused(monkeypatch):
    monkeypatch.setattr(applying, "_ENTRY", replaced_entries({}))
    with pytest.raises(curvgan.CurvganError, match="cannot see custom autograd Functions"):
        applying._require_calls_to_be_seen.__wrapped__()
