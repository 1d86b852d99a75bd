"""What differs on a device: its threads, its precision, its waits, and where tensors lie."""

import json
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import curvgan
from curvgan import _rules, losses, optim
from curvgan._runs.recipes.building import basics, device_named
from tests.helpers import awkward, games, stand_ins
from tests.helpers.compiling import compilations, mixed
from tests.helpers.methods import OPTIMIZERS, every_optimizer
from tests.helpers.oracles import error
from tests.helpers.refusals import assert_right_or_refused
from tests.helpers.steps import both_ends

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


@pytest.mark.cuda
@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize("name", awkward.SAMPLE)
def test_awkward_games_are_compiled_for_a_gpu(name):
    for _ in range(2):
        assert_right_or_refused(name, "compiled", "cuda")


@pytest.mark.cuda
def test_a_profile_on_a_gpu_has_the_rows_of_one_on_a_cpu():
    def rows_on(device):
        _, D, (real, _) = games.mini_pair(device=device)
        report = curvgan.profile(lambda x: losses.r1_penalty(D, x).backward(), real, repeats=1).to_dict()
        assert report["attributed_fraction"] > 0.9
        return {row["name"]: row["flops"] for row in report["layers"] if row["flops"]}

    assert rows_on("cuda") == rows_on("cpu") != {}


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
    assert sys.modules["torch.nn.parallel.data_parallel"].parallel_apply is nn.parallel.parallel_apply


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "generate"),
    [*((name, False) for name in OPTIMIZERS), ("consensus", True), ("acgd", True), ("alternating", True)],
)
def test_compiled_steps_on_a_gpu(name, generate):
    def make():
        game, batch = games.zero_sum(device="cuda")
        return OPTIMIZERS[name](game), batch, lambda _: batch[0].normal_()

    torch.testing.assert_close(*both_ends(make, steps=8, generate=generate), rtol=1e-8, atol=1e-8)


@pytest.mark.cuda
def test_checks_and_scores_work_with_a_gpu_as_the_default_device():
    images = torch.rand(40, 3, 16, 16) * 2 - 1
    expected = curvgan.score(images, images.flip(2)).frechet_distance
    game, batch = games.zero_sum(device="cuda")
    with torch.device("cuda"):
        assert curvgan.check(game, *batch).ok
        assert curvgan.score(images.cuda(), images.flip(2)).frechet_distance == pytest.approx(expected, rel=0.05)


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
def test_finite_differences_work_under_tf32(name, always, gpu):
    game = awkward.build(name, dtype=torch.float32, device="cuda")
    expected = mixed(game, backend="fast")
    with gpu.rounding_as_tf32(always=always):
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
def test_a_step_waits_once(name, waits, gpu):
    game, batch = games.zero_sum(device="cuda")
    optimizer = OPTIMIZERS[name](game, torch.optim.Adam)
    optimizer.max_grad_norm = 1.0
    for _ in range(2):
        with gpu.counting() as counts:
            optimizer.step(*batch)
        assert counts.waits.total() == waits


def test_a_solve_waits_every_few_iterations_and_a_product_once(gpu):
    game, batch = games.zero_sum(device="cuda")
    with gpu.counting() as counts:
        info = optim.ACGD(game, lr=0.05, rtol=1e-10).step(*batch)
    assert info.iterations >= 12
    assert counts.waits.total() <= 3 + info.iterations / 2
    with game.linearize(*batch) as point, gpu.counting() as counts:
        point.jacobian() @ torch.ones(point.jacobian().shape[1], dtype=torch.float64, device="cuda")
    assert counts.waits.total() == 1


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


def test_a_step_and_an_analysis_need_no_float64_on_the_device():
    game, batch = games.general_sum(dtype=torch.float32)
    with stand_ins.without_float64():
        with pytest.raises(TypeError, match="MPS"):
            batch[0].double()
        assert optim.CGD(game).step(*batch).converged
        with game.linearize(*batch) as point:
            assert len(curvgan.analysis.eigenvalues(point.block("D", "D"), k=2)) == 2
            assert curvgan.measure.relative_error(point.field(), point.field()) == 0


def test_nor_does_the_trial_of_compiled_code_or_of_a_custom_function():
    class Cube(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x**3)[1])
        backward = staticmethod(lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient)

    x, y = (torch.randn(4, requires_grad=True) for _ in "xy")
    game = curvgan.Game({"x": x, "y": y}, lambda: Cube.apply(x * y).sum(), maximize="y")
    optimizer = optim.Consensus(game, torch.optim.SGD([x, y], 1e-3), gamma=0.1)
    optimizer.compile(generate=False, strict=True)
    with stand_ins.without_float64():
        [optimizer.step() for _ in range(3)]
    assert curvgan.explain(optimizer).compiled_calls == 2


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize("flags", [["--data", "ring"], ["--model", "dcgan", "--width", "2", "--image-size", "16"]])
def test_nor_do_training_and_its_scores(flags, tmp_path):
    main = pytest.importorskip("curvgan._cli.main").main
    with stand_ins.without_float64():
        assert main(["train", *flags, "--steps", "2", "--batch-size", "8", "--out", str(tmp_path / "run")]) == 0
        found = curvgan.load_run(tmp_path / "run").score("pixels", 40)
    assert found.to_dict() == pytest.approx(curvgan.load_run(tmp_path / "run").score("pixels", 40).to_dict())


def test_float64_on_mps_is_refused_with_the_fix():
    with pytest.raises(curvgan.CurvganError, match="--dtype float32"):
        basics(4, torch.device("mps"), "float64")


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


@pytest.mark.cuda
def test_the_replicas_of_the_function_data_parallel_get_the_rules():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    layer, seen = nn.Conv2d(2, 2, 3).cuda(), []
    layer.register_forward_hook(lambda _, __, y: seen.append((threading.get_ident(), y.grad_fn.name())))
    with curvgan.fast_double_backward():
        nn.parallel.data_parallel(layer, torch.randn(4, 2, 5, 5, device="cuda"), [0, 1])
    assert seen == [(threading.get_ident(), "_ConvolutionBackward")] * 2
