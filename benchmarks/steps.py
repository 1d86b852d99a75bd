"""Whole steps on several families, beside hand-written autograd: consensus, and a critic's step with R1 and R2."""

import argparse
import copy
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import curvgan
from benchmarks import jax_steps
from benchmarks.families import FAMILIES, Family, minimax, wagered_residual
from benchmarks.harness import Record, parser, publish
from curvgan.measure import interleaved, peak_bytes, timed

RATE = 1e-5
GAMMA = 0.1
BY_HAND = "by hand"
FIRST_ORDER = "first order"
SMALL = "ring", "pinn", "tabular"  # These steps are so short that they get ten times as many rounds.
Step = Callable[[], object]
Loss = Callable[..., Tensor]
Maker = Callable[[Loss, Family], Step]


def consensus_by_hand(loss: Loss, family: Family, wrap: Callable[[Any], Any] = lambda work: work) -> Step:
    G, D, real, noise = family
    parameters = [*G.parameters(), *D.parameters()]
    count = len(list(G.parameters()))
    base = torch.optim.RMSprop(parameters, RATE)

    @wrap
    def directions() -> list[Tensor]:
        gradients = torch.autograd.grad(loss(G, D, real, noise), parameters, create_graph=True)
        field = [gradient.detach() for gradient in gradients]
        corrections = torch.autograd.grad(gradients, parameters, field, materialize_grads=True)
        pairs = enumerate(zip(field, corrections, strict=True))
        return [torch.add(-g if place < count else g, c, alpha=GAMMA) for place, (g, c) in pairs]

    def step() -> None:
        for parameter, direction in zip(parameters, directions(), strict=True):
            parameter.grad = direction
        base.step()
        base.zero_grad()

    return step


def first_order(loss: Loss, family: Family) -> Step:
    """The plain simultaneous step that a user would take without second order."""
    G, D, real, noise = family
    groups: list[dict[str, Any]] = [{"params": G.parameters(), "maximize": True}, {"params": D.parameters()}]
    base = torch.optim.RMSprop(groups, RATE)

    def step() -> None:
        loss(G, D, real, noise).backward()
        base.step()
        base.zero_grad()

    return step


def consensus(compiled: bool, loss: Loss, family: Family) -> Step:
    G, D, real, noise = family
    game = curvgan.Game({"G": G, "D": D}, partial(loss, G, D), maximize="G")
    optimizer = curvgan.optim.Consensus(game, torch.optim.RMSprop(game.parameters(), RATE), gamma=GAMMA)
    if compiled:
        optimizer.compile()
    return partial(optimizer.step, real, noise)


def penalised(D: Any, real: Tensor, fake: Tensor) -> Tensor:
    samples = [side.detach().requires_grad_() for side in (real, fake)]
    scores = [D(side) for side in samples]
    slopes = [torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y, x in zip(scores, samples, strict=True)]
    return F.softplus(scores[1] - scores[0]).mean() + (slopes[0].square().sum() + slopes[1].square().sum()) / len(real)


def unpenalised(D: Any, real: Tensor, fake: Tensor) -> Tensor:
    return F.softplus(D(fake) - D(real)).mean()


def critic_step(wrap: Callable[[Any], Any], _game: Loss, family: Family, critic_loss: Loss = penalised) -> Step:
    G, D, real, noise = family
    loss = wrap(partial(critic_loss, D))
    fake = G(noise).detach()
    base = torch.optim.Adam(D.parameters(), RATE)

    def step() -> None:
        loss(real, fake).backward()
        base.step()
        base.zero_grad()

    return step


def under_torch_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """It follows ``autograd.grad`` only with an experimental switch."""
    return importlib.import_module("torch._dynamo").config.patch(trace_autograd_ops=True)(torch.compile(function))


CONTESTS: dict[str, dict[str, Maker]] = {
    "consensus": {BY_HAND: consensus_by_hand, "eager": partial(consensus, False), "compiled": partial(consensus, True)},
    "penalty": {
        BY_HAND: partial(critic_step, lambda loss: loss),
        "eager": partial(critic_step, curvgan.fast_double_backward()),
        "compiled": partial(critic_step, curvgan.compile),
    },
}


FIRST_ORDER_STEPS: dict[str, Maker] = {
    "consensus": first_order,
    "penalty": partial(critic_step, lambda loss: loss, critic_loss=unpenalised),
}
TORCH_COMPILE: dict[str, Maker] = {
    "consensus": partial(consensus_by_hand, wrap=under_torch_compile),
    "penalty": partial(critic_step, under_torch_compile),
}


def contest(title: str, name: str, settings: argparse.Namespace) -> Record:
    torch.manual_seed(0)
    G, D, real, noise = FAMILIES[name]()
    family = Family(G.to(settings.device), D.to(settings.device), real.to(settings.device), noise.to(settings.device))
    loss: Loss = wagered_residual if name == "pinn" else minimax
    loss = torch.autocast(settings.device.type, torch.bfloat16)(loss) if settings.autocast else loss
    makers = {key: make for key, make in CONTESTS[title].items() if settings.compile or key != "compiled"}
    makers[FIRST_ORDER] = FIRST_ORDER_STEPS[title]
    makers |= {"torch.compile": TORCH_COMPILE[title]} if "torch.compile" in settings.peers else {}
    steps = {key: make(loss, copy.deepcopy(family)) for key, make in makers.items()}
    if "jax" in settings.peers and title == "consensus" and name in jax_steps.FAMILIES:
        steps["jax"] = jax_steps.consensus(name, family, RATE, GAMMA)
    starts = {key: sum(timed(step, settings.device)[1] for _ in range(3)) for key, step in steps.items()}
    ms = interleaved(steps, settings.device, rounds=settings.rounds * (10 if name in SMALL else 1))
    peaks = {key: peak_bytes(steps[key], settings.device) for key in CONTESTS[title] if key in steps}
    return {
        "family": name,
        "by hand, ms": ms[BY_HAND],
        **{f"{key}, speed-up": ms[BY_HAND] / ms[key] for key in steps if key not in (BY_HAND, FIRST_ORDER)},
        **{f"{key}, first-order steps": ms[key] / ms[FIRST_ORDER] for key in (BY_HAND, "compiled") if key in steps},
        **{f"{key}, memory": peaks[key] / peaks[BY_HAND] for key in peaks if key != BY_HAND},
        **{f"{key}, start in s": starts[key] / 1e3 for key in steps if key not in (BY_HAND, FIRST_ORDER, "eager")},
    }


def main(args: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=None, gpu_batch=None)
    flags.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES, help="to include")
    flags.add_argument("--contests", nargs="+", default=list(CONTESTS), choices=CONTESTS, help="to include")
    flags.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True, help="also time compiled steps"
    )
    flags.add_argument("--peers", nargs="+", default=[], choices=("torch.compile", "jax"), help="to time too")
    flags.add_argument("--autocast", action="store_true", help="run the losses of consensus steps in bfloat16")
    settings = flags.parse_args(args)
    if settings.autocast and settings.contests != ["consensus"]:
        flags.error("--autocast needs --contests consensus")
    torch.backends.cudnn.benchmark = True
    entrants = {"consensus": settings.families, "penalty": [name for name in settings.families if name != "pinn"]}
    tables = {c: [contest(c, name, settings) for name in entrants[c]] for c in settings.contests}
    publish(settings, {title: rows for title, rows in tables.items() if rows})


if __name__ == "__main__":
    main()
