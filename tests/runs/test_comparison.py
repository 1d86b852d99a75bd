import json
import math
from pathlib import Path

import pytest
import torch

pytest.importorskip("tyro")
import curvgan
from curvgan._cli.main import main
from curvgan._runs.comparison.summary import summarise
from curvgan._runs.comparison.trials import Rules, Trial
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.settings.fields import Settings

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
    monkeypatch.setattr("curvgan._runs.comparison.trials.SAVE_SECONDS", 0)
    assert main(["compare", "--out", "parts", *flags, "--seeds", "1"]) == 130
    compare("parts", *flags, "--seeds", "1")
    parts = compare("parts", *flags, "--seeds", "2", "--resume")
    assert taken == [0, 1, 2, 3, 4, 4, 5, *range(6)]
    scores = [[(p["step"], p["score"]) for run in report["runs"] for p in run["curve"]] for report in (whole, parts)]
    assert scores[0] == scores[1]
    assert Path("parts/samples.png").exists()


def test_equal_time_counts_the_steps_alone(monkeypatch):
    costs = iter([250] * 4 + [500] * 2)
    monkeypatch.setattr("curvgan._runs.loop.trainer.timed", lambda work, _: (work(), next(costs)))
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


def test_an_edit_costs_only_the_trials_that_it_touches(capsys):
    Path("start.py").write_text("AT = 1.0")
    Path("strength.py").write_text("FACTOR = 0.5")
    Path("own.py").write_text("import start\n" + OWN.replace("1.0 + seed", "start.AT"))
    method = OWN.replace("        return self.factor", "        from strength import FACTOR\n        return FACTOR")
    Path("method.py").write_text(method)
    flags = *BOWL, "--seeds", "1", "--rates", "0.5", "--methods", "sgd", "method.py:Scaled --base sgd"

    def medians(*more):
        return [cell["median"] for cell in compare("c", *flags, *more)["table"]]

    assert medians() == [0.5**4, 0.75**4]
    untouched = Path("c/sgd/lr0.5-seed0/trial.json").stat().st_mtime_ns
    Path("strength.py").write_text("FACTOR = 0.25")
    assert main(["compare", "--out", "c", *flags]) == 2
    assert "strength.py changed since 1 of these 2 runs" in capsys.readouterr().err
    assert compare("c", *flags[:-1])["table"][0]["median"] == 0.5**4
    assert medians("--redo") == [0.5**4, 0.875**4]
    assert Path("c/sgd/lr0.5-seed0/trial.json").stat().st_mtime_ns == untouched
    Path("start.py").write_text("AT = 16.0")
    assert main(["compare", "--out", "c", *flags]) == 2
    assert medians("--redo") == [1, 16 * 0.875**4]


def test_a_method_that_raised_is_tried_afresh_once_it_is_mended():
    Path("method.py").write_text(OWN)
    flags = *BOWL, "--seeds", "1", "--methods", "method.py:Scaled --factor 0"
    compare("c", *flags, status=1)
    Path("method.py").write_text(OWN.replace('{}["a slip"]', "1"))
    assert compare("c", *flags)["runs"][0]["status"] == "finished"


def test_other_starting_weights_make_a_trial_stale(capsys):
    flags = *BOWL, "--seeds", "1", "--methods", "sgd", "--init-from", "start.pt"
    torch.save({"x": torch.ones(1)}, "start.pt")
    compare("c", *flags)
    torch.save({"x": torch.zeros(1)}, "start.pt")
    assert main(["compare", "--out", "c", *flags]) == 2
    assert "start.pt changed" in capsys.readouterr().err


@pytest.mark.parametrize("shift", [-0.5, -10])
def test_an_untrained_run_does_not_survive_where_scores_are_negative(shift):
    Path("own.py").write_text(OWN.replace("x.abs()", f"x.abs() + {shift}"))
    flags = *BOWL, "--seeds", "1", "--methods", "sgd", "--rates", "1e-9"
    assert [cell["survived"] for cell in compare("c", *flags)["table"]] == [0]
    assert [cell["survived"] for cell in compare("c", *flags, "0.01", "0.5")["table"]] == [0, 0, 1]
    assert [cell["survived"] for cell in compare("c", *flags, "0.9", "--threshold", str(shift + 0.1))["table"]] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("ends", "expected"),
    [([0.04, 0.1, 3.0], [True, True, False]), ([-0.001, 0.01, 3.0], [True, True, False]), ([29, 30], [False, False])],
)
def test_a_run_far_behind_the_best_does_not_survive(ends, expected):
    def point(score):
        return {"step": 1, "seconds": 1.0, "measure": "KID on random features", "score": score, "kid_error": 0.002}

    rules = Rules(None, 1, 1, "random", 100)
    trials = [Trial(str(end), Settings(), rules, Path(), None, str(end), {}) for end in ends]
    records = [{"status": "finished", "error": None, "warnings": [], "curve": [point(40), point(end)]} for end in ends]
    assert [run["survived"] for run in summarise(trials, records, None)["runs"]] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "sgd", "nosuch"], "Unknown optimizer"),
        (["--methods", "consensus", "sgd", "--gamma", "1"], "For sgd: --gamma does not apply"),
        (["--methods", "sgd", "adam --model own.py:unscored"], "scored in different ways"),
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


def test_points_are_ranked_by_a_distance_that_sees_modes(tmp_path):
    def build(law: str = "ring"):
        def sample():
            x = curvgan.data.mixture("ring", 4000)
            is_even = (torch.atan2(x[:, 1], x[:, 0]) * 4 / torch.pi).round() % 2 == 0
            return {"ring": x, "half": x[is_even], "blob": torch.randn_like(x) * x.std()}[law][:1500]

        G, D = curvgan.models.mlp(width=4)
        game = curvgan.Game({"G": G, "D": D}, lambda x: D(G(torch.randn(4, 16))).mean() - D(x).mean(), maximize="G")
        return curvgan.Setup(game, lambda: curvgan.data.mixture("ring", 500), sample)

    options = {"steps": 1, "seeds": 1, "evaluations": 1, "quiet": True, "out": tmp_path / "laws"}
    table = curvgan.compare(build, ["sgd"], grid={"law": ["ring", "half", "blob"]}, **options).table
    ring, half, blob = (row["median"] for row in table)
    assert 2 * ring < min(half, blob)


def test_the_table_counts_the_modes_that_a_run_holds(tmp_path, monkeypatch):
    three = curvgan.data.mixture_modes("ring")[:3].repeat(700, 1)
    monkeypatch.setattr("curvgan._runs.results.run.Run.sample", lambda _, count, seed=0: three[:count])
    result = curvgan.compare("mlp", ["sgd"], data="ring", steps=1, seeds=1, quiet=True, out=tmp_path / "ring")
    assert (result.table[0]["modes"], "modes" in str(result), "modes" in result.to_csv()) == (3, True, True)
