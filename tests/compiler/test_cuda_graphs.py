"""Replayed plans and draws, on the device in the host's memory."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import optim
from curvgan._compiler.runtime.captured_phases import Capturable, first_run
from curvgan._torch import cuda_graphs
from curvgan._torch.copies import clones, copy_all
from tests.helpers import games
from tests.helpers.launching import deep, deep_game, normal
from tests.helpers.methods import OPTIMIZERS, everything
from tests.helpers.oracles import error
from tests.helpers.steps import assert_agree, stateful

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def assert_right_products(game, *batch):
    vectors = normal(3, sum(p.numel() for p in game.parameters(game.players[1])))
    found = []
    for backend in ("compiled", "autograd"):
        with game.preserved(), game.linearize(*batch, backend=backend) as point:
            found.append(point.block(*game.players) @ vectors.T)
    assert error(*found) < 1e-10


@pytest.mark.parametrize("name", ["consensus", "acgd", "alternating"])
def test_replayed_steps_are_the_eager_ones_and_capture_nothing_new(name, gpu):
    ends = []
    for compiled in (False, True):
        game, (real, z) = stateful(device="cuda")
        optimizer = OPTIMIZERS[name](game)
        optimizer.compile(strict=True) if compiled else None
        infos = [optimizer.step(torch.randn_like(real), z) for _ in range(3)]
        captures = gpu.captures
        with gpu.counting() as counts:
            infos += [optimizer.step(torch.randn_like(real), z) for _ in range(3)]
        ends.append((everything(game, optimizer), [(info.losses, info.aux) for info in infos], normal(3)))
    assert gpu.captures == captures
    assert counts.launches["replay"] >= 3 * 2
    assert_agree(*ends)


def test_the_compiled_backend_captures_each_plan_once(gpu):
    ends, captures = [], []
    for backend in ("autograd", "compiled"):
        optimizer = optim.CGD(game := deep_game(1, backend), lr=0.1, rtol=1e-10)
        for _ in range(5):
            optimizer.step(*normal(2, 16, 8))
            captures.append(gpu.captures)
        ends.append(everything(game, optimizer))
    assert 0 < captures[-4] == captures[-1]
    assert gpu.streams == 1
    assert gpu.emptyings == gpu.captures
    assert_agree(*ends)


def test_points_that_are_open_together_each_give_their_own_products(gpu):
    game, (real, z) = games.zero_sum(device="cuda")
    batches = [(real, torch.randn_like(z)) for _ in range(5)]
    assert_right_products(game, real, z)
    for _ in range(2):
        captures, points = gpu.captures, [game.linearize(*batch, backend="compiled") for batch in batches]
        for point, batch in zip(points, batches, strict=True):
            plain = game.linearize(*batch, backend="autograd")
            assert_agree(*(own.block("G", "D") @ plain.grad("D") for own in (point, plain)))
        del points, point
    assert gpu.captures == captures


def test_a_compiled_critic_is_replayed_for_real_and_fake_samples_and_their_penalty(gpu):
    ends = []
    for wrap in (lambda module: module, curvgan.compile):
        torch.manual_seed(0)
        D, gradients = wrap(deep(3)), []
        for _ in range(5):
            captures = gpu.captures
            with gpu.counting() as counts:
                real, fake = (normal(16, 8).requires_grad_() for _ in range(2))
                scores = D(real), D(fake)
                slopes = torch.autograd.grad(scores[0].sum() + scores[1].sum(), (real, fake), create_graph=True)
                loss = F.softplus(scores[1] - scores[0]).mean() + sum(slope.square().sum() for slope in slopes)
                gradients.append(torch.autograd.grad(loss, list(D.parameters())))
        ends.append((gradients, D.state_dict(), normal(3)))
    assert (gpu.captures, counts.launches["replay"]) == (captures, 2 * 4)  # draws, forward and two pullbacks
    assert_agree(*ends)


@pytest.mark.parametrize(
    "between",
    [
        lambda: normal(3),
        lambda: torch.manual_seed(5),
        lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()),
        lambda: torch.ones(2, device="cuda").bernoulli_(0.5, generator=torch.Generator("cuda").manual_seed(1)),
    ],
)
def test_draws_that_are_put_off_are_the_plain_ones_whatever_happens_to_the_generator(between, gpu):
    D, ends = deep(3), []

    def loss(x):
        y = D(x)
        between()
        with torch.random.fork_rng(devices=[0]):
            forked = D(y + torch.randn_like(y))
        return (D(y) * forked).sum()

    for function in (loss, curvgan.compile(loss, strict=True)):
        torch.manual_seed(1)
        ends.append([function(normal(16, 8)).detach() for _ in range(5)] + [normal(3)])
    assert_agree(*ends)
    with gpu.counting() as counts:
        function(normal(16, 8))
    assert (counts.launches["native_dropout"], counts.launches["replay"] >= 3) == (0, True)


def test_replayed_draws_that_differ_are_not_used(gpu):
    def spoil(graph):
        if any(name == "native_dropout" for name, _ in graph.operators):
            spoiled.append(graph.scramble())

    D, ends, spoiled, gpu.after_replay = deep(3), [], [], spoil
    for function in (D, curvgan.compile(lambda x: D(x), strict=True)):
        torch.manual_seed(1)
        ends.append([function(normal(16, 8)).detach() for _ in range(4)])
    assert len(spoiled) == 1
    assert_agree(*ends)


def test_a_batch_norm_that_reads_its_count_still_compiles_whole(gpu):
    D, twin, x = deep(1, momentum=None), deep(1, momentum=None), normal(3, 16, 8)
    twin.load_state_dict(D.state_dict())
    for module in (curvgan.compile(D, strict=True), twin):
        [module(batch) for batch in x]
    assert_agree(D.state_dict(), twin.state_dict())


def test_no_graph_uses_a_workspace_that_goes_with_another(gpu):
    layer, x = nn.Linear(3, 3).to("cuda", torch.float64), normal(4, 3)
    first, second = (curvgan.compile(lambda x, k=k: layer(x).pow(k), strict=True) for k in (2, 3))
    for function in (first, second) * 2:
        function(x)
    pools = [graph.workspace for graph in gpu.living() if graph.workspace]
    assert len(pools) == len(set(pools)) == 2
    del first, function
    gc.collect()
    assert_agree(second(x), layer(x) ** 3)
    assert len(gpu.living()) == 1


def test_a_failed_capture_leaves_the_generator_and_the_allocator_usable(gpu):
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        cuda_graphs.capture(lambda: [x * x.item()], x.device, cuda_graphs.GraphPool())
    assert normal(2).isfinite().all()
    assert not gpu.recording
    assert gc.isenabled()


def fail(graph):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("message", "loss", "after_replay"),
    [
        ("linalg.* waits for the host", lambda v: (v.view(2, 2) + 3 * torch.eye(2, device="cuda")).logdet(), id),
        ("out of memory", lambda v: v.sin().sum(), fail),
        ("first replay gave other results", lambda v: v.sin().sum(), lambda graph: graph.scramble()),
    ],
)
def test_what_cannot_be_captured_says_so_once_and_runs_uncaptured(message, loss, after_replay, gpu):
    gpu.after_replay = after_replay
    x, y = (torch.tensor([1.0, -1, 2, 0.5], dtype=torch.float64, device="cuda", requires_grad=True) for _ in "xy")
    game = curvgan.Game({"x": x, "y": y}, lambda: loss(x * y.exp()), maximize="y")
    with pytest.warns(curvgan.CurvganWarning, match=message):
        assert_right_products(game)
    assert_right_products(game)


def test_a_result_that_is_all_rounding_noise_does_not_void_a_replay(gpu):
    def noisy(x):
        return [100 * x, torch.rand_like(x) / 1000, torch.zeros_like(x)]

    def replay_after(damage):
        gpu.after_replay = damage
        x = torch.ones(50, device="cuda")
        return first_run(Capturable(noisy, 3, None), [], [x], x.device, cuda_graphs.GraphPool())[1]

    assert replay_after(id) is not None
    with pytest.warns(curvgan.CurvganWarning, match="first replay"):
        assert replay_after(lambda graph: graph.scramble()) is None


@pytest.mark.cuda
@pytest.mark.real_gpu(reason="it reads the statistics of CUDA's caching allocator")
def test_the_peak_of_a_replayed_call_includes_the_memory_of_its_graphs():
    weight = torch.randn(4096, 8, device="cuda", requires_grad=True)
    compiled = curvgan.compile(lambda x: (x @ weight.T).tanh().sum(), generate=False)
    x = torch.randn(2048, 8, device="cuda")
    peaks = [curvgan.measure.peak_bytes(lambda: compiled(x).backward(), x.device) for _ in range(6)]
    assert peaks[-1] >= 4096 * 2048 * 4
    assert curvgan.measure.peak_bytes(x.clone, x.device) == x.nbytes


def test_a_large_plan_is_not_captured(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_BYTES", 100)
    game, batch = games.zero_sum(device="cuda")
    assert_right_products(game, *batch)
    assert not gpu.captures


def test_nothing_is_replayed_inside_the_users_own_capture(gpu):
    D, x = deep(3), normal(16, 8)
    compiled = curvgan.compile(lambda x: D(x), strict=True)
    [compiled(x) for _ in range(4)]
    theirs = cuda_graphs.capture(lambda: [compiled(x).detach()], x.device, cuda_graphs.GraphPool())
    assert [name for name, _ in theirs.graph.operators].count("native_dropout") == 3
    ends = []
    for function in (lambda: theirs.replay()[0], lambda: D(x).detach()):
        torch.manual_seed(1)
        ends.append(function())
    assert_agree(*ends)


def test_copies_take_one_launch_for_each_dtype_and_one_for_each_odd_pair(gpu):
    with torch.device("cuda"):
        last = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
        usual = [torch.randn(3), torch.tensor(7), last, torch.randn(2, 3).T, torch.tensor([1, 2])]
        odd = [torch.randn(6)[::2], torch.randn(2, dtype=torch.complex64).conj()]
    with gpu.counting() as counts:
        copies = clones([*usual, *odd])
    assert counts.launches == {"_foreach_copy_": 2, "copy_": 2}
    torch.testing.assert_close(copies, [*usual, *odd], rtol=0, atol=0)
    before = copies[0]._version
    copy_all(copies[:1], usual[:1])
    assert copies[0]._version > before


@pytest.mark.cuda
def test_replayed_draws_on_a_gpu_are_the_plain_ones():
    D, ends = deep(4), []
    for function in (D, curvgan.compile(lambda x: D(x), generate=False, strict=True)):
        torch.manual_seed(1)
        replays = cuda_graphs.Captured.replays
        ends.append([function(normal(16, 8)).detach() for _ in range(6)])
    assert cuda_graphs.Captured.replays - replays >= 8
    assert_agree(*ends)
