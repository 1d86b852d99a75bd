"""``curvgan.explain``, ``strict=True``, the bounds on compiling, and the verification of plans."""

import inspect
import json
import re

import pytest
import torch
from torch import nn

import curvgan
from curvgan._compiler import passes
from curvgan._compiler.capture import tree
from curvgan._compiler.codegen import inductor
from curvgan._compiler.codegen.cpp import operators
from curvgan._compiler.ir import obstacles
from curvgan._compiler.runtime import plan
from curvgan._kernels import races
from tests.helpers import compiling, oracles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def critic(dtype=torch.float64):
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def with_obstacles(D, x):
    score = D(x)
    spread = score.std()
    low = float(score.detach().min())  # first
    wide = f"{spread.detach():.2f}"  # second
    picked = D(x)[score > 0].sum()  # third
    noise = torch.distributions.Normal(D(x), 1.0, validate_args=True).rsample()  # fourth
    return (picked + noise).mean() + low + len(wide)


def line_of(function, word):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if line.endswith(f"# {word}\n"))


def test_every_obstacle_is_named_at_once_at_the_users_own_line():
    D, compiled = critic(), curvgan.compile(with_obstacles, generate=False)
    for _ in range(3):
        compiled(D, torch.randn(4, 3).double()).backward()
    report = curvgan.explain(compiled)
    places = [(__file__, line_of(with_obstacles, word)) for word in ("first", "second", "third", "fourth")]
    assert list(dict.fromkeys((own.file, own.line) for own in report.obstacles)) == places
    assert (report.calls, report.compiled_calls) == (3, 2)
    data = json.loads(json.dumps(report.to_dict()))
    assert set(data["obstacles"][0]) == {"file", "line", "cause", "advice"}
    assert "2 of 3 calls" in str(report)
    assert all(f"{file}:{line}" in str(report) for file, line in places)
    assert not re.search(r"aten|__\w+__|Placeholder", " ".join(own.cause + own.advice for own in report.obstacles))


def test_strict_raises_at_the_line_and_a_step_then_changes_nothing():
    G, D = nn.Linear(3, 3).double(), critic().insert(1, nn.BatchNorm1d(5).double())
    x, where = torch.randn(4, 3).double(), rf"line {line_of(with_obstacles, 'first')}: Python needs.*strict=True"
    with pytest.raises(curvgan.CurvganError, match=where):
        curvgan.compile(with_obstacles, strict=True)(D, x)
    game = curvgan.Game({"G": G, "D": D}, lambda: with_obstacles(D, G(x)), maximize="G")
    optimizer, before = curvgan.optim.CGD(game), oracles.snapshot(G, D)
    optimizer.compile(strict=True)
    with pytest.raises(curvgan.CurvganError, match=where):
        optimizer.step()
    torch.testing.assert_close(oracles.snapshot(G, D), before, rtol=0, atol=0)


def test_a_module_is_explained_and_anything_else_is_refused():
    compiled = curvgan.compile(critic(), generate=False)
    for _ in range(2):
        compiled(torch.randn(4, 3).double())
    assert curvgan.explain(compiled).to_dict() == {"calls": 2, "compiled_calls": 1, "obstacles": []}
    with pytest.raises(curvgan.CurvganError, match="Linear is not compiled"):
        curvgan.explain(nn.Linear(1, 1))


def test_rare_shapes_run_eagerly_while_the_usual_ones_stay_compiled(monkeypatch):
    monkeypatch.setattr(tree, "MOST_GRAPHS", 12)
    D = critic()
    compiled = curvgan.compile(loss := lambda x: D(x).square().mean(), generate=False)

    def ran_compiled(size):
        before, x = curvgan.explain(compiled).compiled_calls, torch.randn(size, 3).double()
        torch.testing.assert_close(*(oracles.grad(own(x), list(D.parameters())) for own in (compiled, loss)))
        return curvgan.explain(compiled).compiled_calls > before

    with compiling.built_plans() as plans:
        assert [ran_compiled(4) for _ in range(3)] == [False, True, True]
        for size in range(5, 65):
            for _ in range(size % 5 + 1):
                ran_compiled(size)
            assert ran_compiled(4)
        assert len(plans) <= 9
        assert [ran_compiled(100) for _ in range(20)][-1]  # a shape that becomes usual later
    assert len(compiled.compiler.tree.root.children) <= 12
    assert {own.cause for own in curvgan.explain(compiled).obstacles} == {obstacles.RARE_SHAPES.cause}


def calls_at(sizes, repeats=1):
    """Returns the report, and how many plans were built."""
    D = curvgan.compile(critic(), generate=False, strict=True)
    with compiling.built_plans() as plans:
        for size in sizes:
            sum(D(torch.ones(size, 3).double()).sum() for _ in range(repeats)).backward()
    return curvgan.explain(D), len(plans)


@pytest.mark.parametrize("repeats", [1, 2])
def test_sizes_that_keep_changing_are_neither_compiled_nor_refused(repeats):
    report, plans = calls_at(torch.randint(1, 200, (600,)).tolist(), repeats)
    assert plans == 0
    assert [own.cause for own in report.obstacles] == [obstacles.RARE_SHAPES.cause]


def test_a_few_sizes_that_take_turns_are_all_compiled():
    report, plans = calls_at([*range(1, 8)] * 6)
    assert plans == 7
    assert report.compiled_calls >= 2 * 7


def test_rare_sizes_time_no_kernels(monkeypatch):
    D = curvgan.compile(nn.Sequential(nn.Conv2d(32, 32, 3), nn.Tanh()), generate=False)
    monkeypatch.setattr(races, "winner", lambda *_: pytest.fail("A kernel was timed."))
    for size in range(40, 46):
        D(torch.ones(1, 32, size, 40)).sum().backward()
    assert curvgan.explain(D).obstacles


def test_a_gradient_through_earlier_work_is_no_obstacle():
    G, D, x = nn.Linear(3, 3).double(), critic(), torch.randn(4, 3).double()

    def weighted(fake):
        loss = D(fake).mean()
        return loss * torch.autograd.grad(loss, G.weight, retain_graph=True)[0].norm()

    compiled = curvgan.compile(weighted, generate=False, strict=True)
    for _ in range(3):
        torch.testing.assert_close(*(oracles.grad(own(G(x)), [G.weight, D[0].bias]) for own in (compiled, weighted)))
    assert curvgan.explain(compiled).compiled_calls == 2


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_an_optimizers_step_is_named_as_the_user_wrote_it(kind):
    D = critic()
    optimizer = kind(D.parameters(), weight_decay=0.1)

    def step(x):
        D(x).mean().backward()
        optimizer.step()  # update

    compiled = curvgan.compile(step, generate=False)
    for _ in range(3):
        compiled(torch.randn(4, 3).double())
    [obstacle] = curvgan.explain(compiled).obstacles
    assert (obstacle.line, obstacle.cause.split()[0]) == (line_of(step, "update"), "optimizer.step()")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exactly_the_cures_that_change_a_result_are_named(dtype):
    D = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 5)), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)

    def penalty(x, of_weights):
        score = D(x.requires_grad_()).square().add(1).sqrt().sum()  # forward
        return torch.autograd.grad(score, D[0].weight_v if of_weights else x, create_graph=True)[0].square().sum()

    for of_weights in (False, True):
        compiled = curvgan.compile(penalty, generate=False)
        for x in torch.randn(2, 6, 3, dtype=dtype):
            found, plain = (oracles.grad(own(x.clone(), of_weights), [D[0].weight_v]) for own in (compiled, penalty))
        report = curvgan.explain(compiled)
        assert bool(oracles.error(found, plain) > 1e-3) == of_weights
        assert [own[:3] for own in report.cures] == [
            (__file__, line_of(penalty, "forward"), "weight_norm")
        ] * of_weights
    assert 1e-3 < report.cures[0].difference <= 1
    assert "weight_norm" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["cures"][0]["function"] == "weight_norm"


def test_an_annealed_number_in_every_layer_compiles_once():
    layers, x = nn.ModuleList(nn.Linear(3, 3) for _ in range(30)), torch.randn(4, 3)

    def faded(x, alpha):
        for layer in layers:
            x = (1 - alpha) * x + alpha * layer(x).tanh()
        return x.square().mean()

    compiled = curvgan.compile(faded, generate=False, strict=True)
    with compiling.built_plans() as plans:
        for step in range(25):
            torch.testing.assert_close(compiled(x, step / 25), faded(x, step / 25))
    assert (len(plans), curvgan.explain(compiled).compiled_calls) == (1, 23)


def test_a_saturated_sigmoid_keeps_its_cure_in_compiled_code():
    D, x = nn.Linear(1, 1, bias=False), torch.ones(2, 1)
    compiled = curvgan.compile(lambda: nn.BCELoss()(D(x).sigmoid(), 0 * x), generate=False, strict=True)
    for logit in (0.0, 0.0, 40.0, 40.0, -1.0):
        nn.init.constant_(D.weight, logit)
        torch.testing.assert_close(oracles.grad(compiled(), [D.weight]), torch.tensor([logit]).sigmoid())
    assert curvgan.explain(compiled).compiled_calls == 4


def test_a_switch_prints_every_stage(monkeypatch, capsys):
    monkeypatch.setenv(plan.SHOW_STAGES, "1")
    D = critic()
    compiled = curvgan.compile(lambda x: D(x).square().mean())
    for _ in range(2):
        compiled(torch.randn(4, 3).double()).backward()
    stages = re.findall(r"===== (\w+) =====", capsys.readouterr().err)
    assert stages == ["capture", "contract", "differentiate", *(own.__name__ for own in passes.PASSES), "code"]


def wrong_pass(monkeypatch, error):
    def spoil(trace):
        for node in trace.module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh_backward.default):
            with trace.module.graph.inserting_before(node):
                node.update_arg(0, trace.module.graph.call_function(torch.mul, (node.args[0], 1 + error)))
        trace.module.recompile()
        return trace

    monkeypatch.setattr(passes, "PASSES", [passes.functionalize, spoil, *passes.PASSES[1:]])


def wrong_cpp(monkeypatch, error):
    rule = operators.RULES["aten::tanh_backward"]
    monkeypatch.setitem(
        operators.RULES, "aten::tanh_backward", lambda *args: rule.func(f"{1 + error} * {rule.args[0]}", *args)
    )


def wrong_inductor(monkeypatch, error):
    compiling.as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(inductor, "compile_graph", lambda module, _: lambda *x: [t * (1 + error) for t in module(*x)])


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-7), (torch.float32, 1e-2)])
@pytest.mark.parametrize("fault", [wrong_pass, wrong_cpp, wrong_inductor])
def test_a_plan_that_disagrees_is_dropped_before_it_gives_a_result(fault, dtype, error, monkeypatch):
    compiling.without_the_cache(monkeypatch)
    fault(monkeypatch, error)
    D, x = critic(dtype), torch.randn(7, 3, dtype=dtype)
    compiled = curvgan.compile(loss := lambda: D(x).sin().sum(), generate=fault is not wrong_pass)
    with pytest.warns(curvgan.CurvganWarning, match="other results") as caught:
        found = [oracles.grad(compiled(), [D[0].weight]) for _ in range(4)]
    assert [warning.filename for warning in caught] == [__file__]
    assert max(oracles.error(own, oracles.grad(loss(), [D[0].weight])) for own in found) < error / 100
    # Where only the generated code is wrong, the trace still serves.
    assert curvgan.explain(compiled).compiled_calls == (0 if fault is wrong_pass else 3)


def test_verification_uses_random_vectors(monkeypatch):
    """This code ignores its vector, and is right for the ones that ``backward()`` sends."""

    def ignore_the_seed(trace):
        seed = trace.module.graph.find_nodes(op="placeholder")[-1]
        with trace.module.graph.inserting_after(seed):
            seed.replace_all_uses_with(trace.module.graph.call_function(torch.ones, ((),), {"dtype": torch.float64}))
        trace.module.recompile()
        return trace

    monkeypatch.setattr(passes, "PASSES", [passes.functionalize, ignore_the_seed, *passes.PASSES[1:]])
    D, x = critic(), torch.randn(7, 3).double()
    compiled = curvgan.compile(lambda: D(x).sin().sum(), generate=False)
    compiled().backward()
    with pytest.warns(curvgan.CurvganWarning, match="other results"):
        compiled()
