"""The GPU path, as far as stand-ins on a CPU can try it."""

import gc
import json
import threading
import weakref
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import curvgan
from curvgan import _rules, optim
from curvgan._compiler.codegen.inductor import on_one_device
from curvgan._compiler.runtime import cuda_graph
from curvgan._training.building import device_named
from tests import awkward, games, stand_ins, test_awkward, test_whole_steps
from tests.oracles import error
from tests.test_compiled import compilations, fused, mixed, traced  # noqa: F401
from tests.test_optimizers import OPTIMIZERS, every_optimizer, everything

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize("backend", ["fast", "compiled", "func"])
@pytest.mark.parametrize("name", ["R1 penalty", "BatchNorm under a gradient penalty", "std of a dead channel"])
def test_backward_passes_on_another_thread(name, backend):
    test_awkward.probe(name, "G", "D", "cpu"), test_awkward.probe(name, "D", "G", "cpu")
    with stand_ins.backward_on_a_worker_thread() as threads:
        for _ in range(2):
            test_awkward.assert_right_or_refused(name, backend)
            [torch.ones((), requires_grad=True) * 2 for _ in range(5000)]  # the threads' node numbers drift apart
    assert threads
    assert threading.get_ident() not in threads


def test_the_profiler_follows_them():
    game, batch = games.zero_sum()
    expected = {row["name"]: row["hvp_flops"] for row in curvgan.profile(game, *batch).to_dict()["layers"]}
    with stand_ins.backward_on_a_worker_thread():
        report = curvgan.profile(game, *batch, repeats=1).to_dict()
    assert report["attributed_fraction"] > 0.9
    assert {row["name"]: row["hvp_flops"] for row in report["layers"] if row["hvp_flops"]} == +Counter(expected)


def test_our_own_passes_ask_for_the_calling_thread():
    game, seen = games.scalar_game(lambda x, y: x * y), []
    plain = game.loss
    game.loss = lambda: (seen.append(torch.autograd.is_multithreading_enabled()), plain())[1]
    with pytest.MonkeyPatch.context() as patch:
        run = torch.autograd._engine_run_backward
        record = lambda *a, **k: (seen.append(torch.autograd.is_multithreading_enabled()), run(*a, **k))[1]  # noqa: E731
        patch.setattr(torch.autograd, "_engine_run_backward", record)
        mixed(game, backend="fast")
    assert seen == [False] * 3


def test_data_parallels_replicas_get_the_rules():
    class OnTwoDevices(nn.DataParallel):
        def forward(self, x):
            return torch.cat(self.parallel_apply([self.module] * 2, [(half,) for half in x.chunk(2)], [{}, {}]))

    G, D, (_, z) = games.mini_pair()
    wrapped, nodes = OnTwoDevices(D), []
    wrapped.device_ids = [torch.device("cpu")] * 2
    D[0].register_forward_hook(lambda _, __, y: nodes.append(y.grad_fn.name()))
    curvgan.mixed_hvp(lambda: wrapped(G(z)).sin().mean(), G, wrapped)
    curvgan.fast_double_backward()(wrapped)(G(z))
    assert nodes == ["_ConvolutionBackward"] * 4
    assert "parallel_apply" not in vars(wrapped)


@pytest.fixture
def captured(traced, monkeypatch):  # noqa: F811
    """Compiled products are captured as on a GPU. Lists the inputs of each capture, weakly."""
    captures = []

    def capture(function, inputs):
        captures.append([weakref.ref(tensor) for tensor in inputs])
        return stand_ins.capture(function, inputs)

    monkeypatch.setattr(cuda_graph, "capture_on", lambda _: capture)
    return captures


def products(game, *batch):
    vectors = torch.randn(5, sum(p.numel() for p in game.parameters(game.players[1])), dtype=torch.float64)
    found = []
    for backend in ("compiled", "autograd"):
        with game.preserved(), game.linearize(*batch, backend=backend) as point:
            found.append(point.block(*game.players) @ vectors.T)
    assert error(*found) < 1e-10


def test_a_graph_is_right_for_each_point_and_goes_with_it(captured):
    game, (real, z) = games.zero_sum()
    gc.disable()
    try:
        for _ in range(2):
            products(game, real, torch.randn_like(z))
    finally:
        gc.enable()
    assert len(captured) == 2
    assert not any(tensor() is not None for tensor in captured[1])


def test_a_graph_holds_no_copy_of_the_point_and_keeps_its_function():
    point, seen, function = torch.ones(1).expand(2), [], lambda point, v: [point * v]
    capturing = cuda_graph.Capturing(lambda f, inputs: seen.extend(inputs) or stand_ins.capture(f, inputs), None)
    replayed, alive = cuda_graph.Replayed(function, [point], capturing, after=0), weakref.ref(function)
    del function
    results = [replayed(torch.tensor([1.0, k])) for k in range(3)]
    assert [result.tolist() for (result,) in results] == [[1, 0], [1, 1], [1, 2]]
    assert seen[0] is point
    assert alive() is not None


@pytest.mark.parametrize(("name", "graphs"), [("consensus", 2), ("acgd", 3), ("alternating", 2)])
def test_a_compiled_steps_graphs_last_from_step_to_step(name, graphs, captured):
    ends = []
    for compiled in (False, True):
        game, (real, z) = test_whole_steps.stateful()
        optimizer = OPTIMIZERS[name](game)
        optimizer.compile(generate=False, strict=True) if compiled else None
        infos = [optimizer.step(torch.randn_like(real), z) for _ in range(6)]
        captured.clear()
        with mock.patch.object(cuda_graph, "copy_each", wraps=cuda_graph.copy_each) as replays:
            infos += [optimizer.step(torch.randn_like(real), z) for _ in range(2)]
        assert not captured
        ends.append((everything(game, optimizer), [(info.losses, info.aux) for info in infos]))
    assert len({id(call.args[0][0]) for call in replays.call_args_list}) == graphs
    test_whole_steps.assert_agree(*ends)


def test_losses_that_wait_together_do_not_share_a_graphs_memory(captured):
    D = nn.Sequential(nn.Linear(3, 5), nn.Softplus(), nn.Linear(5, 1)).double()
    plain, parameters = partial(curvgan.losses.r1_penalty, D), list(D.parameters())[:-1]
    compiled = curvgan.compile(plain, generate=False, strict=True)
    for count in (1, 1, 1, 1, 1, 3, 1, 2):
        batches = torch.randn(count, 9, 3).double()
        for value, x in zip([compiled(x) for x in batches], batches, strict=True):
            test_whole_steps.assert_agree(*(torch.autograd.grad(v, parameters) for v in (value, plain(x))))
    assert len(captured) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("generate", [False, True])
@pytest.mark.parametrize("name", ["consensus", "acgd", "alternating"])
def test_compiled_steps_on_a_gpu(name, generate):
    def make():
        game, batch = games.zero_sum(device="cuda")
        return OPTIMIZERS[name](game), batch, lambda _: batch[0].normal_()

    torch.testing.assert_close(*test_whole_steps.both_ends(make, steps=8, generate=generate), rtol=1e-8, atol=1e-8)


def raises(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize(
    ("message", "loss", "capture"),
    [
        ("linalg.* waits for the host", lambda v: (v.view(2, 2) + 3 * torch.eye(2)).logdet(), stand_ins.capture),
        ("not permitted when stream is capturing", lambda v: v.sin().sum(), raises),
        (
            "first replay gave other results",
            lambda v: v.sin().sum(),
            lambda f, x: ([2 * y for y in f(*x)], lambda: None),
        ),
    ],
)
def test_what_cannot_be_captured_says_so_once_and_runs_uncaptured(message, loss, capture, monkeypatch):
    monkeypatch.setattr(cuda_graph, "capture_on", lambda _: capture)
    x, y = (torch.tensor([1.0, -1, 2, 0.5], dtype=torch.float64, requires_grad=True) for _ in "xy")
    game = curvgan.Game({"x": x, "y": y}, lambda: loss(x * y.exp()), maximize="y")
    with pytest.warns(curvgan.CurvganWarning, match=message):
        products(game)
    products(game)


def test_a_scalar_on_the_host_is_moved_and_the_rest_is_named():
    on_device, scalar = torch.ones(2, device="meta"), torch.tensor(2.0)
    assert [t.device.type for t in on_one_device([on_device, scalar])] == ["meta", "meta"]
    assert "several devices" in cuda_graph.obstacle_in(torch.fx.Graph(), on_one_device([on_device, torch.ones(2)]))


def test_a_capture_is_local_to_its_thread(monkeypatch):
    calls = []
    stream = type("Stream", (), {"wait_stream": lambda *_: None})
    graph = type("Graph", (), dict.fromkeys(["capture_begin", "capture_end", "replay"], lambda _, **o: calls.append(o)))
    for name, fake in {"Stream": stream, "current_stream": stream, "CUDAGraph": graph}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda _: torch.no_grad())
    results = iter([None])
    with pytest.raises(StopIteration):
        cuda_graph.capture(lambda _: next(results), [torch.ones(1)])
    assert calls == [{"capture_error_mode": "thread_local"}, {}]  # a capture that fails is still ended


@pytest.fixture
def flags():
    """Puts PyTorch's precision flags back to their defaults."""
    yield
    torch.backends.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("traced", "flags")
def test_compiled_code_heeds_precision_and_determinism(caplog):
    game = games.scalar_game(lambda x, y: (x * y).sin())
    for change in (
        lambda: None,
        partial(torch.set_float32_matmul_precision, "high"),
        partial(torch.use_deterministic_algorithms, True),
    ):
        change()
        mixed(game, backend="compiled")
        assert compilations(caplog) == 1


def precisions():
    b = torch.backends
    return [kind.fp32_precision for kind in (b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul)]


@pytest.mark.usefixtures("flags")
@pytest.mark.parametrize("older", [True, False])
def test_check_turns_tf32_off_through_either_set_of_flags(older):
    torch.set_float32_matmul_precision("high") if older else setattr(torch.backends, "fp32_precision", "tf32")
    before, seen = precisions(), []

    def loss(x, y):
        seen.extend(precisions())
        assert not older or not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        return x * y

    assert curvgan.check(games.scalar_game(loss)).ok
    assert set(seen) == {"ieee"}
    assert precisions() == before
    assert not older or (torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "high")


@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("name", ["BatchNorm", "GroupNorm", "PReLU", "R1 penalty", "modulated convolution"])
def test_finite_differences_work_under_tf32(name, always):
    game = awkward.build(name, dtype=torch.float32)
    expected = mixed(game, backend="fast")
    with stand_ins.TF32(always):
        assert 1e-6 < error(mixed(game, backend="fast"), expected) < 0.02
        assert error(mixed(game, backend="finite-difference"), expected) < 0.03


def test_the_products_benchmark_goes_on_after_a_refusal(monkeypatch, capsys):
    from benchmarks import products

    monkeypatch.setitem(_rules.REPLAYED, torch.tanh, lambda x: torch.func.vmap(torch.sin)(x))
    products.main(["--width", "2", "--batch-size", "2", "--rounds", "1", "--backends", "finite-difference"])
    assert "finite-difference is left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "waits"), [("simultaneous", 1), ("consensus", 1), ("aligned sga", 1), ("sos", 1), ("alternating", 2)]
)
def test_a_step_waits_once(name, waits):
    game, batch = games.zero_sum()
    optimizer = OPTIMIZERS[name](game, torch.optim.Adam)
    optimizer.max_grad_norm = 1.0
    with stand_ins.HostReads() as reads:
        optimizer.step(*batch)
    assert reads.count == waits


def test_a_solve_waits_every_few_iterations_and_a_product_once():
    game, batch = games.zero_sum()
    with stand_ins.HostReads() as reads:
        info = optim.ACGD(game, lr=0.05, rtol=1e-10).step(*batch)
    assert info.iterations >= 12
    assert reads.count <= 3 + info.iterations / 2
    with game.linearize(*batch) as point, stand_ins.HostReads() as reads:
        point.jacobian() @ torch.ones(point.jacobian().shape[1], dtype=torch.float64)
    assert reads.count == 1


@every_optimizer
def test_no_tensor_is_made_on_the_default_device(name):
    """There it would meet the model's tensors on another one."""
    game, batch = games.zero_sum()
    optimizer = OPTIMIZERS[name](game)
    with torch.device("meta"):
        assert all(optimizer.step(*batch).losses["D"].is_cpu for _ in range(2))


@pytest.mark.parametrize(
    "name", [name for name in awkward.CASES if "dead" in name or "Norm" in name or "cdist" in name]
)
def test_nor_by_a_rule(name):
    game = awkward.build(name)
    with torch.device("meta"):
        assert mixed(game, backend="fast").is_cpu


def test_batch_norm_takes_pytorchs_own_choice_of_kernel():
    calls = []

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Calls(), curvgan.fast_double_backward():
        nn.BatchNorm1d(2)(torch.randn(3, 2))
    assert "_batch_norm_impl_index" in calls
    assert "native_batch_norm" not in calls


def test_nothing_asks_a_device_for_float64_in_a_step():
    """Apple's MPS has none."""

    class NoFloat64(stand_ins.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert (kwargs or {}).get("dtype") != torch.float64 or args[0].untyped_storage().data_ptr() in on_the_host
            return op(*args, **(kwargs or {}))

    on_the_host, cpu = set(), torch.Tensor.cpu
    game, batch = games.general_sum(dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch, NoFloat64():
        patch.setattr(torch.Tensor, "cpu", lambda t: (on_the_host.add(t.untyped_storage().data_ptr()), cpu(t))[1])
        optim.CGD(game).step(*batch)
        with game.linearize(*batch) as point:
            assert len(curvgan.analysis.eigenvalues(point.block("D", "D"), k=2)) == 2
            assert curvgan.measure.relative_error(point.field(), point.field()) == 0


def test_a_timing_synchronises_through_the_portable_call(monkeypatch):
    seen = []
    monkeypatch.setattr(torch.accelerator, "synchronize", seen.append)
    curvgan.measure.timed(lambda: None, torch.device("mps"))
    assert seen == [torch.device("mps")] * 2


def test_one_card_for_every_rank_is_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2"), monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert device_named("cuda") == torch.device("cuda", 1)
    with pytest.raises(curvgan.CurvganError, match="every rank on one card"):
        device_named("cuda:0")


@pytest.mark.parametrize("flags", [["--optimizer", "acgd"], ["--r1", "1"], ["--optimizer", "consensus"]])
def test_training_under_amp_is_near_training_without(flags, tmp_path):
    main = pytest.importorskip("curvgan._cli.main").main
    for name, more in (("plain", []), ("amp", ["--amp"])):
        assert main(["train", "--data", "ring", "--steps", "2", "--out", str(tmp_path / name), *flags, *more]) == 0
    plain, amp = (
        json.loads(Path(tmp_path, name, "metrics.jsonl").read_text().splitlines()[1]) for name in ("plain", "amp")
    )
    assert amp["losses"] != plain["losses"]
    assert amp["losses"] == pytest.approx(plain["losses"], rel=0.02)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_doctor_passes_a_sound_machine(device):
    report = curvgan.doctor(device, compile=device == "cuda")
    assert {finding.status for finding in report.findings} == {"ok"}, report.to_dict()
    assert json.loads(json.dumps(report.to_dict()))["findings"][0]["ms"] > 0


def test_the_doctor_finds_a_wrong_result(monkeypatch, tmp_path):
    main = pytest.importorskip("curvgan._cli.main").main
    monkeypatch.setitem(_rules.FAST, torch.tanh, lambda x: x.tanh() + 0.3 * (x - x.detach()))
    assert main(["doctor", "--no-compile", "--json", str(tmp_path / "d.json")]) == 1
    statuses = {row["name"]: row["status"] for row in json.loads((tmp_path / "d.json").read_text())["findings"]}
    assert (statuses["products, fast"], statuses["products, autograd"]) == ("wrong", "ok")
