"""A warm call may leave its usual track at any PyTorch call, and still gives what plain PyTorch does."""

import random
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._compiler.capture.mode import Capture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
LENGTH = 6
WIDTH = 4


class Stop(Exception):
    pass


class Program(nn.Module):
    """A seeded chain of layers. ``departure`` names a way to differ, and the position at which to do so."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        draw = random.Random(seed)
        self.start = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LENGTH))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(LENGTH))
        self.moves = [draw.choice(["norm", "dropout", "in place", "slices", "none"]) for _ in range(LENGTH)]
        self.departure = None, None
        self.kept = []

    def forward(self, x):
        h = self.start(x)
        for position in range(LENGTH):
            how = self.departure[0] if position == self.departure[1] else None
            with {"autocast": torch.autocast("cpu"), "grad mode": torch.no_grad()}.get(how, nullcontext()):
                update = self.update(h, x, position, how)
            h = h + update
        return h.square().mean()

    def update(self, h, x, position, how):
        layer, operand = self.layers[position], h
        weight = self.start.weight if how == "an earlier input" else layer.weight
        weight = weight.detach().T if how == "strides" else weight
        bias = layer.bias[:1] if how == "shape" else None if how == "an argument" else layer.bias
        h = F.linear(x if how == "alias" else operand, weight, bias)
        h = self.moved(h, position)
        h = (torch.sin if how == "function" else torch.tanh)(h)
        h = h * {"constant": 0.25, "a whole number": 1, "minus zero": -0.0}.get(how, 1.0)
        if how == "hook":
            h.register_hook(lambda gradient: 2 * gradient)
        if how == "kept":
            self.kept.append(h)
        if how == "read":
            self.kept.append(torch.tensor(h.sum().item()))
        if how == "exception":
            self.kept.append(h)
            raise Stop
        return h

    def moved(self, h, position):
        move = self.moves[position]
        if move == "norm":
            return self.norms[position](h)
        if move == "slices":
            return torch.cat([h[:, 2:], h[:, :2]], dim=1)
        return F.dropout(h, 0.25) if move == "dropout" else h.mul_(0.5) if move == "in place" else h


WAYS = [
    *("function", "constant", "a whole number", "minus zero", "an argument", "shape", "strides", "alias"),
    *("an earlier input", "grad mode", "autocast", "hook", "kept", "read", "exception"),
]
LIFTED = "constant", "minus zero"  # A number that changes becomes an input, so the usual call changes too.


def schedule(how):
    usual = [(None, None)]
    return usual * 3 + [call for position in range(LENGTH) for call in ((how, position), *usual)]


def state_of(program):
    tensors = [*program.kept, *program.parameters(), *program.buffers(), torch.rand(1)]
    return [tensor.detach().clone() for tensor in tensors], [p.grad for p in program.parameters()]


def called(seed, how, wrap, on_call=lambda: None):
    program, seen = wrap(Program(seed)), []
    for program.departure in schedule(how):
        program.zero_grad()
        on_call()
        with suppress(Stop):
            program(torch.randn(5, WIDTH)).backward()
        seen.append(state_of(program))
    return seen


def stepped(seed, how, compiles, on_call=lambda: None):
    """The plain steps are PyTorch's own descent, which a game of two equal losses takes too."""
    program, seen = Program(seed), []
    base = torch.optim.SGD(program.parameters(), 0.01)
    players = {"first": program.start, "others": nn.ModuleList([program.layers, program.norms])}
    game = curvgan.Game(players, lambda x: dict.fromkeys(players, program(x)))
    optimizer = curvgan.optim.Simultaneous(game, base)
    optimizer.compile(generate=False)
    for program.departure in schedule(how):
        on_call()
        x = torch.randn(5, WIDTH)
        if compiles:
            optimizer.step(x)
        else:
            program(x).backward()
            base.step()
            base.zero_grad()
        seen.append(state_of(program))
    return seen


@pytest.fixture
def long_ways(monkeypatch):
    """For each call, how many of its PyTorch calls did not pass a quick test."""
    counts, handle = [], Capture._handle
    monkeypatch.setattr(Capture, "_handle", lambda *args: counts.append(counts.pop() + 1) or handle(*args))
    return counts


def assert_alike(found, expected, how):
    tolerance = 3e-2 if how == "autocast" else 1e-4
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 10)


def cases(ways, programs, quick):
    """Each way is tried on programs of its own. Only the first of a ``quick`` way is among the quick tests."""
    return [
        pytest.param(programs * number + turn, how, marks=pytest.mark.slow if turn or how not in quick else ())
        for number, how in enumerate(ways)
        for turn in range(programs)
    ]


@pytest.mark.parametrize(("seed", "how"), cases(WAYS, 2, quick=("function", "shape", "alias", "kept", "exception")))
def test_a_module_departs_at_each_position(seed, how, long_ways):
    found = called(seed, how, lambda own: curvgan.compile(own, generate=False), lambda: long_ways.append(0))
    assert_alike(found, called(seed, how, lambda own: own), how)
    assert how in LIFTED or not any(long_ways[2::2])
    assert how in ("kept", "exception") or all(long_ways[3::2])


@pytest.mark.parametrize(("seed", "how"), cases(WAYS[:-1], 1, quick=("grad mode", "hook")))
def test_a_step_departs_at_each_position(seed, how, long_ways):
    found = stepped(seed, how, True, lambda: long_ways.append(0))
    assert_alike(found, stepped(seed, how, False), how)
    assert how in LIFTED or not any(long_ways[2::2])
