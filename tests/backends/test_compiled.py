"""Most tests here skip the code generator, which takes half a minute a game. ``pytest --full`` does not."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._backends.compiled.backend import shared_compiler
from curvgan._compiler.capture import mode
from curvgan._compiler.passes import convolutions
from tests.helpers import awkward, games, oracles
from tests.helpers.compiling import compilations, mixed
from tests.helpers.methods import assert_matches_formula
from tests.helpers.oracles import error
from tests.helpers.refusals import assert_right_or_refused

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch",
    "ignore::FutureWarning",
    "ignore:None of the inputs",
    "ignore:There is a performance drop",
    "ignore:Torchinductor does not support code generation for complex",
)


def assert_fresh(game, *batch):
    assert error(mixed(game, *batch, backend="compiled"), mixed(game, *batch, backend="fast")) < 1e-9


def record():
    return shared_compiler(None).ledger.explanation()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_generated_code_is_exact_and_never_overwrites_a_result(fused, device):
    G, D, (_, z) = games.mini_pair(device=device)
    game = curvgan.Game({"G": G, "D": D}, lambda z: D(G(z)).sin().mean(), maximize="G", backend="compiled")
    batches, (rows, columns) = (z, torch.randn_like(z)), oracles.slices(game).values()
    blocks = [oracles.dense_jacobian(game, batch)[rows, columns] for batch in batches]
    points = [game.linearize(batch) for batch in batches]
    vectors = torch.randn(2, blocks[0].shape[1], dtype=torch.float64, device=device)
    results = [point.block("G", "D") @ v for v in vectors for point in points]
    assert max(map(error, results, [block @ v for v in vectors for block in blocks])) < 1e-9


@pytest.mark.parametrize(
    "name", [n if n in awkward.SAMPLE else pytest.param(n, marks=pytest.mark.full) for n in awkward.CASES]
)
def test_awkward_games(name, traced):
    assert_right_or_refused(name, "compiled")
    if "compiled" not in awkward.CASES[name].refused_by:  # again, from the kept code, with other weights and draws
        game = awkward.build(name)
        oracles.shift(game.parameters(), 0.01 * torch.randn_like(oracles.weights(game)))
        assert_fresh(game)
        assert bool(record().obstacles) == (name in awkward.PARTLY_EAGER)
        assert record().obstacles or record().compiled_calls == record().calls


@pytest.mark.parametrize(("name", "build"), [("acgd", games.zero_sum), ("aligned sga", games.three_players)])
def test_optimizers_take_the_same_step(name, build, traced):
    assert_matches_formula(name, build, "compiled")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["acgd", "consensus"])
def test_optimizers_on_a_gpu(name, fused):
    assert_matches_formula(name, games.zero_sum, "compiled", "cuda")


def test_nothing_goes_stale_and_only_a_new_structure_compiles(traced, caplog):
    G, D = (
        nn.Linear(2, 3).double(),
        nn.Sequential(nn.BatchNorm1d(3, momentum=None), nn.Dropout(), nn.Linear(3, 1)).double(),
    )
    data, captured = torch.randn(20, 2).double(), {"shift": torch.ones(()).double()}

    def loss(z, weight):
        return weight * (D(G(z) + weight) / weight + captured["shift"]).sin().mean()

    game, checkpoint = curvgan.Game({"G": G, "D": D}, loss, maximize="G"), copy.deepcopy(D.state_dict())
    for weight in (1.0, 2.0):  # which shows that the weight and BatchNorm's momentum change
        assert_fresh(game, data[:4], weight)
        D(G(data))
    assert compilations(caplog) == 2
    for step, change in enumerate([
        lambda: oracles.shift(game.parameters(), torch.randn_like(oracles.weights(game))),
        lambda: D.load_state_dict(checkpoint, assign=True),
        lambda: captured.update(shift=torch.randn(()).double()),
        lambda: D(G(data)),
    ]):  # fmt: skip
        change()
        assert_fresh(game, data[step + 1 : step + 5], 0.5 + step)
    assert compilations(caplog) == 0
    for change, size in ((D.eval, 4), (lambda: D[0].bias.requires_grad_(False), 4), (lambda: None, 6)):
        change()
        assert_fresh(game, data[:size], 1.0)
        assert compilations(caplog) == 1


def test_a_number_inside_a_formula_is_never_stale(traced, caplog):
    x, y = (torch.rand(2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    game = curvgan.Game({"x": x, "y": y}, lambda power: (x * y).pow(power).sum(), maximize="y")
    for power in range(8):
        assert_fresh(game, power + 2.5)
    assert compilations(caplog) == 2
    assert record().compiled_calls == 8


def test_a_changing_integer_compiles_a_bounded_number_of_times(traced, caplog):
    x, y = (torch.rand(16, dtype=torch.float64, requires_grad=True) for _ in range(2))
    game = curvgan.Game({"x": x, "y": y}, lambda k: (F.pad(x, (k, -k)) * y.sin()).exp().sum(), maximize="y")
    for k in range(12):
        assert_fresh(game, k)
    assert compilations(caplog) == mode.MOST_VARIANTS
    assert "keeps changing" in record().obstacles[0].cause


def test_bfloat16_products_pass_the_check(traced):
    game, batch = games.zero_sum(curvgan.Compiled(dtype=torch.bfloat16), dtype=torch.float32)
    report = curvgan.check(game, *batch, backends=[game.backend])
    assert report.ok, report.problems
    assert max(block.backends[0].error for block in report.blocks) > 2e-3


def test_what_a_custom_backward_reads_is_never_stale(traced):
    scale = 1.0

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor, tensor):
            ctx.factor, ctx.tensor = factor, tensor
            return x * factor * tensor * scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor * ctx.tensor * scale, None, None

    x, y = (torch.rand(2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    game = curvgan.Game({"x": x, "y": y}, lambda *extra: Scaled.apply(x * y, *extra).sin().sum(), maximize="y")
    for factor, scale in ((2.0, 1.0), (2.0, 1.0), (3.0, 1.0), (3.0, 0.5)):  # noqa: B007
        assert_fresh(game, factor, torch.rand(2).double())


def test_a_hook_that_changes_gradients_and_a_changed_batch_are_refused(traced):
    hooked = games.scalar_game(lambda x, y: (z := x * y, z.register_hook(torch.neg))[0])
    for _ in range(3):
        with pytest.raises(curvgan.CurvganError, match="A hook changes the gradient"):
            mixed(hooked, backend="compiled")
    G, D, z = nn.Linear(2, 2), nn.Linear(2, 1), torch.ones(3, 2)
    game = curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).sum(), maximize="G", backend="compiled")
    for _ in range(2):  # while it runs eagerly, and once it is compiled
        with game.linearize() as point:
            z.zero_()
            with pytest.raises(curvgan.CurvganError, match="changed in place"):
                point.field()
        mixed(game, backend="compiled")


def test_the_backend_keeps_no_parameter_alive(traced):
    game, batch = games.zero_sum()
    assert_fresh(game, *batch)
    alive = weakref.ref(game.parameters()[0])
    del game
    gc.collect()
    assert record().compiled_calls
    assert alive() is None


def test_bfloat16_rounds_the_products_alone(traced):
    game, batch = games.zero_sum(dtype=torch.float32)
    with game.linearize(*batch, backend=curvgan.Compiled(dtype=torch.bfloat16)) as point:
        assert error(point.field(), oracles.field(game, *batch)) < 1e-5
        product = point.block("G", "D") @ point.grad("D")
    assert product.dtype == torch.float32
    assert 1e-4 < error(product, mixed(game, *batch, backend="autograd")) < 0.1


@pytest.mark.parametrize(
    ("large", "filters", "kernel", "stride", "padding"),
    [
        ((33, 32, 16, 16), 16, 3, 1, 1),
        ((2, 3, 6, 10), 16, 4, 2, 1),
        ((2, 3, 4, 4), 5, 4, 1, 0),
        ((2, 1, 5, 5), 1, 3, 1, 1),
    ],
)
def test_our_convolutions_match_pytorchs(large, filters, kernel, stride, padding):
    x, w = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (large, (filters, large[1], kernel, kernel))
    )
    y = F.conv2d(x, w, None, stride, padding)
    g = torch.randn_like(y)
    dx, dw = torch.autograd.grad(y, (x, w), g)
    plain, transposed = (([stride] * 2, [padding] * 2, [1, 1], flag, [0, 0], 1) for flag in (False, True))
    for dtype, tolerance in ((torch.float64, 1e-13), (torch.float32, 1e-5)):
        x_, w_, g_ = (tensor.detach().to(dtype) for tensor in (x, w, g))
        assert error(convolutions.convolution(x_, y.shape, w_, *plain), y.detach()) < tolerance
        assert error(convolutions.convolution(g_, x.shape, w_, *transposed), dx) < tolerance
        assert error(convolutions.weight_gradient(x_, w.shape, g_, *plain), dw) < tolerance
        assert error(convolutions.weight_gradient(g_, w.shape, x_, *transposed), dw) < tolerance
