"""What a run carries beside its players' weights: the user's state, the user's code, and the average."""

import json
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("tyro")
import curvgan
from curvgan._cli.main import main
from tests.helpers import oracles
from tests.helpers.runs import checkpoint
from tests.helpers.runs import config
from tests.helpers.runs import contents
from tests.helpers.runs import assert_same_run
from tests.helpers.runs import metrics
from tests.helpers.runs import train

MODEL = """
import collections, random, types
import numpy as np, torch, curvgan
from torch import nn

class Augment(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = 0.0
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.p += 0.1
        return x * self.p + self.seen.add_(1)

class Lazy:
    def __init__(self, G):
        self.G, self.calls, self.mean, self.device = G, 0, None, torch.device("cpu")

    def __call__(self, x):
        self.calls += 1
        if self.calls % 3 == 0:
            self.mean = x.detach().mean() + (self.mean or 0) / 2
        return x - (self.mean or 0)

def build():
    G, D = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 1)
    {before}

    def loss(real):
        {declared}
        x = G(torch.randn_like(real))
        {inside}
        return (D(x) - D(real)).sin().mean()

    game = curvgan.Game(dict(G=G, D=D), loss, maximize="G")
    return curvgan.Setup(game, {batches}, state={state})
"""
MODEL_FLAGS = "--model", "own.py:build", "--optimizer", "simultaneous", "--lr", "0.05"
# What is built, and what the loss does. Its name is always `it`.
CARRIED = {
    "in place": ("it = torch.zeros(())", "x = x - it.lerp_(x.detach().mean(), 0.1).clone()"),
    "through data": ("it = torch.zeros(2)", "it.data.add_(x.data[0])"),
    "large": ("it = torch.zeros(1100, 1000)", "it.add_(1)"),
    "an array": ("it = np.zeros(2)", "it[:] += 1"),
    "a module": ("it = nn.BatchNorm1d(2, affine=False)", "x = it(x)"),
    "a module's attributes": ("it = Augment()", "x = it(x)"),
    "a player's attributes": ("G.append(it := Augment())", "pass"),
    "a number": ("it = dict(p=0.0)", "it['p'] += np.float64(0.1); x = x * it['p']"),
    "bound anew": ("it = types.SimpleNamespace(mean=0)", "it.mean = it.mean / 2 + x.detach().mean()"),
    "lazily": ("it = Lazy(G)", "x = it(x)"),
    "a pool": ("it = collections.deque(maxlen=9)", "it.append(x.detach())"),
    "the last batch": ("it = [torch.zeros(4, 2)]", "x, it[0] = x - it[0], x.detach()"),
    "a generator": ("it = torch.Generator()", "x = x + torch.rand(2, generator=it)"),
    "NumPy's": ("it = np.random.default_rng(0)", "x = x + it.random()"),
    "Python's": ("it = random.Random(0)", "x = x + it.random()"),
}
WITHOUT_EFFECT = "through data", "large", "an array", "a module", "bound anew", "a pool"
HARMLESS = {
    "scratch": ("it = torch.empty(4, 2)", "x = x + it.normal_()"),
    "a cache": ("it = {}", "x = x + it.setdefault((1, 2), torch.ones(2))"),
    "a log": ("it = []", "it.extend([x.mean().item(), x.mean().detach()])"),
    "a counter": ("it = [0]", "it[0] += 1"),
    "kept for a look": ("it = {}", "it['x'] = x; G.last = x.detach()"),
    "a player's buffers": ("G.extend([nn.BatchNorm1d(2), nn.utils.spectral_norm(nn.Linear(2, 2))])", "pass"),
}
pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(before="", inside="", state="{}", declared="", batches="lambda: torch.randn(4, 2)"):
    Path("own.py").write_text(MODEL.format(**locals()))


def assert_resumes_exactly():
    assert train("whole", 7, *MODEL_FLAGS) == train("parts", 4, *MODEL_FLAGS) == train("parts", 7, "--resume") == 0
    assert_same_run("parts", "whole")


@pytest.mark.parametrize("name", CARRIED)
def test_state_that_is_given_to_setup_resumes_exactly(name):
    write(*CARRIED[name], state="dict(it=it)")
    assert_resumes_exactly()
    assert repr(checkpoint("parts")["state"]) == repr(checkpoint("whole")["state"])


@pytest.mark.parametrize("name", CARRIED)
def test_without_that_state_a_resume_is_exact_or_refused(name, capsys):
    write(*CARRIED[name])
    assert train("whole", 7, *MODEL_FLAGS) == train("parts", 4, *MODEL_FLAGS) == 0
    before = contents("parts")
    if name in WITHOUT_EFFECT:
        assert train("parts", 7, "--resume") == 0
        assert_same_run("parts", "whole")
    else:
        assert train("parts", 7, "--resume") == 1
        assert ("Give it to Setup" in capsys.readouterr().err, contents("parts")) == (True, before)
        assert train("parts", 7, "--resume", "--new-code") == 0


LOST = {
    "a variable that is bound anew": (4, "it = 0", "it = it / 2 + x.detach().mean(); x = x - it"),
    "after one step": (1, "it = 0", "it += 1; x = x * it"),
    "every 16th call": (5, "it = 0", "it += 1; x = x * (1 + (it % 16 == 0))"),
    "from the 40th call on": (55, "it = 0", "it += 1; x = x * (1 + (it >= 40))"),
    "by a millionth": (4, "it = 0", "it += 1; x = x * (1 + 1e-6 * it)"),
}


@pytest.mark.parametrize("name", LOST)
def test_lost_state_is_found_however_seldom_late_or_little_it_shows(name, capsys):
    steps, before, inside = LOST[name]
    write(before, inside, declared="nonlocal it")
    assert train("run", steps, *MODEL_FLAGS) == 0
    assert train("run", steps + 1, "--resume") == 1
    assert "carries something" in capsys.readouterr().err


@pytest.mark.parametrize("name", HARMLESS)
def test_what_does_not_last_is_no_reason_to_refuse(name):
    write(*HARMLESS[name])
    assert_resumes_exactly()


def test_snapshots_hold_the_state_and_the_batches_may_keep_theirs_there():
    write(
        "state = dict(drawn=0)",
        "",
        "state",
        batches="lambda: state.update(drawn=state['drawn'] + 1) or torch.ones(4, 2)",
    )
    assert train("run", 2, *MODEL_FLAGS, "--snapshot-every", "1") == train("run", 3, "--resume") == 0
    assert [curvgan.load_run("run", step).state["drawn"] for step in range(4)] == [0, 1, 2, 3]


def test_a_spectrum_takes_each_snapshots_state_and_weighs_batches_by_their_size():
    batches = "lambda: it.update(gain=it['gain'] + 1) or iter(torch.arange(12.0).cos().view(6, 2).split(5))"
    write("it = dict(gain=0)", "x = it['gain'] * G(real)", "it", batches=batches)
    train("run", 4, *MODEL_FLAGS, "--snapshot-every", "2")
    assert main(["spectrum", "--checkpoint", "run", "--history", "--batches", "2", "--json", "all.json"]) == 0
    for record in json.loads(Path("all.json").read_text())["history"]:
        game = curvgan.load_run("run", record["step"]).game
        values = torch.linalg.eigvals(oracles.dense_jacobian(game, torch.arange(12.0).cos().view(6, 2)))
        assert record["fastest_rotation"][1] == pytest.approx(values.imag.max().item(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:A batch gave")
def test_a_batch_that_is_passed_over_leaves_no_trace_in_the_state():
    batches = "[torch.ones(4, 2), torch.full((4, 2), torch.nan)]"
    write("it = torch.zeros(())", "it.add_(real.mean())", "dict(it=it)", batches=batches)
    assert train("run", 3, *MODEL_FLAGS) == 0
    assert checkpoint("run")["state"]["it"] == 3


def test_an_optimizer_and_its_scheduler_are_state_too():
    before = (
        "it = nn.Linear(1, 1); own = torch.optim.Adam(it.parameters()); rate = torch.optim.lr_scheduler.StepLR(own, 1)"
    )
    inside = "it.bias.grad = x.detach().mean()[None]; own.step(); rate.step(); x = x + it.bias.item()"
    write(before, inside, "dict(it=it, own=own, rate=rate)")
    assert_resumes_exactly()


@pytest.mark.parametrize("state", ["[1]", "dict(it=open)", "dict(it={range(2): 1})"])
def test_state_that_cannot_be_stored_is_refused_before_the_first_step(state, capsys):
    write(state=state)
    assert train("run", 1, *MODEL_FLAGS) == 2
    assert "Setup's state" in capsys.readouterr().err
    assert not Path("run").exists()


def test_state_that_is_new_starts_afresh_and_none_is_dropped(capsys):
    write()
    train("run", 1, *MODEL_FLAGS)
    write(*CARRIED["a module"], state="dict(it=it)")
    with pytest.warns(curvgan.CurvganWarning, match="no 'it' of Setup's state"):
        curvgan.load_run("run")
    shutil.rmtree("run")
    train("run", 1, *MODEL_FLAGS)
    write()
    assert train("run", 2, "--resume", "--new-code") == 1
    assert "holds state['it']" in capsys.readouterr().err


IMPORTS = {
    "at the top": ("import parts.gain", "parts.gain.GAIN"),
    "through a package": ("from parts import nested", "nested.GAIN"),
    "inside the loss": ("", "late()"),
    "by a computed name": ("import importlib; own = importlib.import_module('parts.' + 'gain')", "own.GAIN"),
}


@pytest.mark.parametrize("name", IMPORTS)
def test_a_resume_on_edited_code_is_refused_until_it_is_meant(name, capsys):
    write(inside=f"x = x * {IMPORTS[name][1]}")
    late = "def late():\n    from parts.gain import GAIN\n    return GAIN\n" * (name == "inside the loss")
    Path("own.py").write_text(f"{IMPORTS[name][0]}\n{late}{Path('own.py').read_text()}")
    Path("parts").mkdir()
    for file, text in {"__init__": "", "gain": "GAIN = 1\n", "nested": "from .gain import GAIN", "unused": ""}.items():
        Path("parts", f"{file}.py").write_text(text)
    assert train("run", 1, *MODEL_FLAGS) == 0
    Path("parts/unused.py").write_text("edited = True")
    Path("parts/gain.py").write_bytes(b"GAIN = 1\r\n")
    Path("moved").mkdir(), shutil.move("own.py", "moved"), shutil.move("parts", "moved")
    config("run", model="moved/own.py:build")
    assert train("run", 2, "--resume") == 0
    Path("moved/parts/gain.py").write_text("GAIN = 0.000")
    before = contents("run")
    assert train("run", 3, "--resume") == 2
    assert ("gain.py changed since" in capsys.readouterr().err, contents("run")) == (True, before)
    assert curvgan.load_run("run").edited_files == [str(Path("moved/parts/gain.py").resolve())]
    assert train("run", 3, "--resume", "--new-code") == train("run", 4, "--resume") == 0
    assert [line["gradient_norms"]["G"] > 0 for line in metrics("run")] == [True, True, False, False]


SPECTRAL = """
import torch, curvgan
import torch.nn.functional as F
from torch import nn

class ByHand(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("u0", torch.randn(1, sizes[1]))

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.u0 @ self.weight)
            u = F.normalize(v @ self.weight.T)
            if self.training:
                self.u0.copy_(u)
        return F.linear(x, self.weight / (u @ self.weight @ v.T), self.bias)

def build():
    G = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(6, 6)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
        ByHand(6, 6),
        nn.Sequential(nn.Unflatten(1, (6, 1)), nn.utils.spectral_norm(nn.ConvTranspose1d(6, 6, 2)), nn.Flatten()),
    )
    D = nn.Linear(12, 1)
    game = curvgan.Game(dict(G=G, D=D), lambda z: D(G(z)).sin().mean(), maximize="G")
    return curvgan.Setup(game, lambda: torch.randn(8, 6), lambda: G(torch.randn(8, 6))[:, :2])
"""


def test_the_averaged_generators_spectral_norms_are_one():
    Path("own.py").write_text(SPECTRAL)
    assert train("run", 30, *MODEL_FLAGS, "--ema", "0.9") == train("raw", 30, *MODEL_FLAGS) == 0
    torch.testing.assert_close(checkpoint("run")["players"], checkpoint("raw")["players"], rtol=0, atol=0)
    G = curvgan.load_run("run").modules["G"].eval()
    G.load_state_dict(checkpoint("run")["averaged_players"]["G"])
    matrices = [layer(torch.eye(6)) - layer(torch.zeros(6, 6)) for layer in G]
    matrices[-1] = matrices[-1].view(6, 6, 2).transpose(0, 1).flatten(1)  # a row for each output channel
    assert [torch.linalg.matrix_norm(matrix, 2).item() for matrix in matrices] == pytest.approx([1] * 4, abs=1e-5)
    assert main(["sample", "run"]) == 0
