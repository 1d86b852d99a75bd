"""The doctor passes what is sound, and finds each thing that is broken on purpose."""

import json

import pytest
import torch

import curvgan
from curvgan import _rules
from curvgan._compiler.autograd import outputs
from curvgan._compiler.capture import draws
from curvgan._compiler.runtime import captured_phases
from curvgan._tools.doctor import entry
from curvgan.optim._updates import replayed

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")

COMPILED = [name for name in entry.trials(True) if "compiled" in name]


@pytest.fixture
def finding_of(monkeypatch):
    every = entry.trials(True)
    monkeypatch.setattr(entry, "_TIMED_ROUNDS", 1)

    def run(name, device="cuda"):
        monkeypatch.setattr(entry, "trials", lambda _: {name: every[name]})
        report = curvgan.doctor(device)
        assert report.ok == (report.findings[0].status in ("ok", "unavailable"))
        return report.findings[0]

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_sound_machine_passes(device):
    report = curvgan.doctor(device, compile=device == "cuda")
    assert {finding.status for finding in report.findings} == {"ok"}, report.to_dict()
    assert json.loads(json.dumps(report.to_dict()))["findings"][0]["ms"] > 0


def test_a_wrong_rule_is_found(monkeypatch, tmp_path):
    main = pytest.importorskip("curvgan._cli.main").main
    monkeypatch.setitem(_rules.FAST, torch.tanh, lambda x: x.tanh() + 0.3 * (x - x.detach()))
    assert main(["doctor", "--no-compile", "--device", "cpu", "--json", str(tmp_path / "d.json")]) == 1
    statuses = {row["name"]: row["status"] for row in json.loads((tmp_path / "d.json").read_text())["findings"]}
    assert (statuses["products, fast"], statuses["products, autograd"]) == ("wrong", "ok")


@pytest.mark.parametrize("name", COMPILED)
def test_sound_replays_pass_and_are_counted(name, gpu, finding_of):
    finding = finding_of(name)
    assert (finding.status, finding.messages) == ("ok", [])
    assert finding.replays >= 2


def sevenfold_replays(monkeypatch):
    """All but the first of each graph, which curvgan compares itself."""
    replay = captured_phases.CapturedPhase.__call__
    wrong = lambda *given: [7 * own if own.is_floating_point() else own for own in replay(*given)]  # noqa: E731
    monkeypatch.setattr(captured_phases.CapturedPhase, "__call__", wrong)


def stale(is_stale):
    def breaking(monkeypatch):
        overwrite = captured_phases.overwrite

        def some(targets, sources):
            overwrite(targets, [old if is_stale(new) else new for old, new in zip(targets, sources, strict=True)])

        monkeypatch.setattr(captured_phases, "overwrite", some)

    return breaking


def repeated_masks(monkeypatch):
    numbers_of, seen = draws._numbers_of, {}
    monkeypatch.setattr(
        draws, "_numbers_of", lambda own: seen.setdefault(own[-1].call, [*map(torch.clone, numbers_of(own))])
    )


def wrong_in_bfloat16(monkeypatch):
    replay = captured_phases.CapturedPhase.__call__

    def wrong(self, given):
        is_cast = any(dtype == "BFloat16" for _, dtype in self._captured.graph.operators)
        return [2 * own if is_cast and own.is_floating_point() else own for own in replay(self, given)]

    monkeypatch.setattr(captured_phases.CapturedPhase, "__call__", wrong)


def adam_that_does_not_count(monkeypatch):
    monkeypatch.setattr(replayed, "add_to_each", lambda *_: None)


def solve_that_stops_early(monkeypatch):
    init = curvgan.optim.CGD.__init__
    monkeypatch.setattr(curvgan.optim.CGD, "__init__", lambda *args, **own: init(*args, **own | {"rtol": 0.5}))


def unwritten_statistics(monkeypatch):
    monkeypatch.setattr(outputs, "copy_all", lambda *_: None)


@pytest.mark.parametrize(
    ("name", "breaking"),
    [
        *((name, sevenfold_replays) for name in COMPILED),
        ("products, compiled", stale(lambda tensor: tensor.dim() == 1 and len(tensor) > 1000)),  # the vector
        ("step, compiled", stale(lambda tensor: tensor.shape == (32, 3, 16, 16))),  # the batch
        ("step, compiled", stale(lambda tensor: tensor.shape == (64, 32, 4, 4))),  # a weight
        ("step with dropout, compiled", repeated_masks),
        ("step under autocast, compiled", wrong_in_bfloat16),
        ("step of Adam, compiled", adam_that_does_not_count),
        ("step with a solve, compiled", solve_that_stops_early),
        ("module, compiled", unwritten_statistics),
    ],
)
def test_what_is_broken_on_purpose_is_found(name, breaking, gpu, finding_of, monkeypatch):
    breaking(monkeypatch)
    finding = finding_of(name)
    if finding.status == "failed":  # a solve may run off to infinity
        assert (name, "NotFiniteError" in finding.messages[0]) == ("step with a solve, compiled", True)
    else:
        assert finding.status == "wrong"
        assert finding.error is None or finding.error > finding.allowed


def test_a_first_replay_that_curvgan_has_caught_out_is_reported(gpu, finding_of):
    gpu.after_replay = lambda graph: graph.scramble()
    finding = finding_of("step, compiled")
    assert (finding.status, finding.error < finding.allowed) == ("wrong", True)


def test_a_part_that_is_never_replayed_is_not_called_ok(gpu, finding_of):
    gpu.after_replay = lambda _: torch.ones(2) @ torch.ones(3)
    finding = finding_of("step, compiled")
    assert (finding.status, finding.messages[-1]) == ("unavailable", "No CUDA graph was replayed.")


def test_nor_is_one_without_machine_code(finding_of, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    finding = finding_of("penalty, compiled", "cpu")
    assert finding.status == "unavailable"
    assert "CXX is 'no-such-compiler'" in finding.messages[0]
