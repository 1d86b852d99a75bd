"""Ways to steer and to watch the compiler, for its tests."""

from contextlib import contextmanager

import pytest

from curvgan._compiler import invocation
from curvgan._compiler.runtime import compiled_graph, plan
from curvgan._kernels import races


def without_the_cache(monkeypatch):
    monkeypatch.setattr(compiled_graph, "plan_for", plan.build_plan)


def without_machine_code(monkeypatch):
    """For the ``compiled`` backend, which has no setting for it."""
    monkeypatch.setattr(compiled_graph, "plan_for", lambda job, own: plan.build_plan(job, own._replace(generate=False)))


def however_few_launches(monkeypatch):
    """Each graph on a GPU gets a plan."""
    monkeypatch.setattr(invocation, "launches_saved", lambda _: 100)


def as_on_a_gpu(monkeypatch):
    """Inductor generates all code."""
    without_the_cache(monkeypatch)
    monkeypatch.setattr(plan, "is_supported", lambda _: False)


@contextmanager
def built_plans():
    """Yields the plans that the block builds or loads."""
    plans, plan_for = [], compiled_graph.plan_for
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled_graph, "plan_for", lambda *args: plans.append(plan_for(*args)) or plans[-1])
        yield plans


def let_win(monkeypatch, prefix):
    """Kernels whose names start so win their races. No stored choice or plan is used."""
    monkeypatch.setattr(
        races,
        "winner",
        lambda _key, measure, _margin: next(
            (name for name in measure().seconds if name.startswith(prefix)), races.STOCK
        ),
    )
    without_the_cache(monkeypatch)


def compilations(caplog):
    count = sum("tracing a" in record.message for record in caplog.records)
    caplog.clear()
    return count


def mixed(game, *batch, backend):
    with game.preserved(), game.linearize(*batch, backend=backend) as point:
        return point.block(*game.players) @ point.grad(game.players[1])
