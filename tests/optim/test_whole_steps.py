"""``optimizer.compile()`` and ``curvgan.compile``. Most skip the code generator, and so take seconds."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import curvgan
from curvgan import losses, optim
from curvgan._kernels import disk_cache
from tests.helpers import awkward, games, oracles
from tests.helpers.methods import OPTIMIZERS, Averaged, everything
from tests.helpers.steps import assert_agree, both_ends, stateful, traces

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def own_method(game, base, rate):
    return Averaged(game, base(game.parameters(), rate), beta=0.1)


@pytest.mark.parametrize(
    ("make", "zero_sum", "generate"),
    [
        (OPTIMIZERS["consensus"], True, True),
        (OPTIMIZERS["acgd"], True, False),
        (OPTIMIZERS["alternating"], False, False),
        (own_method, False, False),
    ],
)
def test_ten_steps_agree_and_nothing_is_traced_again(make, zero_sum, generate, caplog):
    ends = []
    for compiled in (False, True):
        game, (real, z) = stateful(zero_sum)
        optimizer = make(game, partial(torch.optim.Adam, eps=1e-3), 1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if compiled:
            optimizer.compile(generate=generate, strict=True)
        for step in range(10):
            info = optimizer.step(torch.randn_like(real), z)
            scheduler.step()
            assert traces(caplog) == 0 or (compiled and step == 1)
            if step == 4:
                before = everything(game, optimizer)
                with pytest.raises(curvgan.CurvganError, match="not finite"):
                    optimizer.step(real * torch.nan, z)
                torch.testing.assert_close(everything(game, optimizer), before, rtol=0, atol=0)
                optimizer.load_state_dict(optimizer.state_dict())
        ends.append((everything(game, optimizer), info.losses, info.aux))
    assert curvgan.explain(optimizer).compiled_calls == 10
    assert_agree(*ends)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize("spectral", [False, True])
def test_generated_code_keeps_the_sign_of_a_conjugates_imaginary_part(spectral):
    """PyTorch notes that sign beside the memory. Complex numbers take the other of the two code generators."""
    G, D, z = nn.Linear(6, 6).double(), nn.Linear(6, 1).double(), torch.randn(5, 6, dtype=torch.complex128)

    def loss(x):
        fake = torch.fft.fft(G(x)).conj().imag if spectral else G(x)
        return D(fake * x).sin().sum()

    game, compiled = curvgan.Game({"G": G, "D": D}, loss, maximize="G"), curvgan.compile(loss, strict=True)
    for x in (z.imag, z.imag, z.conj().imag, z.conj().imag):
        assert_agree(*(oracles.grad(own(x), game.parameters()) for own in (compiled, loss)))
        point = game.linearize(x, backend="compiled")
        assert_agree(point.jacobian() @ point.field(), oracles.dense_jacobian(game, x) @ oracles.field(game, x))


@pytest.mark.parametrize("order", [(0, 0), (1, 0), (1,)])
def test_products_may_repeat_or_change_order_after_their_memory_was_planned(order):
    class Fickle(optim.DirectionOptimizer):
        def direction(self, point):
            xi, J = point.field(), [point.jacobian(), point.jacobian(off_diagonal=True).T]
            for place in self.order:
                xi = xi + 0.1 * (J[place] @ xi)
            return xi

    ends = []
    for compiled in (False, True):
        torch.manual_seed(0)
        game, batch = games.zero_sum()
        optimizer = Fickle(game, torch.optim.SGD(game.parameters(), 0.1))
        optimizer.compile(strict=True) if compiled else None
        for optimizer.order in ((0, 1), (0, 1), order, order):
            optimizer.step(*batch)
        ends.append(oracles.weights(game))
    assert curvgan.explain(optimizer).compiled_calls == 3
    assert_agree(*ends)


def test_a_method_may_write_into_every_vector_that_it_is_given():
    class Wasteful(optim.DirectionOptimizer):
        def direction(self, point):
            vectors = [point.field().mul_(2) for _ in range(3)]
            own = [point.grad("G", wrt).mul_(3) for wrt in ("G", "G", "D", "D")]
            return sum(vectors) + point.join({"G": own[0] + own[1], "D": own[2] + own[3]})

    def make():
        game, batch = games.general_sum()
        return Wasteful(game, torch.optim.SGD(game.parameters(), 0.01)), batch, id

    assert_agree(*both_ends(make))


def test_two_players_may_share_one_loss():
    def make():
        x, y, z = (torch.randn(3).double().requires_grad_() for _ in "xyz")
        loss = lambda: dict.fromkeys("xy", (x * y * z).sin().sum()) | {"z": (x * z).cos().sum()}  # noqa: E731
        game = curvgan.Game({"x": x, "y": y, "z": z}, loss)
        return optim.SGA(game, torch.optim.SGD(game.parameters(), 0.1)), (), id

    assert_agree(*both_ends(make))


@pytest.mark.parametrize("several", [False, True])
def test_a_solve_is_compiled_with_its_arithmetic(several):
    def make():
        game, batch = games.zero_sum()
        batch = [curvgan.Microbatches([batch, [-part for part in batch]])] if several else batch
        return optim.ACGD(game, lr=0.02, rtol=1e-8), batch, id

    assert_agree(*both_ends(make, steps=3, generate=not several))


def test_an_iteration_adds_no_eager_arithmetic():
    class Names(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Watched(optim.CGD):
        def direction(self, point):
            with Names():
                return super().direction(point)

    x, y = (torch.randn(9).double().requires_grad_() for _ in "xy")
    optimizer, seen = Watched(curvgan.Game({"x": x, "y": y}, lambda: (x * x * y).sum(), maximize="y"), lr=0.2), []
    optimizer.compile(strict=True)
    for _ in range(3):
        seen.clear()
        info = optimizer.step()
    assert info.iterations > 1
    assert {"addcmul", "matmul", "where", "sqrt"}.isdisjoint(seen)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_failed_step_takes_back_all_that_its_trace_wrote(steps):
    G, D, outsider = nn.Linear(3, 3), nn.Linear(3, 1), nn.BatchNorm1d(3)
    D.table = torch.zeros(3, 3)

    def loss(z):
        D.table += 1
        return D(outsider(G(z)) @ D.table).sin().mean()

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    optimizer = optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.01))
    optimizer.compile(generate=False, strict=True)
    for _ in range(steps):
        optimizer.step(torch.randn(5, 3))
    before = copy.deepcopy(outsider.state_dict())
    with pytest.raises(curvgan.CurvganError, match="not finite"):
        optimizer.step(torch.full((5, 3), torch.nan))
    assert D.table.unique().tolist() == [steps]
    torch.testing.assert_close(outsider.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_failed_step_takes_back_the_draws_of_every_generator(steps):
    G, D, generator = nn.Linear(3, 3), nn.Linear(3, 1), torch.Generator()

    def loss(z):
        noise = G(z).detach().clone().normal_(generator=generator)
        return D(G(z + np.random.rand()) + noise).sin().mean()

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    optimizer = optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.01))
    optimizer.compile(generate=False, strict=True)
    for _ in range(steps):
        optimizer.step(torch.randn(5, 3))
    before = generator.get_state().tolist(), np.random.get_state()[2]
    with pytest.raises(curvgan.CurvganError, match="not finite"):
        optimizer.step(torch.full((5, 3), torch.nan))
    assert (generator.get_state().tolist(), np.random.get_state()[2]) == before


def test_what_a_game_refuses_is_refused_at_every_compiled_step():
    G, D, z = nn.Linear(3, 3), nn.Linear(3, 1), torch.randn(5, 3)

    def loss():
        (fake := G(z) * 1).data.clamp_(0, 1)
        return D(fake).sin().mean()

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    optimizer = optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.01))
    optimizer.compile(generate=False)
    for _ in range(4):
        with pytest.raises(curvgan.CurvganError, match=r"through \.data"):
            optimizer.step()


def test_a_backend_that_was_chosen_for_what_cannot_be_compiled_stays_in_use():
    ends = []
    for compiled in (False, True):
        game = awkward.build("once_differentiable Function", "finite-difference")
        optimizer = optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.01), gamma=0.1)
        optimizer.compile(generate=False) if compiled else None
        optimizer.step(), optimizer.step()
        ends.append(oracles.weights(game))
    assert_agree(*ends)


def test_losses_that_await_their_backward_passes_keep_their_own_memory():
    D = nn.Sequential(nn.Linear(3, 20), nn.Softplus(), nn.Linear(20, 1)).double()
    plain, batches = partial(losses.r1_penalty, D), torch.randn(3, 9, 3).double()
    compiled, parameters = curvgan.compile(plain, strict=True), list(D.parameters())[:-1]
    compiled(batches[0]).backward()
    for _ in range(2):
        for value, x in zip([compiled(x) for x in batches], batches, strict=True):
            for _ in range(2):
                found = torch.autograd.grad(value, parameters, retain_graph=True)
                assert_agree(found, torch.autograd.grad(plain(x), parameters))


def with_state(state, D, x):
    scores = D(x * state["scale"])
    return scores.sin() if state["flag"] else scores.cos()


def swap_a_parameter(state, D):
    D[0].bias = nn.Parameter(D[0].bias.detach() + 1)


# What the loss does with D, what changes between calls, and a word of the obstacle if there is one.
STALE = {
    "flag": (with_state, lambda state, D: state.update(flag=not state["flag"]), None),
    "annealed number": (with_state, lambda state, D: state.update(scale=state["scale"] * 0.9), None),
    "mode": (with_state, lambda state, D: D.train(not D.training), None),
    "swapped parameter": (with_state, swap_a_parameter, None),
    "captured tensor": (with_state, lambda state, D: state.update(scale=torch.rand(()).double()), None),
    "python's generator": (lambda state, D, x: D(x * random.random()), None, None),
    "numpy's generator": (lambda state, D, x: D(x + torch.from_numpy(np.random.randn(3))), None, None),
    "branch": (lambda state, D, x: D(x) if x.sum() > 0 else -D(x), None, "needs a tensor's values"),
    "logged number": (lambda state, D, x: (y := D(x), state.update(last=y.mean().item()))[0], None, "(item)"),
    "custom Function": (lambda state, D, x: awkward.Cube.apply(D(x)), None, None),
    "root of zero": (lambda state, D, x: D(x) * (x * state["scale"]).norm(dim=1).sum(), lambda state, D: state.update(scale=torch.randint(2, ()).double()), None),
}  # fmt: skip


@pytest.mark.parametrize("name", STALE)
@pytest.mark.parametrize("whole_step", [True, False])
def test_nothing_goes_stale(name, whole_step):
    score, change, cause = STALE[name]
    results = []
    for compiled in (False, True):
        awkward.seed(0)
        G, D = nn.Linear(3, 3).double(), nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh()).double()
        state = {"flag": True, "scale": torch.ones(()).double() if "tensor" in name or "root" in name else 1.0}

        def loss(z, G=G, D=D, state=state):
            scores = score(state, D, fake := G(z))
            return scores.mean() + (
                0 if whole_step else torch.autograd.grad(scores.sin().sum(), fake, create_graph=True)[0].square().sum()
            )

        game, options = curvgan.Game({"G": G, "D": D}, loss, maximize="G"), {"generate": False, "strict": not cause}
        optimizer, seen = optim.Consensus(game, torch.optim.SGD([*game.parameters()], 0.1), gamma=0.1), []
        optimizer.compile(**options) if compiled else None
        penalised = curvgan.compile(loss, **options) if compiled else curvgan.fast_double_backward()(loss)
        for _ in range(6):
            z, optimizer.param_groups[0]["params"] = torch.randn(5, 3).double(), game.parameters()
            seen.append(optimizer.step(z).losses if whole_step else oracles.grad(penalised(z), game.parameters()))
            change and change(state, D)
        results.append((seen, oracles.snapshot(G, D)))
    assert_agree(*results)
    report = curvgan.explain(optimizer if whole_step else penalised)
    assert report.compiled_calls >= 3
    assert cause is None or cause in report.obstacles[0].cause


def critic_loss(D, real, fake):
    penalty = losses.r1_penalty(D, real) + losses.wgan_gp_penalty(D, real, fake)
    return F.softplus((scores := D(fake)) - D(real)).mean() + penalty, scores


@pytest.mark.parametrize("generate", [False, True])
def test_a_penalised_loss_trains_as_the_plain_one_does(generate, caplog):
    ends = []
    for compiled in (False, True):
        game, (real, _) = stateful()
        D = games.modules(game)[1]
        loss = partial(critic_loss, D)
        loss, optimizer = (
            curvgan.compile(loss, generate=generate, strict=True) if compiled else loss,
            torch.optim.Adam(D.parameters(), eps=1e-3),
        )
        for step in range(4):
            optimizer.zero_grad()
            value, scores = loss(real, torch.randn_like(real))
            (2 * value).backward()
            optimizer.step()
            assert traces(caplog) == 0 or step < 2
        ends.append((value, scores, oracles.snapshot(D)))
    assert curvgan.explain(loss).compiled_calls == 3
    assert_agree(*ends)


def test_a_compiled_loss_keeps_autograds_checks_and_works_in_a_game():
    game, batch = games.zero_sum()
    plain, loss = copy.copy(game), curvgan.compile(game.loss, generate=False)
    for _ in range(2):  # while it runs eagerly, and once it is traced
        freed, stale = loss(*batch), loss(*batch)
        freed.backward()
        with pytest.raises(RuntimeError, match="second time"):
            freed.backward()
        batch[1].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
    with torch.no_grad():
        assert_agree(loss(*batch), plain.loss(*batch))
    assert_agree(game.replace(loss=loss).linearize(*batch).jacobian().to_dense(), oracles.dense_jacobian(plain, *batch))


def test_another_process_reuses_the_code_of_the_same_loss_only(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk_cache, "cache_folder", lambda: tmp_path)
    x = torch.randn(5).double().requires_grad_()
    for power, is_new in ((3, True), (3, False), (4, True)):
        loss = curvgan.compile(lambda x, power=power: (x**power).sum() + torch.rand(()))
        for _ in range(2):
            assert_agree(oracles.grad(loss(x), [x]), power * x ** (power - 1))
        assert bool(traces(caplog)) == is_new


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:There is a performance drop")
@pytest.mark.parametrize(
    "name",
    [
        name if name in awkward.SAMPLE else pytest.param(name, marks=pytest.mark.full)
        for name, case in awkward.CASES.items()
        if "fast" not in case.refused_by
    ],
)
def test_awkward_games(name):
    ends = []
    for compiled in (False, True):
        game = awkward.build(name)
        optimizer = optim.Consensus(game, torch.optim.SGD(game.parameters(), 1e-3), gamma=1e-3)
        optimizer.compile(generate=False, strict=name not in awkward.PARTLY_EAGER) if compiled else None
        for _ in range(4):
            optimizer.step()
        ends.append((oracles.weights(game), oracles.snapshot(*games.modules(game))))
    report = curvgan.explain(optimizer)
    assert report.compiled_calls
    assert bool(report.obstacles) == (name in awkward.PARTLY_EAGER)
    torch.testing.assert_close(*ends, rtol=1e-10, atol=1e-12)


WRITES = {
    "assigned data": lambda D, new: setattr(D.u, "data", new),
    "set_": lambda D, new: D.u.set_(new),
    "copied into data": lambda D, new: D.u.data.copy_(new),
    "a slice of data": lambda D, new: D.u.data[1:].add_(new[1:]),
    "a detached view": lambda D, new: D.u.detach().lerp_(new, 0.5),
    "out": lambda D, new: torch.neg(new, out=D.u),
    "transposed in place": lambda D, new: D.square.t_(),
    "a new buffer": lambda D, new: setattr(D, "u", new),
    "a clipped weight": lambda D, new: D.bias.data.clamp_(-0.01, 0.01),
    "an assigned weight": lambda D, new: setattr(D.bias, "data", new),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("generate", [False, True])
def test_what_a_loss_writes_lasts_until_its_next_call(name, generate):
    ends = []
    for compiled in (False, True):
        torch.manual_seed(0)
        D, x = nn.Linear(3, 3).double(), torch.randn(4, 3).double()
        D.register_buffer("u", torch.randn(3).double())
        D.register_buffer("square", torch.randn(3, 3).double())

        def loss(D=D, x=x):
            WRITES[name](D, (D.weight.detach() @ D.u).sin())
            return (D(x) @ (D.square @ D.u)).square().sum()

        run, base = curvgan.compile(loss, generate=generate) if compiled else loss, torch.optim.SGD(D.parameters(), 0.1)
        for _ in range(4):
            base.zero_grad()
            run().backward()
            base.step()
        ends.append(D.state_dict())
    assert curvgan.explain(run).compiled_calls >= 2
    assert_agree(*ends)
