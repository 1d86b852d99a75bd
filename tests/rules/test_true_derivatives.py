"""Custom Functions and backward hooks give the true product, or are refused by name."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

import curvgan
from curvgan._rules.functions import verdicts
from curvgan.compat import CGDs
from tests.helpers import oracles
from tests.helpers.awkward import applying
from tests.helpers.functions import BACKENDS, Gate, InPlaceWithSigns, Reversal, assert_product_of, game_with, point_of


@pytest.fixture(autouse=True)
def _with_no_verdicts(monkeypatch):
    monkeypatch.setattr(verdicts, "_verdicts", {})


def function(forward, backward, keep=lambda x, y: (x,)):
    """``keep`` gives what is saved, and ``backward`` takes the gradient and that."""

    class Mine(Function):
        @staticmethod
        def forward(ctx, x):
            y = forward(x)
            ctx.save_for_backward(*keep(x, y))
            return y

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return applying(Mine)


class Swish(Function):
    @staticmethod
    def forward(ctx, x, beta):
        ctx.x, ctx.beta, ctx.gate = x, beta, (beta * x).sigmoid()
        return x * ctx.gate

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gate * (1 + ctx.beta * ctx.x * (1 - ctx.gate)), None


class Quantised(Function):
    @staticmethod
    def forward(ctx, x, codes):
        return codes[torch.cdist(x, codes).argmin(1)]

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class RoundedInPlace(Function):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.round_())
    backward = staticmethod(lambda ctx, gradient: gradient)


class DoubledInPlace(Function):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2))
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


@torch.library.custom_op("curvgan_tests::exp", mutates_args=())
def library_exp(x: torch.Tensor) -> torch.Tensor:
    return x.exp()


library_exp.register_autograd(
    lambda ctx, gradient: gradient * ctx.y, setup_context=lambda ctx, inputs, output: setattr(ctx, "y", output.detach())
)


def in_a_view(x):
    x = x.clone()
    DoubledInPlace.apply(x[:, :2])
    return x


def root_of(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.sqrt() @ vectors.T


def root_gradient(gradient, root):
    eye = torch.eye(len(root)).to(root)
    sylvester = torch.kron(root.contiguous(), eye) + torch.kron(eye, root.contiguous())
    return torch.linalg.solve(sylvester, gradient.flatten()).view_as(root)


def softmax_gradient(gradient, y):
    return y * (gradient - (gradient * y).sum(1, keepdim=True))


def gram(x):
    return x @ x.T + torch.eye(len(x))


def saving_the_result(x, y):
    return (y,)


def straight(x, hard):
    return x + (hard - x).detach()


CODES = torch.randn(6, 4, generator=torch.Generator().manual_seed(1))
# Each Function, beside the same in plain operations.
SOUND = {
    "saves its input": (function(torch.sin, lambda g, x: g * x.cos()), torch.sin),
    "saves its result": (function(torch.exp, torch.mul, saving_the_result), torch.exp),
    "saves a mask": (function(torch.relu, torch.mul, lambda x, y: ((x > 0).float(),)), torch.relu),
    "after a relu": (lambda x: function(torch.abs, lambda g, x: g * x.sign())(x.relu()), torch.relu),
    "on a bound": (
        lambda x: function(lambda x: x.clamp(-0.1, 0.1), lambda g, x: g * (x.abs() <= 0.1))(x.clamp(-0.1, 0.1)),
        lambda x: x.clamp(-0.1, 0.1),
    ),
    "positive only": (lambda x: function(torch.log, torch.div)(x.square() + 1e-3), lambda x: (x.square() + 1e-3).log()),
    "symmetric only": (
        lambda x: function(root_of, root_gradient, saving_the_result)(gram(x)) @ x,
        lambda x: root_of(gram(x)) @ x,
    ),
    "reduces": (
        lambda x: x * function(lambda x: x.abs().sum(), lambda g, x: g * x.sign())(x),
        lambda x: x * x.abs().sum(),
    ),
    "a constant in truth": (
        lambda x: x * function(lambda x: x.softmax(1).sum(), lambda g, x: softmax_gradient(g, x.softmax(1)))(x),
        lambda x: x * len(x),
    ),
    "complex": (lambda x: function(torch.exp, lambda g, y: g * y.conj(), saving_the_result)(1j * x).real, torch.cos),
    "two orders": (
        lambda x: Gate.apply(x, torch.zeros(4).to(x).requires_grad_(), 0.2),
        lambda x: F.leaky_relu(x, 0.2) * 2**0.5,
    ),
    "in place": (lambda x: InPlaceWithSigns.apply(x.clone())[0], torch.tanh),
    "rounding": (lambda x: function(torch.round, lambda g, x: g)(3 * x), lambda x: straight(3 * x, (3 * x).round())),
    "rounding in place": (lambda x: RoundedInPlace.apply(3 * x), lambda x: straight(3 * x, (3 * x).round())),
    "clamping": (function(lambda x: x.clamp(-0.2, 0.2), lambda g, x: g), lambda x: straight(x, x.clamp(-0.2, 0.2))),
    "clipped sign": (
        function(torch.sign, lambda g, x: g * (x.abs() < 0.3)),
        lambda x: straight(x.clamp(-0.3, 0.3), x.sign()),
    ),
    "sampling": (
        lambda x: function(torch.bernoulli, lambda g, x: g)(x.sigmoid()),
        lambda x: straight(x.sigmoid(), x.sigmoid().bernoulli()),
    ),
    "codebook": (
        lambda x: Quantised.apply(x, CODES.to(x).requires_grad_()),
        lambda x: straight(x, CODES.to(x)[torch.cdist(x, CODES.to(x)).argmin(1)]),
    ),
}
# Their gradients are right.
STALE = {
    "on ctx": (lambda x: Swish.apply(x, 1.5), lambda x: x * (1.5 * x).sigmoid()),
    "saved": (function(torch.sin, torch.mul, lambda x, y: (x.cos(),)), torch.sin),
    "detached": (function(torch.sin, lambda g, x: g * x.detach().cos()), torch.sin),
    "a small term": (
        function(lambda x: x**3 + x.sin() / 20, lambda g, x: g * (3 * x**2 + x.data.cos() / 20)),
        lambda x: x**3 + x.sin() / 20,
    ),
    "half of the gradient": (function(torch.sin, lambda g, x: (g + g.detach()) * x.cos() / 2), torch.sin),
}
FALSE = {
    "reversal": lambda x: Reversal.apply(x, 1.0),
    "one per cent": function(torch.sin, lambda g, x: 1.01 * g * x.cos()),
    "surrogate": function(lambda x: (x > 0).to(x), lambda g, x: g / (1 + x.abs()) ** 2),
    "clipping": function(torch.clone, lambda g, x: g.clamp(-10, 10)),
    "guided": function(torch.relu, lambda g, x: g.relu() * (x > 0)),
    "in a view": in_a_view,
}


@pytest.mark.parametrize("way", [*BACKENDS, "computed"])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_or_straight_through_function_gives_the_plain_product(name, way):
    assert_product_of(SOUND[name][1], SOUND[name][0], way)
    assert all(verdict.is_judged for own in verdicts._verdicts.values() for verdict in own.values())


@pytest.mark.parametrize("way", [*BACKENDS, "computed"])
@pytest.mark.parametrize("name", STALE)
def test_a_stale_backward_is_refused_or_replayed_rightly(name, way):
    layer, plain = STALE[name]
    if way in ("func", "finite-difference"):
        assert_product_of(plain, layer, way)
        return
    with point_of(game_with(layer, torch.float32), way) as point:
        torch.testing.assert_close(point.field(), game_with(plain, torch.float32).linearize().field())
        with pytest.raises(curvgan.CurvganError, match=r"^(Mine|Swish) .*own derivative is wrong"):
            point.jacobian() @ point.field()


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, way) for name in FALSE for way in (*BACKENDS, "computed") if (name, way) != ("in a view", "computed")],
)
def test_a_false_backward_serves_first_order_only(name, way):
    game = game_with(FALSE[name])
    with point_of(game, way) as point:
        torch.testing.assert_close(point.grad("D"), oracles.grad(game.loss(), game.parameters("D")))
        with pytest.raises(curvgan.CurvganError, match=r"^(Mine|Reversal|DoubledInPlace) .*not the derivative"):
            point.jacobian() @ point.field()


def test_a_formula_of_torch_library_is_tried_too():
    with game_with(library_exp).linearize() as point, pytest.raises(curvgan.CurvganError, match="curvgan_tests_exp"):
        point.jacobian() @ point.field()


@pytest.mark.parametrize("inner", [torch.float32, torch.bfloat16])
def test_rounding_inside_a_function_is_no_fault_and_hides_none(inner):
    layer = function(lambda x: (x.to(inner).sin() + 30).to(x), lambda g, x: g * x.to(inner).cos())
    with game_with(layer).linearize() as point:
        assert (point.jacobian() @ point.field()).isfinite().all()
    layer = function(lambda x: x.to(inner).sin().to(x), lambda g, x: g * x.detach().to(inner).cos())
    with game_with(layer).linearize() as point, pytest.raises(curvgan.CurvganError, match="own derivative is wrong"):
        point.jacobian() @ point.field()


def test_a_function_that_takes_only_float32_is_judged_in_that():
    weight = torch.randn(4, 4)
    sound = function(lambda x: (x @ weight).sin(), lambda g, x: (g * (x @ weight).cos()) @ weight.T)
    stale = function(lambda x: (x @ weight).sin(), lambda g, x: (g * (x.detach() @ weight).cos()) @ weight.T)
    assert curvgan.check(game_with(sound, torch.float32)).ok
    game = game_with(stale, torch.float32)
    with pytest.raises(curvgan.CurvganError, match=r"Mine in layer D\.1"):
        curvgan.mixed_hvp(game.loss, *game.members.values())


def test_check_passes_a_straight_through_function():
    report = curvgan.check(game_with(SOUND["rounding"][0]))
    assert report.ok, report.problems


@pytest.mark.parametrize("layer", [STALE["on ctx"][0], FALSE["reversal"]])
@pytest.mark.parametrize("way", ["step", "network", "backend"])
def test_compiling_never_lets_one_through(layer, way):
    game = game_with(layer, backend="compiled" if way == "backend" else "auto")
    optimizer = curvgan.optim.Consensus(game, torch.optim.SGD(game.parameters()))
    if way == "step":
        optimizer.compile(generate=False)
    if way == "network":
        curvgan.compile(game.members["D"], generate=False)
    for _ in range(4):
        with pytest.raises(curvgan.CurvganError, match=r"Swish|Reversal"):
            optimizer.step()


def test_a_script_for_cgds_is_refused_too():
    game = game_with(STALE["on ctx"][0])
    with pytest.raises(curvgan.CurvganError, match="Swish"):
        CGDs.ACGD(game.parameters("G"), game.parameters("D")).step(game.loss())


@pytest.mark.parametrize("way", ["added line", "network", "game"])
def test_a_penalty_through_a_stale_backward_is_refused(way):
    game = game_with(STALE["saved"][0])
    D, x = game.members["D"], torch.randn(5, 4).double().requires_grad_()

    def penalty():
        return torch.autograd.grad(D(x).sum(), x, create_graph=True)[0].square().sum()

    if way == "network":
        curvgan.compile(D, generate=False)
    run = {
        "added line": lambda: torch.autograd.grad(curvgan.fast_double_backward()(penalty)(), D[0].bias),
        "network": lambda: penalty().backward(),
        "game": lambda: curvgan.optim.Simultaneous(
            game.replace(loss=lambda: game.loss() + penalty()), torch.optim.SGD(game.parameters())
        ).step(),
    }[way]
    for _ in range(4):
        with pytest.raises(curvgan.CurvganError, match=r"Mine.*own derivative is wrong"):
            run()


def test_a_class_is_tried_once_and_a_harmless_first_number_does_not_clear_it(monkeypatch):
    judged, judge = [], verdicts.judge
    monkeypatch.setattr(verdicts, "judge", lambda *args: judged.append(args[2]) or judge(*args))
    for _ in range(3):
        assert_product_of(torch.sin, lambda x: SOUND["saves its input"][0](x), "fast")
    assert len(judged) == 1
    assert_product_of(torch.clone, lambda x: Reversal.apply(x, -1.0), "fast")
    for strength in np.linspace(0.1, 2, 20).tolist():
        with pytest.raises(curvgan.CurvganError, match="Reversal"):
            assert_product_of(torch.clone, lambda x, strength=strength: Reversal.apply(x, strength), "fast")
    assert len(judged) == 1 + verdicts._MOST_VARIANTS + 1  # The last verdict serves all further positive numbers.


def test_a_trial_leaves_no_trace():
    def outcome(call):
        total, log, own = torch.zeros(()), [], np.random.default_rng(0)

        class Busy(Function):
            calls = 0

            @staticmethod
            def forward(ctx, x):
                Busy.calls += 1
                total.add_(1)
                log.append(float(torch.rand(())) + random.random() + own.random())
                return x.clone()

            backward = staticmethod(lambda ctx, gradient: gradient)

        random.seed(0)
        call(game_with(Busy.apply))
        return Busy.calls, float(total), log, float(torch.rand(())), random.random()

    assert outcome(lambda game: game.linearize().field()) == outcome(lambda game: game.loss())
    assert verdicts._verdicts


def scaling_in_place(module, gradients, _):
    gradients[0].mul_(2)


HOOKS = {
    "full": lambda layer: layer.register_full_backward_hook(lambda _, inputs, __: (2 * inputs[0],)),
    "in place": lambda layer: layer.register_full_backward_hook(scaling_in_place),
    "before": lambda layer: layer.register_full_backward_pre_hook(lambda _, outputs: (outputs[0].clamp(max=1e-3),)),
    "older": lambda layer: layer.register_backward_hook(lambda _, inputs, __: (-inputs[0],)),
    "global": lambda layer: nn.modules.module.register_module_full_backward_hook(
        lambda module, inputs, _: (inputs[0].detach(),) if module is layer else None
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Full backward hook is firing")
@pytest.mark.parametrize("way", ["fast", "autograd", "func", "compiled", "computed"])
@pytest.mark.parametrize("name", HOOKS)
def test_a_modules_hook_that_changes_a_gradient_is_refused(name, way):
    game = game_with(layer := nn.Tanh())
    with HOOKS[name](layer):
        for _ in range(3):
            with point_of(game, way) as point:
                torch.testing.assert_close(point.grad("D"), oracles.grad(game.loss(), game.parameters("D")))
                with pytest.raises(curvgan.CurvganError, match=r"backward hook of layer D\.1 \(Tanh\)"):
                    point.jacobian() @ point.field()


def test_a_nodes_hook_that_changes_a_gradient_is_refused():
    def hooked(x):
        (y := x.tanh()).grad_fn.register_prehook(lambda gradients: (2 * gradients[0],))
        return y

    with game_with(hooked).linearize() as point, pytest.raises(curvgan.CurvganError, match=r"hook changes .* D\.1"):
        point.jacobian() @ point.field()


@pytest.mark.parametrize("way", [*BACKENDS, "computed"])
def test_a_modules_hook_that_only_looks_is_fine(way):
    layer, seen = nn.Tanh(), []
    layer.register_full_backward_hook(lambda _, inputs, __: seen.append(inputs) or inputs)
    assert_product_of(torch.tanh, layer, way)
    assert seen
