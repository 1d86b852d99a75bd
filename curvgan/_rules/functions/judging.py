"""Compares a custom Function's derivatives with finite differences, on copies of one call's arguments."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._core.precision import widened
from curvgan._core.types import Args
from curvgan._torch.intercept import on_each_operator
from curvgan._torch.patches import Uncompiled
from curvgan._torch.private.operators import AtenOperator, is_a_cast
from curvgan._torch.private.trees import tensors_in, tree_map_only
from curvgan._torch.switches.precision import FULL_PRECISION
from curvgan._torch.undo.reachable import Reachable
from curvgan._torch.undo.snapshot import Snapshot
from curvgan._torch.undo.writes import operator_targets

_MOST_TRIED = 8  # At most this many of a Function's differentiable arguments are tested, and as many of its results.
# A backward must be linear in the gradient that it receives. Clipping, or a test of the sign, shows only at some of
# these scales.
_SEED_SCALES = 1e-3, -1e3

Curve = Callable[[Tensor], Sequence[Tensor]]


class Precision(NamedTuple):
    """The relative steps to try in some dtype, and the relative error that passes."""

    steps: tuple[float, ...]
    tolerance: float


_PRECISIONS = {torch.float64: Precision((1e-6, 1e-3), 1e-3), torch.float32: Precision((3e-3, 3e-4), 2e-2)}


class Passage(NamedTuple):
    """An argument that gets a result's gradient unchanged, or at some entries zero. Both are given by position."""

    argument: int
    result: int


class FunctionVerdict(NamedTuple):
    """What a trial has shown.

    Attributes:
        is_false: The backward is neither the derivative of the forward nor a straight-through estimator.
        is_stale: Autograd's derivative of the backward is wrong, as when the backward uses a value that has no history.
        passages: The straight-through paths whose argument gets no other gradient.
        is_tangled: A straight-through argument also gets the gradient of another result.
        is_judged: The Function could be tested at all. If not, it is trusted.
    """

    is_false: bool = False
    is_stale: bool = False
    passages: tuple[Passage, ...] = ()
    is_tangled: bool = False
    is_judged: bool = False


def judge(apply: Callable[..., object], arguments: Sequence[object], function: type) -> FunctionVerdict:
    """Test a Function.

    The random state, and everything that the Function and its arguments can reach, are left unchanged.
    """
    device = next(tensor.device for tensor in tensors_in(arguments) if tensor.requires_grad)
    # A new thread has none of the caller's modes, hooks and autocast, and numbers its autograd nodes apart.
    with FULL_PRECISION.held(), ThreadPoolExecutor(1) as thread:
        if device.type != "cpu":  # The new thread does not share the caller's stream either.
            torch.accelerator.synchronize(device)
        return thread.submit(_judge, apply, arguments, function, device).result()


def _judge(
    apply: Callable[..., object], arguments: Sequence[object], function: type, device: torch.device
) -> FunctionVerdict:
    others = [argument for argument in arguments if not isinstance(argument, Tensor)]
    with (
        Uncompiled(),
        torch.autograd.set_multithreading_enabled(False),
        torch.accelerator.device_index(None if device.type == "cpu" else device.index),
    ):
        Reachable({"function": function, "arguments": others}, reachable := Snapshot())
        for dtype in _PRECISIONS:
            # The Function may not take this dtype or a displaced input, or may talk to other ranks.
            with suppress(Exception):
                return _Experiment(apply, arguments, dtype, device, reachable).verdict()
    return FunctionVerdict()


class _Experiment:
    """One test of a Function, in one dtype. Complex tensors are treated as pairs of real numbers."""

    def __init__(
        self,
        apply: Callable[..., object],
        arguments: Sequence[object],
        dtype: torch.dtype,
        device: torch.device,
        reachable: Snapshot,
    ) -> None:
        self._apply = apply
        self._dtype = dtype
        self._device = device
        self._reachable = reachable
        self._generator = torch.Generator().manual_seed(0)
        self._dtypes = {dtype}
        self._arguments = tree_map_only(Tensor, partial(_cast, dtype=dtype), list(arguments))
        self._point = {
            position: self._generic(_real(self._arguments[position]))
            for position, argument in enumerate(arguments)
            if isinstance(argument, Tensor) and argument.requires_grad and argument.numel()
        }
        with self._traceless():
            results = self._results(self._leaves())
        self._seeds = {place: self._noise(result) for place, result in results.items()}

    def verdict(self) -> FunctionVerdict:
        pairs = [Passage(a, r) for a in list(self._point)[:_MOST_TRIED] for r in list(self._seeds)[:_MOST_TRIED]]
        pulled = {pair: [self._pulled_back(pair, scale) for scale in _SEED_SCALES] for pair in pairs}
        passing = [pair for pair in pairs if self._passes_through(pair, pulled[pair])]
        silent = {pair for pair in pairs if not any(gradient.any() for gradient in pulled[pair])}
        untrue = {
            pair for pair in pairs if not self._agrees(partial(self._result_at, pair), self._point[pair.argument])
        }
        estimators = untrue.intersection(passing)
        # In x + (q - x).detach() the gradient goes to x, and whatever q depends on gets none.
        replaced = {pair for pair in silent if any(pair.result == other.result for other in estimators)}
        alone = [pair for pair in passing if {p for p in pairs if p.argument == pair.argument} - silent == {pair}]
        excused = {pair.argument for pair in estimators | replaced}
        return FunctionVerdict(
            is_false=bool(untrue - estimators - replaced),
            is_stale=self._is_stale(
                [position for position in list(self._point)[:_MOST_TRIED] if position not in excused]
            ),
            passages=tuple(alone),
            is_tangled=bool(estimators.difference(alone)),
            is_judged=True,
        )

    def _is_stale(self, positions: Sequence[int]) -> bool:
        curves = [(partial(self._gradients_at, position), self._point[position]) for position in positions]
        curves += [(partial(self._gradients_for, place), seed) for place, seed in self._seeds.items()][:_MOST_TRIED]
        with suppress(RuntimeError):  # A second derivative that raises is not silently wrong.
            return not all(self._agrees(curve, start) for curve, start in curves)
        return False

    def _passes_through(self, pair: Passage, gradients: Sequence[Tensor]) -> bool:
        for scale, gradient in zip(_SEED_SCALES, gradients, strict=True):
            seed = scale * self._seeds[pair.result]
            if seed.shape != gradient.shape or not gradient.any() or not torch.equal(gradient == 0, gradients[0] == 0):
                return False
            if not torch.allclose(gradient, seed.to(gradient) * (gradient != 0), rtol=1e-6, atol=0):
                return False
        return True

    def _pulled_back(self, pair: Passage, scale: float) -> Tensor:
        with self._traceless():
            leaves = self._leaves()
            result = self._results(leaves)[pair.result]
            seed = scale * self._seeds[pair.result]
            return torch.autograd.grad(result, leaves[pair.argument], seed, materialize_grads=True)[0].clone()

    def _result_at(self, pair: Passage, value: Tensor) -> list[Tensor]:
        return [self._results(self._leaves() | {pair.argument: value})[pair.result]]

    def _gradients_at(self, position: int, value: Tensor) -> list[Tensor]:
        return self._gradients(self._leaves() | {position: value}, self._seeds)

    def _gradients_for(self, place: int, seed: Tensor) -> list[Tensor]:
        return self._gradients(self._leaves(), self._seeds | {place: seed})

    def _gradients(self, leaves: dict[int, Tensor], seeds: dict[int, Tensor]) -> list[Tensor]:
        """Return the gradients that have a history.

        ``watch_backward`` refuses those that have none, with a more specific message.
        """
        results = self._results(leaves)
        given = [(seed if seed.requires_grad else seed.detach().requires_grad_()).clone() for seed in seeds.values()]
        outputs = [results[place] for place in seeds]
        inputs = list(leaves.values())
        found = torch.autograd.grad(outputs, inputs, given, create_graph=True, allow_unused=True)
        return [gradient for gradient in found if gradient is not None and gradient.requires_grad]

    def _leaves(self) -> dict[int, Tensor]:
        return {position: value.detach().requires_grad_() for position, value in self._point.items()}

    def _results(self, leaves: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return the differentiable results, by position.

        The Function gets copies, since it may write into its arguments.
        """
        arguments = tree_map_only(Tensor, Tensor.clone, self._arguments)
        for position, leaf in leaves.items():
            arguments[position] = (torch.view_as_complex(leaf) if arguments[position].is_complex() else leaf).clone()
        found = self._apply(*arguments)
        results = enumerate(found if isinstance(found, tuple) else [found])
        return {place: _real(t) for place, t in results if isinstance(t, Tensor) and t.requires_grad and t.numel()}

    def _agrees(self, curve: Curve, start: Tensor) -> bool:
        """Whether autograd's derivative of the curve agrees with a finite difference at one of the step sizes."""
        centre = self._values(curve, start)
        again = self._values(curve, start)
        coarsest = max(self._dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        # Finite differences in half precision are too noisy to show anything.
        if not centre or coarsest not in _PRECISIONS:
            return True
        direction = start * _scrambled(start, 37)
        steps, tolerance = _PRECISIONS[coarsest]
        for step in steps:
            above, below = (self._values(curve, start + sign * step * direction) for sign in (1, -1))
            rounding = 4 * torch.finfo(coarsest).eps
            # A result that is mathematically zero, such as the gradient of a bias before a normalisation, holds the
            # rounding errors of the larger terms that cancel in it. Only a long step can allow for those and still
            # detect a fault.
            cancelled = max(1.0, *map(_size, centre)) if step == max(steps) else 0.0
            sides = zip(below, centre, again, above, strict=True)
            slopes = [_slope(*values, step, rounding, cancelled) for values in sides]
            if all(self._matches(curve, start, direction, slopes, scale, tolerance) for scale in _SEED_SCALES):
                return True
        return False

    def _matches(
        self, curve: Curve, start: Tensor, direction: Tensor, slopes: Sequence["_Slope"], scale: float, tolerance: float
    ) -> bool:
        """Compare the two derivatives as one number each, with random weights on the entries at which the curve is
        smooth.
        """
        weights = [scale * slope.is_smooth * self._noise(slope.value) / (_size(slope.value) or 1) for slope in slopes]
        with self._traceless():
            leaf = start.detach().requires_grad_()
            (pulled,) = torch.autograd.grad(curve(leaf), leaf, weights, materialize_grads=True)
            claimed = pulled * direction
        measured = torch.cat([(w * slope.value).flatten() for w, slope in zip(weights, slopes, strict=True)])
        doubt = torch.cat([(w * slope.doubt).flatten() for w, slope in zip(weights, slopes, strict=True)])
        allowed = tolerance * (measured.norm() + claimed.norm()) + 3 * doubt.norm()
        # A NaN passes, since a derivative that is not finite is refused wherever it arises.
        return not bool((widened(measured).sum() - widened(claimed).sum()).abs() > widened(allowed))

    def _values(self, curve: Curve, at: Tensor) -> list[Tensor]:
        with self._traceless():
            return [value.detach().clone() for value in curve(at.detach().requires_grad_())]

    def _generic(self, values: Tensor) -> Tensor:
        """Return values near these, but off any boundary that they lie on.

        A constant tensor is varied, since it would hide faults.
        """
        if (values == values.flatten()[0]).all():
            spread = 0.1 * self._noise(values).sigmoid()
            return values * (1 - spread) if values.any() else spread
        return values * (0.998 + 0.001 * _scrambled(values, 53))

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like.device, like.dtype)

    @contextmanager
    def _traceless(self) -> Iterator[None]:
        """Undo the block's effects, so that every such block draws the same random numbers.

        Copy any results that must outlive it.
        """
        with (
            Snapshot(device=self._device) as snapshot,
            self._reachable,
            on_each_operator(partial(self._watch, snapshot)),
        ):
            yield

    def _watch(self, snapshot: Snapshot, operator: AtenOperator, args: Args, kwargs: dict[str, object]) -> object:
        if "c10d" in operator.namespace:
            raise NotImplementedError("The other ranks do not expect this call.")
        if is_a_cast(operator) and getattr(kwargs.get("dtype"), "is_floating_point", False):
            # A cast to lower precision inside the Function would blur the differences.
            kwargs = kwargs | {"dtype": self._dtype}
        snapshot.keep(operator_targets(operator, args, kwargs))
        result = operator(*args, **kwargs)
        self._dtypes.update(t.dtype.to_real() for t in tensors_in(result) if t.is_floating_point() or t.is_complex())
        return result


class _Slope(NamedTuple):
    """A central difference. ``doubt`` bounds the error that rounding and kinks put into each entry."""

    value: Tensor
    doubt: Tensor
    is_smooth: Tensor


def _slope(
    below: Tensor, centre: Tensor, again: Tensor, above: Tensor, step: float, rounding: float, cancelled: float
) -> _Slope:
    value = (above - below) / (2 * step)
    noise = rounding * (centre.abs() + _size(centre) + cancelled) / step
    bend = ((above + below - 2 * centre).abs() + 100 * (again - centre).abs()) / step
    is_smooth = bend <= 0.02 * value.abs() + noise
    return _Slope(value.where(is_smooth, 0), (noise + bend / 2).where(is_smooth, 0), is_smooth)


def _scrambled(values: Tensor, frequency: int) -> Tensor:
    """Return noise that is equal for equal values, so that symmetric matrices stay symmetric and ties stay ties."""
    return (frequency * values / _size(values) + 1).sin()


def _size(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().mean())


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    wide = dtype.to_complex() if tensor.is_complex() else dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(wide, copy=True)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
