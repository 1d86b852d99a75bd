"""A compiled function gives what the plain one gives: values, gradients, writes, shared memory, draws and errors.

Each program takes ``wrap``, which compiles or does nothing, and returns all that it saw. The plain run is the judge.
"""

import copy
import functools
import gc
import pickle
import random
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

import curvgan
from tests.helpers import awkward, compiling

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
CALLS = 5
Program = namedtuple("Program", "run obstacle")
PROGRAMS = {}


def program(obstacle=None):
    """``obstacle`` is part of the cause that must be reported. Without one the program runs under ``strict``."""

    def register(run):
        PROGRAMS[run.__name__] = Program(run, obstacle)
        return run

    return register


def net(*middle):
    return nn.Sequential(nn.Linear(3, 4), *(middle or [nn.Tanh()]), nn.Linear(4, 1))


def normed():
    return net(nn.BatchNorm1d(4), nn.Tanh())


def batch():
    return torch.randn(6, 3)


def state_of(module):
    return copy.deepcopy([{name: p.grad for name, p in module.named_parameters()}, module.state_dict()])


def train(module, step, between=lambda call: None):
    """``step`` returns a loss, or a tuple that starts with one."""
    seen = []
    for call in range(CALLS):
        between(call)
        module.zero_grad()
        results = step(batch())
        results = results if isinstance(results, tuple) else (results,)
        results[0].backward()
        seen.append([*(r.detach().clone() if isinstance(r, torch.Tensor) else r for r in results), state_of(module)])
    return seen


def slope_of(score, x):
    return torch.autograd.grad(score.sum(), x, create_graph=True)[0]


def raised(action):
    try:
        action()
    except Exception as error:
        return [ord(letter) for letter in type(error).__name__]
    return []


# Python that changes between calls.


@program()
def a_hook_added_late_and_a_forward_replaced(wrap):
    class Gate(nn.Module):
        def forward(self, x):
            return x.tanh()

    def between(call):
        if call == 2:
            D[0].register_forward_hook(lambda _, __, y: y - 1)
            Gate.forward = lambda self, x: x.sin()

    D = net(Gate())
    return train(D, wrap(lambda x: D(x).square().mean()), between)


@program()
def attributes_identity_and_caches(wrap):
    D, other, mixer = net(), net(), functools.cache(lambda: torch.randn(3, 3))

    def loss(x, second):
        value = D(x @ mixer()).square().mean() * getattr(x, "weight", 1.0)
        value = value if second is D else value + second(x).mean()
        value.tag = "kept"
        return value

    def step(x):
        x.weight = 2.0
        value = compiled(x, D if len(counter) > 1 else other)
        counter.append(value.tag)
        return value

    compiled, counter = wrap(loss), []
    return train(D, step)


@program()
def numbers_that_change_at_every_call(wrap):
    D, schedule = net(nn.BatchNorm1d(4, momentum=None)), iter(range(1, 99))

    def loss(x):
        t = next(schedule)
        hidden = F.leaky_relu(D[1](D[0](x + np.random.rand())), 0.1 * t)
        score = D[2](torch.lerp(hidden, hidden.sin(), 1 / t).clamp(-t, 0.3 * t)) * np.sqrt(t)
        score = score.roll(t, 0) + torch.roll(hidden, shifts=(1, -t), dims=(0, 1))[:, :1]
        smoothed = F.binary_cross_entropy_with_logits(score, torch.full_like(score, 1 - 0.01 * t))
        return (
            torch.add(smoothed, (t - score).square().mean() / t, alpha=random.random())
            + score.exp().pow(1 / (t + 2)).sum()
        )

    return train(D, wrap(loss))


@program()
def an_array_that_python_changes_meanwhile(wrap):
    D, array = net(), np.ones((6, 3))

    def loss(x):
        first = D(x) + (D[0].bias[:3] + torch.from_numpy(array)).sum()
        array[:] += 1
        return (first + D[0].bias[:3] + torch.from_numpy(array)).square().mean()

    return train(D, wrap(loss))


# Random draws.


@program()
def draws_and_seeds_inside(wrap):
    D, generator = net(nn.Dropout(0.4), nn.Tanh()), torch.Generator().manual_seed(1)

    def loss(x):
        noisy = D(x) + torch.randn_like(D(x).detach())
        with torch.random.fork_rng():
            torch.manual_seed(7)
            fixed = D(x) * torch.rand(6, 1)
        own = D(x).detach().clone().normal_(generator=generator)
        return (noisy * fixed + own).square().mean(), torch.rand(2), generator.get_state()

    return train(D, wrap(loss))


@program("depend on a tensor's values")
def a_draw_that_depends_on_values(wrap):
    D = net()
    return train(D, wrap(lambda x: (D(x) * torch.bernoulli(D(x).sigmoid().detach())).sum() + D(x).exp().mean()))


# Writes.


@program()
def statistics_of_passes_that_nothing_uses(wrap):
    D, instance = normed(), nn.InstanceNorm1d(2, affine=True, track_running_stats=True)

    def loss(x):
        with torch.no_grad():
            D(2 * x)
            instance(x.view(3, 2, 3))
        D(x - 1)
        return D(x).pow(3).mean()

    return train(nn.ModuleList([D, instance]), wrap(loss))


@program()
def a_buffer_written_between_forward_and_backward(wrap):
    D, level = net(), torch.zeros(())

    def loss(x):
        value = (D(x) * (level + 1) + level).square().sum()
        level.add_(value.detach().tanh())
        return value

    def step(x):
        total = compiled(x) + compiled(-x)
        level.mul_(0.5)
        return total, level

    compiled = wrap(loss)
    return train(D, step)


@program("through another tensor")
def a_view_from_outside_of_what_is_written(wrap):
    D, table = net(), torch.zeros(3)
    middle = table[1]

    def loss(x):
        before = D(x) * (middle + D[0].bias[0])
        table.add_(D(x).detach()[:3, 0])
        return (before + D(x) - middle).square().mean(), table

    return train(D, wrap(loss))


@program()
def a_new_tensor_filled_with_results(wrap):
    D = net()

    def loss(x):
        table, total = torch.zeros(6, 2), torch.zeros(())
        table[:, 0] = D(x)[:, 0]
        table[:, 1] += D(-x)[:, 0] * table.requires_grad
        total += table.prod(1).sum()
        return total, table

    return train(D, wrap(loss))


@program()
def an_argument_with_a_history_changed_in_place(wrap):
    D = net()
    rest = wrap(lambda hidden: D[2](F.leaky_relu(hidden, 0.2, inplace=True)).square().mean())
    return train(D, lambda x: (rest(hidden := D[0](x)) + hidden.sum(), hidden))


@program()
def a_residual_added_in_place_afterwards(wrap):
    D, branch = net(), nn.Linear(4, 4)
    shifted = wrap(lambda hidden: branch(hidden + 1).tanh())

    def step(x):
        hidden = D[0](x.requires_grad_())
        hidden += shifted(hidden)
        return slope_of(D[2](hidden), x).square().sum()

    return train(nn.ModuleList([D, branch]), step)


@program("writes into a trainable tensor")
def a_weight_clipped_between_two_passes(wrap):
    D = net()

    def loss(x):
        with torch.no_grad():
            before = D(x)
            D[0].weight.mul_(0.9)
        return (D(x) - before).square().mean()

    return train(D, wrap(loss))


@program("changed through .data")
def a_power_iteration_through_data(wrap):
    """Plain autograd takes the first pass's gradient with the second pass's vectors."""
    D, u, v = net(), torch.randn(4), torch.randn(3)

    def score(x):
        weight = D[0].weight
        v.data.copy_(F.normalize(weight.data.T @ u.data, dim=0))
        u.data = F.normalize(weight.data @ v.data, dim=0)
        return D[2](F.linear(x, weight / u.dot(weight.mv(v))).tanh())

    compiled = wrap(score)
    return train(D, lambda x: (compiled(x) * compiled(-x)).mean(), lambda _: (u.normal_(), v.normal_()))


# Shared memory.


@program()
def results_that_are_views_of_each_other(wrap):
    D = net()
    three = wrap(lambda x: (score := D(x) * 2, score[:2], score.detach().T))

    def step(x):
        score, head, raw = three(x)
        head.mul_(3)
        return score.square().mean(), raw, raw.requires_grad, raw.stride()

    return train(D, step)


@program()
def results_that_are_arguments_or_views_of_them(wrap):
    D = net()
    four = wrap(lambda x: (D(x).mean(), x.contiguous(), D[0].weight[1], D[0].weight.T))

    def step(x):
        value, same, row, turned = four(x)
        return value + row.sum() + turned.square().sum(), same is x, row.data_ptr() - D[0].weight.data_ptr()

    return train(D, step)


@program()
def one_tensor_as_two_arguments(wrap):
    D = net()

    def loss(a, b):
        early = D(b).mean()
        return slope_of(D(a.requires_grad_()) * b, a).square().sum() + early

    def step(x):
        value = compiled(x, x)
        return value, torch.autograd.grad(value, x, retain_graph=True)

    compiled = wrap(loss)
    return train(D, step)


@program()
def strides_of_results_and_gradients(wrap):
    D = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1))
    both, seen = wrap(lambda x: (y := D(x), y.permute(0, 2, 3, 1) * 2)), []
    for _ in range(CALLS):
        images = both(x := torch.randn(2, 3, 4, 4, requires_grad=True))
        gradients = torch.autograd.grad(images[1].square().sum(), [x, D[0].weight])
        seen += [(tensor.detach(), tensor.stride()) for tensor in (*images, *gradients)]
    return seen


# Gradients.


@program()
def none_and_zero_gradients(wrap):
    D = net(nn.ReLU())
    D.unused = nn.Parameter(torch.ones(2))
    return train(D, wrap(lambda x: slope_of(D(x.requires_grad_()), x).square().sum()))


@program()
def a_second_derivative_through_a_gate_inside(wrap):
    D = net(nn.LeakyReLU(0.2))
    return train(D, wrap(lambda x: (slope_of(slope_of(D(x.requires_grad_()), x), x) + D(x)).square().sum()))


@program()
def hooks_on_results_that_feed_other_results(wrap):
    D, seen = net(), []

    def three(x):
        score = D[2](feature := D[1](D[0](x))).view(-1)
        return F.softplus(score).mean() + feature.square().mean(), score, feature

    def step(x):
        value, score, feature = compiled(x)
        score.register_hook(lambda gradient: gradient.clamp(0, 0.08))
        feature.register_hook(lambda gradient: seen.append(gradient.clone()))
        return value + score.sum() * 0.001

    compiled = wrap(three)
    return train(D, step), seen


@program()
def gradients_in_results(wrap):
    D, seen = net(), []
    compiled = wrap(lambda x: (D[2](hidden := D[0](x).sin()).square().sum(), hidden))
    for _ in range(CALLS):
        value, hidden = compiled(batch())
        first, bias = torch.autograd.grad(value, [hidden, D[0].bias], create_graph=True)
        seen += [first.detach(), bias.detach(), torch.autograd.grad(first.pow(3).sum(), hidden, retain_graph=True)]
        hidden.retain_grad()
        (value + first.sum()).backward()
        seen += [hidden.grad, state_of(D)]
    return seen


@program()
def leaves_made_inside(wrap):
    D, seen = net(), []
    compiled = wrap(lambda: (z := D[0](batch()).detach().requires_grad_(), D[2](z.tanh()).sum()))
    for _ in range(CALLS):
        z, energy = compiled()
        (slope_of(energy, z).square().sum() + energy).backward()
        seen += [z.grad, z.is_leaf, state_of(D)]
    return seen


@program()
def two_losses_with_backward_passes_of_their_own(wrap):
    first, second, before = net(), net(), nn.Linear(3, 3)
    compiled = wrap(lambda a, b: (first(a).square().mean(), second(b).square().mean()))

    def step(x):
        one, other = compiled(x, before(x).tanh())
        one.backward()
        untouched = before.weight.grad is None and second[0].weight.grad is None
        with torch.no_grad():
            first[2].weight.mul_(0.9)
        return other, untouched

    return train(nn.ModuleList([first, second, before]), step)


@program()
def derivatives_of_the_third_order(wrap):
    D = net()
    compiled = wrap(D)
    return train(D, lambda x: slope_of(slope_of(compiled(x.requires_grad_()), x).square(), x).square().sum())


@program()
def vectorised_jacobians(wrap):
    D = net()
    compiled, functional = wrap(D), torch.autograd.functional

    def step(x):
        jacobian = functional.jacobian(compiled, x, create_graph=True, vectorize=True)
        return jacobian.square().sum(), functional.hessian(lambda x: compiled(x).sum(), x, vectorize=True)

    return train(D, step)


@program()
def grad_modes_inside_and_outside(wrap):
    D = net()
    compiled = wrap(lambda x: (torch.enable_grad()(D)(x), D(x)))

    def step(x):
        with torch.no_grad():
            tracked, untracked = compiled(x)
        return tracked.square().mean(), untracked.requires_grad

    return train(D, step)


@program("stops requiring a gradient")
def a_network_frozen_half_way(wrap):
    D = net()

    def loss(x):
        first = D(x)
        D.requires_grad_(False)
        second = D(first.expand(6, 3))
        D.requires_grad_(True)
        return (first * second).mean()

    return train(D, wrap(loss))


@program("optimizer.step()")
def a_whole_step_with_its_optimizer(wrap):
    D = normed()
    optimizer = torch.optim.Adam(D.parameters(), 0.1, eps=1e-3)

    def step(x):
        optimizer.zero_grad()
        score = D(x.requires_grad_())
        (loss := score.square().mean() + slope_of(score, x).square().sum()).backward()
        optimizer.step()
        return loss.item(), D(x).mean().item()

    compiled = wrap(step)
    return [compiled(batch()) for _ in range(CALLS)], state_of(D)


# What ends a graph.


@program("(item)")
def a_penalty_after_a_logged_number(wrap):
    D, log = normed(), []

    def loss(x):
        score = D(mixed := x.requires_grad_() * D[0].bias[0])
        log.append(score.mean().item())
        return slope_of(score.square(), mixed).square().sum() + D(-x).mean()

    with curvgan.fast_double_backward() if wrap is plain else torch.enable_grad():
        return train(D, wrap(loss)), log


@program("register_hook needs autograd")
def a_hook_registered_inside(wrap):
    D = net()
    D[1].register_forward_hook(lambda _, __, y: y.register_hook(lambda gradient: -2 * gradient) and None)
    return train(D, wrap(lambda x: slope_of(D(x.requires_grad_()), x).square().sum()))


@program()
def a_custom_function(wrap):
    D = net(awkward.Apply(awkward.applying(awkward.Cube)))
    return train(D, wrap(lambda x: D(x).square().mean()))


@program("a checkpoint that changes")
def a_checkpoint(wrap):
    D = net(nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
    return train(D, wrap(lambda x: D[4](checkpoint(D[1:4], D[0](x), use_reentrant=False)).square().mean()))


@program("torch.func")
def a_transform(wrap):
    D = net()
    return train(D, wrap(lambda x: torch.vmap(torch.func.grad(lambda h: D[2](h.sin()).sum()))(D[0](x)).square().sum()))


@program("depends on a tensor's values")
def a_boolean_mask(wrap):
    D = net()
    return train(D, wrap(lambda x: (score := D(x))[score > score.mean()].square().sum()))


@program("depends on a tensor's values")
def an_assignment_through_a_mask(wrap):
    D = net()

    def loss(x):
        score = D(x) * 2
        score[x[:, :1] > 0] = D(-x).mean()
        return score.square().sum()

    return train(D, wrap(loss))


@program("depends on a tensor's values")
def sequences_of_changing_lengths(wrap):
    D, lengths = net(), iter(torch.tensor([[3, 3], [3, 3], [3, 3], [2, 1], [3, 1]]))

    def loss(x):
        packed = nn.utils.rnn.pack_padded_sequence(D[0](x).view(3, 2, 4), next(lengths))
        return D[2](packed.data).square().sum() / len(packed.data)

    return train(D, wrap(loss))


@program("sparse")
def a_sparse_gradient(wrap):
    D, table = net(), nn.Embedding(5, 3, sparse=True)
    seen = train(D, wrap(lambda x: D(x + table(torch.arange(6) % 4)).square().mean()))
    return seen, table.weight.grad.is_sparse, table.weight.grad.to_dense()


@program("constructor such as Variable")
def uses_that_no_mode_sees(wrap):
    D, scripted = net(), awkward.jit_trace(lambda x: x.sin() * x, torch.ones(6, 4))

    def loss(x):
        latent = Variable(D[0](x), requires_grad=True)
        aliased = torch.Tensor(D[0](x).cos())
        return D[2](scripted(D[0](x)) + aliased).square().mean() + slope_of(D[2](latent.sin()), latent).sum()

    return train(D, wrap(loss))


@program("another thread")
def a_result_read_by_another_thread(wrap):
    D, log = net(), []

    def loss(x):
        score = D(x)
        (thread := threading.Thread(target=lambda: log.append(score.tolist()))).start()
        thread.join()
        return score.square().mean()

    return train(D, wrap(loss)), log


@program()
def one_hot_codes_without_gradients(wrap):
    D = net()
    compiled = wrap(torch.no_grad()(lambda x: D[2](F.one_hot(D[0](x).argmax(1), 4).double())))
    return [compiled(batch()) for _ in range(CALLS)]


@program()
def sizes_that_are_tensors(wrap):
    D = net()

    def loss(x):
        groups = torch.min(torch.as_tensor(3), torch.as_tensor(len(x)))
        return D(x).reshape(groups, -1)[groups - 2 :, groups - 3].square().mean()

    return train(D, wrap(loss))


@program()
def indices_from_python_and_numpy(wrap):
    D = net()
    return train(D, wrap(lambda x: (D(x)[random.sample(range(6), 3)] * D(x)[np.random.permutation(3), :]).sum()))


@program()
def a_lazy_module(wrap):
    D = nn.Sequential(nn.Linear(3, 4), nn.LazyLinear(2), nn.LazyBatchNorm1d())
    return train(D, wrap(lambda x: D(x).pow(3).mean()))


@program()
def one_compiled_function_inside_another(wrap):
    D = net()
    inner = D if wrap is plain else curvgan.compile(D)
    return train(D, wrap(lambda x: slope_of(inner(x.requires_grad_()), x).square().sum()))


# Tensors that escape, and errors.


@program()
def tensors_that_escape(wrap):
    D, kept = net(), []
    nn.utils.weight_norm(D[0])
    D[1].register_forward_hook(lambda _, __, y: kept.append(y))
    compiled = wrap(lambda x: D(x).square().mean())
    seen = train(D, lambda x: compiled(x) + kept[-1].sum() + D[0].weight.square().sum())
    return seen, [(type(t) is torch.Tensor, not vars(t), t.detach().numpy()) for t in (*kept, D[0].weight)]


@program()
def errors_leave_what_a_plain_run_leaves(wrap):
    D, kept = normed(), []

    def loss(x, fault):
        kept.append(score := D(x))
        if fault == "python":
            raise KeyError
        if fault == "shape":
            try:
                score @ score
            except RuntimeError:
                return score.sum()
        return score[index].sum() + F.one_hot(index + score.detach().argmax() * 0, 6).sum()

    compiled, seen, index = wrap(loss), [], torch.tensor([1])
    for fault in (None, None, None, None, "python", "shape", "index", None):
        index.fill_(9 if fault == "index" else 1)
        seen.append((raised(lambda fault=fault: compiled(batch(), fault)), kept[-1].detach(), state_of(D)))
    return seen


@program()
def autograds_own_errors(wrap):
    D, seen = net(), []
    compiled = wrap(lambda x: (score := D(x).sigmoid(), score.sum()))
    for _ in range(CALLS):
        for misuse in (
            lambda x, score, total: total.backward(),
            lambda x, score, total: x.add_(1),
            lambda x, score, total: score.detach().add_(1),
            lambda x, score, total: D[0].bias.detach().add_(1),
            lambda x, score, total: score.sum().backward(),
        ):
            results = compiled(x := batch())
            misuse(x, *results)
            seen.append(raised(results[1].backward))
    return seen


def plain(function):
    return function


@pytest.mark.parametrize("generate", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_plain_results(name, generate):
    run, obstacle = PROGRAMS[name]
    compiled, results = [], []

    def compile_and_keep(function):
        compiled.append(curvgan.compile(function, generate=generate, strict=obstacle is None))
        return compiled[-1]

    for wrap in (plain, compile_and_keep):
        awkward.seed(0)
        with awkward.default_dtype(torch.float64):
            results.append(run(wrap))
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-11)
    report = curvgan.explain(compiled[0])
    assert report.compiled_calls >= CALLS - 2
    assert obstacle is None or any(obstacle in own.cause for own in report.obstacles), report
    assert {own.file for own in report.obstacles} <= {__file__, awkward.__file__}


def test_autocast_inside_and_outside():
    D, x = net(), batch()

    def loss(x):
        with torch.autocast("cpu", enabled=False):
            hidden = D[0](x)
        return hidden, D[2](hidden), D[2](-hidden)

    compiled = curvgan.compile(loss, generate=False, strict=True)
    for casts in (True, True, False, False, True):
        with torch.autocast("cpu", enabled=casts):
            torch.testing.assert_close(compiled(x), loss(x))
    assert curvgan.explain(compiled).compiled_calls == 3


def test_code_that_reads_raw_memory_gets_values_or_a_clear_error():
    D, x = net(), batch()

    def exported(announce):
        score = D(x).detach()
        announce and score.data_ptr()
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(score))

    compiled = curvgan.compile(exported, generate=False)
    torch.testing.assert_close(compiled(True), D(x))
    with pytest.raises(curvgan.CurvganError, match=r"raw memory.*data_ptr"):
        compiled(False)


def test_a_change_that_the_capture_cannot_see_is_refused():
    def doubled(x):
        thread = threading.Thread(target=x.mul_, args=(2,))
        thread.start()
        thread.join()

    D = net()
    compiled = curvgan.compile(lambda x: (D(x), doubled(x)), generate=False)
    with pytest.raises(curvgan.CurvganError, match="changed a tensor that a compiled function had yet to read"):
        compiled(batch())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.D, self.run = net(), curvgan.compile(self.loss, generate=False)

    def loss(self, x):
        return self.D(x).square().mean()

    @curvgan.compile
    def decorated(self, x):
        return self.D(x).mean()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_runs_its_own_weights(duplicate):
    model, x = Model(), batch()
    model.run(x), model.run(x)
    twin = duplicate(model)
    nn.init.normal_(twin.D[0].weight)
    for _ in range(2):
        torch.testing.assert_close([twin.run(x), twin.decorated(x)], [twin.loss(x), twin.D(x).mean()])
    assert curvgan.explain(twin.run).compiled_calls == 1
    assert curvgan.explain(twin.decorated).compiled_calls
    assert duplicate(Model.decorated) is Model.decorated


def game_loss(G, D, z):
    return D(G(z)).square().mean()


def compiled_optimizer():
    G, D = nn.Linear(2, 3), normed()
    game = curvgan.Game({"G": G, "D": D}, functools.partial(game_loss, G, D), maximize="G")
    optimizer = curvgan.optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.1), gamma=0.1)
    optimizer.compile(generate=False, strict=True)
    return optimizer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_optimizer_stays_compiled(duplicate):
    optimizer, z = compiled_optimizer(), torch.randn(6, 2)
    optimizer.step(z), optimizer.step(z)
    twin = duplicate(optimizer)
    for _ in range(2):
        optimizer.step(z), twin.step(z)
    torch.testing.assert_close(twin.game.parameters(), optimizer.game.parameters())
    assert curvgan.explain(twin).compiled_calls == 1


def test_what_is_dropped_is_freed():
    optimizer, D = compiled_optimizer(), net()
    compiled = curvgan.compile(lambda x, D=D: slope_of(D(x.requires_grad_()), x).square().sum(), generate=False)
    for _ in range(3):
        optimizer.step(torch.randn(6, 2)), compiled(batch()).backward()
    alive = [weakref.ref(own) for own in (optimizer.game.parameters()[0], D[0].weight, compiled.compiler.tree)]
    del optimizer, compiled, D
    gc.collect()
    assert [own() for own in alive] == [None] * 3


def test_a_warm_call_frees_its_tensors_without_the_garbage_collector():
    D = net()
    compiled = curvgan.compile(lambda x: (score := D(x), score.square().sum()), generate=False)
    for call in range(4):
        gc.disable()
        try:
            score, value = compiled(x := batch().requires_grad_())
            slope_of(value, x).sum().backward(retain_graph=True)
            alive = [weakref.ref(tensor.untyped_storage()) for tensor in (x, score)]
            del x, score, value
            assert call < 2 or [own() for own in alive] == [None] * 2
        finally:
            gc.enable()


def test_the_outputs_of_a_graph_do_not_depend_on_the_garbage_collector():
    D = normed()
    compiled = curvgan.compile(lambda x: F.dropout(D(x)[1:, 0].view(-1)).mul_(2).sum(), generate=False)
    gc.disable()
    try:
        with compiling.built_plans() as plans:
            for _ in range(3):
                compiled(batch())
    finally:
        gc.enable()
    assert plans[0].signature.results == 1 + 3  # with the running statistics and their count


def test_a_step_keeps_the_history_of_what_its_loss_stores():
    """The second microbatch uses the weight that the first one computed."""
    ends = []
    for compiled in (False, True):
        torch.manual_seed(0)
        G, D, cache = nn.Linear(2, 3).double(), net().double(), []

        def loss(z, is_first, G=G, D=D, cache=cache):
            cache[:] = [G.weight.tanh()] if is_first else cache
            value = D(F.linear(z, cache[0])).square().mean()
            return value, {"logged": value.detach()}

        game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
        optimizer = curvgan.optim.Consensus(game, torch.optim.SGD(game.parameters(), 0.1), gamma=0.1)
        optimizer.compile(generate=False) if compiled else None
        for _ in range(4):
            z = torch.randn(2, 6, 2).double()
            info = optimizer.step(curvgan.Microbatches([(z[0], True), (z[1], False)]))
        ends.append((game.parameters(), info.aux))
    torch.testing.assert_close(*ends, rtol=1e-10, atol=1e-12)
    assert curvgan.explain(optimizer).compiled_calls >= 3


class SineAndCosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(*(results := (x.sin(), x.cos())))
        return results

    @staticmethod
    def backward(ctx, for_sine, for_cosine):
        sine, cosine = ctx.saved_tensors
        return for_sine * cosine - for_cosine * sine


@pytest.mark.parametrize("is_held", [True, False])
def test_a_penalty_reaches_a_result_that_only_the_first_backward_pass_reads(is_held):
    layer, x, ends = nn.Linear(3, 3).double(), torch.randn(2, 3).double().requires_grad_(), []

    def both(x):
        return SineAndCosine.apply(layer(x))

    for function in (both, *[curvgan.compile(both, generate=False, strict=True)] * 3):
        sine, *held = function(x)[: 1 + is_held]
        (slope,) = torch.autograd.grad(sine.sum(), x, create_graph=True)
        ends.append(torch.autograd.grad(slope.square().sum(), [layer.weight, *held]))
    torch.testing.assert_close(ends[1:], ends[:1] * 3)


def test_a_hook_on_such_a_result_is_called_or_refused():
    layer, x, seen = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True), []
    compiled = curvgan.compile(lambda: SineAndCosine.apply(layer(x)), generate=False, strict=True)
    sine, cosine = compiled()
    cosine.register_hook(seen.append)
    slope_of(sine, x).sum().backward()
    torch.testing.assert_close(seen[-1], layer.weight.sum(1).expand(2, 3))
    sine, cosine = compiled()
    cosine.register_hook(seen.append)
    del cosine
    with pytest.raises(curvgan.CurvganError, match="Keep a reference"):
        slope_of(sine, x)
