"""What the releases wrote. 7e23207 wrote the runs named v1, b1bdc4d own_v3 and comparison_v2, and 511350a the rest."""

import json
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("tyro")
import curvgan
from curvgan._cli.main import main
from curvgan._runs.recipes import builtin
from tests.helpers.runs import checkpoint
from tests.helpers.runs import config
from tests.helpers.runs import RING
from tests.helpers.runs import metrics
from tests.helpers.runs import train

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(path.parent.name for path in STORED.glob("*/checkpoint.pt"))
pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture(autouse=True)
def _among_copies(tmp_path, monkeypatch):
    """The paths are edited, as the docs say to do where files have moved."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace("/tmp/study", tmp_path.resolve().as_posix()))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_and_goes_on_in_todays_format(name):
    stored, run = checkpoint(name), curvgan.load_run(name)
    torch.testing.assert_close({key: run.modules[key].state_dict() for key in "GD"}, stored["players"], rtol=0, atol=0)
    assert all(curvgan.load_run(name, step).sample(2).isfinite().all() for step in run.steps)
    old_config = Path(name, "config.json").read_bytes()
    assert train(name, run.step + 1, "--resume") == 0
    Path(name, "config.json").write_bytes(old_config)  # as after a kill between the two files
    assert train(name, run.step + 2, "--resume") == 0
    assert (checkpoint(name)["format_version"], config(name)["format_version"]) == (4, 4)
    assert [line["step"] for line in metrics(name)] == list(range(1, run.step + 3))
    assert train("fork", 1, "--init-from", name) == 0


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        *((name, f"{name}/continued.jsonl") for name in ("own_v2", "array_v2", "images_v2", "own_v3")),
        *((name, f"{name}_in_v2/metrics.jsonl") for name in ("own_v1", "array_v1")),
    ],
)
def test_a_run_goes_on_as_the_release_took_it_on(name, reference):
    """So it keeps its model's arguments, its pixel range and its alpha channel."""
    expected = [json.loads(line) for line in Path(reference).read_text().splitlines()]
    assert train(name, len(expected), "--resume") == 0
    assert metrics(name)[-1]["losses"] == pytest.approx(expected[-1]["losses"], rel=1e-4)


def test_format_one_keeps_its_defaults_whatever_todays_are(monkeypatch):
    """Its release took the same run on to step 4, and left ``continued.pt``."""
    monkeypatch.setitem(builtin.MODELS["dcgan"].defaults, "channels", 3)
    monkeypatch.setitem(curvgan.optim.ACGD.__init__.__kwdefaults__, "beta", 0.5)
    assert train("images_v1", 4, "--resume") == 0
    expected, run = torch.load("images_v1/continued.pt", weights_only=True), curvgan.load_run("images_v1")
    for player, module in run.modules.items():
        for name, parameter in module.named_parameters():
            torch.testing.assert_close(parameter.detach(), expected["players"][player][name], rtol=1e-6, atol=1e-8)


def test_every_command_takes_a_run_of_format_one():
    assert train("run_v1", 3, "--resume") == 0
    train("fresh", 3, *RING, "--optimizer", "consensus", "--ema", "0.9")
    assert metrics("run_v1")[-1]["losses"] == pytest.approx(metrics("fresh")[-1]["losses"], rel=1e-4)
    assert main(["profile", "--checkpoint", "run_v1/checkpoint.pt", "--backend", "fast"]) == 0
    assert main(["spectrum", "--checkpoint", "run_v1", "--batches", "2", "--json", "s.json"]) == 0
    report = json.loads(Path("s.json").read_text())
    assert (len(report["jacobian"]), report["step_size"]["exact"], report["nash"]["answer"]) == (6, True, "no")
    assert Path("spectrum.png").exists()


@pytest.mark.parametrize("name", ["own_v1", "own_v2"])
def test_a_stored_average_gets_spectral_vectors_that_fit(name):
    layer = curvgan.load_run(name, average=True).modules["G"].eval()[0]
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=1e-6)


def first_curve(comparison):
    """Return the stored numbers under today's name for their measure."""
    curve = json.loads(Path(comparison, "compare.json").read_text())["runs"][0]["curve"]
    assert {point["measure"] for point in curve} == {"KID on pixels features"}
    return [point | {"measure": "KID on raw values"} for point in curve]


def test_a_comparison_keeps_its_trials_and_may_grow(capsys):
    before = first_curve("comparison_v1")
    words = "compare --model own.py:build --batch-size 4 --methods sgd --steps 2 --evaluations 1 --count 20"
    command = [*words.split(), "--out", "comparison_v1", "--seeds", "2"]
    source = Path("own.py").read_text()
    Path("own.py").write_text(source.replace("Tanh", "ReLU"))
    assert main(command) == 2
    Path("own.py").write_text(source)
    assert main(command) == main(command) == 0
    assert "1 of 2 runs are done already" in capsys.readouterr().out
    assert json.loads(Path("comparison_v1/compare.json").read_text())["runs"][0]["curve"] == before


def test_a_comparison_of_points_keeps_its_ranking_until_another_is_named():
    before = first_curve("comparison_v2")
    options = {"data": "ring", "steps": 2, "evaluations": 1, "count": 20, "out": "comparison_v2", "quiet": True}
    kept = curvgan.compare(None, ["adam"], seeds=2, **options)
    assert (kept.runs[0]["curve"], kept.runs[1]["curve"][0]["measure"]) == (before, before[0]["measure"])
    ranked = curvgan.compare(None, ["adam"], seeds=2, rank_by="sliced", **options)
    assert ranked.runs[0]["score"] == before[-1]["sliced_distance"]
