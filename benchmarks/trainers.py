"""Existing trainers with one line added, beside plain PyTorch: whole iterations, and steps in various habits."""

import argparse
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch

import curvgan
from benchmarks import iterations
from benchmarks.families import Family
from benchmarks.habits import HABITS, Trainer
from benchmarks.harness import Record, parser, publish
from curvgan.measure import interleaved, peak_bytes, timed

PLAIN = "plain"
_FIRST_STEPS = 3
Step = Callable[[], object]


def with_compiled_networks(trainer: Trainer) -> Step:
    for network in trainer.networks:
        curvgan.compile(network)
    return trainer.step


WAYS: dict[str, Callable[[Trainer], Step]] = {
    PLAIN: lambda trainer: trainer.step,
    "networks": with_compiled_networks,
    "step": lambda trainer: curvgan.compile(trainer.step),
    "eager": lambda trainer: curvgan.fast_double_backward()(trainer.step),
}


def prepared(habit: str, way: str, device: torch.device) -> Step:
    """Each way tosses the same coins. The gradients are dropped after a step, as an optimizer's would be."""
    torch.manual_seed(0)
    with device:
        trainer = HABITS[habit]()
    step = WAYS[way](trainer)
    coins = random.Random(0)

    def run() -> None:
        random.seed(coins.random())
        with nullcontext() if device.type == "cpu" else device:
            step()
        for network in trainer.networks:
            network.zero_grad()

    return run


def contest(habit: str, settings: argparse.Namespace) -> Record:
    steps = {way: prepared(habit, way, settings.device) for way in (PLAIN, *settings.ways)}
    waits = {way: sum(timed(step, settings.device)[1] for _ in range(settings.warmup)) for way, step in steps.items()}
    is_quick = timed(steps[PLAIN], settings.device)[1] < 50
    ms = interleaved(steps, settings.device, rounds=settings.rounds * (10 if is_quick else 1))
    peaks = {way: peak_bytes(step, settings.device) for way, step in steps.items()}
    return {
        "habit": habit,
        "plain, ms": ms[PLAIN],
        **{f"{way}, speed-up": ms[PLAIN] / ms[way] for way in settings.ways},
        **{f"{way}, memory": peaks[way] / peaks[PLAIN] for way in settings.ways if way != "eager"},
        **{f"{way}, wait in s": waits[way] / 1e3 - settings.warmup * ms[way] / 1e3 for way in settings.ways[:1]},
    }


def whole_iterations(name: str, settings: argparse.Namespace) -> Record:
    make, penalty = iterations.RECIPES[name]
    steps = {}
    for way in (PLAIN, "curvgan", *settings.peers):
        torch.manual_seed(0)
        family = Family(*(part.to(settings.device) for part in make()))  # type: ignore[arg-type]
        steps[way] = iterations.WAYS[way](family, penalty)
    waits = {way: sum(timed(step, settings.device)[1] for _ in range(_FIRST_STEPS)) for way, step in steps.items()}
    ms = interleaved(steps, settings.device, rounds=settings.rounds)
    compiling = [way for way in steps if way in ("curvgan", "torch.compile")]
    return {
        "trainer": name,
        "plain, ms": ms[PLAIN],
        **{f"{way}, speed-up": ms[PLAIN] / ms[way] for way in steps if way != PLAIN},
        **{f"{way}, wait in s": (waits[way] - _FIRST_STEPS * ms[way]) / 1e3 for way in compiling},
    }


def main(args: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=None, gpu_batch=None)
    recipes = list(iterations.RECIPES)
    peers = ["channels_last", "torch.compile"]
    flags.add_argument("--iterations", nargs="*", default=recipes, choices=recipes, help="whole iterations to include")
    flags.add_argument("--peers", nargs="*", default=peers, choices=peers, help="to time beside curvgan on those")
    flags.add_argument("--habits", nargs="*", default=list(HABITS), choices=HABITS, help="to include")
    flags.add_argument("--ways", nargs="+", default=list(WAYS)[1:], choices=list(WAYS)[1:], help="to time beside plain")
    flags.add_argument("--warmup", type=int, default=20, help="steps before the timing")
    settings = flags.parse_args(args)
    torch.backends.cudnn.benchmark = True
    np.random.seed(0)
    tables = {
        "iterations": [whole_iterations(name, settings) for name in settings.iterations],
        "trainers": [contest(habit, settings) for habit in settings.habits],
    }
    publish(settings, {title: rows for title, rows in tables.items() if rows})


if __name__ == "__main__":
    main()
