"""The loops that people train with, and methods of their own."""

import copy
import io
from dataclasses import make_dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import losses, optim
from curvgan.compat import CGDs
from curvgan.measure import peak_bytes
from tests.helpers import awkward, games, oracles
from tests.helpers.methods import OPTIMIZERS, ZERO_SUM_ONLY, Averaged, every_optimizer
from tests.helpers.oracles import error


def networks(seed=0, width=4, *middle):
    torch.manual_seed(seed)
    return [
        nn.Sequential(nn.Linear(2, width), *copy.deepcopy(middle), nn.Tanh(), nn.Linear(width, out)).double()
        for out in (2, 1)
    ]


def gan(zero_sum=True, *shape, **options):
    G, D = networks(0, *shape)
    objective = losses.minimax if zero_sum else losses.non_saturating
    return curvgan.Game(
        {"G": G, "D": D}, lambda x, z: objective(D(x), D(G(z))), maximize="G" if zero_sum else None, **options
    )


X, Z = torch.randn(2, 12, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
QUARTERS = curvgan.Microbatches(list(zip(X.chunk(4), Z.chunk(4), strict=True)))


@every_optimizer
@pytest.mark.parametrize("zero_sum", [True, False])
def test_four_microbatches_give_the_steps_of_the_joined_batch(name, zero_sum):
    if name in ZERO_SUM_ONLY and not zero_sum:
        with pytest.raises(curvgan.CurvganError, match="for zero-sum games"):
            OPTIMIZERS[name](gan(zero_sum))
        return
    (joined, split), start = (OPTIMIZERS[name](gan(zero_sum)) for _ in range(2)), oracles.weights(gan())
    for _ in range(2):
        expected, info = joined.step(X, Z), split.step(QUARTERS)
        torch.testing.assert_close((info.losses, info.gradient_norms), (expected.losses, expected.gradient_norms))
    assert error(oracles.weights(split.game) - start, oracles.weights(joined.game) - start) < 1e-10


@pytest.mark.parametrize("name", ["consensus", "acgd", "alternating"])
def test_uneven_microbatches_give_the_step_of_the_joined_batch(name):
    (joined, split), start = (OPTIMIZERS[name](gan()) for _ in range(2)), oracles.weights(gan())
    uneven = curvgan.Microbatches(zip(X[:11].split(5), Z[:11].split(5), strict=True))
    torch.testing.assert_close(split.step(uneven).losses, joined.step(X[:11], Z[:11]).losses)
    assert error(oracles.weights(split.game) - start, oracles.weights(joined.game) - start) < 1e-10


def test_microbatches_take_weights():
    game, halves = gan(), list(zip(X.chunk(2), Z.chunk(2), strict=True))
    weighted = game.replace(loss=lambda: 0.25 * game.loss(*halves[0]) + 0.75 * game.loss(*halves[1]))
    with game.linearize(curvgan.Microbatches(halves, weights=torch.tensor([2, 6]))) as point:
        torch.testing.assert_close(point.field(), oracles.field(weighted))
        torch.testing.assert_close(point.jacobian().to_dense(), oracles.dense_jacobian(weighted))


@pytest.mark.parametrize(
    "batch",
    [
        lambda n: (torch.ones(7), torch.tensor(0.5), "name" * (9 - n), X[:n], Z[: 2 * n]),
        lambda n: {"images": X[:n], "names": ["a"] * n},
        lambda n: (X[:n].numpy(),),
        lambda n: (list(X[:n]),),
        lambda n: make_dataclass("Batch", ["x"])(X[:n]),
    ],
)
def test_a_microbatchs_size_is_found_beside_what_is_shared(batch):
    assert curvgan.Microbatches(map(batch, (5, 5, 1))).weights == [5, 5, 1]


@pytest.mark.parametrize(
    ("batches", "weights", "message"),
    [
        ([(X[:2], Z[:3]), (X[:3], Z[:2])], None, r"argument 0 has the lengths \[2, 3\].*weights="),
        ([X[:2], X[:0]], None, "Microbatch 1 has no samples"),
        *(([X, X], weights, "2 finite numbers") for weights in ([1], [1, -1], [0, 0], [1, torch.nan], 3, "ab")),
    ],
)
def test_microbatches_without_clear_weights_are_refused(batches, weights, message):
    with pytest.raises(curvgan.CurvganError, match=message):
        curvgan.Microbatches(batches, weights=weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bakend": "fast"}, "cannot change 'bakend'"),
        ({"backend": "quick"}, "Unknown backend"),
        ({"maximize": "E"}, "Unknown player"),
        ({"loss": torch.ones(())}, "not a function"),
    ],
)
def test_replace_checks_what_the_constructor_does(changes, message):
    with pytest.raises(curvgan.CurvganError, match=message):
        gan().replace(**changes)


def test_cgds_takes_modules_as_it_takes_their_parameters():
    results = []
    for given in (lambda module: module.parameters(), lambda module: module, lambda module: [module]):
        game = gan()
        CGDs.ACGD(*map(given, games.modules(game))).step(game.loss(X, Z))
        results.append(oracles.weights(game))
    assert not torch.equal(results[0], oracles.weights(gan()))
    assert all(torch.equal(results[0], other) for other in results)
    for slip in (iter(()), [{"params": game.parameters("G")}], None):
        with pytest.raises(curvgan.CurvganError, match="max_params"):
            CGDs.BCGD(slip, game.parameters("D"))


@pytest.mark.parametrize("backend", [*oracles.EXACT, "finite-difference"])
def test_microbatches_draw_and_update_buffers_as_one_plain_call_each(backend):
    results = []
    for ours in (True, False):
        game, own = gan(True, 4, nn.BatchNorm1d(4), nn.Dropout(0.3), backend=backend), torch.Generator().manual_seed(2)
        plain = game.loss
        game.loss = lambda x, z, plain=plain, own=own: plain(x, z + torch.rand(2, generator=own))
        if ours:
            with game.linearize(QUARTERS) as point:
                product = point.jacobian() @ (point.jacobian().T @ point.field())
        else:
            mean = game.replace(loss=lambda game=game: sum(game.loss(*batch) for batch in QUARTERS.batches) / 4)
            xi = oracles.field(mean, create_graph=True)
            J = torch.stack([oracles.grad(entry, game.parameters()) for entry in xi])
            product = J @ J.T @ xi.detach()
        results.append((product, oracles.snapshot(*games.modules(game)), own.get_state()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7 if backend == "finite-difference" else 1e-8)


def test_a_loss_that_cannot_be_called_again_is_refused():
    game, counter = gan(), iter(range(1, 99))
    plain = game.loss
    game.loss = lambda x, z: plain(x, z * next(counter))
    with pytest.raises(curvgan.CurvganError, match="changed when it was called again"):
        optim.CGD(game).step(QUARTERS)


@pytest.mark.parametrize("name", ["alternating", "consensus", "acgd"])
def test_memory_does_not_grow_with_the_number_of_microbatches(name):
    optimizer, batch = OPTIMIZERS[name](gan(True, 64)), torch.randn(2, 2000, 2, dtype=torch.float64).unbind()
    optimizer.rtol = 0.1
    # From two on, since consensus frees the graph of a single batch early, and so needs less for that.
    two, six = (peak_bytes(partial(optimizer.step, curvgan.Microbatches([batch] * n)), X.device) for n in (2, 6))
    assert six < 1.05 * two


def by_hand(G, D, g_loss, d_loss, steps, skip=lambda _: False):
    pairs = (torch.optim.RMSprop(D.parameters(), 0.01), d_loss), (torch.optim.Adam(G.parameters(), 0.02), g_loss)
    for step in range(steps):
        for optimizer, loss in pairs[: 1 if skip(step) else 2]:
            optimizer.zero_grad()
            loss(G, D, X, z=Z).backward()
            optimizer.step()
    return oracles.flat(p.detach() for p in (*G.parameters(), *D.parameters()))


def test_separate_losses_bases_keywords_and_a_skipped_turn():
    calls = []

    def g_loss(G, D, x, *, z, step=0):
        calls.append("G")
        return None if step % 2 else F.softplus(-D(G(z))).mean()

    def d_loss(G, D, x, *, z, step=0):
        calls.append("D")
        return losses.minimax(D(x), D(G(z).detach())) + losses.r1_penalty(lambda x, shift: D(x + shift), x, z)

    G, D = networks()
    game = curvgan.Game({"G": G, "D": D}, {"G": partial(g_loss, G, D), "D": partial(d_loss, G, D)})
    bases = {"D": torch.optim.RMSprop(D.parameters(), 0.01), "G": torch.optim.Adam(G.parameters(), 0.02)}
    optimizer = optim.Alternating(game, bases, steps={"D": 1})
    infos = [optimizer.step(X, z=Z, step=step) for step in range(4)]
    assert "".join(calls) == "DG" * 4
    assert [sorted(info.losses) for info in infos] == [["D", "G"], ["D"]] * 2
    assert error(oracles.weights(game), by_hand(*networks(), g_loss, d_loss, 4, lambda step: step % 2)) < 1e-12
    with pytest.raises(curvgan.CurvganError, match="only under Alternating"):
        optim.Consensus(game, bases).step(X, z=Z, step=1)


def test_bases_for_each_player_are_scheduled_stored_and_rolled_back():
    def make():
        game = gan(False)
        bases = {
            "G": torch.optim.Adam(game.parameters("G"), 0.02),
            "D": torch.optim.SGD(game.parameters("D"), 0.1, 0.9),
        }
        return optim.SGA(game, bases), bases

    (first, bases), (second, _) = make(), make()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(bases["D"], 0.5)
    first.step(X, Z), scheduler.step(), first.step(X, Z)
    with pytest.raises(curvgan.CurvganError, match="not finite"):
        first.step(X * torch.nan, Z)
    second.load_state_dict(through_a_file(first.state_dict()))
    oracles.shift(second.game.parameters(), oracles.weights(first.game) - oracles.weights(second.game))
    first.step(X, Z), second.step(X, Z)
    assert [group["lr"] for group in second.param_groups] == [0.02, 0.05]
    assert error(oracles.weights(second.game), oracles.weights(first.game)) < 1e-14
    assert len(bases["G"].state[first.game.parameters("G")[0]]) == 3


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_method_of_ones_own_is_stored_and_rolled_back():
    first, second = (Averaged(game := gan(), torch.optim.SGD(game.parameters(), 0.1)) for _ in range(2))
    first.step(X, Z)
    before = first.state_dict()
    first.param_groups[0]["lr"] = float("inf")
    with pytest.raises(curvgan.CurvganError, match="not finite"):
        first.step(X, Z)
    torch.testing.assert_close(first.memory, before["memory"], rtol=0, atol=0)
    second.load_state_dict(through_a_file(before))
    assert (first.steps, second.steps) == (1, 1)
    torch.testing.assert_close(second.memory, first.memory, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("message", "direction"),
    [
        ("is a NoneType", lambda self, point: None),
        ("must be flat and cover all players", lambda self, point: point.grad("G")),
        ("has dtype", lambda self, point: point.field().float()),
        ("Unknown player", lambda self, point: point.join({"E": 1})),
        ("over all players", lambda self, point: point.split(point.grad("G"))),
        ("has no method direction", optim.DirectionOptimizer.direction),
    ],
)
def test_a_slip_in_a_direction_is_named(message, direction):
    game = gan()
    with pytest.raises(curvgan.CurvganError, match=message):
        type("Own", (optim.DirectionOptimizer,), {"direction": direction})(
            game, torch.optim.SGD(game.parameters())
        ).step(X, Z)


@pytest.mark.parametrize(("message", "settings"), [("cannot store", {"f": print}), ("needs the name", {"state": 1})])
def test_a_setting_that_would_be_lost_is_refused(message, settings):
    with pytest.raises(curvgan.CurvganError, match=message):
        optim.DirectionOptimizer(game := gan(), torch.optim.SGD(game.parameters()), **settings)


@every_optimizer
def test_state_dict_hooks_fire_once(name):
    optimizer, seen = OPTIMIZERS[name](gan()), []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("before saving"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"inside": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["inside"])
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("after loading"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["before saving", "after loading"]


@pytest.mark.parametrize("zero_sum", [True, False])
@pytest.mark.parametrize("scope", [torch.enable_grad, curvgan.fast_double_backward])
def test_a_loss_that_is_already_computed(zero_sum, scope):
    game, batch = (games.zero_sum if zero_sum else games.general_sum)()
    with scope():
        loss = game.loss(*batch)
    with curvgan.linearize(loss, dict(zip("GD", games.modules(game), strict=True)), maximize=game.maximize) as point:
        assert error(point.jacobian().to_dense(), oracles.dense_jacobian(game, *batch)) < 1e-12


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ACGD", {"lr_max": 0.02, "lr_min": 0.01, "eps": 1e-3, "collect_info": True}),
        ("BCGD", {"lr_max": 0.2, "lr_min": 0.1}),
        ("BCGD", {"lr_max": 0.2, "lr_min": 0.1, "update_max": True}),
        ("BCGD", {"lr_max": 0.2, "lr_min": 0.1, "update_max": False}),
        ("GACGD", {"lr_x": 0.02, "lr_y": 0.01, "eps": 1e-3}),
    ],
)
def test_a_script_for_cgds_takes_the_same_steps(name, options):
    def script(package, state=None):
        (G, D), path = networks(), []
        tolerances = {"tol": 1e-13 if name == "GACGD" else 1e-26, "atol": 1e-40}
        optimizer = getattr(package, name)(G.parameters(), D.parameters(), **options, **tolerances)
        optimizer.load_state_dict(state or optimizer.state_dict())
        for step in range(6):
            optimizer.zero_grad()
            if name == "GACGD":
                optimizer.step(*losses.non_saturating(D(X), D(G(Z))).values())
            else:
                optimizer.step(loss=losses.minimax(D(X), D(G(Z))))
            if step == 2:
                optimizer.set_lr(0.03, 0.04)
            path.append(oracles.flat(p.detach() for p in (*G.parameters(), *D.parameters())))
        return torch.stack(path), optimizer

    with awkward.default_dtype(torch.float64):  # that package starts its solves in the default dtype
        (theirs, peer), (ours, optimizer) = script(pytest.importorskip("CGDs")), script(CGDs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)
    torch.testing.assert_close(script(CGDs, peer.state_dict())[0], script(CGDs, optimizer.state_dict())[0])
    if name != "GACGD" and "update_max" not in options:
        for key in ("grad_x", "grad_y", "hvp_x", "hvp_y", "cg_x", "cg_y"):
            assert optimizer.get_info()[key] == pytest.approx(peer.get_info()[key], rel=1e-8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["consensus", "acgd", "lookahead"])
def test_lightning_counts_steps_writes_checkpoints_and_resumes(name, tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.game = False, gan()
            self.G, self.D = games.modules(self.game)

        def configure_optimizers(self):
            return OPTIMIZERS[name](self.game, torch.optim.Adam)

        def training_step(self, batch, _):
            self.log("D", self.optimizers().step(*batch).losses["D"], batch_size=1)

    def fit(epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=tmp_path, accelerator="cpu", **quiet)
        trainer.fit(Module(), torch.utils.data.DataLoader([(X, Z)] * 2, batch_size=None), **options)
        return trainer

    trainer, plain = fit(2, ckpt_path=fit(1).checkpoint_callback.best_model_path), Module().configure_optimizers()
    for _ in range(4):
        plain.step(X, Z)
    assert trainer.global_step == 4
    assert torch.equal(oracles.weights(trainer.lightning_module.game), oracles.weights(plain.game))
