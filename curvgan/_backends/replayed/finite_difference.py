"""Central differences of the gradient."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.replayed.derivatives import Replayed, Slope
from curvgan._backends.replayed.kinks import FrozenKinks
from curvgan._backends.replayed.operations import Recording
from curvgan._core.errors import CurvganError, UnsupportedError
from curvgan._rules.routing import Rules
from curvgan._torch.layout import Pieces
from curvgan._torch.switches.precision import FULL_PRECISION

_LADDER_RATIO = 6.0
_LADDER_RUNGS = 10


@dataclass(frozen=True, kw_only=True)
class FiniteDifference:
    """The finite-difference backend with settings of your own. Pass it as ``backend=``.

    Args:
        step: How far the parameters move along the normalised vector. By default a step is chosen for each product.
        dtype: The lowest precision in which the gradient is recomputed. ``torch.float64`` gives a reference for a
            float32 model, with the same data and the same random draws.

    Examples:
        >>> with game.linearize(real, z, backend=curvgan.FiniteDifference(dtype=torch.float64)) as exact:
        ...     reference = exact.block("G", "D") @ exact.grad("D")
    """

    step: float | None = None
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.step is not None and not (isinstance(self.step, int | float) and 0 < self.step < math.inf):
            raise CurvganError(
                f"The step must be a positive number, not {self.step!r}. Leave it out to have it chosen."
            )
        if self.dtype not in (torch.float32, torch.float64):
            raise CurvganError(f"Finite differences need dtype torch.float32 or torch.float64, not {self.dtype!r}.")

    def __call__(self, evaluation: Evaluation, rules: Rules) -> Replayed:
        dtype = torch.promote_types(self.dtype, evaluation.parameters[0].dtype)
        require_float64(evaluation.parameters[0].device, dtype)
        return Replayed(evaluation, rules, partial(self._slope_of, evaluation.parameters, dtype))

    def _slope_of(self, parameters: Sequence[Tensor], dtype: torch.dtype, program: Recording) -> Slope:
        differences = cache(partial(differences_of, parameters, program=program, step=self.step))

        def slope(direction: Pieces) -> Pieces:
            with FULL_PRECISION.held():
                try:
                    return differences(dtype)(direction)
                except UnsupportedError:  # A kernel may round more coarsely than its dtype, whatever the flags say.
                    if dtype == torch.float64 or parameters[0].is_mps:
                        raise
                    return differences(torch.float64)(direction)

        return slope


def require_float64(device: torch.device, dtype: torch.dtype = torch.float64) -> None:
    if dtype == torch.float64 and device.type == "mps":
        raise UnsupportedError("This needs float64, which Apple's MPS lacks. Move the game to the CPU for it.")


def differences_of(
    parameters: Sequence[Tensor],
    dtype: torch.dtype,
    program: Recording,
    *,
    step: float | None = None,
    native_gates: bool = False,
) -> "Differences":
    """Prepare differences of a recorded gradient.

    With ``native_gates``, each ReLU stays open or shut as it was in the model's own precision, so that widening the
    dtype flips none.
    """
    kinks = FrozenKinks()
    centre = program.run({}, None if native_gates else dtype, kinks.observe)
    run = partial(program.run, at_least=dtype, executor=kinks.replay)
    if native_gates:
        kinks.widen(dtype)
        centre = run({})
    return Differences(run, centre, program.affected, parameters, dtype, step)


class _Quotient(NamedTuple):
    step: float
    slope: Pieces
    size: float
    truncation: float  # This estimates the relative error that comes from too long a step.
    rounding: float  # This is the absolute error that comes from too short a step.

    def is_within(self, target: float) -> bool:
        return self.truncation <= target and self.rounding <= target * self.size


@dataclass
class Differences:
    """Computes directional derivatives of ``function``, whose argument is a displacement of the parameters.

    ``centre`` is its value at no displacement.
    """

    function: Callable[[Pieces], Pieces]
    centre: Pieces
    affected: Callable[[Pieces], Iterable[int]]  # This lists the results that a direction moves.
    parameters: Sequence[Tensor]
    dtype: torch.dtype
    step: float | None = None
    _good_steps: dict[tuple[int, ...], float] = field(default_factory=dict)

    def __call__(self, direction: Pieces) -> Pieces:
        peak = max((float(piece.abs().max()) for piece in direction.values() if piece.numel()), default=0.0)
        own = self.parameters[0].dtype
        if peak == 0:
            return {index: torch.zeros_like(piece, dtype=own) for index, piece in self.centre.items()}
        # Dividing by the largest entry first keeps the norm from underflowing.
        scaled = {index: piece.to(self.dtype) / peak for index, piece in direction.items()}
        length = _norm(scaled.values())
        unit = {index: piece / length for index, piece in scaled.items()}
        slope = self._with_chosen_step(unit) if self.step is None else self._estimate(unit, self.step).slope
        return {index: (piece * length * peak).to(own) for index, piece in slope.items()}

    def _with_chosen_step(self, unit: Pieces) -> Pieces:
        eps = torch.finfo(self.dtype).eps
        step = self._good_steps.get(tuple(unit))
        if step is None:
            # The step must be long enough not to be rounded away when it is added to the weights.
            weights = _norm(self.parameters[index] * (piece != 0) for index, piece in unit.items())
            step = eps ** (1 / 3) * max(1, weights / 25)
        found = _search(partial(self._estimate, unit), step, math.sqrt(eps))
        if found.is_within(math.sqrt(eps)):
            self._good_steps[tuple(unit)] = found.step
        return found.slope

    def _estimate(self, unit: Pieces, step: float) -> _Quotient:
        centre = self.centre
        ahead, behind = (self.function({index: h * piece for index, piece in unit.items()}) for h in (step, -step))
        slope = {index: (ahead[index] - behind[index]) / (2 * step) for index in centre}
        size = _norm(slope.values())
        bend = _norm(ahead[index] + behind[index] - 2 * centre[index] for index in centre) / (2 * step)
        noise = torch.finfo(self.dtype).eps * _norm(centre[index] for index in self.affected(unit)) / step
        return _Quotient(step, slope, size, (bend / size) ** 2 if size else 0.0, noise)


def _search(estimate: Callable[[float], _Quotient], step: float, target: float) -> _Quotient:
    """Take the first step size whose error looks small, or else search for where neighbouring sizes agree best."""
    previous = estimate(step)
    best = previous
    # If the rounding error is not finite, neither is the gradient, and no step size will help.
    if best.is_within(target) or not math.isfinite(best.rounding):
        return best
    too_short = best.rounding >= best.size * min(best.truncation, 0.1)
    least = math.inf
    zero = None
    for rung in range(_LADDER_RUNGS):
        step *= _LADDER_RATIO if too_short else 1 / _LADDER_RATIO
        current = estimate(step)
        if current.is_within(target):
            return current
        if too_short and rung >= 2 and current.size <= 10 * current.rounding:
            zero = current  # Far longer steps show no slope either, so the derivative may really be zero.
        gap = _norm(current.slope[index] - previous.slope[index] for index in current.slope)
        longer, shorter = (current, previous) if too_short else (previous, current)
        error = max(gap, longer.rounding) / longer.size if longer.size else math.inf
        if error < least:
            best = longer if gap < 10 * shorter.rounding else shorter
            least = error
        if least <= target or (least < target**0.25 and error > least):
            break
        previous = current
    # An estimate that is no larger than its rounding error is accepted as a zero.
    if least > target**0.5 and not best.size <= 10 * best.rounding:
        if zero is not None:
            return zero
        raise UnsupportedError(
            "Finite differences do not converge at any step size, because the loss is too rough or too badly scaled "
            "at these weights. Use backend='fast'."
        )
    return best


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor.detach())) for tensor in tensors))
