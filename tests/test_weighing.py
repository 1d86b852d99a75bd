"""A function that does not gain runs plainly. These tests set both clocks, and time nothing."""

import pytest
import torch
from torch import nn

import curvgan
from curvgan._compiler.runtime import compiled_graph, costs, weighing
from curvgan._torch_internals.modes import function_modes
from tests import compiling

CALLS = weighing.WEIGHED_CALLS + 6


@pytest.fixture
def plain_takes(monkeypatch):
    """Sets what plain PyTorch is found to take for each pass. Our own work then takes a few microseconds."""
    compiling.without_machine_code(monkeypatch)
    monkeypatch.setattr(costs, "clock", lambda: 0.0)

    def set_to(seconds):
        measure = costs.plain_seconds
        monkeypatch.setattr(compiled_graph, "plain_seconds", lambda *args: dict.fromkeys(measure(*args), seconds))

    return set_to


class Watched(nn.Sequential):
    def forward(self, x):
        self.modes = function_modes()
        return super().forward(x)


def train(D, batch=4, calls=CALLS):
    for _ in range(calls):
        D(torch.randn(batch, 3)).sum().backward()
    return curvgan.explain(D)


def test_a_module_that_gains_stays_compiled(plain_takes):
    plain_takes(1.0)
    report = train(curvgan.compile(Watched(nn.Linear(3, 2), nn.Tanh())))
    assert (report.compiled_calls, report.obstacles) == (CALLS - 1, [])


def test_a_module_that_loses_runs_plainly_at_those_shapes_and_is_weighed_again(plain_takes, monkeypatch):
    plain_takes(0.0)
    monkeypatch.setattr(weighing, "_LASTS", 10)
    D = curvgan.compile(Watched(nn.Linear(3, 2), nn.Tanh()))
    report = train(D)
    assert (report.compiled_calls, D.modes) == (weighing.WEIGHED_CALLS + 1, [])
    assert "slower compiled than plain" in report.obstacles[0].cause
    assert train(D, batch=9, calls=3).compiled_calls == report.compiled_calls + 2
    assert train(D, calls=10).compiled_calls > report.compiled_calls + 2


def test_a_profile_times_no_call_that_is_being_weighed(plain_takes, monkeypatch):
    plain_takes(1.0)
    D, weighed = curvgan.compile(nn.Sequential(nn.Linear(3, 2), nn.Tanh())), []
    monkeypatch.setattr(weighing.Verdict, "next_call", lambda verdict: weighed.append(verdict))
    curvgan.profile(lambda x: D(x).sum().backward(), torch.randn(4, 3), backend="as written")
    assert weighed == []
    assert train(D, calls=1).compiled_calls > len(weighed) == 1


def test_strict_and_deterministic_runs_are_never_weighed(plain_takes):
    plain_takes(0.0)
    assert train(curvgan.compile(nn.Linear(3, 2), strict=True)).compiled_calls == CALLS - 1
    try:
        torch.use_deterministic_algorithms(True)
        assert train(curvgan.compile(nn.Linear(3, 2))).compiled_calls == CALLS - 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_function_that_runs_plainly_keeps_its_cures(plain_takes):
    plain_takes(0.0)
    weight = torch.ones(3, requires_grad=True)
    length = curvgan.compile(lambda x: (weight * x).square().sum().sqrt())
    for _ in range(CALLS):
        length(torch.randn(3)).backward()
    assert curvgan.explain(length).obstacles
    assert torch.autograd.grad(length(torch.zeros(3)), weight)[0].equal(torch.zeros(3))  # PyTorch's own is NaN
