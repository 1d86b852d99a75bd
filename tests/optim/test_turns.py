"""Second-order methods in turns, and lists of bases, against dense formulas and plain optimizers."""

import copy

import pytest
import torch
from torch import nn

import curvgan
from curvgan import optim
from tests.helpers import games, oracles
from tests.helpers.dense import FORMULAS, TIGHT, TWO, Dense, sgd
from tests.helpers.oracles import error


def aligned_sga(d):
    h, adjustment = d.J.T @ d.xi, (d.J.T - d.J) @ d.xi / 2
    return d.xi + torch.sign((d.xi @ h) * (adjustment @ h) / len(h) + 0.1) * adjustment


def ridge(d):
    x, y = d.spans
    return d.xi - d.only(1, torch.linalg.solve(d.J[y, y] + 0.5 * d.eye[y, y], d.J[y, x] @ d.xi[x]))


class Normalised(optim.Consensus):
    def direction(self, point):
        whole = super().direction(point)
        return whole / whole.norm()


class Doubled(optim.Simultaneous):
    def direction(self, point):
        return 2 * point.field()


def normalised(d):
    return nn.functional.normalize(d.xi + 10 * d.J.T @ d.xi, dim=0)


ALL = games.MINIATURES
IN_TURNS = FORMULAS | {
    "simultaneous": (lambda g: optim.Simultaneous(g, sgd(g, 0.1)), lambda d: d.xi, ALL),
    "extragradient": (lambda g: optim.Extragradient(g, sgd(g, 0.1)), lambda d: d.at(-0.1 * d.xi).xi, ALL),
    "aligned sga": (lambda g: optim.SGA(g, sgd(g, 0.1)), aligned_sga, ALL),
    "lola": (lambda g: optim.LOLA(g, sgd(g, 0.1)), lambda d: d.xi - 0.1 * (d.mixed @ d.xi + d.chi), ALL),
    "ridge": (lambda g: optim.FollowTheRidge(g, lr=0.1, damping=0.5, restart=200, **TIGHT), ridge, TWO[:1]),
    "a subclass that reads every part": (lambda g: Normalised(g, sgd(g, 0.1)), normalised, TWO),
    "a subclass of a first-order method": (lambda g: Doubled(g, sgd(g, 0.1)), lambda d: 2 * d.xi, TWO),
}  # fmt: skip


def after_turns(game, batches, order, direction):
    start, spans = oracles.weights(game), oracles.slices(game)
    for player, batch in zip(order, batches, strict=False):
        oracles.shift(game.parameters(player), -0.1 * direction(Dense(game, batch))[spans[player]])
    end = oracles.weights(game)
    oracles.shift(game.parameters(), start - end)
    return end - start


@pytest.mark.parametrize(("name", "build"), [(name, b) for name, (*_, builds) in IN_TURNS.items() for b in builds])
def test_each_turn_takes_its_part_of_the_dense_direction(name, build):
    (game, batch), (make, direction, _) = build(), IN_TURNS[name]
    *others, last = game.players
    expected, start = after_turns(game, [batch] * 4, [last, last, *others], direction), oracles.weights(game)
    optim.Alternating(game, make(game), steps={last: 2}).step(*batch)
    assert error(oracles.weights(game) - start, expected) < 1e-7


@pytest.mark.parametrize("way", ["autograd", "func", "compile the turns", "compile the method"])
def test_turns_on_every_backend_with_a_new_batch_for_each(way):
    game, batch = games.general_sum("auto" if "compile" in way else way)
    other = tuple(map(torch.randn_like, batch))
    make, direction, _ = FORMULAS["a lam each"]
    optimizer = optim.Alternating(game, method := make(game), steps={"D": 2}, next_batch=lambda: other)
    compiled = {"compile the turns": optimizer, "compile the method": method}.get(way)
    if compiled:
        compiled.compile(generate=False, strict=True)
    for _ in range(3):
        expected, start = after_turns(game, [batch, other, batch], "DDG", direction), oracles.weights(game)
        optimizer.step(*batch)
        assert error(oracles.weights(game) - start, expected) < 1e-9
    assert not compiled or curvgan.explain(compiled).compiled_calls == 2


def adam(game):
    return torch.optim.Adam(game.parameters(), 0.01)


WITH_STATE = {
    "sga": lambda g: optim.SGA(g, adam(g)),
    "consensus": lambda g: optim.Consensus(g, torch.optim.AdamW(g.parameters(), weight_decay=0.5)),
    "extragradient": lambda g: optim.Extragradient(g, adam(g)),
    "optimistic adam": lambda g: optim.Optimistic(g, adam(g), extrapolate="updates"),
    "unrolled": lambda g: optim.Unrolled(g, adam(g), steps=2),
    "acgd": lambda g: optim.ACGD(g),
}


@pytest.mark.parametrize("name", WITH_STATE)
def test_a_waiting_player_and_its_state_stay_as_they_are(name):
    game, batch = games.zero_sum()
    method, seen = WITH_STATE[name](game), []

    def of_the_generator():
        own = game.parameters("G")
        return [t.clone() for t in own] + [
            torch.as_tensor(t).clone() for p in own for t in method.state.get(p, {}).values()
        ]

    optimizer = optim.Alternating(
        game, method, steps={"D": 3}, next_batch=lambda: seen.append(of_the_generator()) or batch
    )
    for _ in range(3):
        before = of_the_generator()
        seen.clear()
        optimizer.step(*batch)
        assert len(seen) == 2
        assert all(oracles.same(before, own) for own in seen)
        assert not oracles.same(before, of_the_generator())
    counts = [int(method.state[game.parameters(player)[0]]["step"]) for player in "GD"]
    assert counts == ([6, 18] if name == "extragradient" else [3, 9])


@pytest.mark.parametrize("extrapolate", ["gradients", "updates"])
def test_optimism_in_turns_remembers_each_players_own_last_turn(extrapolate):
    game = games.scalar_game(lambda x, y: x * y)
    optimizer = optim.Alternating(game, optim.Optimistic(game, sgd(game, 0.1), extrapolate=extrapolate))
    x, y = 1.0, 1.0
    last_x, last_y = (1.0, -0.9) if extrapolate == "gradients" else (0.0, 0.0)
    for _ in range(4):
        x, last_x = x - 0.1 * (2 * y - last_x), y
        y, last_y = y - 0.1 * (-2 * x - last_y), -x
        optimizer.step()
    assert oracles.weights(game).tolist() == pytest.approx([x, y], abs=1e-12)


def test_lead_in_turns_uses_the_moves_that_were_made():
    game = games.scalar_game(lambda x, y: x * y)
    optimizer = optim.Alternating(game, optim.LEAD(game, lr=0.1, alpha=0.3, momentum=0.5))
    x, y, dx, dy = 1.0, 1.0, 0.0, 0.0
    for _ in range(4):
        x += (dx := 0.5 * dx - 0.1 * y - 0.3 * dy)
        y += (dy := 0.5 * dy + 0.1 * x + 0.3 * dx)
        optimizer.step()
    assert oracles.weights(game).tolist() == pytest.approx([x, y], abs=1e-12)


@pytest.mark.parametrize(
    ("make", "build", "products"),
    [
        (lambda g: optim.SGA(g, adam(g), align=False), games.zero_sum, 6),
        (lambda g: optim.SGA(g, adam(g), align=False), games.general_sum, 12),
        (lambda g: optim.LCGD(g, adam(g)), games.general_sum, 6),
        (lambda g: optim.LOLA(g, adam(g)), games.general_sum, 12),
        (lambda g: optim.ODEGAN(g, adam(g)), games.general_sum, 5),
        (lambda g: optim.Unrolled(g, adam(g), steps=3), games.general_sum, 3),
    ],
)
def test_a_turn_takes_only_the_products_of_its_own_part(make, build, products):
    game, batch = build()
    assert optim.Alternating(game, make(game), steps={"D": 5}).step(*batch).products == products


def test_a_turn_of_consensus_leaves_out_the_other_players_rows():
    game, batch = games.zero_sum()
    method = optim.Consensus(game, adam(game))
    in_turns = oracles.convolution_flops(lambda: optim.Alternating(game, method).step(*batch))
    assert in_turns < 0.95 * 2 * oracles.convolution_flops(lambda: method.step(*batch))


def test_a_method_of_ones_own_sees_whose_turn_it_is():
    class Counting(optim.DirectionOptimizer):
        def direction(self, point):
            self.memory["turns"] = [*self.memory.get("turns", []), point.movers]
            return point.field()

    game, batch = games.zero_sum()
    method = Counting(game, adam(game))
    optim.Alternating(game, method, steps={"D": 2}).step(*batch)
    method.step(*batch)
    assert method.memory["turns"] == [("D",), ("D",), ("G",), ("G", "D")]


@pytest.mark.parametrize(("outer", "inner"), [(1e-3, None), (None, 1e-3), (1e-3, 1.0), (1.0, 1e-3)])
@pytest.mark.parametrize("kind", [optim.Consensus, optim.Simultaneous])
def test_clipping_applies_to_the_turns_part(kind, outer, inner):
    game, batch = games.zero_sum()
    start, method = oracles.weights(game), kind(game, sgd(game, 1.0), max_grad_norm=inner)
    optim.Alternating(game, method, max_grad_norm=outer).step(*batch)
    moved = oracles.weights(game) - start
    assert [moved[span].norm().item() for span in oracles.slices(game).values()] == pytest.approx([1e-3, 1e-3])
    assert method.max_grad_norm == inner


@pytest.mark.parametrize("name", WITH_STATE)
def test_a_late_failure_undoes_every_turn_and_the_state_resumes(name):
    def make():
        torch.manual_seed(0)
        game, batch = games.zero_sum()
        later = [batch]
        return optim.Alternating(
            game, WITH_STATE[name](game), steps={"G": 1, "D": 2}, next_batch=lambda: later[0]
        ), later

    (first, later), (second, _) = make(), make()
    (batch,) = later
    first.step(*batch)
    before, state = oracles.snapshot(*games.modules(first.game)), first.state_dict()
    later[0] = batch[0] * torch.nan, batch[1]
    with pytest.raises(curvgan.CurvganError, match="nothing has changed"):
        first.step(*batch)
    assert oracles.same(before, oracles.snapshot(*games.modules(first.game)))
    later[0] = batch
    for source, target in zip(games.modules(first.game), games.modules(second.game), strict=True):
        target.load_state_dict(source.state_dict())
    second.load_state_dict(state)
    for optimizer in (first, second):
        optimizer.step(*batch)
    assert torch.equal(oracles.weights(first.game), oracles.weights(second.game))


def test_bases_that_cannot_take_turns_are_refused():
    (game, batch), (other, _) = games.general_sum(), games.general_sum()
    with pytest.raises(curvgan.CurvganError, match="put Lookahead outside"):
        optim.Alternating(game, optim.Lookahead(game, adam(game)))
    with pytest.raises(curvgan.CurvganError, match="another game"):
        optim.Alternating(game, optim.SGA(other, adam(other)))
    skipping = game.replace(loss=lambda *batch: game.loss(*batch) | {"G": None})
    with pytest.raises(curvgan.CurvganError, match="no second-order method needs its loss"):
        optim.Alternating(skipping, optim.SGA(skipping, adam(skipping))).step(*batch)


def muon_and_adam(parameters):
    return [
        torch.optim.Muon([p for p in parameters if p.dim() == 2], 0.01),
        torch.optim.Adam([p for p in parameters if p.dim() != 2], 0.02),
    ]


def two_known_bases(parameters):
    return torch.optim.SGD(parameters[::2], 0.01, momentum=0.9), torch.optim.Adam(parameters[1::2], 0.02)


def small_game():
    torch.manual_seed(0)
    G, D = (nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, width)).double() for width in (2, 1))
    z = torch.randn(8, 2).double()
    return curvgan.Game({"G": G, "D": D}, lambda: D(G(z)).sigmoid().mean() + D(z).square().mean(), maximize="G")


@pytest.mark.parametrize("bases_of", [muon_and_adam, two_known_bases])
@pytest.mark.parametrize("by_player", [False, True])
def test_a_list_of_bases_steps_as_its_members_do_and_resumes(bases_of, by_player):
    def make():
        game = small_game()
        bases = {p: bases_of(game.parameters(p)) for p in "GD"} if by_player else bases_of(game.parameters())
        return optim.Consensus(game, bases, gamma=0.5)

    plain, optimizer = small_game(), make()
    bases = bases_of(plain.parameters())
    for _ in range(4):
        d = Dense(plain, ())
        sizes = [parameter.numel() for parameter in plain.parameters()]
        for parameter, part in zip(plain.parameters(), (d.xi + 0.5 * d.J.T @ d.xi).split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        for base in bases:
            base.step()
        optimizer.step()
        previous, optimizer = optimizer, make()
        optimizer.load_state_dict(copy.deepcopy(previous.state_dict()))
        oracles.shift(optimizer.game.parameters(), oracles.weights(previous.game) - oracles.weights(optimizer.game))
    assert error(oracles.weights(optimizer.game), oracles.weights(plain)) < 1e-6


def test_a_list_of_bases_must_hold_each_parameter_once():
    game = small_game()
    every = game.parameters()
    for bases, message in (
        ([torch.optim.Adam(every), torch.optim.SGD(every[1:2])], r"G\.0\.bias is held by two bases, Adam and SGD"),
        ([torch.optim.Adam(every[:2]), torch.optim.SGD(every[3:])], r"does not hold G\.2\.weight"),
        ([], "empty list"),
        (every, "base is a Parameter"),
    ):
        with pytest.raises(curvgan.CurvganError, match=message):
            optim.Consensus(game, bases)


def test_a_group_that_is_added_to_one_of_several_bases_is_trained():
    game = small_game()
    late = game.parameters()[0].requires_grad_(False)
    bases = two_known_bases(game.parameters())
    optimizer = optim.Simultaneous(game, bases)
    optimizer.step()
    late.requires_grad_(True)
    optimizer.add_param_group({"params": [late]})
    with pytest.raises(curvgan.CurvganError, match="one of the bases"):
        optimizer.step()
    bases[0].add_param_group({"params": [late], "lr": 0.5})
    expected = late.detach() - 0.5 * oracles.field(game)[: late.numel()].view_as(late)
    optimizer.step()
    assert error(late.detach(), expected) < 1e-12
