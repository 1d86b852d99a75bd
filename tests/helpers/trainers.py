"""Trains a compiled module beside the plain one."""

import copy
from contextlib import contextmanager
from itertools import islice

import pytest
import torch
from torch.autograd import grad

import curvgan
from curvgan._compiler.runtime import execution
from tests.helpers import awkward

STEPS = 10


def points():
    return torch.randn(6, 2, requires_grad=True)


def slope_of(output, x):
    return grad(output.sum(), x, create_graph=True)[0]


def descend(*modules):
    """One step of plain descent. Returns the gradients with their strides, and the state after it."""
    seen = []
    for module in modules:
        for p in (p for p in module.parameters() if p.grad is not None):
            seen += [p.grad, p.grad.squeeze().stride()]
            p.data.sub_(0.01 * p.grad)
        seen += [[p.grad is None for p in module.parameters()], copy.deepcopy(module.state_dict())]
        module.zero_grad()
    return seen


@contextmanager
def rehearsals():
    """Yields a list with an entry for each eager run of a graph."""
    runs, rehearse = [], execution.Execution.rehearse
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution.Execution, "rehearse", lambda *args: runs.append(None) or rehearse(*args))
        yield runs


def assert_as_plain(run, rtol=1e-10, **options):
    """Returns the compiled ones' reports, and the count of eager runs in the last step."""
    compiled, results = [], []

    def compile_and_keep(target):
        compiled.append(curvgan.compile(target, **options))
        return compiled[-1]

    for wrap in (lambda target: target, compile_and_keep):
        awkward.seed(0)
        with awkward.default_dtype(torch.float64):
            steps = run(wrap)
            results.append(list(islice(steps, STEPS - 1)))
            with rehearsals() as eager_runs:
                results[-1].append(next(steps))
    torch.testing.assert_close(results[1], results[0], rtol=rtol, atol=rtol / 100)
    return [curvgan.explain(own) for own in compiled], len(eager_runs)
