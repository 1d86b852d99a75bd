"""A module that is compiled in place, under a trainer that stays eager. The plain module is the judge.

Each trainer takes ``wrap``, which compiles or does nothing, and yields all that it sees in one step after another.
"""

import copy
import io
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import curvgan
from curvgan import optim
from curvgan._compiler.autograd import backward
from curvgan._compiler.passes import convolutions
from tests.helpers import awkward, compiling, games, oracles
from tests.helpers.trainers import STEPS, assert_as_plain, descend, points, rehearsals, slope_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
TRAINERS = {}


def trainer(run):
    TRAINERS[run.__name__] = run
    return run


def critic(*middle):
    first, last = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 3, 3, 2)
    return nn.Sequential(
        first, *(middle or [nn.LeakyReLU(0.2, True)]), last, nn.Softplus(), nn.Flatten(), nn.Linear(12, 1)
    )


def mlp(inputs=2, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, outputs))


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = mlp(2, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        features = self.body(x).tanh()
        return {"left": self.left(features), "right": self.right(features), "features": features}


def images():
    return torch.randn(3, 2, 5, 5, requires_grad=True)


def r1_steps(D, *modules):
    while True:
        score, fake = D(real := images()), images().detach()
        slope = slope_of(score, real)
        (F.softplus(-score).mean() + F.softplus(D(fake)).mean() + slope.square().sum()).backward()
        yield score, slope, slope.stride(), real.grad, descend(*(modules or [D]))


@trainer
def r1_with_batch_norm(wrap):
    return r1_steps(wrap(critic(nn.BatchNorm2d(4), nn.ReLU())))


@trainer
def r1_in_channels_last_with_hook_style_norms(wrap):
    D = critic(nn.utils.weight_norm(nn.Conv2d(4, 4, 1)), nn.ELU(), nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)))
    D[0].to(memory_format=torch.channels_last)
    return r1_steps(wrap(D))


@trainer
def r1_with_every_kind_of_instance_norm(wrap):
    norms = nn.InstanceNorm2d(4), nn.ReLU(True), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    return r1_steps(wrap(critic(*norms, nn.Tanh(), nn.InstanceNorm2d(4, affine=True))))


@trainer
def three_backward_calls(wrap):
    D = wrap(critic())
    while True:
        F.softplus(-(score := D(real := images()))).mean().backward(retain_graph=True)
        slope_of(score, real).square().sum().backward()
        F.softplus(D(images().detach())).mean().backward()
        yield real.grad, descend(D)


@trainer
def alternating_turns_with_toggled_flags_and_a_lazy_penalty(wrap):
    G, D = wrap(mlp(2, 2)), wrap(mlp())
    for step in range(STEPS):
        G.requires_grad_(False), D.requires_grad_(True)
        score = D(real := points())
        loss = D(G(torch.randn(6, 2))).mean() - score.mean()
        (loss + slope_of(score, real).square().sum() if step % 3 == 0 else loss).backward()
        seen = descend(G, D)
        G.requires_grad_(True), D.requires_grad_(False)
        D(G(torch.randn(6, 2))).mean().backward()
        yield seen, descend(G, D)


@trainer
def a_path_length_through_two_networks(wrap):
    mapping, synthesis = wrap(mlp(2, 3)), wrap(mlp(3, 4))
    while True:
        made = synthesis(styles := mapping(torch.randn(6, 2)))
        slope_of(made * torch.randn_like(made), styles).norm(dim=1).sub(0.3).square().mean().backward()
        yield descend(mapping, synthesis)


@trainer
def mixed_products_with_named_inputs(wrap):
    G, D = wrap(mlp(2, 2)), wrap(mlp())
    while True:
        loss = F.softplus(D(G(torch.randn(6, 2)))).mean()
        slopes = grad(loss, list(D.parameters()), create_graph=True)
        vectors = [[torch.randn_like(slope) for slope in slopes] for _ in range(3)]
        products = [grad(slopes, list(G.parameters()), vector, retain_graph=True) for vector in vectors]
        torch.autograd.backward(slopes, vectors[0], inputs=[G[0].weight, D[2].bias])
        yield products, descend(G, D)


@trainer
def a_penalty_through_pieces(wrap):
    first, second = wrap(mlp(2, 3)), wrap(mlp(3, 1))
    while True:
        score = second(first(x := points()).sin())
        (score.square().mean() + slope_of(score.sigmoid(), x).square().sum()).backward()
        yield x.grad, descend(first, second)


@trainer
def a_physics_informed_loss_on_third_derivatives(wrap):
    net = wrap(mlp(2, 2))
    while True:
        u, v = net(x := points()).unbind(1)
        du, dv = slope_of(u, x), slope_of(v, x)
        u_xx, u_yy = slope_of(du[:, 0], x)[:, 0], slope_of(du[:, 1], x)[:, 1]
        (u * dv[:, 0] + u_xx + u_yy + slope_of(u_xx * v, x)[:, 1]).square().mean().backward()
        yield x.grad, descend(net)


@trainer
def equal_gradients_in_space_and_time(wrap):
    net = wrap(mlp())
    while True:
        x, t = (torch.rand(6, 1, requires_grad=True) for _ in range(2))
        u = net(torch.cat([x, t], 1))
        u_t, u_x, weighted = slope_of(u, t), slope_of(u, x), slope_of(u * x.detach(), t)
        (u_t + u * u_x - slope_of(u_x * u_t, x) + weighted).square().mean().backward()
        yield x.grad, t.grad, descend(net)


@trainer
def features_that_are_hooked_differentiated_and_dropped(wrap):
    D = wrap(WithFeatures())
    while True:
        found = D(x := points())
        found["features"].register_hook(lambda gradient: 2 * gradient)
        inner, outer = grad(found["left"].sum(), [found["features"], x], create_graph=True)
        (inner.square().sum() + outer.square().sum() + D(x)["right"].sum()).backward()
        yield x.grad, descend(D)


@trainer
def a_pass_frees_only_what_it_crosses(wrap):
    D = wrap(WithFeatures())
    while True:
        left, right, _ = D(points()).values()
        own = grad(left.sum(), D.left.weight)
        right.sum().backward(retain_graph=True)
        right.sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            right.sum().backward()
        yield own, D.body[0].weight.grad.clone()
        D.zero_grad()


@trainer
def a_seed_and_a_slope_that_are_overwritten(wrap):
    D = wrap(mlp())
    while True:
        (slope,) = grad(D(x := points()), x, torch.randn(6, 1), create_graph=True)
        slope.mul_(3).square().sum().backward()
        yield descend(D)


@trainer
def a_weight_that_changes_too_early_is_refused(wrap):
    D = wrap(mlp())
    while True:
        penalty = slope_of(D(x := points()), x).square().sum()
        penalty.backward(retain_graph=True)
        with torch.no_grad():
            D[2].weight.mul_(1.01)
        seen = descend(D)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            penalty.backward()
        D.zero_grad()
        yield seen


@trainer
def a_checkpoint_around_the_network(wrap):
    D = wrap(critic(nn.Dropout(), nn.Tanh()))
    return r1_steps(lambda x: checkpoint(lambda x: D(x.sin()).cos(), x, use_reentrant=False), D)


@trainer
def checkpoints_inside_the_network(wrap):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for part in (self[:2], self[2:4]):
                x = checkpoint(part, x, use_reentrant=False)
            return self[4:](x)

        def __getitem__(self, part):
            return nn.Sequential(*list(self)[part])

    return r1_steps(wrap(Checkpointed(*critic())))


@trainer
def a_reentrant_checkpoint(wrap):
    D = wrap(critic())
    while True:
        checkpoint(D, images(), use_reentrant=True).square().sum().backward()
        yield descend(D)


@trainer
def inside_fast_double_backward(wrap):
    D = wrap(critic(nn.InstanceNorm2d(4, affine=True), nn.Tanh()))
    return r1_steps(curvgan.fast_double_backward()(lambda x: D(x)), D)


@trainer
def inside_a_compiled_step(wrap):
    D = wrap(critic())
    steps = r1_steps(D)
    step = wrap(lambda: next(steps))
    while True:
        yield step()


@trainer
def a_part_that_is_called_alone(wrap):
    D = wrap(WithFeatures())
    while True:
        slope_of(D.body(x := points()), x).square().sum().backward()
        yield descend(D)


@pytest.mark.parametrize("generate", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_gets_the_plain_results_from_compiled_code(name, generate):
    reports, eager_runs = assert_as_plain(TRAINERS[name], generate=generate, strict=True)
    assert all(report.compiled_calls >= STEPS - 3 for report in reports)
    assert not eager_runs


@pytest.mark.cuda
@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_gets_the_plain_results_on_a_gpu(name):
    # The plain run has CUDA's weight norm, which takes its root in float32.
    rtol = 1e-5 if TRAINERS[name] is r1_in_channels_last_with_hook_style_norms else 1e-10
    with torch.device("cuda"):
        reports, _ = assert_as_plain(TRAINERS[name], rtol, strict=True)
    assert all(report.compiled_calls for report in reports)


@pytest.mark.slow
def test_pytorchs_generator_hands_values_from_one_derivative_to_the_next(monkeypatch):
    compiling.as_on_a_gpu(monkeypatch)
    [report, _], eager_runs = assert_as_plain(a_penalty_through_pieces, strict=True)
    assert report.compiled_calls
    assert not eager_runs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("generate", [False, True])
def test_random_derivatives_in_a_changing_order(seed, generate, monkeypatch):
    monkeypatch.setattr(backward, "MOST_EXTENSIONS", 2 + seed % 3)

    def run(wrap):
        D, stream = wrap(WithFeatures()), random.Random(seed)
        while True:
            choices = random.Random(seed * 10 + stream.randrange(2))
            found = D(x := points())
            values, targets, seen = list(found.values()), [x, D.body[2].weight, found["features"]], []
            for _ in range(5):
                head = sum(
                    (value.sin() if choices.random() < 0.5 else value).sum() for value in choices.sample(values, 2)
                )
                options = {"create_graph": choices.random() < 0.7, "retain_graph": True, "materialize_grads": True}
                seen += (slopes := grad(head, choices.sample(targets, 2), **options))
                values += [slope for slope in slopes if slope.grad_fn is not None]
            del found, targets
            sum(value.square().mean() for value in values[-3:]).backward()
            yield [value.detach() for value in seen], D.body[0].weight.grad.clone()
            D.zero_grad()

    [report], _ = assert_as_plain(run, generate=generate)
    assert report.compiled_calls


def test_batched_derivatives_of_a_derivative():
    def run(wrap):
        D = wrap(mlp())
        while True:
            hessian = torch.autograd.functional.hessian(lambda x: D(x).square().sum(), points(), True, vectorize=True)
            hessian.square().sum().backward()
            yield hessian, descend(D)

    assert assert_as_plain(run, generate=False)[0][0].compiled_calls


def test_a_checkpoint_that_writes_is_repeated_as_pytorch_repeats_it():
    def run(wrap):
        D = wrap(critic(nn.BatchNorm2d(4), nn.utils.spectral_norm(nn.Conv2d(4, 4, 1))))
        return r1_steps(lambda x: checkpoint(D, x, use_reentrant=False), D)

    [report], _ = assert_as_plain(run, generate=False)
    assert "checkpoint that changes a tensor" in report.obstacles[0].cause


@pytest.fixture
def solved(monkeypatch):
    """The convolutions that a trace has run."""
    problems, solve = [], convolutions.solve
    monkeypatch.setattr(convolutions, "solve", lambda p, *args: problems.append(p) or solve(p, *args))
    return problems


@pytest.mark.parametrize(("middle", "count"), [(nn.LeakyReLU(0.2), 4), (nn.Tanh(), 6)])
def test_a_penalty_outside_repeats_no_work(middle, count, solved):
    """The layer in the middle needs four convolutions if sweeps are shared, and else six."""
    D = nn.Sequential(nn.Conv2d(2, 4, 1), middle, nn.Conv2d(4, 4, 3), middle, nn.Flatten(), nn.Linear(36, 1))
    curvgan.compile(D, generate=False, strict=True)
    for _ in range(3):
        solved.clear()
        score = D(x := images())
        (F.softplus(score).mean() + slope_of(score, x).square().sum()).backward()
    assert sum(problem.weight[2:] == (3, 3) for problem in solved) == count


def test_a_seed_with_a_history_costs_no_second_sweep(solved):
    D = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(36, 2))
    curvgan.compile(D, generate=False, strict=True)
    for _ in range(3):
        solved.clear()
        slope_of(D(x := images()).sigmoid(), x).square().sum().backward()
    assert sum(problem.weight[2:] == (3, 3) for problem in solved) == 6


def test_a_step_that_calls_its_critic_twice_compiles_once():
    D = curvgan.compile(mlp(), generate=False)
    with compiling.built_plans() as plans:
        for _ in range(3):
            sum(slope_of(D(x), x).square().sum() for x in (points(), points())).backward()
    assert len(plans) == 1


def test_the_module_stays_what_it_was():
    D = critic(nn.BatchNorm2d(4))
    plain, seen = copy.deepcopy(D), []
    D.note, D[0].hook = "kept", D.register_forward_hook(lambda module, _, y: seen.append(module) or 2 * y)
    assert curvgan.compile(D, generate=False) is D
    assert (type(D), D.note, repr(D), [*D.state_dict()]) == (nn.Sequential, "kept", repr(plain), [*plain.state_dict()])
    for change in (nn.Module.train, nn.Module.eval, lambda module: module.to(torch.float64)):
        x = images().to(change(plain)[0].weight.dtype)
        for _ in range(3):
            torch.testing.assert_close(change(D)(x), 2 * plain(x))
    assert seen == [D] * 9
    assert curvgan.explain(curvgan.compile(D, generate=False)).compiled_calls == 6


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)  # a whole module, which this test has just saved


def replica(module):
    """As ``DataParallel`` makes one."""
    twin = module._replicate_for_data_parallel()
    twin._modules = copy.deepcopy(module._modules)
    return twin


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, replica])
def test_a_copy_runs_compiled_on_its_own_weights(duplicate):
    D, x = curvgan.compile(mlp(), generate=False), points()
    before = [D(x).detach() for _ in range(3)][-1]
    twin = duplicate(D)
    nn.init.zeros_(twin[4].weight)
    for _ in range(3):
        torch.testing.assert_close(twin(x), twin[4].bias.expand(6, 1))
    torch.testing.assert_close(D(x), before)
    assert curvgan.explain(twin).compiled_calls >= 2


def test_a_pickle_names_one_class_of_ours_with_two_options():
    """Users' files hold these, so they are a stored format."""
    stored = b"ccurvgan._compiler.modules\nModuleCall\n(I00\nI01\ntR."
    options = pickle.loads(stored).compiler.options
    assert (options.generate, options.strict) == (False, True)
    assert pickle.dumps(curvgan.compile(mlp()), 0).count(b"curvgan") == 1


def test_a_dropped_module_and_a_finished_step_are_freed_at_once():
    D = curvgan.compile(mlp(), generate=False)
    for _ in range(3):
        data = torch.randn(6, 2)
        (loss := slope_of(D(x := data.requires_grad_() + 0), x).square().sum()).backward()
    alive = [weakref.ref(own) for own in (D, D[0].weight, data, x)]
    del D, data, x, loss
    assert [own() for own in alive] == [None] * 4


def test_autocast_gives_the_plain_dtypes_and_nearly_the_plain_gradients():
    D = critic()
    plain, x = copy.deepcopy(D), images()
    curvgan.compile(D, generate=False, strict=True)
    for module in (plain, D, D, D):
        module.zero_grad()
        with torch.autocast("cpu"):
            score = module(x)
        (score.float().mean() + slope_of(score, x).square().sum()).backward()
        assert score.dtype == torch.bfloat16
        assert oracles.error(module[0].weight.grad, plain[0].weight.grad) < 0.05
    assert curvgan.explain(D).compiled_calls == 2


@pytest.mark.parametrize("compiles_the_step", [False, True])
def test_a_compiled_network_stays_compiled_in_a_game(compiles_the_step):
    ends = []
    for wrap in (lambda module: module, lambda module: curvgan.compile(module, generate=False)):
        torch.manual_seed(0)
        G, D = (wrap(net.double()) for net in (mlp(2, 2), nn.Sequential(mlp(2, 3), nn.BatchNorm1d(3), mlp(3))))
        game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.minimax(D(x), D(G(z))), maximize="G")  # noqa: B023
        optimizer = optim.ACGD(game, lr=1e-2, rtol=1e-13)
        if compiles_the_step and ends:
            optimizer.compile(generate=False)
        for _ in range(5):
            with rehearsals() as eager_runs:
                optimizer.step(*torch.randn(2, 6, 2).double())
        ends.append((oracles.weights(game), D.state_dict()))
    torch.testing.assert_close(*ends, rtol=1e-9, atol=1e-11)
    assert not eager_runs
    assert min(curvgan.explain(net).compiled_calls for net in (G, D)) >= 3


def test_a_game_cures_the_saturated_sigmoid_of_a_compiled_critic():
    G, D = nn.Linear(2, 2), curvgan.compile(nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), generate=False)
    z, vector = torch.randn(6, 2), [torch.ones_like(p) for p in D.parameters()]
    for bias in (0, 0, 0, 0, 40):
        nn.init.constant_(D[0].bias, bias)
        product = curvgan.mixed_hvp(lambda: torch.log(1 - D(G(z))).mean(), G, D, vector)
    expected = curvgan.mixed_hvp(lambda: F.logsigmoid(-D[0](G(z))).mean(), G, D, vector)
    torch.testing.assert_close(product, expected)
    assert curvgan.explain(D).compiled_calls


def test_a_profile_sees_the_layers_of_a_compiled_network():
    G, D, z = mlp(2, 2), curvgan.compile(mlp(), generate=False), torch.randn(6, 2)
    curvgan.profile(curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).square().mean(), maximize="G"), repeats=1)
    assert curvgan.explain(D).compiled_calls == 0


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # of vmap, in the plain run too
@pytest.mark.parametrize(
    "name",
    [
        name if name in awkward.SAMPLE else pytest.param(name, marks=pytest.mark.full)
        for name, case in awkward.CASES.items()
        if "fast" not in case.refused_by and name != "bare parameters held by the closure"  # which has no module
    ],
)
def test_awkward_models(name):
    ends = []
    for compiled in (False, True):
        game = awkward.build(name)
        for module in games.modules(game) if compiled else ():
            curvgan.compile(module, generate=False)
        optimizer = optim.Consensus(game, torch.optim.SGD(game.parameters(), 1e-3), gamma=1e-3)
        for _ in range(5):
            optimizer.step()
        ends.append((oracles.weights(game), oracles.snapshot(*games.modules(game))))
    torch.testing.assert_close(*ends, rtol=1e-10, atol=1e-12)
    assert name in awkward.PARTLY_EAGER or any(curvgan.explain(own).compiled_calls for own in games.modules(game))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own
@pytest.mark.parametrize(
    "middle", [nn.Tanh(), awkward.Apply(awkward.applying(awkward.Cube))], ids=["plain", "custom Function"]
)
def test_torch_compile_finds_the_backend(middle):
    def run(wrap):
        D = critic(middle)
        is_plain = wrap(len) is len
        return r1_steps(D if is_plain else torch.compile(D, backend="curvgan", options={"generate": False}), D)

    torch.compiler.reset()
    with compiling.built_plans() as plans:
        assert_as_plain(run)
    assert plans or isinstance(middle, awkward.Apply)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_resumes_compiled_networks(tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")

    class GAN(lightning.LightningModule):
        def __init__(self, wrap):
            super().__init__()
            self.automatic_optimization = False
            self.G, self.D = wrap(mlp(2, 2).double()), wrap(mlp().double())  # or resuming rounds to float32

        def configure_optimizers(self):
            return [torch.optim.Adam(network.parameters(), 0.01) for network in (self.G, self.D)]

        def training_step(self, batch, _):
            def critics_loss():
                score = self.D(real := batch[0].clone().requires_grad_())
                return (self.D(self.G(batch[1])) - score).tanh().mean() + slope_of(score, real).square().mean()

            losses = lambda: -self.D(self.G(batch[1])).mean(), critics_loss
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def validation_step(self, batch, _):
            self.log("score", self.D(batch[0]).mean(), batch_size=1)

    def fit(wrap, epochs, checkpoint_path=None):
        torch.manual_seed(0)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=tmp_path, precision="64-true", **quiet)
        batches = torch.utils.data.DataLoader(torch.randn(5, 2, 6, 2).double(), batch_size=None)
        trainer.fit(GAN(wrap), batches, batches, ckpt_path=checkpoint_path)
        return trainer

    def compiled(network):
        return curvgan.compile(network, generate=False)

    plain = fit(lambda network: network, 2)
    ours = fit(compiled, 2, fit(compiled, 1).checkpoint_callback.best_model_path)
    ends = [(trainer.lightning_module.state_dict(), trainer.callback_metrics) for trainer in (ours, plain)]
    torch.testing.assert_close(*ends, rtol=1e-10, atol=1e-12)
    assert curvgan.explain(ours.lightning_module.D).compiled_calls >= 10


def test_other_tools_still_take_a_compiled_module():
    D, x = curvgan.compile(mlp(), generate=False), torch.randn(6, 2)
    expected, outer = D(x), nn.Sequential(D)
    tools = torch.jit._script.script, torch.fx.symbolic_trace, torch.vmap, lambda module: awkward.jit_trace(module, x)
    for tool in (*tools, lambda module: torch.compile(module, backend="eager")):
        torch.testing.assert_close(tool(outer)(x), expected)


def test_a_class_is_refused():
    with pytest.raises(curvgan.CurvganError, match=r"not its class. Pass WithFeatures\(...\)"):
        curvgan.compile(WithFeatures)


def test_a_penalty_computes_no_gradient_for_the_weights_that_a_hook_keeps():
    D = nn.Sequential(*(nn.utils.spectral_norm(nn.Linear(3, 3)) for _ in range(2)))
    compiled = curvgan.compile(copy.deepcopy(D), generate=False)
    counts = []
    for network in (D, compiled):
        for _ in range(3):
            score = network(x := torch.ones(5, 3, requires_grad=True)).sum()
            with FlopCounterMode(display=False) as counter:
                (slope,) = torch.autograd.grad(score, x, create_graph=True)
            slope.square().sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
