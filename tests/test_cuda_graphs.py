"""Replayed plans and draws, on a simulated GPU."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import losses, optim
from curvgan._compiler import cuda_graphs
from curvgan._compiler.codegen.inductor import on_one_device
from curvgan._compiler.runtime.replaying import Capturable, first_run, obstacle_in
from curvgan._copies import clones, copy_all
from tests import games, stand_ins
from tests.oracles import error
from tests.test_optimizers import OPTIMIZERS, everything
from tests.test_whole_steps import assert_agree, stateful

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def deep(layers, momentum=0.1):
    def block():
        return nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=momentum), nn.SiLU(), nn.Dropout(0.2)

    return nn.Sequential(*(module for _ in range(layers) for module in block())).double()


def deep_game(layers, backend="fast"):
    torch.manual_seed(0)
    G, D = deep(layers), nn.Sequential(deep(layers), nn.Linear(8, 1).double())
    return curvgan.Game({"G": G, "D": D}, lambda x, z: losses.minimax(D(x), D(G(z))), maximize="G", backend=backend)


def assert_right_products(game, *batch):
    vectors = torch.randn(3, sum(p.numel() for p in game.parameters(game.players[1])), dtype=torch.float64)
    found = []
    for backend in ("compiled", "autograd"):
        with game.preserved(), game.linearize(*batch, backend=backend) as point:
            found.append(point.block(*game.players) @ vectors.T)
    assert error(*found) < 1e-10


@pytest.mark.parametrize("name", ["consensus", "acgd", "alternating"])
def test_replayed_steps_are_the_eager_ones_and_capture_nothing_new(name, gpu):
    ends = []
    for compiled in (False, True):
        game, (real, z) = stateful()
        optimizer = OPTIMIZERS[name](game)
        optimizer.compile(strict=True) if compiled else None
        infos = [optimizer.step(torch.randn_like(real), z) for _ in range(3)]
        captures, replays = gpu.captures, gpu.launches["replay"]
        infos += [optimizer.step(torch.randn_like(real), z) for _ in range(3)]
        ends.append((everything(game, optimizer), [(info.losses, info.aux) for info in infos]))
    assert gpu.captures == captures
    assert gpu.launches["replay"] >= replays + 3 * 2
    assert_agree(*ends)


def test_the_compiled_backend_captures_each_plan_once(gpu):
    ends, captures = [], []
    for backend in ("autograd", "compiled"):
        optimizer = optim.CGD(game := deep_game(1, backend), lr=0.1, rtol=1e-10)
        for _ in range(5):
            optimizer.step(*torch.randn(2, 16, 8).double())
            captures.append(gpu.captures)
        ends.append(everything(game, optimizer))
    assert 0 < captures[-4] == captures[-1]
    assert len(gpu.streams) == 1
    assert gpu.emptyings == gpu.captures
    assert_agree(*ends)


def test_points_that_are_open_together_each_give_their_own_products(gpu):
    game, (real, z) = games.zero_sum()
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
            captures, replays = gpu.captures, gpu.launches["replay"]
            real, fake = (torch.randn(16, 8).double().requires_grad_() for _ in range(2))
            scores = D(real), D(fake)
            slopes = torch.autograd.grad(scores[0].sum() + scores[1].sum(), (real, fake), create_graph=True)
            loss = F.softplus(scores[1] - scores[0]).mean() + sum(slope.square().sum() for slope in slopes)
            gradients.append(torch.autograd.grad(loss, list(D.parameters())))
        ends.append((gradients, D.state_dict(), torch.rand(3)))
    assert (gpu.captures, gpu.launches["replay"]) == (captures, replays + 2 * 4)  # draws, forward and two pullbacks
    assert_agree(*ends)


def warm_launches(gpu, layers):
    game, batch = deep_game(layers), torch.randn(2, 16, 8).double()
    optimizer = optim.Consensus(game, torch.optim.Adam(game.parameters()), gamma=0.1)
    optimizer.compile(generate=False, strict=True)
    for _ in range(4):
        optimizer.step(*batch)
    gpu.launches.clear()
    with pytest.MonkeyPatch.context() as patch:
        reads = stand_ins.count_reads(patch)
        optimizer.step(*batch)
    assert len(reads) == 1
    return gpu.launches.copy()


def test_a_warm_step_waits_once_and_takes_no_more_launches_for_more_layers(gpu):
    few, many = warm_launches(gpu, 1), warm_launches(gpu, 4)
    assert few == many
    assert many["replay"] == 3  # the draws, the loss with its gradients, and the product
    assert not many["bernoulli_"] + many["copy_"]
    assert many.total() <= 46


@pytest.mark.parametrize(
    "between",
    [
        lambda: torch.rand(3),
        lambda: torch.manual_seed(5),
        lambda: torch.set_rng_state(torch.get_rng_state()),
        lambda: torch.ones(2).bernoulli_(0.5, generator=torch.Generator().manual_seed(1)),
    ],
)
def test_draws_that_are_put_off_are_the_plain_ones_whatever_happens_to_the_generator(between, gpu):
    D, ends = deep(3), []

    def loss(x):
        y = D(x)
        between()
        with torch.random.fork_rng(devices=[]):
            forked = D(y + torch.randn_like(y))
        return (D(y) * forked).sum()

    for function in (loss, curvgan.compile(loss, strict=True)):
        torch.manual_seed(1)
        ends.append([function(torch.randn(16, 8).double()).detach() for _ in range(5)] + [torch.rand(3)])
    assert_agree(*ends)
    gpu.launches.clear()
    function(torch.ones(16, 8).double())
    assert (gpu.launches["bernoulli_"] < 2, gpu.launches["replay"] >= 3) == (True, True)


def test_replayed_draws_that_differ_are_not_used(gpu):
    def swap(graph):
        if any(op.overloadpacket is torch.ops.aten.bernoulli_ for op, *_ in graph.calls):
            graph.made[-1].copy_(1 - graph.made[-1])

    D, ends, gpu.after_replay = deep(3), [], swap
    for function in (D, curvgan.compile(lambda x: D(x), strict=True)):
        torch.manual_seed(1)
        ends.append([function(torch.randn(16, 8).double()).detach() for _ in range(4)])
    assert_agree(*ends)


def test_a_batch_norm_that_reads_its_count_still_compiles_whole(gpu):
    D, twin, x = deep(1, momentum=None), deep(1, momentum=None), torch.randn(3, 16, 8).double()
    twin.load_state_dict(D.state_dict())
    for module in (curvgan.compile(D, strict=True), twin):
        [module(batch) for batch in x]
    assert_agree(D.state_dict(), twin.state_dict())


def test_no_graph_uses_a_workspace_that_goes_with_another(gpu):
    layer, x = nn.Linear(3, 3).double(), torch.randn(4, 3).double()
    first, second = (curvgan.compile(lambda x, k=k: layer(x).pow(k), strict=True) for k in (2, 3))
    for function in (first, second) * 2:
        function(x)
    pools = [graph.workspace["pool"] for graph in gpu.living() if graph.workspace]
    assert len(pools) == len(set(pools)) == 2
    del first, function
    gc.collect()
    assert_agree(second(x), layer(x) ** 3)
    assert len(gpu.living()) == 1


def test_a_failed_capture_leaves_the_generator_and_the_allocator_usable(gpu):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        cuda_graphs.capture(lambda: [x * x.item()], x.device, cuda_graphs.new_pool())
    assert torch.rand(2).isfinite().all()
    assert not gpu.open_pools
    assert gc.isenabled()


def fail(graph):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("message", "loss", "after_replay"),
    [
        ("linalg.* waits for the host", lambda v: (v.view(2, 2) + 3 * torch.eye(2)).logdet(), id),
        ("out of memory", lambda v: v.sin().sum(), fail),
        ("first replay gave other results", lambda v: v.sin().sum(), lambda graph: graph.scramble()),
    ],
)
def test_what_cannot_be_captured_says_so_once_and_runs_uncaptured(message, loss, after_replay, gpu):
    gpu.after_replay = after_replay
    x, y = (torch.tensor([1.0, -1, 2, 0.5], dtype=torch.float64, requires_grad=True) for _ in "xy")
    game = curvgan.Game({"x": x, "y": y}, lambda: loss(x * y.exp()), maximize="y")
    with pytest.warns(curvgan.CurvganWarning, match=message):
        assert_right_products(game)
    assert_right_products(game)


def test_a_result_that_is_all_rounding_noise_does_not_void_a_replay(gpu):
    def noisy(x):
        return [100 * x, torch.rand_like(x) / 1000, torch.zeros_like(x)]

    def replay_after(damage):
        gpu.after_replay = damage
        return first_run(Capturable(noisy, 3, None), [], [torch.ones(50)], torch.device("cpu"), (0, 0))[1]

    assert replay_after(id) is not None
    with pytest.warns(curvgan.CurvganWarning, match="first replay"):
        assert replay_after(lambda graph: graph.scramble()) is None


@pytest.mark.cuda
def test_the_peak_of_a_replayed_call_includes_the_memory_of_its_graphs():
    weight = torch.randn(4096, 8, device="cuda", requires_grad=True)
    compiled = curvgan.compile(lambda x: (x @ weight.T).tanh().sum(), generate=False)
    x = torch.randn(2048, 8, device="cuda")
    peaks = [curvgan.measure.peak_bytes(lambda: compiled(x).backward(), x.device) for _ in range(6)]
    assert peaks[-1] >= 4096 * 2048 * 4
    assert curvgan.measure.peak_bytes(x.clone, x.device) == x.nbytes


def test_a_large_plan_is_not_captured(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_BYTES", 100)
    game, batch = games.zero_sum()
    assert_right_products(game, *batch)
    assert not gpu.captures


def test_nothing_is_replayed_inside_the_users_own_capture(gpu, monkeypatch):
    D, x = deep(3), torch.randn(16, 8).double()
    compiled = curvgan.compile(lambda x: D(x), strict=True)
    [compiled(x) for _ in range(4)]
    gpu.launches.clear()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    compiled(x)
    assert (gpu.launches["replay"], gpu.launches["bernoulli_"]) == (0, 3)


def test_a_scalar_on_the_host_is_moved_and_any_other_tensor_there_is_named(gpu):
    on_device, scalar = torch.ones(2, device="meta"), torch.tensor(2.0)
    assert [tensor.device.type for tensor in on_one_device([on_device, scalar])] == ["meta", "meta"]
    assert obstacle_in(torch.fx.Graph(), [on_device, scalar]) is None
    assert "several devices" in obstacle_in(torch.fx.Graph(), [on_device, torch.ones(2)])


def test_copies_take_one_launch_for_each_dtype_and_one_for_each_odd_pair(gpu):
    last = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    usual = [torch.randn(3), torch.tensor(7), last, torch.randn(2, 3).T, torch.tensor([1, 2])]
    odd = [torch.randn(6)[::2], torch.randn(2, dtype=torch.complex64).conj()]
    gpu.launches.clear()
    copies = clones([*usual, *odd])
    assert (gpu.launches["_foreach_copy_"], gpu.launches["copy_"]) == (2, 2)
    torch.testing.assert_close(copies, [*usual, *odd], rtol=0, atol=0)
    before = copies[0]._version
    copy_all(copies[:1], usual[:1])
    assert copies[0]._version > before


@pytest.mark.cuda
def test_replayed_draws_on_a_gpu_are_the_plain_ones():
    D, ends = deep(4).cuda(), []
    for function in (D, curvgan.compile(lambda x: D(x), generate=False, strict=True)):
        torch.manual_seed(1)
        replays = cuda_graphs.Captured.replays
        ends.append([function(torch.randn(16, 8, device="cuda").double()).detach() for _ in range(6)])
    assert cuda_graphs.Captured.replays - replays >= 8
    assert_agree(*ends)


@pytest.mark.cuda
def test_a_failed_capture_on_a_gpu_leaves_it_usable():
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError):
        cuda_graphs.capture(lambda: [x * x.item()], x.device, cuda_graphs.new_pool())
    assert torch.rand(2, device="cuda").isfinite().all()
    assert cuda_graphs.capture(lambda: [x + 1], x.device, cuda_graphs.new_pool()).replay()[0].item() == 2
