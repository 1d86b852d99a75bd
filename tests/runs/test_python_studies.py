"""``curvgan.train`` and ``curvgan.compare``, with models and methods that no file holds."""

import argparse
import collections
import csv
import io
import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import curvgan

pytestmark = pytest.mark.usefixtures("undrawn")
BRIEF = {"steps": 4, "evaluations": 1, "quiet": True}
CELL = """
import torch, curvgan
START, log = 1.0, []

def bowl(seed=0, curvature: float = 1.0):
    x, y = (torch.full((1,), START + seed, dtype=torch.float64, requires_grad=True) for _ in "xy")
    game = curvgan.Game({"x": x, "y": y}, lambda: curvature * (x * x - y * y).sum() / 2, maximize="y")
    log.append(seed)
    return curvgan.Setup(game, tuple, score=lambda: x.abs())

class Scaled(curvgan.optim.DirectionOptimizer):
    calls = 0

    def __init__(self, game, base, *, factor=1.0, shape=None):
        super().__init__(game, base, factor=factor)
        self.shape = shape or (lambda field: field)

    def direction(self, point):
        Scaled.calls += 1
        return self.factor * self.shape(point.field())
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def notebook(cell=CELL):
    variables = {"__name__": "a_notebook"}
    exec(cell, variables)
    return variables


def points(batch_size=16, dtype=torch.float64, seed=7):
    G, D = nn.Linear(2, 2, dtype=dtype), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).to(dtype)
    game = curvgan.Game({"G": G, "D": D}, lambda x, z: curvgan.losses.minimax(D(x), D(G(z))), maximize="G")
    return curvgan.Setup(
        game, lambda: tuple(torch.randn(2, batch_size, 2, dtype=dtype)), lambda: G(torch.randn(32, 2, dtype=dtype))
    )


def medians(comparison):
    return [cell["median"] for cell in comparison.table]


def test_a_notebooks_model_and_method_train_resume_and_reopen():
    own, random_state = notebook(), torch.get_rng_state()
    run = curvgan.train(own["bowl"], own["Scaled"], base="sgd", lr=0.5, factor=np.float32(0.5), curvature=2, steps=2)
    assert (run.path, run.own_score(), len(run.metrics)) == (Path("runs/run-1"), 0.5**2, 2)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert curvgan.load_run(run.path).own_score() == 0.5**2
    later = notebook()
    assert curvgan.train(later["bowl"], later["Scaled"], out=run.path, resume=True, steps=5).own_score() == 0.5**5
    assert curvgan.load_run(run.path, model=notebook()["bowl"]).own_score() == 0.5**5
    assert curvgan.train("ipd", steps=1).path == Path("runs/run-2")
    run.path.rename("moved")
    with pytest.raises(curvgan.CurvganError, match="Give it again: as model="):
        curvgan.load_run("moved")


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("= 1.0, []", "= 3.0, []", "START"), ("x * x", "x**4", "bowl"), ("self.factor *", "2 *", "Scaled.direction")],
)
def test_an_edited_cell_is_never_mixed_with_what_ran_before(old, new, name):
    own, edited = notebook(), notebook(CELL.replace(old, new))
    curvgan.train(own["bowl"], own["Scaled"], steps=1, out="run")
    with pytest.raises(curvgan.CurvganError, match=f"{name} changed since. Undo that, or add new_code=True"):
        curvgan.train(edited["bowl"], edited["Scaled"], out="run", resume=True, steps=2)
    options = {"seeds": 1, "rates": [0.5], "base": "sgd", "out": "c", **BRIEF}
    assert medians(curvgan.compare(own["bowl"], [own["Scaled"]], **options)) == [0.5**4]
    own["abs"], calls = "a variable that is named like a method", own["Scaled"].calls
    curvgan.compare(own["bowl"], [own["Scaled"]], **options)
    assert own["Scaled"].calls == calls
    with pytest.raises(curvgan.CurvganError, match=f"{name} changed since 1 of these 1 runs"):
        curvgan.compare(edited["bowl"], [edited["Scaled"]], **options)
    assert medians(curvgan.compare(edited["bowl"], [edited["Scaled"]], redo=True, **options)) != [0.5**4]


def test_an_edit_shows_beside_an_entry_that_training_changes():
    config = {"start": 1, "builds": 0}

    def build():
        config["builds"] += 1
        return notebook()["bowl"](config["start"])

    curvgan.train(build, steps=1, out="run")
    curvgan.train(build, steps=2, out="run", resume=True)
    config["start"] = 2
    with pytest.raises(curvgan.CurvganError, match=r"other code: config\['start'\] changed"):
        curvgan.train(build, steps=3, out="run", resume=True)
    with pytest.warns(curvgan.CurvganWarning, match="changed since this run trained"):
        curvgan.load_run("run")


@pytest.mark.parametrize("kind", [argparse.Namespace, collections.UserDict])
def test_an_edit_shows_inside_a_librarys_configuration(kind):
    def train(**options):
        config = kind(**options)
        curvgan.train(lambda: points(config.size if kind is argparse.Namespace else config["size"]), **place)

    place = {"out": "run", "steps": 1}
    train(size=4)
    place["resume"] = True
    train(size=4)
    with pytest.raises(curvgan.CurvganError, match=r"config\.size changed"):
        train(size=5)


def test_an_interrupt_saves_the_run_and_is_passed_on():
    def build():
        setup = points()
        return curvgan.Setup(setup.game, lambda: signal.raise_signal(signal.SIGINT) or setup.batches())

    with pytest.raises(KeyboardInterrupt):
        curvgan.train(build, steps=5, out="run")
    assert curvgan.load_run("run").step == 1


def test_a_functions_own_defaults_are_kept_unless_they_are_overridden():
    def seen(run):
        batch = run.batches()()[0]
        return len(batch), batch.dtype, run.settings.seed

    assert seen(curvgan.train(points, steps=1)) == (16, torch.float64, 7)
    assert seen(curvgan.train(points, steps=1, batch_size=64, dtype=torch.float32, seed=0)) == (64, torch.float32, 0)
    assert seen(curvgan.train(partial(points, batch_size=5), steps=1))[0] == 5
    assert seen(curvgan.compare(points, ["adam"], seeds=[3], count=20, **BRIEF).best()) == (16, torch.float64, 3)


def test_commands_keep_those_defaults_and_share_a_folder_with_python():
    main = pytest.importorskip("curvgan._cli.main").main
    spec = f"{__file__}:points"
    assert main(["train", "--model", spec, "--steps", "1", "--out", "run"]) == 0
    assert main(["hvp", "--model", spec, "--backend", "fast", "--json", "hvp.json", "--csv", "hvp.csv"]) == 0
    for file in ("run/config.json", "hvp.json"):
        assert json.loads(Path(file).read_text()).items() >= {("batch_size", 16), ("dtype", "float64")}
    words = "--methods sga --names Ours --grid lam=0.1,2 --steps 2 --evaluations 1 --seeds 1 --count 20 --figures svg"
    assert main(["compare", "--model", spec, "--out", "c", *words.split()]) == 0
    stored = {file: file.stat().st_mtime_ns for file in Path("c").rglob("trial.json")}
    options = {"steps": 2, "evaluations": 1, "seeds": 1, "count": 20, "out": "c"}
    again = curvgan.compare(spec, [curvgan.optim.SGA], grid={"lam": [0.1, 2]}, **options)
    assert {file: file.stat().st_mtime_ns for file in Path("c").rglob("trial.json")} == stored
    assert ([cell["options"] for cell in again.table], len(stored)) == ([{"lam": 0.1}, {"lam": 2}], 2)
    assert "Ours" in Path("c/sensitivity.svg").read_text()
    live = curvgan.train(points, steps=1, out="live").score(count=20)
    assert main(["score", "live", "--model", spec, "--count", "20", "--json", "s.json", "--csv", "s.csv"]) == 0
    assert json.loads(Path("s.json").read_text())["frechet_distance"] == live.frechet_distance


def test_a_grid_has_the_closed_form_and_a_method_skips_what_it_lacks():
    own = notebook()
    methods = {
        "plain": "sgd",
        "ours": {"optimizer": own["Scaled"], "base": "sgd"},
        "fixed": partial(own["Scaled"], base="sgd", factor=0.25),
        "shaped": {"optimizer": partial(own["Scaled"], shape=lambda f: f / 2), "base": "sgd", "grid": {"factor": [3]}},
    }
    grid = {"lr": np.array([0.25, 0.5]), "factor": [0.5, 1.5], "curvature": (1, 0.5)}
    comparison = curvgan.compare(own["bowl"], methods, grid=grid, seeds=[0], **BRIEF)
    assert [cell["method"] for cell in comparison.table] == ["plain"] * 4 + ["ours"] * 8 + ["fixed"] * 4 + [
        "shaped"
    ] * 4
    for cell in comparison.table:
        factor = cell["options"].get("factor", 1) * {"fixed": 0.25, "shaped": 0.5}.get(cell["method"], 1)
        assert cell["median"] == pytest.approx((1 - cell["lr"] * factor * cell["options"]["curvature"]) ** 4)
    assert (comparison.best().own_score(), comparison.best("plain").own_score()) == (0.25**4, 0.5**4)
    assert comparison.best("ours").settings.options["factor"] == 1.5


def test_betas_go_to_those_methods_whose_base_is_adam():
    methods = ["adam", "consensus", {"optimizer": "sga", "base": "adam"}, "cgd"]
    table = curvgan.compare(notebook()["bowl"], methods, grid={"betas": [(0, 0.9)]}, seeds=1, **BRIEF).table
    assert [cell["options"] for cell in table] == [{"betas": [0, 0.9]}, {}] * 2


def test_a_setup_starts_every_run_from_its_own_weights_and_gets_them_back():
    setup = notebook()["bowl"]()
    (x, _), setup.state["steps"] = setup.game.parameters(), torch.zeros(())
    options = {"rates": [0.25, 0.5], "seeds": 2, "out": "c", **BRIEF}
    comparison = curvgan.compare(setup, ["sgd"], **options)
    assert [run["score"] for run in comparison.runs] == [0.75**4, 0.5**4] * 2
    assert "same weights" in comparison.text(width=500)
    best = comparison.best()
    assert (best.own_score(), x.item(), x.grad) == (0.5**4, 1, None)
    assert medians(curvgan.compare(setup, ["sgd"], **options)) == medians(comparison)
    with pytest.raises(curvgan.CurvganError, match=r"run\.restore"):
        _ = best.game
    assert best.restore().modules["x"].item() == x.item() == 0.5**4
    with pytest.raises(curvgan.CurvganError, match="starting weights"):
        curvgan.compare(setup, ["sgd"], **options)


def test_a_setup_is_trained_in_place_and_an_earlier_run_keeps_its_samples():
    setup = points()
    G, start = setup.game.members["G"], setup.game.members["G"].bias.clone()
    first = curvgan.train(lambda: setup, steps=2, lr=0.1)
    samples = first.sample(5)
    assert (first.modules["G"] is G, torch.equal(G.bias, start)) == (True, False)
    second = curvgan.train(setup, steps=2, lr=0.1)
    assert torch.equal(first.sample(5), samples)
    assert not torch.equal(second.sample(5), samples)
    assert second.modules["G"] is G


@pytest.mark.slow
def test_a_script_without_a_guard_or_tyro_compares_in_several_processes():
    call = "c = curvgan.compare(bowl, [Scaled], base='sgd', rates=[0.5], steps=4, seeds=3, jobs=2, out='c')"
    script = f"import sys; sys.modules['tyro'] = None\n{CELL}\n{call}\nprint(c.table[0]['median'], Scaled.calls)"
    for text, expected in (
        (script, "0.125 0"),
        (script, "3 of 3 runs are done"),
        (script.replace("r *", "r +"), "redo="),
    ):
        Path("script.py").write_text(text)
        done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
        assert expected in done.stdout + done.stderr


def test_figures_and_tables_are_fit_for_a_paper():
    name = "=$\\nosuch$ <b>"
    options = {"rates": [1e-2, 1e-1], "seeds": 2, "count": 20, "rank_by": "frechet"}
    comparison = curvgan.compare(points, {name: "adam", "_other": "sga"}, **options, **BRIEF)
    assert comparison.best(name, seed=1).score(count=20).frechet_distance in [run["score"] for run in comparison.runs]
    plot = comparison.figure()
    assert (plot.axes[0].get_xlabel(), plot.axes[0].lines[0].get_xdata().tolist()) == ("steps", [0, 4])
    assert (len(plot.axes[0].collections), len(plot.legends[0].texts)) == (2, 2)
    assert plot.axes[0].lines[0].get_ydata()[-1] == pytest.approx(min(medians(comparison)))
    saved = comparison.save_figures("figures")
    assert [path.stem for path in saved] == ["curves", "rates", "sensitivity", "samples"]
    assert all(path.read_bytes().startswith(b"%PDF") and b"/Type3" not in path.read_bytes() for path in saved)
    rows = list(csv.DictReader(io.StringIO(Path(comparison.path, "table.csv").read_text(encoding="utf-8"))))
    assert (rows[0]["method"], [float(row["median"]) for row in rows]) == (f"'{name}", medians(comparison))
    assert len(comparison.curves_to_csv().splitlines()) == 1 + 8 * 2
    assert "&lt;b&gt;" in comparison._repr_html_()


def test_a_run_shows_itself_and_its_curvature_over_training():
    run = curvgan.train(notebook()["bowl"], "sgd", curvature=3, steps=2, snapshot_every=1)
    history = run.spectrum_history()
    assert [survey.traces["x"].value for survey in history.surveys.values()] == pytest.approx([3] * 3)
    assert run.spectrum().jacobian.leading.real == pytest.approx([3, 3])
    assert run.modules["x"].item() == pytest.approx((1 - 3 * run.settings.lr) ** 2)
    assert [float(row["step"]) for row in csv.DictReader(io.StringIO(run.to_csv()))] == [1, 2]
    assert curvgan.train(points, steps=1)._repr_html_().count("<img") == 2


def test_fixed_noise_is_scored_once_and_not_as_many_samples():
    def fixed():
        setup, noise = points(), torch.randn(20, 2, dtype=torch.float64)
        return curvgan.Setup(setup.game, setup.batches, lambda: setup.game.members["G"](noise))

    with pytest.warns(curvgan.CurvganWarning, match="same 20 samples"):
        assert curvgan.train(fixed, steps=1).score(count=100, real_count=50).fake_count == 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: curvgan.train(points, step=3), "Did you mean 'steps'"),
        (lambda: curvgan.train(points, lr="fast"), "`lr` cannot be 'fast'"),
        (lambda: curvgan.train(points, gamma=1), "`gamma` does not apply"),
        (lambda: curvgan.train(points, torch.optim.Adam), "optimizer='adam'"),
        (lambda: curvgan.train(points, curvgan.optim.CGD(points().game, lr=1)), "each run builds its own"),
        (lambda: curvgan.train(points().game), "Give a curvgan.Setup"),
        (lambda: curvgan.train(points(), batch_size=4), "does not take batch_size"),
        (lambda: curvgan.train(lambda table: None, table=torch.ones(3)), "functools.partial"),
        (lambda: curvgan.train(points, resume=True), "Give `out`"),
        (lambda: curvgan.compare(points, grid={"gama": [1]}), "Check its spelling"),
        (lambda: curvgan.compare(points, grid={"lr": 0.1}), "list of values"),
        (lambda: curvgan.compare(points, grid={"seed": [1]}), "Use `seeds`"),
        (lambda: curvgan.compare(points, grid={"ema": [0.9, 2]}, count=20), "must be from 0 up to 1"),
        (lambda: curvgan.compare(points, grid={"ema": [0.9]}, ema=0.5), "also in `grid`"),
        (lambda: curvgan.compare(points, grid={"lr": range(1, 5000)}), "29,994 runs"),
        (lambda: curvgan.compare(points, [notebook()["Scaled"], notebook()["Scaled"]]), "a name of its own"),
        (lambda: curvgan.compare(points, grid={"lam": range(10**12)}), "more values of 'lam' than the limit"),
        (lambda: curvgan.compare(points, ["sga --lam 1"]), "Give a dict"),
        (lambda: curvgan.compare(points(), jobs=2, count=20), "leave out `jobs`"),
    ],
)
def test_a_slip_is_refused_before_anything_is_written(call, message):
    with pytest.raises(curvgan.CurvganError, match=message):
        call()
    assert not list(Path().iterdir())


def test_an_error_names_keywords_and_leaves_the_users_own_text_alone():
    with pytest.raises(curvgan.CurvganError, match=r"no run in my --old run to resume\. Check `out`, or leave out resume=True"):
        curvgan.train(out="my --old run", resume=True)
