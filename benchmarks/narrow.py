"""Networks so narrow that Python takes most of a step, as it does on a fast GPU. They run on one thread."""

import argparse
import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch

import curvgan
from benchmarks import steps
from benchmarks.families import Family, dcgan, minimax, resnet, ring
from benchmarks.harness import Record, parser, publish
from curvgan.measure import interleaved

NARROW: dict[str, Callable[[], Family]] = {
    "ring": partial(ring, batch=4),
    "dcgan": partial(dcgan, width=2, batch=2),
    "resnet": partial(resnet, width=2, batch=2),
}


def with_a_compiled_critic(loss: steps.Loss, family: Family) -> steps.Step:
    curvgan.compile(family.D)
    return steps.CONTESTS["penalty"][steps.BY_HAND](loss, family)


CONTESTS = {
    "consensus": steps.CONTESTS["consensus"],
    "penalty": {
        steps.BY_HAND: steps.CONTESTS["penalty"][steps.BY_HAND],
        "critic compiled": with_a_compiled_critic,
        "loss compiled": steps.CONTESTS["penalty"]["compiled"],
    },
}


def contest(title: str, name: str, settings: argparse.Namespace) -> Record:
    torch.manual_seed(0)
    family = Family(*(part.to(settings.device) for part in NARROW[name]()))  # type: ignore[arg-type]
    ready = {key: make(minimax, copy.deepcopy(family)) for key, make in CONTESTS[title].items()}
    ms = interleaved(ready, settings.device, rounds=10 * settings.rounds, warmup=5)
    speed_ups = {f"{key}, speed-up": ms[steps.BY_HAND] / ms[key] for key in ready if key != steps.BY_HAND}
    return {"family": name, "by hand, ms": ms[steps.BY_HAND], **speed_ups}


def main(args: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=None, gpu_batch=None)
    flags.add_argument("--families", nargs="+", default=list(NARROW), choices=NARROW, help="to include")
    settings = flags.parse_args(args)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        publish(settings, {own: [contest(own, name, settings) for name in settings.families] for own in CONTESTS})
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    main()
