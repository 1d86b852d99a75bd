import json
import math
from pathlib import Path

import pytest
import torch

pytest.importorskip("tyro")
import curvgan
from curvgan._cli.main import main
from curvgan._training.trainer import Trainer

OWN = """
import torch, curvgan

def bowl(seed):
    x, y = (torch.full((1,), 1.0 + seed, dtype=torch.float64, requires_grad=True) for _ in "xy")
    game = curvgan.Game({"x": x, "y": y}, lambda: (x * x - y * y).sum() / 2, maximize="y")
    return curvgan.Setup(game, tuple, score=lambda: x.abs())

def unscored():
    return bowl(0).game, ()

class Scaled(curvgan.optim.DirectionOptimizer):
    def __init__(self, game, base, *, factor: float = 1.0):
        super().__init__(game, base, factor=factor)

    def direction(self, point):
        return self.factor * point.field() * (1 if self.factor > 0 else {}["a slip"])
"""
BOWL = ["--model", "own.py:bowl", "--steps", "4", "--evaluations", "2"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)


def compare(out, *flags, status=0):
    assert main(["compare", "--out", out, *flags]) == status
    return json.loads(Path(out, "compare.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_the_table_has_the_closed_form(jobs, capsys):
    own = "own.py:Scaled --base sgd --factor 0.5"
    report = compare("c", *BOWL, "--methods", "sgd", own, "--rates", "0.5", "1e200", "--jobs", jobs, "--json", "r.json")
    cells = {(cell["method"], cell["lr"]): cell for cell in report["table"]}
    for method, shrink in (("sgd", 0.5**4), (own, 0.75**4)):
        good, bad = cells[method, 0.5], cells[method, 1e200]
        assert [good[key] for key in ("least", "median", "most")] == pytest.approx([shrink, 2 * shrink, 3 * shrink])
        assert (good["best"], bad["best"], bad["median"], bad["failures"]) == (True, False, None, {"diverged": 3})
    assert (report["threshold"], cells["sgd", 0.5]["survived"], cells[own, 0.5]["survived"]) == (0.2, 3, 0)
    assert json.loads(Path("r.json").read_text()) == report
    assert "3 diverged" in capsys.readouterr().out
    assert all(Path("c", name).stat().st_size for name in ("table.txt", "curves.png", "rates.png"))
    assert curvgan.load_run(report["runs"][0]["folder"]).own_score() == 0.5**4


def test_a_stopped_comparison_goes_on_and_may_grow(monkeypatch):
    flags = "--data", "ring", "--width", "4", "--batch-size", "8", "--count", "50", "--steps", "6", "--methods", "adam"
    whole, advance, taken = compare("whole", *flags, "--seeds", "2"), Trainer.advance, []

    def counted(self, **options):
        taken.append(self.step)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return advance(self, **options)

    monkeypatch.setattr(Trainer, "advance", counted)
    monkeypatch.setattr("curvgan._comparison.trials.SAVE_SECONDS", 0)
    assert main(["compare", "--out", "parts", *flags, "--seeds", "1"]) == 130
    compare("parts", *flags, "--seeds", "1")
    parts = compare("parts", *flags, "--seeds", "2", "--resume")
    assert taken == [0, 1, 2, 3, 4, 4, 5, *range(6)]
    scores = [[(p["step"], p["score"]) for run in report["runs"] for p in run["curve"]] for report in (whole, parts)]
    assert scores[0] == scores[1]
    assert Path("parts/samples.png").exists()


def test_equal_time_counts_the_steps_alone(monkeypatch):
    costs = iter([250] * 4 + [500] * 2)
    monkeypatch.setattr("curvgan._training.trainer.timed", lambda work, _: (work(), next(costs)))
    report = compare("c", "--model", "own.py:unscored", "--methods", "sgd", "cgd", "--seconds", "1", "--seeds", "1")
    assert [(run["steps"], run["seconds"]) for run in report["runs"]] == [(4, 1), (2, 1)]
    assert (report["measure"], report["runs"][0]["curve"][0]["score"]) == (
        "The field's length",
        pytest.approx(math.sqrt(2)),
    )


def test_a_slip_in_one_method_costs_no_other(capsys):
    report = compare("c", *BOWL, "--seeds", "1", "--methods", "own.py:Scaled --factor 0", "sgd", status=1)
    assert [run["status"] for run in report["runs"]] == ["error", "finished"]
    assert "KeyError: 'a slip'" in capsys.readouterr().out


def test_results_of_other_settings_or_code_are_never_mixed_in(capsys):
    flags = *BOWL, "--seeds", "1", "--methods", "sgd"
    compare("c", *flags)
    before = {path: path.read_bytes() for path in Path("c").rglob("*.*") if path.is_file()}
    assert main(["compare", "--out", "c", *flags, "--steps", "5"]) == 2
    assert "made with steps 4, not 5" in capsys.readouterr().err
    Path("own.py").write_text(OWN.replace("1.0 + seed", "2.0 + seed"))
    assert main(["compare", "--out", "c", *flags]) == 2
    assert {path: path.read_bytes() for path in before} == before
    Path("mine").mkdir(), Path("mine/table.txt").write_text("mine")
    assert main(["compare", "--out", "mine", *flags]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "sgd", "nosuch"], "Unknown optimizer"),
        (["--methods", "consensus", "sgd", "--gamma", "1"], "For sgd: --gamma does not apply"),
        (["--methods", "sgd --seed 1"], "Use --seeds"),
        (["--methods", "sgd --lr '1"], "Check its quotes"),
        (["--rates", "1", "--lr-d", "1"], "--rates sets all"),
        (["--rates", "0"], "above zero"),
        (["--seconds", "1"], "Choose one"),
        (["--seeds", "0"], "0 runs"),
        (["--seeds", "1000000000"], "2,000,000,000 runs"),
    ],
)
def test_a_slip_is_refused_before_any_run(flags, message, capsys):
    assert main(["compare", "--out", "c", *BOWL, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("c").exists()


def test_shaping_makes_prisoners_cooperate():
    flags = "--model", "ipd", "--steps", "100", "--seeds", "2", "--evaluations", "1"
    plain, lola, sos = compare("c", *flags, "--methods", "simultaneous", "lola", "sos")["table"]
    assert plain["least"] > 0.95
    assert max(lola["most"], sos["most"]) < 0.15


def test_newton_solves_the_gaussian_in_a_few_steps():
    flags = "--model", "gaussian", "--points", "500", "--steps", "8", "--seeds", "2", "--evaluations", "1"
    report = compare("c", *flags, "--methods", "simultaneous --lr 0.5", "complete-newton")
    assert (report["table"][0]["least"] > 1e-2, report["table"][1]["most"] < 1e-12) == (True, True)
    run = curvgan.load_run(report["runs"][1]["folder"])
    slopes = torch.autograd.grad(run.game.loss(*run.batches()()), run.game.parameters())
    assert torch.cat(slopes).norm() < 1e-12
