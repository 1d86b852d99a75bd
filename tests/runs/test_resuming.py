"""A resumed run goes on as the unbroken one, whatever its batches remember, and loses no file."""

import gc
import itertools
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

pytest.importorskip("tyro")
import curvgan
from curvgan._runs.loop.trainer import Trainer
from tests.helpers import compiling
from tests.helpers.runs import RING
from tests.helpers.runs import assert_same_run
from tests.helpers.runs import metrics
from tests.helpers.runs import train
from tests.helpers.runs import MODEL

FLAGS = "--model", "model.py:build", "--optimizer", "simultaneous", "--lr", "0.01"
# Each has the batches, and whether all earlier ones must be drawn again.
BATCHES = {
    "shuffled": ("DataLoader(DATA, 4, shuffle=True)", False),
    "a generator": ("DataLoader(DATA, 4, shuffle=True, generator=seeded())", False),
    "a sampler's generator": ("DataLoader(DATA, 4, sampler=RandomSampler(DATA, generator=seeded()))", False),
    "workers that draw": ("DataLoader(Noisy(), 4, shuffle=True, num_workers=1, generator=seeded())", False),
    "persistent workers": ("DataLoader(DATA, 4, shuffle=True, num_workers=1, persistent_workers=True)", False),
    "persistent workers that draw": ("DataLoader(Noisy(), 4, num_workers=1, persistent_workers=True)", True),
    "a loader behind a function": ("DataLoader(DATA, 4, shuffle=True, generator=seeded()).__iter__", True),
    "a cursor": ("partial(next, cycle(DATA.split(4)))", True),
    "NumPy's own generator": ("partial(lambda own: DATA[own.choice(18, 4)], np.random.default_rng(0))", True),
}
pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("stop", [1, 11, 15])
@pytest.mark.parametrize("name", BATCHES)
def test_batches_come_in_the_same_order(name, stop, monkeypatch):
    batches, are_drawn_again = BATCHES[name]
    if "worker" in name and stop != 11:
        pytest.skip("starting workers is slow")
    Path("model.py").write_text(MODEL.format(batches=batches))
    assert train("whole", 22, *FLAGS) == train("parts", stop, *FLAGS) == 0
    loads, load = [], Trainer.load
    monkeypatch.setattr(Trainer, "load", lambda *args, **how: loads.append(how) or load(*args, **how))
    assert train("parts", 22, "--resume") == 0
    assert_same_run("parts", "whole")
    assert stop == 1 or loads[-1]["from_the_start"] == are_drawn_again


def test_batches_that_never_repeat_are_refused_until_that_is_meant(capsys):
    Path("model.py").write_text(MODEL.format(batches="lambda: DATA[np.random.default_rng().choice(18, 4)]"))
    assert (train("run", 3, *FLAGS), train("run", 4, "--resume")) == (0, 1)
    assert "would get other batches" in capsys.readouterr().err
    assert train("run", 4, "--resume", "--new-data") == 0


@pytest.mark.parametrize("stop", [1, 2, 7])
@pytest.mark.parametrize("flags", [FLAGS, (*RING, "--r1", "1", "--penalty-every", "4")], ids=["own", "built-in"])
def test_a_compiled_run_rounds_as_the_unbroken_one(flags, stop):
    """The last batch of a pass is smaller, and the penalty is lazy, so each has a graph that comes seldom."""
    Path("model.py").write_text(MODEL.format(batches=BATCHES["shuffled"][0]))
    assert train("whole", 12, *flags, "--compile") == train("parts", stop, *flags, "--compile") == 0
    with compiling.built_plans() as plans:
        assert train("parts", 12, "--resume") == 0
    assert_same_run("parts", "whole")
    assert sum(plan.code.is_generated for plan in plans) >= 2


def counting_setup(batches=lambda: torch.randn(4, 2)):
    torch.manual_seed(0)
    G, D, bank, calls = nn.Linear(2, 2), nn.Linear(2, 1), torch.zeros(2_200_000), []

    def loss(x):
        calls.append(bank.add_(1)[0].item())
        return D(G(x)).sin().mean()

    return curvgan.Setup(curvgan.Game({"G": G, "D": D}, loss, maximize="G"), batches, state={"bank": bank}), calls


def test_the_loss_is_called_for_the_runs_own_steps_alone():
    options = {"out": "run", "quiet": True}
    setup, calls = counting_setup()
    curvgan.train(setup, "simultaneous", steps=6, **options)
    assert (calls, setup.state["bank"].unique().tolist()) == ([1, 2, 3, 4, 5, 6], [6])
    setup, calls = counting_setup()
    curvgan.train(setup, "simultaneous", steps=8, resume=True, **options)
    assert calls == [7, 8]
    assert torch.load("run/checkpoint.pt", weights_only=True)["state"]["bank"].unique().tolist() == [8]


@pytest.mark.parametrize("stop", [1, 9])
def test_a_setup_that_cannot_be_copied_resumes_too(stop):
    def trained(out, steps, **options):
        setup, _ = counting_setup(torch.randn(4, 2) * number for number in itertools.count(1))
        curvgan.train(setup, "simultaneous", steps=steps, out=out, quiet=True, **options)

    trained("whole", 12), trained("parts", stop), trained("parts", 12, resume=True)
    assert_same_run("parts", "whole")


def test_a_method_with_state_outside_its_memory_is_refused():
    class Forgetful(curvgan.optim.DirectionOptimizer):
        def direction(self, point):
            self.last = point.field() + getattr(self, "last", 0) / 2
            return self.last

    curvgan.train("mlp", Forgetful, data="ring", steps=3, out="run", quiet=True)
    with pytest.raises(curvgan.CurvganError, match="method's memory"):
        curvgan.train("mlp", Forgetful, steps=4, out="run", resume=True, quiet=True)


def test_a_comparison_refuses_a_setup_that_one_run_would_change_for_the_next():
    G, D, calls = nn.Linear(2, 2), nn.Linear(2, 1), []
    game = curvgan.Game({"G": G, "D": D}, lambda x: calls.append(1) or D(G(x)).mean() * len(calls), maximize="G")
    with pytest.raises(curvgan.CurvganError, match="leave to the next"):
        curvgan.compare(curvgan.Setup(game, lambda: torch.randn(4, 2)), ["sgd"], steps=2, quiet=True)
    assert calls == []


def test_an_older_checkpoint_sets_later_files_aside():
    train("run", 2, *RING, "--snapshot-every", "2")
    shutil.copy("run/checkpoint.pt", "older.pt")
    train("run", 6, "--resume")
    later = {name: Path("run", name).read_bytes() for name in ("snapshots/step_0000006.pt", "metrics.jsonl")}
    shutil.copy("older.pt", "run/checkpoint.pt")
    assert train("run", 3, "--resume") == 0
    assert curvgan.load_run("run").steps == [0, 2, 3]
    assert {name: Path("run/superseded/1", Path(name).name).read_bytes() for name in later} == later


def test_a_run_goes_on_without_its_config_and_with_notes_among_its_metrics():
    assert train("whole", 4, *RING) == train("run", 2, *RING) == 0
    Path("run/config.json").unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"note": "moved"}\n[1]\n7\n{"step": 1}\n{"step": null}\n')
    assert train("run", 4, "--resume") == 0
    assert metrics("run") == metrics("whole")
    assert json.loads(Path("run/config.json").read_text())["steps"] == 4
    assert "moved" in Path("run/superseded/1/metrics.jsonl").read_text()


def test_a_snapshot_in_the_checkpoints_place_is_named_as_such(capsys):
    train("run", 2, *RING, "--snapshot-every", "2")
    shutil.copy("run/snapshots/step_0000002.pt", "run/checkpoint.pt")
    assert train("run", 4, "--resume") == 1
    assert "is a snapshot" in capsys.readouterr().err


WITH_FILES = """
import pathlib, numpy, torch, curvgan

def build(points: {kind}, log: str = "log.txt"):
    (G, D), x = curvgan.models.mlp(width=4), torch.from_numpy(numpy.load(points))
    with open(log, "a") as file:
        file.write("built")
    return curvgan.Game(dict(G=G, D=D), lambda: curvgan.losses.non_saturating(D(x), D(G(torch.randn(8, 16))))), ()
"""


@pytest.mark.parametrize("kind", ["str", "pathlib.Path"])
def test_a_file_that_a_flag_names_must_be_unchanged_unless_the_model_wrote_it(kind, capsys):
    Path("model.py").write_text(WITH_FILES.format(kind=kind))
    np.save("points.npy", np.ones((8, 2), "f"))
    assert train("run", 1, *FLAGS, "--points", "points.npy") == train("run", 2, "--resume") == 0
    options = {"points": "points.npy", "steps": 1, "seeds": 2, "out": "many", "quiet": True}
    for _ in range(2):
        assert curvgan.compare("model.py:build", ["sgd"], **options).table[0]["failures"] == {}
    np.save("points.npy", np.zeros((8, 2), "f"))
    assert train("run", 3, "--resume") == 2
    assert "the data in --points has changed" in capsys.readouterr().err
    assert train("run", 3, "--resume", "--new-data") == train("run", 4, "--resume") == 0
    with pytest.raises(curvgan.CurvganError, match="the data in `points` changed"):
        curvgan.compare("model.py:build", ["sgd"], **options)


def test_a_models_file_lives_as_long_as_something_of_it_is_used():
    source = MODEL.format(batches="lambda: DATA[:4]").replace("18, 2", "12347, 2")
    Path("model.py").write_text(source.replace("    loss =", "    G.kind = Noisy\n    loss ="))
    best = curvgan.compare("model.py:build", ["sgd", "adam"], steps=2, seeds=2, quiet=True).best()
    gc.collect()
    assert sum(type(own) is torch.Tensor and own.shape == (12347, 2) for own in gc.get_objects()) == 1
    assert pickle.loads(pickle.dumps(best.modules["G"])).kind is best.modules["G"].kind
