"""The update of a compiled step on a GPU, against the base optimizer's own steps."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import curvgan
from curvgan import optim
from tests.helpers import games, oracles
from tests.helpers.methods import assert_identical, everything
from tests.helpers.steps import assert_agree

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")

DECAYING = partial(lr_scheduler.ExponentialLR, gamma=0.9)
BASES = {
    "SGD": partial(SGD, lr=0.05),
    "SGD above a rate of one": partial(SGD, lr=1.5),
    "SGD with everything": partial(SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "RMSprop with everything": partial(RMSprop, lr=0.01, eps=1e-3, momentum=0.5, centered=True, weight_decay=0.1),
    "Adam": partial(Adam, lr=0.01, eps=1e-3),
    "AMSGrad": partial(Adam, lr=0.01, eps=1e-3, amsgrad=True, weight_decay=0.1, foreach=True),
    "AdamW": partial(AdamW, lr=0.01, eps=1e-3, weight_decay=0.5),
}


def groups_of(game):
    return [{"params": game.parameters("G")}, {"params": game.parameters("D"), "lr": 0.02}]


def plain_step(game, base, batch):
    pieces = oracles.field(game, *batch).split([p.numel() for p in game.parameters()])
    for parameter, piece in zip(game.parameters(), pieces, strict=True):
        parameter.grad = piece.view_as(parameter)
    base.step()


def assert_as_the_base(make_base, make_scheduler=DECAYING, between=None):
    """Return a function that takes one more of our steps."""
    ends = []
    for is_ours in (False, True):
        torch.manual_seed(0)
        game, batch = games.zero_sum(device="cuda")
        base = make_base(groups_of(game))
        scheduler = make_scheduler(base)
        step = partial(plain_step, game, base, batch)
        if is_ours:
            (optimizer := optim.Simultaneous(game, base)).compile(generate=False, strict=True)
            step = partial(optimizer.step, *batch)
        for number in range(10):
            step()
            scheduler.step()
            if between is not None and number == 4:
                between(game, base)
        ends.append((oracles.weights(game), base.state_dict()["state"]))
    assert_agree(*ends)
    return step


@pytest.mark.cuda
@pytest.mark.parametrize("name", BASES)
def test_it_is_the_bases_own_under_a_schedule(name):
    assert_as_the_base(BASES[name])


def test_a_new_rate_takes_one_launch_for_each_group_and_no_capture(gpu):
    step = assert_as_the_base(BASES["Adam"])
    captures = gpu.captures
    with gpu.counting() as counts:
        step()
    assert (counts.launches["replay"], counts.launches["fill_"], gpu.captures) == (3, 2, captures)


def test_a_momentum_that_cycles_is_followed_without_a_graph(gpu):
    step = assert_as_the_base(BASES["Adam"], partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=20))
    with gpu.counting() as counts:
        step()
    assert counts.launches["replay"] == 1


def move_the_weights(game, base):
    for parameter in game.parameters():
        parameter.data = parameter.data.clamp(-0.5, 0.5)


def change_a_setting(game, base):
    base.param_groups[0]["eps"] = 0.1


def reload_the_state(game, base):
    base.load_state_dict(base.state_dict())


def change_the_count(game, base):
    for state in base.state.values():
        state["step"].fill_(1)


@pytest.mark.cuda
@pytest.mark.parametrize("change", [move_the_weights, change_a_setting, reload_the_state, change_the_count])
def test_it_follows_a_change_between_steps(change):
    assert_as_the_base(BASES["Adam"], between=change)


@pytest.mark.cuda
@pytest.mark.parametrize("cause", ["loss", "direction", "step"])
def test_a_replayed_step_that_is_not_finite_changes_nothing(cause):
    class Scaled(optim.DirectionOptimizer):
        def direction(self, point):
            return self.factor * point.field()

    ends = []
    for fails in (False, True):
        torch.manual_seed(0)
        game, (real, z) = games.zero_sum(device="cuda")
        optimizer = Scaled(game, BASES["Adam"](game.parameters()), factor=1.0)
        optimizer.compile(generate=False, strict=True)
        for _ in range(5):
            optimizer.step(real, z)
        if fails:
            before = everything(game, optimizer)
            optimizer.factor = {"loss": 1.0, "direction": torch.inf, "step": 1e200}[cause]
            with pytest.raises(curvgan.CurvganError, match=f"The {cause}"):
                optimizer.step(real * (torch.nan if cause == "loss" else 1), z)
            assert_identical(everything(game, optimizer), before)
            optimizer.factor = 1.0
        optimizer.step(real, z)
        ends.append(everything(game, optimizer))
    assert_identical(*ends)


@pytest.mark.cuda
def test_autograd_hears_of_a_replayed_update():
    game, batch = games.zero_sum(device="cuda")
    (optimizer := optim.Simultaneous(game, SGD(game.parameters()))).compile(generate=False)
    for _ in range(5):
        square = game.parameters()[0].square().sum()
        optimizer.step(*batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.backward()
