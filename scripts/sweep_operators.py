"""Tries every differentiable operator in PyTorch's own test catalogue on our backends.

Each becomes a small game, plain, under a gradient penalty and under a jvp, and is held against float64 differences.
Run it for each new PyTorch release: python scripts/sweep_operators.py [name ...]. It needs `pip install expecttest`.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import curvgan
from curvgan.measure import relative_error

STEP = 1e-6
TOLERANCE = 1e-3
FORMS = "plain", "penalty", "jvp"
# The first in its target, which the catalogue differentiates; the others round.
DISCONTINUOUS = {"nn.functional.hinge_embedding_loss", "bfloat16", "half", "chalf"}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def game_of(op: Any, sample: Any, form: str) -> curvgan.Game:
    arguments = sample.input, sample.args, sample.kwargs
    moved = [
        t for t in tensors_in(arguments) if t.requires_grad and t.is_floating_point() and t.layout == torch.strided
    ]
    a, b = ([torch.zeros(t.shape, dtype=t.dtype, requires_grad=True) for t in moved] for _ in "ab")

    def value_at(*points: Tensor) -> Tensor:
        torch.manual_seed(0)
        inputs = dict(zip(map(id, moved), points, strict=True))
        first, args, kwargs = tree_map_only(Tensor, lambda t: inputs.get(id(t), t.detach().clone()), arguments)
        call = op.gradcheck_wrapper  # This wrapper keeps symmetric and triangular inputs in that form.
        results = sample.output_process_fn_grad(call(op.op, first, *args, **kwargs))
        real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors_in(results)]
        return torch.stack(
            [
                (t.to_dense().double() * 0.1 + 1).sin().sum()
                for t in real
                if t.requires_grad or (form == "jvp" and t.is_floating_point())
            ]
        ).sum()

    def loss() -> Tensor:
        points = tuple(t.detach() + x + y for t, x, y in zip(moved, a, b, strict=True))
        if form == "jvp":
            return torch.func.jvp(value_at, points, tuple(point.cos() for point in points))[1].sin()
        value = value_at(*points)
        if form == "penalty":
            slopes = torch.autograd.grad(value, points, create_graph=True, materialize_grads=True)
            value = value + sum((slope + 1).sin().sum() for slope in slopes)
        return value

    return curvgan.Game({"a": a, "b": b}, loss, maximize="b")


def difference(read: Callable[[], Tensor], parameters: list[Tensor], vector: Tensor) -> Tensor | None:
    """The central difference of ``read``, or ``None`` where two step sizes disagree, as they do on a kink."""
    values = []
    for distance in (STEP, -STEP, 7 * STEP, -7 * STEP):
        torch.nn.utils.vector_to_parameters(distance * vector, parameters)
        values.append(read().detach())
    torch.nn.utils.vector_to_parameters(0 * vector, parameters)
    fine = (values[0] - values[1]) / (2 * STEP)
    coarse = (values[2] - values[3]) / (14 * STEP)
    return fine if relative_error(coarse, fine) < TOLERANCE / 100 and fine.norm() > 1e-6 else None


def faults(op: Any, sample: Any, form: str, backends: list[str], tried: Counter[str]) -> Iterator[str]:
    """Our gradient is held against the stock loss, and then each product against our gradient."""
    tried[op.full_name] += 0
    try:
        game = game_of(op, sample, form)
        vector = torch.randn(sum(p.numel() for p in game.parameters("b")), dtype=torch.float64)
        slope = None if form == "penalty" else difference(game.loss, game.parameters("b"), vector)
        if slope is not None and relative_error(game.linearize().grad("a") @ vector, slope) > TOLERANCE:
            yield "the gradient is wrong"
        expected = difference(lambda: game.linearize().grad("a"), game.parameters("b"), vector)
    except (RuntimeError, curvgan.CurvganError):
        return  # The operator has no first derivative.
    if expected is None:
        return
    tried[op.full_name] += 1
    for backend in backends:
        try:
            if relative_error(game.linearize(backend=backend).block("a", "b") @ vector, expected) > TOLERANCE:
                yield f"{backend} is wrong"
        except Exception as error:
            if backend == "fast" or not isinstance(error, curvgan.CurvganError):
                yield f"{backend} raises {type(error).__name__}: {str(error)[:110]}"


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("names", nargs="*", help="operators to try; all by default")
    flags.add_argument("--samples", type=int, default=6, help="inputs for each operator")
    flags.add_argument("--backends", nargs="+", default=["fast", "autograd", "func", "finite-difference"])
    flags.add_argument("--forms", nargs="+", default=FORMS, choices=FORMS)
    settings = flags.parse_args()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")]
    ops = [op for op in ops if (not settings.names or op.name in settings.names) and op.name not in DISCONTINUOUS]
    failed = 0
    tried = Counter[str]()
    for op in ops:
        samples = list(islice(op.sample_inputs("cpu", torch.float64, requires_grad=True), 60))
        found = {
            f"{form}: {fault}": None
            for sample in samples[:: len(samples) // settings.samples + 1]
            for form in settings.forms
            for fault in faults(op, sample, form, settings.backends, tried)
        }
        failed += bool(found)
        for fault in found:
            print(f"{op.full_name}, {fault}", flush=True)
    skipped = [name for name, count in tried.items() if not count]
    print("No smooth sample with a second derivative:", *skipped)
    print(f"{len(tried) - len(skipped) - failed} passed, {failed} failed, {len(skipped)} skipped")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
