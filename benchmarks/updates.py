"""A step that is little but Adam's update, on each of our paths, beside PyTorch's without a check or a rollback."""

from collections.abc import Callable, Sequence
from unittest.mock import patch

import torch
from torch import Tensor

import curvgan
from benchmarks.families import FAMILIES
from benchmarks.harness import Record, parser, publish
from curvgan.measure import interleaved
from curvgan.optim import _updates

RATE = 1e-5
# For each path, the most entries that are joined into one tensor.
JOINED_UP_TO = {"one C++ call": 0, "one flat tensor": 1 << 62}


class OwnAdam(torch.optim.Adam):
    """A subclass steps itself, after a copy for the rollback."""


class Constant(curvgan.optim.DirectionOptimizer):
    """With next to no work for its direction, a step is its update and a cost that all paths share."""

    second_order = False

    def direction(self, point: curvgan.Linearization) -> Tensor:
        return point.field()


def parameters_of(name: str, device: torch.device) -> list[torch.nn.Parameter]:
    G, D, *_ = FAMILIES[name]()
    return [*G.to(device).parameters(), *D.to(device).parameters()]


def our_step(parameters: Sequence[Tensor], base: torch.optim.Optimizer, joined_up_to: int) -> Callable[[], object]:
    players = {"first": parameters[:1], "others": parameters[1:]}
    game = curvgan.Game(players, lambda: torch.stack([own.sum() for own in parameters]).sum(), maximize="first")
    return patch.object(_updates, "_MOST_JOINED", joined_up_to)(Constant(game, base).step)


def contest(name: str, device: torch.device, rounds: int) -> Record:
    steps = {}
    for path, most in JOINED_UP_TO.items():
        parameters = parameters_of(name, device)
        steps[path] = our_step(parameters, torch.optim.Adam(parameters, RATE), most)
    for path, fused in (("the base's own", False), ("the base's own, fused", True)):
        parameters = parameters_of(name, device)
        steps[path] = our_step(parameters, OwnAdam(parameters, RATE, fused=fused), 0)
    for path, fused in (("bare Adam", False), ("bare Adam, fused", True)):
        parameters = parameters_of(name, device)
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        steps[path] = torch.optim.Adam(parameters, RATE, fused=fused).step
    ms = interleaved(steps, device, rounds=rounds, warmup=3)
    return {
        "family": name,
        "weights": sum(own.numel() for own in parameters),
        **{f"{path}, ms": ms[path] for path in steps},
    }


def main(args: Sequence[str] | None = None) -> None:
    settings = parser(__doc__, cpu_batch=None, gpu_batch=None).parse_args(args)
    publish(settings, {"updates": [contest(name, settings.device, 5 * settings.rounds) for name in ("ring", "dcgan")]})


if __name__ == "__main__":
    main()
