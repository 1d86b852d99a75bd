import copy
import json
from unittest import mock

import pytest
import torch

import curvgan
from benchmarks import (
    compiled,
    curvature,
    families,
    iterations,
    jax_steps,
    narrow,
    optimizers,
    products,
    scoring,
    steps,
    trainers,
    unrolling,
)
from tests.helpers import awkward, games, oracles
from tests.helpers.compiling import compilations


def run(benchmark, tmp_path, *flags):
    path = tmp_path / "result.json"
    benchmark.main(["--width", "2", "--batch-size", "2", "--rounds", "1", "--json", str(path), *flags])
    return json.loads(path.read_text())["tables"]


def test_the_products_benchmark_runs(tmp_path):
    tables = run(products, tmp_path, "--backends", "fast")
    assert [row["contestant"] for row in tables["Whole call of mixed_hvp"]] == [products.STOCK, "fast"]
    rows = {row["contestant"]: row for row in tables["Vector on G"]}
    assert rows["floor"]["MFLOP an image"] == rows["fast"]["MFLOP an image"] < rows[products.STOCK]["MFLOP an image"]
    assert all(row["error"] < 1e-2 for name, row in rows.items() if name != "floor")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_the_compiled_benchmark_runs_the_compiled_backend(tmp_path, traced, caplog):
    growth, precision = run(compiled, tmp_path, "--batch-sizes", "2", "4", "--no-solve").values()
    assert compilations(caplog) == 3  # one for each size, and one in bfloat16
    assert growth[0]["peak MiB"] < growth[1]["peak MiB"]
    assert precision[0]["product error"] == 0
    assert 1e-4 < precision[1]["product error"] < 0.2


@pytest.mark.filterwarnings("ignore")
def test_the_curvature_benchmark_finds_the_peers_largest_eigenvalue(tmp_path):
    pytest.importorskip("pyhessian")
    flags = "--networks", "dcgan-critic", "--backends", "fast", "--products", "20", "--peers", "PyHessian"
    [(peer, ours)] = run(curvature, tmp_path, *flags).values()
    assert ours["largest node"] == pytest.approx(peer["largest node"], rel=0.02)


@pytest.mark.filterwarnings("ignore")
def test_the_curvature_benchmark_takes_the_peers_gauss_newton_product(tmp_path):
    pytest.importorskip("curvlinops")
    [rows] = run(curvature, tmp_path, "--backends", "fast", "--peers", "curvlinops").values()
    assert [row["difference"] < 1e-4 for row in rows] == [True] * 6


def test_the_unrolling_benchmarks_contestants_take_the_same_step():
    G, D, batch = games.mini_pair()
    moves = []
    for name in (unrolling.BY_HAND, "Unrolled"):
        made = []
        with mock.patch.object(
            torch.optim, "Adam", lambda own, _, made=made: made.extend(own) or torch.optim.SGD(made, 1)
        ):
            unrolling.CONTESTANTS[name]((G, D), 3)(*batch)
        moves.append(oracles.flat(made) - oracles.flat([*G.parameters(), *D.parameters()]))
    assert oracles.error(*(move.detach() for move in moves)) < 1e-10


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_the_narrow_benchmark_compiles_each_way(tmp_path, traced, caplog, monkeypatch):
    baseline_takes_three_times_as_long(monkeypatch, narrow)
    narrow.main(["--families", "ring", "--rounds", "1", "--json", str(path := tmp_path / "narrow.json")])
    [consensus], [penalty] = json.loads(path.read_text())["tables"].values()
    assert consensus["compiled, speed-up"] == penalty["critic compiled, speed-up"] == 3
    assert compilations(caplog) >= 3


def test_the_scoring_benchmark_runs(tmp_path):
    scoring.main(["--counts", "100", "--features", "random", "--json", str(path := tmp_path / "scoring.json")])
    [row] = json.loads(path.read_text())["tables"]["Scoring"]
    assert (row["count"], row["peak MiB"] > 0, row["Fréchet distance"] > 0) == (100, True, True)


def test_the_floor_does_the_needed_work():
    G, D = curvgan.models.dcgan()
    for column in "GD":
        assert round(oracles.convolution_flops(products.floor(G, D, torch.randn(1, 100, 1, 1), column)) / 1e6) == 1241


@pytest.mark.filterwarnings("ignore")
def test_the_optimizers_benchmark_runs(tmp_path):
    acgd, _, methods, microbatches = run(optimizers, tmp_path, "--backends", "fast").values()
    assert acgd[-1]["contestant"] == "fast"
    assert {row["method"]: row["products"] for row in methods}["Consensus"] == 1
    assert microbatches[-1]["peak MiB"] < microbatches[-1]["joined, peak MiB"] / 2


@pytest.mark.parametrize("name", ["ring", "pinn"])
def test_the_steps_benchmark_sets_like_against_like(name):
    family = [part.double() for part in families.FAMILIES[name]()]
    loss = families.wagered_residual if name == "pinn" else families.minimax
    ends = []
    for contestant in (steps.BY_HAND, "eager"):
        G, D, *batch = copy.deepcopy(family)
        steps.CONTESTS["consensus"][contestant](loss, (G, D, *batch))()
        ends.append([*G.parameters(), *D.parameters()])
    torch.testing.assert_close(*ends, rtol=0, atol=1e-10)
    assert not torch.equal(ends[0][0], next(family[0].parameters()))


def test_the_steps_benchmark_runs(tmp_path):
    steps.main(["--families", "ring", "--rounds", "1", "--no-compile", "--json", str(path := tmp_path / "steps.json")])
    tables = json.loads(path.read_text())["tables"]
    assert [rows[0]["family"] for rows in tables.values()] == ["ring", "ring"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_the_trainers_benchmark_runs(tmp_path, monkeypatch):
    baseline_takes_three_times_as_long(monkeypatch, trainers)
    flags = "--iterations", "--habits", "tiny", "--rounds", "1", "--warmup", "3"
    trainers.main([*flags, "--json", str(path := tmp_path / "t.json")])
    [row] = json.loads(path.read_text())["tables"]["trainers"]
    assert [row[f"{way}, speed-up"] for way in ("networks", "step", "eager")] == [3, 3, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize("penalty", ["none", "R1", "WGAN-GP"])
def test_each_way_of_a_whole_iteration_trains_both_networks_alike(penalty, traced):
    ends = []
    for way in ("plain", "curvgan", "channels_last"):
        torch.manual_seed(0)
        family = families.Family(*(part.double() for part in families.resnet(width=2, batch=2)))
        first = [network[0].weight.detach().clone() for network in family[:2]]
        step = iterations.WAYS[way](family, penalty)
        ends.append([step() for _ in range(3)])
        assert not any(map(torch.equal, first, [network[0].weight for network in family[:2]]))
        if way == "curvgan":
            assert all(curvgan.explain(network).compiled_calls for network in family[:2])
        torch.testing.assert_close(ends[-1], ends[0], rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_the_trainers_benchmark_times_whole_iterations(tmp_path, traced, monkeypatch):
    monkeypatch.setitem(iterations.RECIPES, "dcgan", iterations.Recipe(lambda: families.dcgan(2, 2), "R1"))
    flags = "--iterations", "dcgan", "--peers", "channels_last", "--habits", "--rounds", "1"
    trainers.main([*flags, "--json", str(path := tmp_path / "t.json")])
    [row] = json.loads(path.read_text())["tables"]["iterations"]
    assert {"curvgan, speed-up", "channels_last, speed-up", "curvgan, wait in s"} < set(row)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize("habit", [habit for habit in trainers.HABITS if habit != "ragged"])
def test_ten_compiled_steps_of_each_habit_agree_with_plain_pytorch(habit):
    ends = []
    for way in ("plain", "networks", "step"):
        awkward.seed(0)
        with awkward.default_dtype(torch.float64):
            trainer = trainers.HABITS[habit]()
            step, seen = trainers.WAYS[way](trainer), []
            weights = [weight for network in trainer.networks for weight in network.parameters()]
            optimizer = torch.optim.SGD(weights, 1e-4)
            # The coin has four paths, and each starts eagerly. Ten compiled steps take more than ten calls.
            for _ in range(16):
                optimizer.zero_grad()
                seen = step(), [weight.grad for weight in weights]
                optimizer.step()
        ends.append((seen, weights))
        if way != "plain":
            assert curvgan.explain(step if way == "step" else trainer.networks[0]).compiled_calls >= 10
            torch.testing.assert_close(ends[-1], ends[0], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", jax_steps.FAMILIES)
def test_the_peer_in_jax_takes_the_same_step(name):
    jax = pytest.importorskip("jax")
    G, D, *batch = family = [part.double() for part in families.FAMILIES[name]()]
    with jax.enable_x64():
        theirs = jax_steps.consensus(name, copy.deepcopy(family), steps.RATE, steps.GAMMA)()
    steps.consensus_by_hand(families.wagered_residual if name == "pinn" else families.minimax, (G, D, *batch))()
    found = [torch.tensor(weight.tolist(), dtype=torch.float64) for player in theirs for weight in player]
    torch.testing.assert_close(found, [*G.parameters(), *D.parameters()], rtol=0, atol=1e-10)


def baseline_takes_three_times_as_long(monkeypatch, benchmark):
    """Every contestant still runs, but its time is made up."""

    def scripted(contestants, *args, **options):
        times = curvgan.measure.interleaved(contestants, *args, **options)
        return {name: 6.0 if name in (trainers.PLAIN, steps.BY_HAND) else 2.0 for name in times}

    monkeypatch.setattr(benchmark, "interleaved", scripted)
